/* The work of scores.cu, for heads of at most WIDE_HELD_DIM dims. With products that short, loading
 * both operands for each tile would take longer than multiplying them. So the consumers hold a
 * row's q and d_out in registers through a run of its tiles.
 *
 * A tile that opens a row first has four stages: half the dims of q, the rest, and the same of
 * d_out. Each half of any tile then has two: 64 keys, and their values. */
#define SCORES (WIDE_STEP / 2)
#define LONGEST_RUN 8
#include "gpu/families/wide/device/scores.h"

#define HELD_WORDS (WIDE_HELD_DIM / 4)
#define HALF_DIM (WIDE_HELD_DIM / 2)

/* These options need the registers that an early dP would take. */
#define LATE_DP (RAPT_DEFINES_DERIVATIVE || BIAS_TYPE)

RAPT_INLINE void load_stage(const wide_mapped *from, rapt_corner corner, int rows, int dim,
                            rapt_ring *ring) {
    if (claim_stage(*ring)) {
        load_panels_of(2, stage_at(ring->slot), rows, dim, &from->map, corner,
                       FULL + 8 * ring->slot, RAPT_EVICT_LAST);
    }
    rapt_ring_advance(ring, STAGES);
}

RAPT_INLINE void load_held(const wide_mapped *from, const tile_record *t, rapt_ring *ring) {
    rapt_corner corner = query_corner(from, t);
    for (; corner.at[0] < WIDE_HELD_DIM; corner.at[0] += HALF_DIM)
        load_stage(from, corner, WIDE_TILE, HALF_DIM, ring);
}

RAPT_INLINE void load(const wide_scores_arguments *a) {
    rapt_ring ring = {0, 0};
    for (int tile = 0; await_record(tile); tile++) {
        const tile_record *t = record_of(tile);
        if (rapt_uniform(t->opens)) {
            load_held(&a->q, t, &ring);
            load_held(&a->d_out, t, &ring);
        }
        RAPT_NO_UNROLL
        for (int panel = 0; panel < 2; panel++) {
            int column = t->first_column + panel * WIDE_STEP;
            load_stage(&a->k, key_corner(&a->k, t, column), WIDE_STEP, WIDE_HELD_DIM, &ring);
            load_stage(&a->v, key_corner(&a->v, t, column), WIDE_STEP, WIDE_HELD_DIM, &ring);
        }
    }
}

/* Waits for the next stage, and returns its slot. */
RAPT_INLINE int await_stage(rapt_ring *ring) {
    int slot = ring->slot;
    rapt_wait(FULL + 8 * slot, ring->parity);
    rapt_ring_advance(ring, STAGES);
    return slot;
}

RAPT_INLINE void hold(uint32_t *words, int warp, rapt_ring *ring) {
    RAPT_EACH (half, 2) {
        uint32_t *own = words + half * HELD_WORDS / 2;
        int slot = await_stage(ring);
        read_fragments(own, stage_at(slot), WIDE_TILE, warp * WIDE_WARP_ROWS, HALF_DIM / 16);
        rapt_pin_words(own, HELD_WORDS / 2);
        arrive_after_reads(EMPTY + 8 * slot);
    }
}

/* Starts sum = the held rows, times the next stage transposed. Returns that stage's slot. */
RAPT_INLINE int multiply_held(float (&sum)[SCORES], const uint32_t *words, rapt_ring *ring) {
    int slot = await_stage(ring);
    rapt_operand other = rapt_operand_at(stage_at(slot), WIDE_STEP);
    rapt_products_begin();
    RAPT_EACH (step, WIDE_HELD_DIM / 16) {
        rapt_wgmma<TYPE, 0, 0>(sum, words + 4 * step,
                               rapt_descriptor(other, WIDE_STEP, step, false), step > 0);
    }
    rapt_products_commit();
    return slot;
}

/* What a consumer keeps through a run. */
typedef struct held_row {
    own_rows rows;
    uint32_t q[HELD_WORDS], d_out[HELD_WORDS];
} held_row;

RAPT_INLINE void take_panel(const wide_scores_arguments *a, const tile_record *t, int panel,
                            held_row *held, int warp, rapt_ring *ring) {
    float s[SCORES], derivatives[SCORES], d_probs[SCORES];
    int entry = rapt_uniform(t->entry), column = rapt_uniform(t->first_column) + panel * WIDE_STEP;

    /* 1. Make P, while dP's product runs if registers allow. */
    rapt_take_turn(warp / 4);
    int keys = multiply_held(s, held->q, ring);
    int values = LATE_DP ? 0 : multiply_held(d_probs, held->d_out, ring);
    rapt_pass_turn(warp / 4, WIDE_CONSUMERS);
    rapt_products_wait(LATE_DP ? 0 : 1);
    rapt_pin(s, SCORES);
    warp_arrive(EMPTY + 8 * keys);
    weigh(s, derivatives, &a->p, t, &held->rows, column);
    reclaim_staging();
    stage_panel(s, warp, 0);
    derive(s, derivatives);

    /* 2. Make dS. */
    if (LATE_DP) values = multiply_held(d_probs, held->d_out, ring);
    rapt_products_wait(0);
    rapt_pin(d_probs, SCORES);
    warp_arrive(EMPTY + 8 * values);
    find_ds(s, d_probs, &held->rows);
    stage_panel(s, warp, 1);
    keep(&a->kept, warp, kept_panel{entry + WIDE_P, panel}, kept_panel{entry + WIDE_DS, panel});
}

RAPT_INLINE void consume(const wide_scores_arguments *a, int warp) {
    RAPT_ASSUME(WIDE_HELD_DIM == WIDE_TILE + DIM, "64 keys fill a stage");
    rapt_ring ring = {0, 0};
    int tile = 0, consumer = warp / 4;
    if (consumer == 1) rapt_pass_turn(consumer, WIDE_CONSUMERS);
    for (bool more = await_record(tile); more;) {
        held_row held;
        hold(held.q, warp, &ring);
        held.rows = read_rows(a, record_of(tile));
        hold(held.d_out, warp, &ring);
        do {
            RAPT_NO_UNROLL
            for (int panel = 0; panel < 2; panel++)
                take_panel(a, record_of(tile), panel, &held, warp, &ring);
            free_record(tile++);
            more = await_record(tile);
        } while (more && !rapt_uniform(record_of(tile)->opens));
    }
    if (consumer == 0) rapt_take_turn(consumer);
}

RAPT_KERNEL(scores, wide_scores_arguments, WIDE_THREADS, 1)
