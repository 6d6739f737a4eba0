/* Forward and its tangent in one pass (rules/tangent.h): one persistent block a multiprocessor.
 *
 * Warp roles. The first CONSUMERS warpgroups each own 64 query rows. One warp of the next finds the
 * tiles and loads everything.
 *
 * Shared memory (tangent_layout_of) holds each consumer's q and t_q, a ring of SLOTS slots that
 * take a step's k and t_k and then its v and t_v, and the records that describe tiles.
 *
 * Barriers. The queries and each slot have a "full" barrier that their loads complete, and an
 * "empty" one that counts consumer warps. A tile's record arrives with its queries.
 *
 * A step has two batches of three products. Two outputs leave no registers to overlap one batch
 * with the next, so the exponentials run under the scores' tangents, and all else under another
 * consumer's batch. With TURNS, named barriers make the consumers' batches alternate. */
#include "gpu/families/hopper/device/scores.h"
#include "gpu/families/hopper/device/tangent_arguments.h"
#include "gpu/persistent/device/schedule.h"

#define THREADS ((CONSUMERS + 1) * RAPT_GROUP_THREADS)
#define PRODUCER_REGISTERS (CONSUMERS > 2 ? 32 : 24)
#define CONSUMER_REGISTERS (CONSUMERS > 2 ? 160 : 240)
#define AT tangent_layout_of(tangent_shape{DIM_QK, DIM_V, CONSUMERS, TILE_K, SLOTS})

/* The registers of a consumer's thread for a step's scores, and for its rows of the output. */
#define SCORES (TILE_K / 2)
#define OUTPUTS (DIM_V / 2)

/* A row keeps its reference until a score passes it by this many powers of two. In fp16 a weight
 * over 1, times a score's tangent, could overflow where the tangent alone does not. */
#define SLACK (TYPE == RAPT_F16 ? 0.0f : 8.0f)

RAPT_INLINE tangent_record *record_of(int tile) {
    return (tangent_record *)rapt_shared(AT.records) + (tile & 1);
}

/* ---- The producer ---- */

RAPT_INLINE void describe_tile(const rapt_problem *p, scheduled_work work, tangent_record *record) {
    rapt_span queries = rapt_query_span(p, work.batch), keys = rapt_key_span(p, work.batch);
    rapt_band band = rapt_band_of(p, queries, keys);
    int first_row = work.block * CONSUMERS * HOPPER_GROUP_ROWS;
    rapt_interval seen = rapt_band_any(&band, first_row, CONSUMERS * HOPPER_GROUP_ROWS);
    /* A tile that sees nothing takes one step past the last key, and so writes zeros. */
    if (seen.end <= seen.begin) seen = rapt_interval{band.columns, band.columns + 1};
    *record = tangent_record{
        band,          work.batch, work.unit,  first_row,
        queries.start, keys.start, seen.begin, rapt_ceil_div(seen.end - seen.begin, TILE_K)};
}

/* The tokens from `token` on, of which `remaining` exist. */
typedef struct box {
    int batch, head, token, remaining;
} box;

RAPT_INLINE void load_pair(int to, int bytes, int rows, int dim, const mapped_pair *from, box at,
                           int barrier, uint64_t policy) {
    RAPT_EACH (i, 2) {
        load_panels(to + i * bytes / 2, rows, dim, &from->maps[i],
                    token_corner(from->axes[i], at.batch, at.head, at.token, at.remaining), barrier,
                    policy);
    }
}

RAPT_INLINE void load_queries(const tangent_arguments *a, const tangent_record *record) {
    if (!rapt_elect()) return;
    rapt_arrive_expecting(AT.q_full, CONSUMERS * AT.q_bytes);
    RAPT_NO_UNROLL
    for (int consumer = 0; consumer < CONSUMERS; consumer++) {
        int row = record->first_row + consumer * HOPPER_GROUP_ROWS;
        box at = {record->batch, record->head, record->query_start + row, record->band.rows - row};
        load_pair(AT.q + consumer * AT.q_bytes, AT.q_bytes, HOPPER_GROUP_ROWS, DIM_QK, &a->q, at,
                  AT.q_full, RAPT_EVICT_FIRST);
    }
}

