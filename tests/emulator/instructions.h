/* Stands in for prim/nvidia.h and prim/amd.h when a kernel is compiled for the CPU. The command
 * line names the register layout. */
#ifndef RAPT_EMULATOR_INSTRUCTIONS_H
#define RAPT_EMULATOR_INSTRUCTIONS_H

#include "emulator/machine.h"

#ifdef RAPT_LAYOUT_MFMA
#define RAPT_LANES 64
#else
#define RAPT_LANES 32
#endif
#define RAPT_UNROLL
#define RAPT_UNROLL_BY_4
#define RAPT_NO_UNROLL
#define RAPT_ASSUME(condition, why) ((condition) ? (void)0 : emu->trap(why))

/* Of the two ways to lay out a sum for atomic adds, two layouts try each. */
#if defined(RAPT_LAYOUT_MMA) || defined(RAPT_LAYOUT_WMMA12)
#define RAPT_HAS_WIDE_ATOMICS
#endif

static emu_machine *emu;

#define RAPT_KERNEL(function, type, block_threads, blocks)                                         \
    __attribute__((visibility("default"))) void rapt_kernel(emu_machine *machine,                  \
                                                            const void *argument) {                \
        emu = machine;                                                                             \
        if (emu->threads > (block_threads)) emu->trap("more threads than the kernel declares");    \
        function((const type *)argument);                                                          \
    }

RAPT_INLINE int rapt_thread(void) {
    return emu->thread;
}

RAPT_INLINE uint32_t rapt_thread_anew(void) {
    return (uint32_t)rapt_thread();
}

RAPT_INLINE int rapt_block(void) {
    return emu->block;
}

RAPT_INLINE int rapt_block_count(void) {
    return emu->block_count;
}

RAPT_INLINE void *rapt_shared(int offset) {
    if (offset < 0 || offset >= emu->shared_bytes) emu->trap("an offset outside shared memory");
    return emu->shared + offset;
}

RAPT_INLINE emu_request emu_ask(emu_operation operation, int number, uint32_t word) {
    emu_request request = {.operation = operation, .number = number, .words = {word}};
    emu->meet(&request);
    return request;
}

RAPT_INLINE void rapt_barrier(void) {
    emu_ask(EMU_BARRIER, 0, 0);
}

RAPT_INLINE void rapt_warp_barrier(void) {
    emu_ask(EMU_WARP_BARRIER, 0, 0);
}

RAPT_INLINE uint32_t rapt_shuffle(uint32_t x, int lane) {
    return emu_ask(EMU_SHUFFLE, lane, x).words[0];
}

RAPT_INLINE uint32_t rapt_shuffle_xor(uint32_t x, int mask) {
    return rapt_shuffle(x, rapt_thread() % RAPT_LANES ^ mask);
}

RAPT_INLINE int rapt_uniform(int x) {
    if ((int)rapt_shuffle((uint32_t)x, 0) != x) emu->trap("a uniform value differs between lanes");
    return x;
}

RAPT_INLINE uint64_t rapt_ballot(bool vote) {
    emu_request answer = emu_ask(EMU_BALLOT, vote, 0);
    return (uint64_t)answer.words[1] << 32 | answer.words[0];
}

RAPT_INLINE bool rapt_any(bool vote) {
    return rapt_ballot(vote) != 0;
}

/* One fiber runs at a time, so plain arithmetic is atomic. */
RAPT_INLINE void rapt_atomic_add(float *at, float x) {
    *at += x;
}

RAPT_INLINE void rapt_atomic_add4(float *at, const float x[4]) {
    if ((uintptr_t)at % 16) emu->trap("a misaligned wide atomic");
    for (int i = 0; i < 4; i++) at[i] += x[i];
}

RAPT_INLINE uint32_t rapt_atomic_count(uint32_t *at, uint32_t step) {
    *at += step;
    return *at - step;
}

RAPT_INLINE void rapt_atomic_max_int(int32_t *at, int32_t x) {
    if (x > *at) *at = x;
}

RAPT_INLINE void rapt_atomic_min_uint(uint32_t *at, uint32_t x) {
    if (x < *at) *at = x;
}

RAPT_INLINE void rapt_fence(void) {}
RAPT_INLINE void rapt_await_previous(void) {}
RAPT_INLINE void rapt_release_next(void) {}

RAPT_INLINE float rapt_load_fresh(const float *at) {
    return *at;
}

RAPT_INLINE uint32_t rapt_pack(int type, float low, float high) {
    return rapt_encode(type, low) | rapt_encode(type, high) << 16;
}

RAPT_INLINE float rapt_unpack(int type, uint32_t pair, int half) {
    return rapt_decode(type, pair >> 16 * half & 0xffff);
}

RAPT_INLINE float rapt_maximum(float a, float b) {
    return a > b || rapt_is_nan(b) ? a : b;
}

RAPT_INLINE float rapt_fma(float a, float b, float c) {
    return __builtin_fmaf(a, b, c);
}

RAPT_INLINE float rapt_rounded_product(float a, float b) {
    return a * b;
}

RAPT_INLINE void rapt_copy_async(int offset, const void *from, bool present) {
    if (offset % 16 || (present && (uintptr_t)from % 16)) emu->trap("a misaligned copy");
    rapt_bytes16 *to = rapt_shared(offset);
    rapt_bytes16 bytes = {{0}};
    if (present) bytes = *(const rapt_bytes16 *)from;
    *to = bytes;
#ifdef RAPT_LAYOUT_MMA
    emu->copy_async(offset, &bytes);
#endif
}

RAPT_INLINE void rapt_copy_commit(void) {
    emu->copy_commit();
}

#define rapt_copy_wait(pending) emu->copy_wait(pending)

RAPT_INLINE void emu_product(emu_operation operation, int type, float *sum, const uint32_t *a,
                             const uint32_t *b) {
    emu_request request = {.operation = operation, .number = type == RAPT_BF16, .a = a, .b = b};
    request.sum = sum;
    emu->meet(&request);
}

#ifdef RAPT_LAYOUT_MMA
RAPT_INLINE void rapt_ldmatrix(uint32_t word[4], int offset, bool transposed) {
    emu_request answer = emu_ask(transposed ? EMU_LDMATRIX_TRANSPOSED : EMU_LDMATRIX, offset, 0);
    for (int w = 0; w < 4; w++) word[w] = answer.words[w];
}

RAPT_INLINE void rapt_mma_m16n8k16(int type, float upper[2], float lower[2], const uint32_t a[4],
                                   const uint32_t b[2]) {
    float sum[4] = {upper[0], upper[1], lower[0], lower[1]};
    emu_product(EMU_MMA, type, sum, a, b);
    for (int i = 0; i < 2; i++) {
        upper[i] = sum[i];
        lower[i] = sum[2 + i];
    }
}
#else
RAPT_INLINE void rapt_matrix_16x16x16(int type, float *c, const uint32_t *a, const uint32_t *b) {
#if defined(RAPT_LAYOUT_MFMA)
    emu_product(EMU_MFMA, type, c, a, b);
#elif defined(RAPT_LAYOUT_WMMA11)
    emu_product(EMU_WMMA11, type, c, a, b);
#else
    emu_product(EMU_WMMA12, type, c, a, b);
#endif
}
#endif

#endif
