/* Attention in float64, from the formulas in rapt.h and with none of the library's code.
 *
 * Beside each value it gives the error to be expected of a correct kernel: every rounding that the
 * types allow (of a probability, of a sum, of the result), at its largest, added in quadrature.
 * That follows the size of each element, so a fault shows even in a row of small values. */
#ifndef RAPT_CLI_ORACLE_H
#define RAPT_CLI_ORACLE_H

#include "cases/workload.h"

/* Some or all rows of an output. */
typedef struct expectation {
    int64_t count;
    int64_t *rows;
    double *values, *variances; /* [count][width]; an infinite variance accepts anything */
} expectation;

/* What backward needs to know of a query row. */
typedef struct row_summary {
    double lse, delta;
    float delta_noise, top;
} row_summary;

typedef struct oracle {
    const workload *w;
    double effort; /* multiply-adds to spend on each output */
    bool sampled;  /* whether that covers only some rows */
    bool ready[2]; /* by pass */
    expectation expected[TENSOR_COUNT];
    row_summary *summaries; /* numbered as the rows of out */
    float *added[2];        /* k_new and v_new as the cache stores them */
    struct oracle_functions *functions;
    double scale;
    double prob_rounding, prob_floor, dot_rounding, d_prob_rounding;
} oracle;

void oracle_start(oracle *o, const workload *w, double effort);
/* Works out a pass's outputs, once. When rows are sampled, backward starts from the forward results
 * that are on the device, so those must have been verified. */
rapt_status oracle_prepare(oracle *o, rapt_pass pass);
void oracle_free(oracle *o);

/* oracle_dropout.c */
bool dropout_keeps(const attention_case *c, int64_t b, int64_t head, int64_t row, int64_t column);

/* oracle_functions.c. `at` has b, h, q_idx and kv_idx. */
rapt_status oracle_functions_start(oracle *o);
void oracle_functions_free(oracle *o);
bool functions_keep(const oracle *o, const int64_t at[4]);
void functions_modify(const oracle *o, const int64_t at[4], double *score, double *derivative,
                      double *noise);

/* verify.c: compares what a run left on the device. */
typedef struct verdict {
    bool wrong;
    char message[600];
    float errors[TENSOR_COUNT]; /* relative RMS, or NaN for a tensor that was not compared */
    float closest;              /* the largest error, as a share of what is allowed */
    uint64_t digest;            /* of the outputs' bits */
} verdict;

rapt_status verify(const oracle *o, rapt_pass pass, int64_t workspace, verdict *v);

#endif
