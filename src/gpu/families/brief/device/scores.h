/* What both passes do with a tile: wait for it, make a warp's scores, and store its results.
 * Include the products first. */
#ifndef RAPT_BRIEF_SCORES_H
#define RAPT_BRIEF_SCORES_H

/* This fuses the scale with the bias. Without a cap, it leaves nothing to the caller. */
#define RAPT_HOOK_THRIFTY (BIAS_TYPE && !SOFTCAP)

#include "gpu/families/brief/device/tiles.h"
#include "rules/hook.h"
#include "rules/softmax.h"

/* Every tile that the block has started to copy has arrived, and all else is done with. */
RAPT_INLINE void await_tiles(void) {
    rapt_copy_commit();
    rapt_copy_wait(0);
    publish();
    rapt_barrier();
}

/* A warp's 16 rows leave in whole lines, through rows of a tile that it is done with. */
RAPT_INLINE void store_rows(region to, const rapt_sum *sums, rapt_tile through, int row) {
    rapt_warp_barrier();
    RAPT_EACH (j, DIM_BLOCKS) store_block(TYPE, through, row, 16 * j, &sums[j]);
    rapt_warp_barrier();
    mover m = mover_of(to, (uint32_t)rapt_lane());
    int at_once = RAPT_LANES / ROW_LANES;
    RAPT_EACH (pass, 16 / at_once) {
        int down = pass * at_once;
        RAPT_EACH (line, rapt_ceil_div(DIM, 64)) {
            if (!has_piece(to, m, down, 64 * line)) continue;
            int from =
                rapt_tile_near(through, row + (down & ~7), 64 * line, m.row + (down & 7), m.column);
            *(rapt_bytes16 *)piece_at(to, m, down, 64 * line) =
                *(const rapt_bytes16 *)rapt_shared(from);
        }
    }
}

/* Where a warp's scores start. `step` numbers their bias in shared memory. */
typedef struct corner {
    int batch, head, query, key, step;
} corner;

RAPT_INLINE rapt_tile bias_tile(int step, int low) {
    rapt_brief_map map = shared_map();
    return rapt_tile_of(map.bias + step * map.bias_step + low * map.score_tile, TILE_KEYS);
}

RAPT_INLINE void load_wide_bias(const rapt_brief_arguments *a, corner at) {
    region from = region_of(&a->bias, at.batch, at.head, at.query);
    int row = rapt_lane() / 2, column = rapt_lane() % 2 * 8;
    mover m = mover_at(from, row, at.key + column);
    RAPT_EACH (i, KEY_BLOCKS) {
        rapt_copy_async(rapt_tile_near(bias_tile(at.step, 0), 16 * own_warp(), 16 * i, row, column),
                        piece_at(from, m, 0, 16 * i), has_piece(from, m, 0, 16 * i));
    }
}

RAPT_INLINE void load_any_bias(const rapt_problem *p, corner at) {
    int size = rapt_type_size(BIAS_TYPE);
    RAPT_EACH (pass, rapt_ceil_div(TILE_KEYS, RAPT_LANES)) {
        int column = pass * RAPT_LANES + rapt_lane();
        if (column >= TILE_KEYS) continue;
        int rows = at.key + column < p->len_k ? (int)p->len_q - at.query : 0;
        const char *from =
            (const char *)p->bias.data +
            size * rapt_offset(&p->bias, at.batch, at.query, at.head, at.key + column);
        uint32_t bits[16];
        RAPT_EACH (row, 16) {
            bits[row] = row >= rows ? 0
                        : size == 4 ? *(const uint32_t *)from
                                    : *(const uint16_t *)from;
            from += size * p->bias.stride[RAPT_TOKEN_AXIS];
        }
        RAPT_EACH (row, 16) {
            RAPT_EACH (low, size / 2) {
                int to = rapt_tile_near(bias_tile(at.step, low), 16 * own_warp() + (row & 8), 0,
                                        row & 7, column);
                *(uint16_t *)rapt_shared(to) =
                    (uint16_t)(bits[row] >> (BIAS_TYPE == RAPT_F32 && !low ? 16 : 0));
            }
        }
    }
}

