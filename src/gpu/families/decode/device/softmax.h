/* From a tile's products to its weights: the score steps, the masks and the running softmax. */
#ifndef RAPT_KERNELS_DECODE_SOFTMAX_H
#define RAPT_KERNELS_DECODE_SOFTMAX_H

#include "gpu/families/decode/device/descales.h"
#include "gpu/families/decode/device/schedule.h"
#include "gpu/side/device/partial.h"
#include "rules/hook.h"

/* A lane's scores in one row, numbered through the warp's fragments. */
#define ROW_SCORES (OWN_KEYS * RAPT_LANE_COLUMNS)

/* One of a lane's query rows. */
typedef struct row_state {
    query q;
    rapt_interval seen;
    rapt_hook_row hook;
    float reference, sum; /* `sum` is the lane's own part */
} row_state;

typedef struct warp_state {
    row_state rows[RAPT_LANE_ROWS];
    rapt_sum out[MOST_VALUES];
    float scale, latent_scale;
} warp_state;

/* The bits of the bias and of the boolean mask at a lane's scores. */
typedef struct extras {
    uint32_t bias[RAPT_LANE_ROWS][MOST_KEYS * RAPT_LANE_COLUMNS];
    uint32_t mask[RAPT_LANE_ROWS][MOST_KEYS * RAPT_LANE_COLUMNS];
} extras;

/* What they come to. */
typedef struct adjustments {
    float bias[RAPT_LANE_ROWS][MOST_KEYS * RAPT_LANE_COLUMNS];
    bool kept[RAPT_LANE_ROWS][MOST_KEYS * RAPT_LANE_COLUMNS];
    descales descale;
} adjustments;

RAPT_INLINE float *score_at(rapt_sum *scores, int r, int i) {
    return &scores[i / RAPT_LANE_COLUMNS].at[r][i % RAPT_LANE_COLUMNS];
}

RAPT_INLINE int score_column(int first, int i) {
    return first + own_key(i / RAPT_LANE_COLUMNS) + rapt_column(i % RAPT_LANE_COLUMNS);
}

RAPT_INLINE rapt_scoring scoring_of(const rapt_problem *p, const segment *s, const warp_state *w) {
    rapt_features steps = RAPT_DEFINED_STEPS | (LATENT ? RAPT_FEATURE(QV) : 0);
    rapt_scoring how = {
        p,     steps,         w->scale, w->latent_scale, s->record.unit.b, s->band.shift,
        false, s->band.origin};
    return how;
}

RAPT_INLINE void start_rows(const rapt_decode_arguments *a, const segment *s, warp_state *w) {
    const rapt_problem *p = &a->problem;
    const rapt_unit *unit = &s->record.unit;
    w->scale = FP8_CACHE ? rapt_score_scale(p, unit->b, unit->kv_head) : p->scale;
    w->latent_scale = LATENT ? rapt_latent_scale(p, unit->b, unit->kv_head) : 0.0f;
    const rapt_scoring how = scoring_of(p, s, w);
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        int index = warp_row() + rapt_row(r);
        row_state *row = &w->rows[r];
        row->q = query_of(a->group, unit, rapt_min(index, unit->rows - 1));
        row->seen = rapt_band_row(&s->band, row->q.index);
        row->seen.end = index < unit->rows ? rapt_min(row->seen.end, s->columns.end) : 0;
        row->hook = rapt_hook_row_of(&how, row->q.head, row->q.index, 0);
        row->reference = -RAPT_INFINITY;
        row->sum = 0.0f;
    }
    RAPT_EACH (f, OWN_VALUES) w->out[f] = rapt_zero_sum();
}

/* Nothing here uses what it loads, so nothing waits for it. */
RAPT_INLINE void fetch_extras(const rapt_problem *p, const segment *s, const warp_state *w,
                              int first, extras *e) {
    int b = s->record.unit.b;
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        query q = w->rows[r].q;
        RAPT_EACH (i, ROW_SCORES) {
            int key = s->first_key + rapt_min(score_column(first, i), s->columns.end - 1);
            e->bias[r][i] = e->mask[r][i] = 0;
            if (MASK)
                e->mask[r][i] =
                    ((const uint8_t *)p->mask.data)[rapt_offset(&p->mask, b, q.token, q.head, key)];
            int64_t at = BIAS_TYPE ? rapt_offset(&p->bias, b, q.token, q.head, key) : 0;
            if (BIAS_TYPE == RAPT_F32)
                e->bias[r][i] = rapt_float_bits(((const float *)p->bias.data)[at]);
            if (BIAS_TYPE > RAPT_F32) e->bias[r][i] = ((const uint16_t *)p->bias.data)[at];
        }
    }
}

