/* Multiplies a piece's dS by k and q, and its P by d_out. pipeline.h has the warp roles, shared
 * memory and barriers.
 *
 * A tile is DIM dims of 128 tokens of dQ, dK or dV, and one block sums all that the piece adds to
 * it. It resumes from the workspace if an earlier piece added to it, and goes back there unless it
 * is finished. So every sum has one order. */
#include "gpu/families/wide/device/pipeline.h"

#define TILE_STEPS (WIDE_TILE / WIDE_STEP)

/* ---- The producer ---- */

/* `line` is a row of the grid for dQ, and a column for dK and dV. */
typedef struct product {
    int unit, gradient, part, line;
    bool exists;
} product;

/* In a unit, the lines that a causal mask leaves longest go first. The parts of a line go together,
 * so that L2 serves all but one of them. */
RAPT_INLINE product product_of(const wide_products_arguments *a, uint32_t ticket) {
    const wide_piece *piece = &a->work.piece;
    uint32_t parts = a->parts[WIDE_D_Q] + a->parts[WIDE_D_K] + a->parts[WIDE_D_V];
    uint32_t ranks = rapt_max(piece->rows, piece->columns);
    int rank = ticket / parts % ranks;
    product made = {(int)(ticket / parts / ranks), WIDE_D_Q, (int)(ticket % parts)};
    while (made.part >= a->parts[made.gradient]) made.part -= a->parts[made.gradient++];
    bool by_query = made.gradient == WIDE_D_Q;
    made.line = by_query ? piece->first_row + piece->rows - 1 - rank : piece->first_column + rank;
    made.exists = rank < (by_query ? piece->rows : piece->columns);
    return made;
}

/* Loads the stages for the tile where `made`'s line crosses line `other`. */
RAPT_INLINE void load_tile(const wide_products_arguments *a, product made, const unit_place *at,
                           uint32_t other, rapt_ring *ring) {
    const wide_mapped *factor = &a->factors[made.gradient];
    bool by_query = made.gradient == WIDE_D_Q;
    uint32_t group = by_query ? 1 : rapt_group_size(&a->p);
    int head = at->kv_head * group + other % group, first = other / group * WIDE_TILE;
    int token = first + (by_query ? at->key_start : at->query_start);
    int remaining = (by_query ? at->band.columns : at->band.rows) - first;
    int entry =
        wide_kept_entry(&a->work.piece, made.unit, by_query ? made.line : other,
                        by_query ? other : made.line, made.gradient == WIDE_D_V ? WIDE_P : WIDE_DS);
    RAPT_NO_UNROLL
    for (int step = 0; step < TILE_STEPS; step++, rapt_ring_advance(ring, STAGES)) {
        if (!claim_stage(*ring)) continue;
        int stage = stage_at(ring->slot), full = FULL + 8 * ring->slot;
        RAPT_EACH (consumer, WIDE_CONSUMERS) {
            int panel = by_query ? step : consumer,
                query = (by_query ? consumer : step) * WIDE_STEP;
            rapt_box_load(stage + consumer * FIRST_OPERAND_BYTES, &a->kept.map,
                          token_corner(a->kept.axes, entry, panel, query, WIDE_STEP), full,
                          RAPT_EVICT_NORMAL);
        }
        rapt_corner corner = token_corner(factor->axes, at->batch, head, token + step * WIDE_STEP,
                                          remaining - step * WIDE_STEP);
        corner.at[0] = made.part * DIM;
        load_panels_of(2, stage + SECOND_OPERAND, WIDE_STEP, DIM, &factor->map, corner, full,
                       RAPT_EVICT_LAST);
    }
}

/* Returns whether the piece has anything to do for it. */
RAPT_INLINE bool send_product(const wide_products_arguments *a, product made, int tile,
                              rapt_ring *ring) {
    const wide_piece *piece = &a->work.piece;
    unit_place at = place_of(&a->p, piece->first_unit + made.unit);
    bool by_query = made.gradient == WIDE_D_Q;
    uint32_t group = rapt_group_size(&a->p), own_heads = by_query ? group : 1;
    tile_record t = {by_query ? at.band : rapt_band_transposed(at.band),
                     at.batch,
                     (int)(at.kv_head * own_heads + made.line % own_heads),
                     (int)(made.line / own_heads) * WIDE_TILE,
                     by_query ? at.query_start : at.key_start,
                     made.part * DIM,
                     (made.line - (by_query ? piece->first_row : 0)) * a->parts[made.gradient] +
                         made.part};

    /* The lines that it meets, in the whole unit and in this piece. */
    rapt_interval met = rapt_band_tiles(&t.band, t.first_row, WIDE_TILE, WIDE_TILE);
    if (!by_query) met = rapt_interval{met.begin * (int)group, met.end * (int)group};
    int first = by_query ? piece->first_column : piece->first_row;
    int begin = rapt_max(met.begin, first);
    int end = rapt_min(met.end, first + (by_query ? piece->columns : piece->rows));
    /* A tile that meets none gets its zeros from the first piece along its line. */
    bool zeroes = met.end <= met.begin && first == 0 && t.first_row < t.band.rows;
    if (end <= begin && !zeroes) return false;

    t.gradient = made.gradient;
    t.steps = zeroes ? 0 : (end - begin) * TILE_STEPS;
    t.resumes = begin > met.begin;
    t.finishes = zeroes || end == met.end;
    send_record(tile, t);
    RAPT_NO_UNROLL
    for (int other = begin; other < end; other++) load_tile(a, made, &at, other, ring);
    return true;
}