/* Copies the warp's own rows of the bias. They are there after await_tiles. */
RAPT_INLINE void keep_bias(const rapt_brief_arguments *a, corner at) {
    rapt_warp_barrier();
    if (BIAS_TYPE != RAPT_F32 && a->bias.data) {
        load_wide_bias(a, at);
    } else {
        load_any_bias(&a->problem, at);
    }
}

RAPT_INLINE rapt_sum kept_bias(int step, int block) {
    rapt_sum bias = rapt_zero_sum();
    if (!BIAS_TYPE) return bias;
    rapt_operand high = rapt_load_a(bias_tile(step, 0), 16 * own_warp(), 16 * block), low = high;
    if (BIAS_TYPE == RAPT_F32) low = rapt_load_a(bias_tile(step, 1), 16 * own_warp(), 16 * block);
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        RAPT_EACH (c, RAPT_LANE_COLUMNS) {
            uint32_t upper = rapt_a_word(&high, r, c), lower = rapt_a_word(&low, r, c);
            uint32_t joined =
                c % 2 ? (upper & 0xffff0000U) | lower >> 16 : upper << 16 | (lower & 0xffffU);
            bias.at[r][c] = BIAS_TYPE == RAPT_F32 ? rapt_bits_float(joined)
                                                  : rapt_unpack(BIAS_TYPE, upper, c % 2);
        }
    }
    return bias;
}

/* Backward gives rows past the end a probability of 0 by their statistics, unless their scores may
 * be NaN where no real row's are. */
#define HIDES_SPARE_ROWS (BACKWARD && (BANDED || SCORE_MOD))

/* The band, and what a warp's rows see of it. */
typedef struct sight {
    rapt_band band;
    rapt_interval all;
    int first[RAPT_LANE_ROWS];
    uint32_t count[RAPT_LANE_ROWS];
} sight;

RAPT_INLINE sight sight_of(const rapt_problem *p, int query) {
    rapt_span queries = {0, (int)p->len_q, (int)p->queries.position};
    rapt_span keys = {0, (int)p->len_k, (int)p->keys.position};
    sight seen;
    seen.band = rapt_band_of(p, queries, keys);
    seen.band.chunk = 0;
    rapt_interval every = {0, keys.length};
    seen.all = BANDED ? rapt_band_all(&seen.band, query, 16) : every;
    if (HIDES_SPARE_ROWS && query + 16 > queries.length) seen.all.end = 0;
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        rapt_interval shown = BANDED ? rapt_band_row(&seen.band, query + rapt_row(r)) : every;
        bool real = !HIDES_SPARE_ROWS || query + rapt_row(r) < queries.length;
        seen.first[r] = shown.begin - rapt_lane_column();
        seen.count[r] = real ? (uint32_t)rapt_max(shown.end - shown.begin, 0) : 0;
    }
    return seen;
}

RAPT_INLINE void hide_block(const sight *seen, int key, rapt_sum *s) {
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        RAPT_EACH (c, RAPT_LANE_COLUMNS) {
            int column = key - seen->first[r] + rapt_column_step(c);
            if ((uint32_t)column >= seen->count[r]) s->at[r][c] = -RAPT_INFINITY;
        }
    }
}

/* Sets to -inf what the band hides of a tile that starts at `key`: often only the last keys. */
RAPT_INLINE void hide_scores(const sight *seen, int key, rapt_sum *s) {
    if (BACKWARD && KEY_TILES > 1 && rapt_interval_covers(seen->all, key, TILE_KEYS)) return;
    hide_block(seen, key + TILE_KEYS - 16, &s[KEY_BLOCKS - 1]);
    if (rapt_interval_covers(seen->all, key, TILE_KEYS - 16)) return;
    RAPT_EACH (i, KEY_BLOCKS - 1) hide_block(seen, key + 16 * i, &s[i]);
}

