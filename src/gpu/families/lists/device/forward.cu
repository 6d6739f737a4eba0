/* Forward over inverted lists. A block is one warpgroup, and several share a multiprocessor.
 *
 * It holds a tile's piece of K and V, and steps through the rows that picked it. Each row gets a
 * softmax over that piece alone, and combine.cu joins the parts.
 *
 * Shared memory has K, V and one step of Q. Each warp takes its own rows of Q into registers, so
 * the block meets only between tiles, and the next rows can load during the whole of a step. */
#define GROUPS 1
#include "gpu/families/lists/device/steps.h"

#define AT lists_layout_of(false, TILE_K, DIM_QK, DIM_V)

RAPT_INLINE void start_queries(const lists_arguments *a, const open_tile *t, int first, int pick) {
    copy_queries(a, t, row_of(a, t, first + lane_row(), pick), AT.q, &a->p.q, DIM_QK, a->p.dim_qk);
    rapt_copy_commit();
}

RAPT_INLINE void start_scores(float (&s)[SCORES], uint32_t *q) {
    read_fragments(q, AT.q, LISTS_STEP_ROWS, warp_first_row(), DIM_QK / 16);
    rapt_pin_words(q, DIM_QK / 4);
    rapt_operand k = rapt_operand_at(AT.k, TILE_K);
    rapt_products_begin();
    RAPT_EACH (step, DIM_QK / 16)
        rapt_wgmma<TYPE, 0, 0>(s, q + 4 * step, rapt_descriptor(k, TILE_K, step, false), step > 0);
    rapt_products_commit();
}

RAPT_INLINE void find_scores(const lists_arguments *a, const open_tile *t, const tile_row rows[2],
                             float *s, bool edge) {
    const row_scoring scoring[2] = {scoring_of(a, t, rows[0]), scoring_of(a, t, rows[1])};
    RAPT_EACH (i, SCORES) s[i] = whole_score(scoring, i, hooked(scoring, i, s[i]).value, edge);
}

/* Turns scores into packed weights. */
RAPT_INLINE void weigh(float *s, uint32_t *weights, lists_total totals[2]) {
    float tops[2] = {-RAPT_INFINITY, -RAPT_INFINITY};
    RAPT_EACH (i, SCORES) tops[rapt_sum_half(i)] = rapt_maximum(tops[rapt_sum_half(i)], s[i]);
    RAPT_EACH (half, 2) {
        totals[half] = lists_total{rapt_lanes_max(tops[half], LISTS_ROW_LANES), 0.0f};
        tops[half] = totals[half].reference == -RAPT_INFINITY ? 0.0f : totals[half].reference;
    }
    RAPT_EACH (i, SCORES) {
        s[i] = rapt_exp(s[i] - tops[rapt_sum_half(i)]);
        totals[rapt_sum_half(i)].sum += s[i];
    }
    pack_pairs(weights, s, SCORES, TYPE);
    rapt_pin_words(weights, SCORES / 2);
}

RAPT_INLINE void take_tile(const lists_arguments *a, const open_tile *t) {
    int pick = pick_at(a, t, lane_row()), next = pick_at(a, t, LISTS_STEP_ROWS + lane_row());
    copy_keys(a, t, AT.k, AT.v);
    start_queries(a, t, 0, pick);
    rapt_copy_wait(0);
    rapt_publish_shared();
    rapt_barrier();

    for (int first = 0; first < t->rows; first += LISTS_STEP_ROWS) {
        float s[SCORES], out[DIM_V / 2];
        uint32_t q[DIM_QK / 4], weights[SCORES / 2];

        /* Start Q K', and then the next step's copies: the product has taken this step's Q. */
        start_scores(s, q);
        rapt_warp_barrier();
        if (first + LISTS_STEP_ROWS < t->rows) start_queries(a, t, first + LISTS_STEP_ROWS, next);
        int later = pick_at(a, t, first + 2 * LISTS_STEP_ROWS + lane_row());
        const tile_row rows[2] = {held_row(a, t, first, pick, 0), held_row(a, t, first, pick, 1)};
        bool edge = rapt_any(!sees_all(a, t, pick));

        /* Weigh the scores, and start the weighted sum of V. */
        lists_total totals[2];
        rapt_products_wait(0);
        rapt_pin(s, SCORES);
        rapt_pin_words(q, DIM_QK / 4);
        if (edge) {
            find_scores(a, t, rows, s, true);
        } else {
            find_scores(a, t, rows, s, false);
        }
        weigh(s, weights, totals);
        rapt_multiply_across<TYPE>(out, weights, rapt_operand_at(AT.v, TILE_K), TILE_K / 16, false);

        /* Write the parts. */
        RAPT_EACH (half, 2) {
            totals[half].sum = rapt_lanes_sum(totals[half].sum, LISTS_ROW_LANES);
            if (rows[half].pick != NO_PICK && rapt_lane() % LISTS_ROW_LANES == 0)
                a->totals[part_row(a, rows[half].pick, rows[half].head)] = totals[half];
        }
        rapt_products_wait(0);
        rapt_pin(out, DIM_V / 2);
        rapt_pin_words(weights, SCORES / 2);
        RAPT_EACH (half, 2) write_part(a, rows[half], out, DIM_V, half);

        /* Wait for the warp's next rows of Q. */
        rapt_copy_wait(0);
        rapt_warp_barrier();
        pick = next;
        next = later;
    }
}

RAPT_INLINE void forward(const lists_arguments *a) {
    RAPT_ASSUME(TILE_K == 64 || TILE_K == 128, "a thread's columns of a row have a bit each");
    rapt_await_previous();
    rapt_release_next();
    open_tile tile;
    for (uint32_t ticket = rapt_block(); find_tile(a, ticket, &tile);
         ticket = next_ticket(a, AT.ticket))
        take_tile(a, &tile);
}

RAPT_KERNEL(forward, lists_arguments, LISTS_THREADS, BLOCKS)
