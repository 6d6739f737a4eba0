/* The public merge of (output, LSE) pairs. */
#include "cpu/passes.h"

#include <string.h>

/* It has no workspace, so rows pass through the stack in pieces. */
#define PIECE 256

typedef struct job {
    const rapt_merge_problem *problem;
    const rapt_kernels *kernels;
    int64_t rows;
    int threads;
} job;

static bool is_empty(float lse) {
    return rapt_abs(lse) == RAPT_INFINITY;
}

/* Part 0 may be the result too, so each of its values is read before it is written. */
static void merge_row(const job *j, int batch, int token, int head) {
    const rapt_merge_problem *p = j->problem;
    const float *lses = rapt_element(&p->part_lse, batch, token, head, 0);
    float top = -RAPT_INFINITY;
    for (int64_t part = 0; part < p->parts; part++) {
        float lse = lses[part * p->part_lse_stride];
        if (!is_empty(lse) && lse > top) top = lse;
    }
    double total = 0.0;
    for (int64_t part = 0; part < p->parts; part++) {
        float lse = lses[part * p->part_lse_stride];
        if (!is_empty(lse)) total += rapt_exp(lse - top);
    }

    int64_t part_bytes = p->part_out_stride * rapt_type_size(p->part_out.type);
    for (int first = 0; first < p->dim; first += PIECE) {
        int count = rapt_min((int)p->dim - first, PIECE);
        float sums[PIECE];
        float piece[PIECE];
        memset(sums, 0, sizeof(float) * rapt_round_up(count, j->kernels->lanes));
        const char *row = rapt_element(&p->part_out, batch, token, head, first);
        for (int64_t part = 0; part < p->parts; part++) {
            float lse = lses[part * p->part_lse_stride];
            if (is_empty(lse)) continue;
            j->kernels->widen(piece, row + part * part_bytes, p->part_out.type,
                              p->part_out.stride[RAPT_LAST_AXIS], count);
            j->kernels->add(sums, piece, count, (float)(rapt_exp(lse - top) / total));
        }
        j->kernels->narrow(rapt_element(&p->out, batch, token, head, first), p->out.type,
                           p->out.stride[RAPT_LAST_AXIS], sums, count, 1.0f);
    }
    if (p->lse.type) {
        *(float *)rapt_element(&p->lse, batch, token, head, 0) =
            total == 0.0 ? -RAPT_INFINITY : top + rapt_log((float)total);
    }
}

static void merge_share(void *data, int64_t thread) {
    const job *j = data;
    const rapt_merge_problem *p = j->problem;
    int64_t share = (j->rows + j->threads - 1) / j->threads;
    for (int64_t row = thread * share; row < (thread + 1) * share && row < j->rows; row++) {
        int64_t token = row / p->heads;
        merge_row(j, (int)(token / p->len_q), (int)(token % p->len_q), (int)(row % p->heads));
    }
}

void rapt_cpu_merge(const rapt_merge_problem *problem, const rapt_kernels *kernels,
                    const rapt_context *context) {
    job j = {problem, kernels, problem->batch * problem->len_q * problem->heads, 1};
    j.threads = rapt_threads_to_move((double)(j.rows * problem->parts * problem->dim), context);
    rapt_fan_out(context, j.threads, merge_share, &j);
}
