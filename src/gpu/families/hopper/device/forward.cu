/* Attention forward on Hopper: one persistent block for each multiprocessor.
 *
 * Warp roles. The first CONSUMERS warpgroups each own 64 query rows. In the last warpgroup, warp 0
 * finds tiles and loads Q, and warp 1 loads K and V (forward_loaders.h).
 *
 * Shared memory is laid out by forward_layout_of.
 *
 * Barriers. K, V and each consumer's Q have a "full" barrier that TMA completes, and an "empty" one
 * that counts consumer warps. A slot's step word arrives with its keys, and a tile's record with
 * its Q. With TURNS, consumers take turns at the tensor cores through named barriers, so that
 * one's softmax runs under another's products.
 *
 * A consumer runs one flat loop over the steps of all its tiles. Each pass starts the new step's
 * scores and the previous step's weighted values, so a tile's end overlaps the next one's start. */
#include "gpu/families/hopper/device/forward_copiers.h"
#include "gpu/families/hopper/device/softmax.h"

#define THREADS ((CONSUMERS + 1) * RAPT_GROUP_THREADS)
#define CROWDED (FORWARD_TILE_REGISTERS(DIM_V, TILE_K, ELEMENT_BYTES) > 196)
#define ROOMY_PRODUCER                                                                             \
    (COPIERS_TAKE_K && FORWARD_TILE_REGISTERS(DIM_V, TILE_K, ELEMENT_BYTES) <= 160)
#define PRODUCER_REGISTERS (CONSUMERS > 2 ? 32 : CROWDED ? 24 : ROOMY_PRODUCER ? 56 : 40)
#define CONSUMER_REGISTERS                                                                         \
    (CONSUMERS > 2 ? FORWARD_MOST_REGISTERS(CONSUMERS) : (504 - PRODUCER_REGISTERS) / 2)

#define SCORES (TILE_K / 2)
#define OUTPUTS (DIM_V / 2)
#define QK_STEPS (DIM_QK * ELEMENT_BYTES / 32)
#define PV_STEPS (TILE_K * ELEMENT_BYTES / 32)

/* The tile of queries that a consumer is on. */
typedef struct consumer_tile {
    int number;
    float scale;
    running_rows rows;
    rapt_dropout dropout;
} consumer_tile;

/* fp8 products keep only about 14 bits of a sum, so small terms vanish beside a large total. Every
 * CARRY_STEPS steps its top bits move to shared memory, and only the rest stays. */
typedef struct carried_sum {
    bool exists;
    float factor[2]; /* by which the carried part lags behind the rescaling */
} carried_sum;

RAPT_INLINE int await_step(rapt_ring ring) {
    rapt_wait(AT.k_full + 8 * ring.slot, ring.parity);
    return rapt_uniform(step_in(ring.slot)->flags);
}

/* The same, or STEP_LATE if the step has not come. Asked early, its latency is hidden. */
RAPT_INLINE int peek_step(rapt_ring ring) {
    bool full = rapt_peek(AT.k_full + 8 * ring.slot, ring.parity);
    int flags = step_in(ring.slot)->flags;
    return rapt_uniform(full ? flags : STEP_LATE);
}

RAPT_INLINE int staging_of(int warp) {
    return AT.out + warp * AT.out_bytes;
}

RAPT_INLINE score_place place_of(const forward_arguments *a, int tile, int consumer, int column) {
    const forward_record *record = record_of(tile);
    score_place at = {
        record->band,     false, {0, 0}, {0, 0}, column, record->batch, record->query_start,
        record->key_start};
    RAPT_UNROLL
    for (int half = 0; half < 2; half++) {
        int row = consumer * HOPPER_GROUP_ROWS + rapt_thread_row(half);
        at.rows[half] = record->first_row + (row >> a->pack_shift);
        at.heads[half] = record->head + (row & ((1 << a->pack_shift) - 1));
    }
    return at;
}

RAPT_INLINE float tile_scale(const rapt_problem *p, const consumer_tile *tile) {
    return CACHE_BYTES == 1 ? tile->scale : p->scale;
}

