/* Attention backward on Blackwell: one persistent block for each multiprocessor. A tile is 128 keys
 * of a KV head, which are the lanes of tensor memory, and a step is 128 queries of one head.
 *
 * Warp roles. Warpgroups 0 and 1 make P and dS for half of the queries each (backward_scores.h).
 * Warpgroup 2 adds each step's dQ to the workspace. In the last, one thread of the issuer starts
 * every product, the scheduler loads K and V, and the loader Q and dO.
 *
 * Tensor memory holds the scores and then P, dP and then dQ, and the sums of dV and dK. Shared
 * memory (blackwell_backward_layout_of) holds K, V, dS, and STAGES of Q, dO and the rows' numbers.
 *
 * Barriers. TMA completes KV_FULL, Q_FULL and D_OUT_FULL, and commits free their buffers. The
 * issuer announces each product by a commit, and waits for its operands:
 *
 *   S = K Q'     SCORES_FULL, then P_FULL from the score warps
 *   dP = V dO'   DP_FULL, then DS_FULL from the score warps
 *   dQ = dS' K   DQ_FULL, then DQ_EMPTY from warpgroup 2
 *   dV += P dO and dK += dS Q   SUMS_FULL, at the tile's end */
#include "gpu/families/blackwell/device/backward_scores.h"

/* A thread of each of the four warpgroups: 512 in all. */
#define SCORE_REGISTERS 176
#define DQ_REGISTERS 120
#define OTHER_REGISTERS 40

RAPT_INLINE tile_record describe_tile(const rapt_problem *p, scheduled_work work) {
    tile_record r = {{}, work.batch, work.unit, work.block * TILE};
    if (work.batch < 0) return r;
    rapt_span queries = rapt_query_span(p, work.batch), keys = rapt_key_span(p, work.batch);
    r.band = rapt_band_transposed(rapt_band_of(p, queries, keys));
    r.row_start = keys.start;
    r.column_start = queries.start;
    r.steps = rapt_tiles_touching(rapt_band_any(&r.band, r.first_row, TILE), TILE);
    return r;
}

RAPT_INLINE rapt_corner key_corner(map_axes axes, const tile_record *record) {
    return token_corner(axes, record->batch, record->head, record->row_start + record->first_row,
                        record->band.rows - record->first_row);
}

RAPT_INLINE void schedule_tiles(const blackwell_backward_arguments *a) {
    work_source source = {};
    for (int tile = 0, parity = 0;; tile++) {
        tile_record made =
            describe_tile(&a->p, claim_work(&a->schedule, &a->p, true, &source, tile));
        publish_record(tile, &made);
        if (made.batch < 0) return;
        if (made.steps.end <= made.steps.begin) continue;
        /* There is one buffer, so L2 has to hide the wait for memory. */
        const tile_record *record = record_of(tile);
        bool values = rapt_lane() & 1;
        rapt_corner panel = key_corner(values ? a->v_axes : a->k_axes, record);
        panel.at[0] = rapt_lane() / 2 * RAPT_PANEL_BYTES / 2;
        if (panel.at[0] < (values ? DIM_V : DIM_QK))
            rapt_box_prefetch(values ? &a->v : &a->k, panel);
        /* All the products of the tile before have finished. */
        rapt_wait(KV_EMPTY, parity ^= 1);
        if (rapt_elect()) {
            rapt_arrive_expecting(KV_FULL, AT.qk_bytes + AT.v_bytes);
            load_panels_of(2, AT.k, TILE, DIM_QK, &a->k, key_corner(a->k_axes, record), KV_FULL,
                           RAPT_EVICT_FIRST);
            load_panels_of(2, AT.v, TILE, DIM_V, &a->v, key_corner(a->v_axes, record), KV_FULL,
                           RAPT_EVICT_FIRST);
        }
    }
}

RAPT_INLINE void load_step(const blackwell_backward_arguments *a, const tile_record *record,
                           const step_walk *at, int slot) {
    int token = record->column_start + at->block * TILE;
    int remaining = record->band.columns - at->block * TILE;
    rapt_arrive_expecting(Q_FULL + 8 * slot, AT.qk_bytes + BLACKWELL_ROWS_BYTES);
    load_panels_of(2, AT.q + slot * AT.qk_bytes, TILE, DIM_QK, &a->q,
                   token_corner(a->q_axes, record->batch, at->head, token, remaining),
                   Q_FULL + 8 * slot, RAPT_EVICT_LAST);
    rapt_bulk_load(AT.rows + slot * BLACKWELL_ROWS_BYTES,
                   a->w.rows + entry_of(a, record, at) * 2 * TILE, BLACKWELL_ROWS_BYTES,
                   Q_FULL + 8 * slot);
    rapt_arrive_expecting(D_OUT_FULL + 8 * slot, AT.v_bytes);
    load_panels_of(2, AT.d_out + slot * AT.v_bytes, TILE, DIM_V, &a->d_out,
                   token_corner(a->d_out_axes, record->batch, at->head, token, remaining),
                   D_OUT_FULL + 8 * slot, RAPT_EVICT_LAST);
}

