/* What every kernel needs from the device, under one set of names for NVIDIA and AMD.
 *
 * A kernel is a function of one struct, and its file ends with
 *
 *     RAPT_KERNEL(function, struct_type, threads_per_block, blocks_per_processor)
 *
 * Grids and blocks have one dimension. Each vendor's header gives:
 *
 *   RAPT_LANES, RAPT_UNROLL, RAPT_UNROLL_BY_4, RAPT_NO_UNROLL
 *   RAPT_ASSUME(condition, why)      a statement: what a kernel needs of its -D values
 *   rapt_thread, rapt_block, rapt_block_count
 *   rapt_thread_anew                 what follows from it is worked out again, not kept in
 * registers rapt_shared(offset)              a pointer into the block's dynamic shared memory
 *   rapt_barrier, rapt_warp_barrier  both order shared memory
 *   rapt_shuffle, rapt_shuffle_xor, rapt_ballot, rapt_any     every lane must take part
 *   rapt_uniform                     moves what all lanes agree on to a scalar register
 *   rapt_atomic_add, rapt_atomic_add4, rapt_atomic_count, rapt_atomic_max_int, rapt_atomic_min_uint
 *   rapt_atomic_add_double
 *   rapt_fence, rapt_load_fresh      publish to other blocks, and read what they published
 *   rapt_await_previous, rapt_release_next                    for overlapped launches
 *   rapt_pack, rapt_unpack           two fp16 or bf16 numbers in a word, the first in the low half
 *   rapt_maximum                     skips NaN
 *   rapt_fma, rapt_rounded_product   always fused, and never
 *   rapt_copy_async, rapt_copy_commit, rapt_copy_wait         16 bytes from global to shared */
#ifndef RAPT_PRIM_DEVICE_H
#define RAPT_PRIM_DEVICE_H

#include "rules/captured.h"

/* The unit of wide loads and stores. */
typedef struct __attribute__((aligned(16), may_alias)) rapt_bytes16 {
    uint32_t word[4];
} rapt_bytes16;

typedef struct __attribute__((aligned(8), may_alias)) rapt_bytes8 {
    uint32_t word[2];
} rapt_bytes8;

#if defined(RAPT_EMULATED)
#include "emulator/instructions.h"
#elif defined(__CUDACC__)
#include "gpu/prim/nvidia.h"
#else
#include "gpu/prim/amd.h"
#endif

#ifdef FUNCTIONS_AT
/* What users' functions capture comes before the struct, and only in their kernels. */
#define RAPT_KERNEL(function, type, threads, blocks)                                               \
    typedef struct bound_argument {                                                                \
        rapt_bindings bindings;                                                                    \
        type own;                                                                                  \
    } bound_argument;                                                                              \
    RAPT_INLINE void start_bound(const bound_argument *a) {                                        \
        function(&a->own);                                                                         \
    }                                                                                              \
    RAPT_ENTRY(start_bound, bound_argument, threads, blocks)
#else
#define RAPT_KERNEL RAPT_ENTRY
#endif

/* A loop that unrolls, as any loop over registers must. */
/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares its index. */
#define RAPT_EACH(index, count) RAPT_UNROLL for (int index = 0; (index) < (count); (index)++)

RAPT_INLINE int rapt_lane(void) {
    return (int)((uint32_t)rapt_thread() % RAPT_LANES);
}

RAPT_INLINE int rapt_warp(void) {
    return (int)((uint32_t)rapt_thread() / RAPT_LANES);
}

/* The first lane of a ballot that is not empty. */
RAPT_INLINE int rapt_lowest_bit(uint64_t votes) {
#ifdef __CUDACC__
    return __ffs((int)votes) - 1;
#else
    return __builtin_ctzll(votes);
#endif
}

RAPT_INLINE float rapt_shuffle_float(float x, int lane) {
    return rapt_bits_float(rapt_shuffle(rapt_float_bits(x), lane));
}

RAPT_INLINE float rapt_shuffle_xor_float(float x, int mask) {
    return rapt_bits_float(rapt_shuffle_xor(rapt_float_bits(x), mask));
}

/* Over each aligned group of `lanes` lanes, a power of two. All get the same bits. */
RAPT_INLINE float rapt_lanes_sum(float x, int lanes) {
    RAPT_UNROLL
    for (int mask = 1; mask < lanes; mask *= 2) x += rapt_shuffle_xor_float(x, mask);
    return x;
}

RAPT_INLINE float rapt_lanes_max(float x, int lanes) {
    RAPT_UNROLL
    for (int mask = 1; mask < lanes; mask *= 2)
        x = rapt_maximum(x, rapt_shuffle_xor_float(x, mask));
    return x;
}

/* Positive floats are ordered as their bits are, and negative ones the other way round. */
RAPT_INLINE void rapt_atomic_max(float *at, float x) {
    uint32_t bits = rapt_float_bits(x);
    if (bits >> 31) {
        rapt_atomic_min_uint((uint32_t *)at, bits);
    } else {
        rapt_atomic_max_int((int32_t *)at, (int32_t)bits);
    }
}

/* The two fp8 numbers in the low half of `pair`, packed as fp16 or bf16. Both hold them exactly. */
RAPT_INLINE uint32_t rapt_widen_fp8(int type, int fp8_type, uint32_t pair) {
#ifdef RAPT_HAS_E4M3
    if (fp8_type == RAPT_E4M3) {
        uint32_t halves = rapt_e4m3_to_f16(pair);
        if (type == RAPT_F16) return halves;
        return rapt_pack(type, rapt_unpack(RAPT_F16, halves, 0), rapt_unpack(RAPT_F16, halves, 1));
    }
#endif
    /* Moved into an fp16's fields, the bits give the value over a power of two. A carry into bit 14
     * finds the NaNs. */
    uint32_t high = (pair & 0xff) << 8 | (pair & 0xff00) << 16;
    uint32_t magnitude = high >> 1 & 0x3f803f80U;
    uint32_t nan =
        fp8_type == RAPT_E4M3 ? magnitude + 0x00800080U : high >> 1 & ~(magnitude + 0x3f803f80U);
    nan &= 0x40004000U;
    if (fp8_type != RAPT_E4M3) nan |= nan - (nan >> 5);
    uint32_t small = (high & 0x80008000U) | magnitude | nan;
    float factor = fp8_type == RAPT_E4M3 ? 256.0f : 128.0f;
    return rapt_pack(type, rapt_unpack(RAPT_F16, small, 0) * factor,
                     rapt_unpack(RAPT_F16, small, 1) * factor);
}

/* Bytes 0 and 2 in the low half, and bytes 1 and 3 in the high half. */
RAPT_INLINE uint32_t rapt_unzip_bytes(uint32_t x) {
#ifdef __CUDACC__
    return __byte_perm(x, 0, 0x3120);
#else
    return (x & 0xff0000ffU) | (x >> 8 & 0xff00) | (x << 8 & 0xff0000);
#endif
}

/* rapt_load and rapt_put, by the device's own conversions. */
RAPT_INLINE float rapt_read(const void *data, int type, int64_t offset) {
    if (rapt_type_size(type) != 2) return rapt_load(data, type, offset);
    return rapt_unpack(type, ((const uint16_t *)data)[offset], 0);
}

RAPT_INLINE void rapt_write(void *data, int type, int64_t offset, float x) {
    if (rapt_type_size(type) == 2) {
        ((uint16_t *)data)[offset] = (uint16_t)rapt_pack(type, x, 0.0f);
    } else {
        rapt_put(data, type, offset, x);
    }
}

#endif
