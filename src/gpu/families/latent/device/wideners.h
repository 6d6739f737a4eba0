/* Widens a cache of fp8 rows (rules/fp8_rows.h) into the rings. A warp's work on four rows is
 * mostly waiting, so seven warps share it. The copiers take 48 of a step's rows, which they stage
 * in shared memory. The scorer, which would otherwise idle, takes the other 16 through its
 * registers. */
#ifndef RAPT_LATENT_WIDENERS_H
#define RAPT_LATENT_WIDENERS_H

#include "gpu/families/latent/device/copiers.h"
#include "rules/fp8_rows.h"

#define NARROW_PANELS (PANELS - 1)
#define GROUP_PANELS (RAPT_ROW_GROUP(CACHE_TYPE) / 64)
#define WIDENED_TURNS 4
#define COPIERS_ROWS (4 * LATENT_COPIERS * WIDENED_TURNS)

/* A lane's eight columns of each panel of a row. `scales` are the row's own bytes. */
typedef struct row_share {
    rapt_bytes8 narrow[NARROW_PANELS];
    rapt_bytes16 wide, scales;
} row_share;

RAPT_INLINE void fetch_row(const latent_inputs *in, rapt_place at, row_share *share) {
    rapt_fp8_row from = rapt_fp8_row_at(&in->p.k, CACHE_TYPE, in->p.page_size, at);
    int unit = rapt_lane() & 7;
    *share = row_share{};
    if (at.entry < 0) return;
    RAPT_EACH (panel, NARROW_PANELS)
        share->narrow[panel] = ((const rapt_bytes8 *)from.narrow)[8 * panel + unit];
    share->wide = ((const rapt_bytes16 *)from.wide)[unit];
    if (CACHE_TYPE == RAPT_ROWS_656) {
        share->scales = *(const rapt_bytes16 *)from.scales;
    } else {
        rapt_bytes8 exponents = *(const rapt_bytes8 *)from.scales;
        RAPT_EACH (n, 2) share->scales.word[n] = exponents.word[n];
    }
}

RAPT_INLINE float scale_of(const row_share *share, int group) {
    if (CACHE_TYPE == RAPT_ROWS_656) return rapt_bits_float(share->scales.word[group % 4]);
    return rapt_e8m0_value(share->scales.word[group / 4] >> 8 * (group % 4) & 255);
}

RAPT_INLINE void widen_row(ring_pair rings, int row, const row_share *share) {
    int to = rapt_tile_offset(LATENT_ROWS, row, rapt_lane() & 7);
    RAPT_EACH (panel, NARROW_PANELS) {
        float scale = scale_of(share, panel / GROUP_PANELS);
        rapt_bytes16 wide;
        RAPT_EACH (n, 4) {
            uint32_t pair = share->narrow[panel].word[n / 2] >> 16 * (n % 2);
            uint32_t halves = rapt_widen_fp8(RAPT_F16, RAPT_E4M3, pair);
            wide.word[n] = rapt_pack(TYPE, rapt_unpack(RAPT_F16, halves, 0) * scale,
                                     rapt_unpack(RAPT_F16, halves, 1) * scale);
        }
        *(rapt_bytes16 *)rapt_shared(panel_at(rings, panel) + to) = wide;
    }
    *(rapt_bytes16 *)rapt_shared(panel_at(rings, NARROW_PANELS) + to) = share->wide;
}

RAPT_INLINE int scorers_row(void) {
    return COPIERS_ROWS + (rapt_thread() >> 3);
}

RAPT_INLINE void fetch_own_row(const latent_inputs *in, int count, row_share *share) {
    fetch_row(in, await_places(count)[scorers_row()], share);
}

/* The scorer's warps arrive for the queries too. */
RAPT_INLINE void arrive_as_widener(ring_pair rings) {
    rapt_warp_barrier();
    RAPT_EACH (back, 2) warp_arrive(full_barrier(rings, !back));
}

RAPT_INLINE void widen_own_row(ring_pair rings, const row_share *share) {
    RAPT_EACH (back, 2) await_empty(rings, !back);
    widen_row(rings, scorers_row(), share);
    arrive_as_widener(rings);
}

