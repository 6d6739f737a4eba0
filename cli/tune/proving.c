/* `rapt tune blackwell`: proves on this card the kernels that have never run on one, and writes the
 * entries that turn them on where they are the faster. */
#include "tune/tune.h"

#include "commands.h"
#include "core/files.h"
#include "core/validate.h"
#include "gpu/base/architectures.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define FORCED "family=" PROVEN_FAMILY

static const char checks[] =
#include "blackwell_checks.inc"
    ;
static const char timings[] =
#include "blackwell_timings.inc"
    ;

static const char help[] = "usage: " PROVING_COMMAND " [FILE...] [options] [keys]\n\n"
                           "Checks every path of the Blackwell kernels on this card, in a child "
                           "process. If all are right,\n"
                           "it times them beside the usual kernels on common shapes, or on the "
                           "cases given. Where they win,\n"
                           "it adds an entry that turns them on for that shape and larger ones. "
                           "RAPT_TUNING=TUNING uses the\n"
                           "result.\n";

static void report_fault(const trial_set *set, const trial *t) {
    if (t->outcome != PASSED || set->options->verbose) report_trial(set, t);
}

static int64_t count_of(const trial_set *set, outcome outcome) {
    int64_t count = 0;
    for (int64_t i = 0; i < set->count; i++) count += set->trials[i].outcome == outcome;
    return count;
}

/* The first check is tried alone, so that a card of another kind, or one on which the kernels hang,
 * costs one trial and not all. */
static rapt_status check_paths(const options *given) {
    options o = {.device = given->device, .timeout = given->timeout, .verbose = given->verbose};
    o.every_row = true;
    o.kernels = (text_list){1, (const char *[]){FORCED}};
    rapt_status status = case_parse_text(checks, strlen(checks), "the checks", NULL, &o.cases);
    for (int round = 0; !status && round < 2; round++) {
        trial_set *set = trials_of_options(&o);
        if (!round) set->count = 1;
        if (round) set->begin = stay_quiet;
        set->report = report_fault;
        if (!trials_run(set) || count_of(set, PASSED) < set->count)
            status = rapt_fail(RAPT_UNSUPPORTED, "not every check passed, so nothing was written");
        if (round && !status) printf("All %" PRId64 " checks passed.\n", set->count);
        trials_free(set);
    }
    case_list_free(&o.cases);
    return status;
}

/* More heads and more tokens only fill the card better. So does a smaller group in backward, whose
 * tiles are those of the KV heads. */
static rapt_status wide_class(const trial_set *set, const trial *t, rapt_tuning_entry *entry) {
    rapt_problem given, problem;
    RAPT_TRY(case_problem(t->c, set->device.kind, t->pass, &given));
    RAPT_TRY(rapt_problem_read(&given, t->pass, RAPT_PLANNING, &problem));
    *entry = rapt_tuning_class(set->info.arch, &problem, t->pass);
    entry->ranges[RAPT_TUNE_GROUP].low = 0;
    int first = t->pass == RAPT_FORWARD ? RAPT_TUNE_GROUP : RAPT_TUNE_HEADS;
    for (int i = first; i < RAPT_TUNE_COLUMNS; i++) entry->ranges[i].high = INT32_MAX;
    return RAPT_OK;
}

static bool wins(const trial *usual, const trial *forced) {
    return forced->outcome == PASSED &&
           (usual->outcome != PASSED || forced->seconds * LEAST_GAIN < usual->seconds);
}

/* A class that loses needs an entry only to undo a wider one, or its own from an earlier run. */
static rapt_status enter(const trial_set *set, const trial *usual, rapt_tuning_table *table) {
    rapt_tuning_entry entry;
    RAPT_TRY(wide_class(set, usual, &entry));
    bool won = wins(usual, usual + 1);
    const rapt_tuning_entry *cover = rapt_tuning_cover(table, &entry);
    if (!won && !(cover && !strcmp(cover->settings.family, PROVEN_FAMILY))) return RAPT_OK;
    RAPT_TRY(rapt_settings_parse(won ? FORCED : "tuned=0", &entry.settings));
    return rapt_tuning_put(table, &entry);
}

static rapt_status write_entries(const trial_set *set, const char *path, rapt_tuning_table *table) {
    RAPT_REQUIRE(!count_of(set, FAILED), "a timed case failed, so nothing was written");
    if (holds_data(path)) RAPT_TRY(rapt_tuning_read(path, table));
    int64_t won = 0;
    for (int winners = 1; winners >= 0; winners--) {
        for (const trial *t = set->trials; t < set->trials + set->count; t += 2) {
            if (wins(t, t + 1) == winners) RAPT_TRY(enter(set, t, table));
            won += winners && wins(t, t + 1);
        }
    }
    RAPT_TRY(rapt_tuning_write(path, table));
    printf("The Blackwell kernels won %" PRId64 " of %" PRId64
           " cases. RAPT_TUNING=%s uses them.\n",
           won, set->count / 2, path);
    return RAPT_OK;
}

static rapt_status time_cases(const options *given) {
    options o = *given;
    o.kernels = (text_list){2, (const char *[]){"tuned=0", FORCED}};
    trial_set *set = trials_of_options(&o);
    set->timed = true;
    rapt_tuning_table table = {0};
    rapt_status status = trials_run(set) ? write_entries(set, o.output, &table)
                                         : rapt_fail(RAPT_DEVICE_ERROR, "nothing was written");
    rapt_tuning_free(&table);
    trials_free(set);
    return status;
}

static rapt_status check_options(const options *o) {
    RAPT_TRY(tuning_check_output(o));
    for (const attention_case *c = o->cases.cases; c < o->cases.cases + o->cases.count; c++) {
        RAPT_REQUIRE(!*c->kernels, "%s has kernels of its own, but this command chooses them",
                     c->name);
        RAPT_REQUIRE(!case_takes_no_tuning(c), "%s: %s", c->name, case_takes_no_tuning(c));
    }
    rapt_tuning_table old = {0};
    rapt_status status = holds_data(o->output) ? rapt_tuning_read(o->output, &old) : RAPT_OK;
    rapt_tuning_free(&old);
    return status;
}

int proving_command(int argc, char **argv) {
    options o;
    int status = EXIT_SUCCESS;
    if (options_read(argc, argv, FOR_PROVING, timings, &o) || (!o.help && check_options(&o))) {
        status = EXIT_USAGE;
    } else if (o.help) {
        options_print_help(FOR_PROVING, help);
    } else if (check_paths(&o) || time_cases(&o)) {
        status = EXIT_FAILURE;
    }
    fflush(stdout);
    if (status) fprintf(stderr, "rapt tune %s: %s\n", PROVEN_FAMILY, rapt_last_error());
    options_free(&o);
    return status;
}
