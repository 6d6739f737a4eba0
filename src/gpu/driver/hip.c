/* AMD cards, through the HIP runtime. */
#include "gpu/driver/driver.h"

#include "gpu/base/packages.h"
#include "gpu/driver/hip_api.h"
#include "gpu/driver/symbols.h"

#include <inttypes.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define LIBRARY "libamdhip64.so"

typedef struct hip_api {
    RAPT_HIP_FUNCTIONS(RAPT_FUNCTION_POINTER)
} hip_api;

static hip_api hip;
static pthread_once_t opened = PTHREAD_ONCE_INIT;
static void *library;
static char absence[512]; /* why there is no runtime */

static int note_runtime(struct dl_phdr_info *object, size_t size, void *path) {
    (void)size;
    if (!object->dlpi_name || !strstr(object->dlpi_name, "/" LIBRARY)) return 0;
    snprintf(path, PATH_MAX, "%s", object->dlpi_name);
    return 1;
}

static bool open_file(const char *file) {
    library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    return library != NULL;
}

/* `root` and `folder` are both empty to let the loader search. */
static bool open_in(const char *root, const char *folder) {
    const char *const versions[] = {".7", ".6", ""};
    for (size_t i = 0; i < sizeof versions / sizeof *versions; i++) {
        char file[PATH_MAX];
        snprintf(file, sizeof file, "%s%s" LIBRARY "%s", root, folder, versions[i]);
        if (open_file(file)) return true;
    }
    return false;
}

static bool open_in_packages(const char *folder) {
    return open_in(folder, "/torch/lib/") || open_in(folder, "/_rocm_sdk_core/lib/");
}

/* PyTorch brings its own runtime, and its streams mean nothing to a second copy. */
static bool open_library(void) {
    const char *named = rapt_variable("RAPT_HIP_RUNTIME");
    if (named) return open_file(named);
    char path[PATH_MAX];
    if (dl_iterate_phdr(note_runtime, path)) return open_file(path);
    const char *root = rapt_variable("ROCM_PATH");
    return rapt_visit_package_folders(open_in_packages) || open_in("", "") ||
           open_in(root ? root : "/opt/rocm", "/lib/");
}

static void open_runtime(void) {
    hip_api *api = &hip;
    const char *missing = NULL;
    if (!open_library()) {
        snprintf(absence, sizeof absence, "no HIP runtime was found (%s)", dlerror());
        return;
    }
    RAPT_HIP_FUNCTIONS(RAPT_FIND_FUNCTION)
    if (missing)
        snprintf(absence, sizeof absence, "the HIP runtime lacks %s: Rapt needs ROCm 6 or later",
                 missing);
}

const char *rapt_hip_runtime_path(void) {
    pthread_once(&opened, open_runtime);
    struct link_map *loaded;
    return library && dlinfo(library, RTLD_DI_LINKMAP, &loaded) == 0 ? loaded->l_name : "";
}

static rapt_status checked(unsigned result, const char *action, const char *object) {
    if (!result) return RAPT_OK;
    return rapt_fail(result == hipErrorOutOfMemory ? RAPT_OUT_OF_MEMORY : RAPT_DEVICE_ERROR,
                     "HIP could not %s %s: %s (%u)", action, object, hip.hipGetErrorString(result),
                     result);
}

static rapt_status count_cards(int *count) {
    pthread_once(&opened, open_runtime);
    if (absence[0]) return rapt_fail(RAPT_NO_DEVICE, "%s", absence);
    return checked(hip.hipGetDeviceCount(count), "find", "a device") ? RAPT_NO_DEVICE : RAPT_OK;
}

static rapt_status read_attribute(const rapt_card *card, unsigned attribute, int *value) {
    return checked(hip.hipDeviceGetAttribute(value, attribute, card->index), "describe",
                   card->name);
}

