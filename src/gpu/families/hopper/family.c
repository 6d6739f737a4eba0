/* The Hopper family: which problems it takes, and what its passes share. */
#include "gpu/families/hopper/common.h"

#include "core/tensors.h"

#include <stdio.h>
#include <string.h>

/* Times HOPPER_ROW_EXTENT, this is a multiple of 2^64. */
#define WRAPPING_STRIDE ((int64_t)1 << 39)

/* For an axis that is never stepped along. */
#define ANY_STRIDE 16

/* With smaller pages, there are too many copies for one warp to start. */
#define SMALLEST_FAST_PAGE 8

#define KEPT_MAPS 16

rapt_hopper_view rapt_hopper_queries(const rapt_problem *p, const rapt_tensor *tensor,
                                     int64_t dim) {
    return (rapt_hopper_view){tensor, p->batch, p->len_q, p->heads_q, dim};
}

rapt_hopper_view rapt_hopper_keys(const rapt_problem *p, const rapt_tensor *tensor, int64_t dim) {
    if (p->page_table)
        return (rapt_hopper_view){tensor, p->page_count, p->page_size, p->heads_kv, dim};
    return (rapt_hopper_view){tensor, p->cache_index ? p->cache_entries : p->batch, p->len_k,
                              p->heads_kv, dim};
}

/* 0 if the axis has one element, or broadcasts. */
static int64_t stride_bytes(rapt_hopper_view view, int axis) {
    const int64_t extents[] = {view.entries, view.tokens, view.heads};
    return extents[axis] > 1 ? view.tensor->stride[axis] * rapt_type_size(view.tensor->type) : 0;
}

int64_t rapt_hopper_common_divisor(int64_t a, int64_t b) {
    return b ? rapt_hopper_common_divisor(b, a % b) : a;
}

static int64_t token_bytes(rapt_hopper_view view) {
    if (view.tokens > 1) return stride_bytes(view, RAPT_TOKEN_AXIS);
    return view.entries > 1 && view.tensor->stride[RAPT_BATCH_AXIS]
               ? stride_bytes(view, RAPT_BATCH_AXIS)
               : ANY_STRIDE;
}

/* The stride of a map's `end` axis, which reaches every token of every batch entry. */
static int64_t end_bytes(rapt_hopper_view view) {
    return rapt_hopper_common_divisor(stride_bytes(view, RAPT_BATCH_AXIS), token_bytes(view));
}

static double end_extent(rapt_hopper_view view) {
    double bytes = (double)(view.entries - 1) * (double)stride_bytes(view, RAPT_BATCH_AXIS) +
                   (double)view.tokens * (double)token_bytes(view);
    return bytes / (double)end_bytes(view) + 1.0;
}

bool rapt_hopper_reaches(rapt_hopper_view view) {
    if (!view.tensor->type) return true;
    if ((uintptr_t)view.tensor->data % 16 || view.tensor->stride[RAPT_LAST_AXIS] != 1) return false;
    for (int axis = 0; axis < RAPT_LAST_AXIS; axis++) {
        int64_t bytes = stride_bytes(view, axis);
        if (bytes < 0 || bytes % 16 || bytes >= WRAPPING_STRIDE) return false;
    }
    return token_bytes(view) && end_extent(view) < INT32_MAX;
}

static rapt_status encode(rapt_hopper_view view, int heads, int tokens, hopper_map *map,
                          hopper_axes *axes) {
    int element_bytes = rapt_type_size(view.tensor->type);
    int64_t head = stride_bytes(view, RAPT_HEAD_AXIS);
    int64_t token = token_bytes(view);
    int64_t end = end_bytes(view);
    *axes = (hopper_axes){head != 0, (int)(token / end),
                          (int)(stride_bytes(view, RAPT_BATCH_AXIS) / end)};
    rapt_tensor_map_shape shape = {
        .base = view.tensor->data,
        .element_bytes = element_bytes,
        .rank = 5,
        .extent = {view.dim, head ? view.heads : 1, HOPPER_ROW_EXTENT, INT32_MAX,
                   HOPPER_ROW_EXTENT + 1},
        .stride_bytes = {0, head ? head : ANY_STRIDE, token, end, WRAPPING_STRIDE - token},
        .box = {(uint32_t)(HOPPER_PANEL_BYTES / element_bytes), (uint32_t)heads, (uint32_t)tokens,
                1, 1},
        .swizzle_bytes = HOPPER_PANEL_BYTES,
        .promotion_bytes = 128,
    };
    return rapt_tensor_map_encode(&shape, map);
}

/* All that a map depends on. */
typedef struct map_key {
    int64_t address, stride[3], entries, tokens, heads, dim, type, box_heads, box_tokens;
} map_key;

