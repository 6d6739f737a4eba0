/* The brief family, for many sequences with few keys: which problems it takes, and their grids. */
#include "gpu/base/family.h"
#include "gpu/families/brief/tiling.h"
#include "gpu/side/device/arguments.h"
#include "rules/sequence.h"

#include <math.h>
#include <string.h>

enum { MAIN, FINISH };
enum { D_Q, D_K, D_V, D_BIAS, GRADIENTS };

typedef struct config {
    rapt_brief_shape shape;
    int walk;            /* as set; 0 chooses */
    int64_t most_blocks; /* that a run may cut its work into, as the workspace allows */
    size_t sums[GRADIENTS];
} config;
_Static_assert(sizeof(config) <= sizeof((rapt_choice){0}.config), "the choice holds the config");

static rapt_features takes(const rapt_target *target, rapt_pass pass) {
    if (target->device != RAPT_CUDA || pass > RAPT_BACKWARD) return 0;
    rapt_features both = RAPT_FEATURE(CAUSAL) | RAPT_FEATURE(TOP_LEFT) | RAPT_FEATURE(WINDOW) |
                         RAPT_HOOK_FEATURES | RAPT_FEATURE(BIAS) | RAPT_FEATURE(MASK) |
                         RAPT_FEATURE(SINKS) | RAPT_FEATURE(DETERMINISTIC);
    return pass == RAPT_FORWARD ? both : both | RAPT_FEATURE(D_LSE) | RAPT_FEATURE(D_BIAS);
}

/* Whether it can be a rapt_brief_rows. */
static bool is_movable(const rapt_tensor *t, int64_t dim) {
    return rapt_type_size(t->type) == 2 && rapt_is_wide(t, (int)dim) &&
           (uint64_t)(t->stride[0] | t->stride[1] | t->stride[2]) <= INT32_MAX;
}

static const char *narrow_tensor(const rapt_problem *p) {
#define WIDE(tensor, dim)                                                                          \
    if (p->tensor.type && (p->tensor.type != p->q.type || !is_movable(&p->tensor, p->dim)))        \
        return #tensor " needs q's type, contiguous rows that start and end on 16 bytes, and "     \
                       "strides from 0 to 2^31";
    WIDE(q, dim_qk)
    WIDE(k, dim_qk)
    WIDE(v, dim_v)
    WIDE(out, dim_v)
    WIDE(d_out, dim_v)
    WIDE(d_q, dim_qk)
    WIDE(d_k, dim_qk)
    WIDE(d_v, dim_v)
    return NULL;
#undef WIDE
}

static const char *unsummable_bias(const rapt_problem *p, const rapt_brief_shape *s) {
    if (!p->d_bias.type) return NULL;
    bool fits = s->bias_gradient == RAPT_BRIEF_SUMS_D_BIAS
                    ? p->batch == 1 || rapt_brief_sums_along(p, RAPT_BATCH_AXIS)
                    : rapt_brief_bias_gradient(p) == RAPT_BRIEF_WRITES_D_BIAS;
    if (fits && !rapt_brief_sums_along(p, RAPT_TOKEN_AXIS) &&
        !rapt_brief_sums_along(p, RAPT_LAST_AXIS))
        return NULL;
    return "d_bias may be summed only over the batch, or the batch and the heads, as when planned";
}

static const char *unsuited(const rapt_problem *p, const rapt_brief_shape *s) {
    if (s->backward && s->key_tiles > 1 && p->d_q.type && p->flags & RAPT_DETERMINISTIC)
        return "its backward pass is deterministic only if the keys fit one tile";
    if (s->masks == RAPT_BRIEF_MASKS_KEYS && p->mask.stride[RAPT_TOKEN_AXIS])
        return "mask must be the same for every query, as when planned";
    return unsummable_bias(p, s) ? unsummable_bias(p, s) : narrow_tensor(p);
}

static const char *refusal(const rapt_target *target, const rapt_problem *p, rapt_pass pass) {
    if (p->len_k > RAPT_BRIEF_MOST_KEYS) return "it takes at most 1024 keys";
    if (p->dim_qk > RAPT_BRIEF_MOST_DIM || p->dim_v > RAPT_BRIEF_MOST_DIM)
        return "head dims must be at most 128";
    if ((double)rapt_max((int)p->batch, 1) * (double)p->heads_q * rapt_ceil_div((int)p->len_q, 16) >
        1 << 24)
        return "there are too many tiles to number";
    rapt_brief_shape s;
    if (!rapt_brief_shape_for(target, p, pass, &(rapt_settings){0}, &s))
        return "no tile fits on chip, with the sums of d_bias if there are any";
    return unsuited(p, &s);
}

