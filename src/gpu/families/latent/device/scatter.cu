/* The second half of latent backward: the gradients, from a chunk's P and dS
 * (backward_arguments.h). The rate of atomic additions limits it, and the products run under them.
 *
 * Warp roles. A tile is HEAD_TILES x 64 heads of one query, over a slice of SLICE_PANELS panels.
 * Each panel has a warpgroup, which keeps its columns of dQ, and adds each step's dK and dV to the
 * sums. The last warpgroup has the planner and the copiers.
 *
 * Shared memory (scatter_layout_of) has the slice of Q and of dO, and a ring of STAGES steps. The
 * copiers end the phases of rows_full and stage_full, and the consumers those of the others. */
#include "gpu/families/latent/device/backward_arguments.h"

#define AT scatter_layout_of(scatter_shape{SLICE_PANELS, HEAD_TILES, STAGES})

#include "gpu/families/latent/device/backward_schedule.h"
#include "gpu/families/latent/device/gather.h"

#define THREADS ((SLICE_PANELS + 1) * RAPT_GROUP_THREADS)
#define PRODUCER_REGISTERS (SLICE_PANELS > 2 ? 32 : 56)
#define CONSUMER_REGISTERS (SLICE_PANELS > 2 ? 160 : 224)

RAPT_INLINE int first_panel(int tile) {
    return rapt_uniform(record_of(tile)->part.part) * SLICE_PANELS;
}

/* Starts copying a row's slice. Its panels from `panels` on become zeros. */
RAPT_INLINE void copy_slice(int to, int row, const latent_source *source, int64_t batch_bytes,
                            rapt_place at, int first, int panels) {
    const char *from =
        lane_source(source, at, rapt_lane()) + batch_bytes + first * RAPT_PANEL_BYTES;
    to += rapt_tile_offset(LATENT_ROWS, row, rapt_lane() & 7);
    RAPT_EACH (n, SLICE_PANELS) {
        rapt_copy_unless_negative(to + n * LATENT_PANEL_BYTES, from + n * RAPT_PANEL_BYTES,
                                  first + n < panels ? at.entry : -1);
    }
}

RAPT_INLINE void copy_rows(const latent_backward_arguments *a, int tile, int copier) {
    const rapt_unit *unit = &record_of(tile)->part.unit;
    const latent_rows *q = &a->in.queries, *d_out = &a->d_out;
    int first = first_panel(tile);
    /* The last tile's products have finished. */
    rapt_wait(AT.rows_empty, (tile & 1) ^ 1);
    RAPT_NO_UNROLL
    for (int row = copied_row(copier, 0); row < HEAD_TILES * LATENT_ROWS;
         row += 4 * LATENT_COPIERS) {
        rapt_place at = query_place(&a->in, unit, row);
        int to = row / LATENT_ROWS * SLICE_PANELS * LATENT_PANEL_BYTES;
        copy_slice(AT.q + to, row % LATENT_ROWS, &q->latent, unit->b * q->latent_batch_bytes, at,
                   first, PANELS);
        copy_slice(AT.d_out + to, row % LATENT_ROWS, &d_out->latent,
                   unit->b * d_out->latent_batch_bytes, at, first, LATENT_PANELS);
    }
    rapt_arrive_after_copies(AT.rows_full);
}

RAPT_INLINE void copy_step(const latent_backward_arguments *a, const char *weights, int first,
                           int copier, int count) {
    rapt_ring ring = rapt_ring_at(count, STAGES);
    int stage = AT.stages + ring.slot * AT.stage_bytes, barrier = AT.stage_full + 8 * ring.slot;
    const rapt_place *places = await_places(count);
    rapt_wait(AT.stage_empty + 8 * ring.slot, ring.parity ^ 1);
    if (copier == LATENT_COPIERS - 1 && rapt_elect()) {
        rapt_arrive_expecting(barrier, AT.weight_bytes);
        rapt_bulk_load_kept(stage, weights, AT.weight_bytes, barrier, RAPT_EVICT_FIRST);
    }
    RAPT_NO_UNROLL
    for (int row = copied_row(copier, 0); row < LATENT_ROWS; row += 4 * LATENT_COPIERS) {
        copy_slice(stage + AT.weight_bytes, row, &a->in.keys.latent, 0, places[weight_column(row)],
                   first, PANELS);
    }
    rapt_arrive_after_copies(barrier);
    free_places(count);
}