/* Allocators hand the same addresses out again, so a thread keeps its last few maps. */
rapt_status rapt_hopper_map(rapt_hopper_view view, int heads, int tokens, hopper_map *map,
                            hopper_axes *axes) {
    static _Thread_local struct {
        map_key key;
        hopper_axes axes;
        uint64_t encoded[sizeof *map / sizeof(uint64_t)];
    } kept[KEPT_MAPS];
    static _Thread_local unsigned made;
    const rapt_tensor *t = view.tensor;
    map_key key = {(intptr_t)t->data,
                   {t->stride[0], t->stride[1], t->stride[2]},
                   view.entries,
                   view.tokens,
                   view.heads,
                   view.dim,
                   t->type,
                   heads,
                   tokens};
    for (int i = 0; i < KEPT_MAPS; i++) {
        if (kept[i].key.address != key.address || memcmp(&kept[i].key, &key, sizeof key) != 0)
            continue;
        memcpy(map, kept[i].encoded, sizeof *map);
        *axes = kept[i].axes;
        return RAPT_OK;
    }
    RAPT_TRY(encode(view, heads, tokens, map, axes));
    unsigned oldest = made++ % KEPT_MAPS;
    kept[oldest].key = key;
    kept[oldest].axes = *axes;
    memcpy(kept[oldest].encoded, map, sizeof *map);
    return RAPT_OK;
}

rapt_status rapt_hopper_maps(const rapt_hopper_boxes *maps, size_t count) {
    for (const rapt_hopper_boxes *m = maps; m < maps + count; m++) {
        if (m->used) RAPT_TRY(rapt_hopper_map(m->view, 1, m->tokens, m->map, m->axes));
    }
    return RAPT_OK;
}

bool rapt_hopper_stages_bias(const rapt_problem *p) {
    return p->bias.type && rapt_type_size(p->bias.type) == 2 && rapt_type_size(p->q.type) == 2 &&
           !p->keys.offsets && !p->keys.starts &&
           rapt_hopper_reaches(rapt_hopper_queries(p, &p->bias, p->len_k));
}

void rapt_hopper_define(rapt_variant *variant, const char *name, const char *tag, int value) {
    size_t used = strlen(variant->name);
    snprintf(variant->name + used, sizeof variant->name - used, "%s%d", tag, value);
    rapt_define(variant, name, value);
}

void rapt_hopper_option(rapt_variant *variant, const char *name, const char *tag, int value) {
    if (value) rapt_append(variant->name, sizeof variant->name, "_", tag);
    rapt_define(variant, name, value);
}

void rapt_hopper_variant(const rapt_problem *p, const char *source, const char *name,
                         rapt_variant *variant) {
    variant->source = source;
    snprintf(variant->name, sizeof variant->name, "hopper_%s_%s", name, rapt_type_name(p->q.type));
    rapt_define(variant, "TYPE", (int)p->q.type);
    rapt_hopper_option(variant, "SOFTCAP", "softcap", p->softcap != 0.0f);
    rapt_hopper_option(variant, "ALIBI", "alibi", p->alibi_slopes.type != RAPT_ABSENT);
    rapt_hopper_option(variant, "BIAS_TYPE", "bias", (int)p->bias.type);
    if (p->bias.type)
        rapt_append(variant->name, sizeof variant->name, "-", rapt_type_name(p->bias.type));
    rapt_hopper_option(variant, "MASKS", "masks", p->mask.type || p->block_mask.type);
    rapt_hopper_option(variant, "DROPOUT", "dropout", p->dropout != 0.0f);
}

int rapt_hopper_setting(rapt_settings *settings, const char *name, int otherwise, int low, int high,
                        rapt_status *status) {
    int value = rapt_setting(settings, name, otherwise);
    if (value >= low && value <= high) return value;
    if (*status == RAPT_OK) {
        *status =
            rapt_fail(RAPT_UNSUPPORTED, "kernels sets %s=%d, but here it must be from %d to %d",
                      name, value, low, high);
    }
    return low;
}

bool rapt_hopper_uneven(const rapt_problem *p) {
    return p->window_left < RAPT_UNBOUNDED || p->window_right < RAPT_UNBOUNDED || p->chunk ||
           p->mask.type || p->block_mask.type || rapt_is_ragged(&p->queries) ||
           rapt_is_ragged(&p->keys);
}

int64_t rapt_hopper_typical_length(const rapt_problem *p, const rapt_sequences *s, int64_t tokens) {
    int64_t longest = s->max_length ? s->max_length : tokens;
    /* Work grows with the square of a length, so the longer sequences count for more. */
    int64_t twice_mean = 2 * tokens / p->batch + 1;
    return s->offsets && twice_mean < longest ? twice_mean : longest;
}

int64_t rapt_hopper_reach(const rapt_problem *p, int64_t other_tokens) {
    int64_t reach = p->window_left + p->window_right + 1;
    if (p->chunk && p->chunk < reach) reach = p->chunk;
    if (reach < 1) return 1;
    return reach < other_tokens ? reach : other_tokens;
}

int64_t rapt_hopper_blocks(const rapt_problem *p, bool keys, int block_tokens) {
    return hopper_block_count(keys ? &p->keys : &p->queries, (int)(keys ? p->len_k : p->len_q),
                              (int)p->batch, block_tokens);
}

