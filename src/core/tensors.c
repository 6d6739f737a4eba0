#include "core/tensors.h"

#include "rules/number.h"

#include <inttypes.h>
#include <stdio.h>

#define ONLY_F32 RAPT_TYPE_BIT(RAPT_F32)
#define FP8_TYPES (RAPT_TYPE_BIT(RAPT_E4M3) | RAPT_TYPE_BIT(RAPT_E4M3_FNUZ))

/* What an axis counts. The *_ENTRIES are batch axes that packing collapses. */
typedef enum axis {
    ONE,
    TWO,
    BATCH,
    QUERY_ENTRIES,
    KEY_ENTRIES,
    NEW_ENTRIES,
    LEN_Q,
    LEN_K,
    STORED_KEYS,
    LEN_NEW,
    HEADS_Q,
    HEADS_KV,
    DIM_QK,
    DIM_V,
    BLOCKS_Q,
    BLOCKS_K,
    ROTARY_ROWS,
    ROTARY_PAIRS,
    AXIS_KINDS
} axis;

typedef enum type_rule {
    FP32,
    FLOAT,
    BOOLEAN,
    QUERY,
    KEY,
    OUTPUT,
    AS_Q,
    AS_K,
    AS_COS,
    AS_Q_OR_FP32,
    AS_BIAS_OR_FP32,
    AS_SINKS_OR_FP32
} type_rule;

/* A tensor's role in one pass. */
enum {
    UNUSED = 0,
    READ = 1 << 0,
    WRITTEN = 1 << 1,
    NEEDED = 1 << 2,
    SUMMED = 1 << 3,        /* written, and summed over any axis of stride 0 */
    BATCH_REDUCED = 1 << 4, /* with WRITTEN: only the batch axis may have stride 0 */
    APPENDED_TO = 1 << 5,   /* written when there are new keys */
    SCORE_SHAPED = 1 << 6,  /* with WRITTEN: packed sequences may share one batch entry */
};

typedef struct field {
    const char *name;
    size_t offset;
    axis axes[4];
    type_rule types;
    unsigned forward, backward;
} field;

#define FIELD(name) #name, offsetof(rapt_problem, name)

/* A tensor comes after those that its type depends on. */
static const field fields[] = {
    {FIELD(q), {QUERY_ENTRIES, LEN_Q, HEADS_Q, DIM_QK}, QUERY, NEEDED, NEEDED},
    {FIELD(k), {KEY_ENTRIES, STORED_KEYS, HEADS_KV, DIM_QK}, KEY, NEEDED | APPENDED_TO, NEEDED},
    {FIELD(v), {KEY_ENTRIES, STORED_KEYS, HEADS_KV, DIM_V}, AS_K, NEEDED | APPENDED_TO, NEEDED},
    {FIELD(out), {QUERY_ENTRIES, LEN_Q, HEADS_Q, DIM_V}, OUTPUT, NEEDED | WRITTEN, NEEDED},
    {FIELD(lse), {QUERY_ENTRIES, LEN_Q, HEADS_Q, ONE}, FP32, WRITTEN, READ},
    {FIELD(stats), {QUERY_ENTRIES, LEN_Q, HEADS_Q, TWO}, FP32, WRITTEN, READ},
    {FIELD(max_logit), {BATCH, ONE, HEADS_Q, ONE}, FP32, WRITTEN | BATCH_REDUCED, UNUSED},
    {FIELD(bias), {BATCH, LEN_Q, HEADS_Q, LEN_K}, FLOAT, READ, READ},
    {FIELD(mask), {BATCH, LEN_Q, HEADS_Q, LEN_K}, BOOLEAN, READ, READ},
    {FIELD(block_mask), {BATCH, BLOCKS_Q, HEADS_Q, BLOCKS_K}, BOOLEAN, READ, READ},
    {FIELD(probs), {BATCH, LEN_Q, HEADS_Q, LEN_K}, FLOAT, WRITTEN | SCORE_SHAPED, UNUSED},
    {FIELD(dropout_mask), {BATCH, LEN_Q, HEADS_Q, LEN_K}, BOOLEAN, WRITTEN | SCORE_SHAPED, UNUSED},
    {FIELD(alibi_slopes), {BATCH, ONE, HEADS_Q, ONE}, FP32, READ, READ},
    {FIELD(sinks), {BATCH, ONE, HEADS_Q, ONE}, FLOAT, READ, READ},
    {FIELD(d_out), {QUERY_ENTRIES, LEN_Q, HEADS_Q, DIM_V}, AS_Q_OR_FP32, UNUSED, NEEDED},
    {FIELD(d_lse), {QUERY_ENTRIES, LEN_Q, HEADS_Q, ONE}, FP32, UNUSED, READ},
    {FIELD(d_q), {QUERY_ENTRIES, LEN_Q, HEADS_Q, DIM_QK}, AS_Q_OR_FP32, UNUSED, WRITTEN},
    {FIELD(d_k), {KEY_ENTRIES, LEN_K, HEADS_KV, DIM_QK}, AS_Q_OR_FP32, UNUSED, WRITTEN},
    {FIELD(d_v), {KEY_ENTRIES, LEN_K, HEADS_KV, DIM_V}, AS_Q_OR_FP32, UNUSED, WRITTEN},
    {FIELD(d_bias), {BATCH, LEN_Q, HEADS_Q, LEN_K}, AS_BIAS_OR_FP32, UNUSED, SUMMED},
    {FIELD(d_sinks), {BATCH, ONE, HEADS_Q, ONE}, AS_SINKS_OR_FP32, UNUSED, SUMMED},
    {FIELD(k_new), {NEW_ENTRIES, LEN_NEW, HEADS_KV, DIM_QK}, AS_Q, READ, UNUSED},
    {FIELD(v_new), {NEW_ENTRIES, LEN_NEW, HEADS_KV, DIM_V}, AS_Q, READ, UNUSED},
    {FIELD(rotary_cos), {ONE, ROTARY_ROWS, ONE, ROTARY_PAIRS}, FLOAT, READ, UNUSED},
    {FIELD(rotary_sin), {ONE, ROTARY_ROWS, ONE, ROTARY_PAIRS}, AS_COS, READ, UNUSED},
    {FIELD(qv), {QUERY_ENTRIES, LEN_Q, HEADS_Q, DIM_V}, AS_Q, READ, UNUSED},
    {FIELD(q_descale), {BATCH, ONE, HEADS_KV, ONE}, FP32, READ, UNUSED},
    {FIELD(k_descale), {BATCH, ONE, HEADS_KV, ONE}, FP32, READ, UNUSED},
    {FIELD(v_descale), {BATCH, ONE, HEADS_KV, ONE}, FP32, READ, UNUSED},
};

