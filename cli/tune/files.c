/* `rapt tune show`, `merge` and `prune`: work on tuning files, with no GPU. */
#include "tune/tune.h"

#include "commands.h"

#include <stdlib.h>
#include <string.h>

#define MOST_CELLS (RAPT_TUNE_COLUMNS + 2)

static const char usage[] =
    "usage: rapt tune show [FILE...]        the files merged, or the built-in tables\n"
    "       rapt tune merge FILE... -o OUT  where two have the same class, the later one wins\n"
    "       rapt tune prune FILE [-o OUT]   drops the entries that change no plan\n";

bool is_tuning_file_command(const char *word) {
    return !strcmp(word, "show") || !strcmp(word, "merge") || !strcmp(word, "prune");
}

/* Measures the columns, then prints them. */
static void show(const rapt_tuning_table *table) {
    int widths[MOST_CELLS] = {0};
    for (size_t turn = 0; turn < 2 * (table->count + 1); turn++) {
        size_t row = turn % (table->count + 1);
        char line[RAPT_TUNING_LINE_BYTES];
        rapt_tuning_format(row ? &table->entries[row - 1] : NULL, line);
        const char *cell = line;
        for (int i = 0; i < MOST_CELLS - 1 && strchr(cell, '\t'); i++) {
            int length = (int)strcspn(cell, "\t");
            widths[i] = (int)larger(widths[i], length);
            if (turn != row) printf("%-*.*s  ", widths[i], length, cell);
            cell += length + 1;
        }
        if (turn != row) puts(cell);
    }
}

static bool same_settings(const rapt_settings *a, const rapt_settings *b) {
    rapt_settings other = *b;
    bool same = a->count == b->count && !strcmp(a->family, b->family);
    for (int i = 0; same && i < a->count; i++) {
        same =
            rapt_setting(&other, a->numbers[i].name, ~a->numbers[i].value) == a->numbers[i].value;
    }
    return same;
}

static bool overlaps(const rapt_tuning_entry *a, const rapt_tuning_entry *b) {
    for (int i = 0; i < RAPT_TUNE_COLUMNS; i++) {
        if (a->ranges[i].high < b->ranges[i].low || b->ranges[i].high < a->ranges[i].low)
            return false;
    }
    return true;
}

static bool holds(const rapt_tuning_entry *outer, const rapt_tuning_entry *inner) {
    for (int i = 0; i < RAPT_TUNE_COLUMNS; i++) {
        if (inner->ranges[i].low < outer->ranges[i].low) return false;
        if (inner->ranges[i].high > outer->ranges[i].high) return false;
    }
    return true;
}

/* Whether every problem of the entry's class would get the same settings without it. With no wider
 * entry that means the cost model's, unless the built-in tables or a relative's would step in. */
static bool is_idle(const rapt_tuning_table *table, const rapt_tuning_table *built_in,
                    const rapt_tuning_entry *entry) {
    static const rapt_settings cost_model = {.count = 1, .numbers = {{"tuned", 0, false}}};
    const rapt_tuning_entry *cover = rapt_tuning_cover(table, entry);
    if (!same_settings(&entry->settings, cover ? &cover->settings : &cost_model)) return false;
    for (size_t i = 0; i < table->count + (cover ? 0 : built_in->count); i++) {
        bool own = i < table->count;
        const rapt_tuning_entry *other =
            own ? &table->entries[i] : &built_in->entries[i - table->count];
        if (!overlaps(entry, other) || same_settings(&entry->settings, &other->settings)) continue;
        bool beside = own && !strcmp(other->arch, entry->arch);
        if (beside ? !holds(entry, other) && !holds(other, entry) : !cover) return false;
    }
    return true;
}

static rapt_status prune(rapt_tuning_table *table) {
    rapt_tuning_table built_in = {0};
    RAPT_TRY(rapt_tuning_read_built_in(&built_in));
    for (size_t i = table->count; i > 0; i--) {
        if (is_idle(table, &built_in, &table->entries[i - 1])) rapt_tuning_remove(table, i - 1);
    }
    rapt_tuning_free(&built_in);
    return RAPT_OK;
}

static rapt_status work(char verb, char **files, int count, const char *output,
                        rapt_tuning_table *table) {
    for (int i = 0; i < count; i++) RAPT_TRY(tuning_read_checked(files[i], table));
    if (!count) RAPT_TRY(rapt_tuning_read_built_in(table));
    if (verb == 's') {
        show(table);
        return RAPT_OK;
    }
    /* Only a tuning file is replaced, so that a slip of -o destroys nothing else. */
    if (holds_data(output)) {
        rapt_tuning_table old = {0};
        rapt_status status = rapt_tuning_read(output, &old);
        rapt_tuning_free(&old);
        RAPT_TRY(status);
    }
    size_t before = table->count;
    if (verb == 'p') RAPT_TRY(prune(table));
    FILE *report = is_standard_output(output) ? stderr : stdout;
    RAPT_TRY(rapt_tuning_write(output, table));
    fprintf(report, "%s: %zu entries", output, table->count);
    fprintf(report, verb == 'p' ? ", %zu dropped\n" : "\n", before - table->count);
    return RAPT_OK;
}

int tuning_file_command(int argc, char **argv) {
    const char *output = NULL;
    char verb = argv[0][0];
    int count = 0;
    bool valid = true;
    for (int at = 1; at < argc; at++) {
        if (!strcmp(argv[at], "--help") || !strcmp(argv[at], "-h")) {
            fputs(usage, stdout);
            return EXIT_SUCCESS;
        }
        if ((!strcmp(argv[at], "-o") || !strcmp(argv[at], "--output")) && at + 1 < argc) {
            output = argv[++at];
        } else {
            valid &= argv[at][0] != '-';
            argv[++count] = argv[at];
        }
    }
    if (!valid || (verb == 's' ? output != NULL : verb == 'm' ? !count || !output : count != 1)) {
        fputs(usage, stderr);
        return EXIT_USAGE;
    }
    rapt_tuning_table table = {0};
    rapt_status status = work(verb, argv + 1, count, output ? output : argv[1], &table);
    if (status) fprintf(stderr, "rapt tune %s: %s\n", argv[0], rapt_last_error());
    rapt_tuning_free(&table);
    return status ? EXIT_FAILURE : EXIT_SUCCESS;
}
