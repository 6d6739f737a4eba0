/* From products to scores: the hook, the band and dropout, a tile at a time. */
#ifndef RAPT_CPU_KERNELS_SCORE_H
#define RAPT_CPU_KERNELS_SCORE_H

#include "cpu/kernels/vector.h"

#define RAPT_HOOK_VECTORS
typedef vec rapt_real;
typedef ivec rapt_index;
#define rapt_real_of vec_splat
#define rapt_real_of_index(index) __builtin_convertvector(index, vec)
#define rapt_real_abs vec_abs
#define rapt_real_fma(a, b, c) ((vec)vec_fma(a, b, c))
#define rapt_real_product(a, b) ((a) * (b))

RAPT_INLINE vec rapt_real_of_head(const rapt_tensor *t, int batch, ivec head) {
    vec values;
    for (int i = 0; i < LANES; i++)
        values[i] = ((const float *)t->data)[rapt_row_offset(t, batch, 0, head[i])];
    return values;
}

/* Tasks flush subnormal results, so a huge cap has no inverse, and under it a small score's ratio
 * vanishes. The cap leaves such a score as it is. */
RAPT_INLINE vec rapt_real_cap(vec x, float cap, float rate, vec *squashed) {
    bool huge = cap > 0x1p64f;
    *squashed = vec_tanh(huge ? x / cap : x * rate);
    return huge ? vec_select(vec_abs(*squashed) < 0x1p-64f, x, *squashed * cap) : *squashed * cap;
}

#include "rules/hook.h"

#define HIDDEN vec_splat(-RAPT_INFINITY)

static void hide(float *row, const uint8_t *mask, int64_t step, int count) {
    int whole = step == 1 ? count / LANES * LANES : 0;
    for (int n = 0; n < whole; n += LANES)
        vec_store(row + n, vec_select(bits_from_u8(mask + n) == 0, HIDDEN, vec_load(row + n)));
    for (int n = whole; n < count; n++) row[n] = mask[n * step] ? row[n] : -RAPT_INFINITY;
}

RAPT_INLINE void take_steps(const rapt_tile *tile, const rapt_scoring *given, rapt_features steps) {
    const rapt_tile t = *tile;
    rapt_scoring how = *given;
    how.features = steps;
    how.transposed = false;
    const bool has_addend = steps & RAPT_FEATURE(BIAS) || t.addend;
    const ivec zeros = {0};
    ivec counting;
    for (int i = 0; i < LANES; i++) counting[i] = i;
    for (int lane = 0; lane < t.width; lane += LANES) {
        const int32_t *heads = t.lanes->head + t.lane, *rows = t.lanes->row + t.lane;
        rapt_hook_row row =
            t.one_row ? rapt_hook_row_of(&how, zeros + *heads, zeros + *rows, counting + lane)
                      : rapt_hook_row_of(&how, (ivec)vec_load(heads + lane),
                                         (ivec)vec_load(rows + lane), zeros);
        for (int key = 0; key < t.keys; key++) {
            int64_t at = key * t.pitch + lane;
            vec latent = steps & RAPT_FEATURE(QV) ? vec_load(t.latent + at) : (vec)zeros;
            vec addend = has_addend ? vec_load(t.addend + at) : (vec)zeros;
            rapt_score s =
                rapt_hook(&how, &row, t.column, key, vec_load(t.scores + at), latent, addend);
            if (has_addend) s.value = vec_select(addend == HIDDEN, HIDDEN, s.value);
            vec_store(t.scores + at, s.value);
            if (RAPT_HAS_DERIVATIVE(steps) && t.derivative)
                vec_store(t.derivative + at, s.derivative);
            if (RAPT_HAS_DERIVATIVE(steps) && t.bend) vec_store(t.bend + at, s.bend);
        }
    }
}

/* The commonest steps get a copy of the loop that asks nothing about the others. */
static void score(rapt_tile *tile, const rapt_scoring *how) {
    rapt_features steps = how->features & RAPT_STEP_FEATURES & ~RAPT_FEATURE(SCORE_MOD);
    switch (steps) {
    case 0:
        take_steps(tile, how, 0);
        break;
    case RAPT_FEATURE(BIAS):
        take_steps(tile, how, RAPT_FEATURE(BIAS));
        break;
    case RAPT_FEATURE(ALIBI):
        take_steps(tile, how, RAPT_FEATURE(ALIBI));
        break;
    case RAPT_FEATURE(SOFTCAP):
        take_steps(tile, how, RAPT_FEATURE(SOFTCAP));
        break;
    default:
        take_steps(tile, how, steps);
    }
    tile->scale = 1.0f;
}

