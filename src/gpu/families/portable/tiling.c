/* A table gives the best tiling where shared memory is plentiful. It then shrinks until it fits the
 * card, and as a last resort the head dim is streamed in chunks. */
#include "gpu/families/portable/tiling.h"

#include "core/tensors.h"
#include "gpu/base/architectures.h"

typedef struct tiling {
    int widest; /* head dim */
    int row_warps, column_warps, row_blocks, column_blocks, stages, hold;
} tiling;

#define ANY RAPT_MAX_LATENT_DIM
#define MOST_TILINGS 7            /* one more than a row has */
#define BLOCK_RESERVED_BYTES 1024 /* of shared memory, which CUDA keeps for each block */

/* Each row of these is a role's tilings, for ever wider heads. Where two are for the same width,
 * the second is for cards on which the first does not fit. */
typedef tiling tiling_table[RAPT_MAKES_D_BIAS + 1][MOST_TILINGS];

static const tiling_table plain_tilings = {
    {{64, 4, 1, 2, 6, 1, 0},
     {96, 4, 1, 2, 4, 1, 0},
     {128, 4, 1, 2, 3, 1, 0},
     {ANY, 4, 1, 1, 4, 1, 0}},
    {{64, 4, 1, 2, 2, 2, 0},
     {80, 8, 1, 1, 4, 2, 0},
     {128, 4, 2, 2, 2, 2, 0},
     {128, 8, 1, 1, 4, 2, 0},
     {256, 2, 4, 2, 1, 2, 0},
     {ANY, 4, 2, 1, 1, 1, 0}},
    {{128, 4, 1, 2, 2, 2, 0}, {ANY, 8, 1, 1, 2, 2, 0}},
    {{ANY, 4, 1, 1, 4, 1, 0}},
};

/* Score options take registers of their own. */
static const tiling_table featured_tilings = {
    {{64, 4, 1, 2, 4, 1, 0}, {128, 4, 1, 1, 4, 1, 0}, {ANY, 8, 1, 1, 2, 1, 0}},
    {{64, 8, 1, 1, 4, 2, 0},
     {128, 8, 1, 1, 2, 2, 0},
     {256, 2, 4, 2, 1, 2, 0},
     {ANY, 4, 2, 1, 1, 1, 0}},
    {{128, 4, 1, 1, 2, 2, 0}, {ANY, 8, 1, 1, 2, 2, 0}},
    {{ANY, 4, 1, 1, 4, 1, 0}},
};

static const tiling_table fp32_tilings = {
    {{64, 4, 1, 2, 2, 1, 0}, {ANY, 8, 1, 1, 2, 1, 0}},
    {{64, 8, 1, 1, 2, 1, 0}, {ANY, 4, 2, 1, 1, 1, 0}},
    {{ANY, 4, 1, 1, 2, 1, 0}},
    {{ANY, 4, 1, 1, 2, 1, 0}},
};

/* Tangents double the scores, the panels and forward's sums. There is no dBias. */
static const tiling_table tangent_tilings = {
    {{64, 8, 1, 1, 4, 1, 0}, {ANY, 8, 1, 1, 2, 1, 0}},
    {{64, 8, 1, 1, 3, 2, 0}, {128, 8, 1, 1, 2, 1, 0}, {ANY, 2, 4, 1, 1, 1, 0}},
    {{ANY, 8, 1, 1, 2, 1, 0}},
};

static const tiling_table featured_tangent_tilings = {
    {{ANY, 8, 1, 1, 2, 1, 0}},
    {{128, 8, 1, 1, 1, 2, 0}, {ANY, 2, 4, 1, 1, 1, 0}},
    {{ANY, 8, 1, 1, 1, 2, 0}},
};

/* In fp32, and on AMD's cards. */
static const tiling_table small_tangent_tilings = {
    {{ANY, 4, 1, 1, 1, 1, 0}},
    {{64, 4, 1, 1, 1, 1, 0}, {ANY, 2, 2, 1, 1, 1, 0}},
    {{ANY, 4, 1, 1, 1, 1, 0}},
};

