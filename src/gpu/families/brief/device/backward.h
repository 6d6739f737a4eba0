/* Backward over few keys, in one kernel. A block has one tile of one KV head's keys, and walks the
 * batch or that head's queries (shape.h). A step takes one tile of one query head's queries.
 *
 * First each warp owns 16 queries: it finds their dO.O, P, dS and dQ, and adds dS to its sums of
 * dBias. Then each owns *patches*, 16 keys of dK or of dV, and adds the step's part of them.
 *
 * Shared memory has two stages of Q, dO and O, two of K and V, P and dS, and each step's bias. A
 * step's first barrier says that its stage has arrived and that all else is free. The second
 * publishes P and dS, and frees K and V. dQ leaves through the warp's own rows of O, and dK and dV
 * through K and V.
 *
 * What several blocks share goes to the workspace, for finish.cu: dQ, by atomics, if there are
 * several tiles of keys, and each share's part of whatever is summed along the walk. */
#ifndef RAPT_BRIEF_BACKWARD_H
#define RAPT_BRIEF_BACKWARD_H

#include "gpu/families/brief/device/scores.h"

#define OWN_PATCHES ((2 * KEY_BLOCKS + WARPS - 1) / WARPS)
#define SUMS_D_BIAS (BIAS_GRADIENT == RAPT_BRIEF_SUMS_D_BIAS)

/* Where a block's keys lie, and the steps that it takes for each batch entry. */
typedef struct task {
    int head, key, share;
    rapt_interval batch, steps;
} task;

RAPT_INLINE task find_task(const rapt_brief_arguments *a) {
    walk w = find_walk(a);
    int entry = rapt_quotient(w.fixed, a->key_tiles);
    int key = KEY_TILES == 1 ? 0 : TILE_KEYS * rapt_remainder(w.fixed, a->key_tiles);
    int steps = STEPS == 1 ? 1 : a->group.value * a->query_tiles.value;
    task over_queries = {w.head, key, w.share, {entry, entry + 1}, {w.begin, w.end}};
    task over_batch = {w.head, key, w.share, {w.begin, w.end}, {0, steps}};
    return KEEPS_KEYS ? over_queries : over_batch;
}

RAPT_INLINE corner corner_of(const rapt_brief_arguments *a, const task *t, int batch, int step) {
    corner at = {batch, t->head, 16 * own_warp(), t->key, KEEPS_KEYS ? 0 : step};
    if (!KEEPS_KEYS && STEPS == 1) return at;
    at.head = t->head * a->group.value + rapt_quotient(step, a->query_tiles);
    at.query += TILE_QUERIES * rapt_remainder(step, a->query_tiles);
    return at;
}

/* Returns the statistics of the warp's row that has the lane's number. Nothing may look at them
 * until their step begins, or it would wait for them. */
RAPT_INLINE rapt_row_stats load_queries(const rapt_brief_arguments *a, corner at, int stage) {
    int first = at.query - 16 * own_warp();
    load_tile(query_tile(stage, 0), TILE_QUERIES, region_of(&a->q, at.batch, at.head, first));
    load_tile(query_tile(stage, 1), TILE_QUERIES, region_of(&a->d_out, at.batch, at.head, first));
    load_tile(query_tile(stage, 2), TILE_QUERIES, region_of(&a->out, at.batch, at.head, first));
    int query = rapt_min(at.query + rapt_lane() % 16, a->q.length - 1);
    return rapt_stored_row(&a->problem, at.batch, query, at.head);
}

RAPT_INLINE void load_keys(const rapt_brief_arguments *a, const task *t, int batch) {
    load_tile(key_tile(batch & 1, 0), TILE_KEYS, region_of(&a->k, batch, t->head, t->key));
    load_tile(key_tile(batch & 1, 1), TILE_KEYS, region_of(&a->v, batch, t->head, t->key));
}

/* `which` is 0 for dS and 1 for P, the weights of dK and of dV. */
RAPT_INLINE rapt_tile score_tile(int which) {
    return rapt_tile_of(shared_map().scores + which * shared_map().score_tile, TILE_KEYS);
}

