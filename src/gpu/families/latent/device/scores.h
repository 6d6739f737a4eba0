/* A warpgroup's product of a tile of queries, most of which it holds in registers, and a step's
 * keys. */
#ifndef RAPT_LATENT_SCORES_H
#define RAPT_LATENT_SCORES_H

#include "gpu/families/latent/device/copiers.h"

#define PANEL_WORDS (4 * PANEL_STEPS)

RAPT_INLINE int warp_first_row(void) {
    return 16 * (rapt_warp() & 3);
}

/* Takes the rows that have arrived in the rings. The first `held` of their panels go to `words`,
 * and the others to AT.queries. */
RAPT_INLINE void take_rows(ring_pair rings, int panels, int held, uint32_t *words) {
    RAPT_EACH (back, 2) await_full(rings, !back);
    RAPT_EACH (n, panels) {
        int panel = panels - 1 - n;
        uint32_t *own = words + (panel < held ? panel * PANEL_WORDS : 0);
        read_fragments(own, panel_at(rings, panel), LATENT_ROWS, warp_first_row(), PANEL_STEPS);
        RAPT_EACH (step, panel < held ? 0 : PANEL_STEPS) {
            int at = rapt_fragment_offset(LATENT_ROWS, warp_first_row(), step);
            rapt_stmatrix(AT.queries + (panel - held) * LATENT_PANEL_BYTES + at, own + 4 * step,
                          false);
        }
    }
    rapt_pin_words(words, held * PANEL_WORDS);
}

RAPT_INLINE void free_rows(ring_pair *rings) {
    rapt_warp_barrier();
    RAPT_EACH (back, 2) warp_arrive(empty_barrier(*rings, !back));
    advance_rings(rings);
}

/* Asked early, the answer's latency is hidden. */
RAPT_INLINE bool has_landed(ring_pair rings, bool front) {
    return rapt_peek(full_barrier(rings, front), front ? rings.front.parity : rings.back.parity);
}

/* Unlike TMA's, the copiers' writes need a proxy fence. */
RAPT_INLINE void await_keys(ring_pair rings, bool front, bool landed) {
    if (__builtin_expect(!landed, 0)) await_full(rings, front);
    if (!BOXES) rapt_publish_shared();
}

/* Starts the product over the first `panels` panels: the front's, which the caller has awaited, and
 * then the back's. */
RAPT_INLINE void multiply_keys(float (&s)[SCORES], ring_pair rings, int panels, int held,
                               const uint32_t *words) {
    bool landed = false;
    RAPT_EACH (back, 2) {
        int first = back ? 0 : LATENT_BACK_PANELS, end = back ? LATENT_BACK_PANELS : panels;
        if (back) await_keys(rings, false, landed);
        rapt_operand keys = rapt_operand_at(panel_at(rings, first), LATENT_ROWS);
        rapt_operand queries = rapt_operand_at(AT.queries, LATENT_ROWS);
        rapt_products_begin();
        RAPT_EACH (n, (end - first) * PANEL_STEPS) {
            int step = first * PANEL_STEPS + n;
            if (!back && step == (end - 2) * PANEL_STEPS) landed = has_landed(rings, false);
            uint64_t b = rapt_descriptor(keys, LATENT_ROWS, n, false);
            if (step < held * PANEL_STEPS) {
                rapt_wgmma<TYPE, 0, 0>(s, words + 4 * step, b, back || n > 0);
            } else {
                uint64_t a =
                    rapt_descriptor(queries, LATENT_ROWS, step - held * PANEL_STEPS, false);
                rapt_wgmma<TYPE, 0, 0>(s, a, b, back || n > 0);
            }
        }
    }
    rapt_products_commit();
}

/* Puts -inf in place of each score that is hidden. */
RAPT_INLINE void hide_scores(const latent_inputs *in, const latent_record *record, latent_step step,
                             float *s) {
    if (__builtin_expect(!~(step.present[0] & step.present[1]) && !step.edge, 1)) return;
    RAPT_EACH (half, 2) {
        rapt_interval seen = {0, LATENT_ROWS};
        if (!LISTS) {
            query q = query_of(in->heads, &record->part.unit, rapt_thread_row(half));
            seen = rapt_band_row(&record->band, q.index);
            seen = rapt_interval{seen.begin - step.column, seen.end - step.column};
        }
        RAPT_EACH (word, 2) {
            uint32_t bits = step.present[word] & rapt_low_bits(seen.end - 32 * word) &
                            ~rapt_low_bits(seen.begin - 32 * word);
            bits >>= rapt_thread_column();
            RAPT_EACH (n, SCORES / 2) {
                if (rapt_sum_half(n) == half && !(bits >> rapt_sum_column(n) & 1))
                    s[word * SCORES / 2 + n] = -RAPT_INFINITY;
            }
        }
    }
}

#endif
