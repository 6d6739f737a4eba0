/* Classes of shapes, tables of them, and the look-up that plans use. */
#include "gpu/tuning/columns.h"

#include "gpu/base/architectures.h"
#include "rules/number.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_ENTRIES 20000

/* The features that tell classes apart. The file format fixes their words and order. */
/* clang-format off */
#define FEATURES(X)                                                                                \
    X("softcap", SOFTCAP)                                                                          \
    X("alibi", ALIBI)                                                                              \
    X("bias", BIAS)                                                                                \
    X("d_bias", D_BIAS)                                                                            \
    X("mask", MASK)                                                                                \
    X("block_mask", BLOCK_MASK)                                                                    \
    X("dropout", DROPOUT)                                                                          \
    X("qv", QV)                                                                                    \
    X("deterministic", DETERMINISTIC)                                                              \
    X("wide_out", WIDE_OUT)
/* clang-format on */
#define FEATURE_NAME(word, name) word,
#define FEATURE_BIT(word, name) RAPT_FEATURE(name),

enum { HALF, SINGLE, FP8, FP8_CACHE };
enum { FULL, CAUSAL, WINDOW };
enum { DENSE, PACKED, PAGED };

static const char *const passes[] = {"fwd", "bwd", NULL};
static const char *const types[] = {"16bit", "fp32", "fp8", "fp8_kv", NULL};
static const char *const masks[] = {"none", "causal", "window", NULL};
static const char *const layouts[] = {"dense", "packed", "paged", NULL};
static const char *const features[] = {FEATURES(FEATURE_NAME) NULL};

#define FEATURE_COUNT (sizeof features / sizeof *features - 1)

const rapt_tuning_column rapt_tuning_columns[RAPT_TUNE_COLUMNS] = {
    {"pass", passes, RAPT_BACKWARD},
    {"type", types, FP8_CACHE},
    {"mask", masks, WINDOW},
    {"layout", layouts, PAGED},
    {"features", features, (1 << FEATURE_COUNT) - 1},
    {"dim_qk", NULL, INT32_MAX},
    {"dim_v", NULL, INT32_MAX},
    {"group", NULL, INT32_MAX},
    {"heads", NULL, INT32_MAX},
    {"len_q", NULL, INT32_MAX},
    {"len_k", NULL, INT32_MAX},
};

static int type_of(const rapt_problem *p) {
    if (rapt_is_fp8(p->k.type)) return rapt_is_fp8(p->q.type) ? FP8 : FP8_CACHE;
    return p->q.type == RAPT_F32 ? SINGLE : HALF;
}

/* By flags, which a plan binds, and not by values, which belong to each run. */
static int mask_of(const rapt_problem *p) {
    if (p->flags & RAPT_HAS_WINDOW_LEFT || p->chunk) return WINDOW;
    return p->flags & (RAPT_CAUSAL | RAPT_HAS_WINDOW_RIGHT) ? CAUSAL : FULL;
}

static int layout_of(const rapt_problem *p) {
    if (p->page_table) return PAGED;
    return p->queries.offsets || p->keys.offsets ? PACKED : DENSE;
}

static int features_of(const rapt_problem *p, rapt_pass pass) {
    static const rapt_features known[] = {FEATURES(FEATURE_BIT)};
    rapt_features present = rapt_features_of(p);
    if (pass == RAPT_FORWARD) present &= ~RAPT_FEATURE(DETERMINISTIC);
    int bits = 0;
    for (size_t i = 0; i < FEATURE_COUNT; i++) bits |= ((present & known[i]) != 0) << i;
    return bits;
}

/* Of a sequence; the mean if they are packed. */
static int64_t length_of(const rapt_sequences *sequences, int64_t tokens, int64_t batch) {
    return sequences->offsets && batch ? (tokens + batch - 1) / batch : tokens;
}

/* The class that holds just this problem. */
static rapt_tuning_entry point_of(const char *arch, const rapt_problem *p, rapt_pass pass) {
    const int64_t values[RAPT_TUNE_COLUMNS] = {
        [RAPT_TUNE_PASS] = pass,
        [RAPT_TUNE_TYPE] = type_of(p),
        [RAPT_TUNE_MASK] = mask_of(p),
        [RAPT_TUNE_LAYOUT] = layout_of(p),
        [RAPT_TUNE_FEATURES] = features_of(p, pass),
        [RAPT_TUNE_DIM_QK] = p->dim_qk,
        [RAPT_TUNE_DIM_V] = p->dim_v,
        [RAPT_TUNE_GROUP] = p->heads_q / p->heads_kv,
        [RAPT_TUNE_HEADS] = p->batch * p->heads_q,
        [RAPT_TUNE_LEN_Q] = length_of(&p->queries, p->len_q, rapt_likely_batch(p)),
        [RAPT_TUNE_LEN_K] = length_of(&p->keys, p->len_k, rapt_likely_batch(p)),
    };
    rapt_tuning_entry entry = {0};
    snprintf(entry.arch, sizeof entry.arch, "%s", arch);
    for (int i = 0; i < RAPT_TUNE_COLUMNS; i++) {
        entry.ranges[i].low = entry.ranges[i].high = (int32_t)values[i];
    }
    return entry;
}