RAPT_INLINE void load_tiles(const blackwell_backward_arguments *a) {
    rapt_ring stage = {0, 0};
    for (int tile = 0; is_tile(await_record(tile)); free_record(tile++)) {
        step_walk at = start_walk(&a->p, record_of(tile));
        if (at.left < CLAIM_AHEAD) warp_arrive(RECORD_WANTED);
        RAPT_NO_UNROLL
        for (; at.left > 0; walk_on(&at)) {
            if (at.left == CLAIM_AHEAD) warp_arrive(RECORD_WANTED);
            /* The stage's last step has made its dK, and so has read all that was there. */
            rapt_wait(STAGE_EMPTY + 8 * stage.slot, stage.parity ^ 1);
            if (rapt_elect()) load_step(a, record_of(tile), &at, stage.slot);
            rapt_ring_advance(&stage, STAGES);
        }
    }
}

/* The lanes of dQ are queries. dP waits for its columns, so as many are read at once as the
 * registers hold, and only one chunk is added before the last is read. `sums` may be null. */
RAPT_INLINE void add_step_gradients(float *sums, uint32_t products) {
    const int chunks = DIM_QK / CHUNK, held = rapt_min(DIM_QK, TILE - CHUNK);
    float dq[TILE];
    rapt_tmem_load(dq, held, products);
    rapt_tmem_await_loads(dq, held);
    RAPT_EACH (chunk, chunks) {
        if (chunk == (held < DIM_QK)) {
            rapt_tmem_load(dq + held, DIM_QK - held, products + held);
            rapt_tmem_await_loads(dq + held, DIM_QK - held);
            hand_over_tmem(DQ_EMPTY);
        }
        RAPT_EACH (quad, CHUNK / 4) {
            int dim = chunk * CHUNK + 4 * quad;
            if (sums) rapt_atomic_add4(sums + dim * TILE, dq + dim);
        }
    }
}

RAPT_INLINE void add_query_gradients(const blackwell_backward_arguments *a) {
    uint32_t products = own_address(DP_COLUMN);
    int parity = 0;
    for (int tile = 0; is_tile(await_record(tile)); free_record(tile++)) {
        const tile_record *record = record_of(tile);
        RAPT_NO_UNROLL
        for (step_walk at = start_walk(&a->p, record); at.left > 0; walk_on(&at), parity ^= 1) {
            float *sums = NULL;
            if (a->w.query_sums && at.block * TILE + own_lane() < record->band.columns)
                sums = blackwell_query_sums(&a->w, entry_of(a, record, &at), 0, own_lane());
            take_over_tmem(DQ_FULL, parity);
            add_step_gradients(sums, products);
        }
    }
}

/* This overwrites the P that the last dV may not have read yet, but the tensor cores take one
 * thread's products in order. */
RAPT_INLINE void multiply_scores(uint32_t tmem, rapt_ring stage) {
    rapt_wait(Q_FULL + 8 * stage.slot, stage.parity);
    if (!rapt_elect()) return;
    rapt_tmem_multiply(TYPE, tmem + SCORES_COLUMN, TILE, {AT.k, false},
                       {AT.q + stage.slot * AT.qk_bytes, false}, DIM_QK, false);
    rapt_tmem_commit(SCORES_FULL);
}

/* dP and dV. */
RAPT_INLINE void multiply_by_d_out(uint32_t tmem, rapt_ring stage, int parity, bool add) {
    int d_out = AT.d_out + stage.slot * AT.v_bytes;
    rapt_wait(D_OUT_FULL + 8 * stage.slot, stage.parity);
    take_over_tmem(DQ_EMPTY, parity ^ 1);
    if (rapt_elect()) {
        rapt_tmem_multiply(TYPE, tmem + DP_COLUMN, TILE, {AT.v, false}, {d_out, false}, DIM_V,
                           false);
        rapt_tmem_commit(DP_FULL);
    }
    take_over_tmem(P_FULL, parity);
    if (!rapt_elect()) return;
    RAPT_EACH (share, 2) {
        rapt_tmem_multiply_held(TYPE, tmem + DV_COLUMN, DIM_V, tmem + SCORES_COLUMN + share * SHARE,
                                {d_out, true}, share * SHARE, (share + 1) * SHARE, add || share);
    }
}

