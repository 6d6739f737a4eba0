/* What the scores and the products share: a persistent block that multiplies matrices. Define DIM,
 * the columns of a product, and STAGES first.
 *
 * Warp roles. Two consumer warpgroups each own 64 rows of a product. The third produces: it draws
 * tickets, describes their tiles in records, and loads everything.
 *
 * Shared memory. A stage has each consumer's first operand, 64 by 64, and then their second one.
 *
 * Barriers. Each stage and each of the two records has a "full" barrier that the producer or its
 * loads complete, and an "empty" one that counts consumer warps. */
#ifndef RAPT_WIDE_PIPELINE_H
#define RAPT_WIDE_PIPELINE_H

#include "gpu/families/wide/device/arguments.h"
#include "gpu/persistent/device/schedule.h"
#include "gpu/persistent/device/sums.h"

#define PRODUCER_REGISTERS 56
#define CONSUMER_REGISTERS 224
#define CONSUMER_WARPS (4 * WIDE_CONSUMERS)
#define USHER (CONSUMER_WARPS + 3)
#define SUMS (DIM / 2) /* of a consumer's thread */
#define FIRST_OPERAND_BYTES (WIDE_STEP * RAPT_PANEL_BYTES)
#define SECOND_OPERAND (WIDE_CONSUMERS * FIRST_OPERAND_BYTES)

enum {
    FULL = 0,
    EMPTY = FULL + 8 * WIDE_MOST_STAGES,
    RECORD_FULL = EMPTY + 8 * WIDE_MOST_STAGES,
    RECORD_EMPTY = RECORD_FULL + 16,
    RECORDS = RECORD_EMPTY + 16
};

/* The band's rows are the product's. */
typedef struct tile_record {
    rapt_band band;
    int batch, head; /* batch is -1 when the work has run out */
    int first_row, row_start;
    int first_column; /* a key of the scores, or a dim of a gradient */
    int entry;        /* in the workspace: of the scores' P, or of a gradient's sums */
    int column_start, kv_head, opens; /* the scores' alone; the last if the row is a new one */
    int gradient, steps, resumes, finishes; /* the products' alone */
} tile_record;

RAPT_INLINE int stage_at(int slot) {
    return WIDE_CONTROL_BYTES + slot * wide_stage_bytes(DIM);
}

RAPT_INLINE tile_record *record_of(int tile) {
    return (tile_record *)rapt_shared(RECORDS) + (tile & 1);
}

/* Returns the warp's number. */
RAPT_INLINE int start_block(const wide_work *work) {
    RAPT_ASSUME(STAGES >= 2 && STAGES <= WIDE_MOST_STAGES, "a stage is freed a step late");
    rapt_mbarriers_init(FULL, STAGES, 1);
    rapt_mbarriers_init(EMPTY, STAGES, CONSUMER_WARPS);
    rapt_mbarriers_init(RECORD_FULL, 2, 1);
    rapt_mbarriers_init(RECORD_EMPTY, 2, CONSUMER_WARPS);
    rapt_mbarrier_publish();
    rapt_barrier();
    if (work->beside) {
        rapt_fence();
    } else {
        rapt_await_previous();
    }
    return rapt_uniform(rapt_warp());
}

/* Lets the next launch start once the previous one has ended, so that at most two run at a time. */
RAPT_INLINE void usher(const wide_work *work) {
    rapt_await_previous();
    if (rapt_block() == 0 && rapt_lane() == 0) {
        *work->next_counter = 0;
        rapt_fence();
    }
    rapt_warp_barrier();
    rapt_release_next();
}

/* ---- The producer ---- */

typedef struct unit_place {
    int batch, kv_head, query_start, key_start;
    rapt_band band;
} unit_place;

RAPT_INLINE unit_place place_of(const rapt_problem *p, int unit) {
    int batch = (uint32_t)unit / (uint32_t)p->heads_kv;
    rapt_span queries = rapt_query_span(p, batch), keys = rapt_key_span(p, batch);
    return unit_place{batch, unit - batch * (int)p->heads_kv, queries.start, keys.start,
                      rapt_band_of(p, queries, keys)};
}

RAPT_INLINE void send_record(int tile, tile_record record) {
    /* The consumers have finished the tile before the last. */
    rapt_wait(RECORD_EMPTY + 8 * (tile & 1), rapt_ring_at(tile, 2).parity ^ 1);
    if (!rapt_elect()) return;
    *record_of(tile) = record;
    rapt_arrive(RECORD_FULL + 8 * (tile & 1));
}

RAPT_INLINE void send_end(int tile) {
    tile_record end = {};
    end.batch = -1;
    send_record(tile, end);
}

/* Waits until the consumers have multiplied what a stage held. True in the lane that must fill it.
 */
RAPT_INLINE bool claim_stage(rapt_ring ring) {
    rapt_wait(EMPTY + 8 * ring.slot, ring.parity ^ 1);
    if (!rapt_elect()) return false;
    rapt_arrive_expecting(FULL + 8 * ring.slot, wide_stage_bytes(DIM));
    return true;
}

/* ---- The consumers ---- */

/* False when the work has run out. */
RAPT_INLINE bool await_record(int tile) {
    rapt_wait(RECORD_FULL + 8 * (tile & 1), rapt_ring_at(tile, 2).parity);
    return rapt_uniform(record_of(tile)->batch) >= 0;
}

RAPT_INLINE void free_record(int tile) {
    rapt_warp_barrier();
    warp_arrive(RECORD_EMPTY + 8 * (tile & 1));
}

/* Whether the terms of a sum lie across the rows of each operand, and not along them. */
typedef enum orientation { BOTH_ALONG, SECOND_ACROSS, BOTH_ACROSS } orientation;

/* Adds the products of the next `steps` stages, at least one, and frees them. */
RAPT_INLINE void multiply(float (&sum)[SUMS], orientation how, int consumer, int steps,
                          rapt_ring *ring) {
    int held = -1;
    rapt_pin(sum, SUMS);
    RAPT_NO_UNROLL
    do {
        int stage = stage_at(ring->slot);
        rapt_operand first = rapt_operand_at(stage + consumer * FIRST_OPERAND_BYTES, WIDE_STEP);
        rapt_operand second = rapt_operand_at(stage + SECOND_OPERAND, WIDE_STEP);
        rapt_wait(FULL + 8 * ring->slot, ring->parity);
        rapt_products_begin();
        RAPT_EACH (step, WIDE_STEP / 16) {
            uint64_t a = rapt_descriptor(first, 0, step, how == BOTH_ACROSS);
            uint64_t b = rapt_descriptor(second, 0, step, how != BOTH_ALONG);
            if (how == BOTH_ALONG) rapt_wgmma<TYPE, 0, 0>(sum, a, b, true);
            if (how == SECOND_ACROSS) rapt_wgmma<TYPE, 0, 1>(sum, a, b, true);
            if (how == BOTH_ACROSS) rapt_wgmma<TYPE, 1, 1>(sum, a, b, true);
        }
        rapt_products_commit();
        /* The step before has read its stage. */
        rapt_products_wait(1);
        if (held >= 0) warp_arrive(EMPTY + 8 * held);
        held = ring->slot;
        rapt_ring_advance(ring, STAGES);
    } while (--steps);
    rapt_products_wait(0);
    rapt_pin(sum, SUMS);
    warp_arrive(EMPTY + 8 * held);
}

#endif
