#include "cases/options.h"

#include "gpu/tuning/tuning.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define FOR_TUNERS (FOR_TUNE | FOR_PROVING)
#define FOR_ALL (FOR_CHECK | FOR_BENCH | FOR_TUNERS)
#define FOR_TIMED (FOR_BENCH | FOR_TUNERS)

typedef enum flag_kind { SWITCH, TEXT, TEXTS, DEVICE, WHOLE, REAL } flag_kind;

typedef struct flag {
    const char *name, *value;
    flag_kind kind;
    int commands;
    size_t offset;
    double least, most;
    const char *help;
} flag;

#define AT(field) offsetof(options, field)

static const flag flags[] = {
    {"device", "NAME", DEVICE, FOR_ALL, AT(device), 0, 0,
     "cpu, cuda, hip or, say, cuda:1 (default: the first GPU, or the CPU)"},
    {"only", "PATTERNS", TEXTS, FOR_ALL | FOR_COMPILE, AT(only), 0, 0,
     "cases whose name or group matches, as in 'd128-*,decode,llama-8k:bwd'"},
    {"kernels", "SETTINGS", TEXTS, FOR_TUNE, AT(kernels), 0, 0, "settings to hold fixed"},
    {"kernels", "SETTINGS", TEXTS, FOR_CHECK | FOR_BENCH | FOR_COMPILE, AT(kernels), 0, 0,
     "such as family=portable; repeat it to compare, with '' for the default"},
    {"output", "FILE", TEXT, FOR_TUNERS, AT(output), 0, 0, "the tuning file to add to; also -o"},
    {"steps", "N", WHOLE, FOR_TUNE, AT(steps), 1, 100, "the most steps of a search (default 4)"},
    {"arch", "LIST", TEXTS, FOR_COMPILE, AT(archs), 0, 0, "such as sm_80,sm_90,gfx942"},
    {"output", "PACK", TEXT, FOR_COMPILE, AT(output), 0, 0, "the pack to write; also -o"},
    {"from", "PACK", TEXTS, FOR_COMPILE, AT(from), 0, 0,
     "build what this pack served, from any version of Rapt"},
    {"every-length", "", SWITCH, FOR_COMPILE, AT(every_length), 0, 0,
     "what the cases need at any batch and lengths"},
    {"match", "PATTERN", TEXT, FOR_COMPILE, AT(match), 0, 0, "only kernels whose name matches"},
    {"list", "", SWITCH, FOR_CHECK | FOR_BENCH, AT(list), 0, 0, "print the cases, and run none"},
    {"list", "", SWITCH, FOR_COMPILE, AT(list), 0, 0, "name the kernels, and compile none"},
    {"verbose", "", SWITCH, FOR_COMPILE, AT(verbose), 0, 0,
     "with --list, each one's source and options"},
    {"strict", "", SWITCH, FOR_COMPILE, AT(strict), 0, 0,
     "fail if a kernel spills registers or has a serialised wgmma"},
    {"dump", "FOLDER", TEXT, FOR_COMPILE, AT(dump), 0, 0,
     "write each binary and its compiler's report there"},
    {"jobs", "N", WHOLE, FOR_COMPILE, AT(jobs), 1, 64, "compilations at once (default: all cores)"},
    {"threads", "N", WHOLE, FOR_CHECK | FOR_BENCH, AT(threads), 1, 4096,
     "for the CPU's kernels (default: all)"},
    {"timeout", "SECONDS", REAL, FOR_ALL, AT(timeout), 0.01, 1e6,
     "after which a run counts as hung (default 120)"},
    {"every-row", "", SWITCH, FOR_ALL, AT(every_row), 0, 0,
     "sample no rows, however long it takes"},
    {"rounds", "N", WHOLE, FOR_TIMED, AT(rounds), 1, 10000,
     "bursts to take the median of (default 7)"},
    {"burst", "MS", REAL, FOR_TIMED, AT(burst), 0, 1e5, "the length of a burst (default 10)"},
    {"pause", "MS", REAL, FOR_TIMED, AT(pause), 0, 1e4, "a GPU's rest before a burst (default 25)"},
    {"quick", "", SWITCH, FOR_TIMED, AT(quick), 0, 0, "defaults of 3 rounds, 3 ms and 5 ms"},
    {"json", "", SWITCH, FOR_CHECK | FOR_BENCH, AT(json), 0, 0, "print a JSON object on each line"},
    {"verbose", "", SWITCH, FOR_ALL, AT(verbose), 0, 0, "report each compilation"},
    {"help", "", SWITCH, FOR_ALL | FOR_COMPILE, AT(help), 0, 0, "print this"},
};

