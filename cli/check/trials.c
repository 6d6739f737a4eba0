/* The parent's side of a set of trials: it starts children and watches them. */
#include "check/trials.h"

#include <errno.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static size_t size_for(int64_t capacity) {
    return sizeof(trial_set) + (size_t)capacity * sizeof(trial);
}

trial_set *trials_create(const options *options, int64_t capacity) {
    trial_set *set =
        mmap(NULL, size_for(capacity), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (set == MAP_FAILED) {
        fprintf(stderr, "rapt: no memory for the results: %s\n", strerror(errno));
        exit(EXIT_FAILURE);
    }
    set->options = options;
    set->parent = getpid();
    set->device = options->device;
    set->capacity = capacity;
    set->begin = report_begin;
    set->report = report_trial;
    return set;
}

void trials_free(trial_set *set) {
    munmap(set, size_for(set->capacity));
}

void trials_add(trial_set *set, const attention_case *c, rapt_pass pass, const char *settings) {
    trial *t = &set->trials[set->count++];
    *t = (trial){.c = c, .pass = pass};
    for (tensor_id id = 0; id < TENSOR_COUNT; id++) t->verdict.errors[id] = NAN;
    snprintf(t->settings, sizeof t->settings, "%s%s%s", c->kernels,
             *c->kernels && *settings ? "," : "", settings);
}

trial_set *trials_of_options(const options *options) {
    int64_t settings = larger(options->kernels.count, 1);
    trial_set *set = trials_create(options, 2 * options->cases.count * settings);
    for (int64_t i = 0; i < options->cases.count; i++) {
        const attention_case *c = &options->cases.cases[i];
        for (rapt_pass pass = RAPT_FORWARD; pass <= RAPT_BACKWARD; pass++) {
            for (int64_t s = 0; is_selected(options, c, pass) && s < settings; s++) {
                trials_add(set, c, pass, options->kernels.count ? options->kernels.items[s] : "");
            }
        }
    }
    return set;
}

void trial_begin(trial_set *set, const trial *t) {
    set->deadline = INFINITY;
    set->current = t - set->trials;
}

void trial_allow(trial_set *set, double seconds) {
    set->deadline = seconds_now() + seconds;
}

void trial_end(trial_set *set, trial *t, outcome outcome, const char *message) {
    if (message) snprintf(t->verdict.message, sizeof t->verdict.message, "%s", message);
    t->outcome = outcome;
    set->ended++;
    report_clear_progress();
    set->report(set, t);
    if (fflush(stdout)) {
        perror("rapt: the output could not be written");
        _exit(set->parent == getpid() ? EXIT_FAILURE : CHILD_GAVE_UP);
    }
    report_progress(set);
}

/* Returns the child's status from waitpid, and why it ended if that was not its own doing. */
static int watch(trial_set *set, pid_t child, char *cause, size_t size) {
    int status = 0;
    while (!waitpid(child, &status, WNOHANG)) {
        if (seconds_now() > set->deadline) {
            kill(child, SIGKILL);
            waitpid(child, &status, 0);
            snprintf(cause, size, "no end in %g s; --timeout allows longer", set->options->timeout);
            return status;
        }
        sleep_for(0.005);
    }
    if (WIFSIGNALED(status)) {
        snprintf(cause, size, "crashed: %s", strsignal(WTERMSIG(status)));
    } else {
        snprintf(cause, size, "the process ended with status %d", WEXITSTATUS(status));
    }
    return status;
}

bool trials_run(trial_set *set) {
    do {
        set->current = -1;
        set->deadline = INFINITY;
        set->planning = false;
        fflush(NULL);
        pid_t child = fork();
        if (child < 0) {
            fprintf(stderr, "rapt: cannot start a process: %s\n", strerror(errno));
            return false;
        }
        if (!child) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            int status = trials_work(set);
            fflush(NULL);
            _exit(status);
        }
        char cause[200];
        int status = watch(set, child, cause, sizeof cause);
        int code = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
        if (code == CHILD_GAVE_UP) return false;
        if (WIFSIGNALED(status) && WTERMSIG(status) == SIGPIPE) return false;
        if (code == CHILD_DONE || code == CHILD_RESTART) continue;
        if (set->planning && !set->plans_one_at_a_time) {
            set->plans_one_at_a_time = true;
        } else if (set->current >= 0 && set->trials[set->current].outcome == PENDING) {
            trial_end(set, &set->trials[set->current], FAILED, cause);
        } else {
            fprintf(stderr, "rapt: %s\n", cause);
            return false;
        }
    } while (set->ended < set->count);
    report_clear_progress();
    return true;
}