/* A staged row is its narrow part, its wide part, and the aligned 16 bytes that hold its scales. */
#define STAGED_WIDE (64 * NARROW_PANELS)
#define STAGED_SCALES (STAGED_WIDE + RAPT_PANEL_BYTES)

RAPT_INLINE void stage_row(const latent_inputs *in, rapt_place at, int staged) {
    rapt_fp8_row from = rapt_fp8_row_at(&in->p.k, CACHE_TYPE, in->p.page_size, at);
    int own = 16 * (rapt_lane() & 7);
    RAPT_EACH (n, rapt_ceil_div(STAGED_WIDE, RAPT_PANEL_BYTES)) {
        int byte = n * RAPT_PANEL_BYTES + own;
        if (byte < STAGED_WIDE)
            rapt_copy_unless_negative(staged + byte, from.narrow + byte, at.entry);
    }
    rapt_copy_unless_negative(staged + STAGED_WIDE + own, (uint8_t *)from.wide + own, at.entry);
    const uint8_t *scales = from.scales - (CACHE_TYPE == RAPT_ROWS_584 ? 8 * (at.token & 1) : 0);
    if (!own) rapt_copy_unless_negative(staged + STAGED_SCALES, scales, at.entry);
}

RAPT_INLINE void read_staged_row(int staged, bool odd, row_share *share) {
    int unit = rapt_lane() & 7;
    share->scales = *(const rapt_bytes16 *)rapt_shared(staged + STAGED_SCALES);
    RAPT_EACH (n, CACHE_TYPE == RAPT_ROWS_584 ? 2 : 0)
        share->scales.word[n] = odd ? share->scales.word[n + 2] : share->scales.word[n];
    RAPT_EACH (panel, NARROW_PANELS)
        share->narrow[panel] = ((const rapt_bytes8 *)rapt_shared(staged))[8 * panel + unit];
    share->wide = ((const rapt_bytes16 *)rapt_shared(staged + STAGED_WIDE))[unit];
}

/* A round widens the rows that the round before staged. Every turn commits a group of copies, so
 * that a wait for all but the last few finds its rows. */
RAPT_INLINE void widen_keys(const latent_inputs *in, int copier, int count, int steps,
                            ring_pair *rings) {
    RAPT_ASSUME(WIDENED_TURNS == 2 * LATENT_STAGED_TURNS, "a step is two rounds");
    const int turns = LATENT_STAGED_TURNS;
    uint32_t odd = 0; /* bit n: turn n's scales are the second half of their 16 bytes */
    RAPT_NO_UNROLL
    for (int round = -1; round < 2 * steps; round++) {
        bool widens = round >= 0, stages = round + 1 < 2 * steps, ends_step = round & 1;
        int next_count = count + (round + 1) / 2;
        if (stages && ends_step) await_places(next_count);
        RAPT_EACH (back, 2) {
            if (!ends_step) await_empty(*rings, !back);
        }
        RAPT_NO_UNROLL
        for (int n = 0; n < turns; n++) {
            int row = copied_row(copier, ends_step * turns + n);
            int next = copied_row(copier, !ends_step * turns + n);
            int staged = AT.staging + copied_row(copier, n) * LATENT_STAGING_PITCH;
            rapt_place at = stages ? places_of(next_count)[next] : rapt_place{-1, 0};
            row_share share;
            rapt_copy_wait(LATENT_STAGED_TURNS - 1);
            rapt_warp_barrier();
            read_staged_row(staged, odd >> n & 1, &share);
            rapt_warp_barrier();
            if (stages) stage_row(in, at, staged);
            rapt_copy_commit();
            odd = (odd & ~(1U << n)) | (at.token & 1) << n;
            if (widens) widen_row(*rings, row, &share);
        }
        if (!ends_step) free_places(next_count);
        if (!widens || !ends_step) continue;
        RAPT_EACH (back, 2) rapt_arrive(full_barrier(*rings, !back));
        advance_rings(rings);
    }
}

#endif
