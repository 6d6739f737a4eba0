/* Masks, score options and dropout on a warpgroup's tile of scores, in either orientation. */
#ifndef RAPT_HOPPER_SCORES_H
#define RAPT_HOPPER_SCORES_H

#include "gpu/families/hopper/device/tiles.h"
#include "gpu/persistent/device/scoring.h"
#include "rules/dropout.h"
#include "rules/softmax.h"

#define MOST_SCORES 128 /* of one thread, in the widest product */
#define HAS_DERIVATIVE RAPT_DEFINES_DERIVATIVE

/* Which scores a thread holds. Its own two rows are `rows`, and its registers run along columns
 * from `column`, the tile's first. When `transposed`, rows are keys and `band` is transposed. */
typedef struct score_place {
    rapt_band band;
    bool transposed;
    int rows[2], heads[2], column;
    int batch, row_start, column_start;
} score_place;

/* `staged` is the block's tile of (queries, keys), which has `queries` rows. */
RAPT_INLINE void read_staged_bias(float *bias, int count, bool transposed, int staged,
                                  int queries) {
    int lane = rapt_lane();
    RAPT_UNROLL
    for (int step = 0; step < count / 8; step++) {
        int offset = transposed
                         ? rapt_tile_offset(queries, 8 * (lane >> 4) + (lane & 7),
                                            2 * rapt_warp() + (lane >> 3 & 1)) +
                               16 * step * RAPT_PANEL_BYTES
                         : rapt_fragment_offset(queries, HOPPER_WARP_ROWS * rapt_warp(), step);
        uint32_t words[4];
        rapt_ldmatrix(words, staged + offset, transposed);
        RAPT_UNROLL
        for (int i = 0; i < 8; i++)
            bias[8 * step + i] = rapt_unpack(BIAS_TYPE, words[i / 2], i % 2);
    }
}

/* Where one of a thread's rows lies in a bias that is not staged. */
typedef struct bias_row {
    int64_t first, stride;
    int present; /* the columns that exist, from the thread's first */
} bias_row;

RAPT_INLINE bias_row bias_row_of(const rapt_tensor *bias, const score_place *at, int half) {
    int column = at->column + rapt_thread_column();
    int row_token = at->row_start + at->rows[half];
    int column_token = at->column_start + column;
    bias_row row = {rapt_offset(bias, at->batch, at->transposed ? column_token : row_token,
                                at->heads[half], at->transposed ? row_token : column_token),
                    bias->stride[at->transposed ? RAPT_TOKEN_AXIS : RAPT_LAST_AXIS],
                    at->rows[half] < at->band.rows ? at->band.columns - column : 0};
    return row;
}

RAPT_INLINE float gather_bias(const rapt_tensor *bias, bias_row row, int n) {
    return n < row.present ? rapt_read(bias->data, BIAS_TYPE, row.first + n * row.stride) : 0.0f;
}

/* Turns products into scores. `derivatives` may be null. */
RAPT_INLINE void take_steps(float *s, float *derivatives, int count, const rapt_problem *p,
                            float scale, const score_place *at, int staged, int staged_queries) {
    float staged_bias[MOST_SCORES];
    if (STAGED_BIAS) read_staged_bias(staged_bias, count, at->transposed, staged, staged_queries);
    const rapt_scoring how = {p,         RAPT_DEFINED_STEPS, scale,          0.0f,
                              at->batch, at->band.shift,     at->transposed, at->band.origin};
    RAPT_UNROLL
    for (int half = 0; half < 2; half++) {
        rapt_hook_row row =
            rapt_hook_row_of(&how, at->heads[half], at->rows[half], rapt_thread_column());
        bias_row biases = bias_row_of(&p->bias, at, half);
        RAPT_UNROLL
        for (int i = 0; i < count; i++) {
            if (rapt_sum_half(i) != half) continue;
            int n = rapt_sum_column(i);
            float bias = STAGED_BIAS ? staged_bias[i] : 0.0f;
            if (BIAS_TYPE && !STAGED_BIAS) bias = gather_bias(&p->bias, biases, n);
            rapt_score score = rapt_hook(&how, &row, at->column, n, s[i], 0.0f, bias);
            s[i] = score.value;
            if (derivatives) derivatives[i] = score.derivative;
        }
    }
}

/* Whether the boolean mask keeps the score behind bit n of a row's columns. */
RAPT_INLINE uint32_t mask_bit(const rapt_problem *p, const score_place *at, int row, int half,
                              int n) {
    int column = at->column + rapt_thread_column() + 8 * (n >> 1) + (n & 1);
    column = at->column_start + rapt_min(column, at->band.columns - 1);
    return rapt_mask_keeps(p, at->batch, at->heads[half], at->transposed ? column : row,
                           at->transposed ? row : column);
}

/* The bits that the block mask drops, of `count` from bit `first` of a row. It reads each block
 * once. */
