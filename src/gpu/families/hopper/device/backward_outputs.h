/* How backward's consumers write their gradients. */
#ifndef RAPT_HOPPER_BACKWARD_OUTPUTS_H
#define RAPT_HOPPER_BACKWARD_OUTPUTS_H

#include "gpu/families/hopper/device/backward_loaders.h"

/* Sums lie in the workspace in register order. */
RAPT_INLINE void put_sum(void *to, const float *sum, int count) {
    rapt_bytes16 *quads = (rapt_bytes16 *)to + group_thread_anew();
    RAPT_UNROLL
    for (int quad = 0; quad < count / 4; quad++) {
        rapt_bytes16 four;
        RAPT_UNROLL
        for (int n = 0; n < 4; n++) four.word[n] = rapt_float_bits(sum[4 * quad + n]);
        quads[quad * RAPT_GROUP_THREADS] = four;
    }
}

/* A run of a consumer's columns of dQ that lie side by side. */
typedef struct dq_run {
    float *sum;
    int consumer, column, width;
} dq_run;

/* In order, the last tile adds the others' sums to its own, and writes d_q itself. */
RAPT_INLINE void close_dq(const backward_arguments *a, const backward_record *record,
                          const backward_step *step, dq_run run, int flags) {
    const rapt_problem *p = &a->p;
    if (!(flags & STEP_OPENS)) {
        const float *others = query_sum(a, step->sum_entry, run.consumer, run.column);
        add_sum(run.sum, (const rapt_bytes16 *)others + group_thread(), run.width / 2);
    }
    int first_column = dq_column(run.consumer, run.column);
    int first_row = step->first_row + (HALVED_ROWS ? run.consumer * HOPPER_GROUP_ROWS : 0);
    store_rows(run.sum, run.width, p->scale, &p->d_q, TYPE,
               rapt_offset(&p->d_q, record->batch, record->query_start + first_row, step->head,
                           first_column),
               record->band.columns - first_row, (int)p->dim_qk - first_column);
}

/* What a consumer keeps of a step's word. */
typedef struct step_name {
    int count, flags, sum_entry;
} step_name;

/* Protects the step's sums in the workspace, until the earlier tiles have added to them. */
RAPT_INLINE void await_dq_turn(step_name step, int consumer) {
    if (ORDERED) rapt_wait(AT.dq_turn + 8 * consumer, dq_parity(step.count));
}

RAPT_INLINE void emit_run(const backward_arguments *a, const backward_record *record,
                          step_name step, dq_run run) {
    if (__builtin_expect(ORDERED && step.flags & STEP_CLOSES, 0)) {
        close_dq(a, record, step_word(step.count), run, step.flags);
    } else if (__builtin_expect(ORDERED && step.flags & STEP_OPENS, 0)) {
        put_sum(query_sum(a, step.sum_entry, run.consumer, run.column), run.sum, run.width / 2);
    } else {
        float *to = query_sum(a, step.sum_entry, run.consumer, run.column) + 4 * group_thread();
        /* Offsets from one address are quicker in these tiles, and slower in some others. */
        if (HALVED_ROWS) to = (float *)rapt_pinned_address((uint64_t)to);
        RAPT_EACH (quad, run.width / 8)
            rapt_atomic_add4(to + 4 * RAPT_GROUP_THREADS * quad, run.sum + 4 * quad);
    }
}

/* `dq` has the consumer's columns from `column` on. */
RAPT_INLINE void emit_dq(const backward_arguments *a, const backward_record *record, step_name step,
                         float *dq, int consumer, int column) {
    emit_run(a, record, step, dq_run{dq, consumer, column, SHARED_PANEL ? 64 : DQ_WIDTH - column});
    if (SHARED_PANEL) emit_run(a, record, step, dq_run{dq + 32, consumer, 64, 32});
    if (ORDERED) {
        rapt_warp_barrier();
        warp_arrive(AT.dq_added + 8 * consumer);
    }
}

/* Writes dK or dV. Each warp stages it in its own rows of the free buffers of dS. */
RAPT_INLINE void emit_key_gradient(const backward_arguments *a, const backward_record *record,
                                   bool values, float *sum, int dim, float factor) {
    const rapt_problem *p = &a->p;
    const rapt_tensor *to = values ? &p->d_v : &p->d_k;
    /* Each way keeps its variants from spilling. */
    int warp = rapt_uniform(DROPOUT ? rapt_warp() : (int)(rapt_thread_anew() / RAPT_LANES));
    int consumer = warp / 4;
    if (record->splits > 1) {
        int64_t entry =
            backward_part_entry(p, a->schedule.whole_units, record->batch, record->kv_head,
                                record->key_start, (uint32_t)record->first_key / TILE_K);
        int64_t piece = (entry * CONSUMERS + consumer) * record->splits + record->split;
        put_sum((values ? a->value_sums : a->key_sums) + piece * HOPPER_GROUP_ROWS * dim, sum,
                dim / 2);
        return;
    }
    if (to->type == RAPT_F32) {
        int row = record->first_key + consumer * HOPPER_GROUP_ROWS;
        store_rows(sum, dim, factor, to, RAPT_F32,
                   rapt_row_offset(to, record->batch, record->key_start + row, record->kv_head),
                   record->band.rows - row, (int)(values ? p->dim_v : p->dim_qk));
        return;
    }
    rapt_corner corner =
        key_corner(record, values ? a->d_v_axes : a->d_k_axes, warp * HOPPER_WARP_ROWS);
    const float factors[2] = {factor, factor};
    if (!values || DROPOUT) scale_rows(sum, dim / 2, factors);
    const int width = DS_BUFFERS * TILE_Q;
    int staging = AT.ds + warp * HOPPER_WARP_ROWS * RAPT_PANEL_BYTES;
    RAPT_UNROLL
    for (int column = 0; column < dim; column += width) {
        /* The warp's previous store may still be reading these rows. */
        reclaim_staging();
        corner.at[0] = column;
        store_staged(sum + column / 2, rapt_min(dim - column, width), TYPE, staging, TILE_K,
                     values ? &a->d_v : &a->d_k, corner);
    }
}

#endif
