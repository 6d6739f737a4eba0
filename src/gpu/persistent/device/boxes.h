/* Moving boxes of a sequence's tokens by TMA, and handing their buffers on. */
#ifndef RAPT_PERSISTENT_BOXES_H
#define RAPT_PERSISTENT_BOXES_H

#include "gpu/persistent/device/layout.h"
#include "gpu/prim/hopper.h"

/* The box that starts at `token`, when only `remaining` tokens from there on exist. */
RAPT_INLINE rapt_corner token_corner(map_axes axes, int batch, int head, int token, int remaining) {
    uint32_t rows = rapt_max(remaining, 0);
    uint32_t end = (uint32_t)batch * axes.batch + (token + rows) * axes.token;
    rapt_corner corner = {
        {0, head * axes.head, MAP_ROW_EXTENT - (int)rows, rows ? (int)end : 0, MAP_ROW_EXTENT}};
    return corner;
}

/* Loads a box into each panel of a tile that has `rows` rows. */
RAPT_INLINE void load_panels_of(int element_bytes, int to, int rows, int dim, const tensor_map *map,
                                rapt_corner corner, int barrier, uint64_t policy) {
    RAPT_UNROLL
    for (int panel = 0; panel < shared_panels(dim, element_bytes); panel++) {
        rapt_box_load(to + panel * rows * RAPT_PANEL_BYTES, map, corner, barrier, policy);
        corner.at[0] += RAPT_PANEL_BYTES / element_bytes;
    }
}

/* Frees a buffer whose barrier counts warps. */
RAPT_INLINE void warp_arrive(int barrier) {
    if (rapt_elect()) rapt_arrive(barrier);
}

/* The same, when the warp has read the buffer and has yet to use the values. An arrival can
 * overtake those reads, and TMA would then overwrite what they are waiting for. */
RAPT_INLINE void arrive_after_reads(int barrier) {
    rapt_publish_shared();
    rapt_warp_barrier();
    warp_arrive(barrier);
}

/* Waits until the warp's last TMA store has left its staging buffer. */
RAPT_INLINE void reclaim_staging(void) {
    if (rapt_elect()) rapt_stores_wait_read();
    rapt_warp_barrier();
}

#endif
