/* The terms that the rows of fields.def use. */
#ifndef RAPT_CORE_FIELDS_H
#define RAPT_CORE_FIELDS_H

/* The feature of a field that every family must heed: the bit after those of rules/features.h. */
#define RAPT_FEATURE_NUMBER_NONE RAPT_FEATURE_COUNT

/* What an axis of a tensor counts. */
typedef enum rapt_axis {
    ONE, /* the tensor lacks this axis */
    TWO,
    BATCH,
    QUERY_ENTRIES, /* the batch, or 1 when the queries are packed */
    KEY_ENTRIES,   /* the batch, cache entries or pages, or 1 when the keys are packed */
    NEW_ENTRIES,   /* the batch, or 1 when the new keys are packed */
    SCORE_ENTRIES, /* the batch, though packed sequences may share one entry */
    LEN_Q,
    LEN_K,
    STORED_KEYS, /* len_k, or the size of a page */
    LEN_NEW,
    HEADS_Q,
    HEADS_KV,
    DIM_QK,
    DIM_V,
    BLOCKS_Q,
    BLOCKS_K,
    DRAFTS,
    INDICES,
    ROTARY_ROWS,
    ROTARY_PAIRS,
    AXIS_KINDS
} rapt_axis;

/* The element types that a tensor may have. */
typedef enum rapt_type_rule {
    FP32,
    ANY_FLOAT, /* fp32, fp16 or bf16 */
    BOOLEAN,
    INT32,
    QUERY_TYPE,
    KEY_TYPE,
    OUTPUT_TYPE,
    AS_Q,
    AS_K,
    AS_OUT,
    AS_COS,
    AS_Q_OR_FP32,
    AS_BIAS_OR_FP32,
    AS_SINKS_OR_FP32
} rapt_type_rule;

/* What one pass does with a tensor or an array. */
enum {
    UNUSED = 0,
    READ = 1 << 0,
    WRITTEN = 1 << 1,
    NEEDED = 1 << 2,
    UPDATED = READ | WRITTEN,
    INPUT = READ | NEEDED,
    RESULT = WRITTEN | NEEDED,
    CACHED = INPUT | 1 << 3,          /* also written, when there are new keys */
    SUMMED = WRITTEN | 1 << 4,        /* over every axis of stride 0 */
    BATCH_REDUCED = WRITTEN | 1 << 5, /* over the batch, if its stride is 0 */
    TANGENT = 1 << 6,                 /* unused, except in the pass's tangent */
    TANGENT_INPUT = TANGENT | INPUT,
    TANGENT_RESULT = TANGENT | RESULT,
    TANGENT_WRITTEN = TANGENT | WRITTEN,
};

/* The initialiser of a field's role in each rapt_pass. */
#define RAPT_PASS_COUNT 4
#define RAPT_PLAIN_ROLE(role) ((role)&TANGENT ? UNUSED : (role))
#define RAPT_ROLES(forward, backward)                                                              \
    {                                                                                              \
        RAPT_PLAIN_ROLE(forward), RAPT_PLAIN_ROLE(backward), (forward) & ~TANGENT,                 \
            (backward) & ~TANGENT                                                                  \
    }

/* What a plan fixes of a field, for all its runs. */
enum {
    FREE,
    SAME,
    AT_MOST,
    SAME_USE,   /* whether it is set */
    IF_PLANNED, /* a run may set it only if the plan did */
};

/* The words in an array. */
typedef enum rapt_words {
    PER_SEQUENCE, /* batch */
    BOUNDS,       /* batch + 1 */
    PAGE_ROWS,
    FAULT_WORD,
    SEED_WORD,
    STATE_WORDS,  /* a seed and an offset */
    ORIGIN_WORDS, /* a sequence and a head */
    MEMO_BYTES,   /* mask_memo_size */
} rapt_words;

#endif
