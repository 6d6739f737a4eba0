/* The run-time compilers: NVRTC for NVIDIA, and hiprtc or clang for AMD. None needs a GPU. */
#ifndef RAPT_GPU_COMPILER_H
#define RAPT_GPU_COMPILER_H

#include "gpu/base/architectures.h"
#include "gpu/jit/recipe.h"

/* Starts the numbers of the warnings of lost speed in NVRTC's report. */
#define RAPT_PTXAS_SLOWED "(C75"

/* Starts zeroed, and is freed by rapt_binary_free whatever happened to it. */
typedef struct rapt_binary {
    char *code;
    size_t size;
    int least_driver; /* the oldest major version of the driver that loads it; 0 for any */
    bool slowed;      /* the assembler warned of lost speed, such as a serialised wgmma */
    char *report;     /* what the compiler printed; may be null */
} rapt_binary;

/* What a kernel takes, by its compiler's report. */
typedef struct rapt_usage {
    int registers; /* 0 if the report does not say */
    int spilled_bytes, stack_bytes;
} rapt_usage;

typedef struct rapt_compiler {
    const char *const *options; /* for every kernel, ending with null */
    const char *line_option;    /* adds line numbers for profilers */
    /* Searches on the first call. The texts last as long as the process. */
    rapt_status (*find)(const char **version, const char **path);
    /* Optional: whether it compiles for the architecture. Needs `find` to have succeeded. */
    bool (*knows)(const char *arch);
    /* Needs `find` to have succeeded. Any number of threads may compile at once. */
    rapt_status (*compile)(const rapt_recipe *recipe, rapt_binary *binary);
    rapt_usage (*usage)(const char *report);
} rapt_compiler;

extern const rapt_compiler rapt_nvrtc, rapt_amd_compiler;

const rapt_compiler *rapt_compiler_of(rapt_device device);
/* Of a card's builds (see rapt_builds_for), the first that the compiler knows, or else the first.
 */
const rapt_build *rapt_compilable_build(const rapt_build *builds, int count);
void rapt_binary_free(rapt_binary *binary);

/* For the compilers themselves. */
rapt_status rapt_compile_failure(const rapt_recipe *recipe, const char *report);
/* The largest number that comes right after, or right before, `label` in a report; else 0. */
int rapt_number_after(const char *report, const char *label);
int rapt_number_before(const char *report, const char *label);

#endif