RAPT_INLINE void produce(const wide_products_arguments *a) {
    const ticket_schedule *schedule = &a->work.schedule;
    rapt_ring ring = {0, 0};
    int tile = 0;
    for (int ticket; (ticket = draw_ticket(schedule)) < schedule->tickets;) {
        product made = product_of(a, ticket);
        if (made.exists) tile += send_product(a, made, tile, &ring);
    }
    send_end(tile);
}

/* ---- The consumers ---- */

/* The first four of a thread's unfinished sums. They lie in the order of its registers. */
RAPT_INLINE rapt_bytes16 *unfinished(const wide_products_arguments *a, const tile_record *t) {
    return (rapt_bytes16 *)(a->sums[t->gradient] + (int64_t)t->entry * WIDE_TILE * DIM) +
           rapt_thread();
}

RAPT_INLINE void resume(float *sum, const rapt_bytes16 *from) {
    RAPT_EACH (quad, SUMS / 4) {
        rapt_bytes16 x = from[quad * WIDE_CONSUMERS * RAPT_GROUP_THREADS];
        RAPT_EACH (n, 4) sum[4 * quad + n] = rapt_bits_float(x.word[n]);
    }
}

RAPT_INLINE void suspend(const float *sum, rapt_bytes16 *to) {
    RAPT_EACH (quad, SUMS / 4) {
        rapt_bytes16 x;
        RAPT_EACH (n, 4) x.word[n] = rapt_float_bits(sum[4 * quad + n]);
        to[quad * WIDE_CONSUMERS * RAPT_GROUP_THREADS] = x;
    }
}

RAPT_INLINE void finish(float *sum, const rapt_problem *p, const tile_record *t, int consumer) {
    bool values = t->gradient == WIDE_D_V;
    const rapt_tensor *to = values ? &p->d_v : t->gradient == WIDE_D_K ? &p->d_k : &p->d_q;
    int row = t->first_row + consumer * WIDE_STEP;
    store_rows(sum, DIM, values ? 1.0f : p->scale, to, TYPE,
               rapt_row_offset(to, t->batch, t->row_start + row, t->head) + t->first_column,
               t->band.rows - row, (int)(values ? p->dim_v : p->dim_qk) - t->first_column);
}

RAPT_INLINE void consume(const wide_products_arguments *a, int consumer) {
    rapt_ring ring = {0, 0};
    for (int tile = 0; await_record(tile); free_record(tile++)) {
        const tile_record *t = record_of(tile);
        int steps = rapt_uniform(t->steps), gradient = rapt_uniform(t->gradient);
        float sum[SUMS] = {};
        if (rapt_uniform(t->resumes)) resume(sum, unfinished(a, t));
        if (steps && gradient == WIDE_D_Q) {
            multiply(sum, SECOND_ACROSS, consumer, steps, &ring);
        } else if (steps) {
            multiply(sum, BOTH_ACROSS, consumer, steps, &ring);
        }
        if (rapt_uniform(t->finishes)) {
            finish(sum, &a->p, t, consumer);
        } else {
            suspend(sum, unfinished(a, t));
        }
    }
}

RAPT_INLINE void products(const wide_products_arguments *a) {
    RAPT_ASSUME(DIM % WIDE_STEP == 0, "a part is whole panels");
    int warp = start_block(&a->work);
    if (warp >= CONSUMER_WARPS) {
        rapt_give_registers(PRODUCER_REGISTERS);
        if (warp == CONSUMER_WARPS) produce(a);
        if (warp == USHER) usher(&a->work);
    } else {
        rapt_take_registers(CONSUMER_REGISTERS);
        consume(a, warp / 4);
    }
}

RAPT_KERNEL(products, wide_products_arguments, WIDE_THREADS, 1)
