/* From a tile of products q.k to its scores, for either orientation: which tiles to visit, staging
 * a tile's bias, masks and dropout cells in shared memory, and applying them. */
#ifndef RAPT_PORTABLE_SCORES_H
#define RAPT_PORTABLE_SCORES_H

#include "gpu/families/portable/device/config.h"
#include "rules/hook.h"

#define STEPS (RAPT_DEFINED_STEPS | (LATENT ? RAPT_FEATURE(QV) : 0))

/* A tile of scores. Its first row is the work's. */
typedef struct step {
    int head;     /* of the queries */
    int column;   /* the first, within its sequence */
    bool partial; /* the boolean or block mask may hide some of it */
} step;

/* The band with the block's rows as its rows, and what those rows see. */
typedef struct sight {
    rapt_band band;
    rapt_interval any, all;
} sight;

RAPT_INLINE int first_query(const work *w, step at) {
    return KEY_ROWS ? at.column : w->row;
}

RAPT_INLINE int first_key(const work *w, step at) {
    return KEY_ROWS ? w->row : at.column;
}

RAPT_INLINE sight sight_of(const rapt_problem *p, const work *w) {
    sight s;
    s.band = rapt_band_of(p, w->queries, w->keys);
    if (REGULAR) s.band.chunk = 0;
    if (KEY_ROWS) s.band = rapt_band_transposed(s.band);
    s.any = rapt_band_any(&s.band, w->row, TILE_ROWS);
    s.all = rapt_band_all(&s.band, w->row, TILE_ROWS);
    if (s.any.end <= s.any.begin) s.any.begin = s.any.end = 0;
    /* Backward must mask rows outside the sequence too: their probabilities could overflow. */
    if (D_OUT_TYPE && (w->row < 0 || w->row + TILE_ROWS > s.band.rows)) s.all.end = 0;
    return s;
}

typedef struct coordinates {
    work w;
    sight seen;
} coordinates;

/* A copy in shared memory, valid after the next barrier. The compiler reads it again after each,
 * and so cannot spend registers on all that it would otherwise work out ahead of a loop. */
RAPT_INLINE const coordinates *park(const work *w, const sight *seen) {
    coordinates *parked = (coordinates *)rapt_shared(shared_map().parked);
    if (rapt_thread() == 0) {
        parked->w = *w;
        parked->seen = *seen;
    }
    return parked;
}

/* The columns that a row sees. */
typedef struct __attribute__((aligned(8), may_alias)) shown_run {
    int first;
    uint32_t count;
} shown_run;

/* Few tiles need the band, so it waits in shared memory. It is there after a barrier. */
RAPT_INLINE void stage_intervals(const work *w, const sight *seen) {
    RAPT_EACH (pass, rapt_ceil_div(TILE_ROWS, THREADS)) {
        int i = pass * THREADS + rapt_thread();
        if (i >= TILE_ROWS) continue;
        rapt_interval shown = rapt_band_row(&seen->band, w->row + i);
        bool real = (uint32_t)(w->row + i) < (uint32_t)seen->band.rows;
        shown_run run = {shown.begin, real ? (uint32_t)rapt_max(shown.end - shown.begin, 0) : 0};
        ((shown_run *)rapt_shared(shared_map().intervals))[i] = run;
    }
}

/* Only forward has drafts. */
RAPT_INLINE bool meets_drafts(const rapt_problem *p, const work *w, step at) {
    rapt_interval drafts = rapt_draft_columns(p, w->queries.length, w->keys.length);
    return !D_OUT_TYPE && p->draft_mask.type &&
           rapt_interval_meets(drafts, first_key(w, at), TILE_KEYS);
}

RAPT_INLINE int tile_kind(const rapt_portable_arguments *a, const work *w, step at) {
    const rapt_problem *p = &a->problem;
    int hides = meets_drafts(p, w, at) ? RAPT_TILE_HIDES : 0;
    if (!D_OUT_TYPE && !RAPT_HAS_MASK_MOD && !p->mask.type && !p->block_mask.type)
        return RAPT_TILE_KEEPS | hides;
    return hides | rapt_tile_kind(&a->tile_map, w->batch, at.head,
                                  w->queries.start + first_query(w, at), TILE_QUERIES,
                                  w->keys.start + first_key(w, at), TILE_KEYS);
}