static bool defers(const rapt_target *target, const rapt_problem *p, rapt_pass pass) {
    enum { WORTH_COMPILING = 512 /* tiles of 64 queries */, DECODED_QUERIES = 16 };
    if (p->batch * p->heads_q * rapt_ceil_div((int)p->len_q, 64) < WORTH_COMPILING) return true;
    /* The decode family reads keys once for all the heads that share them. */
    if (pass == RAPT_FORWARD && p->len_q <= DECODED_QUERIES && p->len_k > p->len_q &&
        p->heads_q > p->heads_kv) {
        return true;
    }
    rapt_brief_shape s;
    rapt_brief_shape_for(target, p, pass, &(rapt_settings){0}, &s);
    /* Other cards have not been timed, so they keep to where other tiles are mostly padding. */
    if (strcmp(target->arch, "sm_90") != 0)
        return s.key_tiles > 1 || p->len_q > 64 || p->len_k > 64;
    /* Hopper's kernels are as fast on large tiles that are nearly full, unless they load a bias. */
    if (s.key_tiles == 1) return s.key_blocks * s.dim >= 448 && p->len_q > 64 && !p->bias.type;
    if (s.dim > 64 || s.keeps_keys || !rapt_brief_is_shared(p, &p->bias)) return true;
    if (pass == RAPT_BACKWARD) return s.key_blocks < 3;
    /* Their forward pass is several times slower with a mask, or a bias that TMA cannot load. */
    return is_movable(&p->bias, p->len_k) && !p->mask.type && (s.dim > 32 || p->len_k > 384);
}

/* The walk that ends soonest on `slots` blocks at a time, if each takes `start` steps to begin. */
static int quickest_walk(int length, int64_t walkers, int64_t slots, double start,
                         int64_t most_blocks) {
    enum { MOST_WAVES = 4 };
    int best = length;
    double least = INFINITY;
    for (int waves = 1; waves <= MOST_WAVES; waves++) {
        int64_t blocks = waves * slots < most_blocks ? waves * slots : most_blocks;
        int walk = rapt_ceil_div(length, rapt_max((int)(blocks / walkers), 1));
        int64_t taken = (walkers * rapt_ceil_div(length, walk) + slots - 1) / slots;
        if ((double)taken * (walk + start) >= least) continue;
        least = (double)taken * (walk + start);
        best = walk;
    }
    return best;
}

/* A short walk lets the card deal blocks out as others end, which uses its memory best. That pays
 * unless a block has much to keep, or too few others run beside it to hide its start. Returns the
 * longest walk, or 0 for no limit. */
static int short_walk(const rapt_problem *p, const rapt_brief_shape *s) {
    if (s->occupancy == 1 || s->key_tiles > 1 || rapt_brief_is_shared(p, &p->bias)) return 0;
    if (s->keeps_keys) return s->backward ? 0 : 6;
    return s->key_blocks <= 4 && s->bias_gradient != RAPT_BRIEF_SUMS_D_BIAS ? 2 : 0;
}

/* Fills in all but the sums, and returns the number of blocks. */
static int64_t lay_out(const rapt_choice *choice, const rapt_problem *p, rapt_brief_arguments *a) {
    const config *c = (const config *)choice->config;
    const rapt_brief_shape *s = &c->shape;
    int group = rapt_group_size(p), batch = (int)p->batch;
    int query_tiles = rapt_ceil_div((int)p->len_q, 16 * s->warps);
    int key_tiles = rapt_ceil_div((int)p->len_k, 16 * s->key_blocks);
    int fixed = s->backward     ? key_tiles * (s->keeps_keys ? batch : 1)
                : s->keeps_keys ? batch
                                : query_tiles;
    a->heads = rapt_divisor_of((int)(s->backward ? p->heads_kv : p->heads_q));
    a->fixed = rapt_divisor_of(fixed);
    a->group = rapt_divisor_of(group);
    a->query_tiles = rapt_divisor_of(query_tiles);
    a->key_tiles = rapt_divisor_of(key_tiles);
    a->walk_end = s->keeps_keys ? query_tiles * (s->backward ? group : 1) : batch;

    int64_t walkers = (int64_t)a->heads.value * fixed;
    int64_t processors = choice->target.processors - p->reserved_sms;
    int64_t slots = (processors > 1 ? processors : 1) * s->occupancy;
    a->walk = quickest_walk(a->walk_end, walkers, slots, s->backward ? 3.0 : 1.0, c->most_blocks);
    if (c->walk) {
        int most_shares = rapt_max((int)(c->most_blocks / walkers), 1);
        a->walk = rapt_clamp(c->walk, rapt_ceil_div(a->walk_end, most_shares), a->walk_end);
    } else if (short_walk(p, s)) {
        a->walk = rapt_min(a->walk, short_walk(p, s));
    }
    return walkers * rapt_ceil_div(a->walk_end, a->walk);
}