/* A tile's first step comes before its rows, which must wait for the last tile's end. */
RAPT_INLINE void copy_tiles(const latent_backward_arguments *a, int copier) {
    for (int tile = 0, count = 0; int steps = await_record(tile); tile++) {
        const char *weights = first_weights(a, &record_of(tile)->part.unit);
        RAPT_NO_UNROLL
        for (int n = 0; n < steps; n++, weights += step_weight_bytes(a)) {
            copy_step(a, weights, first_panel(tile), copier, count++);
            if (n == 0) copy_rows(a, tile, copier);
        }
        free_record(tile);
    }
    end_copies();
}

/* Starts sum = weights' x rows, over all the tile's heads. */
RAPT_INLINE void multiply_heads(float (&sum)[SCORES], int weights, int rows) {
    RAPT_EACH (heads, HEAD_TILES) {
        rapt_operand a = rapt_operand_at(weights + heads * 2 * LATENT_PANEL_BYTES, LATENT_ROWS);
        rapt_operand b =
            rapt_operand_at(rows + heads * SLICE_PANELS * LATENT_PANEL_BYTES, LATENT_ROWS);
        RAPT_EACH (step, PANEL_STEPS) {
            rapt_wgmma<TYPE, 1, 1>(sum, rapt_descriptor(a, LATENT_ROWS, step, true),
                                   rapt_descriptor(b, LATENT_ROWS, step, true), heads || step);
        }
    }
}

/* Starts sum += dS x keys. */
RAPT_INLINE void multiply_keys(float (&sum)[SCORES], int ds, int keys) {
    rapt_operand a = rapt_operand_at(ds, LATENT_ROWS), b = rapt_operand_at(keys, LATENT_ROWS);
    RAPT_EACH (step, PANEL_STEPS) {
        rapt_wgmma<TYPE, 0, 1>(sum, rapt_descriptor(a, LATENT_ROWS, step, false),
                               rapt_descriptor(b, LATENT_ROWS, step, true), true);
    }
}

/* A key's row of the sums, or -1. */
RAPT_INLINE int key_number(const rapt_problem *p, rapt_place at) {
    return at.entry < 0 ? -1 : (p->keys.offsets ? 0 : at.entry * (int)p->len_k) + at.token;
}

RAPT_INLINE void add_to_sums(const latent_backward_arguments *a, int panel, const int keys[2],
                             const float *sum) {
    float *sums = a->sums + panel * a->keys * 64 + 4 * (rapt_lane() & 3);
    RAPT_EACH (half, 2) {
        /* The lanes of two rows trade, so that each addition fills a line of the cache. */
        bool odd = rapt_lane() & 4;
        int other = (int)rapt_shuffle_xor(keys[half], 4);
        const int rows[2] = {odd ? other : keys[half], odd ? keys[half] : other};
        RAPT_EACH (line, 2) {
            float fours[2][4];
            RAPT_EACH (i, 4) {
                const float *x = sum + 16 * line + 2 * half + 4 * (i >> 1) + (i & 1);
                float traded = rapt_shuffle_xor_float(odd ? x[0] : x[8], 4);
                fours[0][i] = odd ? traded : x[0];
                fours[1][i] = odd ? x[8] : traded;
            }
            RAPT_EACH (n, 2) {
                if (rows[n] < 0) continue;
                rapt_atomic_add4(sums + (int64_t)rows[n] * 64 + 32 * line + 16 * odd, fours[n]);
            }
        }
    }
}

RAPT_INLINE void store_dq(const latent_inputs *in, const rapt_unit *unit, int panel,
                          float (&dq)[HEAD_TILES][SCORES]) {
    const rapt_tensor *to = &in->p.d_q;
    if (!to->type || panel >= PANELS) return;
    RAPT_EACH (heads, HEAD_TILES) {
        const float scales[2] = {in->p.scale, in->p.scale};
        scale_rows(dq[heads], SCORES, scales);
        RAPT_EACH (half, 2) {
            rapt_place at = query_place(in, unit, heads * LATENT_ROWS + rapt_thread_row(half));
            store_row(dq[heads], 64, half, to->type == RAPT_F32 ? RAPT_F32 : TYPE, to->data,
                      rapt_offset(to, unit->b, at.entry, at.token, 64 * panel),
                      at.entry < 0 ? 0 : 64);
        }
    }
}

