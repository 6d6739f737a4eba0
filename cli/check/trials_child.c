/* The child's side of a set of trials: plans them all at once, then runs them case by case. */
#include "check/trials.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PLANNING_SECONDS 600
/* Decoding is timed over this many bytes of caches, several times any GPU's L2. */
#define ROTATED_BYTES (INT64_C(1) << 29)
#define MAX_COPIES 64
/* The oracle's multiply-adds for each output: in a check, and on each core before timing. */
#define CHECKING_EFFORT 6e8
#define TIMING_EFFORT 1e7

typedef struct child {
    trial_set *set;
    rapt_plan **plans;   /* by trial */
    rapt_plan **feeders; /* forward plans for backward, by the first trial of a case */
    bool *is_first;
} child;

static rapt_status make_plan(const trial_set *set, const attention_case *c, rapt_pass pass,
                             const char *settings, rapt_plan **plan) {
    rapt_problem problem;
    RAPT_TRY(case_problem(c, set->device.kind, pass, &problem));
    problem.device_index = set->device.index;
    problem.kernels = settings;
    return rapt_plan_create(&problem, pass, plan);
}

/* A backward setting may mean nothing to forward, so only its family is kept, if that can. */
static rapt_status make_feeder(const trial_set *set, const trial *t, rapt_plan **plan) {
    char family[64] = "";
    const char *named = strstr(t->settings, "family=");
    if (named) snprintf(family, sizeof family, "%.*s", (int)strcspn(named, ", "), named);
    if (named && !make_plan(set, t->c, RAPT_FORWARD, family, plan)) return RAPT_OK;
    return make_plan(set, t->c, RAPT_FORWARD, "", plan);
}

/* Items from set->count on are the feeders of cases that have no forward trial left. */
static void plan_items(void *data, int64_t begin, int64_t end) {
    const child *me = data;
    trial_set *set = me->set;
    for (int64_t item = begin; item < end; item++) {
        int64_t i = item % set->count;
        trial *t = &set->trials[i];
        if (t->outcome != PENDING) continue;
        set->current = i;
        trial_allow(set, PLANNING_SECONDS);
        if (item != i) {
            if (me->is_first[i] && t->pass == RAPT_BACKWARD) make_feeder(set, t, &me->feeders[i]);
            continue;
        }
        t->refusal =
            make_plan(set, t->c, t->pass, *t->settings ? t->settings : NULL, &me->plans[i]);
        snprintf(t->verdict.message, sizeof t->verdict.message, "%s",
                 t->refusal ? rapt_last_error() : "");
        snprintf(t->kernels, sizeof t->kernels, "%s", rapt_plan_kernels(me->plans[i]));
        t->workspace = (int64_t)rapt_plan_workspace(me->plans[i]);
        set->planned++;
        report_progress(set);
    }
}

/* After a fault a GPU's context is of no more use, and on the CPU memory may be damaged. */
static void fail(trial_set *set, trial *t, rapt_status status) {
    trial_end(set, t, FAILED, rapt_last_error());
    if (status == RAPT_DEVICE_ERROR) _exit(CHILD_RESTART);
}

static rapt_status run_and_verify(trial_set *set, oracle *o, const rapt_plan *plan, rapt_pass pass,
                                  verdict *v) {
    int64_t workspace = (int64_t)rapt_plan_workspace(plan);
    RAPT_TRY(oracle_prepare(o, pass));
    RAPT_TRY(workload_soil(o->w, pass, workspace));
    trial_allow(set, set->options->timeout);
    RAPT_TRY(workload_run(o->w, plan, pass, 0, set->options->threads));
    RAPT_TRY(device_wait());
    trial_allow(set, INFINITY);
    return verify(o, pass, workspace, v);
}

static rapt_status check_trial(trial_set *set, oracle *o, const rapt_plan *plan, trial *t) {
    t->sampled = o->sampled;
    RAPT_TRY(run_and_verify(set, o, plan, t->pass, &t->verdict));
    if (t->verdict.wrong || set->timed || !t->c->deterministic) return RAPT_OK;
    uint64_t digest = t->verdict.digest;
    RAPT_TRY(run_and_verify(set, o, plan, t->pass, &t->verdict));
    if (t->verdict.wrong || digest == t->verdict.digest) return RAPT_OK;
    return rapt_fail(RAPT_INVALID_ARGUMENT, "two deterministic runs gave different bits");
}

/* Leaves verified forward results on the device. */
static rapt_status feed(trial_set *set, oracle *o, const rapt_plan *plan) {
    verdict v;
    RAPT_TRY(run_and_verify(set, o, plan, RAPT_FORWARD, &v));
    if (!v.wrong) return RAPT_OK;
    return rapt_fail(RAPT_INVALID_ARGUMENT, "not run, as forward (%.100s) is wrong: %s",
                     rapt_plan_kernels(plan), v.message);
}