RAPT_INLINE void load_slot(rapt_ring *ring, const mapped_pair *from, int dim, box at) {
    int full = AT.full + 8 * ring->slot;
    /* Every consumer has multiplied by what the slot held. */
    rapt_wait(AT.empty + 8 * ring->slot, ring->parity ^ 1);
    if (rapt_elect()) {
        rapt_arrive_expecting(full, 2 * shared_tile_bytes(TILE_K, dim, 2));
        load_pair(AT.ring + ring->slot * AT.slot_bytes, AT.slot_bytes, TILE_K, dim, from, at, full,
                  RAPT_EVICT_LAST);
    }
    rapt_ring_advance(ring, SLOTS);
}

RAPT_INLINE void produce(const tangent_arguments *a) {
    schedule_cursor cursor = {0, 0, 0};
    rapt_ring ring = {0, 0};
    for (int tile = 0, ticket = rapt_block();; tile++, ticket = next_ticket(&a->schedule, ticket)) {
        scheduled_work work = find_work(&a->schedule, &a->p, false, &cursor, ticket);
        work = scheduled_work{rapt_uniform(work.batch), rapt_uniform(work.unit),
                              rapt_uniform(work.block), 0};
        tangent_record *record = record_of(tile);
        /* The consumers have made the last tile's scores, and so finished the tile before it. */
        rapt_wait(AT.q_empty, (tile & 1) ^ 1);
        record->steps = 0;
        if (work.batch >= 0) describe_tile(&a->p, work, record);
        rapt_warp_barrier();
        if (work.batch < 0) break;
        load_queries(a, record);
        box at = {record->batch, (int)((uint32_t)record->head / (uint32_t)rapt_group_size(&a->p)),
                  record->key_start + record->first_column,
                  record->band.columns - record->first_column};
        for (int steps = record->steps; steps;
             steps--, at.token += TILE_K, at.remaining -= TILE_K) {
            load_slot(&ring, &a->k, DIM_QK, at);
            load_slot(&ring, &a->v, DIM_V, at);
        }
    }
    warp_arrive(AT.q_full);
}

/* ---- The consumers ---- */

/* A thread's two rows. Every sum is of weights, or of weights times the scores' tangents. */
typedef struct running_sums {
    float reference[2];     /* before the scale */
    float sum[2], t_sum[2]; /* this thread's shares */
    float t_error[2];       /* likewise, of rounded P T less T times rounded P */
    float out[OUTPUTS], t_out[OUTPUTS];
} running_sums;

RAPT_INLINE score_place place_of(const tangent_record *record, int consumer, int column) {
    int row = record->first_row + consumer * HOPPER_GROUP_ROWS;
    score_place at = {};
    at.band = record->band;
    at.column = column;
    at.batch = record->batch;
    at.row_start = record->query_start;
    at.column_start = record->key_start;
    RAPT_EACH (half, 2) {
        at.rows[half] = row + rapt_thread_row(half);
        at.heads[half] = record->head;
    }
    return at;
}

/* What a score is multiplied by to be a logit, by the time that softmax sees it. */
RAPT_INLINE float logit_scale(const rapt_problem *p) {
    float unit = pending_scale(p, p->scale);
    return scale_folds(unit) ? unit : 1.0f;
}

RAPT_INLINE void add_dots(float (&dots)[SCORES], int queries, int keys, bool add) {
    rapt_operand q = rapt_operand_at(queries, HOPPER_GROUP_ROWS), k = rapt_operand_at(keys, TILE_K);
    RAPT_EACH (step, DIM_QK / 16) {
        rapt_wgmma<TYPE, 0, 0>(dots, rapt_descriptor(q, HOPPER_GROUP_ROWS, step, false),
                               rapt_descriptor(k, TILE_K, step, false), add || step > 0);
    }
}