RAPT_INLINE void consume(const latent_backward_arguments *a, int consumer) {
    const rapt_problem *p = &a->in.p;
    const int own = consumer * LATENT_PANEL_BYTES;
    for (int tile = 0, count = 0; int steps = await_record(tile); tile++) {
        int panel = first_panel(tile) + consumer;
        float dq[HEAD_TILES][SCORES] = {};
        rapt_wait(AT.rows_full, tile & 1);
        RAPT_NO_UNROLL
        for (int left = steps; left > 0; left--, count++) {
            /* 1. Start the products. The copiers' writes need a proxy fence. */
            rapt_ring ring = rapt_ring_at(count, STAGES);
            int stage = AT.stages + ring.slot * AT.stage_bytes;
            float dk[SCORES], dv[SCORES];
            rapt_wait(AT.stage_full + 8 * ring.slot, ring.parity);
            rapt_publish_shared();
            RAPT_EACH (heads, HEAD_TILES) rapt_pin(dq[heads], SCORES);
            rapt_products_begin();
            multiply_heads(dk, stage + LATENT_PANEL_BYTES, AT.q + own);
            multiply_heads(dv, stage, AT.d_out + own);
            RAPT_EACH (heads, HEAD_TILES) {
                multiply_keys(dq[heads], stage + (2 * heads + 1) * LATENT_PANEL_BYTES,
                              stage + AT.weight_bytes + own);
            }
            rapt_products_commit();

            /* 2. Find this thread's two keys, and free what the products have read. */
            const rapt_place *places = await_places(count);
            int keys[2];
            RAPT_EACH (half, 2)
                keys[half] = key_number(p, places[weight_column(rapt_thread_row(half))]);
            free_places(count);
            rapt_products_wait(0);
            rapt_pin(dk, SCORES);
            rapt_pin(dv, SCORES);
            RAPT_EACH (heads, HEAD_TILES) rapt_pin(dq[heads], SCORES);
            warp_arrive(AT.stage_empty + 8 * ring.slot);
            if (left == 1) warp_arrive(AT.rows_empty);

            /* 3. Add to the keys' sums. */
            RAPT_EACH (i, SCORES) dk[i] = rapt_fma(dk[i], p->scale, a->joined ? dv[i] : 0.0f);
            if (p->d_k.type && panel < PANELS) add_to_sums(a, panel, keys, dk);
            if (p->d_v.type && !a->joined && panel < LATENT_PANELS)
                add_to_sums(a, PANELS + panel, keys, dv);
        }
        store_dq(&a->in, &record_of(tile)->part.unit, panel, dq);
        free_record(tile);
    }
}

RAPT_INLINE void scatter(const latent_backward_arguments *a) {
    const int consumer_warps = 4 * SLICE_PANELS;
    set_up_planner(LATENT_COPIERS + consumer_warps, THREADS / RAPT_LANES);
    rapt_mbarriers_init(AT.rows_full, 1, LATENT_COPIERS * RAPT_LANES);
    rapt_mbarriers_init(AT.rows_empty, 1, consumer_warps);
    rapt_mbarriers_init(AT.stage_full, STAGES, LATENT_COPIERS * RAPT_LANES + 1);
    rapt_mbarriers_init(AT.stage_empty, STAGES, consumer_warps);
    rapt_mbarrier_publish();
    rapt_barrier();
    rapt_await_previous();
    rapt_release_next();
    int warp = rapt_uniform(rapt_warp());
    if (warp >= consumer_warps) {
        rapt_give_registers(PRODUCER_REGISTERS);
        if (warp == consumer_warps) {
            plan_tiles(a, HEAD_TILES, rapt_ceil_div(PANELS, SLICE_PANELS));
        } else {
            copy_tiles(a, warp - consumer_warps - 1);
        }
    } else {
        rapt_take_registers(CONSUMER_REGISTERS);
        consume(a, warp / 4);
    }
}

RAPT_KERNEL(scatter, latent_backward_arguments, THREADS, 1)
