/* Chooses between hiprtc and clang, and holds what they share. */
#include "gpu/jit/amd.h"

#include <pthread.h>
#include <stdio.h>

static pthread_once_t searched = PTHREAD_ONCE_INIT;
static const rapt_amd_tool *tool;
static char absence[PATH_MAX + 256];

static void search(void) {
    const char *hiprtc = rapt_variable("RAPT_HIPRTC"), *clang = rapt_variable("RAPT_CLANG");
    if (hiprtc && clang) {
        snprintf(absence, sizeof absence, "RAPT_HIPRTC and RAPT_CLANG are both set: unset one");
    } else if (hiprtc) {
        tool = rapt_find_hiprtc(hiprtc);
        snprintf(absence, sizeof absence,
                 "RAPT_HIPRTC is %s, which is not hiprtc with libamd_comgr beside it", hiprtc);
    } else if (clang) {
        tool = rapt_find_clang(clang);
        snprintf(absence, sizeof absence, "RAPT_CLANG is %s, which is not clang %d or later", clang,
                 RAPT_OLDEST_CLANG);
    } else {
        tool = rapt_find_hiprtc(NULL);
        const rapt_amd_tool *other = !tool || tool->dated ? rapt_find_clang(NULL) : NULL;
        if (other) tool = other;
        snprintf(absence, sizeof absence,
                 "neither hiprtc nor clang %d or later was found: install ROCm or PyTorch's build "
                 "for it, or set RAPT_HIPRTC or RAPT_CLANG to a path",
                 RAPT_OLDEST_CLANG);
    }
}

static rapt_status find(const char **version, const char **path) {
    pthread_once(&searched, search);
    if (!tool) return rapt_fail(RAPT_NO_COMPILER, "%s", absence);
    *version = tool->version;
    *path = tool->path;
    return RAPT_OK;
}

static bool knows(const char *arch) {
    return !tool->knows || tool->knows(arch);
}

static rapt_status compile(const rapt_recipe *recipe, rapt_binary *binary) {
    if (knows(recipe->arch)) return tool->compile(recipe, binary);
    return rapt_fail(RAPT_NO_COMPILER,
                     "%s at %s cannot compile for %s: set RAPT_HIPRTC or RAPT_CLANG to a later "
                     "compiler",
                     tool->version, tool->path, recipe->arch);
}

/* Registers that spill into other registers cost little, so only scratch memory counts. */
static rapt_usage usage(const char *report) {
    int scratch_bytes = rapt_number_after(report, "ScratchSize [bytes/lane]: ");
    int spilled_bytes = 4 * rapt_number_after(report, "VGPRs Spill: ");
    return (rapt_usage){.registers = rapt_number_after(report, " VGPRs: ") +
                                     rapt_number_after(report, " AGPRs: "),
                        .spilled_bytes = scratch_bytes ? spilled_bytes : 0,
                        .stack_bytes = scratch_bytes};
}

static const char *const options[] = {"-O3",
                                      "-nogpulib",
                                      "-ffp-contract=fast-honor-pragmas",
                                      "-fno-caret-diagnostics",
                                      "-Rpass-analysis=kernel-resource-usage",
                                      NULL};

const rapt_compiler rapt_amd_compiler = {options, "-gline-tables-only", find, knows, compile,
                                         usage};
