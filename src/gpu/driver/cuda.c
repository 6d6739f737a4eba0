/* NVIDIA cards, through the driver's own interface. Work runs in the caller's context, so kernels
 * are loaded as libraries, which belong to no context. */
#include "gpu/driver/driver.h"

#include "gpu/driver/cuda_api.h"
#include "gpu/driver/symbols.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>

/* The handles up to this one stand for the default streams of whichever context is current. */
#define LAST_DEFAULT_STREAM 2

typedef struct cuda_api {
    RAPT_CUDA_FUNCTIONS(RAPT_FUNCTION_POINTER)
    RAPT_CUDA_GREEN_FUNCTIONS(RAPT_FUNCTION_POINTER)
} cuda_api;

static cuda_api cu;
static pthread_once_t opened = PTHREAD_ONCE_INIT;
static bool has_green_contexts;
static char absence[512]; /* why there is no driver */

static void open_driver(void) {
    const char *named = rapt_variable("RAPT_CUDA_DRIVER");
    void *library = dlopen(named ? named : "libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        snprintf(absence, sizeof absence, "no NVIDIA driver was found (%s)", dlerror());
        return;
    }
    cuda_api *api = &cu;
    const char *missing = NULL;
    RAPT_CUDA_GREEN_FUNCTIONS(RAPT_FIND_FUNCTION)
    has_green_contexts = !missing;
    missing = NULL;
    RAPT_CUDA_FUNCTIONS(RAPT_FIND_FUNCTION)
    if (missing) {
        snprintf(absence, sizeof absence,
                 "the NVIDIA driver lacks %s: Rapt needs one for CUDA 12 or later", missing);
    }
}

int rapt_cuda_driver_major(void) {
    pthread_once(&opened, open_driver);
    int version;
    return absence[0] || cu.cuDriverGetVersion(&version) ? 0 : version / 1000;
}

static const char *error_text(unsigned result) {
    const char *text;
    return cu.cuGetErrorString(result, &text) ? "unknown error" : text;
}

static rapt_status checked(unsigned result, const char *action, const char *object) {
    if (!result) return RAPT_OK;
    return rapt_fail(result == CUDA_ERROR_OUT_OF_MEMORY ? RAPT_OUT_OF_MEMORY : RAPT_DEVICE_ERROR,
                     "CUDA could not %s %s: %s (%u)", action, object, error_text(result), result);
}

static rapt_status count_cards(int *count) {
    pthread_once(&opened, open_driver);
    if (absence[0]) return rapt_fail(RAPT_NO_DEVICE, "%s", absence);
    unsigned result = cu.cuInit(0);
    if (result) {
        return rapt_fail(RAPT_NO_DEVICE, "the NVIDIA driver did not start: %s (%u)",
                         error_text(result), result);
    }
    return checked(cu.cuDeviceGetCount(count), "count", "the devices");
}