RAPT_INLINE void read_extras(const rapt_problem *p, const segment *s, const warp_state *w,
                             int first, const extras *e, adjustments *to) {
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        const row_state *row = &w->rows[r];
        RAPT_EACH (i, ROW_SCORES) {
            int column = score_column(first, i);
            bool kept = rapt_interval_has(row->seen, column) & (!MASK || e->mask[r][i]);
            if (BLOCK_MASK && kept)
                kept = rapt_masks_keep(p, s->record.unit.b, row->q.head, row->q.token,
                                       s->first_key + column);
            if (RAPT_HAS_MASK_MOD)
                kept &= rapt_function_keeps(p, rapt_point_of(&s->band, s->record.unit.b,
                                                             row->q.head, row->q.index, column));
            if (DRAFT_MASK && kept) {
                rapt_interval drafts = rapt_draft_columns(p, s->band.rows, s->band.columns);
                kept = rapt_draft_keeps(p, drafts, s->record.unit.b, row->q.token, column);
            }
            to->kept[r][i] = kept;
            to->bias[r][i] = BIAS_TYPE > RAPT_F32 ? rapt_unpack(BIAS_TYPE, e->bias[r][i], 0)
                                                  : rapt_bits_float(e->bias[r][i]);
        }
    }
}

RAPT_INLINE void score_keys(const rapt_problem *p, const segment *s, const warp_state *w,
                            const adjustments *adjust, int stage, int first, rapt_sum *scores) {
    rapt_sum latent[OWN_KEYS];
    multiply_keys(query_tile(), key_tile(stage), scores);
    if (LATENT) multiply_keys(latent_query_tile(), value_tile(stage), latent);
    const rapt_scoring how = scoring_of(p, s, w);
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        const row_state *row = &w->rows[r];
        RAPT_EACH (i, ROW_SCORES) {
            if (TOKEN_DESCALES) {
                *score_at(scores, r, i) *= adjust->descale.k[i];
                if (LATENT) *score_at(latent, r, i) *= adjust->descale.v[i];
            }
            float score =
                rapt_hook(&how, &row->hook, score_column(first, i), 0, *score_at(scores, r, i),
                          LATENT ? *score_at(latent, r, i) : 0.0f, adjust->bias[r][i])
                    .value;
            *score_at(scores, r, i) = adjust->kept[r][i] ? score : -RAPT_INFINITY;
        }
    }
}

RAPT_INLINE float *traded_row(int r) {
    return (float *)rapt_shared(shared_map().traded + (warp_row() + rapt_row(r)) * SIDE_WARPS * 4);
}

/* Replaces a number for each of a lane's rows by its maximum or sum over the row's lanes and warps.
 * All warps take part, and a barrier must come before the next call. */
RAPT_INLINE void reduce_rows(float x[RAPT_LANE_ROWS], bool maximum) {
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        x[r] = maximum ? rapt_row_max(x[r]) : rapt_row_total(x[r]);
        if (SIDE_WARPS > 1 && rapt_lane_column() == 0) traded_row(r)[warp_side()] = x[r];
    }
    if (SIDE_WARPS == 1) return;
    rapt_barrier();
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        const float *all = traded_row(r);
        x[r] = all[0];
        RAPT_EACH (side, SIDE_WARPS - 1)
            x[r] = maximum ? rapt_maximum(x[r], all[side + 1]) : x[r] + all[side + 1];
    }
}

/* Turns scores into weights, and moves the sums to the new reference. */
RAPT_INLINE void soften(warp_state *w, const descales *descale, rapt_sum *scores) {
    float largest[RAPT_LANE_ROWS];
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        largest[r] = w->rows[r].reference;
        RAPT_EACH (i, ROW_SCORES) {
            float score = *score_at(scores, r, i);
            if (TOKEN_DESCALES) score += rapt_descale_lift(descale->v[i]);
            largest[r] = rapt_maximum(largest[r], score);
        }
    }
    reduce_rows(largest, true);
    float shrink[RAPT_LANE_ROWS];
    bool moved = false;
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        row_state *row = &w->rows[r];
        float reference = rapt_finite_reference(largest[r]);
        shrink[r] = rapt_exp(row->reference - reference);
        moved |= largest[r] != row->reference;
        float sum = 0.0f;
        RAPT_EACH (i, ROW_SCORES) {
            *score_at(scores, r, i) = rapt_exp(*score_at(scores, r, i) - reference);
            sum += *score_at(scores, r, i);
            if (TOKEN_DESCALES) *score_at(scores, r, i) *= descale->v[i];
        }
        row->reference = largest[r];
        row->sum = rapt_fma(row->sum, shrink[r], sum);
    }
    if (OWN_VALUES > 4 && !rapt_any(moved)) return;
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        RAPT_EACH (i, OWN_VALUES * RAPT_LANE_COLUMNS) *score_at(w->out, r, i) *= shrink[r];
    }
}

#endif