/* dO.O is the diagonal of a product, which rounds as dO.v does. */
RAPT_INLINE void find_deltas(const rapt_problem *p, corner at, const rapt_operand *d_out,
                             rapt_tile out, float *deltas) {
    rapt_sum products = dots(d_out, out, 16 * own_warp());
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        float own = 0.0f;
        RAPT_EACH (c, RAPT_LANE_COLUMNS)
            own = rapt_column(c) == rapt_row(r) ? products.at[r][c] : own;
        deltas[r] = rapt_row_total(own);
        int query = at.query + rapt_row(r);
        if (D_LSE && query < p->len_q)
            deltas[r] = rapt_row_delta(p, at.batch, query, at.head, deltas[r]);
    }
}

RAPT_INLINE void write_d_bias(const rapt_problem *p, corner at, int block, const rapt_sum *d) {
    const rapt_tensor *to = &p->d_bias;
    int key = at.key + 16 * block + rapt_lane_column();
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        int query = at.query + rapt_row(r);
        int keys = query < p->len_q ? (int)p->len_k - key : 0;
        int64_t first = rapt_offset(to, at.batch, query, at.head, key);
        RAPT_EACH (c, RAPT_LANE_COLUMNS) {
            if (rapt_column_step(c) >= keys) continue;
            rapt_write(to->data, D_BIAS_TYPE,
                       first + rapt_column_step(c) * to->stride[RAPT_LAST_AXIS], d->at[r][c]);
        }
    }
}

RAPT_INLINE void write_d_q(const rapt_brief_arguments *a, corner at, rapt_sum *d_q,
                           rapt_tile through) {
    const rapt_problem *p = &a->problem;
    if (!p->d_q.type || at.query >= p->len_q) return;
    if (KEY_TILES > 1) {
        float *to = rapt_brief_sums_at(&a->sums.d_q, 0, at.batch, at.head, at.query / 16, 0);
        RAPT_EACH (j, DIM_BLOCKS) rapt_add_sum(to + 256 * j, &d_q[j]);
    } else {
        RAPT_EACH (r, RAPT_LANE_ROWS) scale_row(d_q, r, p->scale);
        store_rows(region_of(&a->d_q, at.batch, at.head, at.query), d_q, through, 16 * own_warp());
    }
}

/* Finds what the probabilities' exponents have beside the scores times log2(e). `loaded` is what
 * load_queries returned. */
RAPT_INLINE void find_exponents(const rapt_problem *p, corner at, rapt_row_stats loaded,
                                rapt_sum *s, float *exponents) {
    if (at.query + rapt_lane() % 16 >= p->len_q) loaded.reference = -RAPT_INFINITY;
    loaded = rapt_usable_row(loaded);
    float exponent = -RAPT_LOG2E * (loaded.reference + loaded.log_sum);
    RAPT_EACH (r, RAPT_LANE_ROWS) exponents[r] = rapt_shuffle_float(exponent, rapt_row(r));
    if (!rapt_any(rapt_abs(loaded.reference) > RAPT_HUGE_SCORE &&
                  loaded.reference != RAPT_INFINITY))
        return;
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        rapt_row_stats own = {rapt_shuffle_float(loaded.reference, rapt_row(r)),
                              rapt_shuffle_float(loaded.log_sum, rapt_row(r))};
        RAPT_EACH (i, KEY_BLOCKS) {
            RAPT_EACH (c, RAPT_LANE_COLUMNS)
                s[i].at[r][c] = rapt_log_probability(s[i].at[r][c], own);
        }
        exponents[r] = 0.0f;
    }
}

/* Turns a block's scores into P, and its dO.v into the scores' gradient. */
RAPT_INLINE void weigh_block(const float *exponents, const float *deltas, rapt_sum *s,
                             rapt_sum *d) {
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        RAPT_EACH (c, RAPT_LANE_COLUMNS) {
            s->at[r][c] = rapt_exp2(rapt_fma(s->at[r][c], RAPT_LOG2E, exponents[r]));
            d->at[r][c] = rapt_score_gradient(s->at[r][c], d->at[r][c], deltas[r]);
        }
    }
}

