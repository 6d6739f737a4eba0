/* Backward over lists of keys, in rounds. First each task of a round takes a block: it writes its
 * rows of dQ, and leaves a record with a row of dK and dV for each key in its list. Then each
 * thread adds the rows of its own keys to their sums, in the order of the tasks. So no two threads
 * add to one place, and the bits do not depend on the threads. */
#include "cpu/lists.h"
#include "cpu/passes.h"
#include "cpu/schedule.h"

#include <string.h>

/* A thread's records in one round, unless one is larger: they should stay in its cache. */
#define ROUND_FLOATS (1 << 17)

/* The rows of sums that a task clears or writes. */
#define SUM_ROWS 256

/* Its rows follow, on a line of their own. */
typedef struct record {
    int64_t count;
    int64_t sum_rows[]; /* where each is to be added */
} record;

typedef struct job {
    rapt_schedule schedule;
    float *sums;          /* [entry][token][KV head]: dK, then dV */
    int64_t first, count; /* the round's tasks */
} job;

static int64_t row_floats(const rapt_cpu_plan *plan) {
    return plan->qk.columns + plan->v.columns;
}

static int64_t most_keys(const rapt_problem *p) {
    return p->d_k.type || p->d_v.type ? p->index_count * rapt_least(p->key_block, p->len_k) : 0;
}

static int64_t header_floats(const rapt_problem *p) {
    return rapt_count_blocks(2 * (1 + most_keys(p)), 16) * 16;
}

static int64_t record_floats(const rapt_problem *p, const rapt_cpu_plan *plan) {
    return header_floats(p) + most_keys(p) * row_floats(plan);
}

static int64_t sum_rows(const rapt_problem *p) {
    return p->d_k.type || p->d_v.type ? rapt_batch_entries(p, &p->keys) * p->len_k * p->heads_kv
                                      : 0;
}

/* It never falls as the sizes rise, so a plan's is enough for any run. */
static int64_t round_floats(const rapt_problem *p, const rapt_cpu_plan *plan) {
    int64_t one = record_floats(p, plan);
    int64_t tasks = rapt_batch_entries(p, &p->queries) * rapt_list_units(p, plan, (int)p->len_q);
    int64_t share = one > ROUND_FLOATS ? one : ROUND_FLOATS;
    return rapt_least(tasks * one, rapt_least(tasks, plan->workers) * share);
}

int64_t rapt_list_backward_floats(const rapt_problem *p, const rapt_cpu_plan *plan) {
    return round_floats(p, plan) + sum_rows(p) * row_floats(plan);
}

static record *record_at(const rapt_worker *w, const job *j, int64_t index) {
    return (record *)(void *)(j->schedule.partials + index * record_floats(w->problem, w->plan));
}

static float *row_of(const rapt_worker *w, record *r, int64_t n) {
    return (float *)(void *)r + header_floats(w->problem) + n * row_floats(w->plan);
}

static void differentiate(rapt_worker *w, const void *data, int64_t index) {
    const job *j = data;
    const rapt_problem *p = w->problem;
    const rapt_block *block = w->block;
    rapt_assignment mine = rapt_schedule_task(&j->schedule, j->first + index);
    rapt_list_open(w, mine.batch, mine.unit);
    int64_t first_token = (p->keys.offsets ? 0 : mine.batch) * p->len_k + block->keys.start;
    record *r = record_at(w, j, index);
    r->count = 0;
    rapt_list_walk walk = rapt_list_start(w, (rapt_interval){0, rapt_list_places(p)});
    while (rapt_list_next(w, &walk)) {
        rapt_backward_columns(w, most_keys(p) ? row_of(w, r, r->count) : NULL);
        for (int c = block->columns.begin; most_keys(p) && c < block->columns.end; c++)
            r->sum_rows[r->count++] =
                (first_token + rapt_block_key(block, c)) * p->heads_kv + block->kv_head;
    }
    if (p->d_q.type) rapt_backward_hand_in(w, j->schedule.run, true, true);
}

static void add_records(rapt_worker *w, const void *data, int64_t thread) {
    const job *j = data;
    int64_t width = row_floats(w->plan);
    for (int64_t index = 0; index < j->count; index++) {
        record *r = record_at(w, j, index);
        for (int64_t n = 0; n < r->count; n++) {
            if (r->sum_rows[n] / w->problem->heads_kv % j->schedule.threads != thread) continue;
            w->kernels->add(j->sums + r->sum_rows[n] * width, row_of(w, r, n), width, 1.0f);
        }
    }
}

static void clear_sums(rapt_worker *w, const void *data, int64_t index) {
    int64_t rows = rapt_least(sum_rows(w->problem) - index * SUM_ROWS, SUM_ROWS);
    memset(((const job *)data)->sums + index * SUM_ROWS * row_floats(w->plan), 0,
           sizeof(float) * rows * row_floats(w->plan));
}

static void write_sums(rapt_worker *w, const void *data, int64_t index) {
    const rapt_problem *p = w->problem;
    for (int64_t row = index * SUM_ROWS; row < rapt_least(sum_rows(p), (index + 1) * SUM_ROWS);
         row++) {
        int64_t token = row / p->heads_kv;
        const float *d_k = ((const job *)data)->sums + row * row_floats(w->plan);
        rapt_backward_write_key(w, (int)(token / p->len_k), (int)(token % p->len_k),
                                (int)(row % p->heads_kv), d_k, d_k + w->plan->qk.columns);
    }
}

void rapt_list_backward(const rapt_cpu_run *run) {
    const rapt_problem *p = run->problem;
    job j = {rapt_schedule_begin(run), NULL, 0, 0};
    rapt_schedule *s = &j.schedule;
    for (int b = 0; b < p->batch; b++) {
        s->shares[b].units = rapt_list_units(p, run->plan, rapt_query_span(p, b).length);
        s->shares[b].most_parts = 1;
    }
    rapt_schedule_cut(s, 1, 0);
    j.sums = s->partials + round_floats(p, run->plan);
    int64_t round = round_floats(p, run->plan) / record_floats(p, run->plan);
    int64_t chunks = rapt_count_blocks(sum_rows(p), SUM_ROWS);
    double moving = RAPT_WORK_PER_ELEMENT * (double)row_floats(run->plan);
    rapt_team_run(run, chunks, moving * (double)sum_rows(p), clear_sums, &j);
    for (; j.first < s->tasks; j.first += round) {
        j.count = rapt_least(round, s->tasks - j.first);
        rapt_team_run(run, j.count, s->work / (double)s->tasks * (double)j.count, differentiate,
                      &j);
        if (chunks)
            rapt_team_run(run, s->threads, moving * (double)(j.count * most_keys(p)), add_records,
                          &j);
    }
    rapt_team_run(run, chunks, moving * (double)sum_rows(p), write_sums, &j);
}
