/* Trials as a table or as JSON lines, and their progress on a terminal. */
#include "check/trials.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define JSON_VERSION 1

static const char *const outcomes[] = {"pending", "ok", "refused", "FAILED"};
static const char *const pass_names[] = {"fwd", "bwd"};

void report_clear_progress(void) {
    if (isatty(STDERR_FILENO)) fputs("\r\033[K", stderr);
}

/* In a log, a line now and then takes the place of the one that is redrawn. */
void report_progress(const trial_set *set) {
    static _Atomic double last;
    bool terminal = isatty(STDERR_FILENO);
    double now = seconds_now();
    if (last == 0) last = now;
    if (!terminal && now - last < 10) return;
    last = now;
    fprintf(stderr, "%s%s %" PRId64 " of %" PRId64 "%s", terminal ? "\r\033[K" : "",
            set->planning ? "planned" : "finished", set->planning ? set->planned : set->ended,
            set->count, terminal ? "" : "\n");
}

static int name_width(const trial_set *set) {
    size_t width = 4;
    const case_list *list = &set->options->cases;
    for (int64_t i = 0; i < list->count; i++)
        width = (size_t)larger((int64_t)width, (int64_t)strlen(list->cases[i].name));
    return (int)smaller((int64_t)width, 40);
}

void report_begin(const trial_set *set) {
    if (set->options->json) return;
    printf("%s:%d  %s (%s)\n", device_kinds[set->device.kind], set->device.index, set->info.name,
           set->info.arch);
    printf("%-*s pass result  %s\n", name_width(set), "case",
           set->timed ? "       ms     rate         spread   error  workspace  kernels"
                      : "relative RMS error, share of the allowed error, kernels");
}

static void print_json_field(const char *name, const char *text) {
    printf(", \"%s\": ", name);
    print_json_text(stdout, text);
}

static void print_flags(FILE *file, const trial *t) {
    attention_case alone = *t->c;
    snprintf(alone.kernels, sizeof alone.kernels, "%.*s", CASE_TEXT - 1, t->settings);
    case_print_flags(file, &alone);
}

/* Opens the object, with what is known before a run. */
static void print_json_case(const trial *t) {
    char *flags = NULL;
    size_t size;
    FILE *text = open_memstream(&flags, &size);
    if (text) print_flags(text, t);
    if (text) fclose(text);
    printf("{\"version\": %d", JSON_VERSION);
    print_json_field("name", t->c->name);
    print_json_field("group", t->c->group);
    print_json_field("pass", pass_names[t->pass]);
    print_json_field("settings", t->settings);
    print_json_field("flags", flags ? flags + 1 : "");
    printf(", \"flops\": %.0f, \"cache_bytes\": %.0f, \"decoding\": %s", case_flops(t->c, t->pass),
           case_cache_bytes(t->c), is_decoding(t->c, t->pass) ? "true" : "false");
    free(flags);
}

void report_list(const trial_set *set) {
    int width = name_width(set);
    for (const trial *t = set->trials; t < set->trials + set->count; t++) {
        if (set->options->json) {
            print_json_case(t);
            putchar('}');
        } else {
            printf("%-*s %s ", width, t->c->name, pass_names[t->pass]);
            print_flags(stdout, t);
        }
        putchar('\n');
    }
}

static void print_json(const trial_set *set, const trial *t) {
    print_json_case(t);
    print_json_field("device", set->info.name);
    print_json_field("result", t->outcome == FAILED ? "failed" : outcomes[t->outcome]);
    print_json_field("message", t->verdict.message);
    print_json_field("kernels", t->kernels);
    printf(", \"workspace\": %" PRId64 ", \"sampled\": %s, \"errors\": {", t->workspace,
           t->sampled ? "true" : "false");
    const char *separator = "";
    for (tensor_id id = 0; id < TENSOR_COUNT; id++) {
        if (!isfinite(t->verdict.errors[id])) continue;
        printf("%s\"%s\": %.3e", separator, tensor_names[id], (double)t->verdict.errors[id]);
        separator = ", ";
    }
    putchar('}');
    if (set->timed && t->outcome == PASSED) {
        printf(", \"seconds\": %.6e, \"fastest\": %.6e, \"slowest\": %.6e", t->seconds, t->fastest,
               t->slowest);
    }
    puts("}");
}

static void print_timing(const trial_set *set, const trial *t) {
    bool on_gpu = set->device.kind != RAPT_CPU, by_bytes = on_gpu && is_decoding(t->c, t->pass);
    double work = by_bytes ? case_cache_bytes(t->c) : case_flops(t->c, t->pass);
    double seconds = fmax(t->seconds, 1e-12), error = 0;
    for (tensor_id id = 0; id < TENSOR_COUNT; id++) error = fmax(error, t->verdict.errors[id]);
    printf("%9.4f %8.*f %-7s %5.1f%% %.1e %6.1f MiB ", 1e3 * t->seconds, by_bytes ? 3 : 1,
           work / seconds / (on_gpu ? 1e12 : 1e9),
           by_bytes ? "TB/s"
           : on_gpu ? "TFLOP/s"
                    : "GFLOP/s",
           100 * (t->slowest - t->fastest) / seconds, error, (double)t->workspace / (1 << 20));
}

void report_trial(const trial_set *set, const trial *t) {
    if (set->options->json) {
        print_json(set, t);
        return;
    }
    printf("%-*s %-4s %-7s ", name_width(set), t->c->name, pass_names[t->pass],
           outcomes[t->outcome]);
    if (t->outcome != PASSED) {
        printf("%s", t->verdict.message);
    } else if (set->timed) {
        print_timing(set, t);
    } else {
        for (tensor_id id = 0; id < TENSOR_COUNT; id++) {
            double error = t->verdict.errors[id];
            if (!isnan(error)) printf("%s %.2e ", tensor_names[id], error);
        }
        printf("%2.0f%%%s ", 100.0 * t->verdict.closest, t->sampled ? " sampled" : "");
    }
    if (*t->kernels) printf(" %s", t->kernels);
    if (*t->settings) printf(" [%s]", t->settings);
    putchar('\n');
    if (t->outcome != FAILED) return;

    printf("    again: rapt check --device %s:%d", device_kinds[set->device.kind],
           set->device.index);
    print_flags(stdout, t);
    putchar('\n');
}

/* A family may decline a case that it is made to try. Any other refusal is a failure. */
int report_end(const trial_set *set) {
    int64_t counts[FAILED + 1] = {0};
    bool unexpected = false;
    for (const trial *t = set->trials; t < set->trials + set->count; t++) {
        counts[t->outcome]++;
        unexpected |= t->outcome == REFUSED && (t->refusal != RAPT_UNSUPPORTED || !*t->settings);
    }
    fprintf(set->options->json ? stderr : stdout,
            "%" PRId64 " passed, %" PRId64 " failed, %" PRId64 " refused\n", counts[PASSED],
            counts[FAILED], counts[REFUSED]);
    return counts[PASSED] && !counts[FAILED] && !unexpected ? EXIT_SUCCESS : EXIT_FAILURE;
}