void options_print_help(int command, const char *introduction) {
    printf("%s\nOptions:\n", introduction);
    for (const flag *f = flags; f < flags + LENGTH_OF(flags); f++) {
        if (!(f->commands & command)) continue;
        printf("  --%s %-*s %s\n", f->name, 16 - (int)strlen(f->name), f->value, f->help);
    }
    puts("\nKeys of a case. Each is a flag (--len-q 4k), a column of a file, or an entry of its\n"
         "`extra` column (window=127). A flag applies to every row of a file.");
    case_print_keys(stdout);
}

static void push(text_list *list, const char *item) {
    list->items[list->count++] = item;
}

static rapt_status set_flag(options *o, const flag *f, const char *value) {
    void *field = (char *)o + f->offset;
    if (f->kind == DEVICE) return device_parse(value, field);
    if (f->kind == SWITCH) *(bool *)field = true;
    if (f->kind == TEXT) *(const char **)field = value;
    if (f->kind == TEXTS) push(field, value);
    RAPT_REQUIRE(field != &o->kernels || strlen(value) < CASE_TEXT,
                 "--kernels must be under %d bytes long", CASE_TEXT);
    if (f->kind != WHOLE && f->kind != REAL) return RAPT_OK;
    char *end;
    double number = strtod(value, &end);
    RAPT_REQUIRE(*value && !*end && number >= f->least && number <= f->most &&
                     (f->kind == REAL || number == floor(number)),
                 "--%s is \"%.60s\", but must be a%s number from %g to %g", f->name, value,
                 f->kind == WHOLE ? " whole" : "", f->least, f->most);
    if (f->kind == WHOLE) *(int64_t *)field = (int64_t)number;
    if (f->kind == REAL) *(double *)field = number;
    return RAPT_OK;
}

/* Reads the flag at argv[*at] and its value, which it may cut from the name in place. */
static rapt_status read_flag(int argc, char **argv, int *at, int command, options *o) {
    char *name = argv[*at] + 2, *value = strchr(name, '=');
    if (value) *value++ = '\0';
    const flag *f = flags;
    while (f < flags + LENGTH_OF(flags) && (strcmp(f->name, name) != 0 || !(f->commands & command)))
        f++;
    bool is_option = f < flags + LENGTH_OF(flags), is_switch = is_option && f->kind == SWITCH;
    RAPT_REQUIRE(is_option || case_has_key(name, &is_switch), "--%.60s is not an option of %s",
                 name, argv[0]);
    RAPT_REQUIRE(!is_option || !is_switch || !value, "--%s takes no value", name);
    if (!value && !is_switch) {
        RAPT_REQUIRE(*at + 1 < argc && strncmp(argv[*at + 1], "--", 2) != 0, "--%s needs a value",
                     name);
        value = argv[++*at];
    }
    if (is_option) return set_flag(o, f, value);
    RAPT_REQUIRE(!value || *value, "--%s needs a value", name);
    push(&o->changes, name);
    push(&o->changes, value ? value : "1");
    return RAPT_OK;
}

/* `pattern` runs for `length` bytes, and may end in :fwd or :bwd. */
static bool matches(const char *pattern, size_t length, const attention_case *c, rapt_pass pass) {
    char glob[CASE_TEXT];
    if (length >= 4 && !strncmp(pattern + length - 4, pass == RAPT_FORWARD ? ":fwd" : ":bwd", 4)) {
        length -= 4;
    }
    snprintf(glob, sizeof glob, "%.*s", (int)length, pattern);
    char stem[CASE_TEXT];
    snprintf(stem, sizeof stem, "%.*s", (int)strcspn(c->name, c->unnamed ? "+" : ""), c->name);
    return c->passes & BIT(pass) && (!fnmatch(glob, c->name, 0) || !fnmatch(glob, stem, 0) ||
                                     (*c->group && !fnmatch(glob, c->group, 0)));
}

bool is_selected(const options *o, const attention_case *c, rapt_pass pass) {
    for (int64_t i = 0; i < o->only.count; i++) {
        for (const char *at = o->only.items[i]; *at; at += strspn(at, ",")) {
            size_t length = strcspn(at, ",");
            if (matches(at, length, c, pass)) return true;
            at += length;
        }
    }
    return !o->only.count && c->passes & BIT(pass);
}

static rapt_status check_patterns(const options *o, const char *at) {
    do {
        size_t length = strcspn(at, ",");
        bool found = false;
        for (int64_t i = 0; i < 2 * o->cases.count && !found; i++) {
            found = matches(at, length, &o->cases.cases[i / 2], (rapt_pass)(i % 2));
        }
        RAPT_REQUIRE(found, "--only has \"%.*s\", which matches no case's name or group",
                     (int)length, at);
        at += length;
    } while (*(at += strspn(at, ",")));
    return RAPT_OK;
}