/* What a score is multiplied by to be in natural units, by the time that softmax sees it. */
RAPT_INLINE float softmax_unit(const rapt_problem *p, const consumer_tile *tile) {
    float unit = score_unit(p, tile_scale(p, tile));
    return unit_folds(unit) ? unit : 1.0f;
}

RAPT_INLINE void start_tile(const forward_arguments *a, consumer_tile *tile) {
    const forward_record *record = record_of(tile->number);
    start_rows(&tile->rows);
    if (CACHE_BYTES == 1)
        tile->scale = rapt_score_scale(&a->p, record->batch, kv_head_of(&a->p, record->head));
    if (DROPOUT) tile->dropout = rapt_dropout_of(&a->p, record->batch, record->head);
}

/* Saves the rows' statistics. `gain` gets what their sums of weighted values still need. */
RAPT_INLINE void finish_tile(const forward_arguments *a, const consumer_tile *tile, int number,
                             int consumer, float gain[2]) {
    const rapt_problem *p = &a->p;
    score_place at = place_of(a, number, consumer, 0);
    float unit = softmax_unit(p, tile);
    float shared_gain = DROPOUT ? rapt_dropout_gain(p) : 1.0f;
    if (CACHE_BYTES == 1) {
        shared_gain *= rapt_head_value(&p->v_descale, at.batch, kv_head_of(p, at.heads[0]), 1.0f);
    }
    rapt_row_result results[2];
    RAPT_UNROLL
    for (int half = 0; half < 2; half++) {
        float sink = -RAPT_INFINITY;
        if (SINK_TYPE) {
            sink = rapt_read(p->sinks.data, SINK_TYPE,
                             rapt_row_offset(&p->sinks, at.batch, 0, at.heads[half]));
        }
        results[half] = finish_row(&tile->rows, half, unit, sink);
        gain[half] = results[half].gain * shared_gain;
    }
    /* Of the four lanes that share two rows, the first saves one and the second the other. */
    bool lower = rapt_lane() & 1;
    int row = lower ? at.rows[1] : at.rows[0];
    bool saves = row < at.band.rows && !(rapt_lane() & 2);
    if (saves) {
        rapt_save_row(p, at.batch, at.row_start + row, lower ? at.heads[1] : at.heads[0],
                      lower ? results[1].stats : results[0].stats);
    }
    if (MAX_LOGIT) {
        float top = unit * (lower ? largest_score(&tile->rows, 1) : largest_score(&tile->rows, 0));
        top = rapt_lanes_max(saves ? top : -RAPT_INFINITY, RAPT_LANES);
        int64_t offset = rapt_row_offset(&p->max_logit, at.batch, 0, at.heads[0]);
        if (rapt_elect()) rapt_atomic_max((float *)p->max_logit.data + offset, top);
    }
}

/* Adds the carried part to `out` and, unless this is the tile's `last` use of it, carries again.
 * Of the thread's two rows, one that `stays` is left as it is. A word holds two sums: the first as
 * its low half, and the second as the whole word. */
RAPT_INLINE void carry_rows(float (&out)[OUTPUTS], carried_sum *carried, bool last,
                            const bool stays[2]) {
    bool exists = carried->exists;
    if (!exists && last) return;
    int thread = rapt_thread_anew();
    rapt_bytes16 *units = (rapt_bytes16 *)rapt_shared(staging_of(thread >> 5)) + (thread & 31);
    if (!exists) reclaim_staging();
    RAPT_UNROLL
    for (int unit = 0; unit < OUTPUTS / 8; unit++) {
        rapt_bytes16 words = {{0, 0, 0, 0}};
        if (exists) words = units[unit * RAPT_LANES];
        RAPT_UNROLL
        for (int n = 0; n < 4; n++) {
            if (stays[n & 1]) continue;
            float *x = out + 8 * unit + 2 * n;
            x[0] += rapt_bits_float(words.word[n] << 16) * carried->factor[n & 1];
            x[1] += rapt_bits_float(words.word[n]) * carried->factor[n & 1];
            if (last) continue;
            words.word[n] = rapt_permute(rapt_float_bits(x[0]), rapt_float_bits(x[1]), 0x7632);
            x[0] -= rapt_bits_float(words.word[n] << 16);
            x[1] -= rapt_bits_float(words.word[n]);
        }
        if (!last) units[unit * RAPT_LANES] = words;
        /* Else all the loads come first, and registers run out. */
        if (!last && unit % 2) rapt_pin(out + 8 * unit - 8, 16);
    }
    carried->exists = !last;
    RAPT_EACH (half, 2) {
        if (!exists || !stays[half]) carried->factor[half] = 1.0f;
    }
}

