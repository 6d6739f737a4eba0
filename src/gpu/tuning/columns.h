/* The names and words of a tuning table's columns. */
#ifndef RAPT_GPU_TUNING_COLUMNS_H
#define RAPT_GPU_TUNING_COLUMNS_H

#include "gpu/tuning/tuning.h"

typedef struct rapt_tuning_column {
    const char *name;
    const char *const *words; /* null for a count; a word's index is its code, or a feature's bit */
    int32_t largest;
} rapt_tuning_column;

extern const rapt_tuning_column rapt_tuning_columns[RAPT_TUNE_COLUMNS];

/* Makes room for `count` entries in all, so that rapt_tuning_put cannot fail. */
rapt_status rapt_tuning_reserve(rapt_tuning_table *table, size_t count);

#endif