RAPT_INLINE void add_values(float (&sums)[OUTPUTS], const uint32_t *weights, int values) {
    rapt_operand v = rapt_operand_at(values, TILE_K);
    RAPT_EACH (step, TILE_K / 16)
        rapt_wgmma<TYPE, 0, 1>(sums, weights + 4 * step, rapt_descriptor(v, 0, step, true), true);
}

/* Raises the references that have fallen behind, and rescales their rows. */
RAPT_INLINE void follow_maximum(running_sums *r, const float (&s)[SCORES], float rate) {
    float tops[2] = {-RAPT_INFINITY, -RAPT_INFINITY}, factor[2];
    RAPT_EACH (i, SCORES) tops[rapt_sum_half(i)] = rapt_maximum(tops[rapt_sum_half(i)], s[i]);
    bool rises = false;
    RAPT_EACH (half, 2) rises |= (tops[half] - r->reference[half]) * rate > SLACK;
    if (__builtin_expect(!rapt_any(rises), 1)) return;
    RAPT_EACH (half, 2) {
        float top = rapt_lanes_max(tops[half], 4), gap = (top - r->reference[half]) * rate;
        factor[half] = gap > SLACK ? rapt_exp2(-gap) : 1.0f;
        if (gap > SLACK) r->reference[half] = top;
        r->sum[half] *= factor[half];
        r->t_sum[half] *= factor[half];
        r->t_error[half] *= factor[half];
    }
    scale_rows(r->out, OUTPUTS, factor);
    scale_rows(r->t_out, OUTPUTS, factor);
}

/* Subtracting before multiplying keeps huge scores exact, and here there is time for it. */
RAPT_INLINE void exponentiate(running_sums *r, float (&s)[SCORES], float rate) {
    RAPT_EACH (i, SCORES) {
        float reference = r->reference[rapt_sum_half(i)];
        s[i] = rapt_exp2((s[i] - (reference == -RAPT_INFINITY ? 0.0f : reference)) * rate);
        r->sum[rapt_sum_half(i)] += s[i];
    }
}

/* Turns products into scores. If those are curved, `t` must have arrived, and follows them. */
RAPT_INLINE void shape_scores(const rapt_problem *p, const tangent_record *record, int consumer,
                              int column, bool edge, float (&s)[SCORES], float (&t)[SCORES]) {
    if (RAPT_DEFINED_STEPS) {
        float derivatives[SCORES];
        score_place at = place_of(record, consumer, column);
        take_steps(s, derivatives, SCORES, p, p->scale, &at, 0, 0);
        RAPT_EACH (i, HAS_DERIVATIVE ? SCORES : 0) t[i] *= derivatives[i];
    }
    float unit = pending_scale(p, p->scale);
    if (!scale_folds(unit)) scale_scores(s, SCORES, unit);
    if (edge) {
        score_place at = place_of(record, consumer, column);
        mask_scores(s, SCORES, -RAPT_INFINITY, p, &at, false, NULL);
    }
}

RAPT_INLINE void await_tangents(float (&t)[SCORES], int slot, bool last) {
    rapt_products_wait(0);
    rapt_pin(t, SCORES);
    warp_arrive(AT.empty + 8 * slot);
    if (last) warp_arrive(AT.q_empty);
}

/* Packs P and P T for two neighbours in a row, whose tangents `t` still lack `scale`. */
RAPT_INLINE void weigh_pair(const float *s, const float *t, float scale, uint32_t *weights,
                            uint32_t *t_weights, running_sums *r, int half) {
    /* Scaling `t` once for both of its uses would make head dim 64 spill. */
    const float weighed[2] = {t[0] * (scale * s[0]), t[1] * (scale * s[1])};
    *weights = rapt_pack(TYPE, s[0], s[1]);
    *t_weights = rapt_pack(TYPE, weighed[0], weighed[1]);
    RAPT_EACH (i, 2) {
        r->t_sum[half] += weighed[i];
        r->t_error[half] += rapt_unpack(TYPE, *t_weights, i);
        r->t_error[half] =
            rapt_fma(-t[i] * scale, rapt_unpack(TYPE, *weights, i), r->t_error[half]);
    }
}