RAPT_INLINE void carry_sum(float (&out)[OUTPUTS], carried_sum *carried, bool last) {
    const bool neither[2] = {false, false};
    carry_rows(out, carried, last, neither);
}

RAPT_INLINE void store_output(const forward_arguments *a, float (&out)[OUTPUTS], int tile,
                              int consumer, const float gain[2]) {
    const rapt_problem *p = &a->p;
    scale_rows(out, OUTPUTS, gain);
    if (STAGED_OUT) {
        const forward_record *record = record_of(tile);
        int staging = staging_of(4 * consumer + (rapt_uniform(rapt_warp()) & 3));
        int row = record->first_row +
                  ((staging - AT.out) / AT.out_bytes * HOPPER_WARP_ROWS >> a->pack_shift);
        reclaim_staging();
        store_staged(out, DIM_V, OUT_TYPE, staging, HOPPER_WARP_ROWS, &a->out,
                     token_corner(a->out_axes, record->batch, record->head,
                                  record->query_start + row, record->band.rows - row));
        return;
    }
    score_place at = place_of(a, tile, consumer, 0);
    RAPT_UNROLL
    for (int half = 0; half < 2; half++) {
        int64_t row =
            rapt_row_offset(&p->out, at.batch, at.row_start + at.rows[half], at.heads[half]);
        store_row(out, DIM_V, half, OUT_TYPE, p->out.data, row,
                  at.rows[half] < at.band.rows ? (int)p->dim_v : 0);
    }
}

RAPT_INLINE void multiply_scores(float (&s)[SCORES], int q_tile, int slot) {
    rapt_operand q = rapt_operand_at(q_tile, HOPPER_GROUP_ROWS);
    rapt_operand k = rapt_operand_at(AT.k + slot * AT.k_bytes, TILE_K);
    RAPT_UNROLL
    for (int step = 0; step < QK_STEPS; step++) {
        rapt_wgmma<TYPE, 0, 0>(s, rapt_descriptor(q, HOPPER_GROUP_ROWS, step, false),
                               rapt_descriptor(k, TILE_K, step, false), step > 0);
    }
    rapt_products_commit();
}

RAPT_INLINE void multiply_values(float (&out)[OUTPUTS], const uint32_t *weights, int slot,
                                 bool add) {
    int rows = FP8 ? forward_whole_squares(DIM_V) : TILE_K;
    rapt_operand v = rapt_operand_at(AT.v + slot * AT.v_bytes, rows);
    RAPT_UNROLL
    for (int step = 0; step < PV_STEPS; step++) {
        rapt_wgmma<VALUE_TYPE, 0, 1>(out, weights + 4 * step, rapt_descriptor(v, rows, step, !FP8),
                                     add || step > 0);
    }
    rapt_products_commit();
}

/* Everything between a product q.k and the score that softmax sees. */
RAPT_INLINE void shape_scores(const forward_arguments *a, const consumer_tile *tile,
                              float (&s)[SCORES], int consumer, int flags, int column, int slot) {
    const rapt_problem *p = &a->p;
    if (RAPT_DEFINED_STEPS) {
        score_place at = place_of(a, tile->number, consumer, column);
        take_steps(s, NULL, SCORES, p, tile_scale(p, tile), &at, AT.bias + slot * AT.bias_bytes,
                   TILE_Q);
    }
    if (STAGED_BIAS) {
        rapt_pin(s, SCORES);
        warp_arrive(AT.k_empty + 8 * slot);
    }
    if (rapt_hook_defers(RAPT_DEFINED_STEPS) && flags & STEP_UNFOLDED)
        scale_scores(s, SCORES, score_unit(p, tile_scale(p, tile)));
    if (flags & STEP_EDGE << consumer) {
        score_place at = place_of(a, tile->number, consumer, column);
        mask_scores(s, SCORES, -RAPT_INFINITY, p, &at, flags & STEP_MASKED);
    }
}

