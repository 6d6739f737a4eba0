#include "gpu/driver/hip_api.h"
#include "machine.h"

#include <stdio.h>
#include <string.h>

#define NO_DEVICE 100

RAPT_HIP_FUNCTIONS(EXPORT)

/* A HIP thread starts on device 0. */
static int current_card(void) {
    if (stand_in_current_card() == STAND_IN_NO_CARD) stand_in_set_current_card(0);
    return stand_in_current_card();
}

static unsigned lanes_of(int card) {
    return strncmp(card_name(card), "gfx9", strlen("gfx9")) == 0 ? 64 : 32;
}

const char *hipGetErrorString(unsigned error) {
    return error == NO_DEVICE ? "no ROCm-capable device is detected" : "planted fault";
}

unsigned hipGetDeviceCount(int *count) {
    MAY_FAIL();
    *count = card_count();
    return *count ? 0 : NO_DEVICE;
}

unsigned hipGetDevicePropertiesR0600(hipDeviceProp_t *properties, int card) {
    MAY_FAIL();
    memset(properties, 0x55, sizeof *properties);
    snprintf(properties->name, sizeof properties->name, "Stand-in %d", card);
    snprintf(properties->arch, sizeof properties->arch, "%s", card_name(card));
    properties->memory_bytes = STAND_IN_MEMORY_BYTES;
    return 0;
}

unsigned hipDeviceGetAttribute(int *value, unsigned attribute, int card) {
    MAY_FAIL();
    const int values[128] = {
        [hipDeviceAttributeL2CacheSize] = STAND_IN_L2_BYTES,
        [hipDeviceAttributeMultiprocessorCount] = STAND_IN_PROCESSORS,
        [hipDeviceAttributeMaxSharedMemoryPerBlock] = card_shared_bytes(card),
        [hipDeviceAttributeWarpSize] = (int)lanes_of(card),
    };
    INSIST(attribute < 128 && values[attribute]);
    *value = values[attribute];
    return 0;
}

unsigned hipGetDevice(int *card) {
    MAY_FAIL();
    *card = current_card();
    return 0;
}

unsigned hipSetDevice(int card) {
    MAY_FAIL();
    INSIST(card_name(card));
    stand_in_set_current_card(card);
    return 0;
}

unsigned hipModuleLoadData(struct ihipModule_t **handle, const void *code) {
    MAY_FAIL();
    int card = current_card();
    module *m = module_load(code);
    m->image = code;
    m->allowed_shared_bytes = (unsigned)card_shared_bytes(card);
    *handle = (struct ihipModule_t *)m;
    return 0;
}

static void read_image_again(const module *m) {
    module again = {0};
    read_code(m->image, &again);
    INSIST(strcmp(again.arch, m->arch) == 0);
}

unsigned hipModuleUnload(struct ihipModule_t *handle) {
    read_image_again((module *)handle);
    module_unload((module *)handle);
    return 0;
}

unsigned hipModuleGetFunction(struct ihipModuleSymbol_t **function, struct ihipModule_t *handle,
                              const char *name) {
    MAY_FAIL();
    INSIST(handle && strcmp(name, "rapt_kernel") == 0);
    *function = (struct ihipModuleSymbol_t *)handle;
    return 0;
}

unsigned hipModuleLaunchKernel(struct ihipModuleSymbol_t *function, unsigned blocks,
                               unsigned blocks_y, unsigned blocks_z, unsigned threads,
                               unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                               struct ihipStream_t *stream, void **arguments, void **extra) {
    MAY_FAIL();
    const module *m = (const module *)function;
    read_image_again(m);
    INSIST(blocks_y == 1 && blocks_z == 1 && threads_y == 1 && threads_z == 1);
    INSIST(threads % lanes_of(current_card()) == 0 && (uint64_t)blocks * threads <= UINT32_MAX);
    INSIST(!arguments && extra && extra[0] == RAPT_HIP_BUFFER_POINTER);
    INSIST(extra[2] == RAPT_HIP_BUFFER_SIZE && extra[4] == RAPT_HIP_END);
    size_t size = *(const size_t *)extra[3];
    INSIST(!m->argument_bytes || size == m->argument_bytes);
    stand_in_launch launch = {
        .blocks = blocks, .threads = threads, .shared_bytes = shared_bytes, .stream = stream};
    record_launch(m, launch, extra[1], size);
    return 0;
}

unsigned hipMemsetAsync(void *memory, int value, size_t bytes, struct ihipStream_t *stream) {
    MAY_FAIL();
    (void)stream;
    INSIST(memory && !value);
    stand_in.cleared_bytes += bytes;
    return 0;
}