static void clip(const rapt_tile *tile, int first_key, int end_key) {
    const rapt_tile t = *tile;
    for (int lane = 0; lane < t.width; lane += LANES) {
        ivec begin = (ivec)vec_load(t.lanes->begin + t.lane + lane);
        ivec length = (ivec)vec_load(t.lanes->end + t.lane + lane) - begin;
        length &= length > 0;
        bits into = (bits)(t.column + first_key - begin);
        for (int key = first_key; key < end_key; key++, into += 1) {
            float *at = t.scores + key * t.pitch + lane;
            vec_store(at, vec_select(into < (bits)length, vec_load(at), HIDDEN));
        }
    }
}

/* The distinct cells of a tile's rows: up to four lanes share each. */
typedef struct row_cells {
    uint32_t stream[4][RAPT_CPU_MAX_ROWS], cell[RAPT_CPU_MAX_ROWS];
    uint16_t of_lane[RAPT_CPU_MAX_ROWS];
    int count;
} row_cells;

static void find_cells(row_cells *cells, const rapt_tile *t, int row_position) {
    const int32_t *rows = t->lanes->row + t->lane;
    const int32_t *heads = t->lanes->head + t->lane;
    int count = 0;
    for (int i = 0; i < t->width; i++) {
        int row = row_position + rows[i];
        int back = row % 2 ? 1 : row & 8;
        int64_t twin = i - (int64_t)back * t->lanes->group;
        if (back && twin >= 0 && heads[twin] == heads[i] && rows[twin] == rows[i] - back) {
            cells->of_lane[i] = cells->of_lane[twin];
            continue;
        }
        for (int n = 0; n < 4; n++) cells->stream[n][count] = t->lanes->stream[n][t->lane + i];
        cells->cell[count] = rapt_dropout_cell_of(row);
        cells->of_lane[i] = (uint16_t)count++;
    }
    cells->count = count;
}

/* Each lane's result for one cell of columns. The compiler vectorises the rule itself. */
static void draw_cells(uint32_t *restrict by_lane, const row_cells *cells, int width,
                       uint32_t threshold, uint32_t column_cell) {
    uint32_t kept[RAPT_CPU_MAX_ROWS];
    for (int i = 0; i < cells->count; i++) {
        rapt_dropout dropout = {
            {{cells->stream[0][i], cells->stream[1][i], cells->stream[2][i], cells->stream[3][i]}},
            threshold};
        kept[i] = rapt_dropout_cell(&dropout, cells->cell[i], column_cell);
    }
    for (int i = 0; i < width; i++) by_lane[i] = kept[cells->of_lane[i]];
}

static void draw(const rapt_tile *tile, uint32_t threshold, int row_position, int key_position,
                 float gain) {
    const rapt_tile t = *tile;
    row_cells cells;
    find_cells(&cells, &t, row_position);
    uint32_t row_bits[RAPT_CPU_MAX_ROWS];
    for (int i = 0; i < t.width; i++) {
        int member = rapt_dropout_member(row_position + t.lanes->row[t.lane + i]);
        row_bits[i] = 1U << rapt_dropout_bit(member, 0);
    }
    /* Sixteen neighbouring columns share four cells. */
    uint32_t kept[4][RAPT_CPU_MAX_ROWS];
    uint32_t drawn[4] = {UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX};
    for (int key = 0; key < t.keys; key++) {
        int column = key_position + t.column + key;
        uint32_t cell = rapt_dropout_cell_of(column);
        if (drawn[cell % 4] != cell) draw_cells(kept[cell % 4], &cells, t.width, threshold, cell);
        drawn[cell % 4] = cell;
        int shift = rapt_dropout_bit(0, rapt_dropout_member(column)) - rapt_dropout_bit(0, 0);
        for (int lane = 0; lane < t.width; lane += LANES) {
            bits bit = (bits)vec_load(row_bits + lane) << shift;
            ivec keeps = ((bits)vec_load(kept[cell % 4] + lane) & bit) != 0;
            vec_store(t.kept + key * t.pitch + lane, (vec)(keeps & (ivec)vec_splat(gain)));
        }
    }
}

#endif
