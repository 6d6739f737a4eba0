/* Blackwell's tensor memory and the products that work in it.
 *
 * Tensor memory has 128 lanes by 512 columns of 32 bits, and an address is lane << 16 | column.
 * Warp w reaches only the 32 lanes from 32 (w % 4), one for each of its threads. A product has 128
 * rows: element (m, n) of its fp32 sum is lane m of column n. Its first operand may lie there too,
 * with the elements of a row packed in order. Every tile in shared memory has 128 rows. */
#ifndef RAPT_PRIM_TCGEN05_H
#define RAPT_PRIM_TCGEN05_H

#include "gpu/prim/hopper.h"

#define RAPT_TMEM_LANES 128
#define RAPT_TMEM_COLUMNS 512
#define RAPT_TMEM_LOAD_COLUMNS 32

/* One product instruction sums over this much of each operand's row. */
#define RAPT_TMEM_DEPTH_BYTES 32

/* Two numbers that one instruction works on. */
typedef struct rapt_pair {
    float x, y;
} rapt_pair;

#ifdef RAPT_EMULATED
#include "emulator/tcgen05.h"
#else
#include "gpu/prim/tcgen05_ptx.h"
#endif

RAPT_INLINE rapt_pair rapt_twice(float x) {
    return rapt_pair{x, x};
}

/* Moves an address in lane 0 to the lanes that this warp reaches. */
RAPT_INLINE uint32_t rapt_tmem_own(uint32_t address) {
    return address + ((uint32_t)rapt_uniform(rapt_warp()) % 4 * RAPT_LANES << 16);
}

/* Fills x[0] to x[count - 1], once rapt_tmem_await_loads has returned. */
RAPT_INLINE void rapt_tmem_load(float *x, int count, uint32_t address) {
    RAPT_EACH (n, count / RAPT_TMEM_LOAD_COLUMNS)
        rapt_tmem_load32(x + n * RAPT_TMEM_LOAD_COLUMNS, address + n * RAPT_TMEM_LOAD_COLUMNS);
}

/* An operand in shared memory. The product sums along its rows, or else `across` them. */
typedef struct rapt_tmem_tile {
    int offset;
    bool across;
} rapt_tmem_tile;

/* The matrix descriptor of a product's instruction number `step`. */
RAPT_INLINE uint64_t rapt_tmem_descriptor(int type, rapt_tmem_tile tile, int step) {
    const uint32_t panel = RAPT_TMEM_LANES * RAPT_PANEL_BYTES, eight_rows = 8 * RAPT_PANEL_BYTES;
    const uint32_t version = 1, swizzle_128 = 2;
    uint32_t passed = tile.across
                          ? step * RAPT_TMEM_DEPTH_BYTES / rapt_type_size(type) * RAPT_PANEL_BYTES
                          : step / 4 * panel + step % 4 * RAPT_TMEM_DEPTH_BYTES;
    uint32_t start = ((rapt_shared_address(tile.offset) & 0x3ffff) >> 4) + (passed >> 4);
    uint32_t leading = tile.across ? panel >> 4 : 1;
    return (uint64_t)(eight_rows >> 4 | version << 14 | swizzle_128 << 29) << 32 |
           (start + (leading << 16));
}

/* The instruction descriptor of a product whose sum is `width` columns wide. */
RAPT_INLINE uint32_t rapt_tmem_instruction(int type, int width, bool a_across, bool b_across) {
    const uint32_t fp32_sum = 1, format = type == RAPT_BF16;
    return fp32_sum << 4 | format << 7 | format << 10 | (uint32_t)a_across << 15 |
           (uint32_t)b_across << 16 | width >> 3 << 17 | RAPT_TMEM_LANES >> 4 << 24;
}

/* One thread starts sum (+)= a b over `depth` elements. */
RAPT_INLINE void rapt_tmem_multiply(int type, uint32_t sum, int width, rapt_tmem_tile a,
                                    rapt_tmem_tile b, int depth, bool add) {
    RAPT_EACH (step, depth * rapt_type_size(type) / RAPT_TMEM_DEPTH_BYTES) {
        rapt_tmem_mma(type == RAPT_E4M3, sum, rapt_tmem_descriptor(type, a, step),
                      rapt_tmem_descriptor(type, b, step),
                      rapt_tmem_instruction(type, width, a.across, b.across), add || step > 0);
    }
}

/* The same for the elements from `first` to `end`, where those of `a` are in tensor memory. */
RAPT_INLINE void rapt_tmem_multiply_held(int type, uint32_t sum, int width, uint32_t a,
                                         rapt_tmem_tile b, int first, int end, bool add) {
    const int step_elements = RAPT_TMEM_DEPTH_BYTES / rapt_type_size(type);
    RAPT_EACH (n, (end - first) / step_elements) {
        rapt_tmem_mma_held(type == RAPT_E4M3, sum, a + n * RAPT_TMEM_DEPTH_BYTES / 4,
                           rapt_tmem_descriptor(type, b, first / step_elements + n),
                           rapt_tmem_instruction(type, width, false, b.across), add || n > 0);
    }
}

/* 2^x for x under 128, with multiply-adds alone. Its relative error is under 3e-6. As rapt_exp2, it
 * is exact at whole numbers, gives 0 for -inf and keeps a NaN. */
RAPT_INLINE rapt_pair rapt_polynomial_exp2(rapt_pair x) {
    /* Adding this rounds to a whole number, and leaves a float's exponent field in the low bits. */
    const float rounder = 0x1.8p23f + 127.0f;
    x = rapt_pair{rapt_at_least(x.x, -127.0f), rapt_at_least(x.y, -127.0f)};
    rapt_pair rounded = rapt_pair_sum(x, rapt_twice(rounder));
    rapt_pair minus_whole = rapt_pair_fma(rounded, rapt_twice(-1.0f), rapt_twice(rounder));
    rapt_pair rest = rapt_pair_sum(x, minus_whole);
    rapt_pair y = rapt_pair_fma(rest, rapt_twice(0.00958285294f), rapt_twice(0.0559064262f));
    y = rapt_pair_fma(y, rest, rapt_twice(0.240240991f));
    y = rapt_pair_fma(y, rest, rapt_twice(0.693124175f));
    y = rapt_pair_fma(y, rest, rapt_twice(1.0f));
    return rapt_pair_product(y, rapt_pair{rapt_bits_float(rapt_float_bits(rounded.x) << 23),
                                          rapt_bits_float(rapt_float_bits(rounded.y) << 23)});
}

#endif
