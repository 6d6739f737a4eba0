/* `rapt tune`: several searches step together, so that there is enough to compile in parallel. */
#include "tune/tune.h"

#include "commands.h"
#include "core/files.h"
#include "core/validate.h"
#include "gpu/base/architectures.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define SEARCHES_AT_ONCE 6

static const char help[] = "usage: rapt tune [FILE...] -o TUNING [options] [keys]\n"
                           "       " PROVING_COMMAND "\n"
                           "       rapt tune show [TUNING...]\n"
                           "       rapt tune merge TUNING... -o TUNING\n"
                           "       rapt tune prune TUNING [-o TUNING]\n\n"
                           "Searches for the fastest GPU kernel settings for each case's class of "
                           "shapes, and adds them to\n"
                           "a tuning file. Classes that the file already has are skipped, so a run "
                           "that was stopped can be\n"
                           "started again. --kernels fixes the settings that it names. "
                           "RAPT_TUNING=TUNING uses the result.\n";

typedef struct tuner {
    const options *options;
    options brief; /* the same with short rounds, for the steps of a search */
    device_name device;
    rapt_target target;
    rapt_settings fixed;
    rapt_tuning_table table;
    search *searches[SEARCHES_AT_ONCE];
    int count;
    int64_t next, ended, total; /* of cases and passes */
    bool failed;
} tuner;

void stay_quiet(const trial_set *set) {
    (void)set;
}

/* A candidate that crashes or is wrong is a fault in Rapt, which deserves a report. */
static void report_failure(const trial_set *set, const trial *t) {
    if (t->outcome == FAILED || set->options->verbose) report_trial(set, t);
}

static trial_set *new_set(const tuner *me, const options *o, int64_t capacity) {
    trial_set *set = trials_create(o, capacity);
    set->timed = true;
    set->device = me->device;
    set->begin = stay_quiet;
    set->report = report_failure;
    return set;
}

static void add(trial_set *set, const search *s, const rapt_settings *settings) {
    char text[sizeof set->trials[0].settings];
    settings_text(settings, text, sizeof text);
    if (!settings->count) snprintf(text + strlen(text), sizeof text - strlen(text), ",tuned=0");
    trials_add(set, s->c, s->pass, text);
}

static void announce(tuner *me, const attention_case *c, rapt_pass pass) {
    printf("[%" PRId64 "/%" PRId64 "] %s %s: ", ++me->ended, me->total, c->name,
           pass == RAPT_FORWARD ? "fwd" : "bwd");
}

const char *case_takes_no_tuning(const attention_case *c) {
    if (c->invariant) return "invariant mode takes no tuning";
    return c->score_mod.count || c->mask_mod.count ? "a call with a function takes no tuning"
                                                   : NULL;
}

/* Sets *reason, or fails, if the case needs no search. */
static rapt_status prepare(const tuner *me, search *s, const char **reason) {
    rapt_problem given;
    RAPT_TRY(case_problem(s->c, me->device.kind, s->pass, &given));
    RAPT_TRY(rapt_problem_read(&given, s->pass, RAPT_PLANNING, &s->problem));
    s->entry = rapt_tuning_class(me->target.arch, &s->problem, s->pass);
    for (int i = 0; i < me->count; i++) {
        if (memcmp(me->searches[i]->entry.ranges, s->entry.ranges, sizeof s->entry.ranges) != 0)
            continue;
        *reason = "an earlier case is of the same class";
    }
    if (rapt_tuning_get(&me->table, &s->entry)) *reason = "the file already has its class";
    if (case_takes_no_tuning(s->c)) *reason = case_takes_no_tuning(s->c);
    if (case_flops(s->c, s->pass) == 0) *reason = "it has nothing to do";
    return *reason ? RAPT_OK : search_describe(s, &s->fixed, &s->best);
}

static void start_searches(tuner *me) {
    const case_list *list = &me->options->cases;
    for (; me->next < 2 * list->count && me->count < SEARCHES_AT_ONCE; me->next++) {
        const attention_case *c = &list->cases[me->next / 2];
        rapt_pass pass = (rapt_pass)(me->next % 2);
        if (!is_selected(me->options, c, pass)) continue;
        search *s = allocate(1, sizeof *s);
        *s = (search){.c = c, .pass = pass, .target = me->target, .fixed = me->fixed};
        const char *reason = NULL;
        if (prepare(me, s, &reason)) {
            reason = rapt_last_error();
            me->failed = true;
        }
        if (reason) {
            announce(me, c, pass);
            printf("skipped: %s\n", reason);
            free(s);
            continue;
        }
        s->tried = allocate(me->options->steps * MAX_CANDIDATES + 1, sizeof *s->tried);
        me->searches[me->count++] = s;
    }
}

static bool step(tuner *me) {
    trial_set *set = new_set(me, &me->brief, me->count * MAX_CANDIDATES);
    for (int i = 0; i < me->count; i++) {
        search *s = me->searches[i];
        search_propose(s);
        for (int j = 0; j < s->count; j++) add(set, s, &s->candidates[j].settings);
    }
    bool ran = trials_run(set);
    const trial *trials = set->trials;
    for (int i = 0; ran && i < me->count; i++) {
        search *s = me->searches[i];
        s->settled = !search_learn(s, trials) || s->steps == me->options->steps;
        trials += s->count;
    }
    trials_free(set);
    return ran;
}

/* The file is read again first, in case another tuner or an editor has changed it. */
static rapt_status record(tuner *me, const rapt_tuning_entry *entry) {
    const char *path = me->options->output;
    if (holds_data(path)) RAPT_TRY(rapt_tuning_read(path, &me->table));
    if (entry) RAPT_TRY(rapt_tuning_put(&me->table, entry));
    return entry || !holds_data(path) ? rapt_tuning_write(path, &me->table) : RAPT_OK;
}