static rapt_brief_sums sums_of(int parts, int64_t batch, int64_t heads, int64_t rows,
                               int64_t columns) {
    return (rapt_brief_sums){NULL,
                             parts,
                             (int)batch,
                             (int)heads,
                             rapt_ceil_div((int)rows, 16),
                             rapt_ceil_div((int)columns, 16)};
}

static size_t bytes_of(rapt_brief_sums s) {
    return sizeof(float) * 256 * (size_t)s.parts * (size_t)s.batch * (size_t)s.heads *
           (size_t)s.rows * (size_t)s.columns;
}

/* Each block may leave a part, so a run with no more blocks than the plan's needs no more room. */
static void reserve_sums(const rapt_problem *p, int64_t blocks, bool cut, rapt_choice *choice) {
    config *c = (config *)choice->config;
    const rapt_brief_shape *s = &c->shape;
    size_t bytes[GRADIENTS] = {0};
    if (s->key_tiles > 1 && p->d_q.type)
        bytes[D_Q] = bytes_of(sums_of(1, p->batch, p->heads_q, p->len_q, s->dim));
    if (s->keeps_keys && cut)
        bytes[D_K] = bytes[D_V] = bytes_of(sums_of(1, blocks, 1, 16 * s->key_blocks, s->dim));
    if (s->bias_gradient == RAPT_BRIEF_SUMS_D_BIAS)
        bytes[D_BIAS] = bytes_of(sums_of(1, blocks, s->steps, 16 * s->warps, 16 * s->key_blocks));
    if (bytes[D_K] || bytes[D_BIAS]) c->most_blocks = blocks;
    if (s->keeps_keys && !cut) c->most_blocks = 0;
    for (int i = 0; i < GRADIENTS; i++) c->sums[i] = rapt_reserve(&choice->workspace, bytes[i]);
    if (!choice->workspace) return;
    rapt_variant *finish = &choice->variants[FINISH];
    rapt_variant_start(finish, "gpu/families/brief/device/finish.cu", "brief_finish",
                       32 * RAPT_BRIEF_FINISH_WARPS);
    finish->shared_bytes = RAPT_BRIEF_FINISH_WARPS * 16 * RAPT_BRIEF_FINISH_PITCH * sizeof(float);
}

static rapt_status choose(const rapt_problem *p, rapt_settings *settings, rapt_choice *choice) {
    config *c = (config *)choice->config;
    bool fits = rapt_brief_shape_for(&choice->target, p, choice->pass, settings, &c->shape);
    c->walk = rapt_setting(settings, "walk", 0);
    const rapt_brief_shape *s = &c->shape;
    const char *reason =
        !fits || c->walk < 0 ? "one is out of range, or they do not fit on chip" : unsuited(p, s);
    if (reason) {
        return rapt_fail(RAPT_UNSUPPORTED,
                         "the brief kernels cannot take warps=%d,key_blocks=%d,groups=%d,walk=%d,"
                         "occupancy=%d: %s",
                         s->warps, s->key_blocks, s->groups, c->walk, s->occupancy, reason);
    }
    rapt_brief_variant(p, s, &choice->variants[MAIN]);
    c->most_blocks = 1 << 30;
    rapt_brief_arguments a;
    int64_t blocks = lay_out(choice, p, &a);
    if (s->backward) reserve_sums(p, blocks, a.walk < a.walk_end, choice);
    return RAPT_OK;
}

static const char *misfit(const rapt_choice *choice, const rapt_problem *p) {
    return unsuited(p, &((const config *)choice->config)->shape);
}

static rapt_status finish(const rapt_choice *choice, rapt_brief_finish_arguments f, void *stream) {
    if (!f.sums.data) return RAPT_OK;
    f.team = 1;
    while (f.team < RAPT_BRIEF_FINISH_WARPS && 4 * f.team < f.sums.parts) f.team *= 2;
    int64_t warps = (int64_t)f.team * f.sums.batch * f.sums.heads * f.sums.rows * f.sums.columns;
    rapt_launch launch = {(warps + RAPT_BRIEF_FINISH_WARPS - 1) / RAPT_BRIEF_FINISH_WARPS, 0, true,
                          &f, sizeof f};
    return rapt_gpu_launch(choice->kernels[FINISH], &launch, stream);
}

