/* What the passes do not write: rows in no sequence, and outputs that start from a value. */
#include "cpu/passes.h"
#include "rules/softmax.h"

#include <string.h>

static void clear_row(const rapt_tensor *t, int batch, int token, int head, int64_t dim) {
    if (!t->type || !dim) return;
    int64_t size = rapt_type_size(t->type);
    int64_t step = t->stride[RAPT_LAST_AXIS];
    char *row = rapt_element(t, batch, token, head, 0);
    if (step == 1) {
        memset(row, 0, (size_t)(dim * size));
        return;
    }
    for (int64_t d = 0; d < dim; d++) memset(row + d * step * size, 0, (size_t)size);
}

typedef struct side {
    const rapt_sequences *sequences;
    int tokens;
    bool keys;
} side;

static void clear_tokens(const rapt_problem *p, const side *s, int batch, int begin, int end) {
    for (int token = begin; token < end; token++) {
        for (int head = 0; head < (s->keys ? p->heads_kv : p->heads_q); head++) {
            if (s->keys) {
                clear_row(&p->d_k, batch, token, head, p->dim_qk);
                clear_row(&p->d_v, batch, token, head, p->dim_v);
            } else if (p->d_out.type) {
                clear_row(&p->d_q, batch, token, head, p->dim_qk);
            } else {
                clear_row(&p->out, batch, token, head, p->dim_v);
                clear_row(&p->t_out, batch, token, head, p->dim_v);
                clear_row(&p->t_lse, batch, token, head, 1);
                rapt_save_row(p, batch, token, head, (rapt_row_stats){-RAPT_INFINITY, 0.0f});
            }
        }
    }
}

/* A packed sequence answers for its slot, and the first and last for the axis's ends too. */
static void clear_around(rapt_worker *w, const void *job, int64_t index) {
    const rapt_problem *p = w->problem;
    const side *s = job;
    const int32_t *offsets = s->sequences->offsets;
    int b = (int)index;
    rapt_span span = rapt_sequence(p, s->sequences, s->tokens, b);
    int begin = offsets && b > 0 ? rapt_clamp(offsets[b], 0, s->tokens) : 0;
    int end = offsets && b + 1 < p->batch ? rapt_clamp(offsets[b + 1], 0, s->tokens) : s->tokens;
    clear_tokens(p, s, b, begin, span.start);
    clear_tokens(p, s, b, span.start + span.length, end);
}

static void clear_outside(const rapt_cpu_run *run, side s) {
    const rapt_problem *p = run->problem;
    if (!rapt_is_ragged(s.sequences)) return;
    if (s.sequences->offsets && !p->batch) clear_tokens(p, &s, 0, 0, s.tokens);
    int64_t outside = rapt_batch_entries(p, s.sequences) * s.tokens;
    for (int b = 0; b < p->batch; b++) outside -= rapt_sequence(p, s.sequences, s.tokens, b).length;
    double elements = (double)outside * (double)(p->heads_q * p->dim_v);
    rapt_team_run(run, p->batch, elements * RAPT_WORK_PER_ELEMENT, clear_around, &s);
}

static void clear_scores_of_token(rapt_worker *w, const void *job, int64_t index) {
    const rapt_problem *p = w->problem;
    for (int head = 0; head < p->heads_q; head++)
        clear_row(job, (int)(index / p->len_q), (int)(index % p->len_q), head, p->len_k);
}

static void clear_scores(const rapt_cpu_run *run, const rapt_tensor *t) {
    const rapt_problem *p = run->problem;
    if (!t->data) return;
    int64_t tokens = (t->stride[RAPT_BATCH_AXIS] || !p->batch ? p->batch : 1) * p->len_q;
    double elements = (double)tokens * (double)(p->heads_q * p->len_k);
    rapt_team_run(run, tokens, elements * RAPT_WORK_PER_ELEMENT, clear_scores_of_token, t);
}

void rapt_cpu_fill(const rapt_cpu_run *run) {
    const rapt_problem *p = run->problem;
    if (!rapt_is_backward(run->pass) || p->d_q.type)
        clear_outside(run, (side){&p->queries, (int)p->len_q, false});
    if (p->d_k.type || p->d_v.type) clear_outside(run, (side){&p->keys, (int)p->len_k, true});
    clear_scores(run, &p->probs);
    clear_scores(run, &p->dropout_mask);
    int64_t entries = p->max_logit.stride[RAPT_BATCH_AXIS] ? p->batch : 1;
    for (int b = 0; p->max_logit.data && b < entries; b++) {
        for (int head = 0; head < p->heads_q; head++)
            *(float *)rapt_element(&p->max_logit, b, 0, head, 0) = -RAPT_INFINITY;
    }
}
