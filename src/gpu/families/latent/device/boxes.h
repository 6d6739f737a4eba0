/* The copiers' work where each step's keys lie one after another, so that TMA can fetch them. */
#ifndef RAPT_LATENT_BOXES_H
#define RAPT_LATENT_BOXES_H

#include "gpu/families/latent/device/copiers.h"

/* The first copier starts the front, and the second the back. Every lane arrives all the same, as
 * the barriers also count the copies of the queries. */
RAPT_INLINE void load_boxes(const latent_forward_arguments *a, int copier, int count,
                            ring_pair *rings) {
    rapt_place at = await_places(count)[0];
    const uint32_t *present = step_word(count)->present;
    int keys = at.entry < 0 ? 0 : __popc(present[0]) + __popc(present[1]);
    free_places(count);
    RAPT_EACH (back, 2) {
        int barrier = full_barrier(*rings, !back), first = back ? 0 : LATENT_BACK_PANELS;
        await_empty(*rings, !back);
        if (copier != back || !rapt_elect()) {
            rapt_arrive(barrier);
            continue;
        }
        rapt_arrive_expecting(barrier, back ? AT.back_bytes : AT.front_bytes);
        rapt_corner corner = token_corner(a->latent_axes, at.entry, 0, at.token, keys);
        corner.at[0] = 64 * first;
        load_panels_of(2, panel_at(*rings, first), LATENT_ROWS, 64 * LATENT_BACK_PANELS,
                       &a->latent_map, corner, barrier, RAPT_EVICT_NORMAL);
        if (back || PANELS == LATENT_PANELS) continue;
        load_panels_of(2, panel_at(*rings, LATENT_PANELS), LATENT_ROWS, LATENT_ROTARY_DIM,
                       &a->rotary_map, token_corner(a->rotary_axes, at.entry, 0, at.token, keys),
                       barrier, RAPT_EVICT_NORMAL);
    }
    advance_rings(rings);
}

#endif
