#include "gpu/families/hopper/tiling.h"

#include "core/tensors.h"

/* The fewest that a consumer needs besides its tile's. */
#define WORKING_REGISTERS 28

/* What the card keeps of shared memory for each block. */
#define RESERVED_SHARED_BYTES 1024

#define SMALLEST_FAST_PIECE 16

/* The query rows that must read each value. */
#define FEWEST_READERS_OF_A_COPY 1024

/* Options that look at one head for a whole tile rule out packing. */
int rapt_hopper_widest_pack_shift(const rapt_problem *p) {
    if (p->dropout != 0.0f || p->bias.type || rapt_is_masked(p) || p->max_logit.type) {
        return 0;
    }
    return __builtin_ctz((unsigned)rapt_group_size(p) | HOPPER_WARP_ROWS);
}

static bool fits(const rapt_choice *choice, forward_shape shape) {
    int blocks = FORWARD_BLOCKS(shape.consumers);
    return blocks * (forward_layout_of(shape).total + RESERVED_SHARED_BYTES) <=
           choice->target.shared_bytes + RESERVED_SHARED_BYTES;
}

/* With too few registers ptxas serialises the products, or gives up: one product's sum must also
 * fit the share that every thread starts with. */
static bool registers_hold(forward_shape s, int consumers, int tile_k) {
    int held = FORWARD_TILE_REGISTERS(s.dim_v, tile_k, s.element_bytes);
    int starting = 512 / FORWARD_BLOCKS(consumers) / (consumers + 1) / 8 * 8;
    return held + WORKING_REGISTERS <= FORWARD_MOST_REGISTERS(consumers) &&
           rapt_max(s.dim_v, tile_k) / 2 + WORKING_REGISTERS <= starting;
}

/* What takes a consumer's time and registers. Only the first four have been timed. */
typedef enum score_kind { PLAIN, FP8, BIASED, DROPPED, FOLDED, WIDENED, OTHER } score_kind;

/* A way to tile heads whose two dims add up to `least_dims` or more, with neither over `widest`.
 * `rate` is its speed over long rows, and a tile costs as much again as `overhead` more keys. Both
 * are fitted to timings on an H100, and only rank tilings of one kind. */
typedef struct tiling {
    score_kind kind;
    int least_dims, widest, consumers, tile_k, turns;
    double rate, overhead;
} tiling;

/* Narrow heads and fp8 are limited by the softmax, which more consumers keep busier. At head dim
 * 128 the tensor cores set the consumers apart without turns. Shorter steps pad short rows less. */
static const tiling tilings[] = {
    {PLAIN, 0, 64, 3, 128, 1, 650, 230},   {PLAIN, 0, 80, 4, 64, 1, 600, 135},
    {PLAIN, 0, 80, 4, 48, 1, 560, 120},    {PLAIN, 160, 96, 3, 96, 1, 590, 230},
    {PLAIN, 0, 96, 2, 128, 1, 490, 180},   {PLAIN, 208, 128, 2, 128, 0, 817, 170},
    {PLAIN, 208, 128, 2, 96, 0, 798, 185}, {PLAIN, 400, 256, 2, 80, 1, 850, 200},
    {PLAIN, 400, 256, 2, 64, 1, 835, 200}, {FP8, 0, 64, 3, 128, 1, 1140, 300},
    {FP8, 0, 128, 3, 96, 1, 1060, 300},    {FP8, 0, 128, 2, 128, 1, 1000, 330},
    {BIASED, 0, 64, 4, 64, 1, 480, 200},   {BIASED, 0, 64, 2, 128, 1, 410, 180},
    {DROPPED, 0, 64, 3, 96, 1, 310, 150},  {DROPPED, 0, 64, 2, 128, 1, 270, 120},
    {FOLDED, 0, 128, 2, 96, 0, 660, 185},  {WIDENED, 0, 128, 2, 128, 0, 700, 170},
};

static score_kind kind_of(const rapt_problem *p) {
    bool fp8 = p->q.type == RAPT_E4M3;
    if (rapt_is_masked(p) || p->score_mod || (fp8 && p->max_logit.type)) return OTHER;
    if (p->dropout != 0.0f) return p->bias.type ? OTHER : DROPPED;
    if (!p->bias.type && fp8) return FP8;
    if (!p->bias.type && rapt_max((int)p->dim_qk, (int)p->dim_v) <= 128) {
        if (p->k.type != p->q.type) return WIDENED;
        if (p->flags & RAPT_INVARIANT) return FOLDED;
    }
    if (!p->bias.type) return PLAIN;
    /* Invariant bits must not depend on the bias's layout. */
    return rapt_hopper_stages_bias(p) && !(p->flags & RAPT_INVARIANT) ? BIASED : OTHER;
}

