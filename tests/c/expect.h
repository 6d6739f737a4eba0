/* Assertions for the C tests. A failure ends the process, which each test has to itself. */
#ifndef RAPT_TESTS_EXPECT_H
#define RAPT_TESTS_EXPECT_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define fail_at(file, line, format, ...)                                                           \
    (fprintf(stderr, "%s:%d: " format "\n", file, line, __VA_ARGS__), fflush(NULL), _Exit(1))

static inline void expect_true(bool holds, const char *claim, const char *file, int line) {
    if (!holds) fail_at(file, line, "%s is false", claim);
}

static inline void expect_within(intmax_t got, intmax_t low, intmax_t high, const char *file,
                                 int line) {
    if (got < low || got > high) fail_at(file, line, "got %jd, not %jd to %jd", got, low, high);
}

static inline void expect_number(intmax_t got, intmax_t wanted, const char *file, int line) {
    if (got != wanted) fail_at(file, line, "got %jd, not %jd", got, wanted);
}

static inline void expect_text(const char *got, const char *wanted, const char *file, int line) {
    if (strcmp(got, wanted) != 0) fail_at(file, line, "got \"%s\", not \"%s\"", got, wanted);
}

#define assert_true(claim) expect_true(claim, #claim, __FILE__, __LINE__)
#define assert_false(claim) assert_true(!(claim))
#define assert_null(pointer) assert_true(!(pointer))
#define assert_ptr_equal(got, wanted) assert_true((const void *)(got) == (const void *)(wanted))
#define assert_memory_equal(got, wanted, size) assert_true(memcmp(got, wanted, size) == 0)
#define assert_int_equal(got, wanted) expect_number(got, wanted, __FILE__, __LINE__)
#define assert_in_range(got, low, high) expect_within(got, low, high, __FILE__, __LINE__)
#define assert_string_equal(got, wanted) expect_text(got, wanted, __FILE__, __LINE__)

#endif
