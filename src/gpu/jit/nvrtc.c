/* Finds the NVRTC that PyTorch or a toolkit brought, and compiles with it. */
#include "gpu/base/packages.h"
#include "gpu/driver/symbols.h"
#include "gpu/jit/rtc.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/stat.h>

#define OLDEST_MAJOR 12
#define NEWEST_MAJOR 13
#define MAX_ARCHS 256

typedef struct nvrtc_api {
    RAPT_NVRTC_FUNCTIONS(RAPT_FUNCTION_POINTER)
} nvrtc_api;

static nvrtc_api nv;
static pthread_once_t searched = PTHREAD_ONCE_INIT;
static int usable_major; /* a driver cannot load what a later major version compiles */
static int found_major;
static bool has_own_cache;
static char version[64], path[PATH_MAX], absence[PATH_MAX + 256];

/* NVRTC opens its second half by name alone, which fails outside the loader's search path. */
static void open_builtins(int major, int minor) {
    const char *slash = strrchr(path, '/');
    if (!slash) return;
    char builtins[PATH_MAX + 64];
    snprintf(builtins, sizeof builtins, "%.*s/libnvrtc-builtins.so.%d.%d", (int)(slash - path),
             path, major, minor);
    dlopen(builtins, RTLD_NOW | RTLD_LOCAL);
}

static bool open_file(const char *file, int flags) {
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL | flags);
    if (!library) return false;
    nvrtc_api *api = &nv;
    const char *missing = NULL;
    RAPT_NVRTC_FUNCTIONS(RAPT_FIND_FUNCTION)
    int major, minor;
    if (missing || nv.nvrtcVersion(&major, &minor) || major < OLDEST_MAJOR) {
        dlclose(library);
        return false;
    }
    Dl_info loaded;
    snprintf(path, sizeof path, "%s",
             dladdr(dlsym(library, "nvrtcVersion"), &loaded) ? loaded.dli_fname : file);
    open_builtins(major, minor);
    /* NVRTC does not tell its patch level; the file's size tells the releases apart. */
    struct stat status = {0};
    stat(path, &status);
    snprintf(version, sizeof version, "NVRTC %d.%d (%llx)", major, minor,
             (unsigned long long)status.st_size);
    found_major = major;
    has_own_cache = major * 100 + minor >= 1209;
    return true;
}

/* `root` and `folder` are both empty to let the loader search. */
static bool open_in(const char *root, const char *folder, int flags) {
    for (int major = usable_major; root && major >= OLDEST_MAJOR; major--) {
        char file[PATH_MAX];
        snprintf(file, sizeof file, "%s%slibnvrtc.so.%d", root, folder, major);
        if (open_file(file, flags)) return true;
    }
    return false;
}

static bool open_in_packages(const char *folder) {
    return open_in(folder, "/nvidia/cu13/lib/", 0) || open_in(folder, "/nvidia/cuda_nvrtc/lib/", 0);
}

static bool open_in_toolkit(const char *root) {
    return root && (open_in(root, "/lib64/", 0) || open_in(root, "/lib/", 0));
}

static void search(void) {
    const char *named = rapt_variable("RAPT_NVRTC");
    if (named) {
        if (open_file(named, 0)) return;
        snprintf(absence, sizeof absence, "RAPT_NVRTC is %s, which is not NVRTC %d or later", named,
                 OLDEST_MAJOR);
        return;
    }
    usable_major = rapt_cuda_driver_major();
    if (usable_major < OLDEST_MAJOR) usable_major = NEWEST_MAJOR;
    if (open_in("", "", RTLD_NOLOAD) || rapt_visit_package_folders(open_in_packages) ||
        open_in_toolkit(rapt_variable("CUDA_HOME")) ||
        open_in_toolkit(rapt_variable("CUDA_PATH")) ||
        open_in_toolkit(rapt_variable("CONDA_PREFIX")) || open_in("", "", 0) ||
        open_in_toolkit("/usr/local/cuda")) {
        return;
    }
    snprintf(absence, sizeof absence,
             "libnvrtc.so.%d was not found: run `pip install nvidia-cuda-nvrtc%s`, or set "
             "RAPT_NVRTC to its path",
             usable_major, usable_major == 12 ? "-cu12" : "");
}

static rapt_status find(const char **found_version, const char **found_path) {
    pthread_once(&searched, search);
    if (absence[0]) return rapt_fail(RAPT_NO_COMPILER, "%s", absence);
    *found_version = version;
    *found_path = path;
    return RAPT_OK;
}

static bool knows(const char *arch) {
    int count, numbers[MAX_ARCHS];
    if (nv.nvrtcGetNumSupportedArchs(&count) || count > MAX_ARCHS ||
        nv.nvrtcGetSupportedArchs(numbers)) {
        return true; /* compiling will tell */
    }
    while (count && numbers[count - 1] != rapt_sm_number(arch)) count--;
    return count;
}

static rapt_status compile(const rapt_recipe *recipe, rapt_binary *binary) {
    if (!knows(recipe->arch)) {
        return rapt_fail(RAPT_NO_COMPILER,
                         "%s at %s cannot compile for %s: install a later one, and set RAPT_NVRTC "
                         "to its path",
                         version, path, recipe->arch);
    }
    const rapt_rtc rtc = {nv.nvrtcGetErrorString, nv.nvrtcCreateProgram,     nv.nvrtcDestroyProgram,
                          nv.nvrtcCompileProgram, nv.nvrtcGetProgramLogSize, nv.nvrtcGetProgramLog,
                          nv.nvrtcGetCUBINSize,   nv.nvrtcGetCUBIN};
    char arch[64];
    snprintf(arch, sizeof arch, "--gpu-architecture=%s", recipe->arch);
    /* Its cache would start the GPU, repeat Rapt's own, and drop the assembler's report. */
    rapt_rtc_options own = {{arch, "--ptxas-options=-v", has_own_cache ? "--no-cache" : NULL}};
    RAPT_TRY(rapt_rtc_compile(&rtc, own, recipe, binary));
    binary->least_driver = found_major;
    binary->slowed = strstr(binary->report, RAPT_PTXAS_SLOWED) != NULL;
    return RAPT_OK;
}

static rapt_usage usage(const char *report) {
    return (rapt_usage){.registers = rapt_number_before(report, " registers"),
                        .spilled_bytes = rapt_number_before(report, " bytes spill stores"),
                        .stack_bytes = rapt_number_before(report, " bytes stack frame")};
}

static const char *const options[] = {"--std=c++17", "--device-as-default-execution-space",
                                      "--diag-suppress=177,550", NULL};

const rapt_compiler rapt_nvrtc = {options, "--generate-line-info", find, knows, compile, usage};