static rapt_status finish_gradients(const rapt_choice *choice, const rapt_brief_arguments *a,
                                    void *stream) {
    const rapt_problem *p = &a->problem;
    rapt_brief_sums d_bias = a->sums.d_bias;
    if (!p->d_bias.stride[RAPT_HEAD_AXIS]) {
        d_bias.parts *= d_bias.heads;
        d_bias.heads = 1;
    }
    int queries = (int)p->len_q, keys = (int)p->len_k;
    const rapt_brief_finish_arguments all[] = {
        {d_bias, p->d_bias, queries, keys, .scale = 1.0f},
        {a->sums.d_k, p->d_k, keys, (int)p->dim_qk, .scale = p->scale},
        {a->sums.d_v, p->d_v, keys, (int)p->dim_v, .scale = 1.0f},
        {a->sums.d_q, p->d_q, queries, (int)p->dim_qk, .scale = p->scale},
    };
    for (int i = 0; i < GRADIENTS; i++) RAPT_TRY(finish(choice, all[i], stream));
    return RAPT_OK;
}

static void place_sums(const config *c, char *workspace, rapt_brief_arguments *a) {
    const rapt_problem *p = &a->problem;
    const rapt_brief_shape *s = &c->shape;
    int shares = rapt_ceil_div(a->walk_end, a->walk);
    bool cut = s->keeps_keys && shares > 1;
    a->sums.d_q = sums_of(1, p->batch, p->heads_q, p->len_q, s->dim);
    a->sums.d_k = a->sums.d_v = sums_of(shares, p->batch, p->heads_kv, p->len_k, s->dim);
    a->sums.d_bias = sums_of(shares, 1, p->heads_q, p->len_q, p->len_k);
    if (s->key_tiles > 1 && p->d_q.type) a->sums.d_q.data = (float *)(workspace + c->sums[D_Q]);
    if (cut && p->d_k.type) a->sums.d_k.data = (float *)(workspace + c->sums[D_K]);
    if (cut && p->d_v.type) a->sums.d_v.data = (float *)(workspace + c->sums[D_V]);
    if (s->bias_gradient == RAPT_BRIEF_SUMS_D_BIAS)
        a->sums.d_bias.data = (float *)(workspace + c->sums[D_BIAS]);
}

static rapt_brief_rows rows_of(const rapt_tensor *t, int64_t length, int64_t dim) {
    if (!t->type || !is_movable(t, dim)) return (rapt_brief_rows){0};
    return (rapt_brief_rows){t->data,
                             2 * (uint32_t)t->stride[RAPT_BATCH_AXIS],
                             2 * (uint32_t)t->stride[RAPT_TOKEN_AXIS],
                             2 * (uint32_t)t->stride[RAPT_HEAD_AXIS],
                             (int)length,
                             (int)dim};
}

static rapt_status run(const rapt_choice *choice, const rapt_problem *p, void *workspace,
                       void *stream) {
    const config *c = (const config *)choice->config;
    rapt_brief_arguments a = {.problem = *p,
                              .q = rows_of(&p->q, p->len_q, p->dim_qk),
                              .k = rows_of(&p->k, p->len_k, p->dim_qk),
                              .v = rows_of(&p->v, p->len_k, p->dim_v),
                              .out = rows_of(&p->out, p->len_q, p->dim_v),
                              .d_out = rows_of(&p->d_out, p->len_q, p->dim_v),
                              .d_q = rows_of(&p->d_q, p->len_q, p->dim_qk),
                              .d_k = rows_of(&p->d_k, p->len_k, p->dim_qk),
                              .d_v = rows_of(&p->d_v, p->len_k, p->dim_v),
                              .bias = rows_of(&p->bias, p->len_q, p->len_k)};
    rapt_launch launch = {lay_out(choice, p, &a), 0, false, &a, sizeof a};
    if (!c->shape.backward) return rapt_gpu_launch(choice->kernels[MAIN], &launch, stream);
    place_sums(c, workspace, &a);
    if (a.sums.d_q.data)
        RAPT_TRY(rapt_gpu_zero(p->device, a.sums.d_q.data, bytes_of(a.sums.d_q), stream));
    RAPT_TRY(rapt_gpu_launch(choice->kernels[MAIN], &launch, stream));
    return finish_gradients(choice, &a, stream);
}

const rapt_family rapt_brief_family = {.name = "brief",
                                       .optional = true,
                                       .takes = takes,
                                       .refusal = refusal,
                                       .defers = defers,
                                       .choose = choose,
                                       .misfit = misfit,
                                       .run = run};
