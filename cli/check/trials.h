/* Trials: each case and pass under each setting is planned, checked and perhaps timed.
 *
 * The work runs in a child process, and the results lie in memory shared with it. When a kernel
 * crashes or hangs, its trial is marked so and a fresh child goes on with the rest. */
#ifndef RAPT_CLI_TRIALS_H
#define RAPT_CLI_TRIALS_H

#include "cases/options.h"
#include "check/oracle.h"

typedef enum outcome { PENDING, PASSED, REFUSED, FAILED } outcome;

typedef struct trial {
    const attention_case *c;
    rapt_pass pass;
    char settings[2 * CASE_TEXT];
    outcome outcome;
    rapt_status refusal;
    verdict verdict; /* its message also says why a trial was refused or failed */
    char kernels[1024];
    int64_t workspace;
    bool sampled;
    double seconds, fastest, slowest; /* of one run: the median of the rounds, and their range */
} trial;

typedef struct trial_set trial_set;

struct trial_set {
    const options *options;
    bool timed;
    /* Called once the device is known, and once for each trial as it ends, in either process. */
    void (*begin)(const trial_set *set);
    void (*report)(const trial_set *set, const trial *t);

    device_name device;
    rapt_device_info info;
    int64_t count, capacity;
    _Atomic int64_t ended, planned;

    /* The child's state, for the parent. */
    int parent;
    bool opened, planning, plans_one_at_a_time;
    _Atomic int64_t current; /* a trial, or -1 */
    _Atomic double deadline;
    trial trials[]; /* those of a case are adjacent, forward first */
};

trial_set *trials_create(const options *options, int64_t capacity);
void trials_add(trial_set *set, const attention_case *c, rapt_pass pass, const char *settings);
/* Every case of the options, under each --kernels. */
trial_set *trials_of_options(const options *options);
/* Returns false, having said why, if the device could not be used. The calling process must not
 * have used a GPU or the library's threads. */
bool trials_run(trial_set *set);
void trials_free(trial_set *set);

/* The child's side. trials_work returns its exit status. */
enum { CHILD_DONE = 0, CHILD_GAVE_UP = 3, CHILD_RESTART = 4 };
int trials_work(trial_set *set);
void trial_begin(trial_set *set, const trial *t);
/* Only the library's calls are given a limit: the oracle may take as long as it likes. */
void trial_allow(trial_set *set, double seconds);
void trial_end(trial_set *set, trial *t, outcome outcome, const char *message);

/* timing.c: times the listed trials in turns. On failure set->current is the one at fault. */
rapt_status time_trials(trial_set *set, const workload *w, trial **trials, rapt_plan **plans,
                        int64_t count);

/* report.c */
void report_progress(const trial_set *set);
void report_clear_progress(void);
void report_begin(const trial_set *set);
void report_trial(const trial_set *set, const trial *t);
/* Lists trials that have not run. */
void report_list(const trial_set *set);
/* Prints the totals, and returns the exit status. */
int report_end(const trial_set *set);

#endif