/* The first tile from `at` on, `stride` columns apart, that the masks do not wholly hide. Its
 * column is `end` or more if there is none. Each lane looks at one tile. */
RAPT_INLINE step skip_hidden(const rapt_portable_arguments *a, const work *w, step at, int stride,
                             int end) {
    if (!MASKED) return at;
    while (at.column < end) {
        int tiles = rapt_min(rapt_ceil_div(end - at.column, stride), RAPT_LANES);
        int kind = 0;
        if (rapt_lane() < tiles) {
            step probe = {at.head, at.column + rapt_lane() * stride, false};
            kind = tile_kind(a, w, probe);
        }
        uint64_t shown = rapt_ballot(kind & RAPT_TILE_KEEPS);
        if (shown) {
            at.column += rapt_lowest_bit(shown) * stride;
            at.partial = rapt_shuffle(kind, rapt_lowest_bit(shown)) & RAPT_TILE_HIDES;
            break;
        }
        at.column += tiles * stride;
    }
    return at;
}

RAPT_INLINE bool inside(rapt_span span, int index) {
    return (uint32_t)index < (uint32_t)span.length;
}

/* Copies a tile of a (batch, query, head, key) tensor. Past the sequences' ends it leaves zeros or
 * the tensor's own values, which the band then hides. */
RAPT_INLINE void stage_array(const rapt_problem *p, const work *w, step at, const rapt_tensor *t,
                             int size, int base) {
    int query = first_query(w, at);
    int key = first_key(w, at);
    int key_token = w->keys.start + key;
    int pitch = RAPT_ARRAY_PITCH(TILE_KEYS, size);
    int64_t stride = t->stride[RAPT_TOKEN_AXIS] * size;
    const char *origin =
        (const char *)t->data +
        rapt_offset(t, w->batch, w->queries.start + query, at.head, key_token) * size;
    if (t->stride[RAPT_LAST_AXIS] == 1 && ((uint64_t)origin | (uint64_t)stride) % 16 == 0 &&
        key_token + TILE_KEYS <= p->len_k) {
        uint32_t pieces = TILE_KEYS * size / 16;
        RAPT_EACH (pass, rapt_ceil_div(TILE_QUERIES * pieces, THREADS)) {
            uint32_t i = pass * THREADS + (uint32_t)rapt_thread();
            int row = (int)(i / pieces);
            int byte = (int)(i % pieces * 16);
            if (TILE_QUERIES * pieces % THREADS && row >= TILE_QUERIES) continue;
            rapt_copy_async(base + row * pitch + byte, origin + (row * stride + byte),
                            inside(w->queries, query + row));
        }
        return;
    }
    RAPT_UNROLL_BY_4
    for (uint32_t i = rapt_thread(); i < (uint32_t)(TILE_QUERIES * TILE_KEYS); i += THREADS) {
        int row = (int)(i / TILE_KEYS);
        int column = (int)(i % TILE_KEYS);
        bool present = inside(w->queries, query + row) && inside(w->keys, key + column);
        const char *from = origin + (row * stride + column * t->stride[RAPT_LAST_AXIS] * size);
        void *to = rapt_shared(base + row * pitch + column * size);
        if (size == 1) *(uint8_t *)to = present ? *(const uint8_t *)from : 0;
        if (size == 2) *(uint16_t *)to = present ? *(const uint16_t *)from : 0;
        if (size == 4) *(float *)to = present ? *(const float *)from : 0.0f;
    }
}

