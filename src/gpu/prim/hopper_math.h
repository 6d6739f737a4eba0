/* Hopper's warpgroup matrix products, and the arithmetic that goes between them.
 *
 * Register i of a sum, in lane l of a warpgroup's warp w, holds row 16 w + l / 4 + 8 (i / 2 % 2)
 * and column 8 (i / 4) + 2 (l % 4) + i % 2. */
#ifndef RAPT_PRIM_HOPPER_MATH_H
#define RAPT_PRIM_HOPPER_MATH_H

#include "gpu/prim/hopper.h"

#ifndef RAPT_EMULATED
#include "gpu/prim/wgmma_generated.h"
#endif

/* Which of its thread's two rows a register holds, and its column less the thread's first. */
RAPT_INLINE int rapt_sum_half(int i) {
    return i >> 1 & 1;
}

RAPT_INLINE int rapt_sum_column(int i) {
    return 8 * (i >> 2) + (i & 1);
}

RAPT_INLINE int rapt_thread_row(int half) {
    return 16 * (rapt_warp() & 3) + (rapt_lane() >> 2) + 8 * half;
}

RAPT_INLINE int rapt_thread_column(void) {
    return 2 * (rapt_lane() & 3);
}

/* How many of this thread's columns in a row come before the tile's column `bound`. */
RAPT_INLINE int rapt_columns_before(int bound) {
    return 2 * (bound >> 3) + rapt_clamp((bound & 7) - rapt_thread_column(), 0, 2);
}

/* The part of a matrix descriptor that varies. Adding n moves it on by 16 n bytes. */
typedef uint32_t rapt_operand;

/* A tile whose panels have `rows` rows. `offset` may point at any eighth row of it. */
RAPT_INLINE rapt_operand rapt_operand_at(int offset, int rows) {
    uint32_t base = (rapt_shared_address(0) & 0x3ffff) >> 4;
    rapt_operand operand = base + ((uint32_t)offset >> 4) + (rows * RAPT_PANEL_BYTES >> 4 << 16);
    /* Else every step's descriptor is hoisted out of the loop, and registers run out. */
    asm volatile("" : "+r"(operand));
    return operand;
}

/* The same, but a product across the rows goes on `bytes` past the start of the next panel. */
RAPT_INLINE rapt_operand rapt_operand_skipping(rapt_operand operand, int bytes) {
    return operand + ((uint32_t)bytes >> 4 << 16);
}

/* Step `step` of a product that sums along the tile's rows (32 bytes of each), or across them (16
 * rows), for which the operand is transposed. */
RAPT_INLINE uint64_t rapt_descriptor(rapt_operand operand, int rows, int step, bool across) {
    int bytes = across ? step * 16 * RAPT_PANEL_BYTES
                       : (step >> 2) * rows * RAPT_PANEL_BYTES + (step & 3) * 32;
    return 0x4000004000000000ULL | (uint32_t)(operand + (bytes >> 4));
}

/* Starts sum (+)= a b as a group. `a` is in registers, and the 16-bit `b` has a row for each of its
 * columns. */
template <int ELEMENT, int COUNT>
RAPT_INLINE void rapt_multiply_across(float (&sum)[COUNT], const uint32_t *a, rapt_operand b,
                                      int steps, bool add) {
    rapt_products_begin();
    RAPT_UNROLL
    for (int step = 0; step < steps; step++) {
        rapt_wgmma<ELEMENT, 0, 1>(sum, a + 4 * step, rapt_descriptor(b, 0, step, true),
                                  add || step > 0);
    }
    rapt_products_commit();
}

/* As rapt_thread_row, but it takes no register between uses. */
RAPT_INLINE int rapt_row_anew(int half) {
    uint32_t thread = rapt_thread_anew();
    return (int)(16 * (thread / RAPT_LANES & 3) + (thread % RAPT_LANES >> 2)) + 8 * half;
}

/* This lane's offset, for ldmatrix or stmatrix, of the 16 rows by 32 bytes that are step `step`
 * of a warp's rows. `first_row` is a multiple of 8. */
RAPT_INLINE int rapt_lane_fragment_offset(int lane, int rows, int first_row, int step) {
    int swizzled = (lane & 15) * RAPT_PANEL_BYTES + 16 * ((lane >> 4 ^ lane) & 7);
    return ((step >> 2) * rows + first_row) * RAPT_PANEL_BYTES + (swizzled ^ 32 * (step & 3));
}

RAPT_INLINE int rapt_fragment_offset(int rows, int first_row, int step) {
    return rapt_lane_fragment_offset(rapt_lane(), rows, first_row, step);
}

/* One instruction on Hopper, which has none for three floats. */
RAPT_INLINE int rapt_max3(int a, int b, int c) {
    return max(max(a, b), c);
}

#endif
