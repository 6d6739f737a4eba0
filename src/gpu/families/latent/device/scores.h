/* A warpgroup's product of a tile of queries, most of which it holds in registers, and a step's
 * keys. */
#ifndef RAPT_LATENT_SCORES_H
#define RAPT_LATENT_SCORES_H

#include "gpu/families/latent/device/copiers.h"

#define PANEL_WORDS (4 * PANEL_STEPS)

/* As rapt_fragment_offset for this warp's rows of a panel, but it takes no register between uses.
 */
RAPT_INLINE int own_fragment(void) {
    uint32_t thread = rapt_thread_anew();
    return rapt_lane_fragment_offset((int)(thread % RAPT_LANES), LATENT_ROWS,
                                     (int)(16 * (thread / RAPT_LANES & 3)), 0);
}

RAPT_INLINE void read_panel(uint32_t *words, int panel, int at) {
    RAPT_EACH (step, PANEL_STEPS) rapt_ldmatrix(words + 4 * step, panel + (at ^ 32 * step), false);
}

RAPT_INLINE void write_panel(int panel, int at, const uint32_t *words) {
    RAPT_EACH (step, PANEL_STEPS) rapt_stmatrix(panel + (at ^ 32 * step), words + 4 * step, false);
}

/* Takes the rows that have arrived in the rings. The first `held` of their panels go to `words`,
 * and the others to AT.queries. */
RAPT_INLINE void take_rows(ring_pair rings, int panels, int held, uint32_t *words) {
    RAPT_EACH (back, 2) await_full(rings, !back);
    int at = own_fragment();
    RAPT_EACH (n, panels) {
        int panel = panels - 1 - n;
        uint32_t *own = words + (panel < held ? panel * PANEL_WORDS : 0);
        read_panel(own, panel_at(rings, panel), at);
        if (panel >= held) write_panel(AT.queries + (panel - held) * LATENT_PANEL_BYTES, at, own);
    }
    rapt_pin_words(words, held * PANEL_WORDS);
    /* This also keeps free_rows behind the reads: see arrive_after_reads. */
    rapt_publish_shared();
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
    RAPT_EACH (half, 2) {
        rapt_interval seen = {0, LATENT_ROWS};
        if (!LISTS) {
            query q = query_of(in->heads, &record->part.unit, rapt_row_anew(half));
            seen = rapt_band_row(&record->band, q.index);
            seen = rapt_interval{seen.begin - step.column, seen.end - step.column};
        }
        RAPT_EACH (word, 2) {
            uint32_t bits = step.present[word] & rapt_low_bits(seen.end - 32 * word) &
                            ~rapt_low_bits(seen.begin - 32 * word);
            bits >>= 2 * (rapt_thread_anew() & 3);
            RAPT_EACH (n, SCORES / 2) {
                if (rapt_sum_half(n) == half && !(bits >> rapt_sum_column(n) & 1))
                    s[word * SCORES / 2 + n] = -RAPT_INFINITY;
            }
        }
    }
}

#endif
