/* What follows from a decode kernel's defines: each warp's part, and the tiles in shared memory.
 *
 * Q_TYPE, KV_TYPE, OUT_TYPE; DIM_QK and DIM_V, padded; ROW_WARPS, SIDE_WARPS, TILE_K and STAGES;
 * BLOCKS on a processor; V_IN_K, when v is the front of k; LATENT, for qv; SOFTCAP, ALIBI,
 * BIAS_TYPE, MASK, BLOCK_MASK, DRAFT_MASK and TOKEN_DESCALES. The kernel's own file sets
 * GROUPED. */
#ifndef RAPT_KERNELS_DECODE_SHAPE_H
#define RAPT_KERNELS_DECODE_SHAPE_H

#include "gpu/families/decode/device/arguments.h"
#include "gpu/prim/fragment.h"

#define THREADS (ROW_WARPS * SIDE_WARPS * RAPT_LANES)
#define TILE_ROWS (16 * ROW_WARPS)
#define FP8_CACHE (KV_TYPE == RAPT_E4M3 || KV_TYPE == RAPT_E4M3_FNUZ)
#define MATH_TYPE (Q_TYPE == RAPT_BF16 ? RAPT_BF16 : RAPT_F16)

/* The cache's numbers in one 16-bit column of a tile. */
#define PACKING (FP8_CACHE ? 2 : 1)

/* Counts of 16x16 fragments. Structs have room for the most, so that the emulator can compile the
 * kernel once for all variants. */
#define KEY_FRAGMENTS (TILE_K / 16)
#define OWN_KEYS ((KEY_FRAGMENTS + SIDE_WARPS - 1) / SIDE_WARPS)
#define OWN_VALUES ((DIM_V / 16 / PACKING + SIDE_WARPS - 1) / SIDE_WARPS * PACKING)
enum { MOST_KEYS = RAPT_DECODE_MOST_TILE_K / 16, MOST_VALUES = RAPT_DECODE_WARP_COLUMNS / 16 };

RAPT_INLINE int warp_row(void) {
    return (int)((uint32_t)rapt_warp() % ROW_WARPS * 16);
}

RAPT_INLINE int warp_side(void) {
    return SIDE_WARPS == 1 ? 0 : (int)((uint32_t)rapt_warp() / ROW_WARPS);
}

/* Where a warp's fragments start, among a tile's keys and among the value columns. */
RAPT_INLINE int own_key(int fragment) {
    return 16 * (warp_side() * OWN_KEYS + fragment);
}

RAPT_INLINE int own_value(int fragment) {
    return 16 * (warp_side() * OWN_VALUES + fragment);
}

RAPT_INLINE rapt_decode_map shared_map(void) {
    rapt_decode_shape shape = {DIM_QK, DIM_V,   ROW_WARPS, SIDE_WARPS, TILE_K,
                               STAGES, PACKING, V_IN_K,    LATENT,     GROUPED};
    return rapt_decode_map_of(shape);
}

RAPT_INLINE rapt_tile query_tile(void) {
    return rapt_tile_of(0, DIM_QK);
}

RAPT_INLINE rapt_tile latent_query_tile(void) {
    return rapt_tile_of(shared_map().qv, DIM_V);
}

RAPT_INLINE rapt_tile key_tile(int stage) {
    return rapt_tile_of(shared_map().ring + stage * shared_map().stage_bytes, DIM_QK / PACKING);
}

RAPT_INLINE rapt_tile value_tile(int stage) {
    if (V_IN_K) return key_tile(stage);
    return rapt_tile_of(key_tile(stage).base + shared_map().stage_v, DIM_V / PACKING);
}

#endif
