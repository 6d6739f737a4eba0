/* dBias on Hopper, for a bias with a value for each query and key. It runs after backward, and
 * reads the rows that `prepare` wrote.
 *
 * A persistent block takes tiles of dBias. For each sequence and head that is summed into a tile,
 * in a fixed order, it makes the scores and dP again and adds dS up in registers.
 *
 * Warp roles. Two consumer warpgroups each own 64 queries. In the third, warp 0 loads the operands
 * a panel at a time, so that any head dim fits, and warp 1 loads the bias.
 *
 * Shared memory (bias_gradient_arguments.h) is a ring of BIAS_STAGES stages, each a panel of Q and
 * of K or a panel of dO and of V, and then a ring of BIAS_BUFFERS tiles of the bias.
 *
 * Barriers. Each stage and each tile of the bias has a "full" one that TMA completes, and an
 * "empty" one that counts consumer warps. Nothing describes a step to the consumers: they and the
 * loaders work out the same steps, and skip the same hidden ones. */
#include "gpu/families/hopper/device/bias_gradient_arguments.h"
#include "gpu/families/hopper/device/scores.h"

#define SCORES (BIAS_TILE / 2)
#define PANEL_COLUMNS (RAPT_PANEL_BYTES / 2)

/* A tile's corner, and one of the sequences and heads that are summed into it. */
typedef struct bias_step {
    int batch, head, first_row, first_key;
} bias_step;

RAPT_INLINE int take_digit(uint32_t *number, uint32_t base) {
    int digit = *number % base;
    *number /= base;
    return digit;
}

RAPT_INLINE bias_step tile_corner(const bias_gradient_arguments *a, uint32_t tile) {
    bias_step corner;
    corner.first_key = BIAS_TILE * take_digit(&tile, rapt_ceil_div((int)a->p.len_k, BIAS_TILE));
    corner.first_row = BIAS_TILE * take_digit(&tile, rapt_ceil_div((int)a->p.len_q, BIAS_TILE));
    corner.head = take_digit(&tile, (uint32_t)a->p.heads_q / a->summed_heads);
    corner.batch = tile;
    return corner;
}

RAPT_INLINE bias_step step_of(const bias_gradient_arguments *a, bias_step corner, uint32_t n) {
    corner.head += take_digit(&n, a->summed_heads);
    corner.batch += n;
    return corner;
}

RAPT_INLINE rapt_band band_of(const rapt_problem *p, bias_step step) {
    return rapt_band_of(p, rapt_query_span(p, step.batch), rapt_key_span(p, step.batch));
}

/* As rapt_tile_kind, but a step that the band hides does not keep anything either. */
RAPT_INLINE int kind_of(const bias_gradient_arguments *a, const rapt_band *band, bias_step step) {
    rapt_interval any = rapt_band_any(band, step.first_row, BIAS_TILE);
    if (any.end <= step.first_key || any.begin >= step.first_key + BIAS_TILE) return 0;
    if (!MASKS) return RAPT_TILE_KEEPS;
    return rapt_tile_kind(&a->tile_map, step.batch, step.head, step.first_row, BIAS_TILE,
                          step.first_key, BIAS_TILE);
}

RAPT_INLINE void load_operands(rapt_ring *ring, int dim, const tensor_map *row_map,
                               rapt_corner rows, const tensor_map *key_map, rapt_corner keys) {
    RAPT_NO_UNROLL
    for (int column = 0; column < dim; column += PANEL_COLUMNS) {
        int barrier = BIAS_AT_STAGE_FULL + 8 * ring->slot;
        int to = ring->slot * BIAS_STAGE_BYTES;
        rows.at[0] = keys.at[0] = column;
        /* The consumers' products of an earlier panel may still be reading the stage. */
        rapt_wait(BIAS_AT_STAGE_EMPTY + 8 * ring->slot, ring->parity ^ 1);
        if (rapt_elect()) {
            rapt_arrive_expecting(barrier, BIAS_STAGE_BYTES);
            rapt_box_load(to, row_map, rows, barrier, RAPT_EVICT_NORMAL);
            rapt_box_load(to + BIAS_PANEL_BYTES, key_map, keys, barrier, RAPT_EVICT_NORMAL);
        }
        rapt_ring_advance(ring, BIAS_STAGES);
    }
}