/* No AMD card was at hand to time: these are the sizes that compile without spills. */
static const tiling_table amd_tilings = {
    {{ANY, 4, 1, 1, 2, 1, 0}},
    {{64, 4, 1, 1, 2, 1, 0}, {128, 4, 2, 1, 1, 1, 0}, {ANY, 2, 2, 1, 1, 1, 0}},
    {{ANY, 4, 1, 1, 2, 1, 0}},
    {{ANY, 4, 1, 1, 2, 1, 0}},
};

static const tiling streamed_tiling = {ANY, 4, 1, 1, 2, 1, 0};

static int round_up(int x, int step) {
    return rapt_ceil_div(x, step) * step;
}

static int narrow_type(const rapt_portable_request *r) {
    if (r->split) return RAPT_F32;
    return r->role == RAPT_MAKES_OUT ? r->problem->out.type : r->problem->q.type;
}

static bool has_few_rows(const rapt_portable_request *r) {
    const rapt_problem *p = r->problem;
    return r->role == RAPT_MAKES_OUT &&
           (r->split || rapt_expected_length(&p->queries, p->len_q) <= 64);
}

/* Only the busiest kernels get a variant for regular problems, to keep the common set small. */
static bool is_busy(const rapt_portable_request *r) {
    return r->role == RAPT_MAKES_OUT ? !has_few_rows(r) : r->fused || r->role == RAPT_MAKES_D_BIAS;
}

rapt_portable_shape rapt_portable_options(const rapt_portable_request *r) {
    const rapt_problem *p = r->problem;
    return (rapt_portable_shape){.q_type = p->q.type,
                                 .kv_type = p->k.type,
                                 .d_out_type = r->role == RAPT_MAKES_OUT ? 0 : p->d_out.type,
                                 .narrow_type = narrow_type(r),
                                 .bias_type = p->bias.type,
                                 .wide_in = r->wide_in,
                                 .wide_out = r->wide_out,
                                 .regular = is_busy(r) && rapt_is_regular(p),
                                 .paged = p->page_table != NULL,
                                 .token_descales = p->k_token_descale.type != RAPT_ABSENT,
                                 .latent = p->qv.type != RAPT_ABSENT,
                                 .masked = rapt_is_masked(p) || p->draft_mask.type,
                                 .dropout = p->dropout != 0.0f,
                                 .max_logit = r->role == RAPT_MAKES_OUT && p->max_logit.type,
                                 .tangent = p->t_q.type != RAPT_ABSENT,
                                 .split = r->split,
                                 .key_rows = r->role == RAPT_MAKES_D_KV,
                                 .fused = r->fused,
                                 .occupancy = 1};
}

static const tiling *preferred(const rapt_portable_request *r, const rapt_portable_shape *s) {
    bool featured = s->bias_type || s->masked || s->dropout || s->token_descales ||
                    rapt_features_of(r->problem) & RAPT_HOOK_FEATURES;
    const tiling_table *table = featured ? &featured_tilings : &plain_tilings;
    if (s->q_type == RAPT_F32) table = &fp32_tilings;
    if (r->target->device == RAPT_HIP) table = &amd_tilings;
    if (s->tangent) table = featured ? &featured_tangent_tilings : &tangent_tilings;
    if (s->tangent && (s->q_type == RAPT_F32 || r->target->device == RAPT_HIP))
        table = &small_tangent_tilings;
    const tiling *t = (*table)[r->role];
    while (t->widest < r->problem->dim_qk || t->widest < r->problem->dim_v) t++;
    return t;
}

static void adopt(rapt_portable_shape *s, const tiling *t) {
    s->row_warps = t->row_warps;
    s->column_warps = t->column_warps;
    s->row_blocks = t->row_blocks;
    s->column_blocks = t->column_blocks;
    s->stages = t->stages;
    s->hold = t->hold;
}

/* Narrows the tilings whose sums and scores take the last of a warp's registers. */
static void spare_registers(const rapt_portable_request *r, rapt_portable_shape *s) {
    bool full = s->row_blocks > 1 && s->column_warps == 1 &&
                rapt_max((int)r->problem->dim_qk, (int)r->problem->dim_v) > 96;
    if (full && rapt_needs_more_registers(r->target)) s->column_blocks--;
}

/* fp8 instructions take whole rows from shared memory, and 32 keys at a time. Weights that
 * carry a factor for each token keep their 16 bits. */
