/* AMD's instructions, in C for clang and in C++ for hiprtc. Include prim/device.h, which describes
 * them. */
#ifndef RAPT_PRIM_AMD_H
#define RAPT_PRIM_AMD_H

#if __clang_major__ < 19
#error "Rapt needs a compiler on LLVM 19 or later, which ROCm has from 6.4"
#endif

#if defined(__GFX9__)
#define RAPT_LAYOUT_MFMA
#define RAPT_LANES 64
#elif defined(__GFX11__)
#define RAPT_LAYOUT_WMMA11
#define RAPT_LANES 32
#elif defined(__GFX12__)
#define RAPT_LAYOUT_WMMA12
#define RAPT_LANES 32
#else
#error "Rapt needs an AMD GPU with matrix instructions: gfx90a or later, gfx11 or gfx12"
#endif

/* fragment_steps.h describes the first two. The same builtins read fp8 in each card's format. */
#if defined(__gfx942__)
#define RAPT_MATRIX_FP8 RAPT_E4M3_FNUZ
#elif defined(__gfx950__) || defined(__GFX12__)
#define RAPT_MATRIX_FP8 RAPT_E4M3
#else
#define RAPT_MATRIX_FP8 0
#define RAPT_LACKS_FP8
#endif

#ifdef __gfx950__
#define RAPT_HAS_WIDE_MATRIX 1
#else
#define RAPT_HAS_WIDE_MATRIX 0
#endif

/* Whether the 16-bit matrix instructions take subnormal numbers for zeros. */
#ifdef __gfx90a__
#define RAPT_MATRIX_FLUSHES 1
#else
#define RAPT_MATRIX_FLUSHES 0
#endif

#define RAPT_UNROLL _Pragma("unroll")
#define RAPT_UNROLL_BY_4 _Pragma("unroll 4")
#define RAPT_NO_UNROLL _Pragma("nounroll")
#define RAPT_ASSUME(condition, why) _Static_assert(condition, why)

#ifdef __HIP__
#define RAPT_KERNEL_FUNCTION extern "C" __attribute__((global))
#define RAPT_IN_SHARED __attribute__((shared))
#else
#define RAPT_KERNEL_FUNCTION __attribute__((amdgpu_kernel, visibility("protected")))
#define RAPT_IN_SHARED __attribute__((address_space(3)))
#endif

/* Reads the struct where the runtime put it: taking its address would copy it to scratch. */
#define RAPT_ENTRY(function, type, threads, blocks)                                                \
    RAPT_KERNEL_FUNCTION __attribute__((amdgpu_flat_work_group_size(threads, threads))) void       \
    rapt_kernel(type argument) {                                                                   \
        (void)argument;                                                                            \
        function((const type *)__builtin_amdgcn_kernarg_segment_ptr());                            \
    }

/* Declares a vector type. clang 20 takes the attribute only in a typedef. */
/* NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are parts of a declaration. */
#define RAPT_VECTOR_TYPE(name, type, count)                                                        \
    typedef type name __attribute__((ext_vector_type(count)))

extern RAPT_IN_SHARED __attribute__((aligned(16))) char rapt_shared_memory[];

RAPT_INLINE int rapt_thread(void) {
    return (int)__builtin_amdgcn_workitem_id_x();
}

RAPT_INLINE uint32_t rapt_thread_anew(void) {
    return (uint32_t)rapt_thread();
}

RAPT_INLINE int rapt_block(void) {
    return (int)__builtin_amdgcn_workgroup_id_x();
}

RAPT_INLINE int rapt_block_count(void) {
    return (int)(__builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x());
}

RAPT_INLINE void *rapt_shared(int offset) {
    return (void *)(rapt_shared_memory + offset);
}

RAPT_INLINE void rapt_barrier(void) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

RAPT_INLINE void rapt_warp_barrier(void) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

RAPT_INLINE uint32_t rapt_shuffle(uint32_t x, int lane) {
    return (uint32_t)__builtin_amdgcn_ds_bpermute(4 * lane, (int)x);
}

RAPT_INLINE uint32_t rapt_shuffle_xor(uint32_t x, int mask) {
    return rapt_shuffle(x, (rapt_thread() & (RAPT_LANES - 1)) ^ mask);
}

RAPT_INLINE int rapt_uniform(int x) {
    return __builtin_amdgcn_readfirstlane(x);
}

RAPT_INLINE uint64_t rapt_ballot(bool vote) {
#if RAPT_LANES == 64
    return __builtin_amdgcn_ballot_w64(vote);
#else
    return __builtin_amdgcn_ballot_w32(vote);
#endif
}