#define FIELDS_END (fields + sizeof fields / sizeof *fields)

static const rapt_tensor *tensor_of(const rapt_problem *p, const field *f) {
    return (const rapt_tensor *)((const char *)p + f->offset);
}

const char *rapt_type_name(rapt_type type) {
    static const char *const names[] = {"absent", "fp32",     "fp16", "bf16",
                                        "e4m3",   "e4m3fnuz", "bool"};
    return (unsigned)type <= RAPT_BOOL ? names[type] : "unknown";
}

static unsigned type_bit(rapt_type type) {
    return type > RAPT_ABSENT && type <= RAPT_BOOL ? RAPT_TYPE_BIT(type) : 0;
}

static unsigned allowed_types(const rapt_problem *p, type_rule rule, rapt_pass pass) {
    unsigned as_q = type_bit(p->q.type);
    unsigned fp8 = pass == RAPT_FORWARD ? FP8_TYPES : 0;
    switch (rule) {
    case FP32:
        return ONLY_F32;
    case FLOAT:
        return RAPT_FLOAT_TYPES;
    case BOOLEAN:
        return RAPT_TYPE_BIT(RAPT_BOOL);
    case QUERY:
        return RAPT_FLOAT_TYPES | fp8;
    case KEY:
        return as_q | (rapt_type_size(p->q.type) == 2 ? fp8 : 0);
    case OUTPUT:
        return rapt_is_fp8(p->q.type) ? RAPT_FLOAT_TYPES : as_q | ONLY_F32;
    case AS_Q:
        return as_q;
    case AS_K:
        return type_bit(p->k.type);
    case AS_COS:
        return type_bit(p->rotary_cos.type);
    case AS_Q_OR_FP32:
        return as_q | ONLY_F32;
    case AS_BIAS_OR_FP32:
        return type_bit(p->bias.type) | ONLY_F32;
    case AS_SINKS_OR_FP32:
        return type_bit(p->sinks.type) | ONLY_F32;
    }
    return 0;
}

static rapt_status wrong_type(const rapt_tensor *t, const rapt_tensor_rule *rule) {
    char choices[80] = "";
    int used = 0;
    for (rapt_type type = RAPT_F32; type <= RAPT_BOOL; type++) {
        if (!(rule->types & RAPT_TYPE_BIT(type))) continue;
        const char *joint = rule->types >> type == 1 ? " or " : ", ";
        used += snprintf(choices + used, sizeof choices - (size_t)used, "%s%s", used ? joint : "",
                         rapt_type_name(type));
    }
    return rapt_fail(RAPT_INVALID_ARGUMENT, "%s.type is %s (%d), but here it must be %s",
                     rule->name, rapt_type_name(t->type), (int)t->type, choices);
}