static int possible_fp8_type(const rapt_portable_request *r, const rapt_portable_shape *s) {
    bool suits = r->role == RAPT_MAKES_OUT && rapt_is_fp8(s->q_type) && s->kv_type == s->q_type &&
                 !s->token_descales && !s->tangent && !s->chunk && !s->hold &&
                 s->column_blocks % 2 == 0;
    return suits ? rapt_matrix_fp8(r->target) : RAPT_ABSENT;
}

/* Their tiles hold twice the keys in the same memory, and the widest one takes 128. */
static void prefer_fp8(const rapt_portable_request *r, rapt_portable_shape *s) {
    int type = possible_fp8_type(r, s);
    if (!type || (r->settings && !rapt_setting(r->settings, "fp8", 1))) return;
    s->fp8_type = type;
    s->column_blocks = rapt_has_wide_matrix(r->target) ? 8 : 4;
}

/* The patch that takes the fewest loads and products, in the registers that S and dP leave. */
static void choose_patch(rapt_portable_shape *s) {
    int rows = rapt_tile_columns(s) / 16;
    int columns = s->slice_qk / 16;
    int room = rapt_max(2 * s->row_blocks * s->column_blocks, 4);
    int least = INT32_MAX;
    for (int r = 1; r <= 4; r++) {
        for (int c = 1; r * c <= room; c++) {
            if (rows % r || columns % c) continue;
            int rounds = rapt_ceil_div(rows / r * (columns / c), s->row_warps * s->column_warps);
            int cost = rounds * (r + c + r * c);
            if (cost >= least) continue;
            least = cost;
            s->patch_rows = r;
            s->patch_columns = c;
        }
    }
}

/* Pads the head dims, and slices those whose sums would not fit a warp's registers. */
static void derive(const rapt_portable_request *r, rapt_portable_shape *s) {
    int dim_qk = (int)r->problem->dim_qk;
    int dim_v = (int)r->problem->dim_v;
    bool sums_qk = r->role == RAPT_MAKES_D_KV || r->role == RAPT_MAKES_D_Q;
    bool sums_v = r->role == RAPT_MAKES_D_KV || r->role == RAPT_MAKES_OUT;
    if (s->fp8_type) s->fp8_type = possible_fp8_type(r, s);
    int depth = s->fp8_type ? 32 : 16;
    int step = depth * s->column_warps;
    int room = 128 * r->target->lanes * s->column_warps / (16 * s->row_blocks);
    int summed = sums_qk * round_up(dim_qk, step) + sums_v * round_up(dim_v, step);
    if (s->tangent && r->role == RAPT_MAKES_OUT) summed *= 2;
    int slices = rapt_max(rapt_ceil_div(summed, room), 1);
    if (s->chunk) slices = rapt_ceil_div(rapt_max(sums_qk * dim_qk, sums_v * dim_v), s->chunk);

    s->slice_qk = s->chunk ? s->chunk : round_up(rapt_ceil_div(dim_qk, slices), step);
    s->slice_v = s->chunk ? s->chunk : round_up(rapt_ceil_div(dim_v, slices), step);
    s->dim_qk = sums_qk ? slices * s->slice_qk : round_up(dim_qk, depth);
    s->dim_v = sums_v ? slices * s->slice_v : round_up(dim_v, 16);
    if (!sums_qk) s->slice_qk = 0;
    if (r->role == RAPT_MAKES_D_BIAS) s->slice_v = 0;
    s->fused = r->fused && !s->chunk;
    s->patch_rows = s->patch_columns = 1;
    if (s->fused) choose_patch(s);
}

static bool fits(const rapt_portable_request *r, rapt_portable_shape *s) {
    derive(r, s);
    return rapt_portable_map_of(*s).bytes <= r->target->shared_bytes;
}

