/* The first half of latent backward: P and dS for a chunk of queries (backward_arguments.h).
 *
 * Warp roles. The first warpgroup holds a tile's Q in registers, and makes P. The second holds its
 * dO, and makes dS. The third has the planner and the copiers, which send Q, dO and O through the
 * rings ahead of the keys.
 *
 * Shared memory (latent_layout_of) has the rings, and P in fp32 on its way between the two. Both
 * free every slot of the rings; handed_full and handed_empty count the warps of one each. */
#include "gpu/families/latent/device/backward_arguments.h"

#define FRONT_STAGES (weights_shape(PANELS).front_stages)
#define HANDED_STAGES (weights_shape(PANELS).handed_stages)
#define AT latent_layout_of(weights_shape(PANELS))

#include "gpu/families/latent/device/backward_schedule.h"
#include "gpu/families/latent/device/scores.h"
#include "rules/score.h"

#define THREADS (3 * RAPT_GROUP_THREADS)
#define PRODUCER_REGISTERS 56
#define CONSUMER_REGISTERS 224

RAPT_INLINE void pass_rows(ring_pair *rings) {
    RAPT_EACH (back, 2) await_full(*rings, !back);
    free_rows(rings);
}

/* A step's product, after which its keys are free. */
RAPT_INLINE void multiply_step(float (&s)[SCORES], ring_pair *rings, int panels,
                               const uint32_t *words) {
    await_keys(*rings, true, false);
    multiply_keys(s, *rings, panels, panels, words);
    rapt_products_wait(0);
    rapt_pin(s, SCORES);
    free_rows(rings);
}

RAPT_INLINE rapt_bytes16 *own_handed(int slot) {
    return (rapt_bytes16 *)rapt_shared(AT.handed) + slot * SCORES / 4 * RAPT_GROUP_THREADS +
           rapt_thread() % RAPT_GROUP_THREADS;
}

RAPT_INLINE void store_weights(char *panel, const float *s) {
    RAPT_EACH (half, 2) {
        RAPT_EACH (run, 2) {
            rapt_bytes16 eight;
            RAPT_EACH (n, 4) {
                const float *x = s + 16 * run + 4 * n + 2 * half;
                eight.word[n] = rapt_pack(TYPE, x[0], x[1]);
            }
            int unit = 4 * run + (rapt_lane() & 3);
            *(rapt_bytes16 *)(panel + rapt_tile_offset(LATENT_ROWS, rapt_thread_row(half), unit)) =
                eight;
        }
    }
}

RAPT_INLINE void make_probabilities(const latent_backward_arguments *a) {
    const rapt_problem *p = &a->in.p;
    ring_pair rings = {{0, 0}, {0, 0}};
    uint32_t queries[PANELS * PANEL_WORDS];
    for (int tile = 0, count = 0; int steps = await_record(tile); tile++) {
        const rapt_unit *unit = &record_of(tile)->part.unit;
        rapt_row_stats stats[2];
        RAPT_EACH (half, 2) {
            rapt_place at = query_place(&a->in, unit, rapt_thread_row(half));
            stats[half] = rapt_row_stats{RAPT_INFINITY, 0.0f};
            if (at.entry >= 0) stats[half] = rapt_saved_row(p, unit->b, at.entry, at.token);
        }
        take_rows(rings, PANELS, PANELS, queries);
        free_rows(&rings);
        RAPT_EACH (others, 2) pass_rows(&rings);

        char *weights = first_weights(a, unit);
        RAPT_NO_UNROLL
        for (int n = 0; n < steps; n++, count++, weights += step_weight_bytes(a)) {
            float s[SCORES];
            multiply_step(s, &rings, PANELS, queries);
            RAPT_EACH (i, SCORES) s[i] = rapt_rounded_product(s[i], p->scale);
            if (step_word(count)->edge) hide_scores(&a->in, record_of(tile), *step_word(count), s);
            free_places(count);
            RAPT_EACH (i, SCORES) s[i] = rapt_probability(s[i], stats[rapt_sum_half(i)]);

            rapt_ring handed = rapt_ring_at(count, HANDED_STAGES);
            rapt_wait(AT.handed_empty + 8 * handed.slot, handed.parity ^ 1);
            RAPT_EACH (quad, SCORES / 4) {
                rapt_bytes16 four;
                RAPT_EACH (i, 4) four.word[i] = rapt_float_bits(s[4 * quad + i]);
                own_handed(handed.slot)[quad * RAPT_GROUP_THREADS] = four;
            }
            rapt_warp_barrier();
            warp_arrive(AT.handed_full + 8 * handed.slot);
            store_weights(weights, s);
        }
        free_record(tile);
    }
}

