/* What the back end asks of a vendor's driver. Each opens its library on first use. */
#ifndef RAPT_GPU_DRIVER_H
#define RAPT_GPU_DRIVER_H

#include "gpu/base/digest.h"
#include "gpu/base/runtime.h"

/* One GPU. It lasts as long as the process. */
typedef struct rapt_card {
    const struct rapt_driver *driver;
    int index;
    int handle;       /* CUDA's own number for it */
    int driver_major; /* of CUDA; 0 for HIP */
    rapt_target target;
    char name[128];
    int64_t memory_bytes;
    _Atomic(void *) primary; /* CUDA's primary context, once it has been needed */
    _Atomic(const rapt_kernel *) merge_kernel, store_kernel;
} rapt_card;

/* A variant loaded on a card. It lasts as long as the process. */
struct rapt_kernel {
    const rapt_card *card;
    void *module, *function;
    void *image; /* a copy of the code, where the driver goes on reading it */
    int threads, shared_bytes;
    bool has_functions;
    int problem_at; /* as in rapt_variant */
    rapt_digest key;
    char name[RAPT_NAME_BYTES];
    rapt_kernel *next;
};

/* A thread's stay on a card, from `enter` to `leave`. */
typedef struct rapt_visit {
    intptr_t previous; /* the context or device that was current */
    bool switched;
    int withheld_processors; /* how many of the card's the caller's context lacks */
} rapt_visit;

typedef struct rapt_driver {
    const char *name;
    /* The other calls need this one to have succeeded. */
    rapt_status (*count)(int *count);
    /* Fills in the card whose index is set, without making a context. */
    rapt_status (*describe)(rapt_card *card);
    /* Makes the card current on this thread for work on `stream`, and then restores what was. */
    rapt_status (*enter)(rapt_card *card, void *stream, rapt_visit *visit);
    void (*leave)(const rapt_visit *visit);

    /* These need the card to be current. `load` sets the module, the function and the image. */
    rapt_status (*load)(rapt_kernel *kernel, const void *code, size_t size);
    void (*unload)(const rapt_kernel *kernel);
    rapt_status (*launch)(const rapt_kernel *kernel, const rapt_launch *launch, void *stream);
    rapt_status (*zero)(void *memory, size_t bytes, void *stream);
} rapt_driver;

extern const rapt_driver rapt_cuda_driver, rapt_hip_driver;

/* The file of the HIP runtime in use, which need have no card; empty if there is none. */
const char *rapt_hip_runtime_path(void);

const rapt_driver *rapt_driver_of(rapt_device device);
rapt_status rapt_card_find(rapt_device device, int index, rapt_card **found);

#endif
