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
#define RAPT_ASSUME(condition, why)                                                                \
    ((condition) ? (void)0 : emu_fail("the kernel assumes that %s", why))

/* Of the two ways to lay out a sum for atomic adds, two layouts try each. */
#if defined(RAPT_LAYOUT_MMA) || defined(RAPT_LAYOUT_WMMA12)
#define RAPT_HAS_WIDE_ATOMICS
#endif

/* A routine's own loads and stores are not reported to the machine. */
#ifdef EMU_WATCHED
#ifdef __clang__
#define EMU_UNWATCHED __attribute__((disable_sanitizer_instrumentation))
#else
#define EMU_UNWATCHED __attribute__((no_sanitize_thread))
#endif
#define EMU_ROUTINE static __attribute__((unused, noinline)) EMU_UNWATCHED
#include "emulator/watch.h"
#else
#define EMU_WATCHED 0
#define EMU_ROUTINE RAPT_INLINE
#endif

#define RAPT_ENTRY(function, type, block_threads, blocks)                                          \
    void rapt_kernel(const void *argument) {                                                       \
        if (emu.threads > (block_threads)) emu_fail("the kernel declares fewer threads");          \
        emu_share_registers(blocks);                                                               \
        function((const type *)argument);                                                          \
    }

/* A -D value that was not compiled in. Like the next few, it never changes in a thread. */
EMU_ROUTINE __attribute__((const)) int emu_define(int index) {
    return emu.defines[index];
}

EMU_ROUTINE __attribute__((const)) int rapt_thread(void) {
    return emu.thread;
}

RAPT_INLINE uint32_t rapt_thread_anew(void) {
    return (uint32_t)rapt_thread();
}

EMU_ROUTINE __attribute__((const)) int rapt_block(void) {
    return emu.block;
}

EMU_ROUTINE __attribute__((const)) int rapt_block_count(void) {
    return emu.block_count;
}

EMU_ROUTINE void *rapt_shared(int offset) {
    if (offset < 0 || offset >= emu.shared_bytes) emu_fail("there is no shared byte %d", offset);
    return emu.shared + offset;
}

RAPT_INLINE void rapt_barrier(void) {
    emu_barrier(false);
}

#define rapt_warp_barrier emu_warp_barrier
#define rapt_shuffle emu_shuffle
#define rapt_ballot emu_ballot

RAPT_INLINE uint32_t rapt_shuffle_xor(uint32_t x, int mask) {
    return rapt_shuffle(x, rapt_thread() % RAPT_LANES ^ mask);
}

/* The Hopper kernels also use it to take lane 0's value. */
RAPT_INLINE int rapt_uniform(int x) {
    int first = (int)rapt_shuffle((uint32_t)x, 0);
    if (!EMU_WATCHED && first != x) emu_fail("a uniform value differs between lanes");
    return first;
}

RAPT_INLINE bool rapt_any(bool vote) {
    return rapt_ballot(vote) != 0;
}

/* One fiber runs at a time, so plain arithmetic is atomic. */
EMU_ROUTINE void emu_atomic(const void *at, size_t bytes) {
    if ((uintptr_t)at % bytes) emu_fail("an atomic of %zu bytes is misaligned", bytes);
    if (EMU_WATCHED) emu_access_global(at, bytes, EMU_ATOMIC);
}

EMU_ROUTINE void emu_atomic_add(float *at, rapt_bytes16 x, int count) {
    emu_atomic(at, (size_t)count * sizeof *at);
    for (int i = 0; i < count; i++) at[i] += rapt_bits_float(x.word[i]);
}

RAPT_INLINE void rapt_atomic_add(float *at, float x) {
    rapt_bytes16 one = {{rapt_float_bits(x)}};
    emu_atomic_add(at, one, 1);
}

/* Emulated threads take turns, and only at a barrier. */
EMU_ROUTINE void rapt_atomic_add_double(double *at, double x) {
    *at += x;
}

RAPT_INLINE void rapt_atomic_add4(float *at, const float x[4]) {
    rapt_bytes16 four;
    __builtin_memcpy(&four, x, sizeof four);
    emu_atomic_add(at, four, 4);
}

