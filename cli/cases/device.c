#include "cases/device.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

const char *const device_kinds[RAPT_HIP + 1] = {"cpu", "cuda", "hip"};

/* CUDA's driver and HIP's runtime give these calls the same signatures. */
static struct driver {
    int (*allocate)(void **memory, size_t bytes);
    int (*free)(void *memory);
    int (*fill)(void *to, unsigned char byte, size_t bytes, void *stream);
    int (*upload)(void *to, const void *from, size_t bytes, void *stream);
    int (*download)(void *to, const void *from, size_t bytes, void *stream);
    int (*copy)(void *to, const void *from, size_t bytes, void *stream);
    int (*stream_create)(void **stream, unsigned flags);
    int (*stream_wait)(void *stream);
    int (*host_call)(void *stream, void (*function)(void *), void *data);
    int (*event_create)(void **event, unsigned flags);
    int (*event_record)(void *event, void *stream);
    int (*event_elapsed)(float *milliseconds, void *start, void *stop);
    int (*capture_begin)(void *stream, int mode);
    int (*capture_end)(void *stream, void **recording);
    int (*instantiate)(void **graph, void *recording, unsigned long long flags);
    int (*recording_destroy)(void *recording);
    int (*graph_launch)(void *graph, void *stream);
    int (*graph_destroy)(void *graph);
    int (*error_text)(int error, const char **text);
} driver;

/* In the order of the struct: CUDA's name, then HIP's. */
static const char *const symbols[][2] = {
    {"cuMemAlloc_v2", "hipMalloc"},
    {"cuMemFree_v2", "hipFree"},
    {"cuMemsetD8Async", "hipMemsetD8Async"},
    {"cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync"},
    {"cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync"},
    {"cuMemcpyDtoDAsync_v2", "hipMemcpyDtoDAsync"},
    {"cuStreamCreate", "hipStreamCreateWithFlags"},
    {"cuStreamSynchronize", "hipStreamSynchronize"},
    {"cuLaunchHostFunc", "hipLaunchHostFunc"},
    {"cuEventCreate", "hipEventCreateWithFlags"},
    {"cuEventRecord", "hipEventRecord"},
    {"cuEventElapsedTime", "hipEventElapsedTime"},
    {"cuStreamBeginCapture_v2", "hipStreamBeginCapture"},
    {"cuStreamEndCapture", "hipStreamEndCapture"},
    {"cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags"},
    {"cuGraphDestroy", "hipGraphDestroy"},
    {"cuGraphLaunch", "hipGraphLaunch"},
    {"cuGraphExecDestroy", "hipGraphExecDestroy"},
    {"cuGetErrorString", "hipDrvGetErrorString"},
};
_Static_assert(sizeof driver == LENGTH_OF(symbols) * sizeof(void *), "a name for each call");

#define OUT_OF_MEMORY 2
#define NON_BLOCKING 1
#define THREAD_LOCAL_CAPTURE 1

typedef struct block {
    char *memory;
    int64_t bytes;
} block;

static bool on_gpu;
static void *stream, *start_event, *stop_event;
static block reserved, downloaded;
static double start_time, pause_seconds;

static rapt_status checked(int error, const char *action) {
    if (!error) return RAPT_OK;
    const char *text = NULL;
    driver.error_text(error, &text);
    return rapt_fail(error == OUT_OF_MEMORY ? RAPT_OUT_OF_MEMORY : RAPT_DEVICE_ERROR,
                     "%s: %s (error %d)", action, text ? text : "unknown", error);
}

