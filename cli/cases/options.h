/* The command line of check, bench, tune and compile. */
#ifndef RAPT_CLI_OPTIONS_H
#define RAPT_CLI_OPTIONS_H

#include "cases/case.h"
#include "cases/device.h"

enum { FOR_CHECK = 1, FOR_BENCH = 2, FOR_TUNE = 4, FOR_COMPILE = 8, FOR_PROVING = 16 };

typedef struct text_list {
    int64_t count;
    const char **items;
} text_list;

typedef struct options {
    case_list cases;
    text_list files, kernels, only, archs, from;
    text_list changes; /* keys and values from flags, in turn */
    device_name device;
    const char *output, *dump, *match;
    bool help, json, verbose, every_row, quick, strict, list, every_length;
    int64_t threads, rounds, steps, jobs;
    double timeout;      /* seconds */
    double burst, pause; /* milliseconds */
} options;

/* Reads the flags and the cases that they name. With none, the cases are `builtin`, a table. */
rapt_status options_read(int argc, char **argv, int command, const char *builtin, options *o);
void options_print_help(int command, const char *introduction);
void options_free(options *o);
bool is_selected(const options *o, const attention_case *c, rapt_pass pass);

#endif