RAPT_INLINE void pack_weights(uint32_t *weights, const float (&s)[SCORES], const uint32_t *kept) {
    RAPT_UNROLL
    for (int n = 0; n < 4 * PV_STEPS; n++) {
        if (FP8) {
            const float *x = s + 8 * (n >> 1) + 2 * (n & 1);
            weights[n] = rapt_pack_e4m3(x[0], x[1], x[4], x[5]);
        } else {
            weights[n] = rapt_pack(VALUE_TYPE, s[2 * n], s[2 * n + 1]);
            if (DROPOUT) weights[n] &= kept_pair(kept, false, 2 * n);
        }
    }
}

/* What a consumer carries from one step to the next. */
typedef struct consumer_state {
    int consumer, flags; /* of the step to come */
    rapt_ring ring;
    consumer_tile tile;
    carried_sum carried;
    bool out_started;
    float out[OUTPUTS];
    uint32_t weights[4 * PV_STEPS];
} consumer_state;

RAPT_INLINE void await_values_product(consumer_state *c) {
    rapt_products_wait(0);
    rapt_pin(c->out, OUTPUTS);
    rapt_pin_words(c->weights, 4 * PV_STEPS);
}

/* A warp decides alone to move its references, but a warpgroup must wait for its products as one.
 * So the sums follow only between steps, and the factors wait in shared memory. */
RAPT_INLINE rapt_bytes8 *own_factors(void) {
    return (rapt_bytes8 *)rapt_shared(AT.factors) + (rapt_thread_anew() >> 2);
}

RAPT_INLINE void leave_factors(const float factor[2]) {
    rapt_bytes8 pair = {{rapt_float_bits(factor[0]), rapt_float_bits(factor[1])}};
    if (!(rapt_thread_anew() & 3)) *own_factors() = pair;
}

RAPT_INLINE void rescale(consumer_state *c) {
    rapt_warp_barrier();
    rapt_bytes8 pair = *own_factors();
    rapt_warp_barrier();
    const float factor[2] = {rapt_bits_float(pair.word[0]), rapt_bits_float(pair.word[1])};
    scale_rows(c->out, OUTPUTS, factor);
    rapt_pin(c->out, OUTPUTS);
    c->carried.factor[0] *= factor[0];
    c->carried.factor[1] *= factor[1];
    c->flags &= ~STEP_RESCALES;
    /* A faint step's products would vanish beside the sum of the stronger ones before it. */
    const bool stays[2] = {factor[0] <= 1.0f, factor[1] <= 1.0f};
    if (FOLLOWS_TAILS && rapt_any(!stays[0] | !stays[1])) {
        carry_rows(c->out, &c->carried, false, stays);
    }
}

RAPT_INLINE void carry_and_examine(consumer_state *c, int column) {
    examine_rows(&c->tile.rows, column + TILE_K);
    carry_sum(c->out, &c->carried, false);
}

/* A consumer's warp is alone on its scheduler, so every branch is a stall. Most steps have no flag,
 * and run a copy of this that is compiled as `plain`. */
