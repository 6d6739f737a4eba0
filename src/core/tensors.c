#include "core/tensors.h"

#include "core/fields.h"
#include "rules/fp8_rows.h"

#include <inttypes.h>
#include <stdio.h>

#define LAST_TYPE RAPT_ROWS_584
#define ONLY_F32 RAPT_TYPE_BIT(RAPT_F32)

typedef struct field {
    const char *name;
    rapt_axis axes[4];
    rapt_type_rule types;
    unsigned role[RAPT_PASS_COUNT]; /* by pass */
} field;

const char *rapt_type_name(rapt_type type) {
    static const char *const names[] = {"absent", "fp32",  "fp16",  "bf16",    "e4m3",   "e4m3fnuz",
                                        "bool",   "int32", "int64", "rows656", "rows584"};
    return (unsigned)type <= LAST_TYPE ? names[type] : "unknown";
}

static unsigned type_bit(rapt_type type) {
    return type > RAPT_ABSENT && type <= LAST_TYPE ? RAPT_TYPE_BIT(type) : 0;
}

static unsigned allowed_types(const rapt_problem *p, rapt_type_rule rule, rapt_pass pass) {
    unsigned as_q = type_bit(p->q.type);
    unsigned fp8 = pass == RAPT_FORWARD ? RAPT_FP8_TYPES : 0;
    switch (rule) {
    case FP32:
        return ONLY_F32;
    case ANY_FLOAT:
        return RAPT_FLOAT_TYPES;
    case BOOLEAN:
        return RAPT_TYPE_BIT(RAPT_BOOL);
    case INT32:
        return RAPT_TYPE_BIT(RAPT_I32);
    case QUERY_TYPE:
        return RAPT_FLOAT_TYPES | fp8;
    case KEY_TYPE:
        return as_q | (rapt_type_size(p->q.type) == 2 ? fp8 : 0) |
               (p->q.type == RAPT_BF16 && fp8 ? RAPT_ROW_TYPES : 0);
    case OUTPUT_TYPE:
        return rapt_is_fp8(p->q.type) ? RAPT_FLOAT_TYPES : as_q | ONLY_F32;
    case AS_Q:
        return as_q;
    case AS_K:
        return type_bit(p->k.type);
    case AS_OUT:
        return type_bit(p->out.type);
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
    char choices[128] = "";
    int used = 0;
    for (rapt_type type = RAPT_F32; type <= LAST_TYPE; type++) {
        if (!(rule->types & RAPT_TYPE_BIT(type))) continue;
        const char *joint = rule->types >> type == 1 ? " or " : ", ";
        used += snprintf(choices + used, sizeof choices - (size_t)used, "%s%s", used ? joint : "",
                         rapt_type_name(type));
    }
    RAPT_REQUIRE((unsigned)t->type <= LAST_TYPE, "%s.type is unknown (%d), but here it must be %s",
                 rule->name, (int)t->type, choices);
    return rapt_fail(RAPT_INVALID_ARGUMENT, "%s.type is %s, but here it must be %s", rule->name,
                     rapt_type_name(t->type), choices);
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

rapt_status rapt_fp8_rows_check(const char *name, const rapt_tensor *t, const int64_t extent[4]) {
    const char *kind = rapt_type_name(t->type);
    RAPT_REQUIRE(extent[RAPT_HEAD_AXIS] == 1 && extent[RAPT_LAST_AXIS] == RAPT_ROW_DIM(t->type),
                 "%s is %s, which holds 1 head of dim %d, but the call has %" PRId64
                 " of dim %" PRId64,
                 name, kind, RAPT_ROW_DIM(t->type), extent[RAPT_HEAD_AXIS], extent[RAPT_LAST_AXIS]);
    RAPT_REQUIRE(t->stride[RAPT_LAST_AXIS] == 1, "%s is %s, so its last stride must be 1", name,
                 kind);
    int64_t page_step = extent[RAPT_BATCH_AXIS] > 1 ? t->stride[RAPT_BATCH_AXIS] : 0;
    int64_t token_step = extent[RAPT_TOKEN_AXIS] > 1 ? t->stride[RAPT_TOKEN_AXIS] : 0;
    if (t->type == RAPT_ROWS_584) {
        RAPT_REQUIRE(extent[RAPT_TOKEN_AXIS] < 2 || token_step == RAPT_ROW_BYTES(t->type),
                     "%s is %s, so each page must be contiguous, but its token stride is %" PRId64,
                     name, kind, token_step);
        token_step = 0;
    }
    RAPT_REQUIRE(((uintptr_t)t->data | (uintptr_t)page_step | (uintptr_t)token_step) %
                         RAPT_ROW_ALIGNMENT ==
                     0,
                 "%s is %s, so it and each of its %s must start on a multiple of %d bytes", name,
                 kind, t->type == RAPT_ROWS_584 ? "pages" : "rows", RAPT_ROW_ALIGNMENT);
    return RAPT_OK;
}

static int64_t blocks(int64_t tokens, int64_t block) {
    return block ? (tokens + block - 1) / block : 0;
}

int64_t rapt_key_entries(const rapt_problem *p) {
    if (p->page_table) return p->page_count;
    return p->cache_index ? p->cache_entries : p->batch;
}

bool rapt_v_is_in_k(const rapt_problem *p) {
    const int64_t extents[] = {rapt_key_entries(p), p->page_table ? p->page_size : p->len_k,
                               p->heads_kv, p->dim_v};
    for (int axis = 0; axis < 4; axis++) {
        if (extents[axis] > 1 && p->v.stride[axis] != p->k.stride[axis]) return false;
    }
    return p->v.data == p->k.data;
}

static bool is_packed(const rapt_problem *p, rapt_axis batch_axis) {
    return (batch_axis == QUERY_ENTRIES && p->queries.offsets) ||
           (batch_axis == KEY_ENTRIES && p->keys.offsets) ||
           (batch_axis == NEW_ENTRIES && p->new_keys.offsets);
}

static unsigned distinct_axes(const rapt_problem *p, rapt_axis batch_axis, unsigned role) {
    bool written = role == CACHED ? p->k_new.type : role & WRITTEN;
    if (!written || role == SUMMED) return 0;
    bool packed = p->queries.offsets || p->keys.offsets;
    return role == BATCH_REDUCED || (batch_axis == SCORE_ENTRIES && packed) ? 0xe : 0xf;
}

static rapt_status check_given(const rapt_problem *p, const rapt_tensor *t, const field *f,
                               const int64_t *extents, rapt_pass pass, rapt_stage stage) {
    rapt_tensor_rule rule = {
        f->name,
        {extents[f->axes[0]], extents[f->axes[1]], extents[f->axes[2]], extents[f->axes[3]]},
        allowed_types(p, f->types, pass),
        distinct_axes(p, f->axes[0], f->role[pass])};
    if (is_packed(p, f->axes[0])) {
        RAPT_REQUIRE(!t->stride[RAPT_BATCH_AXIS] || p->batch < 2,
                     "%s.stride[0] is %" PRId64
                     ", but with offsets the sequences are packed and it must be 0",
                     f->name, t->stride[RAPT_BATCH_AXIS]);
        rule.extent[RAPT_BATCH_AXIS] = 1;
    }
    return rapt_tensor_check(t, &rule, stage);
}

rapt_status rapt_tensors_check(const rapt_problem *p, rapt_pass pass, rapt_stage stage) {
    const int64_t extents[AXIS_KINDS] = {
        [ONE] = 1,
        [TWO] = 2,
        [BATCH] = p->batch,
        [QUERY_ENTRIES] = p->batch,
        [KEY_ENTRIES] = rapt_key_entries(p),
        [NEW_ENTRIES] = p->batch,
        [SCORE_ENTRIES] = p->batch,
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
        [DRAFTS] = p->draft_width,
        [INDICES] = p->index_count,
        [ROTARY_PAIRS] = p->rotary_dim / 2,
    };
#define RAPT_TENSOR(id, member, batch, token, head, last, types, forward, backward, feature)       \
    static const field id##_row = {                                                                \
        #member, {batch, token, head, last}, types, RAPT_ROLES(forward, backward)};                \
    if (p->member.type || id##_row.role[pass] & NEEDED) {                                          \
        RAPT_TRY(check_given(p, &p->member, &id##_row, extents, pass, stage));                     \
    } else {                                                                                       \
        RAPT_REQUIRE(!p->member.data, "%s.data is set, but %s.type is not", #member, #member);     \
    }
#include "core/fields.def"
    return RAPT_OK;
}