rapt_status device_parse(const char *text, device_name *name) {
    size_t length = strcspn(text, ":");
    const char *digits = text[length] ? text + length + 1 : "0";
    bool numbered = *digits && strlen(digits) < 4 && !digits[strspn(digits, "0123456789")];
    for (rapt_device kind = RAPT_CPU; numbered && kind <= RAPT_HIP; kind++) {
        if (strlen(device_kinds[kind]) != length) continue;
        if (strncasecmp(text, device_kinds[kind], length) != 0) continue;
        *name = (device_name){kind, (int32_t)strtol(digits, NULL, 10), true};
        return RAPT_OK;
    }
    return rapt_fail(RAPT_INVALID_ARGUMENT,
                     "--device is \"%.60s\", but must be cpu, cuda or hip, or one as in cuda:1",
                     text);
}

static rapt_status find(void *library, const char *name, void *function) {
    void *address = dlsym(library, name);
    memcpy(function, &address, sizeof address);
    return address ? RAPT_OK : rapt_fail(RAPT_NO_DEVICE, "the GPU's driver has no %s", name);
}

static rapt_status make_current(void *library, device_name name) {
    int (*choose)(int), (*get)(int *, int), (*retain)(void **, int), (*set)(void *);
    if (name.kind == RAPT_HIP) {
        RAPT_TRY(find(library, "hipSetDevice", &choose));
        return checked(choose(name.index), "choosing the device");
    }
    int device;
    void *context;
    RAPT_TRY(find(library, "cuDeviceGet", &get));
    RAPT_TRY(find(library, "cuDevicePrimaryCtxRetain", &retain));
    RAPT_TRY(find(library, "cuCtxSetCurrent", &set));
    RAPT_TRY(checked(get(&device, name.index), "finding the device"));
    RAPT_TRY(checked(retain(&context, device), "creating a context"));
    return checked(set(context), "choosing the device");
}