RAPT_INLINE void stage_masks(const rapt_problem *p, const work *w, step at, int base) {
    bool drafts = meets_drafts(p, w, at);
    if (!p->block_mask.type && !drafts) {
        stage_array(p, w, at, &p->mask, 1, base);
        return;
    }
    RAPT_NO_UNROLL
    for (int i = rapt_thread(); i < TILE_QUERIES * TILE_KEYS; i += THREADS) {
        int query = first_query(w, at) + i / TILE_KEYS;
        int key = first_key(w, at) + i % TILE_KEYS;
        *(uint8_t *)rapt_shared(base + i / TILE_KEYS * RAPT_ARRAY_PITCH(TILE_KEYS, 1) +
                                i % TILE_KEYS) =
            inside(w->queries, query) && inside(w->keys, key) &&
            rapt_masks_keep(p, w->batch, at.head, w->queries.start + query, w->keys.start + key) &&
            (!drafts ||
             rapt_draft_keeps(p, rapt_draft_columns(p, w->queries.length, w->keys.length), w->batch,
                              w->queries.start + query, key));
    }
}

/* Cells start from the block of 16 that holds the tile's first coordinate on each side. */
RAPT_INLINE void stage_dropout(const rapt_problem *p, const work *w, step at, int base) {
    rapt_dropout stream = rapt_dropout_of(p, w->batch, at.head);
    int query = w->queries.position + first_query(w, at);
    int key = w->keys.position + first_key(w, at);
    uint32_t rows = RAPT_CELLS(TILE_QUERIES) - (query & 15 ? 0 : 4);
    uint32_t columns = RAPT_CELLS(TILE_KEYS);
    RAPT_NO_UNROLL
    for (uint32_t i = rapt_thread(); i < rows * columns; i += THREADS) {
        uint32_t row_cell = (uint32_t)(query >> 4) * 4 + i / columns;
        uint32_t column_cell = (uint32_t)(key >> 4) * 4 + i % columns;
        *(uint32_t *)rapt_shared(base + 4 * (int)i) =
            rapt_dropout_cell(&stream, row_cell, column_cell);
    }
}

RAPT_INLINE void stage_bias(const rapt_problem *p, const work *w, step at, int stage) {
    if (BIAS_TYPE)
        stage_array(p, w, at, &p->bias, rapt_type_size(BIAS_TYPE), shared_map().bias + stage);
}

/* Whether a tile's masks are read from memory. mask_mod is asked in registers. */
RAPT_INLINE bool stages_masks(const rapt_problem *p, const work *w, step at) {
    return MASKED && at.partial &&
           (!RAPT_HAS_FUNCTIONS || p->mask.type || p->block_mask.type || meets_drafts(p, w, at));
}

/* `stage` is the byte offset of the stage's buffers. They are complete after await_loads. */
RAPT_INLINE void stage_filters(const rapt_problem *p, const work *w, step at, int stage) {
    if (stages_masks(p, w, at)) stage_masks(p, w, at, shared_map().mask + stage);
    if (DROPOUT) stage_dropout(p, w, at, shared_map().cells + stage);
}

/* Sets to zero what dropout drops. */
RAPT_INLINE void drop(rapt_sum *values, const work *w, step at, int stage) {
    const uint32_t *cells = (const uint32_t *)rapt_shared(shared_map().cells + stage);
    int query_shift = (w->queries.position + first_query(w, at)) & 15;
    int key_shift = (w->keys.position + first_key(w, at)) & 15;
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        RAPT_EACH (c, RAPT_LANE_COLUMNS) {
            int query = query_shift + own_query(r, c);
            int key = key_shift + own_key(r, c);
            const uint32_t *cell = cells + rapt_dropout_cell_of(query) * RAPT_CELLS(TILE_KEYS) +
                                   rapt_dropout_cell_of(key);
            uint32_t bit =
                1U << rapt_dropout_bit(rapt_dropout_member(query), rapt_dropout_member(key));
            RAPT_EACH (block, SCORE_BLOCKS) {
                int down = KEY_ROWS ? block % COLUMN_BLOCKS : block / COLUMN_BLOCKS;
                int along = KEY_ROWS ? block / COLUMN_BLOCKS : block % COLUMN_BLOCKS;
                if (!(cell[4 * (down * RAPT_CELLS(TILE_KEYS) + along)] & bit))
                    values[block].at[r][c] = 0.0f;
            }
        }
    }
}