static rapt_status describe(rapt_card *card) {
    rapt_target *target = &card->target;
    rapt_hip_properties properties = {0};
    RAPT_TRY(
        checked(hip.hipGetDevicePropertiesR0600(&properties, card->index), "describe", "a device"));
    snprintf(card->name, sizeof card->name, "%.127s", properties.name);
    card->memory_bytes = (int64_t)properties.memory_bytes;
    /* Features follow the name, as in "gfx942:sramecc+:xnack-". */
    properties.arch[strcspn(properties.arch, ":")] = '\0';
    snprintf(target->arch, sizeof target->arch, "%.15s", properties.arch);

    int l2_bytes;
    RAPT_TRY(read_attribute(card, hipDeviceAttributeL2CacheSize, &l2_bytes));
    target->l2_bytes = l2_bytes;
    RAPT_TRY(read_attribute(card, hipDeviceAttributeMultiprocessorCount, &target->processors));
    RAPT_TRY(read_attribute(card, hipDeviceAttributeWarpSize, &target->lanes));
    return read_attribute(card, hipDeviceAttributeMaxSharedMemoryPerBlock, &target->shared_bytes);
}

static rapt_status enter(rapt_card *card, void *stream, rapt_visit *visit) {
    (void)stream;
    int current;
    RAPT_TRY(checked(hip.hipGetDevice(&current), "read", "the current device"));
    *visit = (rapt_visit){.previous = current, .switched = current != card->index};
    if (!visit->switched) return RAPT_OK;
    return checked(hip.hipSetDevice(card->index), "switch to", card->name);
}

static void leave(const rapt_visit *visit) {
    if (visit->switched) hip.hipSetDevice((int)visit->previous);
}

static void unload(const rapt_kernel *kernel) {
    if (kernel->module) hip.hipModuleUnload(kernel->module);
    free(kernel->image);
}

/* The runtime keeps a pointer to the code, and reads it again for as long as the module lives. */
static rapt_status load(rapt_kernel *kernel, const void *code, size_t size) {
    kernel->image = malloc(size);
    if (!kernel->image) return rapt_fail(RAPT_OUT_OF_MEMORY, "no memory to load %s", kernel->name);
    memcpy(kernel->image, code, size);
    struct ihipModule_t *module;
    struct ihipModuleSymbol_t *function = NULL;
    unsigned result = hip.hipModuleLoadData(&module, kernel->image);
    kernel->module = result ? NULL : module;
    if (!result) result = hip.hipModuleGetFunction(&function, module, "rapt_kernel");
    kernel->function = function;
    if (result) unload(kernel);
    return checked(result, "load", kernel->name);
}

/* An overlapped launch is an ordinary one here. */
static rapt_status launch(const rapt_kernel *kernel, const rapt_launch *launch, void *stream) {
    if (launch->cluster > 1) {
        return rapt_fail(RAPT_UNSUPPORTED, "%s needs clusters, which HIP lacks", kernel->name);
    }
    if (launch->blocks * kernel->threads > UINT32_MAX) {
        return rapt_fail(RAPT_UNSUPPORTED,
                         "%s needs %" PRId64 " threads, but a grid on an AMD GPU has under 2^32",
                         kernel->name, launch->blocks * kernel->threads);
    }
    size_t size = launch->argument_size;
    void *extra[] = {RAPT_HIP_BUFFER_POINTER, (void *)launch->argument, RAPT_HIP_BUFFER_SIZE, &size,
                     RAPT_HIP_END};
    return checked(hip.hipModuleLaunchKernel(kernel->function, (unsigned)launch->blocks, 1, 1,
                                             (unsigned)kernel->threads, 1, 1,
                                             (unsigned)kernel->shared_bytes, stream, NULL, extra),
                   "launch", kernel->name);
}

static rapt_status zero(void *memory, size_t bytes, void *stream) {
    return checked(hip.hipMemsetAsync(memory, 0, bytes, stream), "clear", "memory");
}

const rapt_driver rapt_hip_driver = {"HIP", count_cards, describe, enter, leave,
                                     load,  unload,      launch,   zero};
