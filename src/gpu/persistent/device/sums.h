/* Moving a warpgroup's operands and sums between registers, shared memory and tensors. */
#ifndef RAPT_PERSISTENT_SUMS_H
#define RAPT_PERSISTENT_SUMS_H

#include "gpu/persistent/device/boxes.h"
#include "gpu/prim/hopper_math.h"

/* A warp's 16 rows, as the first operand of `steps` product steps. */
RAPT_INLINE void read_fragments(uint32_t *words, int tile, int rows, int first_row, int steps) {
    RAPT_UNROLL
    for (int step = 0; step < steps; step++) {
        rapt_ldmatrix(words + 4 * step, tile + rapt_fragment_offset(rows, first_row, step), false);
    }
}

RAPT_INLINE void pack_pairs(uint32_t *words, const float *x, int count, int type) {
    RAPT_UNROLL
    for (int i = 0; i < count / 2; i++) words[i] = rapt_pack(type, x[2 * i], x[2 * i + 1]);
}

RAPT_INLINE void scale_rows(float *x, int count, const float factor[2]) {
    RAPT_UNROLL
    for (int i = 0; i < count; i++) x[i] *= factor[rapt_sum_half(i)];
}

/* Puts a warp's 16 rows of a sum, in a 16-bit type, in its rows of a tile of `rows` rows. */
RAPT_INLINE void stage_rows(const float *sum, int dim, int type, int staging, int rows) {
    RAPT_UNROLL
    for (int step = 0; step < rapt_ceil_div(dim, 16); step++) {
        uint32_t words[4] = {0, 0, 0, 0};
        pack_pairs(words, sum + 8 * step, rapt_min(8, dim / 2 - 8 * step), type);
        rapt_stmatrix(staging + rapt_fragment_offset(rows, 0, step), words, false);
    }
}

/* The same, and then writes them to a tensor. */
RAPT_INLINE void store_staged(const float *sum, int dim, int type, int staging, int rows,
                              const tensor_map *map, rapt_corner corner) {
    stage_rows(sum, dim, type, staging, rows);
    rapt_publish_shared();
    rapt_warp_barrier();
    if (!rapt_elect()) return;
    RAPT_UNROLL
    for (int panel = 0; panel < shared_panels(dim, 2); panel++) {
        rapt_box_store(map, corner, staging + panel * rows * RAPT_PANEL_BYTES);
        corner.at[0] += RAPT_PANEL_BYTES / 2;
    }
    rapt_stores_commit();
}

/* Writes one of a thread's two rows straight from registers: its first `width` columns, which are
 * a multiple of 8, or 0 if the row does not exist. All lanes take part. */
RAPT_INLINE void store_row(const float *sum, int dim, int half, int type, void *data, int64_t row,
                           int width) {
    int lane = (int)(rapt_thread_anew() % RAPT_LANES);
    if (type == RAPT_F32) {
        float *to = (float *)data + row + 2 * (lane & 3);
        RAPT_UNROLL
        for (int column = 0; column < dim; column += 8) {
            const float *x = sum + column / 2 + 2 * half;
            rapt_bytes8 pair = {{rapt_float_bits(x[0]), rapt_float_bits(x[1])}};
            if (column < width) *(rapt_bytes8 *)(to + column) = pair;
        }
        return;
    }
    /* Neighbouring lanes trade words, so that four lanes fill a whole 32-byte sector. */
    bool odd = lane & 1;
    int first = 8 * odd + 2 * (lane & 2);
    uint16_t *to = (uint16_t *)data + row + first;
    RAPT_UNROLL
    for (int column = 0; column < dim; column += 16) {
        const float *x = sum + column / 2 + 2 * half;
        uint32_t low = rapt_pack(type, x[0], x[1]);
        uint32_t high = column + 8 < dim ? rapt_pack(type, x[4], x[5]) : 0;
        uint32_t traded = rapt_shuffle_xor(odd ? low : high, 1);
        rapt_bytes8 four = {{odd ? traded : low, odd ? high : traded}};
        if (column < width - first) *(rapt_bytes8 *)(to + column) = four;
    }
}

/* Scales a warpgroup's sum and writes its first `rows` rows, as `type` or as the tensor's fp32. */
RAPT_INLINE void store_rows(float *sum, int dim, float factor, const rapt_tensor *to, int type,
                            int64_t first, int rows, int width) {
    const float factors[2] = {factor, factor};
    scale_rows(sum, dim / 2, factors);
    RAPT_UNROLL
    for (int half = 0; half < 2; half++) {
        int row = rapt_row_anew(half);
        store_row(sum, dim, half, to->type == RAPT_F32 ? RAPT_F32 : type, to->data,
                  first + row * to->stride[RAPT_TOKEN_AXIS], row < rows ? width : 0);
    }
}

#endif
