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
RAPT_INLINE rapt_row_stats load_queries(const rapt_problem *p, corner at, int stage) {
    int first = at.query - 16 * own_warp();
    load_tile(query_tile(stage, 0), TILE_QUERIES,
              region_of(&p->q, at.batch, at.head, first, p->len_q, p->dim_qk));
    load_tile(query_tile(stage, 1), TILE_QUERIES,
              region_of(&p->d_out, at.batch, at.head, first, p->len_q, p->dim_v));
    load_tile(query_tile(stage, 2), TILE_QUERIES,
              region_of(&p->out, at.batch, at.head, first, p->len_q, p->dim_v));
    int query = rapt_min(at.query + rapt_lane() % 16, (int)p->len_q - 1);
    return rapt_stored_row(p, at.batch, query, at.head);
}

RAPT_INLINE void deal_stats(rapt_row_stats loaded, rapt_row_stats *own) {
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        own[r].reference = rapt_shuffle_float(loaded.reference, rapt_row(r));
        own[r].log_sum = rapt_shuffle_float(loaded.log_sum, rapt_row(r));
    }
}

RAPT_INLINE void load_keys(const rapt_problem *p, const task *t, int batch) {
    load_tile(key_tile(batch & 1, 0), TILE_KEYS,
              region_of(&p->k, batch, t->head, t->key, p->len_k, p->dim_qk));
    load_tile(key_tile(batch & 1, 1), TILE_KEYS,
              region_of(&p->v, batch, t->head, t->key, p->len_k, p->dim_v));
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
        float *to = rapt_brief_sums_at(&a->d_q, 0, at.batch, at.head, at.query / 16, 0);
        RAPT_EACH (j, DIM_BLOCKS) rapt_add_sum(to + 256 * j, &d_q[j]);
        return;
    }
    RAPT_EACH (r, RAPT_LANE_ROWS) scale_row(d_q, r, p->scale);
    store_rows(region_of(&p->d_q, at.batch, at.head, at.query, p->len_q, p->dim_qk), d_q, through,
               16 * own_warp());
}

/* The first half of a step. */
RAPT_INLINE void differentiate(const rapt_brief_arguments *a, corner at, int stage,
                               const rapt_row_stats *stats, rapt_sum *d_bias) {
    const rapt_problem *p = &a->problem;
    const sight seen = sight_of(p, at.query);
    rapt_tile k = key_tile(at.batch & 1, 0), v = key_tile(at.batch & 1, 1);
    rapt_operand held[DIM_BLOCKS];
    rapt_sum s[KEY_BLOCKS], derivatives[KEY_BLOCKS], d_q[DIM_BLOCKS];
    const key_mask mask = read_key_mask(p, at);
    hold_rows(held, query_tile(stage, 0));
    make_scores(p, &seen, at, held, k, 0, KEY_BLOCKS, s, derivatives);
    mask_scores(p, at, &mask, 0, KEY_BLOCKS, s);
    hide_scores(&seen, at.key, KEY_BLOCKS, s);

    float deltas[RAPT_LANE_ROWS];
    hold_rows(held, query_tile(stage, 1));
    find_deltas(p, at, held, query_tile(stage, 2), deltas);
    clear_sums(d_q, DIM_BLOCKS);
    RAPT_EACH (i, KEY_BLOCKS) {
        rapt_sum d = dots(held, v, 16 * i);
        RAPT_EACH (r, RAPT_LANE_ROWS) {
            RAPT_EACH (c, RAPT_LANE_COLUMNS) {
                float prob = rapt_probability(s[i].at[r][c], stats[r]);
                float gradient = rapt_score_gradient(prob, d.at[r][c], deltas[r]);
                if (SUMS_D_BIAS) d_bias[i].at[r][c] += gradient;
                s[i].at[r][c] = prob;
                d.at[r][c] = gradient;
            }
        }
        if (BIAS_GRADIENT == RAPT_BRIEF_WRITES_D_BIAS) write_d_bias(p, at, i, &d);
        RAPT_EACH (r, RAPT_DEFINES_DERIVATIVE ? RAPT_LANE_ROWS : 0) {
            RAPT_EACH (c, RAPT_LANE_COLUMNS)
                d.at[r][c] = rapt_chained(d.at[r][c], s[i].at[r][c], derivatives[i].at[r][c]);
        }
        rapt_store_sum(TYPE, score_tile(0), 16 * own_warp(), 16 * i, &d);
        rapt_store_sum(TYPE, score_tile(1), 16 * own_warp(), 16 * i, &s[i]);
        add_rows(d_q, rapt_sum_as_a(TYPE, &d), k, 16 * i);
    }
    write_d_q(a, at, d_q, query_tile(stage, 2));
}

