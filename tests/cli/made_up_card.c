/* Stands in for the trials under `rapt tune`: an sm_80 whose times follow from the settings, so
 * that the search has a known answer. Two settings help at head dim 128, and one value fails.
 * $STOP_AFTER ends the process at that set of trials. With $B200 it is an sm_100, on which the
 * Blackwell kernels win forward over few heads, and get wrong the case that the variable names. */
#include "check/trials.h"
#include "core/settings.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool __wrap_trials_run(trial_set *set);

static bool run_as_b200(trial_set *set, const char *wrong) {
    set->info = (rapt_device_info){.name = "made up", .arch = "sm_100", .processors = 148};
    for (trial *t = set->trials; t < set->trials + set->count; t++) {
        bool forced = strstr(t->settings, "family=blackwell");
        bool wins = t->pass == RAPT_FORWARD && t->c->heads_q < 64;
        bool fails = forced && !strcmp(t->c->name, wrong);
        t->seconds = !forced ? 2e-3 : wins ? 1e-3 : 3e-3;
        trial_end(set, t, fails ? FAILED : PASSED, fails ? "made to fail" : NULL);
    }
    return true;
}

bool __wrap_trials_run(trial_set *set) {
    static int sets;
    const char *stop = getenv("STOP_AFTER");
    if (stop && ++sets == strtol(stop, NULL, 10)) _exit(9);
    set->device = (device_name){RAPT_CUDA, 0, true};
    const char *b200 = getenv("B200");
    if (b200) return run_as_b200(set, b200);
    set->info = (rapt_device_info){.name = "made up", .arch = "sm_80", .processors = 108};
    for (trial *t = set->trials; t < set->trials + set->count; t++) {
        rapt_settings s;
        if (rapt_settings_parse(t->settings, &s)) return false;
        int stages = rapt_setting(&s, "stages", 0);
        t->seconds = stages == 3 ? 1e-6 : 1e-3;
        if (t->c->dim_qk == 128 && stages == 4) t->seconds *= 0.8;
        if (t->c->dim_qk == 128 && rapt_setting(&s, "tile_k", 0) == 32) t->seconds *= 0.5;
        trial_end(set, t, stages == 3 ? FAILED : PASSED, stages == 3 ? "made to fail" : NULL);
    }
    return true;
}