static bool is_left_out(const void *o, const attention_case *c) {
    return !is_selected(o, c, RAPT_FORWARD) && !is_selected(o, c, RAPT_BACKWARD);
}

/* A family that this machine lacks may refuse a case, but one that no machine has is a slip. */
static rapt_status check_family(const char *kernels) {
    static const char *const on_cpus[] = {"generic", "neon", "avx2", "avx512", "avx512bf16", "amx"};
    rapt_settings settings;
    if (rapt_settings_parse(kernels, &settings) || !*settings.family) return RAPT_OK;
    rapt_device_info cpu = {.struct_size = sizeof cpu};
    RAPT_TRY(rapt_device_describe(RAPT_CPU, 0, &cpu));
    if (!strcmp(cpu.arch, settings.family)) return RAPT_OK; /* a build may add its own */
    char names[200] = "";
    for (int i = 0; i < LENGTH_OF(on_cpus); i++) {
        if (!strcmp(on_cpus[i], settings.family)) return RAPT_OK;
        rapt_append(names, sizeof names, ", ", on_cpus[i]);
    }
    if (!rapt_family_check(settings.family)) return RAPT_OK;
    return rapt_fail(RAPT_INVALID_ARGUMENT, "%s, and a CPU's are %s", rapt_last_error(), names);
}

static rapt_status read_cases(options *o, const char *builtin) {
    o->cases.is_left_out = is_left_out;
    o->cases.chooser = o;
    const char *const *changes = o->changes.items;
    for (int64_t i = 0; i < o->files.count; i++) {
        RAPT_TRY(case_read_file(o->files.items[i], changes, &o->cases));
    }
    if (o->files.count || (o->from.count && !o->changes.count && !o->only.count)) return RAPT_OK;
    if (builtin && (!o->changes.count || o->only.count)) {
        return case_parse_text(builtin, strlen(builtin), "the built-in cases", changes, &o->cases);
    }
    RAPT_REQUIRE(o->changes.count, "give a file of cases, or a case by flags such as --len 4096");
    attention_case c;
    case_init(&c);
    for (; *changes; changes += 2) RAPT_TRY(case_set(&o->cases, &c, changes[0], changes[1]));
    return case_list_add(&o->cases, &c);
}

rapt_status options_read(int argc, char **argv, int command, const char *builtin, options *o) {
    *o = (options){.timeout = 120, .steps = 4, .burst = -1, .pause = -1};
    text_list *lists[] = {&o->files, &o->kernels, &o->only, &o->archs, &o->from, &o->changes, NULL};
    for (text_list **list = lists; *list; list++)
        (*list)->items = allocate(2 * argc, sizeof(char *));
    for (int at = 1; at < argc; at++) {
        if (!strncmp(argv[at], "--", 2)) {
            RAPT_TRY(read_flag(argc, argv, &at, command, o));
        } else if (!strcmp(argv[at], "-h")) {
            o->help = true;
        } else if (!strcmp(argv[at], "-o") && command & (FOR_TUNERS | FOR_COMPILE) &&
                   at + 1 < argc) {
            o->output = argv[++at];
        } else {
            RAPT_REQUIRE(argv[at][0] != '-' || !argv[at][1], "%.60s is not an option of %s",
                         argv[at], argv[0]);
            push(&o->files, argv[at]);
        }
    }
    if (o->help) return RAPT_OK;
    if (!o->rounds) o->rounds = o->quick ? 3 : 7;
    if (o->burst < 0) o->burst = o->quick ? 3 : 10;
    if (o->pause < 0) o->pause = o->quick ? 5 : 25;
    RAPT_TRY(read_cases(o, builtin));
    case_list_tell_apart(&o->cases);
    for (int64_t i = 0; i < o->kernels.count; i++) RAPT_TRY(check_family(o->kernels.items[i]));
    for (int64_t i = 0; i < o->cases.count; i++) RAPT_TRY(check_family(o->cases.cases[i].kernels));
    for (int64_t i = 0; i < o->cases.count; i++) {
        RAPT_REQUIRE(command == FOR_COMPILE || !o->cases.cases[i].tangents,
                     "tangents is set, but only rapt compile takes it");
    }
    for (int64_t i = 0; i < o->only.count; i++) RAPT_TRY(check_patterns(o, o->only.items[i]));
    return RAPT_OK;
}

void options_free(options *o) {
    case_list_free(&o->cases);
    free(o->files.items);
    free(o->kernels.items);
    free(o->only.items);
    free(o->archs.items);
    free(o->from.items);
    free(o->changes.items);
}
