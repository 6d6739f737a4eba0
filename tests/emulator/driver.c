/* Stands in for the CUDA driver and the HIP runtime. Device memory is the host's, and every call
 * finishes before it returns. Graphs, timing and clusters are not emulated. */
#include "emulator/module.h"
#include "emulator/tensor_map.h"
#include "gpu/driver/cuda_api.h"
#include "gpu/driver/hip_api.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it makes a declaration. */
#define DECLARE(result, name, parameters)                                                          \
    __attribute__((visibility("default"))) result name parameters;
RAPT_CUDA_FUNCTIONS(DECLARE)
RAPT_HIP_FUNCTIONS(DECLARE)

/* A call that only the rapt program makes, under both vendors' names. */
#define EXPORT __attribute__((visibility("default")))
/* NOLINTNEXTLINE(bugprone-macro-parentheses): it makes a declaration. */
#define ALSO(name, original) EXPORT __typeof__(original) name __attribute__((alias(#original)))

enum { PROCESSORS = 6, L2_BYTES = 1 << 18, KIB = 1024 };
#define MEMORY_BYTES ((size_t)8 << 30)

typedef struct card {
    const char *arch;
    int shared_bytes, lanes;
} card;

static card nvidia[] = {{"sm_80", 163 * KIB, 32},
                        {"sm_86", 99 * KIB, 32},
                        {"sm_90", 227 * KIB, 32},
                        {"sm_100", 227 * KIB, 32},
                        {"sm_103", 227 * KIB, 32}};
static card amd[] = {{"gfx942:sramecc+:xnack-", 64 * KIB, 64},
                     {"gfx1100", 64 * KIB, 32},
                     {"gfx1201", 64 * KIB, 32},
                     {"gfx950", 160 * KIB, 64},
                     {"gfx90a", 64 * KIB, 64}};

static void put_first(card *cards, size_t count, const char *wanted) {
    for (size_t i = 1; i < count; i++) {
        if (!strstr(wanted, cards[i].arch)) continue;
        card first = cards[0];
        cards[0] = cards[i];
        cards[i] = first;
    }
}

/* The cards that $RAPT_EMULATOR_FIRST names, as in "sm_90,gfx1100", trade places with device 0. */
__attribute__((constructor)) static void order_cards(void) {
    const char *wanted = getenv("RAPT_EMULATOR_FIRST");
    if (!wanted) return;
    put_first(nvidia, sizeof nvidia / sizeof *nvidia, wanted);
    put_first(amd, sizeof amd / sizeof *amd, wanted);
}

/* A call in idle.c fails without setting this. */
static _Thread_local const char *last_failure = "the emulator does not have this call";
static _Thread_local struct CUctx_st *context;
static _Thread_local int hip_device;

static unsigned result_of(const char *failure) {
    if (failure) last_failure = failure;
    return failure ? EMU_FAILED : 0;
}

unsigned cuDriverGetVersion(int *version) {
    *version = 13000;
    return 0;
}

unsigned cuGetErrorString(unsigned result, const char **text) {
    *text = hipGetErrorString(result);
    return 0;
}
ALSO(hipDrvGetErrorString, cuGetErrorString);

const char *hipGetErrorString(unsigned result) {
    return result == EMU_FAILED ? last_failure : "out of memory";
}

unsigned cuDeviceGetCount(int *count) {
    *count = sizeof nvidia / sizeof *nvidia;
    return 0;
}

unsigned hipGetDeviceCount(int *count) {
    *count = sizeof amd / sizeof *amd;
    return 0;
}

unsigned cuDeviceGet(int *device, int index) {
    *device = index;
    return 0;
}

unsigned cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, (size_t)size, "Emulated %s", nvidia[device].arch);
    return 0;
}

unsigned cuDeviceTotalMem_v2(size_t *bytes, int device) {
    (void)device;
    *bytes = MEMORY_BYTES;
    return 0;
}

unsigned hipGetDevicePropertiesR0600(hipDeviceProp_t *properties, int device) {
    snprintf(properties->name, sizeof properties->name, "Emulated %s", amd[device].arch);
    snprintf(properties->arch, sizeof properties->arch, "%s", amd[device].arch);
    properties->memory_bytes = MEMORY_BYTES;
    return 0;
}

