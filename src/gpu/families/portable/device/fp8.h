/* Forward's two products on fp8 instructions, which take bytes for numbers of FP8_TYPE.
 *
 * A panel keeps the bytes, two to a column, and V's is transposed so that its rows run along the
 * keys. Tensors of the other format keep theirs too, because a
 * finite byte has twice the value in e4m3 that it has in e4m3fnuz. Only three bytes need more:
 *
 *   bytes        e4m3   e4m3fnuz   on e4m3fnuz instructions   on e4m3 instructions
 *   0x80         -0     NaN        becomes 0x00               becomes 0xff
 *   0x7f, 0xff   NaN    240, -240  become 0x80                are halved, and taken twice
 *
 * The second halves lie in a second plane, which is multiplied only if it holds any. */
#ifndef RAPT_PORTABLE_FP8_H
#define RAPT_PORTABLE_FP8_H

#include "gpu/families/portable/device/product.h"

#define FP8_PLANES RAPT_FP8_PLANES(Q_TYPE, FP8_TYPE)

/* A tensor's number over what the instructions take it for. */
#define FP8_FACTOR (!FP8_TYPE || Q_TYPE == FP8_TYPE ? 1.0f : Q_TYPE == RAPT_E4M3 ? 2.0f : 0.5f)

/* A row's weights are lifted so that its strongest is this, which both formats hold exactly. */
#define TOP_WEIGHT 224.0f

typedef enum input { QUERIES, KEYS, VALUES } input;

RAPT_INLINE panel input_panel(int base, int tokens, int dims, input which) {
    if (!FP8_TYPE) return panel_of(base, tokens, dims);
    return which == VALUES ? panel_of(base, dims, tokens / 2) : panel_of(base, tokens, dims / 2);
}

/* Each byte's top bit, moved to all its lower ones. */
RAPT_INLINE uint32_t below(uint32_t tops) {
    return tops - (tops >> 7);
}

/* Four of a tensor's bytes, as the instructions must have them in a plane. */
RAPT_INLINE uint32_t crossed(uint32_t bytes, int plane_index) {
    if (Q_TYPE == FP8_TYPE) return bytes;
    uint32_t magnitudes = bytes & 0x7f7f7f7fU;
    uint32_t nonzero = (magnitudes + 0x7f7f7f7fU) & 0x80808080U;
    uint32_t full = (magnitudes + 0x01010101U) & 0x80808080U;
    if (Q_TYPE == RAPT_E4M3) return (magnitudes ^ below(full)) | (bytes & nonzero) | full;
    uint32_t halved = bytes ^ full >> 4;
    if (plane_index) return halved & (full | below(full));
    return halved | below(bytes & ~nonzero & 0x80808080U);
}

/* Eight dims of a token, with zeros outside the sequence and the head dim. */
RAPT_INLINE rapt_bytes8 load_bytes(const rapt_problem *p, const source *from, int token, int dim) {
    bool present = has_row(from, token);
    const uint8_t *row = (const uint8_t *)from->origin + row_offset(p, from, token, &present);
    rapt_bytes8 bytes = {{0, 0}};
    if (WIDE_IN || rapt_is_wide(from->tensor, from->dim)) {
        if (present && dim < from->dim) bytes = *(const rapt_bytes8 *)(row + dim);
        return bytes;
    }
    uint64_t all = 0;
    RAPT_NO_UNROLL
    for (int e = 0; present && e < rapt_min(8, from->dim - dim); e++)
        all |= (uint64_t)row[(dim + e) * from->tensor->stride[RAPT_LAST_AXIS]] << 8 * e;
    RAPT_EACH (w, 2) bytes.word[w] = (uint32_t)(all >> 32 * w);
    return bytes;
}

/* Puts four bytes in each plane, and returns what the second got. */
RAPT_INLINE uint32_t put_bytes(panel to, int row, int byte, uint32_t bytes) {
    RAPT_EACH (index, FP8_PLANES) {
        *(uint32_t *)rapt_shared(rapt_tile_at(plane(to, index), row, byte / 2)) =
            crossed(bytes, index);
    }
    return FP8_PLANES > 1 ? crossed(bytes, 1) : 0;
}

RAPT_INLINE uint32_t load_rows(const rapt_problem *p, panel to, const source *from, int first) {
    uint32_t pieces = to.width / 4, second_plane = 0;
    RAPT_EACH (pass, rapt_ceil_div(to.rows * pieces, THREADS)) {
        uint32_t i = pass * THREADS + rapt_thread_anew();
        int row = (int)(i / pieces), dim = (int)(i % pieces * 8);
        if (to.rows * pieces % THREADS && row >= to.rows) continue;
        rapt_bytes8 bytes = load_bytes(p, from, first + row, dim);
        RAPT_EACH (w, 2) second_plane |= put_bytes(to, row, dim + 4 * w, bytes.word[w]);
    }
    return second_plane;
}

/* A thread turns four keys by eight dims round. Neighbours take other keys, and so other banks. */
RAPT_INLINE uint32_t load_transposed(const rapt_problem *p, panel to, const source *from, int first,
                                     int first_dim) {
    uint32_t runs = to.width / 2, second_plane = 0;
    RAPT_EACH (pass, rapt_ceil_div(to.rows / 8 * runs, THREADS)) {
        uint32_t i = pass * THREADS + rapt_thread_anew();
        int dim = (int)(i / runs * 8), key = (int)(i % runs * 4);
        if (to.rows / 8 * runs % THREADS && dim >= to.rows) continue;
        rapt_bytes8 read[4];
        RAPT_EACH (n, 4) read[n] = load_bytes(p, from, first + key + n, first_dim + dim);
        RAPT_EACH (e, 8) {
            uint32_t bytes = 0;
            RAPT_EACH (n, 4) bytes |= (read[n].word[e / 4] >> 8 * (e % 4) & 0xff) << 8 * n;
            second_plane |= put_bytes(to, dim + e, (key & ~31) + rapt_fp8_place(key & 31), bytes);
        }
    }
    return second_plane;
}