rapt_tuning_entry rapt_tuning_class(const char *arch, const rapt_problem *problem, rapt_pass pass) {
    rapt_tuning_entry entry = point_of(arch, problem, pass);
    for (int i = RAPT_TUNE_GROUP; i < RAPT_TUNE_COLUMNS; i++) {
        if (entry.ranges[i].low < 2) continue;
        int64_t high = 2;
        while (high < entry.ranges[i].high) high *= 2;
        entry.ranges[i].low = (int32_t)(high / 2 + 1);
        entry.ranges[i].high = (int32_t)(high < INT32_MAX ? high : INT32_MAX);
    }
    return entry;
}

static int compare_classes(const rapt_tuning_entry *a, const rapt_tuning_entry *b) {
    int order = strcmp(a->arch, b->arch);
    for (int i = 0; !order && i < RAPT_TUNE_COLUMNS; i++) {
        order = a->ranges[i].low - b->ranges[i].low;
        if (!order) order = a->ranges[i].high - b->ranges[i].high;
    }
    return order;
}

/* Where the class is, or would go. */
static size_t place_of(const rapt_tuning_table *table, const rapt_tuning_entry *like) {
    size_t low = 0, high = table->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (compare_classes(&table->entries[middle], like) < 0) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

const rapt_tuning_entry *rapt_tuning_get(const rapt_tuning_table *table,
                                         const rapt_tuning_entry *like) {
    size_t place = place_of(table, like);
    bool found = place < table->count && compare_classes(&table->entries[place], like) == 0;
    return found ? &table->entries[place] : NULL;
}

rapt_status rapt_tuning_reserve(rapt_tuning_table *table, size_t count) {
    RAPT_REQUIRE(count <= MAX_ENTRIES, "a tuning table may have at most %d entries", MAX_ENTRIES);
    if (count <= table->capacity) return RAPT_OK;
    rapt_tuning_entry *entries = realloc(table->entries, 2 * count * sizeof *entries);
    if (!entries) return rapt_fail(RAPT_OUT_OF_MEMORY, "no memory for a tuning table");
    table->entries = entries;
    table->capacity = 2 * count;
    return RAPT_OK;
}

rapt_status rapt_tuning_put(rapt_tuning_table *table, const rapt_tuning_entry *entry) {
    RAPT_REQUIRE(entry->settings.family[0] || entry->settings.count, "the entry has no settings");
    size_t place = place_of(table, entry);
    if (!rapt_tuning_get(table, entry)) {
        RAPT_TRY(rapt_tuning_reserve(table, table->count + 1));
        memmove(table->entries + place + 1, table->entries + place,
                (table->count++ - place) * sizeof *entry);
    }
    table->entries[place] = *entry;
    return RAPT_OK;
}

void rapt_tuning_remove(rapt_tuning_table *table, size_t index) {
    memmove(table->entries + index, table->entries + index + 1,
            (--table->count - index) * sizeof *table->entries);
}

void rapt_tuning_free(rapt_tuning_table *table) {
    free(table->entries);
    *table = (rapt_tuning_table){0};
}

/* How many shapes the entry's class holds, or 0 unless they include all of `like`'s. */
static double size_if_covering(const rapt_tuning_entry *entry, const rapt_tuning_entry *like) {
    double size = 1;
    for (int i = 0; i < RAPT_TUNE_COLUMNS; i++) {
        int32_t low = entry->ranges[i].low, high = entry->ranges[i].high;
        if (low > like->ranges[i].low || high < like->ranges[i].high) return 0;
        size *= (double)high - low + 1;
    }
    return strcmp(entry->arch, like->arch) == 0 ? size : 0;
}

const rapt_tuning_entry *rapt_tuning_cover(const rapt_tuning_table *table,
                                           const rapt_tuning_entry *like) {
    const rapt_tuning_entry *best = NULL;
    double best_size = 0;
    for (size_t i = 0; i < table->count; i++) {
        const rapt_tuning_entry *entry = &table->entries[i];
        double size = entry == like ? 0 : size_if_covering(entry, like);
        if (size > 0 && (!best || size < best_size)) {
            best = entry;
            best_size = size;
        }
    }
    return best;
}

/* Neither changes once `loaded` is set. */
static rapt_tuning_table users, built_in;
static atomic_bool loaded;
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

static rapt_status load_tables(void) {
    if (loaded) return RAPT_OK;
    RAPT_TRY(rapt_tuning_read_built_in(&built_in));
    const char *path = rapt_variable("RAPT_TUNING");
    rapt_status status = path ? rapt_tuning_read(path, &users) : RAPT_OK;
    if (status != RAPT_OK) return rapt_fail(status, "RAPT_TUNING: %s", rapt_last_error());
    loaded = true;
    return RAPT_OK;
}

rapt_status rapt_tuning_find(const rapt_target *target, const rapt_problem *problem, rapt_pass pass,
                             const rapt_tuning_entry **entry) {
    *entry = NULL;
    pthread_mutex_lock(&loading);
    rapt_status status = load_tables();
    pthread_mutex_unlock(&loading);
    if (status != RAPT_OK || !(users.count || built_in.count)) return status;

    rapt_build relatives[RAPT_MAX_BUILDS];
    int count = rapt_builds_for(target, relatives);
    for (int i = 0; i < count && !*entry; i++) {
        rapt_tuning_entry point = point_of(relatives[i].target.arch, problem, pass);
        *entry = rapt_tuning_cover(&users, &point);
        if (!*entry) *entry = rapt_tuning_cover(&built_in, &point);
    }
    return RAPT_OK;
}