/* The usual mask hides padded keys, and is the same for every query. Each lane reads some of the
 * tile's row of it ahead of time. */
typedef struct key_mask {
    uint32_t kept[RAPT_BRIEF_MOST_KEY_BLOCKS / 2];
} key_mask;

RAPT_INLINE key_mask read_key_mask(const rapt_problem *p, corner at) {
    key_mask mask = {{0}};
    RAPT_EACH (word, MASKS == RAPT_BRIEF_MASKS_KEYS ? rapt_ceil_div(KEY_BLOCKS, 2) : 0) {
        int key = rapt_min(at.key + 32 * word + rapt_lane(), (int)p->len_k - 1);
        int64_t offset = rapt_offset(&p->mask, at.batch, 0, at.head, key);
        mask.kept[word] = ((const uint8_t *)p->mask.data)[offset];
    }
    return mask;
}

RAPT_INLINE void mask_scores(const rapt_problem *p, corner at, const key_mask *mask, rapt_sum *s) {
    RAPT_EACH (i, MASKS ? KEY_BLOCKS : 0) {
        uint32_t keys = 0;
        if (MASKS == RAPT_BRIEF_MASKS_KEYS)
            keys = (uint32_t)rapt_ballot(mask->kept[i / 2]) >> rapt_lane_column();
        RAPT_EACH (r, RAPT_LANE_ROWS) {
            int query = rapt_min(at.query + rapt_row(r), (int)p->len_q - 1);
            RAPT_EACH (c, RAPT_LANE_COLUMNS) {
                int key = rapt_min(at.key + 16 * i + rapt_column(c), (int)p->len_k - 1);
                bool kept = MASKS == RAPT_BRIEF_MASKS_KEYS
                                ? keys >> (i % 2 * 16 + rapt_column_step(c)) & 1
                                : rapt_mask_keeps(p, at.batch, at.head, query, key);
                if (!kept) s[i].at[r][c] = -RAPT_INFINITY;
            }
        }
    }
}

/* `held` gets the warp's queries, and must stay as it is until await_products. */
RAPT_INLINE void start_products(rapt_sum *products, rapt_operand *held, rapt_tile q, rapt_tile k) {
    hold_rows(held, q);
    RAPT_EACH (i, KEY_BLOCKS / AT_ONCE) multiply_rows(products + i, held, k, i);
}

/* Turns products into scores, with no branch. Those that the mask hides are -inf, but the band is
 * left to hide_scores. `derivatives` may be null. */
RAPT_INLINE void make_scores(const rapt_problem *p, const sight *seen, corner at,
                             const key_mask *mask, rapt_sum *s, rapt_sum *derivatives) {
    const rapt_scoring how = {p,        RAPT_DEFINED_STEPS, p->scale, 0.0f,
                              at.batch, seen->band.shift,   false,    seen->band.origin};
    rapt_hook_row rows[RAPT_LANE_ROWS];
    RAPT_EACH (r, RAPT_LANE_ROWS)
        rows[r] = rapt_hook_row_of(&how, at.head, at.query + rapt_row(r), rapt_lane_column());
    RAPT_EACH (i, KEY_BLOCKS) {
        rapt_sum bias = kept_bias(at.step, i);
        RAPT_EACH (r, RAPT_LANE_ROWS) {
            RAPT_EACH (c, RAPT_LANE_COLUMNS) {
                rapt_score made = rapt_hook(&how, &rows[r], at.key, 16 * i + rapt_column_step(c),
                                            s[i].at[r][c], 0.0f, bias.at[r][c]);
                s[i].at[r][c] = made.value;
                if (derivatives) derivatives[i].at[r][c] = made.derivative;
            }
        }
    }
    mask_scores(p, at, mask, s);
}

#endif