/* Runs `feeder` first, if there is one. Returns whether the last run left right results. */
static bool run_pass(const child *me, oracle *o, int64_t first, int64_t end, rapt_pass pass,
                     const rapt_plan *feeder) {
    trial_set *set = me->set;
    trial **passed = allocate(end - first, sizeof(trial *));
    rapt_plan **plans = allocate(end - first, sizeof(rapt_plan *));
    int64_t count = 0;
    bool right = false;
    for (int64_t i = first; i < end; i++) {
        trial *t = &set->trials[i];
        if (t->outcome != PENDING || t->pass != pass) continue;
        trial_begin(set, t);
        rapt_status status = feeder ? feed(set, o, feeder) : RAPT_OK;
        if (!status) feeder = NULL;
        if (!status) status = check_trial(set, o, me->plans[i], t);
        right = !status && !t->verdict.wrong;
        if (status) {
            fail(set, t, status);
        } else if (t->verdict.wrong) {
            trial_end(set, t, FAILED, NULL);
        } else {
            plans[count] = me->plans[i];
            passed[count++] = t;
            if (!set->timed) trial_end(set, t, PASSED, NULL);
        }
    }
    if (set->timed && count) {
        if (time_trials(set, o->w, passed, plans, count)) {
            fail(set, &set->trials[set->current], RAPT_DEVICE_ERROR);
        }
        for (int64_t i = 0; i < count; i++) trial_end(set, passed[i], PASSED, NULL);
    }

    free(passed);
    free(plans);
    return right;
}

/* A forward plan that passed, or else any. */
static const rapt_plan *choose_feeder(const child *me, int64_t first, int64_t end) {
    const rapt_plan *any = me->feeders[first];
    for (int64_t i = first; i < end && me->set->trials[i].pass == RAPT_FORWARD; i++) {
        if (me->set->trials[i].outcome == PASSED) return me->plans[i];
        if (!any) any = me->plans[i];
    }
    return any;
}

static int64_t cache_copies(const trial_set *set, const workload *w) {
    int64_t copies = 1;
    if (set->timed && set->device.kind != RAPT_CPU && is_decoding(w->c, RAPT_FORWARD)) {
        copies = smaller(divide_up(ROTATED_BYTES, w->cache_bytes), MAX_COPIES);
    }
    /* The second copy is also what an appended cache is restored from. */
    return larger(copies, w->c->append ? 2 : 1);
}

static void run_case(const child *me, int64_t first, int64_t end) {
    trial_set *set = me->set;
    const attention_case *c = set->trials[first].c;
    int64_t workspace = 0;
    trial *runnable[2] = {NULL, NULL};
    for (trial *t = &set->trials[first]; t < &set->trials[end]; t++) {
        if (t->outcome != PENDING) continue;
        bool refused = t->refusal == RAPT_UNSUPPORTED || t->refusal == RAPT_INVALID_ARGUMENT;
        if (t->refusal) trial_end(set, t, refused ? REFUSED : FAILED, NULL);
        if (!t->refusal && !runnable[t->pass]) runnable[t->pass] = t;
        workspace = larger(workspace, t->workspace);
    }
    if (!runnable[RAPT_FORWARD] && !runnable[RAPT_BACKWARD]) return;
    trial_begin(set, runnable[!runnable[RAPT_FORWARD]]);

    rapt_status status = RAPT_OK;
    if (!runnable[RAPT_FORWARD] && !me->feeders[first]) {
        trial_allow(set, PLANNING_SECONDS);
        status = make_feeder(set, runnable[RAPT_BACKWARD], &me->feeders[first]);
    }
    workspace = larger(workspace, (int64_t)rapt_plan_workspace(me->feeders[first]));
    workload w = {.c = c};
    if (!status) status = workload_describe(c, set->device, &w);
    if (!status) status = workload_load(&w, cache_copies(set, &w), workspace);
    for (int64_t i = first; status && i < end; i++) {
        if (set->trials[i].outcome == PENDING) fail(set, &set->trials[i], status);
    }
    if (!status) {
        oracle o;
        double effort = set->timed ? TIMING_EFFORT * (double)core_count() : CHECKING_EFFORT;
        oracle_start(&o, &w, set->options->every_row ? INFINITY : effort);
        bool fed = run_pass(me, &o, first, end, RAPT_FORWARD, NULL);
        run_pass(me, &o, first, end, RAPT_BACKWARD, fed ? NULL : choose_feeder(me, first, end));
        oracle_free(&o);
    }
    workload_free(&w);
}

static void print_event(void *data, const char *line) {
    (void)data;
    report_clear_progress();
    fprintf(stderr, "%s\n", line);
}

int trials_work(trial_set *set) {
    if (set->options->verbose) rapt_set_log(print_event, NULL);
    if (device_open(&set->device, &set->info)) {
        fprintf(stderr, "rapt: %s\n", rapt_last_error());
        return CHILD_GAVE_UP;
    }
    if (!set->opened) set->begin(set);
    set->opened = true;
    fflush(stdout);

    child me = {set, allocate(set->count, sizeof(rapt_plan *)),
                allocate(set->count, sizeof(rapt_plan *)), allocate(set->count, sizeof(bool))};
    const attention_case *last = NULL;
    for (int64_t i = 0; i < set->count; i++) {
        if (set->trials[i].outcome != PENDING) continue;
        me.is_first[i] = set->trials[i].c != last;
        last = set->trials[i].c;
    }
    set->planned = set->ended;
    set->planning = true;
    parallel_on(set->plans_one_at_a_time ? 1 : core_count(), 2 * set->count, 1, plan_items, &me);
    set->planning = false;

    for (int64_t first = 0, end; first < set->count; first = end) {
        for (end = first + 1; end < set->count && !me.is_first[end];) end++;
        if (me.is_first[first]) run_case(&me, first, end);
    }
    trial_allow(set, INFINITY);
    return CHILD_DONE;
}