/* The library has opened and initialised the driver by now. */
static rapt_status open_driver(device_name name) {
    static const char *const files[][5] = {
        {"libcuda.so.1"},
        {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"}};
    bool hip = name.kind == RAPT_HIP;
    const char *named = getenv(hip ? "RAPT_HIP_RUNTIME" : "RAPT_CUDA_DRIVER");
    void *library = named && *named ? dlopen(named, RTLD_NOW | RTLD_NOLOAD) : NULL;
    for (const char *const *file = files[hip]; *file && !library; file++) {
        library = dlopen(*file, RTLD_NOW | RTLD_NOLOAD);
    }
    if (!library) return rapt_fail(RAPT_NO_DEVICE, "cannot open %s", files[hip][0]);
    for (int i = 0; i < LENGTH_OF(symbols); i++) {
        RAPT_TRY(find(library, symbols[i][hip], (char *)&driver + i * sizeof(void *)));
    }
    RAPT_TRY(make_current(library, name));
    RAPT_TRY(checked(driver.stream_create(&stream, NON_BLOCKING), "creating a stream"));
    RAPT_TRY(checked(driver.event_create(&start_event, 0), "creating an event"));
    return checked(driver.event_create(&stop_event, 0), "creating an event");
}

rapt_status device_open(device_name *name, rapt_device_info *info) {
    for (rapt_device kind = RAPT_CUDA; !name->given && kind <= RAPT_HIP; kind++) {
        int32_t count = 0;
        if (!rapt_device_count(kind, &count) && count) *name = (device_name){kind, 0, true};
    }
    name->given = true;
    *info = (rapt_device_info){.struct_size = sizeof *info};
    RAPT_TRY(rapt_device_describe(name->kind, name->index, info));
    on_gpu = name->kind != RAPT_CPU;
    return on_gpu ? open_driver(*name) : RAPT_OK;
}

void *device_stream(void) {
    return stream;
}

static rapt_status grow_on_host(block *b, int64_t bytes) {
    if (b->memory && bytes <= b->bytes) return RAPT_OK;
    free(b->memory);
    bool fits = bytes / sysconf(_SC_PAGESIZE) < sysconf(_SC_PHYS_PAGES);
    *b = (block){fits ? aligned_alloc(4096, (size_t)(bytes / 4096 + 1) * 4096) : NULL, bytes};
    if (b->memory) return RAPT_OK;
    return rapt_fail(RAPT_OUT_OF_MEMORY, "the case needs %.3g GiB, more memory than there is",
                     (double)bytes / (1 << 30));
}

rapt_status device_reserve(int64_t bytes, char **memory) {
    if (!on_gpu) {
        RAPT_TRY(grow_on_host(&reserved, bytes));
    } else if (bytes > reserved.bytes) {
        char action[64];
        snprintf(action, sizeof action, "allocating %.3g GiB", (double)bytes / (1 << 30));
        RAPT_TRY(device_wait());
        if (reserved.memory) RAPT_TRY(checked(driver.free(reserved.memory), "freeing memory"));
        reserved = (block){0};
        void *fresh;
        RAPT_TRY(checked(driver.allocate(&fresh, (size_t)bytes), action));
        reserved = (block){fresh, bytes};
    }
    *memory = reserved.memory;
    return RAPT_OK;
}

rapt_status device_fill(void *to, uint8_t byte, int64_t bytes) {
    if (on_gpu && bytes) return checked(driver.fill(to, byte, (size_t)bytes, stream), "filling");
    if (bytes) memset(to, byte, (size_t)bytes);
    return RAPT_OK;
}

rapt_status device_upload(void *to, const void *from, int64_t bytes) {
    if (!on_gpu || !bytes) return device_copy(to, from, bytes);
    RAPT_TRY(checked(driver.upload(to, from, (size_t)bytes, stream), "uploading"));
    return device_wait();
}

rapt_status device_copy(void *to, const void *from, int64_t bytes) {
    if (on_gpu && bytes) return checked(driver.copy(to, from, (size_t)bytes, stream), "copying");
    if (bytes) memcpy(to, from, (size_t)bytes);
    return RAPT_OK;
}

rapt_status device_download(const void *from, int64_t bytes, char **copy) {
    RAPT_TRY(grow_on_host(&downloaded, bytes));
    *copy = downloaded.memory;
    if (!on_gpu || !bytes) return device_copy(*copy, from, bytes);
    RAPT_TRY(checked(driver.download(*copy, from, (size_t)bytes, stream), "downloading"));
    return device_wait();
}

rapt_status device_wait(void) {
    return on_gpu ? checked(driver.stream_wait(stream), "the GPU stopped") : RAPT_OK;
}

static void hold_stream(void *seconds) {
    sleep_for(*(const double *)seconds);
}

rapt_status device_clock_start(double pause) {
    start_time = seconds_now();
    if (!on_gpu) return RAPT_OK;
    pause_seconds = pause;
    if (pause > 0) {
        RAPT_TRY(checked(driver.host_call(stream, hold_stream, &pause_seconds), "pausing"));
    }
    return checked(driver.event_record(start_event, stream), "recording an event");
}

rapt_status device_clock_stop(double *seconds) {
    *seconds = seconds_now() - start_time;
    if (!on_gpu) return RAPT_OK;
    float milliseconds;
    RAPT_TRY(checked(driver.event_record(stop_event, stream), "recording an event"));
    RAPT_TRY(device_wait());
    RAPT_TRY(checked(driver.event_elapsed(&milliseconds, start_event, stop_event), "timing"));
    *seconds = 1e-3 * milliseconds;
    return RAPT_OK;
}

rapt_status device_graph_begin(void) {
    return checked(driver.capture_begin(stream, THREAD_LOCAL_CAPTURE), "capturing a graph");
}

rapt_status device_graph_end(void **graph) {
    void *recording;
    RAPT_TRY(checked(driver.capture_end(stream, &recording), "capturing a graph"));
    int error = driver.instantiate(graph, recording, 0);
    driver.recording_destroy(recording);
    return checked(error, "building a graph");
}

rapt_status device_graph_launch(void *graph) {
    return checked(driver.graph_launch(graph, stream), "launching a graph");
}

void device_graph_destroy(void *graph) {
    if (graph) driver.graph_destroy(graph);
}