int rapt_hopper_processors(const rapt_choice *choice, const rapt_problem *p) {
    return rapt_max(choice->target.processors - (int)p->reserved_sms, 1);
}

static const char *unreachable_tensor(const rapt_problem *p, rapt_pass pass) {
#define REACH(side, tensor, dim)                                                                   \
    if (!rapt_hopper_reaches(rapt_hopper_##side(p, &p->tensor, p->dim))) {                         \
        return #tensor " needs contiguous rows, aligned to 16 bytes, at rising addresses";         \
    }
    REACH(queries, q, dim_qk)
    REACH(keys, k, dim_qk)
    REACH(keys, v, dim_v)
    REACH(queries, out, dim_v)
    if (pass == RAPT_FORWARD) return NULL;
    REACH(queries, d_out, dim_v)
    REACH(queries, d_q, dim_qk)
    REACH(keys, d_k, dim_qk)
    REACH(keys, d_v, dim_v)
    return NULL;
#undef REACH
}

static const char *refusal(const rapt_target *target, const rapt_problem *p, rapt_pass pass) {
    bool fp8 = p->q.type == RAPT_E4M3;
    if (strcmp(target->arch, "sm_90") != 0) return "it needs sm_90";
    if (p->q.type != p->k.type || !(fp8 || rapt_type_size(p->q.type) == 2)) {
        return "q, k and v must all be fp16, bf16 or e4m3";
    }
    int step = 16 / rapt_type_size(p->q.type);
    int widest = RAPT_HOPPER_MAX_DIM * (pass == RAPT_FORWARD && !fp8 ? 2 : 1);
    if (p->dim_qk % step || p->dim_v % step || p->dim_qk > widest || p->dim_v > widest) {
        return "head dims must be multiples of 16 bytes, and at most 256, or 512 in 16-bit forward";
    }
    if (p->qv.type) return "it does not take qv";
    if (p->splits > 1) return "it does not split the keys";
    if (fp8 && p->dropout != 0.0f) return "it has no dropout in fp8";
    /* A carry after the last key that a row sees, which its tile decides, would round its sum. */
    bool hides_first_keys =
        p->window_left < RAPT_UNBOUNDED || p->chunk || p->mask.type || p->block_mask.type;
    if (fp8 && p->flags & RAPT_INVARIANT && hides_first_keys) {
        return "in fp8 it is not invariant under a left window, chunks or masks";
    }
    if (p->flags & RAPT_ANY_LAYOUT) return "it needs aligned rows";
    if (pass == RAPT_BACKWARD) {
        if (p->d_out.type != p->q.type) return "d_out must have q's type";
        if (!p->d_q.type && !p->d_k.type && !p->d_v.type) return "it needs d_q, d_k or d_v";
        if (p->d_q.type && p->queries.offsets && p->batch > 64 && p->batch * 16 > p->len_q) {
            return "its workspace pads each sequence to a block, and these are too short";
        }
    }
    if ((rapt_hopper_blocks(p, false, 4) + rapt_hopper_blocks(p, true, 32)) * p->heads_q >
        1 << 30) {
        return "there are too many tiles to number";
    }
    return unreachable_tensor(p, pass);
}

static bool defers(const rapt_target *target, const rapt_problem *p, rapt_pass pass) {
    (void)target, (void)pass;
    /* Invariant bits must not depend on the paging, and so neither can the family. */
    if (!p->page_table || p->flags & RAPT_INVARIANT) return false;
    return p->page_size % SMALLEST_FAST_PAGE || p->keys.starts;
}

static rapt_status choose(const rapt_problem *p, rapt_settings *settings, rapt_choice *choice) {
    return choice->pass == RAPT_FORWARD ? rapt_hopper_choose_forward(p, settings, choice)
                                        : rapt_hopper_choose_backward(p, settings, choice);
}

static const char *misfit(const rapt_choice *choice, const rapt_problem *p) {
    bool staged = choice->pass == RAPT_FORWARD ? rapt_hopper_forward_stages_bias(choice)
                                               : rapt_hopper_backward_stages_bias(choice);
    if (staged && !rapt_hopper_stages_bias(p)) {
        return "bias needs contiguous rows, aligned to 16 bytes, at rising addresses";
    }
    if (choice->pass == RAPT_BACKWARD && rapt_hopper_backward_sums_bias(choice) &&
        !rapt_hopper_sums_bias(p)) {
        return "bias and d_bias need contiguous rows, aligned to 16 bytes, and len_k a multiple of "
               "8";
    }
    return unreachable_tensor(p, choice->pass);
}

static rapt_status run(const rapt_choice *choice, const rapt_problem *p, void *workspace,
                       void *stream) {
    return choice->pass == RAPT_FORWARD ? rapt_hopper_run_forward(choice, p, workspace, stream)
                                        : rapt_hopper_run_backward(choice, p, workspace, stream);
}

const rapt_family rapt_hopper_family = {.name = "hopper",
                                        .refusal = refusal,
                                        .defers = defers,
                                        .choose = choose,
                                        .misfit = misfit,
                                        .run = run};
