// Usage: tag_rows MODEL TEXT...
//
// Tags the space-separated words of each TEXT in one call. Prints the seconds of the fastest pass
// over the texts, and the total length of all labels as a checksum.

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "chaincrf.h"

#define PASS_COUNT 100

static void check_status(chaincrf_status status) {
    if (status != CHAINCRF_STATUS_OK) {
        fprintf(stderr, "error: %s\n", chaincrf_get_last_error());
        exit(EXIT_FAILURE);
    }
}

static double get_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

int main(int argc, char **argv) {
    chaincrf_model *model;
    chaincrf_tagger *tagger;
    check_status(chaincrf_model_open(argv[1], &model));
    check_status(chaincrf_tagger_create(model, &tagger));
    chaincrf_string *sequences[argc];
    size_t word_counts[argc];
    for (int index = 2; index < argc; index++) {
        sequences[index] = calloc(strlen(argv[index]) / 2 + 1, sizeof(chaincrf_string));
        word_counts[index] = 0;
        for (char *word = strtok(argv[index], " "); word; word = strtok(NULL, " ")) {
            sequences[index][word_counts[index]++] = (chaincrf_string){word, strlen(word)};
        }
    }
    double best_seconds = INFINITY;
    size_t checksum = 0;
    for (int pass = 0; pass < PASS_COUNT; pass++) {
        double start_seconds = get_seconds();
        for (int index = 2; index < argc; index++) {
            chaincrf_result result;
            check_status(
                chaincrf_tag_rows(tagger, sequences[index], word_counts[index], 1, 0, &result));
            for (size_t token = 0; token < result.token_count; token++) {
                checksum += chaincrf_model_get_label_name(model, result.labels[token]).length;
            }
        }
        best_seconds = fmin(best_seconds, get_seconds() - start_seconds);
    }
    printf("%.9f %zu\n", best_seconds, checksum);
    return EXIT_SUCCESS;
}
