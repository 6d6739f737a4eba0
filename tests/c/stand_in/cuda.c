#include "gpu/driver/cuda_api.h"
#include "machine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_SHARED_BYTES 49152
#define INVALID_VALUE 1
#define PER_THREAD_STREAM 2

/* Handles differ from ordinals, so that taking one for the other shows. */
#define FIRST_DEVICE 100

RAPT_CUDA_FUNCTIONS(EXPORT)
RAPT_CUDA_GREEN_FUNCTIONS(EXPORT)

static atomic_bool started, retained[STAND_IN_CARDS];
static _Thread_local unsigned capture_mode;

static int card_of(int device) {
    INSIST(started && card_name(device - FIRST_DEVICE));
    return device - FIRST_DEVICE;
}

static int sm_of(int card) {
    return (int)strtol(card_name(card) + strlen("sm_"), NULL, 10);
}

unsigned cuInit(unsigned flags) {
    MAY_FAIL();
    INSIST(flags == 0);
    started = true;
    return card_count() ? 0 : CUDA_ERROR_NO_DEVICE;
}

unsigned cuDriverGetVersion(int *version) {
    *version = 1000 * stand_in.driver_major;
    return 0;
}

unsigned cuGetErrorString(unsigned error, const char **text) {
    *text = error == CUDA_ERROR_NO_DEVICE ? "no CUDA-capable device is detected" : "planted fault";
    return 0;
}

unsigned cuDeviceGetCount(int *count) {
    MAY_FAIL();
    INSIST(started);
    *count = card_count();
    return 0;
}

unsigned cuDeviceGet(int *device, int ordinal) {
    MAY_FAIL();
    *device = FIRST_DEVICE + ordinal;
    card_of(*device);
    return 0;
}

unsigned cuDeviceGetName(char *name, int size, int device) {
    MAY_FAIL();
    snprintf(name, (size_t)size, "Stand-in %d", card_of(device));
    return 0;
}

