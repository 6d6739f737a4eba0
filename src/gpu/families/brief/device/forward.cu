/* Forward over few keys. A block has one head, and walks the batch or its queries (shape.h). Each
 * warp owns 16 queries, and every thread loads.
 *
 * Shared memory has two stages of Q, two of K and V, and the bias of the block's queries for all
 * the keys. A step takes one tile of keys and has one barrier, which says that its stage has
 * arrived and that the other is free for the next step's loads. A warp's output leaves through its
 * own rows of Q, and only that warp touches its rows of the bias. */
#include "gpu/families/brief/device/scores.h"

/* A row keeps its reference until a score passes it by this much, so few steps rescale. */
#define SLACK 5.5f
#define STRIPS (KEY_BLOCKS / STRIP)
#define RESCALES (KEY_TILES > 1 || STRIPS > 1)

/* A lane's rows. */
typedef struct softmax {
    float reference[RAPT_LANE_ROWS];
    float sum[RAPT_LANE_ROWS]; /* over this lane's columns */
    bool huge;                 /* some reference in the warp is */
} softmax;

RAPT_INLINE void follow_maximum(softmax *rows, const rapt_sum *s, rapt_sum *out) {
    float top[RAPT_LANE_ROWS];
    bool rises = false;
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        top[r] = -RAPT_INFINITY;
        RAPT_EACH (i, STRIP) {
            const float *four = s[i].at[r];
            top[r] = rapt_maximum(top[r], rapt_maximum(rapt_maximum(four[0], four[1]),
                                                       rapt_maximum(four[2], four[3])));
        }
        rises |= top[r] > rows->reference[r] + SLACK;
    }
    if (RESCALES && !rapt_any(rises)) return;
    bool huge = false;
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        float highest = rapt_maximum(rapt_row_max(top[r]), rows->reference[r]);
        bool seen = highest != -RAPT_INFINITY;
        if (RESCALES) {
            float shrink = seen ? rapt_exp(rows->reference[r] - highest) : 1.0f;
            rows->sum[r] *= shrink;
            scale_row(out, r, shrink);
        }
        rows->reference[r] = highest;
        huge |= seen && rapt_abs(highest) > RAPT_HUGE_SCORE;
    }
    rows->huge = rapt_any(huge);
}

/* Returns what each row's scores still lack of having their reference subtracted. */
RAPT_INLINE void subtract_huge(const softmax *rows, rapt_sum *s, float *less) {
    RAPT_EACH (r, RAPT_LANE_ROWS)
        less[r] = rows->reference[r] == -RAPT_INFINITY ? 0.0f : rows->reference[r];
    if (!rows->huge) return;
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        RAPT_EACH (i, STRIP) {
            RAPT_EACH (c, RAPT_LANE_COLUMNS) s[i].at[r][c] -= less[r];
        }
        less[r] = 0.0f;
    }
}

/* Turns a block of scores into weights, and adds them up. */
RAPT_INLINE rapt_operand exponentiate(softmax *rows, rapt_sum s, const float *less) {
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        float *four = s.at[r];
        RAPT_EACH (c, RAPT_LANE_COLUMNS)
            four[c] = rapt_exp2(rapt_fma(four[c], RAPT_LOG2E, -RAPT_LOG2E * less[r]));
        rows->sum[r] += (four[0] + four[1]) + (four[2] + four[3]);
    }
    return rapt_sum_as_a(TYPE, &s);
}

/* No branch parts a strip's exponentials from the next strip's products, so the two overlap. */
RAPT_INLINE void attend(const rapt_problem *p, const sight *seen, corner at, rapt_tile queries,
                        int stage, softmax *rows, rapt_sum *out) {
    rapt_operand q[DIM_BLOCKS];
    rapt_sum s[KEY_BLOCKS];
    const key_mask mask = read_key_mask(p, at);
    hold_rows(q, queries);
    make_scores(p, seen, at, q, key_tile(stage, 0), 0, STRIP, s, NULL);
    RAPT_EACH (strip, STRIPS) {
        int first = strip * STRIP, next = first + STRIP;
        float less[RAPT_LANE_ROWS];
        mask_scores(p, at, &mask, first, STRIP, s + first);
        hide_scores(seen, at.key + 16 * first, STRIP, s + first);
        follow_maximum(rows, s + first, out);
        subtract_huge(rows, s + first, less);
        if (next < KEY_BLOCKS)
            make_scores(p, seen, at, q, key_tile(stage, 0), next, STRIP, s + next, NULL);
        RAPT_EACH (i, STRIP)
            add_rows(out, exponentiate(rows, s[first + i], less), key_tile(stage, 1),
                     16 * (first + i));
    }
}