/* Gives up what costs the least speed. Returns false if nothing is left to give up. */
static bool shrink(rapt_portable_shape *s) {
    int warps = s->row_warps * s->column_warps;
    if (s->column_blocks > 2) {
        s->column_blocks = s->column_blocks > 4 ? 4 : 2;
    } else if (s->stages > 1) {
        s->stages = 1;
    } else if (s->row_warps > 4) {
        s->row_warps /= 2;
    } else if (s->row_blocks > 1 && s->column_warps > 2) {
        s->column_warps /= 2;
        s->row_warps *= 2;
        s->row_blocks /= 2;
    } else if (s->row_blocks > 1) {
        s->row_blocks /= 2;
    } else if (s->chunk > 64) {
        s->chunk /= 2;
    } else if (s->column_blocks > 1) {
        s->column_blocks = 1;
    } else if (warps > (s->chunk ? 2 : 4)) {
        s->row_warps /= 2;
    } else {
        return false;
    }
    return true;
}

static bool shrink_to_fit(const rapt_portable_request *r, rapt_portable_shape *s) {
    while (!fits(r, s)) {
        if (!shrink(s)) return false;
    }
    return true;
}

/* Four warps are best while two such blocks share a multiprocessor. Otherwise try eight. */
static void fill_processor(const rapt_portable_request *r, rapt_portable_shape *s) {
    if (r->target->device == RAPT_HIP || s->row_warps * s->column_warps != 4 ||
        2 * rapt_portable_map_of(*s).bytes + BLOCK_RESERVED_BYTES <= r->target->shared_bytes)
        return;
    rapt_portable_shape larger = *s;
    larger.row_warps *= 2;
    if (fits(r, &larger)) *s = larger;
}

/* Gives each warp 16 rows, where there are few or where looking pages up takes the registers for
 * more. Over eight warps would halve their registers. Rows are independent, so no bits change. */
static void thin_warps(const rapt_portable_request *r, rapt_portable_shape *s) {
    bool few = has_few_rows(r);
    if (!few && !(s->paged && s->slice_v > 96 && s->row_blocks > 1)) return;
    s->row_warps = few ? rapt_min(s->row_warps, 4) : rapt_min(s->row_warps * s->row_blocks, 8);
    s->row_blocks = 1;
    s->hold = r->target->device == RAPT_CUDA && !s->chunk && !s->tangent && s->q_type != RAPT_F32 &&
              s->dim_qk <= 128 && s->slice_v <= 128;
    derive(r, s);
}

static rapt_status take(rapt_settings *settings, const char *name, int low, int high, int *value) {
    *value = rapt_setting(settings, name, *value);
    RAPT_REQUIRE(*value >= low && *value <= high,
                 "kernels sets %s=%d, but it must be %d to %d here", name, *value, low, high);
    return RAPT_OK;
}

rapt_status rapt_portable_take_grid(const rapt_portable_request *r, int most_column_warps,
                                    rapt_portable_shape *s) {
    rapt_settings *given = r->settings;
    RAPT_TRY(take(given, "row_warps", 1, 16, &s->row_warps));
    RAPT_TRY(take(given, "column_warps", 1, most_column_warps, &s->column_warps));
    RAPT_TRY(take(given, "row_blocks", 1, 4, &s->row_blocks));
    RAPT_TRY(take(given, "column_blocks", 1, 8, &s->column_blocks));
    RAPT_TRY(take(given, "occupancy", 1, 8, &s->occupancy));
    int threads = s->row_warps * s->column_warps * r->target->lanes;
    RAPT_REQUIRE(threads % 64 == 0 && threads <= 512,
                 "kernels sets row_warps and column_warps to %d threads, but they must make a "
                 "multiple of 64, up to 512",
                 threads);
    return RAPT_OK;
}

static rapt_status take_settings(const rapt_portable_request *r, rapt_portable_shape *s) {
    rapt_settings *given = r->settings;
    RAPT_TRY(take(given, "chunk", s->latent ? 16 : 0, 256, &s->chunk));
    RAPT_REQUIRE(s->chunk % 16 == 0, "kernels sets chunk=%d, which is not a multiple of 16",
                 s->chunk);
    if (s->chunk) s->column_warps = s->stages = 1, s->hold = 0;
    bool simple = s->chunk || r->role == RAPT_MAKES_OUT;
    RAPT_TRY(rapt_portable_take_grid(r, simple ? 1 : 4, s));
    RAPT_TRY(take(given, "stages", 1, simple ? 1 : 2, &s->stages));
    RAPT_TRY(take(given, "hold", 0, !s->chunk && !s->tangent, &s->hold));
    int possible = possible_fp8_type(r, s), fp8 = possible && s->fp8_type;
    RAPT_TRY(take(given, "fp8", 0, possible != RAPT_ABSENT, &fp8));
    s->fp8_type = fp8 ? possible : RAPT_ABSENT;
    derive(r, s);
    return RAPT_OK;
}

