/* The host tests. Each runs in a process and a folder of its own, with the stand-in drivers and
 * compilers named in its environment, because the library reads all of those once. */
#ifndef RAPT_TESTS_HARNESS_H
#define RAPT_TESTS_HARNESS_H

#include "expect.h"
#include "gpu/jit/kernels.h"
#include "stand_in/stand_in.h"

#include <sys/types.h>

#define COUNT(array) (sizeof(array) / sizeof(__typeof__(*(array))))
#define CACHE "cache"

#define TEST(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) {                                    \
        add_test(__FILE__, #name, name);                                                           \
    }                                                                                              \
    static void name(void)

#define assert_ok(call) check_status(call, RAPT_OK, "", __FILE__, __LINE__)
/* The call returns `status`, and its message holds `words`. */
#define assert_fails(call, status, words) check_status(call, status, words, __FILE__, __LINE__)
#define assert_holds(text, words) check_holds(text, words, __FILE__, __LINE__)

void add_test(const char *file, const char *name, void (*run)(void));
void check_status(rapt_status got, rapt_status wanted, const char *words, const char *file,
                  int line);
void check_holds(const char *text, const char *words, const char *file, int line);
_Noreturn void skip_because(const char *reason);

/* All that the library has logged. */
const char *logged(void);

/* Runs `body` in a new process, which starts with nothing that the caller loads later. */
pid_t start_process(void (*body)(void));
void finish_process(pid_t process);
#define in_process(body) finish_process(start_process(body))

void write_file(const char *path, const void *data, size_t size);
void write_text(const char *path, const char *text);
/* The caller frees it. */
char *read_file(const char *path, size_t *size);
/* How many paths match; `first` may be null. */
size_t find_files(const char *pattern, char first[256]);

/* Causal, bf16 or on the CPU fp32, with 4 heads of 64. Its pointers lead nowhere. */
rapt_problem plain_problem(rapt_device device, int64_t batch, int64_t length);
rapt_problem backward_problem(rapt_device device, int64_t batch, int64_t length);
/* For a GPU, which never follows the workspace pointer here. */
rapt_context context_for(const rapt_plan *plan);
rapt_status plan_and_run(const rapt_problem *problem, rapt_pass pass);
rapt_status plan_and_run_on(const rapt_problem *problem, rapt_pass pass, void *stream);

/* A small kernel; each number gives another variant of it. */
rapt_variant numbered_variant(int number);
rapt_status load_variant(rapt_device device, int index, const rapt_variant *variant,
                         const rapt_kernel **kernel);
rapt_status load_numbered(int number);
rapt_status merge_on(rapt_device device, int index);

/* Compiles what the problem and merging need on each architecture of a list that ends with null. */
void write_pack(const char *path, const char *const *archs, rapt_problem problem);

#endif