RAPT_INLINE void write_results(const rapt_problem *p, corner at, const softmax *rows, rapt_sum *out,
                               rapt_tile through) {
    float sink = -RAPT_INFINITY;
    if (SINKS) sink = rapt_head_value(&p->sinks, at.batch, at.head, sink);
    rapt_row_stats saved = {0.0f, 0.0f};
    int saver = rapt_lane_column() / RAPT_COLUMN_RUN;
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        rapt_row_result result =
            rapt_finish_row(rows->reference[r], rapt_row_total(rows->sum[r]), sink);
        scale_row(out, r, result.gain);
        if (saver == r) saved = result.stats;
    }
    int query = at.query + rapt_row(saver);
    if (saver < RAPT_LANE_ROWS && query < p->len_q)
        rapt_save_row(p, at.batch, query, at.head, saved);
    store_rows(region_of(&p->out, at.batch, at.head, at.query, p->len_q, p->dim_v), out, through,
               16 * own_warp());
}

RAPT_INLINE int batch_at(walk w, int stop) {
    return KEEPS_KEYS ? w.fixed : stop;
}

RAPT_INLINE int query_at(walk w, int stop) {
    return TILE_QUERIES * (KEEPS_KEYS ? stop : w.fixed);
}

RAPT_INLINE void load_queries(const rapt_problem *p, walk w, int stop) {
    load_tile(query_tile(stop & 1, 0), TILE_QUERIES,
              region_of(&p->q, batch_at(w, stop), w.head, query_at(w, stop), p->len_q, p->dim_qk));
}

RAPT_INLINE void load_keys(const rapt_brief_arguments *a, walk w, int stop, int tile, int stage) {
    const rapt_problem *p = &a->problem;
    int batch = batch_at(w, stop), head = rapt_quotient(w.head, a->group), key = tile * TILE_KEYS;
    load_tile(key_tile(stage, 0), TILE_KEYS,
              region_of(&p->k, batch, head, key, p->len_k, p->dim_qk));
    load_tile(key_tile(stage, 1), TILE_KEYS,
              region_of(&p->v, batch, head, key, p->len_k, p->dim_v));
}

RAPT_INLINE void forward(const rapt_brief_arguments *a) {
    RAPT_ASSUME(!KEEPS_KEYS || KEY_TILES == 1, "kept keys are one tile");
    const rapt_problem *p = &a->problem;
    const walk w = find_walk(a);
    const int key_tiles = KEY_TILES == 1 ? 1 : a->key_tiles.value;
    const bool bias_moves = p->bias.stride[KEEPS_KEYS ? RAPT_TOKEN_AXIS : RAPT_BATCH_AXIS] != 0;
    load_queries(p, w, w.begin);
    load_keys(a, w, w.begin, 0, 0);
    int stage = 0;
    sight seen = sight_of(p, query_at(w, w.begin) + 16 * own_warp());

    RAPT_NO_UNROLL
    for (int stop = w.begin; stop < w.end; stop++) {
        corner at = {batch_at(w, stop), w.head, query_at(w, stop) + 16 * own_warp(), 0, 0};
        if (KEEPS_KEYS) seen = sight_of(p, at.query);
        if (BIAS_TYPE && (stop == w.begin || bias_moves)) {
            RAPT_NO_UNROLL
            for (; at.step < key_tiles; at.step++, at.key += TILE_KEYS) keep_bias(p, at);
        }
        softmax rows = {{-RAPT_INFINITY, -RAPT_INFINITY}, {0.0f, 0.0f}, false};
        rapt_sum out[DIM_BLOCKS];
        clear_sums(out, DIM_BLOCKS);

        RAPT_NO_UNROLL
        for (at.step = at.key = 0; at.step < key_tiles; at.step++, at.key += TILE_KEYS) {
            await_tiles();
            bool last = at.step + 1 == key_tiles;
            if (last && stop + 1 < w.end) load_queries(p, w, stop + 1);
            if (!KEEPS_KEYS && stop + last < w.end)
                load_keys(a, w, stop + last, last ? 0 : at.step + 1, stage ^ 1);
            attend(p, &seen, at, query_tile(stop & 1, 0), stage, &rows, out);
            stage ^= 1;
        }
        write_results(p, at, &rows, out, query_tile(stop & 1, 0));
    }
}

RAPT_KERNEL(forward, rapt_brief_arguments, THREADS, OCCUPANCY)
