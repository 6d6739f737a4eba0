/* Threads, time, random numbers and number formats for the program. The formats are written apart
 * from the library's, so that a check does not inherit their faults. */
#ifndef RAPT_CLI_SUPPORT_H
#define RAPT_CLI_SUPPORT_H

#include "core/error.h"

#include <stdbool.h>
#include <stdio.h>

#define LENGTH_OF(array) ((int64_t)(sizeof(array) / sizeof *(array)))

static inline int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t larger(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t divide_up(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

/* Zeroed memory. It ends the process, with a message, when there is none. */
void *allocate(int64_t count, size_t size);
void *reallocate(void *memory, int64_t count, size_t size);
/* These end the process likewise. Closing the stream sets *text, which the caller frees. */
char *copy_text(const char *text);
FILE *open_text(char **text, size_t *size);

/* Whether writing to the path would write to standard output. */
bool is_standard_output(const char *path);
/* Whether the path has contents that writing would destroy. A pipe or a terminal has none. */
bool holds_data(const char *path);

double seconds_now(void);
void sleep_for(double seconds);

int64_t core_count(void);
/* Calls task(data, begin, end) over [0, count) in pieces of `grain`, on at most `threads`. */
typedef void (*range_task)(void *data, int64_t begin, int64_t end);
void parallel_on(int64_t threads, int64_t count, int64_t grain, range_task task, void *data);
void parallel(int64_t count, int64_t grain, range_task task, void *data);

uint64_t random_bits(uint64_t stream, uint64_t index);
double random_uniform(uint64_t stream, uint64_t index); /* in (0, 1) */
double random_normal(uint64_t stream,
                     uint64_t index); /* takes the uniforms 2 * index and the next */

typedef struct number_format {
    int bytes, fraction_bits, bias;
    double largest;
    uint8_t nan_byte; /* memory full of this byte holds NaNs */
} number_format;

extern const number_format formats[RAPT_BOOL + 1];

/* The largest relative error of a rounding, and the absolute one among the subnormal numbers. */
double relative_rounding(rapt_type type);
double least_rounding(rapt_type type);
double round_to(rapt_type type, double x);
double read_number(rapt_type type, const void *data, int64_t index);
/* `x` must be a finite value of the type. */
void write_number(rapt_type type, void *data, int64_t index, double x);

void print_json_text(FILE *file, const char *text);

#endif
