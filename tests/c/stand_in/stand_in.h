/* A strict stand-in for the CUDA driver, NVRTC and the HIP runtime, in one library. It runs no
 * kernel. It checks every call against the vendors' rules and against what a real binary says of
 * itself, and ends the process on the first that breaks one. */
#ifndef RAPT_TESTS_STAND_IN_H
#define RAPT_TESTS_STAND_IN_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define STAND_IN_CARDS 3
#define STAND_IN_NO_CARD (-1)
#define STAND_IN_PROCESSORS 7
#define STAND_IN_L2_BYTES (3 << 20)
#define STAND_IN_MEMORY_BYTES ((size_t)5 << 32)
/* The start of what the stand-in NVRTC makes: this, the architecture, then the options. */
#define STAND_IN_CODE "stand-in "

/* A CUDA context. A test makes one of its own by filling this in. */
typedef struct CUctx_st {
    int card;
    unsigned processors; /* of a green context; 0 for the whole card */
} stand_in_context;

/* A CUDA stream other than a default one. */
typedef struct CUstream_st {
    stand_in_context *context;
} stand_in_stream;

typedef struct stand_in_launch {
    int card;
    const stand_in_context *context;
    unsigned blocks, threads, shared_bytes, cluster;
    bool overlapped;
    void *stream;
    char arch[24]; /* that the code was built for */
    unsigned char argument[64];
} stand_in_launch;

typedef struct stand_in_map {
    unsigned type, rank, swizzle, promotion;
    uint32_t box[5];
    uint64_t stride[4], extent[5];
    void *base;
} stand_in_map;

typedef struct stand_in_state {
    /* Set by a test. A card is named as in "sm_90" or "gfx942:xnack-"; null ends the list. */
    const char *cards[STAND_IN_CARDS + 1];
    const char *failing_call; /* returns `failure` */
    unsigned failure;
    int driver_major, nvrtc_minor;
    size_t code_bytes;  /* that NVRTC's output is padded to */
    int compile_quorum; /* each compilation waits until this many have started */

    /* Read by a test. */
    atomic_int compilations, loads, unloads, launches, contexts;
    atomic_size_t cleared_bytes;
    char last_options[4096];
} stand_in_state;

#pragma GCC visibility push(default)
extern stand_in_state stand_in;

/* These are the calling thread's. */
const stand_in_launch *stand_in_last_launch(void);
int stand_in_current_card(void);
void stand_in_set_current_card(int card); /* makes its primary context current */
stand_in_context *stand_in_current_context(void);
void stand_in_set_current_context(stand_in_context *context);
stand_in_context *stand_in_primary_context(int card);
#pragma GCC visibility pop

#endif
