/* Backward over inverted lists. A block has a warpgroup for each 64 keys of a piece.
 *
 * It holds a tile's piece of K and V, and keeps dK and dV in registers while it steps through the
 * rows that picked it. Each row's dQ over that piece is a part, which combine.cu joins. At the
 * tile's end dK and dV are added to sums in the workspace, which finish.cu converts.
 *
 * Shared memory has K, V, two steps of Q and dO, and one of P and dS. The block meets twice in a
 * step, because the products for dK and dV read every warp's rows. Two warpgroups share out the
 * copies, and take turns to make dQ. */
#define GROUPS (TILE_K / 64)
#include "gpu/families/lists/device/steps.h"

#define AT lists_layout_of(true, TILE_K, DIM_QK, DIM_V)

typedef struct key_gradients {
    float dk[DIM_QK / 2], dv[DIM_V / 2];
} key_gradients;

/* What a lane has fetched for its row of a step. */
typedef struct fetched_row {
    int pick;
    lists_row numbers;
} fetched_row;

/* From the start of K or V to this warpgroup's rows, and from that of P or dS to its panel. */
RAPT_INLINE int own_keys(void) {
    return own_group() * GROUP_KEYS * RAPT_PANEL_BYTES;
}

RAPT_INLINE int stage_of(int first) {
    return first / LISTS_STEP_ROWS % 2 * AT.stage_bytes;
}

RAPT_INLINE fetched_row start_step(const lists_arguments *a, const open_tile *t, int first,
                                   int pick) {
    const rapt_problem *p = &a->p;
    tile_row row = row_of(a, t, first + lane_row(), pick);
    if (own_group() == 0) copy_queries(a, t, row, AT.q + stage_of(first), &p->q, DIM_QK, p->dim_qk);
    if (own_group() == GROUPS - 1)
        copy_queries(a, t, row, AT.d_out + stage_of(first), &p->d_out, DIM_V, p->dim_v);
    rapt_copy_commit();
    fetched_row fetched = {pick, {0.0f, 0.0f, 0.0f}};
    if (pick != NO_PICK)
        fetched.numbers = a->rows[(t->unit.first_list + row.query) * a->group.value + row.head];
    return fetched;
}

/* Starts sum = a step's Q or dO, times K or V transposed. */
RAPT_INLINE void multiply_along(float (&sum)[SCORES], int queries, int keys, int dim) {
    rapt_operand left = rapt_operand_at(queries, LISTS_STEP_ROWS);
    rapt_operand right = rapt_operand_at(keys + own_keys(), TILE_K);
    rapt_products_begin();
    RAPT_EACH (step, dim / 16) {
        rapt_wgmma<TYPE, 0, 0>(sum, rapt_descriptor(left, LISTS_STEP_ROWS, step, false),
                               rapt_descriptor(right, TILE_K, step, false), step > 0);
    }
    rapt_products_commit();
}

/* Starts sum += P or dS transposed, times a step's dO or Q. */
template <int COUNT> RAPT_INLINE void add_across(float (&sum)[COUNT], int weights, int queries) {
    rapt_operand left = rapt_operand_at(weights + own_keys(), LISTS_STEP_ROWS);
    rapt_operand right = rapt_operand_at(queries, LISTS_STEP_ROWS);
    rapt_products_begin();
    RAPT_EACH (step, LISTS_STEP_ROWS / 16) {
        rapt_wgmma<TYPE, 1, 1>(sum, rapt_descriptor(left, LISTS_STEP_ROWS, step, true),
                               rapt_descriptor(right, LISTS_STEP_ROWS, step, true), true);
    }
    rapt_products_commit();
}

RAPT_INLINE void write_weights(int to, const uint32_t *words) {
    RAPT_EACH (step, GROUP_KEYS / 16) {
        int offset = rapt_fragment_offset(LISTS_STEP_ROWS, warp_first_row(), step);
        rapt_stmatrix(to + own_keys() + offset, words + 4 * step, false);
    }
}

/* Writes P, and leaves it in `s`, times the score's derivative. Rows that are `plain` see the whole
 * tile, and have no huge score. */
