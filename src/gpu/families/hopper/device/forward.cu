/* Attention forward on Hopper: one persistent block for each multiprocessor, or two small ones.
 *
 * Warp roles. The first CONSUMERS warpgroups each own 64 query rows. The next warpgroup produces:
 * its warps are the scheduler and the planner (forward_loaders.h), and the two copiers. A last
 * warpgroup may widen an fp8 cache (forward_copiers.h).
 *
 * Shared memory (forward_layout_of) holds Q_BUFFERS tiles of Q for each consumer, a ring of STAGES
 * slots, each warp's staged output, and the records that describe tiles. A slot has one step's
 * keys, bias and step word, and the values of the step before.
 *
 * Barriers. K, V and each consumer's Q have a "full" barrier that the producers complete, and an
 * "empty" one that counts consumer warps. A slot's step word arrives with its keys, and a tile's
 * record with its Q. Among the producers, "record_full" announces a record and "record_wanted" asks
 * for the next. With TURNS, consumers take turns at the tensor cores through named barriers, so
 * that one's softmax runs under another's products.
 *
 * A consumer runs one flat loop over the steps of all its tiles. Each pass starts the new step's
 * scores and the previous step's weighted values, so a tile's end overlaps the next one's start. */
#include "gpu/families/hopper/device/forward_carry.h"
#include "gpu/families/hopper/device/forward_copiers.h"
#include "gpu/families/hopper/device/forward_results.h"

#define THREADS ((CONSUMERS + 1 + HAS_WIDENERS) * RAPT_GROUP_THREADS)

/* The warpgroups share out what the launch gave them: 504 registers for a thread of each of three,
 * 512 for four, or 256 for two. */
#define HELD_REGISTERS                                                                             \
    (FORWARD_TILE_REGISTERS(DIM_V, TILE_K, ELEMENT_BYTES) + (KEEPS_FOLD ? DIM_V / 2 : 0))
#define ROOMY_PRODUCER ((GATHERS || WIDENS) && !HAS_WIDENERS && HELD_REGISTERS <= 160)
#define PRODUCER_REGISTERS                                                                         \
    (CONSUMERS > 2          ? 32                                                                   \
     : CONSUMERS == 1       ? 40                                                                   \
     : HELD_REGISTERS > 196 ? 24                                                                   \
     : ROOMY_PRODUCER       ? 56                                                                   \
                            : 40)
#define CONSUMER_REGISTERS                                                                         \
    (CONSUMERS != 2 ? FORWARD_MOST_REGISTERS(CONSUMERS)                                            \
     : HAS_WIDENERS ? 216                                                                          \
                    : (504 - PRODUCER_REGISTERS) / 2)

#define QK_STEPS (DIM_QK * ELEMENT_BYTES / 32)
#define PV_STEPS (TILE_K * ELEMENT_BYTES / 32)

/* As await_step, or any flags with STEP_LATE if the step has not come. Asked early, its latency is
 * hidden. The load does not wait for the test, and may return the word of the lap before. */
