/* A plan's sizes, one run of it, and the threads that do the run's tasks. */
#ifndef RAPT_CPU_TEAM_H
#define RAPT_CPU_TEAM_H

#include "cpu/kernels.h"

/* Tiles' sizes are multiples of this, which suits every instruction set. */
#define RAPT_CPU_GRANULE 32

/* The most rows in a block of the decode kernel, and the keys in one of its steps. */
#define RAPT_DECODE_ROWS 64
#define RAPT_DECODE_KEYS 64

#define RAPT_MOST_WISHES (5 * RAPT_CPU_MAX_ROWS)

/* The keys in one task of dBias. */
#define RAPT_BIAS_KEYS 512

/* A head dim, as the kernels pad it. */
typedef struct rapt_width {
    int dim;
    int words;   /* in a staged row */
    int depth;   /* in words, when a product sums over it */
    int rows;    /* when it is a product's rows */
    int columns; /* when it is a product's columns */
} rapt_width;

typedef struct rapt_cpu_plan {
    const rapt_kernels *kernels;
    rapt_features features;
    int workers;      /* the most threads that a run can use */
    bool all_workers; /* use them however small the problem is */
    int tile_rows, tile_keys;
    int block_rows;     /* the most rows that share a staged tile of keys */
    int stripe_keys;    /* backward sums dK and dV for this many keys at a time */
    int captured_parts; /* each sums the captured tensors' gradients by itself */
    rapt_width qk, v;
    size_t scratch_bytes;                                           /* of one worker */
    size_t scratch_at, shares_at, partials_at, d_q_at, captured_at; /* in the workspace */
} rapt_cpu_plan;

typedef struct rapt_cpu_run {
    const rapt_problem *problem;
    const rapt_cpu_plan *plan;
    const rapt_context *context;
    rapt_pass pass;
} rapt_cpu_run;

/* Query rows of one sequence, with the heads that share keys side by side. */
typedef struct rapt_block {
    int batch, kv_head, count;
    int entry; /* of the cache */
    rapt_span queries, keys;
    rapt_band band;
    rapt_interval columns; /* covers what its rows see */
    uint32_t dropout_threshold;
    uint32_t staged; /* a bit for each tile whose queries have been */
    rapt_lanes lanes;
    bool gathered; /* column c stands for the sequence's key listed[c]; see cpu/lists.h */
    int32_t listed[RAPT_CPU_MAX_ROWS];
} rapt_block;

/* One thread's scratch memory. Arrays "by tile" hold one [dim][lane] matrix for each tile of the
 * block, and all of those, like the scores, have `pitch`. */
typedef struct rapt_worker {
    const rapt_problem *problem;
    const rapt_cpu_plan *plan;
    const rapt_kernels *kernels;
    rapt_block *block;
    const void **rows;    /* three lists of RAPT_CPU_MAX_ROWS row pointers */
    rapt_wish *wish_list; /* of RAPT_MOST_WISHES */
    rapt_wishes wishes;
    rapt_wish *addend_wish_list; /* the next tile's bias and mask, which cannot wait behind those */
    rapt_wishes addend_wishes;
    int64_t pitch;
    float *spare;             /* for what is about to be transposed or converted */
    float *line[2];           /* one row each */
    float *queries;           /* by tile: q */
    float *seconds;           /* by tile: what multiplies v, which is qv or dO */
    float *sums;              /* by tile: O or dQ */
    rapt_matrix keys, values; /* [key][dim] */
    /* v in forward and k in backward, as [dim][key]. With a pack of 1 it is `values` or `keys`
     * itself, which a product can read down the columns. */
    rapt_matrix turned;
    rapt_matrix query_rows, d_out_rows; /* [lane][dim] */
    float *scores, *second_scores, *across, *addend, *derivative, *bend, *kept, *given;
    uint32_t *registers;  /* of cpu/strips.h */
    rapt_matrix unpacked; /* [key][dim]: DeepSeek's rows, in fp32 */
    float *stripe;        /* backward's dK and dV */
    float *bias_sums;     /* [key][row of the block] */
    struct {
        rapt_matrix queries, latents, out, scores, latent_scores;
    } decode;
    struct rapt_worker *twin; /* in the tangent passes; see cpu/tangent.c */
} rapt_worker;

/* A pitch for rows of `words`. An odd number of cache lines spreads a column over every set. */
RAPT_INLINE int64_t rapt_pitch_for(int words) {
    return rapt_round_up(words, 16) | 16;
}

/* Forward's tangent sums out, t_out and its totals as the parts of one wider row. */
RAPT_INLINE rapt_width rapt_stacked_width(const rapt_cpu_plan *plan) {
    rapt_width stacked = plan->v;
    stacked.dim = 2 * plan->v.columns + RAPT_TANGENT_TOTALS;
    stacked.columns = 2 * plan->v.columns + plan->kernels->lanes;
    return stacked;
}

/* The floats in one partial sum of dK and dV over `keys` keys, after a line that says which of its
 * tiles have been written. */
RAPT_INLINE int64_t rapt_stripe_floats(const rapt_cpu_plan *plan, int keys) {
    int64_t held = rapt_min(plan->stripe_keys, rapt_round_up(keys, plan->tile_keys));
    return 16 + held * (plan->qk.columns + plan->v.columns);
}

RAPT_INLINE void *rapt_workspace_at(const rapt_cpu_run *run, size_t offset) {
    return (char *)run->context->workspace + offset;
}

RAPT_INLINE void *rapt_element(const rapt_tensor *t, int batch, int token, int head, int last) {
    return (char *)t->data + rapt_offset(t, batch, token, head, last) * rapt_type_size(t->type);
}

/* A row of `dim` elements to fp32, and back times `gain`. */
RAPT_INLINE void rapt_read_row(const rapt_kernels *k, float *to, const rapt_tensor *t, int batch,
                               int token, int head, int dim) {
    k->widen(to, rapt_element(t, batch, token, head, 0), t->type, t->stride[RAPT_LAST_AXIS], dim);
}

RAPT_INLINE void rapt_write_row(const rapt_kernels *k, const rapt_tensor *t, int batch, int token,
                                int head, const float *from, int dim, float gain) {
    k->narrow(rapt_element(t, batch, token, head, 0), t->type, t->stride[RAPT_LAST_AXIS], from, dim,
              gain);
}

/* Bytes of scratch that one worker of the plan needs. */
size_t rapt_worker_bytes(const rapt_problem *problem, rapt_pass pass, const rapt_cpu_plan *plan);

/* Work is counted in multiply-adds. Reading or writing an element costs about this many. */
#define RAPT_WORK_PER_ELEMENT 16.0

/* How many of `most` threads are worth waking for this much work. */
int rapt_threads_worth(double work, int most);
/* For a call that has no plan, and only moves elements. */
int rapt_threads_to_move(double elements, const rapt_context *context);

/* Calls each(data, i) for i in [0, threads) on the context's threads, or on Rapt's own. */
void rapt_fan_out(const rapt_context *context, int threads, void (*each)(void *data, int64_t i),
                  void *data);

/* How many threads to divide work for. In deterministic mode the context has no say in it. */
int rapt_team_shares(const rapt_cpu_run *run, double work);

/* Does tasks 0 to count - 1, which threads draw in order, and returns when all are done. */
typedef void (*rapt_task)(rapt_worker *worker, const void *job, int64_t index);
void rapt_team_run(const rapt_cpu_run *run, int64_t count, double work, rapt_task task,
                   const void *job);

#endif
