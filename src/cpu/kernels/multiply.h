/* The product in vector registers: up to 6 rows of a, broadcast, by PANEL vectors of b. Each sum
 * runs along the depth in order, whatever the shape of its register tile. */
#ifndef RAPT_CPU_KERNELS_MULTIPLY_H
#define RAPT_CPU_KERNELS_MULTIPLY_H

#include "cpu/kernels/vector.h"

#define ROW_STEP 2
#define DEPTH_STEP PACK
#define TILE_SIZES .tile_rows = 64, .tile_keys = 64 * PACK, .backward_rows = 64, .backward_keys = 64
#define THREAD_HOOKS .enter = NULL, .leave = NULL

/* A burst of prefetches fills the core's miss buffers and stalls the product, so it asks for one
 * row at a time, this many steps of the depth apart. */
#define STEPS_PER_GRANT 16

#if PACK == 1
#define vec_dot vec_fma
#endif

RAPT_INLINE void multiply_registers(const rapt_product *p, int row, int column, int height,
                                    int width) {
    const bool turned = PACK == 1 && p->a_turned;
    const int64_t a_pitch = turned ? 1 : p->a.pitch;
    const int64_t a_step = turned ? p->a.pitch : 1;
    const float *a = p->a.at + row * a_pitch;
    const float *b = p->b.at + column;
    const int64_t b_pitch = p->b.pitch;
    vec sums[6][PANEL];
    UNROLLED (int i = 0; i < height; i++) {
        UNROLLED (int j = 0; j < width; j++) sums[i][j] = (vec){0};
    }
    for (int left = p->depth; left > 0; left -= STEPS_PER_GRANT) {
        grant(p->wishes, 1);
        const float *end = a + rapt_min(left, STEPS_PER_GRANT) * a_step;
        do {
            vec across[PANEL];
            UNROLLED (int j = 0; j < width; j++) across[j] = vec_load(b + j * LANES);
            UNROLLED (int i = 0; i < height; i++) {
                vec word = vec_splat(a[i * a_pitch]);
                UNROLLED (int j = 0; j < width; j++)
                    sums[i][j] = vec_dot(word, across[j], sums[i][j]);
            }
            b += b_pitch;
            a += a_step;
        } while (a != end);
    }

    rapt_matrix c = rapt_matrix_at(p->c, row, column);
    if (PACK == 1 && p->decay) {
        vec decay[PANEL];
        UNROLLED (int j = 0; j < width; j++) decay[j] = vec_load(p->decay + column + j * LANES);
        UNROLLED (int i = 0; i < height; i++, c.at += c.pitch) {
            UNROLLED (int j = 0; j < width; j++) {
                float *at = c.at + j * LANES;
                vec_store(at, vec_fma(vec_load(at), decay[j], sums[i][j]));
            }
        }
        return;
    }
    bool adding = p->add;
    UNROLLED (int i = 0; i < height; i++, c.at += c.pitch) {
        UNROLLED (int j = 0; j < width; j++) {
            float *at = c.at + j * LANES;
            vec_store(at, adding ? vec_load(at) + sums[i][j] : sums[i][j]);
        }
    }
}

RAPT_INLINE void multiply_panel(const rapt_product *p, int column, int width) {
    /* Two tiles of 4 rows keep the multipliers busier than one of 6 and one of 2. */
    int row = 0;
    for (; p->rows - row >= 6 && p->rows - row != 8; row += 6)
        multiply_registers(p, row, column, 6, width);
    for (; p->rows - row >= 4; row += 4) multiply_registers(p, row, column, 4, width);
    if (row < p->rows) multiply_registers(p, row, column, 2, width);
}

static void multiply(const rapt_product *p) {
    int column = 0;
    for (; p->columns - column >= PANEL * LANES; column += PANEL * LANES)
        multiply_panel(p, column, PANEL);
    if (PANEL > 2 && p->columns - column >= 2 * LANES) {
        multiply_panel(p, column, 2);
        column += 2 * LANES;
    }
    if (column < p->columns) multiply_panel(p, column, 1);
}

#endif