/* Each row's dO.O, less its dLSE, from the rows of O that have arrived. */
RAPT_INLINE void find_deltas(const latent_inputs *in, const rapt_unit *unit, ring_pair rings,
                             const uint32_t *d_out, float deltas[2]) {
    float dots[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    RAPT_EACH (back, 2) await_full(rings, !back);
    RAPT_EACH (panel, LATENT_PANELS) {
        uint32_t out[PANEL_WORDS];
        read_panel(out, panel_at(rings, panel), own_fragment());
        RAPT_EACH (i, 2 * PANEL_WORDS) {
            float gradient = rapt_unpack(TYPE, d_out[panel * PANEL_WORDS + i / 2], i % 2);
            dots[i / 2 % 4] =
                rapt_fma(gradient, rapt_unpack(TYPE, out[i / 2], i % 2), dots[i / 2 % 4]);
        }
    }
    RAPT_EACH (half, 2) {
        rapt_place at = query_place(in, unit, rapt_thread_row(half));
        deltas[half] = rapt_lanes_sum(dots[half] + dots[half + 2], 4);
        if (at.entry >= 0)
            deltas[half] = rapt_row_delta(&in->p, unit->b, at.entry, at.token, deltas[half]);
    }
}

RAPT_INLINE void make_score_gradients(const latent_backward_arguments *a) {
    ring_pair rings = {{0, 0}, {0, 0}};
    uint32_t d_out[LATENT_PANELS * PANEL_WORDS];
    for (int tile = 0, count = 0; int steps = await_record(tile); tile++) {
        const rapt_unit *unit = &record_of(tile)->part.unit;
        float deltas[2];
        pass_rows(&rings);
        take_rows(rings, LATENT_PANELS, LATENT_PANELS, d_out);
        free_rows(&rings);
        find_deltas(&a->in, unit, rings, d_out, deltas);
        free_rows(&rings);

        char *weights = first_weights(a, unit) + LATENT_PANEL_BYTES;
        RAPT_NO_UNROLL
        for (int n = 0; n < steps; n++, count++, weights += step_weight_bytes(a)) {
            float d[SCORES];
            multiply_step(d, &rings, LATENT_PANELS, d_out);
            rapt_ring handed = rapt_ring_at(count, HANDED_STAGES);
            rapt_wait(AT.handed_full + 8 * handed.slot, handed.parity);
            RAPT_EACH (quad, SCORES / 4) {
                rapt_bytes16 four = own_handed(handed.slot)[quad * RAPT_GROUP_THREADS];
                RAPT_EACH (i, 4) {
                    d[4 * quad + i] = rapt_score_gradient(
                        rapt_bits_float(four.word[i]), d[4 * quad + i], deltas[rapt_sum_half(i)]);
                }
            }
            rapt_warp_barrier();
            warp_arrive(AT.handed_empty + 8 * handed.slot);
            store_weights(weights, d);
        }
        free_record(tile);
    }
}

RAPT_INLINE void copy_tiles(const latent_backward_arguments *a, int copier) {
    ring_pair rings = {{0, 0}, {0, 0}};
    for (int tile = 0, count = 0; int steps = await_record(tile); tile++) {
        const rapt_unit *unit = &record_of(tile)->part.unit;
        copy_queries(&a->in, &a->in.queries, true, unit, copier, &rings);
        copy_queries(&a->in, &a->d_out, false, unit, copier, &rings);
        copy_queries(&a->in, &a->out, false, unit, copier, &rings);
        free_record(tile);
        RAPT_NO_UNROLL
        for (int n = 0; n < steps; n++) copy_keys(&a->in, copier, count++, &rings);
    }
    end_copies();
}

RAPT_INLINE void weights(const latent_backward_arguments *a) {
    set_up_planner(LATENT_COPIERS + 4, THREADS / RAPT_LANES);
    set_up_rings(8);
    rapt_mbarriers_init(AT.handed_full, HANDED_STAGES, 4);
    rapt_mbarriers_init(AT.handed_empty, HANDED_STAGES, 4);
    rapt_mbarrier_publish();
    rapt_barrier();
    /* Until now, the previous kernel may have been reading the last chunk's weights. */
    rapt_await_previous();
    rapt_release_next();
    int warp = rapt_uniform(rapt_warp());
    if (warp >= 8) {
        rapt_give_registers(PRODUCER_REGISTERS);
        if (warp == 8) {
            plan_tiles(a, 1, 1);
        } else {
            copy_tiles(a, warp - 9);
        }
    } else {
        rapt_take_registers(CONSUMER_REGISTERS);
        if (warp < 4) {
            make_probabilities(a);
        } else {
            make_score_gradients(a);
        }
    }
}

RAPT_KERNEL(weights, latent_backward_arguments, THREADS, 1)
