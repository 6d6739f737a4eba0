#include "core/features.h"

#include "core/error.h"

#include <stdio.h>

_Static_assert(RAPT_FEATURE_COUNT <= 64, "rapt_features must have a bit for each");

#define WORD(name, word, condition) word,
static const char *const words[] = {RAPT_FEATURE_ROWS(WORD)};

void rapt_feature_words(rapt_features features, const char *separator, char *text, size_t size) {
    for (int i = 0; i < RAPT_FEATURE_COUNT; i++) {
        if (features >> i & 1) rapt_append(text, size, separator, words[i]);
    }
}

bool rapt_list_refuses(rapt_features listed, const rapt_problem *problem,
                       char reason[RAPT_REASON_BYTES]) {
    rapt_features unlisted = rapt_features_of(problem) & ~listed;
    if (!unlisted) return false;
    int used = snprintf(reason, RAPT_REASON_BYTES, "it does not take ");
    rapt_feature_words(unlisted, " or ", reason + used, RAPT_REASON_BYTES - (size_t)used);
    return true;
}
