/* Loading tiles of the variant's type. */
#ifndef RAPT_HOPPER_TILES_H
#define RAPT_HOPPER_TILES_H

#include "gpu/families/hopper/device/arguments.h"
#include "gpu/persistent/device/sums.h"

#define ELEMENT_BYTES (TYPE == RAPT_E4M3 ? 1 : 2)

RAPT_INLINE void load_panels(int to, int rows, int dim, const tensor_map *map, rapt_corner corner,
                             int barrier, uint64_t policy) {
    load_panels_of(ELEMENT_BYTES, to, rows, dim, map, corner, barrier, policy);
}

RAPT_INLINE void prefetch_panels(int dim, const tensor_map *map, rapt_corner corner) {
    RAPT_UNROLL
    for (int panel = 0; panel < shared_panels(dim, ELEMENT_BYTES); panel++) {
        rapt_box_prefetch(map, corner);
        corner.at[0] += RAPT_PANEL_BYTES / ELEMENT_BYTES;
    }
}

#endif