RAPT_INLINE void take_step(const forward_arguments *a, consumer_state *c, bool plain) {
    float s[SCORES];
    uint32_t kept[TILE_K / 16];
    float gain[2];
    consumer_tile *tile = &c->tile;
    int flags = plain ? 0 : c->flags;
    bool first = flags & STEP_FIRST;
    int slot = c->ring.slot;
    int column = step_in(slot)->column;
    tile->number += first;
    int q_place = q_slot(tile->number, c->consumer);
    if (first) rapt_wait(AT.q_full + 8 * q_place, q_parity(tile->number));

    /* A carry hides under the scores' product, but ptxas allows that only in a plain step. */
    bool carries = CARRY_STEPS && c->flags & STEP_CARRIES;
    if (carries && !plain) carry_and_examine(c, column);
    if (TURNS) rapt_take_turn(c->consumer);
    rapt_products_begin();
    multiply_scores(s, AT.q + q_place * AT.q_bytes, slot);
    if (carries && plain) carry_and_examine(c, column);
    rapt_wait(AT.v_full + 8 * slot, c->ring.parity);
    rapt_products_begin();
    multiply_values(c->out, c->weights, slot, c->out_started);
    if (TURNS) rapt_pass_turn(c->consumer, CONSUMERS);

    if (first) {
        if (tile->number > 0) finish_tile(a, tile, tile->number - 1, c->consumer, gain);
        start_tile(a, tile);
    }
    if (DROPOUT) {
        const forward_record *record = record_of(tile->number);
        int row = record->first_row + c->consumer * HOPPER_GROUP_ROWS + rapt_thread_row(0);
        draw_dropout(kept, TILE_K / 16, &tile->dropout, false, record->query_position + row,
                     record->band.origin + column);
    }
    rapt_products_wait(1);
    rapt_pin(s, SCORES);
    if (!STAGED_BIAS) warp_arrive(AT.k_empty + 8 * slot);
    if (flags & STEP_LAST) warp_arrive(AT.q_empty + 8 * q_place);

    int moved = 0;
    int hiding = STAGED_BIAS ? 0 : STEP_HIDDEN << c->consumer;
    if (!(flags & hiding)) {
        float unit = plain ? score_unit(&a->p, tile_scale(&a->p, tile)) : softmax_unit(&a->p, tile);
        shape_scores(a, tile, s, c->consumer, flags, column, slot);
        bool moves = first || may_exceed(&tile->rows, s, SCORES);
        if (__builtin_expect(moves, 0)) {
            float factor[2];
            move_references(&tile->rows, s, SCORES, unit, column + TILE_K, factor);
            leave_factors(factor);
            bool unmoved = FOLLOWS_TAILS && !rapt_any((factor[0] != 1.0f) | (factor[1] != 1.0f));
            if (!first && !unmoved) moved = STEP_RESCALES;
        }
        exponentiate(&tile->rows, s, SCORES, unit);
        rapt_pin(s, SCORES);
    }

    rapt_ring_advance(&c->ring, STAGES);
    await_values_product(c);
    warp_arrive(AT.v_empty + 8 * slot);
    if (plain) c->flags = peek_step(c->ring) | moved;
    /* With few registers this is asked afresh, as keeping the answer would spill. */
    if (!plain && (CONSUMERS > 2 ? rapt_uniform(flags) : flags) & hiding) {
        RAPT_UNROLL
        for (int n = 0; n < 4 * PV_STEPS; n++) c->weights[n] = 0;
    } else {
        pack_weights(c->weights, s, kept);
    }
    rapt_pin_words(c->weights, 4 * PV_STEPS);
    if (!plain) c->flags = await_step(c->ring) | moved;

    if (first) {
        if (CARRY_STEPS) carry_sum(c->out, &c->carried, true);
        if (tile->number > 0) store_output(a, c->out, tile->number - 1, c->consumer, gain);
    }
    c->out_started = !first;
    rapt_pin(c->out, OUTPUTS);
}

/* A consumer's first product of values is discarded, so any operands will do. But if they are never
 * set, NVRTC 12.6 and 12.8 serialise every product, and constants make every version spill. */
RAPT_INLINE void define_operands(consumer_state *c) {
    const volatile uint32_t *anything = own_factors()->word;
    RAPT_EACH (n, 4 * PV_STEPS) c->weights[n] = *anything;
    RAPT_EACH (n, OUTPUTS) c->out[n] = rapt_bits_float(*anything);
}