unsigned cuDeviceGetAttribute(int *value, unsigned attribute, int device) {
    const card *c = &nvidia[device];
    int number = (int)strtol(c->arch + strlen("sm_"), NULL, 10);
    const int values[] = {[CU_DEVICE_ATTRIBUTE_WARP_SIZE] = c->lanes,
                          [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = PROCESSORS,
                          [CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE] = L2_BYTES,
                          [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = number / 10,
                          [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR] = number % 10,
                          [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] =
                              c->shared_bytes};
    *value = attribute < sizeof values / sizeof *values ? values[attribute] : 0;
    return 0;
}

unsigned hipDeviceGetAttribute(int *value, unsigned attribute, int device) {
    const int values[] = {[hipDeviceAttributeWarpSize] = amd[device].lanes,
                          [hipDeviceAttributeMultiprocessorCount] = PROCESSORS,
                          [hipDeviceAttributeL2CacheSize] = L2_BYTES,
                          [hipDeviceAttributeMaxSharedMemoryPerBlock] = amd[device].shared_bytes};
    *value = attribute < sizeof values / sizeof *values ? values[attribute] : 0;
    return 0;
}

unsigned cuDevicePrimaryCtxRetain(struct CUctx_st **primary, int device) {
    *primary = (struct CUctx_st *)&nvidia[device];
    return 0;
}

unsigned cuCtxGetCurrent(struct CUctx_st **current) {
    *current = context;
    return 0;
}

unsigned cuCtxSetCurrent(struct CUctx_st *current) {
    context = current;
    return 0;
}

unsigned cuCtxGetDevice(int *device) {
    *device = (int)((const card *)context - nvidia);
    return 0;
}

/* Streams are not told apart. */
unsigned cuStreamGetCtx(struct CUstream_st *stream, struct CUctx_st **owner) {
    (void)stream;
    return cuCtxGetCurrent(owner);
}

unsigned hipGetDevice(int *device) {
    *device = hip_device;
    return 0;
}

unsigned hipSetDevice(int device) {
    hip_device = device;
    return 0;
}

unsigned hipModuleLoadData(struct ihipModule_t **module, const void *code) {
    return result_of(emu_load(code, (emu_module **)module));
}

/* NOLINTBEGIN(readability-non-const-parameter): this is the driver's declaration. */
unsigned cuLibraryLoadData(struct CUlib_st **library, const void *code, unsigned *jit_options,
                           void **jit_values, unsigned jit_count, unsigned *options, void **values,
                           unsigned count) {
    /* NOLINTEND(readability-non-const-parameter) */
    (void)jit_options, (void)jit_values, (void)jit_count, (void)options, (void)values, (void)count;
    return hipModuleLoadData((struct ihipModule_t **)library, code);
}

unsigned hipModuleUnload(struct ihipModule_t *module) {
    free(module);
    return 0;
}

unsigned cuLibraryUnload(struct CUlib_st *library) {
    return hipModuleUnload((struct ihipModule_t *)library);
}

unsigned hipModuleGetFunction(struct ihipModuleSymbol_t **function, struct ihipModule_t *module,
                              const char *name) {
    *function = (struct ihipModuleSymbol_t *)module;
    return result_of(strcmp(name, "rapt_kernel") == 0 ? NULL : "there is no such kernel");
}

unsigned cuLibraryGetKernel(struct CUkern_st **kernel, struct CUlib_st *library, const char *name) {
    return hipModuleGetFunction((struct ihipModuleSymbol_t **)kernel,
                                (struct ihipModule_t *)library, name);
}

unsigned cuLaunchKernelEx(const CUlaunchConfig *config, struct CUfunc_st *function,
                          void **arguments, void **extra) {
    (void)extra;
    return result_of(emu_start((emu_module *)function, config->grid[0], config->block[0],
                               config->shared_bytes, arguments[0]));
}

unsigned hipModuleLaunchKernel(struct ihipModuleSymbol_t *function, unsigned blocks,
                               unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
                               unsigned block_z, unsigned shared_bytes, struct ihipStream_t *stream,
                               void **arguments, void **extra) {
    (void)stream, (void)arguments;
    if (grid_y * grid_z * block_y * block_z != 1) return result_of("a grid has one dimension");
    return result_of(emu_start((emu_module *)function, blocks, threads, shared_bytes, extra[1]));
}

unsigned cuTensorMapEncodeTiled(CUtensorMap *map, unsigned type, uint32_t rank, void *base,
                                const uint64_t *extent, const uint64_t *stride_bytes,
                                const uint32_t *box, const uint32_t *steps, unsigned interleave,
                                unsigned swizzle, unsigned promotion, unsigned fill) {
    (void)promotion;
    emu_map_request request = {type, rank,   interleave,   swizzle, fill,
                               base, extent, stride_bytes, box,     steps};
    return result_of(emu_encode_map(map, &request));
}

unsigned cuMemsetD8Async(unsigned long long memory, unsigned char byte, size_t bytes,
                         struct CUstream_st *stream) {
    return hipMemsetAsync((void *)(uintptr_t)memory, byte, bytes, (struct ihipStream_t *)stream);
}
ALSO(hipMemsetD8Async, cuMemsetD8Async);

unsigned hipMemsetAsync(void *memory, int byte, size_t bytes, struct ihipStream_t *stream) {
    (void)stream;
    memset(memory, byte, bytes);
    return 0;
}

EXPORT unsigned hipMalloc(void **memory, size_t bytes) {
    return posix_memalign(memory, 256, bytes) ? hipErrorOutOfMemory : 0;
}
ALSO(cuMemAlloc_v2, hipMalloc);

EXPORT unsigned hipFree(void *memory) {
    free(memory);
    return 0;
}
ALSO(cuMemFree_v2, hipFree);

EXPORT unsigned hipMemcpyDtoDAsync(void *to, const void *from, size_t bytes, void *stream) {
    (void)stream;
    memcpy(to, from, bytes);
    return 0;
}
ALSO(hipMemcpyHtoDAsync, hipMemcpyDtoDAsync);
ALSO(hipMemcpyDtoHAsync, hipMemcpyDtoDAsync);
ALSO(cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync);
ALSO(cuMemcpyHtoDAsync_v2, hipMemcpyDtoDAsync);
ALSO(cuMemcpyDtoHAsync_v2, hipMemcpyDtoDAsync);