unsigned cuDeviceGetAttribute(int *value, unsigned attribute, int device) {
    MAY_FAIL();
    int card = card_of(device);
    const int values[128] = {
        [CU_DEVICE_ATTRIBUTE_WARP_SIZE] = 32,
        [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = STAND_IN_PROCESSORS,
        [CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE] = STAND_IN_L2_BYTES,
        [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = sm_of(card) / 10,
        [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR] = sm_of(card) % 10,
        [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] = card_shared_bytes(card),
    };
    INSIST(attribute < 128);
    *value = values[attribute];
    return 0;
}

unsigned cuDeviceTotalMem_v2(size_t *bytes, int device) {
    MAY_FAIL();
    card_of(device);
    *bytes = STAND_IN_MEMORY_BYTES;
    return 0;
}

unsigned cuDevicePrimaryCtxRetain(struct CUctx_st **context, int device) {
    MAY_FAIL();
    *context = stand_in_primary_context(card_of(device));
    if (!atomic_exchange(&retained[card_of(device)], true)) stand_in.contexts++;
    return 0;
}

unsigned cuCtxGetCurrent(struct CUctx_st **context) {
    MAY_FAIL();
    *context = stand_in_current_context();
    return 0;
}

unsigned cuCtxSetCurrent(struct CUctx_st *context) {
    MAY_FAIL();
    INSIST(!context || card_name(context->card));
    stand_in_set_current_context(context);
    return 0;
}

unsigned cuCtxGetDevice(int *device) {
    MAY_FAIL();
    INSIST(stand_in_current_context());
    *device = FIRST_DEVICE + stand_in_current_card();
    return 0;
}

unsigned cuCtxGetDevResource(struct CUctx_st *context, CUdevResource *resource, unsigned type) {
    MAY_FAIL();
    INSIST(type == CU_DEV_RESOURCE_TYPE_SM);
    *resource = (CUdevResource){type, .processors = context->processors ? context->processors
                                                                        : STAND_IN_PROCESSORS};
    return 0;
}

static stand_in_context *context_of(const stand_in_stream *stream) {
    return (uintptr_t)stream <= PER_THREAD_STREAM ? stand_in_current_context() : stream->context;
}

static bool is_current(const stand_in_stream *stream) {
    return context_of(stream) && context_of(stream) == stand_in_current_context();
}

unsigned cuStreamGetCtx(struct CUstream_st *stream, struct CUctx_st **context) {
    MAY_FAIL();
    INSIST(context_of(stream));
    if (context_of(stream)->processors && stand_in.driver_major < 13) {
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    *context = context_of(stream);
    return 0;
}

/* A green context's handle is its context's. */
unsigned cuStreamGetGreenCtx(struct CUstream_st *stream, struct CUgreenCtx_st **green) {
    MAY_FAIL();
    *green = context_of(stream)->processors ? (struct CUgreenCtx_st *)context_of(stream) : NULL;
    return 0;
}

unsigned cuCtxFromGreenCtx(struct CUctx_st **context, struct CUgreenCtx_st *green) {
    MAY_FAIL();
    INSIST(green);
    *context = (stand_in_context *)green;
    return 0;
}

unsigned cuThreadExchangeStreamCaptureMode(unsigned *mode) {
    unsigned previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return 0;
}

/* NOLINTBEGIN(readability-non-const-parameter): these are the driver's declarations. */
unsigned cuLibraryLoadData(struct CUlib_st **library, const void *code, unsigned *jit_options,
                           void **jit_values, unsigned jit_count, unsigned *options, void **values,
                           unsigned count) {
    /* NOLINTEND(readability-non-const-parameter) */
    MAY_FAIL();
    INSIST(capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
    INSIST(!jit_options && !jit_values && !jit_count && !options && !values && !count);
    module *m = module_load(code);
    m->allowed_shared_bytes = DEFAULT_SHARED_BYTES;
    *library = (struct CUlib_st *)m;
    return 0;
}

unsigned cuLibraryUnload(struct CUlib_st *library) {
    module_unload((module *)library);
    return 0;
}

unsigned cuLibraryGetKernel(struct CUkern_st **kernel, struct CUlib_st *library, const char *name) {
    MAY_FAIL();
    INSIST(library && strcmp(name, "rapt_kernel") == 0);
    *kernel = (struct CUkern_st *)library;
    return 0;
}

/* A function runs in one context alone, so this gives none that a launch would take. */
unsigned cuKernelGetFunction(struct CUfunc_st **function, struct CUkern_st *kernel) {
    MAY_FAIL();
    INSIST(capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
    INSIST(((module *)kernel)->card == stand_in_current_card());
    *function = NULL;
    return 0;
}

unsigned cuKernelSetAttribute(unsigned attribute, int value, struct CUkern_st *kernel, int device) {
    MAY_FAIL();
    module *m = (module *)kernel;
    INSIST(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    INSIST(card_of(device) == m->card && value >= 0 && value <= card_shared_bytes(m->card));
    m->allowed_shared_bytes = (unsigned)value;
    return 0;
}

unsigned cuLaunchKernelEx(const rapt_cu_launch *config, struct CUfunc_st *function,
                          void **arguments, void **extra) {
    MAY_FAIL();
    const module *m = (const module *)function;
    INSIST(m && capture_mode == 0 && arguments && !extra && is_current(config->stream));
    INSIST(config->grid[1] == 1 && config->grid[2] == 1);
    INSIST(config->block[1] == 1 && config->block[2] == 1);
    stand_in_launch launch = {.blocks = config->grid[0],
                              .threads = config->block[0],
                              .shared_bytes = config->shared_bytes,
                              .stream = config->stream};
    for (unsigned i = 0; i < config->attribute_count; i++) {
        const rapt_cu_attribute *attribute = &config->attributes[i];
        INSIST(sm_of(m->card) >= 90);
        if (attribute->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
            launch.cluster = attribute->value[0];
            INSIST(attribute->value[1] == 1 && attribute->value[2] == 1);
            INSIST(launch.cluster >= 1 && launch.cluster <= 8);
            INSIST(launch.blocks % launch.cluster == 0);
        } else {
            INSIST(attribute->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
            launch.overlapped = attribute->value[0] == 1;
        }
    }
    record_launch(m, launch, arguments[0], m->argument_bytes ? m->argument_bytes : sizeof(int));
    return 0;
}

unsigned cuMemsetD8Async(unsigned long long address, unsigned char value, size_t bytes,
                         struct CUstream_st *stream) {
    MAY_FAIL();
    INSIST(is_current(stream) && address && !value);
    stand_in.cleared_bytes += bytes;
    return 0;
}

/* The limits that NVIDIA documents. It writes what it was given into the map. */
unsigned cuTensorMapEncodeTiled(CUtensorMap *map, unsigned type, uint32_t rank, void *base,
                                const uint64_t *extent, const uint64_t *stride, const uint32_t *box,
                                const uint32_t *steps, unsigned interleave, unsigned swizzle,
                                unsigned promotion, unsigned fill) {
    MAY_FAIL();
    INSIST(sm_of(stand_in_current_card()) >= 90 && (uintptr_t)map % 64 == 0);
    INSIST(!interleave && !fill && swizzle <= 3 && promotion <= 3 && rank >= 1 && rank <= 5);
    unsigned row_bytes = box[0] * (type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? 4 : type + 1);
    bool valid = base && (uintptr_t)base % 16 == 0 && row_bytes % 16 == 0 &&
                 (!swizzle || row_bytes <= 16U << swizzle);
    stand_in_map given = {type, rank, swizzle, promotion, .base = base};
    for (uint32_t i = 0; i < rank; i++) {
        given.extent[i] = extent[i];
        given.box[i] = box[i];
        if (i) given.stride[i - 1] = stride[i - 1];
        valid &= extent[i] >= 1 && extent[i] <= (uint64_t)1 << 32 && box[i] >= 1 && box[i] <= 256 &&
                 steps[i] == 1 && (!i || (stride[i - 1] % 16 == 0 && stride[i - 1] >> 40 == 0));
    }
    _Static_assert(sizeof given <= 128, "a tensor map has 128 bytes");
    memcpy(map, &given, sizeof given);
    return valid ? 0 : INVALID_VALUE;
}