rapt_status rapt_portable_shape_for(const rapt_portable_request *r, rapt_portable_shape *s) {
    *s = rapt_portable_options(r);
    const tiling *t = preferred(r, s);
    adopt(s, t);
    if (t[1].widest == t->widest && !fits(r, s)) adopt(s, t + 1);
    spare_registers(r, s);
    prefer_fp8(r, s);
    if (s->latent || !shrink_to_fit(r, s)) {
        adopt(s, &streamed_tiling);
        s->chunk = s->q_type == RAPT_F32 || s->tangent ? 64 : 128;
        shrink_to_fit(r, s);
    }
    fill_processor(r, s);
    thin_warps(r, s);
    return r->settings ? take_settings(r, s) : RAPT_OK;
}

static void name_type(rapt_variant *v, const char *label, int type, int usual) {
    if (type && type != usual) rapt_name_text(v, "-%s-%s", label, rapt_type_name(type));
}

void rapt_portable_variant(const rapt_portable_request *r, const rapt_portable_shape *s,
                           rapt_variant *v) {
    static const struct {
        const char *source, *name;
    } roles[] = {{"gpu/families/portable/device/forward.cu", "portable-fwd"},
                 {"gpu/families/portable/device/backward.cu", "portable-dkv"},
                 {"gpu/families/portable/device/backward.cu", "portable-dq"},
                 {"gpu/families/portable/device/bias_gradient.cu", "portable-dbias"},
                 {"gpu/families/portable/device/captured_gradient.cu", "portable-dcaptured"}};
    /* The last kernel is tiled as the one before it. */
    int role = (int)r->role + (r->role == RAPT_MAKES_D_BIAS && !r->problem->d_bias.type);
    rapt_portable_describe(r, s, roles[role].source, s->fused ? "portable-bwd" : roles[role].name,
                           v);
    v->shared_bytes = rapt_portable_map_of(*s).bytes;
}

void rapt_portable_describe(const rapt_portable_request *r, const rapt_portable_shape *s,
                            const char *source, const char *name, rapt_variant *v) {
    rapt_variant_start(v, source, name, s->row_warps * s->column_warps * r->target->lanes);
#define DEFINE(field, macro) rapt_define(v, #macro, s->field);
    RAPT_PORTABLE_FIELDS(DEFINE)
#undef DEFINE
    rapt_name_word(v, "tangent", s->tangent);
    rapt_name_text(v, "-%s-d%dx%d-%dx%d-w%dx%d", rapt_type_name(s->q_type), s->dim_qk, s->dim_v,
                   rapt_tile_rows(s), rapt_tile_columns(s), s->row_warps, s->column_warps);
    name_type(v, "kv", s->kv_type, s->q_type);
    name_type(v, "do", s->d_out_type, s->q_type);
    name_type(v, "out", s->narrow_type, s->q_type);
    if (s->chunk) rapt_name_text(v, "-chunk%d", s->chunk);
    if (s->occupancy > 1) rapt_name_text(v, "-occ%d", s->occupancy);
    rapt_name_word(v, "fp8", s->fp8_type);
    rapt_name_word(v, "2stage", s->stages > 1);
    rapt_name_word(v, "hold", s->hold);
    rapt_name_word(v, "anyin", !s->wide_in);
    rapt_name_word(v, "anyout", !s->wide_out && s->slice_v);
    rapt_name_word(v, "var", !s->regular);
    rapt_name_word(v, "paged", s->paged);
    rapt_name_word(v, "tokens", s->token_descales);
    rapt_name_word(v, "qv", s->latent);
    rapt_define_steps(v, r->problem, offsetof(rapt_portable_arguments, problem));
    rapt_name_word(v, "masks", s->masked);
    rapt_name_word(v, "dropout", s->dropout);
    rapt_name_word(v, "max", s->max_logit);
    rapt_name_word(v, "split", s->split);
}
