/* Hopper's barriers and tensor memory accelerator (TMA). Places in shared memory are
 * offsets into the block's dynamic shared memory. */
#ifndef RAPT_PRIM_HOPPER_H
#define RAPT_PRIM_HOPPER_H

#include "gpu/prim/device.h"

#define RAPT_GROUP_THREADS 128

/* How long L2 should keep what a copy touches. */
#define RAPT_EVICT_NORMAL 0x1000000000000000ULL
#define RAPT_EVICT_FIRST 0x12F0000000000000ULL
#define RAPT_EVICT_LAST 0x14F0000000000000ULL

/* Where a box starts in a tensor map of five axes, innermost first. */
typedef struct rapt_corner {
    int at[5];
} rapt_corner;

#ifdef RAPT_EMULATED
#include "emulator/hopper.h"
#else
#include "gpu/prim/hopper_ptx.h"
#endif

/* A tile lies in shared memory as panels: each holds 128 bytes of every row, swizzled as TMA does
 * it, and starts at a multiple of 1024. */
#define RAPT_PANEL_BYTES 128

/* Where the 16-byte unit number `unit` of a row lies in a tile of `rows` rows. */
RAPT_INLINE int rapt_tile_offset(int rows, int row, int unit) {
    return ((unit >> 3) * rows + row) * RAPT_PANEL_BYTES + 16 * ((unit ^ row) & 7);
}

/* The lowest `count` bits: none below 0, and all from 32. */
RAPT_INLINE uint32_t rapt_low_bits(int count) {
    return __funnelshift_lc(~0U, 0, rapt_max(count, 0));
}

/* Warpgroups take turns in a ring, through named barriers. The last one starts by passing, and the
 * first ends by taking. */
RAPT_INLINE void rapt_take_turn(int group) {
    rapt_named_sync(1 + group, 2 * RAPT_GROUP_THREADS);
}

RAPT_INLINE void rapt_pass_turn(int group, int groups) {
    int next = group + 1 == groups ? 0 : group + 1;
    rapt_named_arrive(1 + next, 2 * RAPT_GROUP_THREADS);
}

/* A place in a ring of buffers. Readers wait for `parity` on a slot's "full" barrier, and writers
 * for the opposite on its "empty" one. */
typedef struct rapt_ring {
    int slot, parity;
} rapt_ring;

RAPT_INLINE rapt_ring rapt_ring_at(int use, int slots) {
    rapt_ring ring = {(int)((uint32_t)use % slots), (int)((uint32_t)use / slots & 1)};
    return ring;
}

RAPT_INLINE void rapt_ring_advance(rapt_ring *ring, int slots) {
    if (++ring->slot < slots) return;
    ring->slot = 0;
    ring->parity ^= 1;
}

#endif