RAPT_INLINE void load_steps(const bias_gradient_arguments *a) {
    rapt_ring ring = {0, 0};
    for (int tile = rapt_block(); tile < a->tiles; tile += rapt_block_count()) {
        bias_step corner = tile_corner(a, tile);
        for (int n = 0; n < a->summed_batch * a->summed_heads; n++) {
            bias_step at = step_of(a, corner, n);
            rapt_band band = band_of(&a->p, at);
            if (!(rapt_uniform(kind_of(a, &band, at)) & RAPT_TILE_KEEPS)) continue;
            int kv_head = (uint32_t)at.head / (uint32_t)rapt_group_size(&a->p);
            int rows = band.rows - at.first_row;
            int keys = band.columns - at.first_key;
            load_operands(&ring, DIM_QK, &a->q,
                          token_corner(a->q_axes, at.batch, at.head, at.first_row, rows), &a->k,
                          token_corner(a->k_axes, at.batch, kv_head, at.first_key, keys));
            load_operands(&ring, DIM_V, &a->d_out,
                          token_corner(a->d_out_axes, at.batch, at.head, at.first_row, rows), &a->v,
                          token_corner(a->v_axes, at.batch, kv_head, at.first_key, keys));
        }
    }
}

RAPT_INLINE void load_biases(const bias_gradient_arguments *a) {
    rapt_ring ring = {0, 0};
    for (int tile = rapt_block(); tile < a->tiles; tile += rapt_block_count()) {
        bias_step at = tile_corner(a, tile);
        int barrier = BIAS_AT_TILE_FULL + 8 * ring.slot;
        rapt_corner corner = token_corner(a->bias_axes, at.batch, at.head, at.first_row,
                                          (int)a->p.len_q - at.first_row);
        corner.at[0] = at.first_key;
        /* Every step of an earlier tile reads this buffer. */
        rapt_wait(BIAS_AT_TILE_EMPTY + 8 * ring.slot, ring.parity ^ 1);
        if (rapt_elect()) {
            rapt_arrive_expecting(barrier, BIAS_TILE_BYTES);
            load_panels(BIAS_AT_TILES + ring.slot * BIAS_TILE_BYTES, BIAS_TILE, BIAS_TILE, &a->bias,
                        corner, barrier, RAPT_EVICT_FIRST);
        }
        rapt_ring_advance(&ring, BIAS_BUFFERS);
    }
}

RAPT_INLINE void free_last_stage(rapt_ring ring, int back) {
    warp_arrive(BIAS_AT_STAGE_EMPTY + 8 * ((ring.slot + BIAS_STAGES - back) % BIAS_STAGES));
}

/* Only the last panel's product is left running, and only its stage is left to be freed. */
RAPT_INLINE void multiply_panels(float (&sum)[SCORES], rapt_ring *ring, int consumer, int dim,
                                 bool follows) {
    RAPT_UNROLL
    for (int column = 0; column < dim; column += PANEL_COLUMNS) {
        /* Start this panel's product, once it has loaded. */
        int stage = ring->slot * BIAS_STAGE_BYTES;
        rapt_wait(BIAS_AT_STAGE_FULL + 8 * ring->slot, ring->parity);
        rapt_operand rows =
            rapt_operand_at(stage + consumer * HOPPER_GROUP_ROWS * RAPT_PANEL_BYTES, BIAS_TILE);
        rapt_operand keys = rapt_operand_at(stage + BIAS_PANEL_BYTES, BIAS_TILE);
        rapt_products_begin();
        RAPT_UNROLL
        for (int step = 0; step < rapt_min(dim - column, PANEL_COLUMNS) / 16; step++) {
            rapt_wgmma<TYPE, 0, 0>(sum, rapt_descriptor(rows, BIAS_TILE, step, false),
                                   rapt_descriptor(keys, BIAS_TILE, step, false), column || step);
        }
        rapt_products_commit();
        rapt_ring_advance(ring, BIAS_STAGES);

        /* Wait for the previous panel's product, and free its stage. */
        if (!column && !follows) continue;
        rapt_products_wait(1);
        free_last_stage(*ring, 2);
    }
}