RAPT_INLINE void consume(const forward_arguments *a, int consumer) {
    consumer_state c;
    c.consumer = consumer;
    c.ring = rapt_ring{0, 0};
    c.tile.number = -1;
    c.carried = carried_sum{false, {0.0f, 0.0f}};
    c.out_started = false;
    define_operands(&c);
    if (TURNS && consumer == CONSUMERS - 1) rapt_pass_turn(consumer, CONSUMERS);

    int unusual = STEP_FIRST | STEP_END | STEP_UNFOLDED | STEP_LAST | STEP_EDGE << consumer;
    c.flags = await_step(c.ring);
    while (!(c.flags & STEP_END)) {
        take_step(a, &c, false);
        /* These differ between warps, which must still meet at the same products. */
        const int pending = STEP_RESCALES | STEP_LATE;
        for (;;) {
            while (!(c.flags & (unusual | pending))) take_step(a, &c, true);
            if (!(c.flags & pending)) break;
            if (c.flags & STEP_RESCALES) rescale(&c);
            c.flags = await_step(c.ring);
        }
    }

    float gain[2];
    rapt_wait(AT.v_full + 8 * c.ring.slot, c.ring.parity);
    if (TURNS && consumer == 0) rapt_take_turn(consumer);
    if (c.tile.number < 0) return;
    rapt_products_begin();
    multiply_values(c.out, c.weights, c.ring.slot, c.out_started);
    finish_tile(a, &c.tile, c.tile.number, consumer, gain);
    await_values_product(&c);
    if (CARRY_STEPS) carry_sum(c.out, &c.carried, true);
    store_output(a, c.out, c.tile.number, consumer, gain);
    if (STAGED_OUT) reclaim_staging();
}

RAPT_INLINE void set_up(const forward_arguments *a) {
    if (COPIERS_TAKE_K)
        rapt_mbarriers_init(AT.k_landed, STAGES, GATHERS ? COPIERS * RAPT_LANES : 1);
    if (COPIERS_TAKE_V)
        rapt_mbarriers_init(AT.v_landed, STAGES, GATHERS ? COPIERS * RAPT_LANES : 1);
    rapt_mbarriers_init(AT.k_full, STAGES, COPIERS_TAKE_K ? 1 + COPIERS : 1);
    rapt_mbarriers_init(AT.v_full, STAGES, COPIERS_TAKE_V ? COPIERS : 1);
    rapt_mbarriers_init(AT.k_empty, STAGES, 4 * CONSUMERS);
    rapt_mbarriers_init(AT.v_empty, STAGES, 4 * CONSUMERS);
    rapt_mbarriers_init(AT.q_full, Q_BUFFERS * CONSUMERS, 1);
    rapt_mbarriers_init(AT.q_empty, Q_BUFFERS * CONSUMERS, 4);
    rapt_mbarriers_init(AT.record_full, 1, 1);
    rapt_mbarriers_init(AT.record_wanted, 1, COPIERS_TAKE_V ? 1 + COPIERS : 1);
    if (rapt_thread() == RAPT_LANES) {
        rapt_prefetch_map(&a->q);
        if (!GATHERS) rapt_prefetch_map(&a->k);
        if (!GATHERS) rapt_prefetch_map(&a->v);
        if (STAGED_OUT) rapt_prefetch_map(&a->out);
    }
    rapt_mbarrier_publish();
    rapt_barrier();
}

RAPT_INLINE void forward(const forward_arguments *a) {
    set_up(a);
    rapt_await_previous();
    rapt_release_next();
    int warp = rapt_uniform(rapt_warp());
    if (warp >= 4 * CONSUMERS) {
        rapt_give_registers(PRODUCER_REGISTERS);
        if (warp == 4 * CONSUMERS) {
            schedule_tiles(a);
        } else if (warp == 4 * CONSUMERS + 1) {
            plan_steps(a);
        } else if (COPIERS_TAKE_V) {
            copy_tiles(a, warp - 4 * CONSUMERS - 2);
        }
    } else {
        rapt_take_registers(CONSUMER_REGISTERS);
        consume(a, warp / 4);
    }
}

RAPT_KERNEL(forward, forward_arguments, THREADS, 1)
