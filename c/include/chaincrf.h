#ifndef CHAINCRF_H
#define CHAINCRF_H

// Generated from c/src by scripts/generate-header. Do not edit.

#include <stddef.h>
#include <stdint.h>

// A flag that requests `probability` and `log_probability`.
#define CHAINCRF_PROBABILITY 1

// A flag that requests `marginals`, and implies `CHAINCRF_PROBABILITY`.
#define CHAINCRF_MARGINALS 2

// A flag that requests `spans`.
#define CHAINCRF_SPANS 4

// The outcome of a call. After a failure, `chaincrf_get_last_error` has the cause.
typedef enum chaincrf_status {
    // Success.
    CHAINCRF_STATUS_OK = 0,
    // A required pointer is null, or a size or a flag is invalid.
    CHAINCRF_STATUS_INVALID_ARGUMENT = 1,
    // A file cannot be read.
    CHAINCRF_STATUS_IO_ERROR = 2,
    // The model is damaged, or the input does not match it or exceeds a limit.
    CHAINCRF_STATUS_INVALID_DATA = 3,
    // The model or the sequence does not fit in memory.
    CHAINCRF_STATUS_OUT_OF_MEMORY = 4,
    // A bug in the library. The handles remain valid.
    CHAINCRF_STATUS_INTERNAL_ERROR = 5,
} chaincrf_status;

// A model. Any number of threads may use one at the same time.
typedef struct chaincrf_model chaincrf_model;

// A model, with the buffers of one call and of its result. Only one thread may use it at a time,
// so create one for each thread.
typedef struct chaincrf_tagger chaincrf_tagger;

// `length` bytes at `data`. Input needs no terminator, and `data` may be null if `length` is 0.
// A string that the library returns is also NUL-terminated.
typedef struct chaincrf_string {
    // The first byte.
    const char *data;
    // The number of bytes, without a terminator.
    size_t length;
} chaincrf_string;

// The bytes of a token in a text.
typedef struct chaincrf_range {
    // The offset of the first byte.
    size_t start;
    // The offset after the last byte.
    size_t end;
} chaincrf_range;

// A labelled range of tokens.
typedef struct chaincrf_span {
    // The index of the first token.
    size_t start;
    // The index after the last token.
    size_t end;
    // The label without its prefix, such as "PER".
    struct chaincrf_string label;
    // The total probability of the paths that have this span.
    double probability;
} chaincrf_span;

// The result for one sequence. Its arrays belong to the tagger, and are valid until the tagger's
// next call. An array that is empty or was not requested is null.
typedef struct chaincrf_result {
    // The number of tokens.
    size_t token_count;
    // `[token_count]`: the label ids of the best path.
    const uint32_t *labels;
    // `[token_count]`: from `chaincrf_tag_text`, the position of each token.
    const struct chaincrf_range *token_ranges;
    // The probability of the best path; NaN if it was not requested.
    double probability;
    // The natural logarithm of `probability`, which does not underflow on a long sequence.
    double log_probability;
    // `[token_count][label count]`: the probability of each label at each token.
    const float *marginals;
    // The number of spans.
    size_t span_count;
    // `[span_count]`: the spans of the best path, in token order.
    const struct chaincrf_span *spans;
} chaincrf_result;

// One attribute of a token.
typedef struct chaincrf_attribute {
    // The name, without escapes.
    struct chaincrf_string name;
    // The multiplier of the attribute's weights; 1 for a binary attribute.
    float value;
} chaincrf_attribute;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Returns the UTF-8 message of this thread's latest failed call, or "" if there is none. It is
// valid until this thread's next failed call.
const char *chaincrf_get_last_error(void);

// Opens a chaincrf, Wapiti, CRFsuite or CRF++ model file, and stores the model in `*model`, or
// null on failure. The file is copied into memory.
//
// # Safety
//
// `path` must be NUL-terminated. On Windows it is UTF-8.
enum chaincrf_status chaincrf_model_open(const char *path, struct chaincrf_model **model);

// Like `chaincrf_model_open`, but copies the contents of a model file from memory.
//
// # Safety
//
// `data` must point to `length` bytes.
enum chaincrf_status chaincrf_model_open_bytes(const void *data,
                                               size_t length,
                                               struct chaincrf_model **model);

// Releases `model`, which may be null. Its taggers remain usable.
void chaincrf_model_free(struct chaincrf_model *model);

// Returns the number of labels, or 0 if `model` is null.
size_t chaincrf_model_get_label_count(const struct chaincrf_model *model);

// Returns the name of the label with the id `label`, which is valid until `model` is released.
// Its `data` is null if there is no such label.
struct chaincrf_string chaincrf_model_get_label_name(const struct chaincrf_model *model,
                                                     uint32_t label);

// Creates a tagger for `model`, and stores it in `*tagger`, or null on failure.
enum chaincrf_status chaincrf_tagger_create(const struct chaincrf_model *model,
                                            struct chaincrf_tagger **tagger);

// Releases `tagger`, which may be null, and the arrays of its latest result.
void chaincrf_tagger_free(struct chaincrf_tagger *tagger);

// Tags one sequence of rows, for a model with a template. Column `c` of token `t` is
// `fields[t * column_count + c]`. `flags` is 0 or a union of the `CHAINCRF_` flags.
//
// # Safety
//
// `fields` must point to `token_count * column_count` valid strings.
enum chaincrf_status chaincrf_tag_rows(struct chaincrf_tagger *tagger,
                                       const struct chaincrf_string *fields,
                                       size_t token_count,
                                       size_t column_count,
                                       uint32_t flags,
                                       struct chaincrf_result *result);

// Tags one sequence of attribute lists, for a model without a template. `attributes` has the
// `attribute_counts[0]` attributes of the first token, then those of the second, and so on.
//
// # Safety
//
// `attribute_counts` must point to `token_count` values, and `attributes` to as many valid
// attributes as their sum.
enum chaincrf_status chaincrf_tag_items(struct chaincrf_tagger *tagger,
                                        const struct chaincrf_attribute *attributes,
                                        const size_t *attribute_counts,
                                        size_t token_count,
                                        uint32_t flags,
                                        struct chaincrf_result *result);

// Splits the UTF-8 `text` with the model's tokenizer, and tags it as one sequence. The model's
// template must read only the first column.
//
// # Safety
//
// `text` must be a valid string.
enum chaincrf_status chaincrf_tag_text(struct chaincrf_tagger *tagger,
                                       struct chaincrf_string text,
                                       uint32_t flags,
                                       struct chaincrf_result *result);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* CHAINCRF_H */
