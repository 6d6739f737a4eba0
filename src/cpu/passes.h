/* The passes of the CPU back end. */
#ifndef RAPT_CPU_PASSES_H
#define RAPT_CPU_PASSES_H

#include "cpu/block.h"

/* forward.c and backward.c. The capacity is the floats of partial sums that `threads` may need. */
void rapt_cpu_forward(const rapt_cpu_run *run);
void rapt_cpu_backward(const rapt_cpu_run *run);
int64_t rapt_forward_capacity(const rapt_problem *p, const rapt_cpu_plan *plan, int threads);
int64_t rapt_backward_capacity(const rapt_problem *p, const rapt_cpu_plan *plan, int threads);

/* backward.c: stages a tile's q and dO, and loads its rows' statistics. */
void rapt_backward_stage(rapt_worker *w, int tile, bool by_row);
/* Asks for what staging the later tiles will read. */
void rapt_backward_wish(rapt_worker *w);
float rapt_backward_delta(rapt_worker *w, int batch, int token, int head);
/* Runs the open block over its columns, which lie in one stripe. Unless `to` is null, it gets a row
 * for each column: dK, then dV. */
void rapt_backward_columns(rapt_worker *w, float *to);
/* Writes the block's dQ. It waits in the workspace from the block's first stripe to its last. */
void rapt_backward_hand_in(rapt_worker *w, const rapt_cpu_run *run, bool first, bool last);
/* Writes the wanted ones of a key's gradients, from their sums. */
void rapt_backward_write_key(const rapt_worker *w, int batch, int token, int kv_head,
                             const float *d_k, const float *d_v);

/* tangent.c. Backward's tangent is backward with the other three as further steps: staging a tile
 * of keys, staging a tile of rows, and finding a computed tile's gradients. */
void rapt_cpu_forward_tangent(const rapt_cpu_run *run);
void rapt_tangent_stage_keys(rapt_worker *w, const rapt_key_tile *keys);
void rapt_tangent_stage_rows(rapt_worker *w, int tile);
void rapt_tangent_gradient(rapt_worker *w, const rapt_key_tile *keys, const rapt_tile *tile);

/* decode.c. The most rows of a KV head that it takes; 0 if it cannot run the problem. */
int rapt_decode_most_rows(const rapt_problem *p);
/* Runs the open block, of whole KV heads, over these columns. It adds to decode.out. */
void rapt_decode_block(rapt_worker *w, rapt_interval columns);

/* side_gradients.c. The first leaves an open tile's P in its scores, and dS in second_scores. */
void rapt_score_gradients(rapt_worker *w, int index, rapt_key_tile *keys, rapt_tile *tile);
void rapt_cpu_bias_gradient(const rapt_cpu_run *run, double work);
void rapt_cpu_sink_gradient(const rapt_cpu_run *run);

/* fill.c: writes the outputs' elements that no sequence's tasks will, and the starting values. */
void rapt_cpu_fill(const rapt_cpu_run *run);

/* append.c. `row` is sequence b's new token `index`; rotating uses the worker's second line. */
void rapt_cpu_append(const rapt_cpu_run *run);
void rapt_cpu_rotate(rapt_worker *w, float *row, int b, int index);

/* merge.c and store.c */
void rapt_cpu_store(const rapt_store_problem *problem, const rapt_kernels *kernels,
                    const rapt_context *context);
void rapt_cpu_merge(const rapt_merge_problem *problem, const rapt_kernels *kernels,
                    const rapt_context *context);

/* The entries along the batch axis of a tensor whose tokens these sequences describe. */
RAPT_INLINE int64_t rapt_batch_entries(const rapt_problem *p, const rapt_sequences *s) {
    return s->offsets ? 1 : p->batch;
}

#endif
