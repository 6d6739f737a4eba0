/* Folds the chunks that forward's parts have left (chunks.h), and finishes their rows. A thread
 * makes one quad of one row, and has many chunks in flight. */
#include "gpu/families/hopper/device/chunk_fold.h"
#include "gpu/families/hopper/device/forward_arguments.h"
#include "gpu/side/device/side.h"
#include "rules/score.h"
#include "rules/softmax.h"

#define IN_FLIGHT 16

RAPT_INLINE void join(const join_arguments *a) {
    const rapt_problem *p = &a->p;
    /* Forward let this kernel start only once all earlier work had ended. */
    rapt_release_next();
    rapt_fence();
    uint32_t quads = chunk_row_floats(a->width) / 4 - 4,
             index = rapt_block() * JOIN_THREADS + rapt_thread();
    uint32_t row = index / quads, tokens = row / (uint32_t)p->heads_q;
    int quad = (int)(index % quads), head = (int)(row % (uint32_t)p->heads_q);
    int token = (int)(tokens % (uint32_t)p->len_q), batch = 0;
    rapt_span queries = {0, 0, 0};
    if (row < a->chunks.query_rows) {
        batch = rapt_sequence_near(p, &p->queries, (int)(tokens / (uint32_t)p->len_q), token);
        queries = rapt_query_span(p, batch);
    }
    rapt_band band = rapt_band_of(p, queries, rapt_key_span(p, batch));
    rapt_interval chunks = chunks_touching(rapt_band_row(&band, token - queries.start), a->tile_k);
    rapt_await_previous();
    if (!rapt_span_has(queries, token)) return;

    row_total total = {-RAPT_INFINITY, 0.0f};
    float out[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    for (int end = chunks.end; end > chunks.begin; end -= IN_FLIGHT) {
        row_total totals[IN_FLIGHT];
        rapt_bytes16 values[IN_FLIGHT];
        RAPT_EACH (n, IN_FLIGHT) {
            int64_t at = chunk_row(&a->chunks, p, rapt_max(end - 1 - n, 0), batch, token, head);
            const rapt_bytes16 *left = (const rapt_bytes16 *)a->chunks.rows + at * (quads + 4);
            if (end - n <= chunks.begin) continue;
            totals[n] = *(const row_total *)(left + quads);
            values[n] = left[quad];
        }
        RAPT_EACH (n, IN_FLIGHT) {
            if (end - n <= chunks.begin) continue;
            fold_weights weights = fold_total(&total, totals[n]);
            RAPT_EACH (i, 4)
                out[i] = fold_value(out[i], rapt_bits_float(values[n].word[i]), weights);
        }
    }

    float sink = rapt_head_value(&p->sinks, batch, head, -RAPT_INFINITY);
    rapt_row_result result = rapt_finish_row(total.reference, total.sum, sink);
    float descale = rapt_head_value(&p->v_descale, batch, head / rapt_group_size(p), 1.0f);
    float gain = rapt_rounded_product(result.gain, descale);
    if (quad == 0) rapt_save_row(p, batch, token, head, result.stats);
    int64_t at = rapt_row_offset(&p->out, batch, token, head);
    RAPT_EACH (i, 4) {
        int column = chunk_quad_column(quad) + 8 * (i >> 1) + (i & 1);
        if (column < p->dim_v) rapt_write(p->out.data, p->out.type, at + column, out[i] * gain);
    }
}

RAPT_KERNEL(join, join_arguments, JOIN_THREADS, 1)