/* The keys that a tile of `tokens` steps through, on average. */
static int64_t stepped_keys(const rapt_problem *p, int tokens, int tile_k) {
    int64_t queries = rapt_hopper_typical_length(p, &p->queries, p->len_q);
    int64_t keys = rapt_hopper_typical_length(p, &p->keys, p->len_k);
    int64_t seen = rapt_hopper_reach(p, keys);
    if (seen < keys) return rapt_hopper_round(seen + tokens - 1, tile_k);
    if (p->window_right != 0 || queries > keys || queries <= tokens)
        return rapt_hopper_round(keys, tile_k);
    return keys + (tokens - queries + tile_k - rapt_common_divisor(tokens, tile_k)) / 2;
}

static double tiling_time(const rapt_choice *choice, const rapt_problem *p, const tiling *t) {
    int shift = rapt_hopper_widest_pack_shift(p);
    int tokens = t->consumers * HOPPER_GROUP_ROWS >> shift;
    int64_t tiles =
        padded_block_count(&p->queries, (int)p->len_q, (int)rapt_likely_batch(p), tokens) *
        (p->heads_q >> shift);
    int processors = rapt_usable_processors(choice, p);
    int64_t whole_waves = (tiles + processors - 1) / processors;
    double waves = rapt_work_differs(p) && whole_waves > 1 ? (double)tiles / processors + 0.5
                                                           : (double)whole_waves;
    return waves * t->consumers * ((double)stepped_keys(p, tokens, t->tile_k) + t->overhead) /
           t->rate;
}

static const tiling *fastest_tiling(const rapt_choice *choice, const rapt_problem *p,
                                    forward_shape shape) {
    score_kind kind = kind_of(p);
    const tiling *best = NULL;
    double least = 0.0;
    for (const tiling *t = tilings; t < tilings + sizeof tilings / sizeof *tilings; t++) {
        if (t->kind != kind || shape.dim_qk + shape.dim_v < t->least_dims ||
            rapt_max(shape.dim_qk, shape.dim_v) > t->widest ||
            !registers_hold(shape, t->consumers, t->tile_k))
            continue;
        /* Invariant bits depend on the tile of keys, so it must not depend on the lengths. */
        if (p->flags & RAPT_INVARIANT) return t;
        double time = tiling_time(choice, p, t);
        if (best && time >= least) continue;
        best = t;
        least = time;
    }
    return best;
}

/* The longest step of two consumers that registers and shared memory hold. */
static int longest_step(const rapt_choice *choice, const rapt_problem *p, forward_shape shape) {
    int both = shape.dim_qk + shape.dim_v;
    shape.tile_k = 128;
    if (shape.element_bytes == 1) return shape.tile_k;
    if (both > 320 || shape.dim_v > 128) shape.tile_k = 96;
    if (both > 384 || shape.dim_v > 192) shape.tile_k = 80;
    if (rapt_max(shape.dim_qk, shape.dim_v) > 128 && kind_of(p) != PLAIN) shape.tile_k = 64;
    shape.consumers = shape.stages = 2;
    shape.q_buffers = 1;
    while (shape.tile_k > 16 && !fits(choice, shape)) shape.tile_k -= 16;
    return shape.tile_k;
}

/* Invariant mode's workspace has room for one block on each multiprocessor. */
static int fewest_consumers(const rapt_problem *p) {
    return p->flags & RAPT_INVARIANT || rapt_is_fp8(p->k.type) ? 2 : 1;
}

/* Two consumers would share every step that either needs. */
static bool follows_small_blocks(const rapt_choice *choice, const rapt_problem *p,
                                 forward_shape shape) {
    shape.consumers = shape.q_buffers = 1;
    shape.stages = 2;
    shape.tile_k = RAPT_MAP_SQUARE;
    shape.staged_bias = rapt_hopper_stages_bias(p);
    return p->block_mask.type && rapt_min((int)p->block_q, (int)p->block_k) <= RAPT_MAP_SQUARE &&
           fewest_consumers(p) == 1 && registers_hold(shape, 1, shape.tile_k) &&
           fits(choice, shape);
}

static rapt_status check_tile(forward_shape s) {
    int key_step = 32 / s.element_bytes;
    if (s.tile_k % key_step) {
        return rapt_fail(RAPT_UNSUPPORTED,
                         "kernels sets tile_k=%d, but here it must be a multiple of %d", s.tile_k,
                         key_step);
    }
    if (s.transposes && rapt_min(s.tile_k, s.dim_v) > FORWARD_SQUARE) {
        return rapt_fail(RAPT_UNSUPPORTED, "kernels sets tile_k=%d, but here it must be at most %d",
                         s.tile_k, FORWARD_SQUARE);
    }
    if (registers_hold(s, s.consumers, s.tile_k)) return RAPT_OK;
    return rapt_fail(RAPT_UNSUPPORTED,
                     "kernels sets consumers=%d and tile_k=%d, which need too many registers here",
                     s.consumers, s.tile_k);
}

