/* The GPU as a kernel family sees it: what the card has, and how to launch a kernel. */
#ifndef RAPT_GPU_RUNTIME_H
#define RAPT_GPU_RUNTIME_H

#include "core/backend.h"
#include "gpu/base/variant.h"

/* What kernel choice may depend on. `rapt compile` fills one in from an architecture's name. */
typedef struct rapt_target {
    rapt_device device;
    char arch[16];    /* "sm_90" or "gfx942", with no suffix */
    int processors;   /* multiprocessors or compute units */
    int shared_bytes; /* the most that one block can have */
    int lanes;        /* in a warp or wave */
    int64_t l2_bytes;
    bool is_relative; /* `arch` is not the card's own, so code with a suffix would not run on it */
} rapt_target;

typedef struct rapt_kernel rapt_kernel;

typedef struct rapt_launch {
    int64_t blocks;       /* 0 launches nothing */
    int cluster;          /* blocks per cluster; 0 for none */
    bool overlapped;      /* may start before the previous kernel ends, and waits for it itself */
    const void *argument; /* the kernel's one parameter, a struct passed by value */
    size_t argument_size;
} rapt_launch;

/* These need the device to be current, as it is inside a family's `run`. */
rapt_status rapt_gpu_launch(const rapt_kernel *kernel, const rapt_launch *launch, void *stream);
rapt_status rapt_gpu_zero(rapt_device device, void *memory, size_t bytes, void *stream);

/* A tiled view for Hopper's tensor memory accelerator, innermost axis first. Elements outside the
 * extents load as zeros. */
typedef struct rapt_tensor_map_shape {
    const void *base;
    int element_bytes, rank;
    uint64_t extent[5];
    uint64_t stride_bytes[5]; /* [0] is unused: the innermost axis is contiguous */
    uint32_t box[5];
    int swizzle_bytes;   /* 0, 32, 64 or 128 */
    int promotion_bytes; /* of L2 fetches: 0, 64, 128 or 256 */
} rapt_tensor_map_shape;

/* `map` has 128 bytes, aligned to 64. */
rapt_status rapt_tensor_map_encode(const rapt_tensor_map_shape *shape, void *map);

#endif