rapt_status rapt_tensor_check(const rapt_tensor *t, const rapt_tensor_rule *rule,
                              rapt_stage stage) {
    if (!(type_bit(t->type) & rule->types)) return wrong_type(t, rule);
    bool empty = !rule->extent[0] || !rule->extent[1] || !rule->extent[2] || !rule->extent[3];
    for (int a = 0; a < 4; a++) {
        int64_t stride = t->stride[a];
        int64_t reach;
        RAPT_REQUIRE(!__builtin_mul_overflow(stride, rule->extent[a] > 1 ? rule->extent[a] - 1 : 1,
                                             &reach) &&
                         reach >= -RAPT_MAX_ELEMENTS && reach <= RAPT_MAX_ELEMENTS,
                     "%s.stride[%d] is %" PRId64 ", so its %" PRId64
                     " entries reach past 2^56 elements",
                     rule->name, a, stride, rule->extent[a]);
        RAPT_REQUIRE(stride || !(rule->distinct_axes >> a & 1) || rule->extent[a] < 2 || empty,
                     "%s.stride[%d] is 0 on an axis of %" PRId64
                     " entries, but a tensor that is written cannot broadcast",
                     rule->name, a, rule->extent[a]);
    }
    int size = rapt_type_size(t->type);
    RAPT_REQUIRE(!((uintptr_t)t->data & (uintptr_t)(size - 1)),
                 "%s.data is %p, which is not aligned to its %d-byte elements", rule->name, t->data,
                 size);
    RAPT_REQUIRE(t->data || empty || stage == RAPT_PLANNING, "%s.data is null", rule->name);
    return RAPT_OK;
}

static int64_t blocks(int64_t tokens, int64_t block) {
    return block ? (tokens + block - 1) / block : 0;
}

int64_t rapt_key_entries(const rapt_problem *p) {
    if (p->page_table) return p->page_count;
    return p->cache_index ? p->cache_entries : p->batch;
}

static bool is_packed(const rapt_problem *p, axis batch_axis) {
    return (batch_axis == QUERY_ENTRIES && p->queries.offsets) ||
           (batch_axis == KEY_ENTRIES && p->keys.offsets) ||
           (batch_axis == NEW_ENTRIES && p->new_keys.offsets);
}

static unsigned distinct_axes(const rapt_problem *p, unsigned role) {
    if (!(role & WRITTEN) && !(role & APPENDED_TO && p->k_new.type)) return 0;
    bool shares_batch =
        role & BATCH_REDUCED || (role & SCORE_SHAPED && (p->queries.offsets || p->keys.offsets));
    return shares_batch ? 0xe : 0xf;
}

rapt_status rapt_tensors_check(const rapt_problem *p, rapt_pass pass, rapt_stage stage) {
    const int64_t extents[AXIS_KINDS] = {
        [ONE] = 1,
        [TWO] = 2,
        [BATCH] = p->batch,
        [QUERY_ENTRIES] = p->batch,
        [KEY_ENTRIES] = rapt_key_entries(p),
        [NEW_ENTRIES] = p->batch,
        [LEN_Q] = p->len_q,
        [LEN_K] = p->len_k,
        [STORED_KEYS] = p->page_table ? p->page_size : p->len_k,
        [LEN_NEW] = p->len_new,
        [HEADS_Q] = p->heads_q,
        [HEADS_KV] = p->heads_kv,
        [DIM_QK] = p->dim_qk,
        [DIM_V] = p->dim_v,
        [BLOCKS_Q] = blocks(p->len_q, p->block_q),
        [BLOCKS_K] = blocks(p->len_k, p->block_k),
        [ROTARY_ROWS] = p->rotary_rows,
        [ROTARY_PAIRS] = p->rotary_dim / 2,
    };
    for (const field *f = fields; f < FIELDS_END; f++) {
        const rapt_tensor *t = tensor_of(p, f);
        unsigned role = pass == RAPT_FORWARD ? f->forward : f->backward;
        if (!t->type && !(role & NEEDED)) {
            RAPT_REQUIRE(!t->data, "%s.data is set, but %s.type is not", f->name, f->name);
            continue;
        }
        RAPT_REQUIRE(role, "%s is given, but only the %s pass takes it", f->name,
                     pass == RAPT_FORWARD ? "backward" : "forward");
        rapt_tensor_rule rule = {
            f->name,
            {extents[f->axes[0]], extents[f->axes[1]], extents[f->axes[2]], extents[f->axes[3]]},
            allowed_types(p, f->types, pass),
            distinct_axes(p, role)};
        if (is_packed(p, f->axes[0])) {
            RAPT_REQUIRE(!t->stride[RAPT_BATCH_AXIS] || p->batch < 2,
                         "%s.stride[0] is %" PRId64
                         ", but with offsets the sequences are packed and it must be 0",
                         f->name, t->stride[RAPT_BATCH_AXIS]);
            rule.extent[RAPT_BATCH_AXIS] = 1;
        }
        RAPT_TRY(rapt_tensor_check(t, &rule, stage));
    }
    return RAPT_OK;
}

rapt_status rapt_tensors_match(const rapt_problem *planned, const rapt_problem *problem) {
    for (const field *f = fields; f < FIELDS_END; f++) {
        rapt_type type = tensor_of(problem, f)->type;
        rapt_type planned_type = tensor_of(planned, f)->type;
        RAPT_REQUIRE(type == planned_type, "%s.type is %s, but the plan's is %s", f->name,
                     rapt_type_name(type), rapt_type_name(planned_type));
    }
    return RAPT_OK;
}
