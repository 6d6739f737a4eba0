/* The rules that tie a problem's fields together, and the filling in of its defaults. */
#include "core/validate.h"

#include "core/function/functions.h"
#include "core/tensors.h"
#include "rules/fp8_rows.h"
#include "rules/score.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

/* Past this, a struct_size is garbage and not a later version. */
#define MAX_STRUCT_BYTES 16384

/* These take the fields of the struct `p`, so that each message spells them as the header does. */
#define NEEDS(field, other)                                                                        \
    RAPT_REQUIRE(!p->field || p->other, #field " is set, which needs " #other)
#define EXCLUDES(field, other)                                                                     \
    RAPT_REQUIRE(!p->field || !p->other, #field " and " #other " cannot both be set")
#define NEEDS_FLAG(field, flag)                                                                    \
    RAPT_REQUIRE(!p->field || p->flags & (flag), #field " is set, but flags lacks " #flag)
#define FLAG_NEEDS(flag, condition, what)                                                          \
    RAPT_REQUIRE(!(p->flags & (flag)) || (condition), #flag " is set, which needs " what)

rapt_status rapt_struct_read(const char *name, const void *given, size_t least, void *copy,
                             size_t size) {
    RAPT_REQUIRE(given, "%s is null", name);
    size_t given_size = *(const size_t *)given;
    RAPT_REQUIRE(given_size >= least && given_size <= MAX_STRUCT_BYTES &&
                     given_size % sizeof(size_t) == 0,
                 "%s.struct_size is %zu, but must be the size of the struct (%zu in this version)",
                 name, given_size, size);
    for (size_t at = size; at < given_size; at++) {
        RAPT_REQUIRE(!((const char *)given)[at],
                     "%s sets byte %zu, past the %zu that Rapt %s knows: it needs a later version",
                     name, at, size, rapt_version());
    }
    if (given_size < size) memset((char *)copy + given_size, 0, size - given_size);
    memcpy(copy, given, given_size < size ? given_size : size);
    memcpy(copy, &size, sizeof size);
    return RAPT_OK;
}

rapt_status rapt_device_check(rapt_device device, int32_t index) {
    RAPT_REQUIRE((unsigned)device <= RAPT_HIP,
                 "device is %d, but must be RAPT_CPU, RAPT_CUDA or RAPT_HIP", (int)device);
    RAPT_REQUIRE(device == RAPT_CPU ? index == 0 : index >= 0, "device_index is %d, but must be %s",
                 (int)index, device == RAPT_CPU ? "0 on the CPU" : "0 or more");
    return RAPT_OK;
}

static int64_t clamp(int64_t x, int64_t low, int64_t high) {
    if (x < low) return low;
    return x > high ? high : x;
}

/* An empty axis counts as 1, so that no partial product can overflow either. */
static bool product_fits(const int64_t factors[5]) {
    double product = 1.0;
    for (int i = 0; i < 5; i++) product *= factors[i] ? (double)factors[i] : 1.0;
    return product <= (double)RAPT_MAX_ELEMENTS;
}

static rapt_status check_sizes(rapt_problem *p) {
    if (!p->heads_kv) p->heads_kv = p->heads_q;
    if (!p->dim_v) p->dim_v = p->dim_qk;
    RAPT_REQUIRE(p->heads_q % p->heads_kv == 0,
                 "heads_kv is %" PRId64 ", which does not divide heads_q, %" PRId64, p->heads_kv,
                 p->heads_q);
    RAPT_REQUIRE(p->batch * p->heads_q <= INT32_MAX,
                 "batch times heads_q is %" PRId64 ", but must be under 2^31",
                 p->batch * p->heads_q);
    int64_t tokens = p->len_q + p->len_k + p->len_new;
    RAPT_REQUIRE(
        product_fits((int64_t[]){p->batch, tokens, p->heads_q, p->dim_qk + p->dim_v, p->splits}),
        "batch, the lengths, heads_q, the head dims and splits multiply to more than 2^56");
    return RAPT_OK;
}

static rapt_status check_sequences(rapt_problem *p) {
    EXCLUDES(queries.lengths, queries.length_sums);
    EXCLUDES(keys.lengths, keys.length_sums);
    const rapt_sequences *fresh = &p->new_keys;
    RAPT_REQUIRE(!fresh->starts && !fresh->length_sums && !fresh->positions && !fresh->position &&
                     !fresh->max_length,
                 "new_keys sets a field other than offsets and lengths, which are all that apply");
    p->queries.max_length = clamp(p->queries.max_length, 0, p->len_q);
    p->keys.max_length = clamp(p->keys.max_length, 0, p->len_k);
    return RAPT_OK;
}

static rapt_status check_scores(rapt_problem *p) {
    RAPT_REQUIRE(isfinite(p->scale), "scale is %g, but must be finite", (double)p->scale);
    RAPT_REQUIRE(p->softcap == 0.0f || (p->softcap >= FLT_MIN && p->softcap <= FLT_MAX),
                 "softcap is %g, but must be a positive, finite, normal fp32 number, or 0 for none",
                 (double)p->softcap);
    if (!(p->flags & RAPT_HAS_SCALE)) {
        p->scale = (float)(1.0 / sqrt((double)(p->dim_qk + (p->qv.type ? p->dim_v : 0))));
    }
    RAPT_REQUIRE(!p->q_descale.type || rapt_is_fp8(p->q.type), "q_descale needs an fp8 q");
    RAPT_REQUIRE(!p->k_descale.type || rapt_is_fp8(p->k.type), "k_descale needs an fp8 k");
    RAPT_REQUIRE(!p->v_descale.type || rapt_is_fp8(p->v.type), "v_descale needs an fp8 v");
    NEEDS(k_token_descale.type, v_token_descale.type);
    RAPT_REQUIRE(!p->k_token_descale.type || rapt_is_fp8(p->k.type),
                 "k_token_descale needs an fp8 k");
    RAPT_REQUIRE(
        !p->k_token_descale.type || !p->k_new.type,
        "k_new cannot be appended beside k_token_descale; store it first, with rapt_store");
    FLAG_NEEDS(RAPT_FAST_ACCUMULATE, rapt_is_fp8(p->q.type), "an fp8 q");
    return RAPT_OK;
}

static int64_t window_side(int64_t side, uint64_t given) {
    return given ? clamp(side, -RAPT_UNBOUNDED, RAPT_UNBOUNDED) : RAPT_UNBOUNDED;
}

#define EMPTY_WINDOW(side)                                                                         \
#side " is %" PRId64 ", so the window hides every key: a negative side is an offset; for a "   \
          "side with no bound, give 0 without its flag"

static rapt_status check_masks(rapt_problem *p) {
    int64_t left = p->window_left, right = p->window_right;
    p->window_left = window_side(p->window_left, p->flags & RAPT_HAS_WINDOW_LEFT);
    p->window_right = window_side(p->window_right, p->flags & RAPT_HAS_WINDOW_RIGHT);
    if (p->flags & RAPT_CAUSAL && p->window_right > 0) p->window_right = 0;
    /* Other libraries write "no bound" as a negative side. A window that is moved to one side of
     * the query has a positive side too, so this refuses none of those. */
    RAPT_REQUIRE(p->window_left >= 0 || p->window_right > 0, EMPTY_WINDOW(window_left), left);
    RAPT_REQUIRE(p->window_right >= 0 || p->window_left > 0, EMPTY_WINDOW(window_right), right);
    p->chunk = clamp(p->chunk, 0, RAPT_UNBOUNDED);

    if (p->block_mask.type) {
        RAPT_IN_RANGE(block_q, 1, RAPT_MAX_LENGTH);
        RAPT_IN_RANGE(block_k, 1, RAPT_MAX_LENGTH);
    }
    NEEDS(mask_memo_size, mask_memo);
    RAPT_REQUIRE(!p->mask_memo || rapt_is_masked(p),
                 "mask_memo is set, which needs mask, block_mask or mask_mod");
    const rapt_sequences *q = &p->queries;
    if (p->draft_mask.type) {
        RAPT_IN_RANGE(draft_width, p->len_q > 0, RAPT_MAX_LENGTH);
        RAPT_REQUIRE(q->offsets || q->lengths || q->length_sums || p->draft_width >= p->len_q,
                     "draft_width is %" PRId64 ", but each sequence has %" PRId64 " queries",
                     p->draft_width, p->len_q);
    }
    return RAPT_OK;
}

static rapt_status check_lists(rapt_problem *p) {
    if (!p->key_indices.type) return RAPT_OK;
    RAPT_REQUIRE(!p->probs.type,
                 "probs has a value for every key, so it cannot be set beside key_indices");
    RAPT_REQUIRE(!p->d_bias.type && !p->d_captured,
                 "%s cannot be set beside key_indices: only q, k, v and sinks get gradients there",
                 p->d_captured ? "d_captured" : "d_bias");
    if (!p->key_block) p->key_block = 1;
    RAPT_REQUIRE(p->index_count * p->key_block <= RAPT_MAX_LENGTH,
                 "index_count times key_block is %" PRId64 ", but must be at most 2^28",
                 p->index_count * p->key_block);
    RAPT_REQUIRE(
        product_fits((int64_t[]){p->batch, p->len_q, p->heads_q, p->index_count * p->key_block,
                                 p->dim_qk + p->dim_v}),
        "batch, len_q, heads_q, the listed keys and the head dims multiply to more than 2^56");
    return RAPT_OK;
}

static rapt_status check_fp8_rows(const rapt_problem *p) {
    if (!rapt_is_fp8_rows(p->k.type)) return RAPT_OK;
    const char *kind = rapt_type_name(p->k.type);
    const int64_t extent[4] = {rapt_key_entries(p), p->page_table ? p->page_size : p->len_k,
                               p->heads_kv, p->dim_qk};
    RAPT_TRY(rapt_fp8_rows_check("k", &p->k, extent));
    RAPT_REQUIRE(p->v.data == p->k.data && !memcmp(p->v.stride, p->k.stride, sizeof p->k.stride),
                 "k is %s, which holds the values too, so v must be k itself", kind);
    RAPT_REQUIRE(p->dim_v == RAPT_ROW_VALUE_DIM, "dim_v is %" PRId64 ", but with %s it must be %d",
                 p->dim_v, kind, RAPT_ROW_VALUE_DIM);
    RAPT_REQUIRE(p->k.type == RAPT_ROWS_656 || p->page_table,
                 "k is %s, which keeps its scales at the end of a page, so it needs page_table",
                 kind);
    RAPT_REQUIRE(!p->probs.type, "k is %s, so probs cannot be set", kind);
    RAPT_REQUIRE(!p->qv.type, "k is %s, so qv cannot be set; put it at the front of q", kind);
    RAPT_REQUIRE(!p->k_new.type, "k_new cannot be appended to %s; store it first, with rapt_store",
                 kind);
    return RAPT_OK;
}

static rapt_status check_dropout(const rapt_problem *p) {
    RAPT_REQUIRE(p->dropout >= 0.0f && p->dropout <= 1.0f, "dropout is %g, but must be in [0, 1]",
                 (double)p->dropout);
    NEEDS(dropout_mask.type, dropout);
    return RAPT_OK;
}

static rapt_status check_cache(const rapt_problem *p) {
    EXCLUDES(keys.offsets, cache_index);
    EXCLUDES(keys.offsets, page_table);
    NEEDS(shared_prefix, page_table);
    FLAG_NEEDS(RAPT_SHARED_PAGE_TABLE, !p->page_table_stride, "a page_table_stride of 0");
    if (p->cache_index) RAPT_IN_RANGE(cache_entries, p->batch > 0, INT32_MAX);
    if (!p->page_table) return RAPT_OK;

    RAPT_IN_RANGE(page_size, 1, RAPT_MAX_LENGTH);
    RAPT_IN_RANGE(page_count, p->batch && p->len_k, INT32_MAX);
    int64_t rows = p->cache_index ? p->cache_entries : p->batch;
    int64_t columns = (p->len_k + p->page_size - 1) / p->page_size;
    RAPT_REQUIRE(rows < 2 || p->flags & RAPT_SHARED_PAGE_TABLE || p->page_table_stride >= columns,
                 "page_table_stride is %" PRId64 ", but len_k, %" PRId64 ", needs rows of %" PRId64
                 " pages%s",
                 p->page_table_stride, p->len_k, columns,
                 p->page_table_stride ? ""
                                      : "; set it, or RAPT_SHARED_PAGE_TABLE if one row serves "
                                        "every sequence");
    return RAPT_OK;
}

static rapt_status check_append(const rapt_problem *p) {
    NEEDS(k_new.type, v_new.type);
    NEEDS(k_new.type, keys.lengths);

    NEEDS(rotary_cos.type, rotary_sin.type);
    NEEDS(rotary_cos.type, k_new.type);
    if (!p->rotary_cos.type) return RAPT_OK;
    RAPT_IN_RANGE(rotary_rows, 1, RAPT_MAX_LENGTH);
    RAPT_IN_RANGE(rotary_dim, 2, p->dim_qk);
    RAPT_REQUIRE(p->rotary_dim % 2 == 0, "rotary_dim is %" PRId64 ", but must be even",
                 p->rotary_dim);
    return RAPT_OK;
}

/* A run may have a length of 0 for a step with nothing to do. A plan's lengths are upper bounds, so
 * a 0 there, beside strides that make room for tokens, was forgotten. */
static rapt_status check_planned_lengths(const rapt_problem *p) {
    if (!p->batch || !p->len_q) return RAPT_OK;
    int sequence_axis = p->new_keys.offsets ? RAPT_TOKEN_AXIS : RAPT_BATCH_AXIS;
    RAPT_REQUIRE(p->len_new || !p->k_new.type || !p->k_new.stride[sequence_axis],
                 "len_new is 0, so k_new would never be appended; plan with the most tokens that "
                 "k_new will hold, and give 0 only to a run");
    RAPT_REQUIRE(p->index_count || !p->key_indices.type || !p->key_indices.stride[RAPT_LAST_AXIS],
                 "index_count is 0, so no key would ever be seen; plan with the most entries that "
                 "a list will hold");
    RAPT_REQUIRE(p->len_k || !p->page_table_stride,
                 "len_k is 0, so no page would ever be read; plan with the tokens that a row of "
                 "page_table can hold");
    RAPT_REQUIRE(p->len_k || !p->len_new || p->new_keys.lengths,
                 "len_k is 0, so the cache has no room for k_new; it must count the free room too");
    return RAPT_OK;
}

/* Whether `extent` entries along one axis run into the next entry of an axis with a wider step. */
static bool overruns(const rapt_tensor *t, int axis, int64_t extent, int outer,
                     int64_t outer_extent) {
    int64_t step = t->stride[axis];
    return outer_extent > 1 && step > 0 && t->stride[outer] >= step &&
           t->stride[outer] / step < extent;
}

/* A size left at 0 takes q's. Where the strides have no room for that, it was forgotten. */
static rapt_status check_default_sizes(const rapt_problem *given, const rapt_problem *p) {
    int64_t tokens = p->page_table ? p->page_size : p->len_k;
    int64_t entries = rapt_key_entries(p);
    if (!tokens || !entries) return RAPT_OK;
    RAPT_REQUIRE(given->heads_kv ||
                     !(overruns(&p->k, RAPT_HEAD_AXIS, p->heads_kv, RAPT_TOKEN_AXIS, tokens) ||
                       overruns(&p->k, RAPT_HEAD_AXIS, p->heads_kv, RAPT_BATCH_AXIS, entries)),
                 "heads_kv is 0, which means heads_q, %" PRId64
                 ", but k's strides have room for fewer heads; set it",
                 p->heads_q);
    RAPT_REQUIRE(given->dim_v ||
                     !(overruns(&p->v, RAPT_LAST_AXIS, p->dim_v, RAPT_HEAD_AXIS, p->heads_kv) ||
                       overruns(&p->v, RAPT_LAST_AXIS, p->dim_v, RAPT_TOKEN_AXIS, tokens) ||
                       overruns(&p->out, RAPT_LAST_AXIS, p->dim_v, RAPT_HEAD_AXIS, p->heads_q)),
                 "dim_v is 0, which means dim_qk, %" PRId64
                 ", but the rows of v or out are narrower; set it",
                 p->dim_qk);
    return RAPT_OK;
}

static rapt_status check_backward(const rapt_problem *p) {
    RAPT_REQUIRE(!p->splits, "splits is set, but only the forward pass takes it");
    RAPT_REQUIRE(!rapt_is_fp8(p->q.type) && !rapt_is_fp8(p->k.type),
                 "q or k is fp8, but only the forward pass takes fp8");
    RAPT_REQUIRE(p->stats.type || p->lse.type, "backward needs the stats or lse of forward");
    RAPT_REQUIRE(p->d_q.type || p->d_k.type || p->d_v.type || p->d_bias.type || p->d_sinks.type ||
                     p->d_captured,
                 "backward needs at least one of d_q, d_k, d_v, d_bias, d_sinks and d_captured");
    NEEDS(d_bias.type, bias.type);
    NEEDS(d_sinks.type, sinks.type);
    return RAPT_OK;
}

rapt_status rapt_problem_read(const rapt_problem *given, rapt_pass pass, rapt_stage stage,
                              rapt_problem *p) {
    RAPT_TRY(rapt_struct_read("problem", given, offsetof(rapt_problem, lse), p, sizeof *p));
    RAPT_REQUIRE((unsigned)pass <= RAPT_BACKWARD_TANGENT,
                 "pass is %d, but must be RAPT_FORWARD, RAPT_BACKWARD or the tangent of either",
                 (int)pass);
    RAPT_TRY(rapt_device_check(p->device, p->device_index));
    NEEDS_FLAG(scale, RAPT_HAS_SCALE);
    NEEDS_FLAG(window_left, RAPT_HAS_WINDOW_LEFT);
    NEEDS_FLAG(window_right, RAPT_HAS_WINDOW_RIGHT);
    RAPT_TRY(rapt_fields_check(p, pass));
    FLAG_NEEDS(RAPT_CHECK_INDICES, p->device == RAPT_CPU, "the CPU; on a GPU, set faults");
    if (rapt_is_backward(pass)) RAPT_TRY(check_backward(p));
    RAPT_TRY(check_sizes(p));
    RAPT_TRY(check_sequences(p));
    RAPT_TRY(check_scores(p));
    RAPT_TRY(check_masks(p));
    RAPT_TRY(check_lists(p));
    RAPT_TRY(check_dropout(p));
    RAPT_TRY(check_cache(p));
    RAPT_TRY(check_append(p));
    RAPT_TRY(rapt_captured_check(p, stage));
    RAPT_TRY(rapt_tensors_check(p, pass, stage));
    RAPT_TRY(check_fp8_rows(p));
    return stage == RAPT_PLANNING ? check_planned_lengths(p) : check_default_sizes(given, p);
}

rapt_status rapt_merge_read(const rapt_merge_problem *given, rapt_merge_problem *p) {
    RAPT_TRY(rapt_struct_read("problem", given, offsetof(rapt_merge_problem, lse), p, sizeof *p));
    RAPT_TRY(rapt_device_check(p->device, p->device_index));
    RAPT_IN_RANGE(parts, 1, RAPT_MAX_LENGTH);
    RAPT_IN_RANGE(batch, 0, RAPT_MAX_LENGTH);
    RAPT_IN_RANGE(len_q, 0, RAPT_MAX_LENGTH);
    RAPT_IN_RANGE(heads, 1, RAPT_MAX_LENGTH);
    RAPT_IN_RANGE(dim, 1, RAPT_MAX_LENGTH);
    RAPT_REQUIRE(product_fits((int64_t[]){p->parts, p->batch, p->len_q, p->heads, p->dim}),
                 "parts, batch, len_q, heads and dim multiply to more than 2^56");
    RAPT_IN_RANGE(part_out_stride, -RAPT_MAX_ELEMENTS / p->parts, RAPT_MAX_ELEMENTS / p->parts);
    RAPT_IN_RANGE(part_lse_stride, -RAPT_MAX_ELEMENTS / p->parts, RAPT_MAX_ELEMENTS / p->parts);
    RAPT_REQUIRE(p->parts == 1 || !p->batch || !p->len_q ||
                     (p->part_out_stride && p->part_lse_stride),
                 "%s is 0, so all %" PRId64 " parts would be the first; set it to the elements "
                 "from one part to the next",
                 p->part_out_stride ? "part_lse_stride" : "part_out_stride", p->parts);

    const unsigned fp32 = RAPT_TYPE_BIT(RAPT_F32);
    const rapt_tensor *tensors[] = {&p->part_out, &p->part_lse, &p->out, &p->lse};
    const rapt_tensor_rule rules[] = {
        {"part_out", {p->batch, p->len_q, p->heads, p->dim}, RAPT_FLOAT_TYPES, 0},
        {"part_lse", {p->batch, p->len_q, p->heads, 1}, fp32, 0},
        {"out", {p->batch, p->len_q, p->heads, p->dim}, RAPT_FLOAT_TYPES, 0xf},
        {"lse", {p->batch, p->len_q, p->heads, 1}, fp32, 0xf},
    };
    NEEDS(lse.data, lse.type);
    for (int i = 0; i < (p->lse.type ? 4 : 3); i++) {
        RAPT_TRY(rapt_tensor_check(tensors[i], &rules[i], RAPT_RUNNING));
    }
    RAPT_REQUIRE(p->out.data != p->part_out.data || !p->out.data || p->out.type == p->part_out.type,
                 "out is part 0 itself, so it must have part_out's type");
    return RAPT_OK;
}