/* A row that does not exist takes the last one's place. */
RAPT_INLINE int nearest_row(const score_place *at, int half) {
    return rapt_min(at->rows[half], at->band.rows - 1);
}

/* Where a row lies in the workspace's arrays. */
RAPT_INLINE int64_t row_place(const bias_gradient_arguments *a, const score_place *at, int half) {
    uint32_t row = nearest_row(at, half);
    int block = (int)padded_first_block(&a->p.queries, (int)a->p.len_q, at->batch, 0, ENTRY_ROWS);
    return 2 * ENTRY_ROWS * (int64_t)backward_entry(&a->w, at->heads[0], block + row / ENTRY_ROWS) +
           backward_row_index(row % ENTRY_ROWS);
}

RAPT_INLINE void find_exponents(const bias_gradient_arguments *a, const score_place *at, float *s,
                                const float offsets[2]) {
    if (__builtin_expect(rapt_any(offsets[0] == RAPT_INFINITY), 0)) {
        RAPT_UNROLL
        for (int half = 0; half < 2; half++) {
            rapt_row_stats stats =
                rapt_saved_row(&a->p, at->batch, nearest_row(at, half), at->heads[0]);
            RAPT_UNROLL
            for (int i = 0; i < SCORES; i++) {
                if (rapt_sum_half(i) == half) s[i] = RAPT_LOG2E * rapt_log_probability(s[i], stats);
            }
            rapt_pin(s, SCORES);
        }
        return;
    }
    RAPT_UNROLL
    for (int i = 0; i < SCORES; i++) s[i] = rapt_fma(s[i], RAPT_LOG2E, offsets[rapt_sum_half(i)]);
}

RAPT_INLINE void add_step(const bias_gradient_arguments *a, bias_step step, rapt_ring *ring,
                          int consumer, int bias, float *total) {
    const rapt_problem *p = &a->p;
    int first_row = step.first_row + consumer * HOPPER_GROUP_ROWS;
    int row = first_row + rapt_thread_row(0);
    score_place at = {band_of(p, step),
                      false,
                      {row, row + 8},
                      {step.head, step.head},
                      step.first_key,
                      step.batch,
                      0,
                      0};

    /* Skip a hidden step, as the loader does. */
    int kind = rapt_uniform(kind_of(a, &at.band, step));
    if (!(kind & RAPT_TILE_KEEPS)) return;
    bool edge =
        rapt_uniform(kind != RAPT_TILE_KEEPS || first_row + HOPPER_GROUP_ROWS > at.band.rows ||
                     !rapt_interval_covers(rapt_band_all(&at.band, first_row, HOPPER_GROUP_ROWS),
                                           at.column, BIAS_TILE));

    /* Fetch the rows' terms and draw dropout, before any product is running. */
    float offsets[2], minus_delta[2];
    RAPT_UNROLL
    for (int half = 0; half < 2; half++) {
        const float *terms = a->w.rows + row_place(a, &at, half);
        offsets[half] = terms[0];
        minus_delta[half] = at.rows[half] < at.band.rows ? terms[ENTRY_ROWS] : 0.0f;
    }
    uint32_t kept[BIAS_TILE / 16];
    if (DROPOUT) {
        rapt_dropout dropout = rapt_dropout_of(p, step.batch, step.head);
        draw_dropout(kept, BIAS_TILE / 16, &dropout, false,
                     rapt_query_span(p, step.batch).position + row, at.band.origin + at.column);
    }

    /* Make the scores and start dP. The waits among dP's panels cover the scores. */
    float s[SCORES], dp[SCORES];
    multiply_panels(s, ring, consumer, DIM_QK, false);
    multiply_panels(dp, ring, consumer, DIM_V, true);
    rapt_pin(s, SCORES);

    /* Turn the scores into P, while dP's last panel runs. */
    take_steps(s, NULL, SCORES, p, p->scale, &at, bias, BIAS_TILE);
    find_exponents(a, &at, s, offsets);
    if (edge) {
        const function_bits asked = ask_mask_mod(SCORES, p, &at);
        mask_scores(s, SCORES, -RAPT_INFINITY, p, &at, kind != RAPT_TILE_KEEPS, &asked);
        RAPT_UNROLL
        for (int i = 0; i < SCORES; i++) {
            if (at.rows[rapt_sum_half(i)] >= at.band.rows) s[i] = -RAPT_INFINITY;
        }
    }
    RAPT_UNROLL
    for (int i = 0; i < SCORES; i++) s[i] = rapt_exp2(s[i]);

    /* Wait for dP, and add dS = P (dP - delta) to the tile. */
    float gain = DROPOUT ? rapt_dropout_gain(p) : 1.0f;
    rapt_products_wait(0);
    rapt_pin(dp, SCORES);
    free_last_stage(*ring, 1);
    RAPT_UNROLL
    for (int i = 0; i < SCORES; i++) {
        total[i] += s[i] * centred_dp(dp[i], minus_delta[rapt_sum_half(i)], gain, kept, false, i);
    }
}