/* Turns products into scores, and returns what they have yet to be multiplied by. A lone scale can
 * wait for the exponential, unless it would turn the maximum and the mask round. `latent` holds
 * qv.v, and `derivatives` may be null. With TANGENT the scores' bends follow their derivatives. */
RAPT_INLINE float take_steps(const rapt_problem *p, rapt_features steps, const work *w,
                             const sight *seen, step at, int stage, float scale, rapt_sum *s,
                             rapt_sum *latent, rapt_sum *derivatives) {
    if (!STEPS && PARTS == 1 && scale > 0.0f && scale < 1e30f) return scale;
    float latent_scale =
        LATENT ? rapt_latent_scale(p, w->batch, at.head / rapt_group_size(p)) : 0.0f;
    const rapt_scoring how = {p,
                              steps,
                              scale,
                              latent_scale,
                              w->batch,
                              seen->band.shift,
                              KEY_ROWS != 0,
                              seen->band.origin};
    RAPT_EACH (y, OWN_ROWS) {
        rapt_hook_row row = rapt_hook_row_of(&how, at.head, w->row + own_row(y), own_column(0));
        RAPT_EACH (x, OWN_COLUMNS) {
            int biases = shared_map().bias + stage +
                         own_query(y, x) * RAPT_ARRAY_PITCH(TILE_KEYS, rapt_type_size(BIAS_TYPE));
            float bias =
                BIAS_TYPE ? rapt_read(rapt_shared(biases), BIAS_TYPE, own_key(y, x)) : 0.0f;
            rapt_score made = rapt_hook(&how, &row, at.column, column_step(x), *score(s, y, x),
                                        LATENT ? *score(latent, y, x) : 0.0f, bias);
            *score(s, y, x) = made.value;
            if (derivatives) *score(derivatives, y, x) = made.derivative;
            if (derivatives && TANGENT) *score(derivatives + SCORE_BLOCKS, y, x) = made.bend;
        }
    }
    return 1.0f;
}

/* Sets to -inf what the band and the masks hide. */
RAPT_INLINE void hide_scores(const rapt_problem *p, const work *w, const sight *seen, step at,
                             int stage, rapt_sum *s) {
    if (!rapt_interval_covers(seen->all, at.column, TILE_COLUMNS)) {
        const shown_run *runs = (const shown_run *)rapt_shared(shared_map().intervals);
        RAPT_EACH (y, OWN_ROWS) {
            shown_run run = runs[own_row(y)];
            int first = at.column + own_column(0) - run.first;
            RAPT_EACH (x, OWN_COLUMNS) {
                if ((uint32_t)(first + column_step(x)) >= run.count)
                    *score(s, y, x) = -RAPT_INFINITY;
            }
        }
    }
    if (RAPT_HAS_MASK_MOD && at.partial) {
        RAPT_EACH (y, OWN_ROWS) {
            RAPT_EACH (x, OWN_COLUMNS) {
                rapt_point point = rapt_point_of(&seen->band, w->batch, at.head,
                                                 w->row + own_row(y), at.column + own_column(x));
                if (!rapt_function_keeps(p, rapt_point_turned(point, KEY_ROWS)))
                    *score(s, y, x) = -RAPT_INFINITY;
            }
        }
    }
    if (stages_masks(p, w, at)) {
        const uint8_t *keeps = (const uint8_t *)rapt_shared(shared_map().mask + stage);
        RAPT_EACH (y, OWN_ROWS) {
            RAPT_EACH (x, OWN_COLUMNS) {
                if (!keeps[own_query(y, x) * RAPT_ARRAY_PITCH(TILE_KEYS, 1) + own_key(y, x)])
                    *score(s, y, x) = -RAPT_INFINITY;
            }
        }
    }
}

#endif
