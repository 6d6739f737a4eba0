/* Holds a problem's features against a family's list of those that it takes. */
#ifndef RAPT_CORE_FEATURES_H
#define RAPT_CORE_FEATURES_H

#include "rules/features.h"

#define RAPT_REASON_BYTES 512

/* Appends the words of the features to a text. */
void rapt_feature_words(rapt_features features, const char *separator, char *text, size_t size);

/* Whether the problem has a feature that is not listed. If so, `reason` names each such one. */
bool rapt_list_refuses(rapt_features listed, const rapt_problem *problem,
                       char reason[RAPT_REASON_BYTES]);

#endif
