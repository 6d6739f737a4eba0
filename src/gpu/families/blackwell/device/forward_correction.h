/* Forward's correction warpgroup. It rescales both halves' sums when a reference has moved, and
 * writes them out at the end of a tile. It has few registers, so it takes a chunk at a time. */
#ifndef RAPT_BLACKWELL_FORWARD_CORRECTION_H
#define RAPT_BLACKWELL_FORWARD_CORRECTION_H

#include "gpu/families/blackwell/device/forward_common.h"

RAPT_INLINE void load_scaled(float x[CHUNK], uint32_t address, float factor) {
    rapt_tmem_load(x, CHUNK, address);
    rapt_tmem_await_loads(x, CHUNK);
    scale_chunk(x, factor);
}

/* The factors follow a step's scores, whose commit also covered the product of values before them.
 * A tile's first product of values adds to nothing. */
RAPT_INLINE void correct_step(int half, bool first, int parity) {
    take_over_tmem(FACTORS_FULL + 8 * half, parity);
    float factor = *own_float(AT.factors, half);
    if (!first && rapt_any(factor != 1.0f)) {
        uint32_t sums = own_address(out_column(half));
        RAPT_NO_UNROLL
        for (int n = 0; n < DIM_V / CHUNK; n++) {
            float x[CHUNK];
            uint32_t words[CHUNK];
            load_scaled(x, sums + n * CHUNK, factor);
            RAPT_EACH (i, CHUNK) words[i] = rapt_float_bits(x[i]);
            RAPT_EACH (i, CHUNK / 16) rapt_tmem_store16(sums + n * CHUNK + 16 * i, words + 16 * i);
        }
        rapt_tmem_await_stores();
    }
    hand_over_tmem(EARLY_WEIGHTS_FULL + 8 * half);
}

/* TMA writes whole lines, where each thread's own stores would touch a line each. */
RAPT_INLINE void write_staged(const blackwell_forward_arguments *a, const tile_record *record,
                              int half, uint32_t sums, float gain) {
    int warp = rapt_uniform(rapt_warp()) % GROUP_WARPS, staging = AT.out + warp * AT.out_bytes;
    reclaim_staging();
    RAPT_NO_UNROLL
    for (int n = 0; n < DIM_V / CHUNK; n++) {
        float x[CHUNK];
        load_scaled(x, sums + n * CHUNK, gain);
        RAPT_EACH (i, CHUNK / 8) {
            int at = rapt_tile_offset(RAPT_LANES, rapt_lane(), n * CHUNK / 8 + i);
            *(rapt_bytes16 *)rapt_shared(staging + at) = pack_eight(OUT_TYPE, x + 8 * i);
        }
    }
    rapt_publish_shared();
    rapt_warp_barrier();
    rapt_corner corner = query_corner(a, a->out_axes, record, half, warp * RAPT_LANES);
    if (!rapt_elect()) return;
    RAPT_EACH (panel, shared_panels(DIM_V, 2)) {
        rapt_box_store(&a->out, corner, staging + panel * RAPT_LANES * RAPT_PANEL_BYTES);
        corner.at[0] += RAPT_PANEL_BYTES / 2;
    }
    rapt_stores_commit();
}

RAPT_INLINE void write_directly(const blackwell_forward_arguments *a, const tile_record *record,
                                int half, uint32_t sums, float gain) {
    const rapt_problem *p = &a->p;
    int query = query_of(a, record, half, own_lane());
    int64_t row = rapt_row_offset(&p->out, record->batch, record->row_start + query,
                                  head_of(a, record, own_lane()));
    int dim = query < record->band.rows ? (int)p->dim_v : 0;
    RAPT_NO_UNROLL
    for (int n = 0; n < DIM_V / CHUNK; n++) {
        float x[CHUNK];
        load_scaled(x, sums + n * CHUNK, gain);
        store_chunk(&p->out, OUT_TYPE, row + n * CHUNK, x, dim - n * CHUNK);
    }
}

/* This warp's next arrival, in correct_step, tells the issuer that the sums are free. */
RAPT_INLINE void write_half(const blackwell_forward_arguments *a, const tile_record *record,
                            int half, int parity) {
    rapt_wait(GAINS_FULL + 8 * half, parity);
    float gain = *own_float(AT.gains, half);
    hand_over(GAINS_EMPTY + 8 * half);
    take_over_tmem(OUT_FULL + 8 * half, parity);
    uint32_t sums = own_address(out_column(half));
    if (STAGED_OUT) {
        write_staged(a, record, half, sums, gain);
    } else {
        write_directly(a, record, half, sums, gain);
    }
}

/* It meets the halves in the order in which the issuer does. */
RAPT_INLINE void correct_tiles(const blackwell_forward_arguments *a) {
    int step_parities = 0, tile_parities = 0; /* a bit for each half */
    for (int tile = 0; is_tile(await_record(tile)); free_record(tile++)) {
        const tile_record *record = record_of(tile);
        rapt_interval steps = uniform_interval(record->steps), halves[HALVES];
        RAPT_EACH (half, HALVES) halves[half] = uniform_interval(record->halves[half]);
        RAPT_NO_UNROLL
        for (int step = steps.end - 1; step >= steps.begin; step--) {
            RAPT_EACH (half, HALVES) {
                if (!rapt_interval_has(halves[half], step)) continue;
                correct_step(half, step == halves[half].end - 1, step_parities >> half & 1);
                step_parities ^= 1 << half;
            }
        }
        RAPT_NO_UNROLL
        for (int half = 0; half < 1 + has_steps(halves[1]); half++) {
            write_half(a, record, half, tile_parities >> half & 1);
            tile_parities ^= 1 << half;
        }
    }
    if (STAGED_OUT) reclaim_staging();
}

#endif