RAPT_INLINE bool rapt_any(bool vote) {
    return rapt_ballot(vote) != 0;
}

RAPT_INLINE void rapt_atomic_add(float *at, float x) {
    __scoped_atomic_fetch_add((__attribute__((address_space(1))) float *)at, x, __ATOMIC_RELAXED,
                              __MEMORY_SCOPE_DEVICE);
}

RAPT_INLINE void rapt_atomic_add_double(double *at, double x) {
    __scoped_atomic_fetch_add((__attribute__((address_space(1))) double *)at, x, __ATOMIC_RELAXED,
                              __MEMORY_SCOPE_DEVICE);
}

RAPT_INLINE void rapt_atomic_add4(float *at, const float x[4]) {
    for (int i = 0; i < 4; i++) rapt_atomic_add(at + i, x[i]);
}

RAPT_INLINE uint32_t rapt_atomic_count(uint32_t *at, uint32_t step) {
    return __scoped_atomic_fetch_add(at, step, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

RAPT_INLINE void rapt_atomic_max_int(int32_t *at, int32_t x) {
    __scoped_atomic_fetch_max(at, x, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

RAPT_INLINE void rapt_atomic_min_uint(uint32_t *at, uint32_t x) {
    __scoped_atomic_fetch_min(at, x, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}

RAPT_INLINE void rapt_fence(void) {
    __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent");
}

RAPT_INLINE float rapt_load_fresh(const float *at) {
    return rapt_bits_float(
        __scoped_atomic_load_n((const uint32_t *)at, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE));
}

/* Launches never overlap here. */
RAPT_INLINE void rapt_await_previous(void) {}
RAPT_INLINE void rapt_release_next(void) {}

RAPT_INLINE uint32_t rapt_pack(int type, float low, float high) {
    RAPT_VECTOR_TYPE(f16_pair, _Float16, 2);
    RAPT_VECTOR_TYPE(bf16_pair, __bf16, 2);
    if (type == RAPT_F16) {
        f16_pair pair = {(_Float16)low, (_Float16)high};
        return __builtin_bit_cast(uint32_t, pair);
    }
    bf16_pair pair = {(__bf16)low, (__bf16)high};
    return __builtin_bit_cast(uint32_t, pair);
}

RAPT_INLINE float rapt_unpack(int type, uint32_t pair, int half) {
    if (type == RAPT_BF16) return rapt_bits_float(half ? pair & 0xffff0000U : pair << 16);
    return (float)__builtin_bit_cast(_Float16, (uint16_t)(pair >> 16 * half));
}

RAPT_INLINE float rapt_maximum(float a, float b) {
    return __builtin_fmaxf(a, b);
}

RAPT_INLINE float rapt_fma(float a, float b, float c) {
    return __builtin_fmaf(a, b, c);
}

RAPT_INLINE float rapt_rounded_product(float a, float b) {
    float product = a * b;
    __asm__("" : "+v"(product));
    return product;
}

/* The copy goes through registers, and is complete at the next barrier. */
RAPT_INLINE void rapt_copy_async(int offset, const void *from, bool present) {
    RAPT_VECTOR_TYPE(words, uint32_t, 4);
    words bytes = 0;
    if (present) bytes = *(const __attribute__((address_space(1))) words *)from;
    __builtin_memcpy(__builtin_assume_aligned(rapt_shared(offset), 16), &bytes, 16);
}

RAPT_INLINE void rapt_copy_commit(void) {}
#define rapt_copy_wait(pending) ((void)0)

#if defined(RAPT_LAYOUT_MFMA)
#define RAPT_MATRIX_F16(a, b, c) __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, 0, 0, 0)
#define RAPT_MATRIX_BF16(a, b, c) __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, 0, 0, 0)
enum { RAPT_MATRIX_INPUTS = 4, RAPT_MATRIX_SUMS = 4 };
#elif defined(RAPT_LAYOUT_WMMA11)
#define RAPT_MATRIX_F16 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32
#define RAPT_MATRIX_BF16 __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32
enum { RAPT_MATRIX_INPUTS = 16, RAPT_MATRIX_SUMS = 8 };
#else
#define RAPT_MATRIX_F16 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12
#define RAPT_MATRIX_BF16 __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12
enum { RAPT_MATRIX_INPUTS = 8, RAPT_MATRIX_SUMS = 8 };
#endif

RAPT_VECTOR_TYPE(rapt_matrix_sums, float, RAPT_MATRIX_SUMS);

RAPT_INLINE rapt_matrix_sums rapt_gather_sums(const float *c) {
    rapt_matrix_sums sum;
    RAPT_UNROLL
    for (int i = 0; i < RAPT_MATRIX_SUMS; i++) sum[i] = c[i];
    return sum;
}

RAPT_INLINE void rapt_scatter_sums(float *c, rapt_matrix_sums sum) {
#ifndef RAPT_LAYOUT_MFMA
    /* Or clang sinks the product to its first use, and spills all that it has loaded for it. */
    __asm__ volatile("" : "+v"(sum));
#endif
    RAPT_UNROLL
    for (int i = 0; i < RAPT_MATRIX_SUMS; i++) c[i] = sum[i];
}

/* Each of these is c += a b, in the instruction's own register layouts. Where a card lacks the
 * instruction, no kernel reaches the call. */

RAPT_INLINE void rapt_matrix_16x16x16(int type, float *c, const uint32_t *a, const uint32_t *b) {
    RAPT_VECTOR_TYPE(halves, _Float16, RAPT_MATRIX_INPUTS);
    RAPT_VECTOR_TYPE(shorts, short, RAPT_MATRIX_INPUTS);
    shorts left, right;
    __builtin_memcpy(&left, a, sizeof left);
    __builtin_memcpy(&right, b, sizeof right);
    rapt_matrix_sums sum = rapt_gather_sums(c);
    rapt_scatter_sums(c, type == RAPT_F16 ? RAPT_MATRIX_F16((halves)left, (halves)right, sum)
                                          : RAPT_MATRIX_BF16(left, right, sum));
}

/* One number from each lane. */
RAPT_INLINE void rapt_matrix_fp32(float *c, float a, float b) {
#ifdef RAPT_LAYOUT_MFMA
    rapt_scatter_sums(c, __builtin_amdgcn_mfma_f32_16x16x4f32(a, b, rapt_gather_sums(c), 0, 0, 0));
#else
    __builtin_trap();
#endif
}

/* Two words from each lane. */
RAPT_INLINE void rapt_matrix_fp8(float *c, const uint32_t *a, const uint32_t *b) {
#if defined(RAPT_LACKS_FP8)
    __builtin_trap();
#elif defined(RAPT_LAYOUT_MFMA)
    long left, right;
    __builtin_memcpy(&left, a, sizeof left);
    __builtin_memcpy(&right, b, sizeof right);
    rapt_scatter_sums(
        c, __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(left, right, rapt_gather_sums(c), 0, 0, 0));
#else
    RAPT_VECTOR_TYPE(words, int, 2);
    words left = {(int)a[0], (int)a[1]}, right = {(int)b[0], (int)b[1]};
    rapt_scatter_sums(
        c, __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(left, right, rapt_gather_sums(c)));
#endif
}

/* Four words from each lane, or eight of fp8. */
RAPT_INLINE void rapt_matrix_wide(int type, float *c, const uint32_t *a, const uint32_t *b) {
#if RAPT_HAS_WIDE_MATRIX
    RAPT_VECTOR_TYPE(words, int, 8);
    RAPT_VECTOR_TYPE(halves, _Float16, 8);
    RAPT_VECTOR_TYPE(brains, __bf16, 8);
    rapt_matrix_sums sum = rapt_gather_sums(c);
    if (type == RAPT_E4M3) {
        words left, right;
        __builtin_memcpy(&left, a, sizeof left);
        __builtin_memcpy(&right, b, sizeof right);
        /* Format 0 is e4m3, and constant zeros for the scales give the form that has none. */
        sum = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(left, right, sum, 0, 0, 0, 0, 0, 0);
    } else {
        halves left, right;
        __builtin_memcpy(&left, a, sizeof left);
        __builtin_memcpy(&right, b, sizeof right);
        sum = type == RAPT_F16 ? __builtin_amdgcn_mfma_f32_16x16x32_f16(left, right, sum, 0, 0, 0)
                               : __builtin_amdgcn_mfma_f32_16x16x32_bf16(
                                     (brains)left, (brains)right, sum, 0, 0, 0);
    }
    rapt_scatter_sums(c, sum);
#else
    __builtin_trap();
#endif
}

/* Four numbers rounded to RAPT_MATRIX_FP8, the first in the lowest byte. Overflow gives NaN. */
RAPT_INLINE uint32_t rapt_pack_fp8(const float x[4]) {
#ifdef RAPT_LACKS_FP8
    __builtin_trap();
#else
    int low = __builtin_amdgcn_cvt_pk_fp8_f32(x[0], x[1], 0, false);
    return (uint32_t)__builtin_amdgcn_cvt_pk_fp8_f32(x[2], x[3], low, true);
#endif
}

#endif