/* `which` is 0 for dK and 1 for dV, or more if the warp has no nth patch. */
typedef struct patch {
    int which, block;
} patch;

RAPT_INLINE patch own_patch(int n) {
    uint32_t number = (uint32_t)(n * WARPS + own_warp());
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
        RAPT_EACH (i, WARPS) {
            add_rows(sums + n * DIM_BLOCKS,
                     rapt_load_a_across(score_tile(own.which), 16 * own.block, 16 * i),
                     query_tile(stage, own.which), 16 * i);
        }
    }
}

RAPT_INLINE void write_patches(const rapt_brief_arguments *a, const task *t, int batch,
                               rapt_sum *sums) {
    const rapt_problem *p = &a->problem;
    RAPT_EACH (n, OWN_PATCHES) {
        patch own = own_patch(n);
        const rapt_tensor *to = own.which ? &p->d_v : &p->d_k;
        const rapt_brief_sums *parts = own.which ? &a->d_v : &a->d_k;
        int key = t->key + 16 * own.block;
        rapt_sum *row = sums + n * DIM_BLOCKS;
        if (lacks_patch(n) || !to->type || key >= p->len_k) continue;
        if (KEEPS_KEYS && parts->data) {
            RAPT_EACH (j, DIM_BLOCKS)
                rapt_put_sum(rapt_brief_sums_at(parts, t->share, batch, t->head, key / 16, j),
                             &row[j]);
            continue;
        }
        RAPT_EACH (r, RAPT_LANE_ROWS) scale_row(row, r, own.which ? 1.0f : p->scale);
        store_rows(region_of(to, batch, t->head, key, p->len_k, own.which ? p->dim_v : p->dim_qk),
                   row, key_tile(batch & 1, own.which), 16 * own.block);
    }
}

RAPT_INLINE void write_bias_sums(const rapt_brief_arguments *a, const task *t, rapt_sum *sums) {
    RAPT_EACH (step, STEPS) {
        corner at = corner_of(a, t, 0, step);
        if (step >= t->steps.end || at.query >= a->problem.len_q) continue;
        RAPT_EACH (i, KEY_BLOCKS) {
            if (at.key + 16 * i >= a->problem.len_k) continue;
            rapt_put_sum(rapt_brief_sums_at(&a->d_bias, t->share, 0, at.head, at.query / 16,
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
    load_keys(p, &t, t.batch.begin);
    rapt_row_stats coming = load_queries(p, corner_of(a, &t, t.batch.begin, t.steps.begin), 0);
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
                if (BIAS_TYPE && (starts || bias_moves)) keep_bias(p, at);
                await_tiles();
                rapt_row_stats stats[RAPT_LANE_ROWS];
                deal_stats(rapt_usable_row(coming), stats);
                bool last = step + 1 == t.steps.end;
                if (batch + last < t.batch.end) {
                    if (!KEEPS_KEYS && last) load_keys(p, &t, batch + 1);
                    coming = load_queries(p, corner_of(a, &t, batch + last, last ? 0 : step + 1),
                                          stage ^ 1);
                }
                differentiate(a, at, stage, stats, d_bias + n * KEY_BLOCKS);
                rapt_barrier();
                add_patches(patches, stage);
                stage ^= 1;
            }
        }
        write_patches(a, &t, batch, patches);
    }
    if (SUMS_D_BIAS) write_bias_sums(a, &t, d_bias);
}

RAPT_KERNEL(backward, rapt_brief_arguments, THREADS, OCCUPANCY)
