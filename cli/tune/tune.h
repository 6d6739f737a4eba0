/* The parts of `rapt tune`. */
#ifndef RAPT_CLI_TUNE_H
#define RAPT_CLI_TUNE_H

#include "check/trials.h"
#include "gpu/tuning/tuning.h"

#define MAX_CANDIDATES 192

typedef struct candidate {
    rapt_settings settings;
    uint64_t print; /* equal for settings that choose the same kernels and launch */
} candidate;

/* The search for one class of shapes: a climb from the cost model's choice. */
typedef struct search {
    const attention_case *c;
    rapt_pass pass;
    rapt_problem problem; /* normalised */
    rapt_target target;
    rapt_tuning_entry entry;
    rapt_settings fixed; /* by --kernels */

    candidate best;
    rapt_settings gains;                  /* every change that the last step found good, together */
    candidate candidates[MAX_CANDIDATES]; /* of this step; the first is the one to beat */
    int count;
    uint64_t *tried;
    int64_t tried_count, steps, failures;
    bool settled;
} search;

/* tune_space.c */
/* Fails if no kernels take the settings. */
rapt_status search_describe(const search *s, const rapt_settings *settings, candidate *c);
/* Lists `best`, and the settings near it that have not been tried. */
void search_propose(search *s);
/* Moves `best`, given the trials of the candidates. Returns whether it moved. */
bool search_learn(search *s, const trial *trials);
/* The settings that leave all to the cost model. */
rapt_settings search_baseline(const search *s);
void settings_text(const rapt_settings *settings, char *text, size_t size);

/* tune_files.c: `rapt tune show`, `merge` and `prune`. */
/* As rapt_tuning_read, but it also fails on a setting that the entry's family does not have. */
rapt_status tuning_read_checked(const char *path, rapt_tuning_table *table);

bool is_tuning_file_command(const char *word);
int tuning_file_command(int argc, char **argv);

/* tune.c */
/* A trial_set's `begin` that prints nothing. */
void stay_quiet(const trial_set *set);
/* Null, or why no entry would apply to the case. */
const char *case_takes_no_tuning(const attention_case *c);
/* Fails unless -o names a file that can be written. */
rapt_status tuning_check_output(const options *o);

/* proving.c */
#define PROVEN_FAMILY "blackwell"
#define PROVING_COMMAND "rapt tune " PROVEN_FAMILY " -o TUNING"
int proving_command(int argc, char **argv);

/* Less than this much faster is taken for noise. */
#define LEAST_GAIN 1.01

#endif