/* dQ goes first, so that it is read out while dK is made. */
RAPT_INLINE void multiply_by_ds(uint32_t tmem, rapt_ring stage, int parity, bool add) {
    take_over_tmem(DS_FULL, parity);
    if (!rapt_elect()) return;
    rapt_tmem_multiply(TYPE, tmem + DP_COLUMN, DIM_QK, {AT.ds, true}, {AT.k, true}, TILE, false);
    rapt_tmem_commit(DQ_FULL);
    rapt_tmem_multiply(TYPE, tmem + DK_COLUMN, DIM_QK, {AT.ds, false},
                       {AT.q + stage.slot * AT.qk_bytes, true}, TILE, add);
    rapt_tmem_commit(STAGE_EMPTY + 8 * stage.slot);
}

/* A step's dV and the next one's scores run while dS is made, and the rest while P is. */
RAPT_INLINE void issue_products(const rapt_problem *p) {
    const uint32_t tmem = column_address(0);
    rapt_ring stage = {0, 0};
    int step_parity = 0, tile_parity = 0;
    for (int tile = 0; is_tile(await_record(tile)); free_record(tile++)) {
        int steps = start_walk(p, record_of(tile)).left;
        if (!steps) continue;
        rapt_wait(KV_FULL, tile_parity);
        tile_parity ^= 1;
        multiply_scores(tmem, stage);
        RAPT_NO_UNROLL
        for (int step = 0; step < steps; step++, step_parity ^= 1) {
            rapt_ring own = stage;
            rapt_ring_advance(&stage, STAGES);
            multiply_by_d_out(tmem, own, step_parity, step > 0);
            if (step + 1 < steps) multiply_scores(tmem, stage);
            multiply_by_ds(tmem, own, step_parity, step > 0);
        }
        commit_products(SUMS_FULL);
        commit_products(KV_EMPTY);
    }
}

RAPT_INLINE void set_up(const blackwell_backward_arguments *a) {
    RAPT_ASSUME(BARRIERS_END <= BLACKWELL_CONTROL_BYTES, "the barriers end before the tiles start");
    RAPT_ASSUME(DIM_QK % 64 == 0 && DIM_V % 64 == 0 && DIM_QK <= TILE && DIM_V <= TILE,
                "a gradient is whole panels, and fits its columns");
    RAPT_ASSUME(STAGES >= 2 && STAGES <= BLACKWELL_MOST_STAGES,
                "a step's scores start before the last step ends, and each stage has its barriers");
    rapt_mbarriers_init(Q_FULL, STAGES, 1);
    rapt_mbarriers_init(D_OUT_FULL, STAGES, 1);
    rapt_mbarriers_init(STAGE_EMPTY, STAGES, 1);
    rapt_mbarriers_init(KV_FULL, 1, 1);
    rapt_mbarriers_init(KV_EMPTY, 1, 1);
    rapt_mbarriers_init(SCORES_FULL, 1, 1);
    rapt_mbarriers_init(P_FULL, 1, 2 * GROUP_WARPS);
    rapt_mbarriers_init(DP_FULL, 1, 1);
    rapt_mbarriers_init(DS_FULL, 1, 2 * GROUP_WARPS);
    rapt_mbarriers_init(DQ_FULL, 1, 1);
    rapt_mbarriers_init(DQ_EMPTY, 1, GROUP_WARPS);
    rapt_mbarriers_init(SUMS_FULL, 1, 1);
    if (rapt_thread() == LOADER * RAPT_LANES) {
        rapt_prefetch_map(&a->q);
        rapt_prefetch_map(&a->d_out);
    }
    start_block(BLACKWELL_THREADS / RAPT_LANES - 2);
}

RAPT_INLINE void backward(const blackwell_backward_arguments *a) {
    set_up(a);
    int warp = rapt_uniform(rapt_warp());
    if (warp >= ISSUER) {
        rapt_give_registers(OTHER_REGISTERS);
        if (warp == ISSUER) {
            issue_products(&a->p);
            free_tmem();
        } else if (warp == SCHEDULER) {
            schedule_tiles(a);
        } else if (warp == LOADER) {
            load_tiles(a);
        }
    } else if (warp >= SUMS_WARP) {
        rapt_give_registers(DQ_REGISTERS);
        add_query_gradients(a);
        leave_tmem();
    } else {
        rapt_take_registers(SCORE_REGISTERS);
        score_tiles(a, warp / GROUP_WARPS);
        leave_tmem();
    }
}

RAPT_KERNEL(backward, blackwell_backward_arguments, BLACKWELL_THREADS, 1)