RAPT_INLINE void find_probabilities(const lists_arguments *a, const open_tile *t,
                                    const tile_row rows[2], const rapt_row_stats stats[2], float *s,
                                    bool plain) {
    const row_scoring scoring[2] = {scoring_of(a, t, rows[0]), scoring_of(a, t, rows[1])};
    float rate = RAPT_LOG2E * pending_scale(&a->p, a->p.scale);
    uint32_t words[SCORES / 2];
    RAPT_EACH (n, SCORES / 2) {
        rapt_row_stats own = stats[n % 2];
        float pair[2], offset = -RAPT_LOG2E * (own.reference + own.log_sum);
        RAPT_EACH (j, 2) {
            int i = 2 * n + j;
            rapt_score score = hooked(scoring, i, s[i]);
            s[i] = pair[j] =
                plain ? rapt_exp2(rapt_fma(score.value, rate, offset))
                      : rapt_probability(whole_score(scoring, i, score.value, true), own);
            if (RAPT_DEFINES_DERIVATIVE) s[i] = rapt_chained(s[i], s[i], score.derivative);
        }
        words[n] = rapt_pack(TYPE, pair[0], pair[1]);
    }
    write_weights(AT.p, words);
}

RAPT_INLINE void pin_sums(key_gradients *sums) {
    rapt_pin(sums->dk, DIM_QK / 2);
    rapt_pin(sums->dv, DIM_V / 2);
}

/* Starts dQ = dS K from every warpgroup's dS, which shared memory has. */
RAPT_INLINE void multiply_shared_ds(float (&dq)[DIM_QK / 2]) {
    rapt_operand ds = rapt_operand_at(AT.ds, LISTS_STEP_ROWS), k = rapt_operand_at(AT.k, TILE_K);
    rapt_products_begin();
    RAPT_EACH (step, TILE_K / 16) {
        rapt_wgmma<TYPE, 0, 1>(dq, rapt_descriptor(ds, LISTS_STEP_ROWS, step, false),
                               rapt_descriptor(k, TILE_K, step, true), step > 0);
    }
    rapt_products_commit();
}

RAPT_INLINE void await_all_weights(void) {
    rapt_publish_shared();
    rapt_barrier();
}

/* The second half of a step: dQ = dS K, dV += P' dO and dK += dS' Q. Two warpgroups run different
 * copies of this, so they have waited for every warp's P and dS before they part. */
RAPT_INLINE void add_gradients(const lists_arguments *a, const tile_row rows[2], int first,
                               uint32_t *ds, key_gradients *sums, bool makes_dq) {
    float dq[DIM_QK / 2];
    if (GROUPS == 1) {
        rapt_multiply_across<TYPE>(dq, ds, rapt_operand_at(AT.k, TILE_K), TILE_K / 16, false);
        await_all_weights();
    } else if (makes_dq) {
        multiply_shared_ds(dq);
    }
    add_across(sums->dv, AT.p, AT.d_out + stage_of(first));
    add_across(sums->dk, AT.ds, AT.q + stage_of(first));

    /* Write dQ's parts while the other two run. */
    if (makes_dq) {
        rapt_products_wait(2);
        rapt_pin(dq, DIM_QK / 2);
        if (GROUPS == 1) rapt_pin_words(ds, SCORES / 2);
        if (a->parts) {
            RAPT_EACH (half, 2) write_part(a, rows[half], dq, DIM_QK, half);
        }
    }
    rapt_products_wait(0);
    pin_sums(sums);
}