/* TMA takes a box for each piece of a step that lies in one page, and small boxes are slow. */
static bool gathering_pays(const rapt_problem *p, int tile_k) {
    return rapt_hopper_gathers(p) &&
           (p->keys.starts || rapt_common_divisor(p->page_size, tile_k) < SMALLEST_FAST_PIECE);
}

/* A transposed copy of V is as large as V, so never for a cache, whose room may be mostly unused.
 */
static bool copying_pays(const rapt_problem *p) {
    const rapt_sequences *keys = &p->keys;
    bool cache = p->page_table || p->cache_index || keys->lengths || keys->length_sums;
    int64_t readers = rapt_hopper_typical_length(p, &p->queries, p->len_q) * rapt_group_size(p);
    return !cache && readers >= FEWEST_READERS_OF_A_COPY;
}

/* Spends what shared memory is left, the most useful buffers first. */
static void choose_buffers(const rapt_choice *choice, const rapt_problem *p,
                           rapt_settings *settings, forward_shape *shape, rapt_status *status) {
    struct {
        int *count;
        const char *name;
        int low, high, wanted;
    } buffers[] = {
        {&shape->staged_bias, "staged_bias", 0, rapt_hopper_stages_bias(p), 1},
        /* A tile that is widened in place stays longer in its buffer. */
        {&shape->stages, NULL, 2, 8, shape->widens || shape->consumers == 1 ? 3 : 2},
        {&shape->staged_out, "staged_out", 0, p->out.type != RAPT_F32, 1},
        {&shape->q_buffers, "q_buffers", 1, FORWARD_MAX_Q_BUFFERS, 2},
        {&shape->stages, "stages", 2, 8, 4},
    };
    const int kinds = sizeof buffers / sizeof *buffers;
    for (int i = 0; i < kinds; i++) *buffers[i].count = buffers[i].low;
    for (int i = 0; i < kinds; i++) {
        int *count = buffers[i].count;
        *count = rapt_min(buffers[i].wanted, buffers[i].high);
        while (*count > buffers[i].low && !fits(choice, *shape)) --*count;
        if (!buffers[i].name) continue;
        *count = rapt_ranged_setting(settings, buffers[i].name, *count, buffers[i].low,
                                     buffers[i].high, status);
    }
}

rapt_status rapt_hopper_choose_tiling(const rapt_choice *choice, const rapt_problem *p,
                                      rapt_settings *settings, forward_shape *shape) {
    rapt_status status = RAPT_OK;
    shape->element_bytes = rapt_type_size(p->q.type);
    shape->dim_qk = rapt_hopper_round(p->dim_qk, 32 / shape->element_bytes);
    shape->dim_v =
        p->dim_v > RAPT_HOPPER_MAX_DIM ? rapt_hopper_round(p->dim_v, 16) / 2 : (int)p->dim_v;

    const tiling untimed = {.consumers = 2, .tile_k = longest_step(choice, p, *shape), .turns = 1};
    const tiling *t = fastest_tiling(choice, p, *shape);
    const tiling small_blocks = {.consumers = 1, .tile_k = RAPT_MAP_SQUARE};
    if (!t) t = follows_small_blocks(choice, p, *shape) ? &small_blocks : &untimed;
    shape->consumers =
        rapt_ranged_setting(settings, "consumers", t->consumers, fewest_consumers(p), 4, &status);
    shape->tile_k = rapt_ranged_setting(settings, "tile_k", t->tile_k, 16, 256, &status);
    shape->turns = rapt_ranged_setting(settings, "turns", t->turns && shape->consumers > 1, 0,
                                       shape->consumers > 1, &status);
    shape->widens = p->k.type != p->q.type;
    shape->gathers = rapt_ranged_setting(settings, "gathers", gathering_pays(p, shape->tile_k), 0,
                                         rapt_hopper_gathers(p), &status);
    bool fp8 = shape->element_bytes == 1;
    shape->transposes = rapt_ranged_setting(settings, "transposes", fp8 && !copying_pays(p),
                                            fp8 && shape->gathers, fp8, &status);
    RAPT_TRY(status);
    RAPT_TRY(check_tile(*shape));
    choose_buffers(choice, p, settings, shape, &status);
    return status;
}