RAPT_INLINE uint32_t blocked_bits(const rapt_problem *p, const score_place *at, int row, int half,
                                  int first, int count) {
    uint32_t width = at->transposed ? p->block_q : p->block_k, dropped = 0;
    int origin = at->column_start + at->column;
    int end = rapt_min(4 * (first + count), at->band.columns - at->column);
    RAPT_NO_UNROLL
    for (int column = 4 * first - (origin + 4 * first) % width; column < end; column += width) {
        int token = origin + column;
        if (!rapt_block_mask_keeps(p, at->batch, at->heads[half], at->transposed ? token : row,
                                   at->transposed ? row : token)) {
            dropped |= rapt_low_bits(rapt_columns_before(column + (int)width) - first) &
                       ~rapt_low_bits(rapt_columns_before(column) - first);
        }
    }
    return dropped;
}

/* Clears those of `bits`, which start at bit `first` of a row, that those two masks drop. */
RAPT_INLINE uint32_t keep_masked(uint32_t bits, int first, int count, const rapt_problem *p,
                                 const score_place *at, int half) {
    if (at->band.rows == 0 || at->band.columns == 0) return 0;
    int row = at->row_start + rapt_min(at->rows[half], at->band.rows - 1);
    if (p->mask.type) {
        uint32_t kept = 0;
        _Pragma("unroll 16") for (int n = 0; n < count; n++) {
            kept |= mask_bit(p, at, row, half, first + n) << n;
        }
        bits &= kept;
    }
    if (p->block_mask.type) bits &= ~blocked_bits(p, at, row, half, first, count);
    return bits;
}

/* What mask_mod keeps of each of a thread's rows, as mask_scores numbers the bits. */
typedef struct function_bits {
    uint32_t of[MOST_SCORES / 64][2];
} function_bits;

/* The bits of both rows for 32 columns from position `first`. Each lane works out the
 * terms of one column, and hands them to the lanes that hold it. */
RAPT_INLINE void ask_about_run(uint32_t kept[2], int shift, const rapt_problem *p,
                               const score_place *at, int first, bool aligned) {
#if RAPT_HAS_MASK_MOD
    rapt_point point = rapt_point_of(&at->band, at->batch, at->heads[0], 0, 0);
    point.key = first + rapt_lane();
    const rapt_terms own_terms = rapt_column_terms(p, point, at->transposed);
    RAPT_EACH (n, 8) {
        int column = rapt_thread_column() + 8 * (n >> 1) + (n & 1);
        rapt_terms terms = own_terms;
        RAPT_EACH (t, RAPT_MOST_TERMS) {
            if (t < terms.count) terms.of[t] = rapt_shuffle(terms.of[t], column);
        }
        RAPT_EACH (half, 2) {
            point = rapt_point_of(&at->band, at->batch, at->heads[0], at->rows[half], 0);
            point.key = aligned ? first | column : first + column;
            if (rapt_keeps_with(p, point, at->transposed, terms)) kept[half] |= 1U << (shift + n);
        }
    }
#endif
}

/* Ask before the scores' product: beside them it has too few registers to overlap its instructions.
 * A run of positions is usually aligned. Told so, the compiler reads a table of blocks once for it.
 */
RAPT_INLINE function_bits ask_mask_mod(int count, const rapt_problem *p, const score_place *at) {
    function_bits kept = {};
    int first = at->column + at->band.origin;
    RAPT_EACH (word, RAPT_HAS_MASK_MOD ? rapt_ceil_div(count, 64) : 0) {
        const int runs = rapt_min(rapt_ceil_div(count, 16) - 4 * word, 4);
        if (first % RAPT_LANES == 0) {
            RAPT_EACH (run, runs) {
                /* Else the compiler knows that the mask changes nothing, and drops it. */
                uint32_t start = first + RAPT_LANES * (4 * word + run);
                rapt_pin_words(&start, 1);
                ask_about_run(kept.of[word], 8 * run, p, at, (int)start & -RAPT_LANES, true);
            }
        } else {
            RAPT_NO_UNROLL
            for (int run = 0; run < runs; run++)
                ask_about_run(kept.of[word], 8 * run, p, at, first + RAPT_LANES * (4 * word + run),
                              false);
        }
        rapt_pin_words(kept.of[word], 2);
    }
    return kept;
}

/* Only forward's variants define it. */
#ifndef DRAFT_MASK
#define DRAFT_MASK 0
#endif

/* The same for the draft mask, which is read only at the drafts' columns. */
RAPT_INLINE uint32_t keep_drafts(uint32_t bits, int first, int count, const rapt_problem *p,
                                 const score_place *at, int half) {
    if (at->rows[half] >= at->band.rows) return bits;
    rapt_interval drafts = rapt_draft_columns(p, at->band.rows, at->band.columns);
    int begin = rapt_max(rapt_columns_before(drafts.begin - at->column) - first, 0);
    int end = rapt_min(rapt_columns_before(drafts.end - at->column) - first, count);
    _Pragma("unroll 4") for (int n = begin; n < end; n++) {
        int column = at->column + rapt_thread_column() + 8 * ((first + n) >> 1) + (n & 1);
        if (!rapt_draft_keeps(p, drafts, at->batch, at->row_start + at->rows[half], column))
            bits &= ~(1U << n);
    }
    return bits;
}

