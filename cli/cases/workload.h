/* A case made concrete: the shape, place and contents of each array. */
#ifndef RAPT_CLI_WORKLOAD_H
#define RAPT_CLI_WORKLOAD_H

#include "cases/case.h"
#include "cases/device.h"

/* Of 0xff on each side of every array and of the workspace. */
#define GUARD_BYTES 1024

typedef struct array {
    rapt_type type;         /* absent if the case has no such tensor */
    unsigned reads, writes; /* the passes that do */
    int64_t extent[4];      /* 1 on an axis that is broadcast */
    int64_t stride[4];      /* in memory */
    int64_t natural[4];     /* the strides of the dense layout, which number the values */
    int64_t lead, span;     /* elements before the first, and in all, gaps included */
    int64_t offset;         /* bytes from the start of the workload's memory */
    /* An input repeats after `period` values, so a huge one is quick to make and to look up. One
     * more row follows, so that no row wraps. */
    float *values;
    int64_t period;
} array;

/* Tokens start to start + length of a token axis. */
typedef struct stretch {
    int64_t start, length, position;
} stretch;

typedef struct sequence {
    stretch queries, keys, added; /* `keys` ends with the added ones */
    int64_t entry;                /* of the cache or the page table */
} sequence;

/* The arrays of 32-bit words. Each of the three sides has one of each of the first five. */
enum { W_OFFSETS, W_STARTS, W_LENGTHS, W_LENGTH_SUMS, W_POSITIONS, WORDS_PER_SIDE };
enum {
    W_PAGE_TABLE = 3 * WORDS_PER_SIDE,
    W_CACHE_INDEX,
    W_ROTARY_POSITIONS,
    W_DROPOUT,
    W_FAULTS,
    W_KEY_INDICES,
    W_CAPTURED, /* the bytes of each captured tensor */
    WORD_ARRAYS = W_CAPTURED + RAPT_MAX_CAPTURED
};

typedef struct words {
    int64_t count, offset; /* the array is given when `offset` is not 0 */
    int32_t *values;
} words;

typedef struct workload {
    const attention_case *c;
    device_name device;
    array arrays[TENSOR_COUNT];
    words words[WORD_ARRAYS];
    int64_t cache_entries, page_columns;
    int64_t cache_bytes; /* from k's offset to the end of v */
    int64_t bytes;       /* of the arrays and their guards; copies and the workspace follow */

    /* Set by workload_load. */
    char *memory;
    rapt_captured captured[RAPT_MAX_CAPTURED];
    sequence *sequences;
    int32_t *query_owners, *key_owners, *added_owners; /* [entry][token]: a sequence, or -1 */
    int64_t cache_copies, workspace_offset;
} workload;

/* workload.c: shapes. */
rapt_status workload_describe(const attention_case *c, device_name device, workload *w);
/* The problem over one copy of the cache; copy 0 is the first. */
rapt_problem workload_problem(const workload *w, rapt_pass pass, int64_t copy);
sequence sequence_of(const attention_case *c, int64_t b);
/* The keys of its sequence that query `row` sees, masks aside, and its position. */
stretch visible_keys(const attention_case *c, const sequence *s, int64_t row);
/* How many of its first pages are the first sequence's. They hold no appended key. */
int64_t shared_pages(const attention_case *c, const sequence *s);
bool is_decoding(const attention_case *c, rapt_pass pass);
double case_flops(const attention_case *c, rapt_pass pass);
double case_cache_bytes(const attention_case *c);
uint64_t dropout_seed_of(const attention_case *c);
#define DROPOUT_OFFSET 0x100000005U

/* workload_data.c: contents. */
rapt_status workload_load(workload *w, int64_t cache_copies, int64_t workspace);
/* Puts NaNs in all that the pass writes, and in the workspace and its guard. */
rapt_status workload_soil(const workload *w, rapt_pass pass, int64_t workspace);
rapt_status workload_run(const workload *w, const rapt_plan *plan, rapt_pass pass, int64_t copy,
                         int64_t threads);
void workload_free(workload *w);
/* Where key `token` of a sequence lies in k and v. */
void key_place(const workload *w, const sequence *s, int64_t token, int64_t place[2]);

/* sparse_data.c: the contents of the lists, and a row of DeepSeek's cache from its values. */
void fill_lists(const workload *w);
void store_fp8_row(const workload *w, char *cache, const int64_t place[3]);

/* The keys that one entry of a list stands for. */
static inline int64_t block_of(const attention_case *c) {
    return larger(c->key_block, 1);
}

static inline int64_t list_heads(const attention_case *c) {
    return c->shared_indices ? 1 : c->heads_kv;
}

/* Where a query's list starts among the words of W_KEY_INDICES. */
static inline int64_t list_at(const attention_case *c, int64_t b, int64_t token, int64_t kv_head) {
    int64_t row = (c->queries.lens.count ? 0 : b) * c->len_q + token;
    return (row * list_heads(c) + kv_head % list_heads(c)) * c->indices;
}

static inline int64_t row_count(const array *a) {
    return a->extent[0] * a->extent[1] * a->extent[2];
}

static inline int64_t array_bytes(const array *a) {
    return a->span * formats[a->type].bytes;
}

/* Rows are numbered by batch, then token, then head. */
static inline void row_place(const array *a, int64_t row, int64_t place[3]) {
    place[0] = row / a->extent[2] / a->extent[1];
    place[1] = row / a->extent[2] % a->extent[1];
    place[2] = row % a->extent[2];
}

static inline int64_t stored_at(const array *a, const int64_t place[3]) {
    return a->lead + place[0] * a->stride[0] + place[1] * a->stride[1] + place[2] * a->stride[2];
}

static inline int64_t value_index(const array *a, int64_t b, int64_t token, int64_t head,
                                  int64_t last) {
    const int64_t *n = a->natural;
    return (b * n[0] + token * n[1] + head * n[2] + last * n[3]) % a->period;
}

static inline const float *input_row(const array *a, int64_t b, int64_t token, int64_t head) {
    return a->values + value_index(a, b, token, head, 0);
}

static inline double input_value(const array *a, int64_t b, int64_t token, int64_t head,
                                 int64_t last, double absent) {
    return a->type ? a->values[value_index(a, b, token, head, last)] : absent;
}

#endif
