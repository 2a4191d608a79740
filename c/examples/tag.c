// Tags each TEXT, and prints its tokens, its spans and their probabilities.
//
//     cc -Ic/include c/examples/tag.c -Ltarget/release -lchaincrf -o tag
//     LD_LIBRARY_PATH=target/release ./tag MODEL TEXT...

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "chaincrf.h"

static void check_status(chaincrf_status status) {
    if (status != CHAINCRF_STATUS_OK) {
        fprintf(stderr, "error: %s\n", chaincrf_get_last_error());
        exit(EXIT_FAILURE);
    }
}

static void print_result(const chaincrf_model *model, const char *text, chaincrf_result result) {
    size_t label_count = chaincrf_model_get_label_count(model);
    printf("path\t%f\n", result.probability);
    for (size_t index = 0; index < result.token_count; index++) {
        chaincrf_range range = result.token_ranges[index];
        uint32_t label = result.labels[index];
        printf("token\t%.*s\t%s\t%f\n", (int)(range.end - range.start), text + range.start,
               chaincrf_model_get_label_name(model, label).data,
               result.marginals[index * label_count + label]);
    }
    for (size_t index = 0; index < result.span_count; index++) {
        chaincrf_span span = result.spans[index];
        size_t start = result.token_ranges[span.start].start;
        size_t end = result.token_ranges[span.end - 1].end;
        printf("span\t%.*s\t%s\t%f\n", (int)(end - start), text + start, span.label.data,
               span.probability);
    }
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: %s MODEL TEXT...\n", argv[0]);
        return 2;
    }
    chaincrf_model *model;
    chaincrf_tagger *tagger;
    check_status(chaincrf_model_open(argv[1], &model));
    check_status(chaincrf_tagger_create(model, &tagger));
    for (int index = 2; index < argc; index++) {
        chaincrf_string text = {argv[index], strlen(argv[index])};
        chaincrf_result result;
        check_status(chaincrf_tag_text(tagger, text, CHAINCRF_MARGINALS | CHAINCRF_SPANS, &result));
        print_result(model, argv[index], result);
    }
    chaincrf_tagger_free(tagger);
    chaincrf_model_free(model);
    return EXIT_SUCCESS;
}