RAPT_INLINE int peek_step(rapt_ring ring) {
    bool has_come = rapt_peek(AT.k_full + 8 * ring.slot, ring.parity);
    rapt_drops_reads(!has_come);
    int word = *(const volatile int *)&step_in(ring.slot)->flags;
    rapt_drops_reads(false);
    return rapt_uniform((word ^ lap_stamp(ring.parity)) | !has_come * STEP_LATE);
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
    int rows = FP8 ? forward_transposed_rows(SHAPE) : TILE_K;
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
                              float (&s)[SCORES], int consumer, int flags, int column, int slot,
                              const function_bits *asked) {
    const rapt_problem *p = &a->p;
    if (RAPT_DEFINED_STEPS) {
        score_place at = place_of(a, tile->number, consumer, column);
        take_steps(s, NULL, SCORES, p, tile_scale(p, tile), &at, AT.bias + slot * AT.bias_bytes,
                   TILE_Q);
    }
    if (STAGED_BIAS) {
        rapt_pin(s, SCORES);
        arrive_after_reads(AT.k_empty + 8 * slot);
    }
    if (rapt_hook_defers(RAPT_DEFINED_STEPS) && flags & STEP_UNFOLDED)
        scale_scores(s, SCORES, pending_scale(p, tile_scale(p, tile)));
    if (flags & STEP_EDGE << consumer) {
        score_place at = place_of(a, tile->number, consumer, column);
        mask_scores(s, SCORES, -RAPT_INFINITY, p, &at, flags & STEP_MASKED << consumer, asked);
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
    kept_fold fold;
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

RAPT_INLINE void take_factors(float factor[2]) {
    rapt_warp_barrier();
    rapt_bytes8 pair = *own_factors();
    rapt_warp_barrier();
    RAPT_EACH (half, 2) factor[half] = rapt_bits_float(pair.word[half]);
}

RAPT_INLINE void rescale(consumer_state *c) {
    float factor[2];
    take_factors(factor);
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

RAPT_INLINE void carry_and_examine(consumer_state *c) {
    examine_rows(&c->tile.rows, c->weights, 4 * PV_STEPS);
    carry_sum(c->out, &c->carried, false);
}

/* A consumer's warp is alone on its scheduler, so every branch is a stall. Most steps have no flag,
 * and run a copy of this that is compiled as `plain`. */
RAPT_INLINE void take_step(const forward_arguments *a, consumer_state *c, bool plain) {
    float s[SCORES];
    uint32_t kept[TILE_K / 16];
    finished_tile done;
    consumer_tile *tile = &c->tile;
    int flags = plain ? 0 : c->flags;
    bool first = flags & STEP_FIRST;
    int slot = c->ring.slot;
    int column = step_in(slot)->column;
    tile->number += first;
    int q_place = q_slot(tile->number, c->consumer);
    /* A new tile's queries and record have arrived. */
    if (first) rapt_wait(AT.q_full + 8 * q_place, q_parity(tile->number));

    int hiding = STAGED_BIAS ? 0 : STEP_HIDDEN << c->consumer;
    function_bits asked = {};
    if (RAPT_HAS_MASK_MOD && flags & STEP_MASKED << c->consumer && !(flags & hiding)) {
        score_place at = place_of(a, tile->number, c->consumer, column);
        asked = ask_mask_mod(SCORES, &a->p, &at);
    }

    /* 1. Start this step's scores. A carry hides under that product, but ptxas allows that only in
     * a plain step. */
    bool carries = CARRY_STEPS && c->flags & STEP_CARRIES;
    if (carries && !plain) carry_and_examine(c);
    if (TURNS) rapt_take_turn(c->consumer);
    rapt_products_begin();
    multiply_scores(s, AT.q + q_place * AT.q_bytes, slot);
    if (carries && plain) carry_and_examine(c);

    /* 2. Start the last step's weighted values, once those values have arrived. */
    rapt_wait(AT.v_full + 8 * slot, c->ring.parity);
    rapt_products_begin();
    multiply_values(c->out, c->weights, slot, c->out_started);
    if (TURNS) rapt_pass_turn(c->consumer, CONSUMERS);

    /* 3. Do what needs neither product. A first step rescales nothing, so where registers are
     * scarcest the last tile's gain waits in the factors' place. */
    if (first) {
        if (tile->number > 0) {
            finish_tile(a, tile, tile->number - 1, c->consumer, &done);
            if (FOLLOWS_TAILS) leave_factors(done.gain);
        }
        start_tile(a, tile);
    }
    if (DROPOUT) {
        const forward_record *record = record_of(tile->number);
        int row = record->first_row + c->consumer * HOPPER_GROUP_ROWS + rapt_thread_row(0);
        draw_dropout(kept, TILE_K / 16, &tile->dropout, false, record->query_position + row,
                     record->band.origin + column);
    }

    /* 4. Wait for the scores, and free the buffers that they were made from. */
    rapt_products_wait(1);
    rapt_pin(s, SCORES);
    if (!STAGED_BIAS) warp_arrive(AT.k_empty + 8 * slot);
    if (flags & STEP_LAST) warp_arrive(AT.q_empty + 8 * q_place);

    /* 5. Turn them into weights, while the product of values runs. */
    int moved = 0;
    if (!(flags & hiding)) {
        float scale =
            plain ? pending_scale(&a->p, tile_scale(&a->p, tile)) : softmax_scale(&a->p, tile);
        shape_scores(a, tile, s, c->consumer, flags, column, slot, &asked);
        bool moves = first || may_exceed(&tile->rows, s, SCORES);
        if (__builtin_expect(moves, 0)) {
            float factor[2];
            move_references(&tile->rows, s, SCORES, scale, column + TILE_K, factor);
            if (!FOLLOWS_TAILS || !first) leave_factors(factor);
            bool unmoved = FOLLOWS_TAILS && !rapt_any((factor[0] != 1.0f) | (factor[1] != 1.0f));
            if (!first && !unmoved) moved = STEP_RESCALES;
        }
        exponentiate(&tile->rows, s, SCORES, scale);
        rapt_pin(s, SCORES);
    }

    /* 6. Wait for that product, which frees its values and the weights' registers. Pack the new
     * weights, and learn of the next step. */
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

    /* 7. In a tile's first step, that product was the last of the tile before: write it out. */
    if (first) {
        if (CARRY_STEPS) carry_sum(c->out, &c->carried, true);
        if (tile->number > 0) {
            if (FOLLOWS_TAILS) take_factors(done.gain);
            store_output(a, c->out, tile->number - 1, c->consumer, &done, &c->fold);
        }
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

    /* The last slot holds only the last values. The turn that was passed last must be taken. */
    finished_tile done;
    rapt_wait(AT.v_full + 8 * c.ring.slot, c.ring.parity);
    if (TURNS && consumer == 0) rapt_take_turn(consumer);
    if (c.tile.number < 0) return;
    rapt_products_begin();
    multiply_values(c.out, c.weights, c.ring.slot, c.out_started);
    finish_tile(a, &c.tile, c.tile.number, consumer, &done);
    await_values_product(&c);
    if (CARRY_STEPS) carry_sum(c.out, &c.carried, true);
    store_output(a, c.out, c.tile.number, consumer, &done, &c.fold);
    if (STAGED_OUT) reclaim_staging();
}

RAPT_INLINE void set_up(const forward_arguments *a) {
    RAPT_ASSUME(DIM_QK * ELEMENT_BYTES % 32 == 0 && TILE_K * ELEMENT_BYTES % 32 == 0,
                "a product sums 32 bytes at a time");
    RAPT_ASSUME(DIM_V % 8 == 0 && DIM_V <= 256 && TILE_K <= 256, "a product's width is 8 to 256");
    RAPT_ASSUME(CONSUMERS <= 4, "a step word has flags for four consumers");
    RAPT_ASSUME(CONSUMERS >= 2 || !TURNS, "a turn passes to another consumer");
    RAPT_ASSUME(STAGES >= 2, "a step's keys and values lie in different slots");
    RAPT_ASSUME(Q_BUFFERS <= FORWARD_MAX_Q_BUFFERS, "no record is overwritten while it is in use");
    RAPT_ASSUME(!CARRY_STEPS || (FP8 && !CHUNKED), "only fp8 has a buffer to carry into");
    RAPT_ASSUME(!GATHERS || PAGED, "only pages are gathered");
    if (GATHERS || CONVERTS) {
        int loaders = COPIERS_GATHER ? COPIERS * RAPT_LANES : GATHERS ? RAPT_LANES : 1;
        rapt_mbarriers_init(AT.k_landed, STAGES, loaders);
        rapt_mbarriers_init(AT.v_landed, STAGES, loaders);
    }
    rapt_mbarriers_init(AT.k_full, STAGES,
                        1 + (CONVERTERS_PASS_K ? CONVERTERS : COPIERS_LOAD && !GATHERS));
    rapt_mbarriers_init(AT.v_full, STAGES, CONVERTS ? CONVERTERS : 1);
    rapt_mbarriers_init(AT.k_empty, STAGES, 4 * CONSUMERS);
    rapt_mbarriers_init(AT.v_empty, STAGES, 4 * CONSUMERS);
    rapt_mbarriers_init(AT.q_full, Q_BUFFERS * CONSUMERS, 1);
    rapt_mbarriers_init(AT.q_empty, Q_BUFFERS * CONSUMERS, 4);
    rapt_mbarriers_init(AT.record_full, 1, 1);
    rapt_mbarriers_init(AT.record_wanted, 1, COPIERS_LOAD ? 1 + COPIERS : 1);
    if (rapt_thread() < STAGES) step_in(rapt_thread())->flags = lap_stamp(1);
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
    /* Until now, the previous kernel may have been writing the inputs or the counter. */
    rapt_await_previous();
    rapt_release_next();
    int warp = rapt_uniform(rapt_warp());
    if (warp >= 4 * CONSUMERS) {
        rapt_give_registers(PRODUCER_REGISTERS);
        if (warp == 4 * CONSUMERS) {
            schedule_tiles(a);
        } else if (warp == 4 * CONSUMERS + 1) {
            plan_steps(a);
        } else if (CONVERTS && warp >= THREADS / RAPT_LANES - CONVERTERS) {
            convert_tiles(warp - (THREADS / RAPT_LANES - CONVERTERS));
        } else if (COPIERS_GATHER) {
            gather_tiles(a, warp - 4 * CONSUMERS - 2);
        } else if (COPIERS_LOAD && warp == 4 * CONSUMERS + 2) {
            load_boxes(a, false);
        } else if (COPIERS_LOAD) {
            load_boxes(a, true);
        }
    } else {
        rapt_take_registers(CONSUMER_REGISTERS);
        consume(a, warp / 4);
    }
}

RAPT_KERNEL(forward, forward_arguments, THREADS, FORWARD_BLOCKS(CONSUMERS))
