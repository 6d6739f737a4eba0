#include "gpu/driver/driver.h"

#include "core/function/functions.h"

#include <inttypes.h>
#include <pthread.h>
#include <string.h>

#define MAX_CARDS 128
#define MOST_ARGUMENT_BYTES 4096

static pthread_mutex_t cards_lock = PTHREAD_MUTEX_INITIALIZER;
static rapt_card cards[2][MAX_CARDS];

const rapt_driver *rapt_driver_of(rapt_device device) {
    return device == RAPT_CUDA ? &rapt_cuda_driver : &rapt_hip_driver;
}

rapt_status rapt_card_find(rapt_device device, int index, rapt_card **found) {
    const rapt_driver *driver = rapt_driver_of(device);
    int count;
    RAPT_TRY(driver->count(&count));
    if (count > MAX_CARDS) count = MAX_CARDS;
    if (index >= count) {
        return rapt_fail(RAPT_NO_DEVICE, "device_index is %d, but there %s %d %s device%s", index,
                         count == 1 ? "is" : "are", count, driver->name, count == 1 ? "" : "s");
    }
    rapt_card *card = *found = &cards[device == RAPT_HIP][index];
    rapt_status status = RAPT_OK;
    pthread_mutex_lock(&cards_lock);
    if (!card->driver) {
        card->index = index;
        card->target.device = device;
        status = driver->describe(card);
        if (status == RAPT_OK) card->driver = driver;
    }
    pthread_mutex_unlock(&cards_lock);
    return status;
}

static rapt_status launch_bound(const rapt_kernel *kernel, rapt_launch launch, void *stream) {
    _Alignas(128) char argument[MOST_ARGUMENT_BYTES];
    _Static_assert(sizeof(rapt_bindings) % 128 == 0, "the kernel's own struct follows at once");
    if (launch.argument_size > sizeof argument - sizeof(rapt_bindings))
        return rapt_fail(RAPT_UNSUPPORTED, "%s has no room for captured values", kernel->name);
    const rapt_problem *p = (const void *)((const char *)launch.argument + kernel->problem_at);
    memcpy(argument, &p->functions->bindings, sizeof(rapt_bindings));
    memcpy(argument + sizeof(rapt_bindings), launch.argument, launch.argument_size);
    launch.argument = argument;
    launch.argument_size += sizeof(rapt_bindings);
    return kernel->card->driver->launch(kernel, &launch, stream);
}

rapt_status rapt_gpu_launch(const rapt_kernel *kernel, const rapt_launch *launch, void *stream) {
    if (launch->blocks == 0) return RAPT_OK;
    if (launch->blocks < 0 || launch->blocks > INT32_MAX) {
        return rapt_fail(RAPT_UNSUPPORTED, "%s needs %" PRId64 " blocks, but a grid has under 2^31",
                         kernel->name, launch->blocks);
    }
    if (kernel->has_functions) return launch_bound(kernel, *launch, stream);
    return kernel->card->driver->launch(kernel, launch, stream);
}

rapt_status rapt_gpu_zero(rapt_device device, void *memory, size_t bytes, void *stream) {
    return bytes ? rapt_driver_of(device)->zero(memory, bytes, stream) : RAPT_OK;
}
