/* Between callers' rows, of any type and stride, and the kernels' own layouts. */
#ifndef RAPT_CPU_KERNELS_CONVERT_H
#define RAPT_CPU_KERNELS_CONVERT_H

#include "cpu/kernels/vector.h"

/* By way of fp16, whose bits hold the same number times a power of two, subnormal or not. */
RAPT_INLINE vec vec_from_fp8(const uint8_t *from, rapt_type type) {
    halves half = halves_from_i8(from) << 7 & 0xbfff;
    if (type == RAPT_E4M3) {
        half |= (half + 0x80) & 0x4000; /* all ones is NaN */
    } else {
        half |= (halves)(half == 0x8000);
    }
    uint16_t stored[LANES];
    memcpy(stored, &half, sizeof half);
    return vec_from_f16(stored) * (type == RAPT_E4M3 ? 256.0f : 128.0f);
}

/* Elements `first` to `first + LANES` of a contiguous row. */
RAPT_INLINE vec vec_read(const void *row, rapt_type type, int64_t first) {
    if (type == RAPT_F32) return vec_load((const float *)row + first);
    if (type == RAPT_BF16) return (vec)(bits_from_u16((const uint16_t *)row + first) << 16);
    if (type == RAPT_F16) return vec_from_f16((const uint16_t *)row + first);
    return vec_from_fp8((const uint8_t *)row + first, type);
}

RAPT_INLINE void vec_write(void *row, rapt_type type, int64_t first, vec x) {
    if (type == RAPT_F32) {
        vec_store((float *)row + first, x);
    } else if (type == RAPT_F16) {
        vec_to_f16((uint16_t *)row + first, x);
    } else {
        bits rounded = ((bits)x + 0x7fff + ((bits)x >> 16 & 1)) >> 16;
        ivec nan = (ivec)vec_abs(x) > 0x7f800000;
        bits_to_u16((uint16_t *)row + first, rounded | ((bits)nan & 0x7fff));
    }
}

RAPT_INLINE void copy_elements(void *to, int64_t to_step, const void *from, int64_t from_step,
                               int count, int size) {
    for (int i = 0; i < count; i++) {
        char *target = (char *)to + i * to_step * size;
        const char *source = (const char *)from + i * from_step * size;
        if (size == 4) memcpy(target, source, 4);
        if (size == 2) memcpy(target, source, 2);
        if (size == 1) *target = *source;
    }
}

/* vec_read for any stride, with zeros past `dim` and for a null row. */
static vec vec_gather(const void *row, rapt_type type, int64_t step, int first, int dim) {
    vec piece = {0};
    if (!row || first >= dim) return piece;
    int size = rapt_type_size(type);
    copy_elements(&piece, 1, (const char *)row + first * step * size, step,
                  rapt_min(dim - first, LANES), size);
    union {
        vec whole;
        uint16_t halves[2 * LANES];
    } packed = {piece};
    return vec_read(packed.halves, type, 0);
}

/* How many of a row's first elements can be read `count` at a time. */
RAPT_INLINE int whole_part(const void *row, int64_t step, int dim, int count) {
    return row && step == 1 ? dim / count * count : 0;
}

static void widen(float *to, const void *from, rapt_type type, int64_t step, int dim) {
    int whole = whole_part(from, step, dim, LANES);
    for (int d = 0; d < whole; d += LANES) vec_store(to + d, vec_read(from, type, d));
    for (int d = whole; d < dim; d += LANES)
        vec_store(to + d, vec_gather(from, type, step, d, dim));
}

/* A gain of 1 is no multiplication, which would flush subnormals on their way into a cache. */
static void narrow(void *to, rapt_type type, int64_t step, const float *from, int dim, float gain) {
    int whole = rapt_is_fp8(type) ? 0 : whole_part(to, step, dim, LANES);
    for (int d = 0; d < whole; d += LANES)
        vec_write(to, type, d, gain == 1.0f ? vec_load(from + d) : vec_load(from + d) * gain);
    for (int d = whole; d < dim; d++)
        rapt_put(to, type, d * step, gain == 1.0f ? from[d] : from[d] * gain);
}

