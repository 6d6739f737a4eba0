#include "gpu/driver/cuda_api.h"
#include "machine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_SHARED_BYTES 49152
#define INVALID_VALUE 1

/* Handles differ from ordinals, so that taking one for the other shows. */
#define FIRST_DEVICE 100

RAPT_CUDA_FUNCTIONS(EXPORT)

static atomic_bool started;
static struct CUctx_st { atomic_bool retained; } contexts[STAND_IN_CARDS];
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
    *context = &contexts[card_of(device)];
    if (!atomic_exchange(&(*context)->retained, true)) stand_in.contexts++;
    return 0;
}

unsigned cuCtxGetCurrent(struct CUctx_st **context) {
    MAY_FAIL();
    int card = stand_in_current_card();
    *context = card == STAND_IN_NO_CARD ? NULL : &contexts[card];
    return 0;
}

unsigned cuCtxSetCurrent(struct CUctx_st *context) {
    MAY_FAIL();
    INSIST(!context || (context >= contexts && context < contexts + card_count()));
    stand_in_set_current_card(context ? (int)(context - contexts) : STAND_IN_NO_CARD);
    return 0;
}

unsigned cuThreadExchangeStreamCaptureMode(unsigned *mode) {
    unsigned previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return 0;
}

unsigned cuModuleLoadData(struct CUmod_st **handle, const void *code) {
    MAY_FAIL();
    INSIST(capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
    module *m = module_load(code);
    m->allowed_shared_bytes = DEFAULT_SHARED_BYTES;
    *handle = (struct CUmod_st *)m;
    return 0;
}

unsigned cuModuleUnload(struct CUmod_st *handle) {
    module_unload((module *)handle);
    return 0;
}

unsigned cuModuleGetFunction(struct CUfunc_st **function, struct CUmod_st *handle,
                             const char *name) {
    MAY_FAIL();
    INSIST(handle && strcmp(name, "rapt_kernel") == 0);
    *function = (struct CUfunc_st *)handle;
    return 0;
}

unsigned cuFuncSetAttribute(struct CUfunc_st *function, unsigned attribute, int value) {
    MAY_FAIL();
    module *m = (module *)function;
    INSIST(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    INSIST(value >= 0 && value <= card_shared_bytes(m->card));
    m->allowed_shared_bytes = (unsigned)value;
    return 0;
}

unsigned cuLaunchKernelEx(const rapt_cu_launch *config, struct CUfunc_st *function,
                          void **arguments, void **extra) {
    MAY_FAIL();
    const module *m = (const module *)function;
    INSIST(capture_mode == 0 && arguments && !extra);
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
    (void)stream;
    INSIST(card_name(stand_in_current_card()) && address && !value);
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
