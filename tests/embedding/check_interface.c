// Checks the contract of chaincrf.h. The arguments are a model of the template and the data in
// test_c.py, and a model of its items.

#undef NDEBUG
#include <assert.h>
#include <math.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "chaincrf.h"

#define STRING(literal) {literal, sizeof literal - 1}
#define THREAD_COUNT 4

static const chaincrf_string ROWS[] = {STRING("Ana"), STRING("N"), STRING("Lopez"),
                                       STRING("N"), STRING("sings"), STRING("V")};

static bool has_label(const chaincrf_model *model, uint32_t label, const char *expected) {
    chaincrf_string name = chaincrf_model_get_label_name(model, label);
    return name.length == strlen(expected) && strcmp(name.data, expected) == 0;
}

static void assert_failure(chaincrf_status status, chaincrf_status expected, const char *message) {
    if (status != expected || strstr(chaincrf_get_last_error(), message) == NULL) {
        fprintf(stderr, "expected status %d and \"%s\", found %d and \"%s\"\n", expected, message,
                status, chaincrf_get_last_error());
        abort();
    }
}

static void *check_rows(void *argument) {
    const chaincrf_model *model = argument;
    chaincrf_tagger *tagger;
    chaincrf_result result;
    assert(*chaincrf_get_last_error() == '\0');
    assert(chaincrf_tagger_create(model, &tagger) == CHAINCRF_STATUS_OK);
    for (int repeat = 0; repeat < 50; repeat++) {
        uint32_t flags = CHAINCRF_PROBABILITY | CHAINCRF_SPANS;
        assert(chaincrf_tag_rows(tagger, ROWS, 3, 2, flags, &result) == CHAINCRF_STATUS_OK);
        assert(result.span_count == 1 && result.spans[0].start == 0 && result.spans[0].end == 2);
        assert(strcmp(result.spans[0].label.data, "PER") == 0);
        assert(result.spans[0].probability >= result.probability - 1e-6);
        assert(fabs(log(result.probability) - result.log_probability) < 1e-9);

        assert(chaincrf_tag_rows(tagger, ROWS, 3, 2, 0, &result) == CHAINCRF_STATUS_OK);
        assert(result.token_count == 3 && has_label(model, result.labels[0], "B-PER"));
        assert(has_label(model, result.labels[1], "I-PER"));
        assert(has_label(model, result.labels[2], "O"));
        assert(isnan(result.probability) && !result.marginals && !result.spans);
        assert(!result.token_ranges);
    }
    assert(chaincrf_tag_rows(tagger, NULL, 0, 2, 7, &result) == CHAINCRF_STATUS_OK);
    assert(result.token_count == 0 && !result.labels && result.probability == 1);
    chaincrf_tagger_free(tagger);
    return NULL;
}

static void check_items(const char *path) {
    static char bytes[1 << 16];
    FILE *file = fopen(path, "rb");
    size_t length = fread(bytes, 1, sizeof bytes, file);
    fclose(file);
    chaincrf_model *model;
    chaincrf_tagger *tagger;
    chaincrf_result result;
    assert(chaincrf_model_open_bytes(bytes, length - 9, &model) == CHAINCRF_STATUS_INVALID_DATA);
    assert(chaincrf_model_open_bytes(bytes, length, &model) == CHAINCRF_STATUS_OK);
    memset(bytes, 0, length);
    assert(chaincrf_tagger_create(model, &tagger) == CHAINCRF_STATUS_OK);

    chaincrf_attribute attributes[] = {{STRING("x"), -3}, {STRING("new"), 1}, {STRING("x"), 3}};
    size_t counts[] = {2, 0, 1};
    assert(chaincrf_tag_items(tagger, attributes, counts, 3, 0, &result) == CHAINCRF_STATUS_OK);
    assert(has_label(model, result.labels[0], "low") && has_label(model, result.labels[2], "high"));
    chaincrf_model_free(model);
    assert(chaincrf_tag_items(tagger, attributes, counts, 3, 0, &result) == CHAINCRF_STATUS_OK);

    attributes[2].value = NAN;
    assert_failure(chaincrf_tag_items(tagger, attributes, counts, 3, 0, &result),
                   CHAINCRF_STATUS_INVALID_DATA, "token 2");
    assert_failure(chaincrf_tag_text(tagger, ROWS[0], 0, &result), CHAINCRF_STATUS_INVALID_DATA,
                   "template");
    chaincrf_tagger_free(tagger);
}

static void check_failures(chaincrf_model *model) {
    const chaincrf_status invalid = CHAINCRF_STATUS_INVALID_ARGUMENT;
    chaincrf_model *missing = model;
    chaincrf_tagger *tagger;
    chaincrf_result result;
    assert_failure(chaincrf_model_open("missing", &missing), CHAINCRF_STATUS_IO_ERROR, "missing");
    assert(missing == NULL);
    assert_failure(chaincrf_model_open(NULL, &missing), invalid, "path is null");
    assert_failure(chaincrf_model_open("missing", NULL), invalid, "model is null");
    assert_failure(chaincrf_tagger_create(NULL, &tagger), invalid, "model is null");
    assert_failure(chaincrf_tag_rows(tagger, ROWS, 3, 2, 0, &result), invalid, "tagger is null");
    assert(chaincrf_model_get_label_count(model) == 3 && chaincrf_model_get_label_count(NULL) == 0);
    assert(chaincrf_model_get_label_name(model, 3).data == NULL);
    chaincrf_model_free(NULL);
    chaincrf_tagger_free(NULL);

    assert(chaincrf_tagger_create(model, &tagger) == CHAINCRF_STATUS_OK);
    assert_failure(chaincrf_tag_rows(tagger, ROWS, 3, 2, 0, NULL), invalid, "result is null");
    assert_failure(chaincrf_tag_rows(tagger, NULL, 3, 2, 0, &result), invalid, "fields is null");
    assert_failure(chaincrf_tag_rows(tagger, ROWS, SIZE_MAX, 2, 0, &result), invalid, "length");
    assert_failure(chaincrf_tag_rows(tagger, ROWS, 3, 0, 0, &result), invalid, "column_count");
    assert_failure(chaincrf_tag_rows(tagger, ROWS, 3, 2, 8, &result), invalid, "flags");
    assert_failure(chaincrf_tag_rows(tagger, ROWS, 3, 1, 0, &result), CHAINCRF_STATUS_INVALID_DATA,
                   "column");
    assert_failure(chaincrf_tag_text(tagger, (chaincrf_string)STRING("a\xff"), 0, &result),
                   CHAINCRF_STATUS_INVALID_DATA, "not UTF-8 at byte 1");
    assert(result.token_count == 0 && !result.labels);
    assert(chaincrf_tag_rows(tagger, ROWS, 3, 2, 0, &result) == CHAINCRF_STATUS_OK);
    chaincrf_tagger_free(tagger);
}

int main(int argc, char **argv) {
    assert(argc == 3);
    chaincrf_model *model;
    assert(chaincrf_model_open(argv[1], &model) == CHAINCRF_STATUS_OK);
    check_failures(model);
    check_items(argv[2]);
    pthread_t threads[THREAD_COUNT];
    for (int index = 0; index < THREAD_COUNT; index++) {
        assert(pthread_create(&threads[index], NULL, check_rows, model) == 0);
    }
    for (int index = 0; index < THREAD_COUNT; index++) {
        assert(pthread_join(threads[index], NULL) == 0);
    }
    chaincrf_model_free(model);
    return EXIT_SUCCESS;
}
