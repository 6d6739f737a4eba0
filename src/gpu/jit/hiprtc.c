/* Compiles for AMD with the hiprtc that lies beside the HIP runtime, as it does in PyTorch's wheel.
 * The kernels are HIP's C++ there. hiprtc is a front to comgr, which holds LLVM. */
#include "gpu/driver/driver.h"
#include "gpu/driver/symbols.h"
#include "gpu/jit/amd.h"
#include "gpu/jit/rtc.h"

#include <dirent.h>
#include <stdio.h>
#include <sys/stat.h>

/* That of ROCm 6.4, the first whose LLVM is certain to be 19 or later. */
#define RECENT_COMGR 3

#define COMGR_FUNCTIONS(X)                                                                         \
    X(void, amd_comgr_get_version, (size_t *, size_t *))                                           \
    X(unsigned, amd_comgr_get_isa_count, (size_t *))                                               \
    X(unsigned, amd_comgr_get_isa_name, (size_t, const char **))

typedef struct comgr_api {
    COMGR_FUNCTIONS(RAPT_FUNCTION_POINTER)
} comgr_api;

static comgr_api comgr;
static rapt_rtc rtc;

static bool knows(const char *arch) {
    size_t count;
    if (comgr.amd_comgr_get_isa_count(&count)) return true; /* compiling will tell */
    for (size_t i = 0; i < count; i++) {
        const char *name;
        if (comgr.amd_comgr_get_isa_name(i, &name)) continue;
        name = strstr(name, "gfx");
        if (name && strcmp(name, arch) == 0) return true;
    }
    return false;
}

static rapt_status compile(const rapt_recipe *recipe, rapt_binary *binary) {
    char arch[64];
    snprintf(arch, sizeof arch, "--offload-arch=%s", recipe->arch);
    rapt_rtc_options own = {{arch, rapt_code_object_option(recipe), "-std=gnu++17"}};
    return rapt_rtc_compile(&rtc, own, recipe, binary);
}

static rapt_amd_tool hiprtc = {.knows = knows, .compile = compile};

/* The library `name` in the folder of `file`. Packages differ in the version that follows ".so". */
static bool find_beside(const char *file, const char *name, char path[PATH_MAX]) {
    const char *slash = strrchr(file, '/');
    snprintf(path, PATH_MAX, "%.*s", slash ? (int)(slash - file + 1) : 0, file);
    DIR *folder = slash ? opendir(path) : NULL;
    if (!folder) return false;
    const struct dirent *entry;
    while ((entry = readdir(folder)) && strncmp(entry->d_name, name, strlen(name)) != 0) continue;
    bool found = entry != NULL;
    if (found) rapt_append(path, PATH_MAX, "", entry->d_name);
    closedir(folder);
    return found;
}

static bool open_hiprtc(const char *file) {
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    if (!library) return false;
    const char *missing = NULL;
    rapt_find_symbol(library, "hiprtcGetErrorString", &rtc.error_text, &missing);
    rapt_find_symbol(library, "hiprtcCreateProgram", &rtc.create, &missing);
    rapt_find_symbol(library, "hiprtcDestroyProgram", &rtc.destroy, &missing);
    rapt_find_symbol(library, "hiprtcCompileProgram", &rtc.compile, &missing);
    rapt_find_symbol(library, "hiprtcGetProgramLogSize", &rtc.report_size, &missing);
    rapt_find_symbol(library, "hiprtcGetProgramLog", &rtc.report, &missing);
    rapt_find_symbol(library, "hiprtcGetCodeSize", &rtc.code_size, &missing);
    rapt_find_symbol(library, "hiprtcGetCode", &rtc.code, &missing);
    Dl_info loaded;
    if (missing || !dladdr(dlsym(library, "hiprtcGetCode"), &loaded)) return false;
    snprintf(hiprtc.path, sizeof hiprtc.path, "%s", loaded.dli_fname);
    return true;
}

/* hiprtc opens comgr by name alone, and crashes if that fails. */
static bool open_comgr(void) {
    char path[PATH_MAX];
    if (!find_beside(hiprtc.path, "libamd_comgr.so", path)) return false;
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) return false;
    comgr_api *api = &comgr;
    const char *missing = NULL;
    COMGR_FUNCTIONS(RAPT_FIND_FUNCTION)
    if (missing) return false;
    /* Neither tells ROCm's version; the file's size tells the releases apart. */
    size_t major, minor;
    comgr.amd_comgr_get_version(&major, &minor);
    struct stat status = {0};
    stat(path, &status);
    snprintf(hiprtc.version, sizeof hiprtc.version, "hiprtc with comgr %zu.%zu (%llx)", major,
             minor, (unsigned long long)status.st_size);
    hiprtc.dated = major < RECENT_COMGR;
    return true;
}

const rapt_amd_tool *rapt_find_hiprtc(const char *named) {
    char found[PATH_MAX];
    if (!named && !find_beside(rapt_hip_runtime_path(), "libhiprtc.so", found)) return NULL;
    return open_hiprtc(named ? named : found) && open_comgr() ? &hiprtc : NULL;
}