static rapt_status conclude(tuner *me, search *s, const trial *model, const trial *best) {
    announce(me, s->c, s->pass);
    me->failed |= s->failures || model->outcome != PASSED;
    if (model->outcome != PASSED && best->outcome != PASSED) {
        printf("nothing ran: %s\n", best->verdict.message);
        return RAPT_OK;
    }
    bool better = best->outcome == PASSED &&
                  (model->outcome != PASSED || best->seconds * LEAST_GAIN < model->seconds);
    rapt_settings baseline = search_baseline(s);
    candidate plain;
    if (!search_describe(s, &baseline, &plain) && plain.print == s->best.print) better = false;
    s->entry.settings = better ? s->best.settings : baseline;
    if (!better) {
        printf("%.4f ms with the cost model's choice", 1e3 * model->seconds);
    } else {
        printf("%.4f ms with %s", 1e3 * best->seconds, best->settings);
        if (model->outcome == PASSED)
            printf(", %.2f times as fast", model->seconds / best->seconds);
    }
    printf("; %" PRId64 " tried, %" PRId64 " failed\n", s->tried_count, s->failures);
    return record(me, &s->entry);
}

/* The best of many short timings is partly luck, so a winner meets the cost model again. */
static bool finish_settled(tuner *me) {
    trial_set *set = new_set(me, me->options, 2 * me->count);
    for (int i = 0; i < me->count; i++) {
        const search *s = me->searches[i];
        rapt_settings baseline = search_baseline(s);
        if (s->settled) add(set, s, &baseline);
        if (s->settled) add(set, s, &s->best.settings);
    }
    bool ran = !set->count || trials_run(set);
    const trial *pair = set->trials;
    int kept = 0;
    for (int i = 0; i < me->count; i++) {
        search *s = me->searches[i];
        if (!ran || !s->settled) {
            me->searches[kept++] = s;
            continue;
        }
        if (conclude(me, s, &pair[0], &pair[1])) {
            fprintf(stderr, "rapt tune: %s\n", rapt_last_error());
            ran = false;
        }
        pair += 2;
        free(s->tried);
        free(s);
    }
    me->count = kept;
    trials_free(set);
    return ran;
}

rapt_status tuning_check_output(const options *o) {
    RAPT_REQUIRE(o->output, "give -o FILE, the tuning file to add to");
    RAPT_REQUIRE(!is_standard_output(o->output), "%s gets the report, so -o needs another file",
                 o->output);
    return rapt_file_check_savable(o->output);
}

static rapt_status check_options(tuner *me) {
    const options *o = me->options;
    RAPT_TRY(tuning_check_output(o));
    RAPT_REQUIRE(o->kernels.count < 2, "--kernels fixes settings, so give it at most once");
    for (int64_t i = 0; i < 2 * o->cases.count; i++) {
        const attention_case *c = &o->cases.cases[i / 2];
        if (!is_selected(o, c, (rapt_pass)(i % 2))) continue;
        RAPT_REQUIRE(!*c->kernels, "%s has kernels of its own; give --kernels instead", c->name);
        me->total++;
    }
    return rapt_settings_parse(o->kernels.count ? o->kernels.items[0] : "", &me->fixed);
}

/* A child looks at the device, as this process must not. */
static bool find_target(tuner *me) {
    trial_set *set = new_set(me, me->options, 0);
    bool found = trials_run(set);
    rapt_build build;
    if (found && set->device.kind == RAPT_CPU) {
        fputs("rapt tune: only GPU kernels are tuned, and the device is the CPU\n", stderr);
        found = false;
    } else if (found && (rapt_build_parse(set->info.arch, &build) || record(me, NULL))) {
        fprintf(stderr, "rapt tune: %s\n", rapt_last_error());
        found = false;
    } else if (found) {
        me->device = set->device;
        me->target = build.target;
        me->target.processors = (int)set->info.processors;
        printf("%s (%s)\n", set->info.name, set->info.arch);
    }
    trials_free(set);
    return found;
}

static int tune(tuner *me) {
    const options *o = me->options;
    me->device = o->device;
    me->brief = *o;
    me->brief.rounds = smaller(o->rounds, 3);
    me->brief.burst = o->burst / 3;
    me->brief.pause = o->pause / 5;
    bool running = find_target(me);
    while (running && (start_searches(me), me->count)) running = step(me) && finish_settled(me);
    for (int i = 0; i < me->count; i++) {
        free(me->searches[i]->tried);
        free(me->searches[i]);
    }
    rapt_tuning_free(&me->table);
    return running && !me->failed ? EXIT_SUCCESS : EXIT_FAILURE;
}

int tune_command(int argc, char **argv) {
    if (argc > 1 && is_tuning_file_command(argv[1])) return tuning_file_command(argc - 1, argv + 1);
    if (argc > 1 && !strcmp(argv[1], PROVEN_FAMILY)) return proving_command(argc - 1, argv + 1);
    options o;
    tuner me = {.options = &o};
    int status = EXIT_SUCCESS;
    if (options_read(argc, argv, FOR_TUNE, NULL, &o) || (!o.help && check_options(&me))) {
        fprintf(stderr, "rapt tune: %s\n", rapt_last_error());
        status = EXIT_USAGE;
    } else if (o.help) {
        options_print_help(FOR_TUNE, help);
    } else {
        status = tune(&me);
    }
    options_free(&o);
    return status;
}