RAPT_INLINE void take_step(const rapt_problem *p, const tangent_record *record, int consumer,
                           int column, bool edge, bool last, rapt_ring *ring, running_sums *r) {
    float s[SCORES], t[SCORES];
    int q = AT.q + consumer * AT.q_bytes;
    const rapt_ring keys = *ring;
    int k = AT.ring + keys.slot * AT.slot_bytes;

    /* 1. Start the products q.k, and then their tangents, once the keys have arrived. */
    rapt_wait(AT.full + 8 * keys.slot, keys.parity);
    rapt_ring_advance(ring, SLOTS);
    if (TURNS) rapt_take_turn(consumer);
    rapt_products_begin();
    add_dots(s, q, k, false);
    rapt_products_commit();
    add_dots(t, q + AT.q_bytes / 2, k, false);
    add_dots(t, q, k + AT.slot_bytes / 2, true);
    rapt_products_commit();
    if (TURNS) rapt_pass_turn(consumer, CONSUMERS);

    /* 2. Turn the products into weights. */
    rapt_products_wait(1);
    rapt_pin(s, SCORES);
    if (HAS_DERIVATIVE) await_tangents(t, keys.slot, last);
    float rate = logit_scale(p) * RAPT_LOG2E;
    shape_scores(p, record, consumer, column, edge, s, t);
    follow_maximum(r, s, rate);
    exponentiate(r, s, rate);
    rapt_pin(s, SCORES);

    /* 3. Weigh the tangents. Waiting for the keys again costs nothing, but its loop keeps ptxas
     * from moving the next wait above the exponentials. */
    if (!HAS_DERIVATIVE) {
        rapt_wait(AT.full + 8 * keys.slot, keys.parity);
        await_tangents(t, keys.slot, last);
    }
    uint32_t weights[SCORES / 2], t_weights[SCORES / 2];
    RAPT_EACH (n, SCORES / 2) {
        int half = rapt_sum_half(2 * n);
        weigh_pair(s + 2 * n, t + 2 * n, p->scale, weights + n, t_weights + n, r, half);
    }
    rapt_pin_words(weights, SCORES / 2);
    rapt_pin_words(t_weights, SCORES / 2);
    rapt_pin(r->t_sum, 2);
    rapt_pin(r->t_error, 2);
    rapt_pin(r->out, OUTPUTS);
    rapt_pin(r->t_out, OUTPUTS);

    /* 4. Add up the values once they have arrived, and free them. */
    rapt_wait(AT.full + 8 * ring->slot, ring->parity);
    int v = AT.ring + ring->slot * AT.slot_bytes;
    if (TURNS) rapt_take_turn(consumer);
    rapt_products_begin();
    add_values(r->out, weights, v);
    add_values(r->t_out, weights, v + AT.slot_bytes / 2);
    add_values(r->t_out, t_weights, v);
    rapt_products_commit();
    if (TURNS) rapt_pass_turn(consumer, CONSUMERS);
    rapt_products_wait(0);
    rapt_pin(r->out, OUTPUTS);
    rapt_pin(r->t_out, OUTPUTS);
    rapt_pin_words(weights, SCORES / 2);
    rapt_pin_words(t_weights, SCORES / 2);
    warp_arrive(AT.empty + 8 * ring->slot);
    rapt_ring_advance(ring, SLOTS);
}

RAPT_INLINE void write_rows(const rapt_problem *p, const score_place *at, const rapt_tensor *to,
                            float (&sums)[OUTPUTS], const float gain[2]) {
    scale_rows(sums, OUTPUTS, gain);
    RAPT_EACH (half, 2) {
        int64_t row = rapt_row_offset(to, at->batch, at->row_start + at->rows[half], at->heads[0]);
        store_row(sums, DIM_V, half, OUT_TYPE, to->data, row,
                  at->rows[half] < at->band.rows ? (int)p->dim_v : 0);
    }
}