/* Puts `hidden` in place of each score that the band, or with `masks` a mask, hides. A row's
 * columns become the bits of a word, which the compiler moves to predicates seven at a time. */
RAPT_INLINE void mask_scores(float *s, int count, float hidden, const rapt_problem *p,
                             const score_place *at, bool masks, const function_bits *kept) {
    RAPT_UNROLL
    for (int half = 0; half < 2; half++) {
        rapt_interval seen = rapt_band_row(&at->band, at->rows[half]);
        /* A key that does not exist has no statistics to make its probabilities 0. */
        if (at->transposed && at->rows[half] >= at->band.rows) seen.end = 0;
        int begin = rapt_columns_before(seen.begin - at->column);
        int end = rapt_min(rapt_columns_before(seen.end - at->column), count / 2);
        RAPT_UNROLL
        for (int first = 0; first < count / 2; first += 32) {
            uint32_t bits = rapt_low_bits(end - first) & ~rapt_low_bits(begin - first);
            int width = rapt_min(32, count / 2 - first);
            if (MASKS && masks) bits = keep_masked(bits, first, width, p, at, half);
            if (RAPT_HAS_MASK_MOD && masks) bits &= kept->of[first / 32][half];
            if (DRAFT_MASK) bits = keep_drafts(bits, first, width, p, at, half);
            RAPT_UNROLL
            for (int n = first; n < first + width; n++) {
                int i = 4 * (n >> 1) + 2 * half + (n & 1);
                if (!(bits & 1U << (n - first))) s[i] = hidden;
            }
        }
    }
}

/* Dropout's choices for one 16x16 block of a tile are a word: bit 8 c + 7 - r is for the cell's
 * member (r, c). The words are shifted so that this thread's upper row is member 0 and its lower
 * one member 2, whether those are rows or columns of the cell. */
RAPT_INLINE int kept_bit(bool transposed, int i) {
    int own = 2 * rapt_sum_half(i);
    int other = (i >> 1 & 2) | (i & 1);
    return transposed ? rapt_dropout_bit(other, own) : rapt_dropout_bit(own, other);
}

/* `row` is the coordinate of the thread's upper row, and `column` that of the tile's first. */
RAPT_INLINE void draw_dropout(uint32_t *kept, int blocks, const rapt_dropout *d, bool transposed,
                              int row, int column) {
    int odd = rapt_lane() >> 2 & 1;
    int first = column + rapt_thread_column();
    if (((row - rapt_thread_row(0)) | column) & 15) {
        /* The tile's blocks are not the mapping's, so each score needs a cell of its own. */
        RAPT_UNROLL
        for (int block = 0; block < blocks; block++) {
            kept[block] = 0;
            RAPT_NO_UNROLL
            for (int i = 0; i < 8; i++) {
                int r = row + 8 * rapt_sum_half(i);
                int c = first + 16 * block + rapt_sum_column(i);
                uint32_t keeps = rapt_dropout_keeps(d, transposed ? c : r, transposed ? r : c);
                kept[block] |= keeps << kept_bit(transposed, i);
            }
        }
        return;
    }
    /* Lanes l and l ^ 4 share their cells, and each draws every other one. */
    uint32_t row_cell = rapt_dropout_cell_of(row);
    uint32_t first_cell = rapt_dropout_cell_of(first + 16 * odd);
    RAPT_UNROLL
    for (int block = 0; block < blocks; block += 2) {
        uint32_t cell = first_cell + 4 * block;
        uint32_t own =
            rapt_dropout_cell(d, transposed ? cell : row_cell, transposed ? row_cell : cell);
        uint32_t other = rapt_shuffle_xor(own, 4);
        kept[block] = odd ? (transposed ? other >> 8 : other << 1) : own;
        if (block + 1 < blocks) kept[block + 1] = odd ? (transposed ? own >> 8 : own << 1) : other;
    }
}

/* What multiplies the probability in register i to make dS. `gain` is dropout's. */
RAPT_INLINE float centred_dp(float dp, float minus_delta, float gain, const uint32_t *kept,
                             bool transposed, int i) {
    if (!DROPOUT) return dp + minus_delta;
    bool keeps = kept[i / 8] >> kept_bit(transposed, i) & 1;
    return rapt_fma(keeps ? dp : 0.0f, gain, minus_delta);
}

/* All ones in each half of a packed pair that dropout keeps. The pair is registers i and i + 1. */
RAPT_INLINE uint32_t kept_pair(const uint32_t *kept, bool transposed, int i) {
    int low = kept_bit(transposed, i);
    int high = kept_bit(transposed, i + 1);
    uint32_t signs = 0x11 * (8 + low / 8) + 0x1100 * (12 + high / 8);
    return rapt_permute(kept[i / 8] << (7 - low % 8), kept[i / 8] << (7 - high % 8), signs);
}

#endif