#if PACK == 1
/* The fewer instructions a row takes, the more rows' cache misses overlap. */
static void stage(rapt_matrix to, const rapt_rows *given) {
    const rapt_rows rows = *given;
    const bool copies = rows.type == RAPT_F32 && rows.step == 1 && rows.dim % (2 * LANES) == 0;
    for (int r = 0; r < rows.count; r++, to.at += to.pitch) {
        const float *row = rows.at[r];
        if (!copies || !row) {
            widen(to.at, row, rows.type, rows.step, rows.dim);
            continue;
        }
        for (int64_t d = 0; d < rows.dim; d += 2 * LANES) {
            vec_store(to.at + d, vec_load(row + d));
            vec_store(to.at + d + LANES, vec_load(row + d + LANES));
        }
    }
}

static void stage_across(rapt_matrix to, const rapt_rows *rows) {
    stage(to, rows);
}
#else
RAPT_INLINE vec row_piece(const rapt_rows *rows, const void *row, int first) {
    if (first + LANES <= whole_part(row, rows->step, rows->dim, LANES))
        return vec_read(row, rows->type, first);
    return vec_gather(row, rows->type, rows->step, first, rows->dim);
}

static void stage(rapt_matrix to, const rapt_rows *given) {
    const rapt_rows rows = *given;
    for (int r = 0; r < rows.count; r++, to.at += to.pitch) {
        const uint16_t *row = rows.at[r];
        int whole = rows.type == RAPT_BF16 ? whole_part(row, rows.step, rows.dim, 2 * LANES) : 0;
        for (int d = 0; d < whole; d += 2 * LANES) vec_store(to.at + d / 2, vec_load(row + d));
        for (int d = whole; d < rows.dim; d += 2 * LANES) {
            vec_store_halves(to.at + d / 2, to.at + (d + LANES) / 2, row_piece(&rows, row, d),
                             row_piece(&rows, row, d + LANES));
        }
    }
}

static void stage_across(rapt_matrix to, const rapt_rows *given) {
    const rapt_rows rows = *given;
    for (int r = 0; r < rows.count; r += 2, to.at += to.pitch) {
        const uint16_t *low = rows.at[r];
        const uint16_t *high = rows.at[r + 1];
        int whole =
            rows.type == RAPT_BF16 && low ? whole_part(high, rows.step, rows.dim, LANES) : 0;
        for (int d = 0; d < whole; d += LANES)
            vec_store(to.at + d, (vec)(bits_from_u16(low + d) | bits_from_u16(high + d) << 16));
        for (int d = whole; d < rows.dim; d += LANES)
            vec_store(to.at + d, vec_pair(row_piece(&rows, low, d), row_piece(&rows, high, d)));
    }
}
#endif

static void transpose(rapt_matrix to, rapt_matrix from, int rows, int columns) {
    for (int r = 0; r < rows; r += LANES) {
        for (int c = 0; c < columns; c += LANES) {
            vec square[LANES];
            const float *source = rapt_matrix_at(from, r, c).at;
            float *target = rapt_matrix_at(to, c, r).at;
            UNROLLED (int i = 0; i < LANES; i++) square[i] = vec_load(source + i * from.pitch);
            vec_transpose(square);
            UNROLLED (int i = 0; i < LANES; i++) vec_store(target + i * to.pitch, square[i]);
        }
    }
}

static void add(float *to, const float *from, int64_t count, float gain) {
    for (int64_t i = 0; i < count; i += LANES)
        vec_store(to + i, vec_fma(vec_load(from + i), vec_splat(gain), vec_load(to + i)));
}

static float dot(const float *a, const float *b, int count) {
    vec sum = {0};
    for (int i = 0; i < count; i += LANES) sum = vec_fma(vec_load(a + i), vec_load(b + i), sum);
    return vec_sum(sum);
}

#endif