static rapt_status describe(rapt_card *card) {
    rapt_target *target = &card->target;
    int device = 0, major = 0, minor = 0, l2_bytes = 0;
    size_t memory = 0;
    const struct {
        int *value;
        unsigned attribute;
    } wanted[] = {
        {&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
        {&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR},
        {&l2_bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE},
        {&target->processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
        {&target->shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN},
        {&target->lanes, CU_DEVICE_ATTRIBUTE_WARP_SIZE},
    };
    unsigned result = cu.cuDeviceGet(&device, card->index);
    for (size_t i = 0; !result && i < sizeof wanted / sizeof *wanted; i++) {
        result = cu.cuDeviceGetAttribute(wanted[i].value, wanted[i].attribute, device);
    }
    if (!result) result = cu.cuDeviceGetName(card->name, sizeof card->name, device);
    if (!result) result = cu.cuDeviceTotalMem_v2(&memory, device);
    snprintf(target->arch, sizeof target->arch, "sm_%d", major * 10 + minor);
    target->l2_bytes = l2_bytes;
    card->handle = device;
    card->driver_major = rapt_cuda_driver_major();
    card->memory_bytes = (int64_t)memory;
    return checked(result, "describe", "the device");
}

static rapt_status make_current(struct CUctx_st *context, const rapt_card *card,
                                rapt_visit *visit) {
    if (!visit->switched && (intptr_t)context == visit->previous) return RAPT_OK;
    RAPT_TRY(checked(cu.cuCtxSetCurrent(context), "switch to", card->name));
    visit->switched = true;
    return RAPT_OK;
}

/* The primary context is the one that the CUDA runtime and PyTorch use unless told otherwise. */
static rapt_status enter_primary(rapt_card *card, rapt_visit *visit) {
    struct CUctx_st *primary = card->primary;
    if (!primary) {
        RAPT_TRY(checked(cu.cuDevicePrimaryCtxRetain(&primary, card->handle), "open", card->name));
        card->primary = primary;
    }
    return make_current(primary, card, visit);
}

static rapt_status context_of(struct CUstream_st *stream, struct CUctx_st **context) {
    unsigned result = cu.cuStreamGetCtx(stream, context);
    /* Drivers before CUDA 13 give a green context's stream only to the calls made for it. */
    if (result == CUDA_ERROR_NOT_SUPPORTED && has_green_contexts) {
        struct CUgreenCtx_st *green;
        result = cu.cuStreamGetGreenCtx(stream, &green);
        if (!result) result = cu.cuCtxFromGreenCtx(context, green);
    }
    return checked(result, "find the context of", "the stream");
}

static int withheld_from(struct CUctx_st *context, const rapt_card *card) {
    rapt_cu_resource share = {0};
    if (!has_green_contexts || cu.cuCtxGetDevResource(context, &share, CU_DEV_RESOURCE_TYPE_SM)) {
        return 0;
    }
    int withheld = card->target.processors - (int)share.processors;
    return withheld > 0 ? withheld : 0;
}

/* A stream decides the context. A default stream is the current context's if that is on this card,
 * and otherwise the primary context's. */
static rapt_status choose_context(rapt_card *card, void *stream, rapt_visit *visit) {
    struct CUctx_st *context;
    RAPT_TRY(checked(cu.cuCtxGetCurrent(&context), "read", "the current context"));
    visit->previous = (intptr_t)context;
    bool is_default = (uintptr_t)stream <= LAST_DEFAULT_STREAM;
    if (!is_default) RAPT_TRY(context_of(stream, &context));
    if (!context || context == card->primary) return enter_primary(card, visit);

    int device;
    RAPT_TRY(make_current(context, card, visit));
    RAPT_TRY(checked(cu.cuCtxGetDevice(&device), "find the device of", "the context"));
    if (device == card->handle) {
        visit->withheld_processors = withheld_from(context, card);
        return RAPT_OK;
    }
    RAPT_REQUIRE(is_default, "device_index is %d, but the stream belongs to another device",
                 card->index);
    return enter_primary(card, visit);
}

static void leave(const rapt_visit *visit) {
    if (visit->switched) cu.cuCtxSetCurrent((void *)visit->previous);
}

static rapt_status enter(rapt_card *card, void *stream, rapt_visit *visit) {
    *visit = (rapt_visit){0};
    rapt_status status = choose_context(card, stream, visit);
    if (status != RAPT_OK) leave(visit);
    return status;
}

static unsigned find_entry(rapt_kernel *kernel) {
    struct CUkern_st *entry;
    struct CUfunc_st *in_this_context;
    unsigned result = cu.cuLibraryGetKernel(&entry, kernel->module, "rapt_kernel");
    if (result) return result;
    kernel->function = entry;
    result = cu.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                     kernel->shared_bytes, entry, kernel->card->handle);
    /* The driver would put off copying the code to the card, and any error, until a launch. */
    return result ? result : cu.cuKernelGetFunction(&in_this_context, entry);
}

static rapt_status load(rapt_kernel *kernel, const void *code, size_t size) {
    (void)size;
    /* Planning may happen while a stream is being captured, and must not end the capture. */
    unsigned mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cu.cuThreadExchangeStreamCaptureMode(&mode);
    struct CUlib_st *library;
    unsigned result = cu.cuLibraryLoadData(&library, code, NULL, NULL, 0, NULL, NULL, 0);
    if (!result) {
        kernel->module = library;
        result = find_entry(kernel);
        if (result) cu.cuLibraryUnload(library);
    }
    cu.cuThreadExchangeStreamCaptureMode(&mode);
    return checked(result, "load", kernel->name);
}

static void unload(const rapt_kernel *kernel) {
    cu.cuLibraryUnload(kernel->module);
}

/* Before sm_90 a kernel cannot wait for the one before, so it must not start early. */
static bool can_overlap(const rapt_target *target) {
    return target->arch[strlen("sm_")] != '8';
}

static rapt_status launch(const rapt_kernel *kernel, const rapt_launch *launch, void *stream) {
    rapt_cu_attribute attributes[2];
    rapt_cu_launch config = {.grid = {(unsigned)launch->blocks, 1, 1},
                             .block = {(unsigned)kernel->threads, 1, 1},
                             .shared_bytes = (unsigned)kernel->shared_bytes,
                             .stream = stream,
                             .attributes = attributes};
    if (launch->cluster > 1) {
        attributes[config.attribute_count++] = (rapt_cu_attribute){
            CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, {(unsigned)launch->cluster, 1, 1}};
    }
    if (launch->overlapped && can_overlap(&kernel->card->target)) {
        attributes[config.attribute_count++] =
            (rapt_cu_attribute){CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
    }
    void *arguments[] = {(void *)launch->argument};
    return checked(cu.cuLaunchKernelEx(&config, kernel->function, arguments, NULL), "launch",
                   kernel->name);
}

static rapt_status zero(void *memory, size_t bytes, void *stream) {
    return checked(cu.cuMemsetD8Async((uintptr_t)memory, 0, bytes, stream), "clear", "memory");
}

static unsigned swizzle_code(int bytes) {
    if (bytes == 128) return CU_TENSOR_MAP_SWIZZLE_128B;
    if (bytes == 64) return CU_TENSOR_MAP_SWIZZLE_64B;
    return bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B : 0;
}

static unsigned promotion_code(int bytes) {
    if (bytes == 256) return CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
    if (bytes == 128) return CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
    return bytes == 64 ? CU_TENSOR_MAP_L2_PROMOTION_L2_64B : 0;
}

/* Copies move bits whatever the type; four bytes are fp32 so that a reduction adds floats. */
static unsigned element_code(int bytes) {
    if (bytes == 4) return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    return bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
}

rapt_status rapt_tensor_map_encode(const rapt_tensor_map_shape *shape, void *map) {
    static const uint32_t unit_steps[5] = {1, 1, 1, 1, 1};
    unsigned result = cu.cuTensorMapEncodeTiled(
        map, element_code(shape->element_bytes), (uint32_t)shape->rank, (void *)shape->base,
        shape->extent, shape->stride_bytes + 1, shape->box, unit_steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_code(shape->swizzle_bytes),
        promotion_code(shape->promotion_bytes), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (!result) return RAPT_OK;

    char text[512];
    int used = snprintf(text, sizeof text, "%p with (extent, stride, box) of", shape->base);
    for (int i = 0; i < shape->rank && i < 5; i++) {
        used += snprintf(text + used, sizeof text - (size_t)used, " (%" PRIu64 ", %" PRIu64 ", %u)",
                         shape->extent[i], shape->stride_bytes[i], shape->box[i]);
    }
    return checked(result, "make a tensor map at", text);
}

const rapt_driver rapt_cuda_driver = {"CUDA", count_cards, describe, enter, leave,
                                      load,   unload,      launch,   zero};