RAPT_INLINE void consume(const bias_gradient_arguments *a, int consumer) {
    const rapt_problem *p = &a->p;
    rapt_ring stages = {0, 0}, buffers = {0, 0};
    for (int tile = rapt_block(); tile < a->tiles; tile += rapt_block_count()) {
        bias_step corner = tile_corner(a, tile);
        float total[SCORES] = {};

        /* Add up the steps, which all read the same tile of the bias. */
        rapt_wait(BIAS_AT_TILE_FULL + 8 * buffers.slot, buffers.parity);
        RAPT_NO_UNROLL
        for (int n = 0; n < a->summed_batch * a->summed_heads; n++) {
            add_step(a, step_of(a, corner, n), &stages, consumer,
                     BIAS_AT_TILES + buffers.slot * BIAS_TILE_BYTES, total);
        }

        /* Free that once every lane has read it, and write dBias. */
        arrive_after_reads(BIAS_AT_TILE_EMPTY + 8 * buffers.slot);
        rapt_ring_advance(&buffers, BIAS_BUFFERS);
        int row = corner.first_row + consumer * HOPPER_GROUP_ROWS;
        store_rows(total, BIAS_TILE, 1.0f, &p->d_bias, BIAS_TYPE,
                   rapt_offset(&p->d_bias, corner.batch, row, corner.head, corner.first_key),
                   (int)p->len_q - row, (int)p->len_k - corner.first_key);
    }
}

RAPT_INLINE void bias_gradient(const bias_gradient_arguments *a) {
    RAPT_ASSUME(DIM_QK % 16 == 0 && DIM_V % 16 == 0, "a head is whole products of 16 dims");
    RAPT_ASSUME(STAGED_BIAS && (BIAS_TYPE == RAPT_F16 || BIAS_TYPE == RAPT_BF16),
                "the bias is staged, in 16 bits");
    RAPT_ASSUME(ENTRY_ROWS % 16 == 0, "backward_row_index keeps a row within its entry");
    RAPT_ASSUME(BIAS_STAGES >= 2, "a stage is freed only after the next one has loaded");
    rapt_mbarriers_init(BIAS_AT_STAGE_FULL, BIAS_STAGES, 1);
    rapt_mbarriers_init(BIAS_AT_STAGE_EMPTY, BIAS_STAGES, 4 * BIAS_CONSUMERS);
    rapt_mbarriers_init(BIAS_AT_TILE_FULL, BIAS_BUFFERS, 1);
    rapt_mbarriers_init(BIAS_AT_TILE_EMPTY, BIAS_BUFFERS, 4 * BIAS_CONSUMERS);
    rapt_mbarrier_publish();
    rapt_barrier();
    rapt_await_previous();
    rapt_release_next();
    int warp = rapt_uniform(rapt_warp());
    if (warp >= 4 * BIAS_CONSUMERS) {
        rapt_give_registers(40);
        if (warp == 4 * BIAS_CONSUMERS) {
            load_steps(a);
        } else if (warp == 4 * BIAS_CONSUMERS + 1) {
            load_biases(a);
        }
    } else {
        rapt_take_registers(232);
        consume(a, warp / 4);
    }
}

RAPT_KERNEL(bias_gradient, bias_gradient_arguments, BIAS_THREADS, 1)