RAPT_INLINE void finish_tile(const rapt_problem *p, const tangent_record *record, int consumer,
                             running_sums *r) {
    score_place at = place_of(record, consumer, 0);
    float sink = rapt_head_value(&p->sinks, at.batch, at.heads[0], -RAPT_INFINITY);
    float gain[2], mean[2];
    RAPT_EACH (half, 2) {
        float reference = rapt_rounded_product(r->reference[half], logit_scale(p));
        rapt_row_result row = rapt_finish_row(reference, rapt_lanes_sum(r->sum[half], 4), sink);
        gain[half] = row.gain;
        float t_lse = rapt_lanes_sum(r->t_sum[half], 4) * row.gain;
        mean[half] = rapt_fma(rapt_lanes_sum(r->t_error[half], 4), row.gain, t_lse);
        if (at.rows[half] >= at.band.rows || rapt_thread_column()) continue;
        rapt_save_row(p, at.batch, at.row_start + at.rows[half], at.heads[0], row.stats);
        rapt_save_t_lse(p, at.batch, at.row_start + at.rows[half], at.heads[0], t_lse);
    }
    RAPT_EACH (i, OUTPUTS) r->t_out[i] = rapt_fma(-mean[rapt_sum_half(i)], r->out[i], r->t_out[i]);
    write_rows(p, &at, &p->out, r->out, gain);
    write_rows(p, &at, &p->t_out, r->t_out, gain);
}

RAPT_INLINE void consume(const rapt_problem *p, int consumer) {
    rapt_ring ring = {0, 0};
    if (TURNS && consumer == CONSUMERS - 1) rapt_pass_turn(consumer, CONSUMERS);
    for (int tile = 0;; tile++) {
        /* The tile's record and queries have arrived. */
        rapt_wait(AT.q_full, tile & 1);
        const tangent_record *record = record_of(tile);
        int steps = rapt_uniform(record->steps), column = rapt_uniform(record->first_column);
        if (!steps) break;
        rapt_band band = record->band;
        rapt_interval plain = rapt_band_all(&band, record->first_row + consumer * HOPPER_GROUP_ROWS,
                                            HOPPER_GROUP_ROWS);
        plain = rapt_interval{rapt_uniform(plain.begin), rapt_uniform(plain.end)};
        running_sums r = {{-RAPT_INFINITY, -RAPT_INFINITY}, {}, {}, {}, {}, {}};
        do {
            take_step(p, record, consumer, column, !rapt_interval_covers(plain, column, TILE_K),
                      steps == 1, &ring, &r);
            column += TILE_K;
        } while (--steps);
        finish_tile(p, record, consumer, &r);
    }
    /* The turn that was passed last must be taken. */
    if (TURNS && consumer == 0) rapt_take_turn(consumer);
}

RAPT_INLINE void tangent(const tangent_arguments *a) {
    RAPT_ASSUME(DIM_QK % 16 == 0 && TILE_K % 16 == 0, "a product sums 32 bytes at a time");
    RAPT_ASSUME(SLOTS >= 2, "the next tile loads while one is multiplied");
    rapt_mbarriers_init(AT.q_full, 1, 1);
    rapt_mbarriers_init(AT.q_empty, 1, 4 * CONSUMERS);
    rapt_mbarriers_init(AT.full, SLOTS, 1);
    rapt_mbarriers_init(AT.empty, SLOTS, 4 * CONSUMERS);
    rapt_mbarrier_publish();
    rapt_barrier();
    /* Until now, the previous kernel may have been writing the inputs or the counter. */
    rapt_await_previous();
    rapt_release_next();
    int warp = rapt_uniform(rapt_warp());
    if (warp >= 4 * CONSUMERS) {
        rapt_give_registers(PRODUCER_REGISTERS);
        if (warp == 4 * CONSUMERS) produce(a);
    } else {
        rapt_take_registers(CONSUMER_REGISTERS);
        consume(&a->p, warp / 4);
    }
}

RAPT_KERNEL(tangent, tangent_arguments, THREADS, 1)
