/* The two ways to compile for AMD. They take the same recipes, so a pack serves either. */
#ifndef RAPT_GPU_JIT_AMD_H
#define RAPT_GPU_JIT_AMD_H

#include "gpu/jit/compiler.h"

#include <limits.h>
#include <string.h>

typedef struct rapt_amd_tool {
    char version[128], path[PATH_MAX];
    bool dated; /* it may be too old for the kernels, so that any other comes first */
    bool (*knows)(const char *arch); /* optional */
    rapt_status (*compile)(const rapt_recipe *recipe, rapt_binary *binary);
} rapt_amd_tool;

/* Earlier ones refuse a work-group size on a C function. */
#define RAPT_OLDEST_CLANG 20

/* Each tries the file that is `named`, or searches if that is null, and returns null if it finds
 * none. Call each once. */
const rapt_amd_tool *rapt_find_hiprtc(const char *named);
const rapt_amd_tool *rapt_find_clang(const char *named);

/* The option that chooses the format of the code. Version 5 loads on more runtimes, but generic
 * code needs 6. */
static inline const char *rapt_code_object_option(const rapt_recipe *recipe) {
    return strstr(recipe->arch, "generic") ? "-mcode-object-version=6" : "-mcode-object-version=5";
}

#endif