/* The first half of a step. */
RAPT_INLINE void differentiate(const rapt_brief_arguments *a, corner at, int stage,
                               rapt_row_stats loaded, rapt_sum *d_bias) {
    const rapt_problem *p = &a->problem;
    const sight seen = sight_of(p, at.query);
    rapt_tile k = key_tile(at.batch & 1, 0), v = key_tile(at.batch & 1, 1);
    rapt_sum s[KEY_BLOCKS], derivatives[KEY_BLOCKS], d_q[DIM_BLOCKS];
    float exponents[RAPT_LANE_ROWS], deltas[RAPT_LANE_ROWS];
    const key_mask mask = read_key_mask(p, at);
    rapt_operand q[DIM_BLOCKS];
    start_products(s, q, query_tile(stage, 0), k);
    await_products(s);
    make_scores(p, &seen, at, &mask, s, derivatives);
    hide_scores(&seen, at.key, s);
    find_exponents(p, at, loaded, s, exponents);

    rapt_operand d_out[DIM_BLOCKS];
    hold_rows(d_out, query_tile(stage, 1));
    find_deltas(p, at, d_out, query_tile(stage, 2), deltas);
    clear_sums(d_q, DIM_BLOCKS);
    RAPT_EACH (first, KEY_BLOCKS / AT_ONCE) {
        rapt_sum d[AT_ONCE];
        rapt_operand weights[AT_ONCE];
        multiply_rows(d, d_out, v, first);
        await_products(d);
        RAPT_EACH (n, AT_ONCE) {
            int i = first + n;
            weigh_block(exponents, deltas, &s[i], &d[n]);
            if (BIAS_GRADIENT == RAPT_BRIEF_WRITES_D_BIAS) write_d_bias(p, at, i, &d[n]);
            RAPT_EACH (e, RAPT_LANE_SUMS) {
                float *gradient = rapt_register(&d[n], e);
                if (SUMS_D_BIAS) *rapt_register(&d_bias[i], e) += *gradient;
                if (!RAPT_DEFINES_DERIVATIVE) continue;
                *gradient = rapt_chained(*gradient, *rapt_register(&s[i], e),
                                         *rapt_register(&derivatives[i], e));
            }
            store_block(TYPE, score_tile(0), 16 * own_warp(), 16 * i, &d[n]);
            store_block(TYPE, score_tile(1), 16 * own_warp(), 16 * i, &s[i]);
            weights[n] = rapt_sum_as_a(TYPE, &d[n]);
        }
        publish();
        add_rows(d_q, weights, k, first);
    }
    write_d_q(a, at, d_q, query_tile(stage, 2));
}

/* `which` is 0 for dK and 1 for dV, or more if the warp has no nth patch. */
typedef struct patch {
    int which, block;
} patch;

RAPT_INLINE patch own_patch(int n) {
    uint32_t number = (uint32_t)(n * WARPS + (GROUPS ? rapt_uniform(own_warp()) : own_warp()));
    patch even = {n, own_warp()}, any = {(int)(number / KEY_BLOCKS), (int)(number % KEY_BLOCKS)};
    return WARPS == KEY_BLOCKS ? even : any;
}

RAPT_INLINE bool lacks_patch(int n) {
    return (n + 1) * WARPS > 2 * KEY_BLOCKS && own_patch(n).which > 1;
}

/* The second half of a step. */
RAPT_INLINE void add_patches(rapt_sum *sums, int stage) {
    RAPT_EACH (n, OWN_PATCHES) {
        if (lacks_patch(n)) continue;
        patch own = own_patch(n);
        add_queries(sums + n * DIM_BLOCKS, score_tile(own.which), own.block,
                    query_tile(stage, own.which));
    }
}