EMU_ROUTINE uint32_t rapt_atomic_count(uint32_t *at, uint32_t step) {
    if (EMU_WATCHED) emu_signal(at, false);
    *at += step;
    return *at - step;
}

EMU_ROUTINE void rapt_atomic_max_int(int32_t *at, int32_t x) {
    emu_atomic(at, sizeof *at);
    if (x > *at) *at = x;
}

EMU_ROUTINE void rapt_atomic_min_uint(uint32_t *at, uint32_t x) {
    emu_atomic(at, sizeof *at);
    if (x < *at) *at = x;
}

RAPT_INLINE void rapt_fence(void) {
    if (EMU_WATCHED) emu_global_fence();
}

RAPT_INLINE void rapt_await_previous(void) {}
RAPT_INLINE void rapt_release_next(void) {}

RAPT_INLINE float rapt_load_fresh(const float *at) {
    if (EMU_WATCHED) emu_access_global(at, sizeof *at, EMU_FRESH_READ);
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
    if (offset % 16 || (present && (uintptr_t)from % 16)) emu_fail("a copy is misaligned");
    rapt_bytes16 bytes = {{0}};
    if (present) bytes = *(const rapt_bytes16 *)from;
#ifdef RAPT_LAYOUT_MMA
    emu_copy_async(offset, &bytes);
#else
    *(rapt_bytes16 *)rapt_shared(offset) = bytes;
#endif
}

#define rapt_copy_commit emu_copy_commit
#define rapt_copy_wait emu_copy_wait

#ifdef RAPT_LAYOUT_MMA
#define rapt_ldmatrix emu_ldmatrix

RAPT_INLINE void rapt_mma_m16n8k16(int type, float upper[2], float lower[2], const uint32_t a[4],
                                   const uint32_t b[2]) {
    float sum[4] = {upper[0], upper[1], lower[0], lower[1]};
    emu_multiply(EMU_MMA, type == RAPT_BF16, sum, a, b);
    for (int i = 0; i < 2; i++) {
        upper[i] = sum[i];
        lower[i] = sum[2 + i];
    }
}
#else
#include "emulator/matrix.h"

#if defined(RAPT_LAYOUT_MFMA)
#define EMU_LAYOUT EMU_MFMA
#elif defined(RAPT_LAYOUT_WMMA11)
#define EMU_LAYOUT EMU_WMMA11
#else
#define EMU_LAYOUT EMU_WMMA12
#endif

#define RAPT_MATRIX_FP8 (!emu_unit.has_fp8 ? 0 : emu_unit.fnuz ? RAPT_E4M3_FNUZ : RAPT_E4M3)
#define RAPT_HAS_WIDE_MATRIX emu_unit.wide
#define RAPT_MATRIX_FLUSHES emu_unit.flushes

RAPT_INLINE void rapt_matrix_16x16x16(int type, float *c, const uint32_t *a, const uint32_t *b) {
    emu_multiply(EMU_LAYOUT, type == RAPT_BF16, c, a, b);
}

RAPT_INLINE void rapt_matrix_fp32(float *c, float a, float b) {
    emu_multiply_runs(EMU_LAYOUT, EMU_SINGLE, 1, c, &a, &b);
}

RAPT_INLINE void rapt_matrix_fp8(float *c, const uint32_t *a, const uint32_t *b) {
    emu_multiply_runs(EMU_LAYOUT, emu_unit.fnuz ? EMU_FNUZ : EMU_OCP, 8, c, a, b);
}

RAPT_INLINE void rapt_matrix_wide(int type, float *c, const uint32_t *a, const uint32_t *b) {
    emu_number number = type == RAPT_E4M3 ? EMU_OCP : type == RAPT_F16 ? EMU_HALF : EMU_BRAIN;
    emu_multiply_runs(EMU_LAYOUT, number, number == EMU_OCP ? 32 : 8, c, a, b);
}

RAPT_INLINE uint32_t rapt_pack_fp8(const float x[4]) {
    uint32_t word = 0;
    for (int i = 0; i < 4; i++) {
        bool overflows = rapt_abs(x[i]) > (emu_unit.fnuz ? 240.0f : 448.0f);
        word |= rapt_encode(RAPT_MATRIX_FP8, overflows ? __builtin_nanf("") : x[i]) << 8 * i;
    }
    return word;
}
#endif

#endif