RAPT_INLINE void take_steps(const lists_arguments *a, const open_tile *t, key_gradients *sums) {
    int pick = pick_at(a, t, lane_row()), next = pick_at(a, t, LISTS_STEP_ROWS + lane_row());
    copy_keys(a, t, AT.k + own_keys(), AT.v + own_keys());
    fetched_row fetched = start_step(a, t, 0, pick);

    for (int first = 0; first < t->rows; first += LISTS_STEP_ROWS) {
        float s[SCORES], dp[SCORES];
        uint32_t ds[SCORES / 2];
        int q = AT.q + stage_of(first), d_out = AT.d_out + stage_of(first);

        /* Wait for every warp's rows. The last step's products have then ended, which frees the
         * other stage, P and dS. */
        rapt_copy_wait(0);
        rapt_publish_shared();
        rapt_barrier();

        /* Start S = Q K' and dP = dO V', and then the next step's copies. */
        multiply_along(s, q, AT.k, DIM_QK);
        multiply_along(dp, d_out, AT.v, DIM_V);
        tile_row rows[2];
        rapt_row_stats stats[2];
        float deltas[2];
        RAPT_EACH (half, 2) {
            rows[half] = held_row(a, t, first, fetched.pick, half);
            stats[half].reference =
                rapt_shuffle_float(fetched.numbers.reference, lane_of_half(half));
            stats[half].log_sum = rapt_shuffle_float(fetched.numbers.log_sum, lane_of_half(half));
            deltas[half] = rapt_shuffle_float(fetched.numbers.delta, lane_of_half(half));
        }
        bool huge = rapt_abs(fetched.numbers.reference) > RAPT_HUGE_SCORE;
        bool plain = !rapt_any(huge || !sees_all(a, t, fetched.pick));
        if (first + LISTS_STEP_ROWS < t->rows)
            fetched = start_step(a, t, first + LISTS_STEP_ROWS, next);
        next = pick_at(a, t, first + 2 * LISTS_STEP_ROWS + lane_row());

        /* Make P and dS. */
        rapt_products_wait(1);
        rapt_pin(s, SCORES);
        if (plain) {
            find_probabilities(a, t, rows, stats, s, true);
        } else {
            find_probabilities(a, t, rows, stats, s, false);
        }
        rapt_products_wait(0);
        rapt_pin(dp, SCORES);
        RAPT_EACH (i, SCORES) s[i] = rapt_score_gradient(s[i], dp[i], deltas[rapt_sum_half(i)]);
        pack_pairs(ds, s, SCORES, TYPE);
        rapt_pin_words(ds, SCORES / 2);
        write_weights(AT.ds, ds);
        if (GROUPS > 1) await_all_weights();

        /* Two copies, so that dQ's registers are plainly free in one. */
        if (first / LISTS_STEP_ROWS % GROUPS == own_group()) {
            add_gradients(a, rows, first, ds, sums, true);
        } else {
            add_gradients(a, rows, first, ds, sums, false);
        }
    }
}

RAPT_INLINE void add_row(float *to, const float *sum, int dim, int half) {
    RAPT_EACH (n, dim / 16) {
        const float *x = sum + 8 * n + 2 * half;
        const float quad[4] = {x[0], x[1], x[4], x[5]};
        rapt_atomic_add4(to + 16 * n, quad);
    }
}

RAPT_INLINE void add_sums(const lists_arguments *a, const open_tile *t, const key_gradients *sums) {
    const rapt_problem *p = &a->p;
    int64_t entry = p->keys.offsets ? t->unit.kv_head : t->unit.kv_head * p->batch + t->unit.batch;
    RAPT_EACH (half, 2) {
        int column = t->columns.begin + rapt_thread_row(half);
        if (column >= t->columns.end) continue;
        float *to = key_sums_of(a, entry * p->len_k + t->unit.key_start + column);
        add_row(to, sums->dk, DIM_QK, half);
        add_row(to + DIM_QK, sums->dv, DIM_V, half);
    }
}

RAPT_INLINE void backward(const lists_arguments *a) {
    RAPT_ASSUME(GROUP_KEYS == LISTS_STEP_ROWS && GROUPS <= 2, "own_keys serves K and P alike");
    rapt_await_previous();
    rapt_release_next();
    open_tile tile;
    for (uint32_t ticket = rapt_block(); find_tile(a, ticket, &tile);
         ticket = next_ticket(a, AT.ticket)) {
        key_gradients sums = {};
        pin_sums(&sums);
        take_steps(a, &tile, &sums);
        if (a->key_sums) add_sums(a, &tile, &sums);
    }
}

RAPT_KERNEL(backward, lists_arguments, GROUPS *RAPT_GROUP_THREADS, BLOCKS)
