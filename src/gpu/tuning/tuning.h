/* The tuning database: tables that give kernel settings to classes of shapes.
 * docs/kernels.md describes the file format. */
#ifndef RAPT_GPU_TUNING_H
#define RAPT_GPU_TUNING_H

#include "gpu/base/runtime.h"

#define RAPT_TUNING_VERSION 1
#define RAPT_TUNING_LINE_BYTES 1024

/* What a class is made of. The first five are codes of words, and the rest are counts. */
enum {
    RAPT_TUNE_PASS,
    RAPT_TUNE_TYPE,
    RAPT_TUNE_MASK,
    RAPT_TUNE_LAYOUT,
    RAPT_TUNE_FEATURES,
    RAPT_TUNE_DIM_QK,
    RAPT_TUNE_DIM_V,
    RAPT_TUNE_GROUP, /* query heads to a KV head */
    RAPT_TUNE_HEADS, /* batch times query heads */
    RAPT_TUNE_LEN_Q,
    RAPT_TUNE_LEN_K,
    RAPT_TUNE_COLUMNS
};

typedef struct rapt_tuning_entry {
    char arch[16];
    struct {
        int32_t low, high; /* both included */
    } ranges[RAPT_TUNE_COLUMNS];
    rapt_settings settings;
} rapt_tuning_entry;

/* Starts zeroed. It is kept sorted, and no two entries have the same class. */
typedef struct rapt_tuning_table {
    rapt_tuning_entry *entries;
    size_t count, capacity;
} rapt_tuning_table;

/* The entry, with no settings yet, that a tuner should record for a normalised problem: its own
 * words and head dims, and the counts up to the next power of two. */
rapt_tuning_entry rapt_tuning_class(const char *arch, const rapt_problem *problem, rapt_pass pass);

/* Adds an entry, or replaces the one of the same class. */
rapt_status rapt_tuning_put(rapt_tuning_table *table, const rapt_tuning_entry *entry);
/* The entry of exactly this class, or null. */
const rapt_tuning_entry *rapt_tuning_get(const rapt_tuning_table *table,
                                         const rapt_tuning_entry *like);
/* The narrowest entry that covers the whole class of `like`, other than `like` itself, or null. */
const rapt_tuning_entry *rapt_tuning_cover(const rapt_tuning_table *table,
                                           const rapt_tuning_entry *like);
void rapt_tuning_remove(rapt_tuning_table *table, size_t index);
void rapt_tuning_free(rapt_tuning_table *table);

/* These lay entries over a table's, so reading two files merges them. A refused file adds none. */
rapt_status rapt_tuning_parse(const char *text, size_t size, const char *origin,
                              rapt_tuning_table *table);
rapt_status rapt_tuning_read(const char *path, rapt_tuning_table *table);
rapt_status rapt_tuning_read_built_in(rapt_tuning_table *table);

/* Fails unless a GPU family has this name. */
rapt_status rapt_family_check(const char *name);

/* One row of a file, with no newline; of the column names if `entry` is null. */
void rapt_tuning_format(const rapt_tuning_entry *entry, char line[RAPT_TUNING_LINE_BYTES]);
/* Replaces the file in one step. */
rapt_status rapt_tuning_write(const char *path, const rapt_tuning_table *table);

/* What plans use: the entry for a problem, from RAPT_TUNING's file or the built-in tables, or null.
 * The file is read on the first call. */
rapt_status rapt_tuning_find(const rapt_target *target, const rapt_problem *problem, rapt_pass pass,
                             const rapt_tuning_entry **entry);

#endif