/* Whether a warp put anything in a panel's second plane. */
RAPT_INLINE uint8_t *second_plane_mark(input which, int warp) {
    return (uint8_t *)rapt_shared(shared_map().marks + (int)which * WARPS + warp);
}

/* load_panel, for a panel that input_panel made. Only V may start past the first dim. */
RAPT_INLINE void load_input(const rapt_problem *p, panel to, const source *from, int first,
                            int first_dim, input which) {
    if (!FP8_TYPE) {
        load_panel(p, to, from, first, first_dim);
        return;
    }
    uint32_t second_plane = which == VALUES ? load_transposed(p, to, from, first, first_dim)
                                            : load_rows(p, to, from, first);
    if (FP8_PLANES == 1) return;
    bool marked = rapt_any(second_plane != 0);
    if (rapt_lane() == 0) *second_plane_mark(which, rapt_warp()) = marked;
}

RAPT_INLINE int planes_in_use(input which) {
    if (FP8_PLANES == 1) return 1;
    return 1 + rapt_any(*second_plane_mark(which, rapt_lane() % WARPS) != 0);
}

/* Adds the products of the warp's rows with all of a panel's. `left` is row-major, with an operand
 * for each 32 of the summed axis. */
RAPT_INLINE void multiply_planes(rapt_sum *sums, const rapt_operand *left, panel right,
                                 input which) {
    RAPT_ASSUME(!FP8_TYPE || FP8_TYPE == RAPT_MATRIX_FP8, "the card multiplies this type");
    int depth = right.width / 16, wide = rapt_wide_steps(FP8_TYPE);
    int planes = planes_in_use(which);
    RAPT_NO_UNROLL
    for (int index = 0; index < planes; index++) {
        RAPT_EACH (group, rapt_ceil_div(depth, wide)) {
            int first = group * wide, steps = rapt_min(wide, depth - first);
            RAPT_EACH (j, right.rows / 16) {
                rapt_operand b[RAPT_MOST_STEPS];
                RAPT_EACH (n, steps)
                    b[n] = rapt_load_b(plane(right, index), 16 * j, 16 * (first + n));
                RAPT_EACH (i, ROW_BLOCKS) {
                    rapt_multiply_steps(FP8_TYPE, &sums[i * (right.rows / 16) + j],
                                        &left[i * depth + first], b, steps);
                }
            }
        }
    }
}

/* Adds Q K^T, over FP8_FACTOR squared. */
RAPT_INLINE void add_fp8_dots(rapt_sum *dots, panel queries, panel keys) {
    int planes = planes_in_use(QUERIES);
    RAPT_NO_UNROLL
    for (int index = 0; index < planes; index++) {
        rapt_operand rows[FP8_TYPE ? ROW_BLOCKS * (DIM_QK / 32) : 1];
        RAPT_EACH (i, ROW_BLOCKS * (DIM_QK / 32)) {
            rows[i] = rapt_load_a(plane(queries, index), warp_row() + i / (queries.width / 16) * 16,
                                  i % (queries.width / 16) * 16);
        }
        multiply_planes(dots, rows, keys, KEYS);
    }
}

/* fp8 has too little range for one reference to serve a whole row. So a row's weights and sums
 * carry a factor, which puts a step's strongest weight at TOP_WEIGHT and so keeps it exact. */
typedef struct lift {
    float factor;
    float reference; /* the row's, when the factor was set */
} lift;

/* The factor lasts until a stronger weight comes, or a step whose weights are all far fainter. It
 * is bounded, to keep the sums inside fp32. */
RAPT_INLINE void lift_row(lift *l, float reference, rapt_sum *out, rapt_sum *weights, int y) {
    float top = 0.0f;
    RAPT_EACH (x, OWN_COLUMNS) top = rapt_maximum(top, *score(weights, y, x));
    top = rapt_row_max(top);
    float lifted = top * l->factor;
    bool lasts = top == 0.0f || (reference == l->reference && lifted <= TOP_WEIGHT + 1.0f &&
                                 lifted >= TOP_WEIGHT / 32.0f);
    if (rapt_any(!lasts)) {
        lift next = {rapt_divide(TOP_WEIGHT, rapt_maximum(top, 0x1p-50f)), reference};
        if (lasts) next = *l;
        scale_row(out, SLICE_V / 16, y, rapt_divide(next.factor, l->factor));
        *l = next;
    }
    scale_row(weights, COLUMN_BLOCKS, y, l->factor);
}

/* Adds the lifted weights times V, over FP8_FACTOR. */
RAPT_INLINE void add_fp8_values(rapt_sum *out, const rapt_sum *weights, panel values) {
    RAPT_ASSUME(!FP8_TYPE || COLUMN_BLOCKS % 2 == 0, "a product takes 32 keys");
    rapt_operand rounded[(SCORE_BLOCKS + 1) / 2];
    RAPT_EACH (i, SCORE_BLOCKS / 2) rounded[i] = rapt_sums_as_fp8(&weights[2 * i]);
    multiply_planes(out, rounded, values, VALUES);
}

#endif
