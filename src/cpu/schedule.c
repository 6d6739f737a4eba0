#include "cpu/schedule.h"

#include "rules/lists.h"

/* Smaller blocks would spend too much of their time staging keys. */
#define LEAST_BLOCK_ROWS 128

/* Cores differ in speed, so the last task ends later than the others by about this much of one. */
#define STRAGGLING 0.4

double rapt_sequence_work(const rapt_problem *p, rapt_span queries, rapt_span keys) {
    rapt_band band = rapt_band_of(p, queries, keys);
    rapt_interval middle = rapt_band_row(&band, queries.length / 2);
    double seen = rapt_max(middle.end - middle.begin, 0);
    double staged = seen;
    if (p->key_indices.type) {
        seen = rapt_min((int)seen, rapt_list_places(p));
        staged = queries.length * seen;
    }
    double moved = queries.length + staged / rapt_group_size(p);
    return (queries.length * seen + moved * RAPT_WORK_PER_ELEMENT) * (double)(p->dim_qk + p->dim_v);
}

rapt_schedule rapt_schedule_begin(const rapt_cpu_run *run) {
    const rapt_problem *p = run->problem;
    rapt_schedule s = {.run = run,
                       .shares = rapt_workspace_at(run, run->plan->shares_at),
                       .partials = rapt_workspace_at(run, run->plan->partials_at),
                       .block_rows = run->plan->block_rows};
    double rows = 0.0;
    for (int b = 0; b < p->batch; b++) {
        rapt_span queries = rapt_query_span(p, b);
        s.shares[b].work = rapt_sequence_work(p, queries, rapt_key_span(p, b)) * (double)p->heads_q;
        s.work += s.shares[b].work;
        rows += (double)queries.length * (double)p->heads_q;
    }
    s.threads = rapt_team_shares(run, s.work);
    int least = rapt_max(LEAST_BLOCK_ROWS, run->plan->tile_rows);
    while (s.threads > 1 && s.block_rows > least && rows < 3.0 * s.threads * s.block_rows)
        s.block_rows = rapt_round_up(s.block_rows / 2, run->plan->tile_rows);
    return s;
}

/* The number of parts of the largest unit that finishes soonest, with threads working in waves. */
static int best_parts(const rapt_schedule *s, const rapt_share *largest) {
    int best = 1;
    double soonest = 0.0;
    for (int parts = 1; parts <= largest->most_parts; parts++) {
        double tasks = s->work / largest->work * parts - 1e-6;
        if (tasks > RAPT_TASKS_PER_THREAD * s->threads) break;
        double waves = (int)(tasks / s->threads) + 1 + STRAGGLING;
        double time = waves * (largest->work / parts + (parts > 1 ? largest->part_work : 0.0));
        if (parts > 1 && time >= soonest) continue;
        best = parts;
        soonest = time;
    }
    return best;
}

void rapt_schedule_cut(rapt_schedule *s, int64_t parts, int64_t partial_capacity) {
    int batch = (int)s->run->problem->batch;
    if (!batch) return;
    const rapt_share *largest = s->shares;
    for (int b = 1; b < batch; b++) {
        if (s->shares[b].work > largest->work) largest = &s->shares[b];
    }
    bool choosing = !parts && s->threads > 1 && largest->work > 0.0;
    double parts_per_work = choosing ? best_parts(s, largest) / largest->work : 0.0;
    for (int b = 0; b < batch; b++) {
        rapt_share *share = &s->shares[b];
        int64_t wanted = parts ? parts : (int64_t)(share->work * parts_per_work + 0.99);
        wanted = rapt_least(wanted, share->most_parts);
        int64_t room = partial_capacity - s->partial_floats;
        if (wanted > 1 && share->partial_floats)
            wanted = rapt_least(wanted, room / share->partial_floats);
        share->parts = wanted > 1 ? (int)wanted : 1;
        share->first_task = s->tasks;
        share->first_partial = s->partial_floats;
        s->tasks += share->units * share->parts;
        if (share->parts > 1) s->partial_floats += share->partial_floats * share->parts;
    }
    s->first_task = largest->first_task;
}

rapt_assignment rapt_schedule_task(const rapt_schedule *s, int64_t index) {
    /* The largest units go first. */
    index += s->first_task;
    if (index >= s->tasks) index -= s->tasks;
    int low = 0;
    for (int count = (int)s->run->problem->batch; count > 1; count -= count / 2) {
        if (s->shares[low + count / 2].first_task <= index) low += count / 2;
    }
    const rapt_share *share = &s->shares[low];
    index -= share->first_task;
    rapt_assignment mine = {share, low, (int)(index % share->parts), index / share->parts};
    return mine;
}
