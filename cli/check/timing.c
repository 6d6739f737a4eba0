/* Settings take turns in short bursts, so that all meet the same clocks and temperature. */
#include "check/trials.h"

#include <math.h>
#include <stdlib.h>

/* More would fill the driver's queue while the stream stands still. */
#define MAX_CALLS_QUEUED 200
#define MAX_CALLS 100000
#define FEWEST_RUNS_IN_GRAPH 8

typedef struct contestant {
    const rapt_plan *plan;
    void *graph; /* decoding: runs on every copy of the cache */
    int64_t runs_per_call, calls;
    double *seconds; /* by round */
} contestant;

static rapt_status record_graph(const workload *w, contestant *c) {
    c->runs_per_call = divide_up(FEWEST_RUNS_IN_GRAPH, w->cache_copies) * w->cache_copies;
    RAPT_TRY(device_graph_begin());
    for (int64_t i = 0; i < c->runs_per_call; i++) {
        RAPT_TRY(workload_run(w, c->plan, RAPT_FORWARD, i % w->cache_copies, 0));
    }
    return device_graph_end(&c->graph);
}

static rapt_status burst(const options *o, const workload *w, rapt_pass pass, const contestant *c,
                         double pause, double *seconds) {
    RAPT_TRY(device_clock_start(pause));
    for (int64_t i = 0; i < c->calls; i++) {
        RAPT_TRY(c->graph ? device_graph_launch(c->graph)
                          : workload_run(w, c->plan, pass, 0, o->threads));
    }
    RAPT_TRY(device_clock_stop(seconds));
    *seconds /= (double)(c->calls * c->runs_per_call);
    return RAPT_OK;
}

static rapt_status warm_up(const options *o, const workload *w, rapt_pass pass, contestant *c) {
    bool on_gpu = w->device.kind != RAPT_CPU;
    double seconds;
    if (on_gpu && is_decoding(w->c, pass)) {
        RAPT_TRY(record_graph(w, c));
        RAPT_TRY(device_graph_launch(c->graph));
    }
    RAPT_TRY(burst(o, w, pass, c, 5e-4, &seconds));
    double calls = o->burst / 1e3 / (fmax(seconds, 1e-7) * (double)c->runs_per_call);
    c->calls = llround(fmax(1, fmin(calls, on_gpu && o->pause > 0 ? MAX_CALLS_QUEUED : MAX_CALLS)));
    return RAPT_OK;
}

static int by_value(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

rapt_status time_trials(trial_set *set, const workload *w, trial **trials, rapt_plan **plans,
                        int64_t count) {
    const options *o = set->options;
    rapt_pass pass = trials[0]->pass;
    contestant *all = allocate(count, sizeof *all);
    double *seconds = allocate(count * o->rounds, sizeof *seconds);
    rapt_status status = RAPT_OK;
    for (int64_t i = 0; i < count && !status; i++) {
        all[i] = (contestant){plans[i], NULL, 1, 1, seconds + i * o->rounds};
        trial_begin(set, trials[i]);
        trial_allow(set, o->timeout);
        status = warm_up(o, w, pass, &all[i]);
    }
    for (int64_t turn = 0; turn < o->rounds * count && !status; turn++) {
        int64_t round = turn / count, i = (turn + round) % count;
        trial_begin(set, trials[i]);
        trial_allow(set, o->timeout + (o->burst + o->pause) / 1e3);
        status = burst(o, w, pass, &all[i], o->pause / 1e3, &all[i].seconds[round]);
    }
    for (int64_t i = 0; i < count && !status; i++) {
        double *sorted = all[i].seconds;
        qsort(sorted, (size_t)o->rounds, sizeof *sorted, by_value);
        trials[i]->seconds = (sorted[(o->rounds - 1) / 2] + sorted[o->rounds / 2]) / 2;
        trials[i]->fastest = sorted[0];
        trials[i]->slowest = sorted[o->rounds - 1];
        device_graph_destroy(all[i].graph);
    }
    free(all);
    free(seconds);
    return status;
}
