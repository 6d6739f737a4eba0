/* Widens a cache of fp8 rows (rules/fp8_rows.h) into the rings. The copiers stage a step's narrow
 * values and their scales in shared memory, and copy its wide values straight to the ring. The
 * adders, which would otherwise idle, each widen the panels that they will sum. */
#ifndef RAPT_LATENT_WIDENERS_H
#define RAPT_LATENT_WIDENERS_H

#include "gpu/families/latent/device/copiers.h"
#include "rules/fp8_rows.h"

#define NARROW_PANELS (PANELS - 1)

/* A staged row is its narrow part, and then the aligned 16 bytes that hold its scales. */
#define STAGED_SCALES LATENT_DIM

RAPT_INLINE rapt_fp8_row row_at(const latent_inputs *in, rapt_place at) {
    return rapt_fp8_row_at(&in->p.k, CACHE_TYPE, in->p.page_size, at);
}

RAPT_INLINE void stage_scales(const latent_inputs *in, const rapt_place *places, int row) {
    if (row >= LATENT_ROWS) return;
    rapt_place at = places[row];
    int before = CACHE_TYPE == RAPT_ROWS_584 ? 8 * (at.token & 1) : 0;
    rapt_copy_unless_negative(AT.staging + row * LATENT_STAGING_PITCH + STAGED_SCALES,
                              row_at(in, at).scales - before, at.entry);
}

/* As in copy_keys, the rows' addresses are ready before the waits. */
RAPT_INLINE void stage_keys(const latent_inputs *in, int copier, int count, ring_pair *rings) {
    const int turn_rows = 4 * LATENT_COPIERS;
    const rapt_place *places = await_places(count);
    int lane = own_lane(), first_row = 4 * copier + (lane >> 3);
    int64_t from[COPIER_TURNS];
    RAPT_EACH (turn, COPIER_TURNS) {
        rapt_place at = places[first_row + (has_turn(copier, turn) ? turn * turn_rows : 0)];
        from[turn] = marked_address(row_at(in, at).narrow + 16 * (lane & 7), at);
    }
    rapt_wait(AT.staging_empty, ~count & 1);
    int staged = AT.staging + first_row * LATENT_STAGING_PITCH + 16 * (lane & 7);
    RAPT_EACH (turn, COPIER_TURNS) {
        RAPT_EACH (n, LATENT_DIM / RAPT_PANEL_BYTES) {
            int byte = n * RAPT_PANEL_BYTES;
            if (has_turn(copier, turn) && byte + 16 * (lane & 7) < 64 * NARROW_PANELS)
                copy_marked(staged + turn * turn_rows * LATENT_STAGING_PITCH + byte, from[turn],
                            byte);
        }
    }
    stage_scales(in, places, RAPT_LANES * copier + lane);
    rapt_arrive_after_copies(AT.staging_full);

    await_empty(*rings, true);
    RAPT_EACH (turn, COPIER_TURNS) {
        int to = rapt_tile_offset(LATENT_ROWS, first_row + turn * turn_rows, lane & 7);
        if (has_turn(copier, turn))
            copy_marked(panel_at(*rings, NARROW_PANELS) + to, from[turn],
                        RAPT_ROW_WIDE_BYTE(CACHE_TYPE));
    }
    rapt_arrive_after_copies(full_barrier(*rings, true));
    await_empty(*rings, false);
    rapt_arrive(full_barrier(*rings, false));
    free_places(count);
    advance_rings(rings);
}

/* The bytes that hold the scales of an even panel and the next. */
RAPT_INLINE uint32_t read_scales(int staged, int panel, const rapt_place *place) {
    const void *scales = rapt_shared(staged + STAGED_SCALES);
    if (CACHE_TYPE == RAPT_ROWS_656) return ((const uint32_t *)scales)[panel / 2];
    return ((const uint16_t *)scales)[4 * (place->token & 1) + panel / 2];
}

RAPT_INLINE float scale_of(uint32_t scales, bool odd) {
    if (CACHE_TYPE == RAPT_ROWS_656) return rapt_bits_float(scales);
    return rapt_e8m0_value(scales >> 8 * odd & 255);
}

RAPT_INLINE rapt_bytes16 widened(rapt_bytes8 narrow, float scale) {
    rapt_bytes16 wide;
    RAPT_EACH (n, 4) {
        uint32_t halves = rapt_widen_fp8(RAPT_F16, RAPT_E4M3, narrow.word[n / 2] >> 16 * (n % 2));
        wide.word[n] = rapt_pack(TYPE, rapt_unpack(RAPT_F16, halves, 0) * scale,
                                 rapt_unpack(RAPT_F16, halves, 1) * scale);
    }
    return wide;
}

/* `filled` counts all that the adder's ring has held, queries too. Waits until the next slot is
 * free, and returns its number. */
RAPT_INLINE int await_slot(bool front, int filled) {
    ring_pair rings = {rapt_ring_at(filled, FRONT_STAGES),
                       rapt_ring_at(filled, LATENT_BACK_STAGES)};
    await_empty(rings, front);
    return front ? rings.front.slot : rings.back.slot;
}

RAPT_INLINE void arrive_as_widener(bool front, int slot) {
    warp_arrive((front ? AT.front_full : AT.back_full) + 8 * slot);
}

/* Widens step `count`, which is in tile `tile`. Eight lanes take a row, as the copiers' do. */
RAPT_INLINE void widen_keys(bool front, int tile, int count) {
    const rapt_place *places = await_places(count);
    rapt_wait(AT.staging_full, count & 1);
    int slot = await_slot(front, tile + 1 + count);
    int thread = rapt_thread_anew() % RAPT_GROUP_THREADS, row = thread >> 3, unit = thread & 7;
    int to = (front ? AT.front + slot * AT.front_bytes : AT.back + slot * AT.back_bytes) +
             rapt_tile_offset(LATENT_ROWS, row, unit);
    const int turn_rows = RAPT_GROUP_THREADS / 8, turns = LATENT_ROWS / turn_rows;
    /* Each turn widens what the one before has read. */
    rapt_bytes8 narrow[LATENT_BACK_PANELS];
    uint32_t scales[LATENT_BACK_PANELS / 2];
    RAPT_EACH (turn, turns + 1) {
        int next = row + turn * turn_rows, staged = AT.staging + next * LATENT_STAGING_PITCH;
        RAPT_EACH (n, LATENT_BACK_PANELS) {
            int panel = front * LATENT_BACK_PANELS + n;
            if (turn > 0 && panel < NARROW_PANELS) {
                int at = to + n * LATENT_PANEL_BYTES + (turn - 1) * turn_rows * RAPT_PANEL_BYTES;
                *(rapt_bytes16 *)rapt_shared(at) =
                    widened(narrow[n], scale_of(scales[n / 2], n & 1));
            }
            if (turn == turns) continue;
            if (panel < NARROW_PANELS)
                narrow[n] = ((const rapt_bytes8 *)rapt_shared(staged))[8 * panel + unit];
            if (n & 1) scales[n / 2] = read_scales(staged, panel - 1, places + next);
        }
    }
    rapt_warp_barrier();
    warp_arrive(AT.staging_empty);
    arrive_as_widener(front, slot);
}

#endif