RAPT_INLINE void write_patches(const rapt_brief_arguments *a, const task *t, int batch,
                               rapt_sum *sums) {
    const rapt_problem *p = &a->problem;
    RAPT_EACH (n, OWN_PATCHES) {
        patch own = own_patch(n);
        const rapt_brief_rows *to = own.which ? &a->d_v : &a->d_k;
        const rapt_brief_sums *parts = own.which ? &a->sums.d_v : &a->sums.d_k;
        int key = t->key + 16 * own.block;
        rapt_sum *row = sums + n * DIM_BLOCKS;
        if (lacks_patch(n) || !to->data || key >= p->len_k) continue;
        if (KEEPS_KEYS && parts->data) {
            RAPT_EACH (j, DIM_BLOCKS)
                rapt_put_sum(rapt_brief_sums_at(parts, t->share, batch, t->head, key / 16, j),
                             &row[j]);
            continue;
        }
        RAPT_EACH (r, RAPT_LANE_ROWS) scale_row(row, r, own.which ? 1.0f : p->scale);
        store_rows(region_of(to, batch, t->head, key), row, key_tile(batch & 1, own.which),
                   16 * own.block);
    }
}

RAPT_INLINE void write_bias_sums(const rapt_brief_arguments *a, const task *t, rapt_sum *sums) {
    RAPT_EACH (step, STEPS) {
        corner at = corner_of(a, t, 0, step);
        if (step >= t->steps.end || at.query >= a->problem.len_q) continue;
        RAPT_EACH (i, KEY_BLOCKS) {
            if (at.key + 16 * i >= a->problem.len_k) continue;
            rapt_put_sum(rapt_brief_sums_at(&a->sums.d_bias, t->share, 0, at.head, at.query / 16,
                                            at.key / 16 + i),
                         &sums[step * KEY_BLOCKS + i]);
        }
    }
}

RAPT_INLINE void backward(const rapt_brief_arguments *a) {
    RAPT_ASSUME(!KEEPS_KEYS || (STEPS == 1 && !SUMS_D_BIAS),
                "only a walk over the batch sums dBias");
    const rapt_problem *p = &a->problem;
    const task t = find_task(a);
    const bool bias_moves = KEEPS_KEYS ? p->bias.stride[RAPT_TOKEN_AXIS] || a->group.value > 1
                                       : p->bias.stride[RAPT_BATCH_AXIS] != 0;
    load_keys(a, &t, t.batch.begin);
    rapt_row_stats coming = load_queries(a, corner_of(a, &t, t.batch.begin, t.steps.begin), 0);
    int stage = 0;
    rapt_sum d_bias[STEPS * KEY_BLOCKS], patches[OWN_PATCHES * DIM_BLOCKS];
    clear_sums(d_bias, STEPS * KEY_BLOCKS);

    RAPT_NO_UNROLL
    for (int batch = t.batch.begin; batch < t.batch.end; batch++) {
        clear_sums(patches, OWN_PATCHES * DIM_BLOCKS);
        /* Either loop runs once. The inner one unrolls, as dBias's registers need. */
        RAPT_NO_UNROLL
        for (int first = t.steps.begin; first < (KEEPS_KEYS ? t.steps.end : 1); first++) {
            RAPT_EACH (n, STEPS) {
                int step = first + n;
                if (n && step >= t.steps.end) continue;
                corner at = corner_of(a, &t, batch, step);
                bool starts = KEEPS_KEYS ? step == t.steps.begin : batch == t.batch.begin;
                if (BIAS_TYPE && (starts || bias_moves)) keep_bias(a, at);
                await_tiles();
                const rapt_row_stats loaded = coming;
                bool last = step + 1 == t.steps.end;
                if (batch + last < t.batch.end) {
                    if (!KEEPS_KEYS && last) load_keys(a, &t, batch + 1);
                    coming = load_queries(a, corner_of(a, &t, batch + last, last ? 0 : step + 1),
                                          stage ^ 1);
                }
                differentiate(a, at, stage, loaded, d_bias + n * KEY_BLOCKS);
                rapt_barrier();
                add_patches(patches, stage);
                stage ^= 1;
            }
        }
        write_patches(a, &t, batch, patches);
    }
    if (SUMS_D_BIAS) write_bias_sums(a, &t, d_bias);
}

#endif
