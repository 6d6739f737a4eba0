/* The kernels that `rapt compile` has to build. */
#ifndef RAPT_CLI_COMPILE_H
#define RAPT_CLI_COMPILE_H

#include "cases/case.h"
#include "gpu/base/architectures.h"
#include "gpu/jit/compiler.h"
#include "gpu/tuning/tuning.h"

typedef struct wanted_kernel {
    rapt_recipe recipe;
    rapt_digest identity; /* cheaper to find than the recipe's key */
    int shared_bytes;
    rapt_binary binary;
} wanted_kernel;

/* Starts zeroed, and holds each kernel once. */
typedef struct kernel_list {
    wanted_kernel *kernels;
    int64_t count, capacity;
} kernel_list;

/* The table of the common cases. Their lengths and batches are to be swept. The caller frees it. */
char *common_cases(void);

/* Adds what a plan of the case would choose. Given the tuning entries in force as `sweep`, it does
 * so for every batch and length. */
rapt_status want_case(kernel_list *list, const rapt_build *build, const attention_case *c,
                      rapt_pass pass, const char *kernels, const rapt_tuning_table *sweep);
rapt_status want_merge(kernel_list *list, const rapt_build *build);
void kernel_list_free(kernel_list *list);

#endif
