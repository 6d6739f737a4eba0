/* What the rules need in order to compile as C11, as CUDA and as AMD device code.
 *
 * The rules take a problem that core has normalised: heads_kv, dim_v and scale are filled in, and
 * both window sides are set, with RAPT_CAUSAL folded into window_right. */
#ifndef RAPT_RULES_BASE_H
#define RAPT_RULES_BASE_H

#if defined(__CUDACC__) || defined(__AMDGCN__)
#define RAPT_TYPES_ONLY
#endif
#include "rapt.h"

#if defined(__CUDACC__)
#define RAPT_INLINE static __device__ __forceinline__
#define RAPT_OUT_OF_LINE static __device__ __noinline__
#elif defined(__HIP__)
#define RAPT_INLINE static inline __attribute__((device, always_inline, unused))
#define RAPT_OUT_OF_LINE RAPT_INLINE
#else
#include <stdbool.h>
#define RAPT_INLINE static inline __attribute__((always_inline, unused))
#define RAPT_OUT_OF_LINE RAPT_INLINE /* only NVIDIA's kernels are known to gain */
#endif

#define RAPT_LOG2E 1.4426950408889634f
#define RAPT_LN2 0.6931471805599453f

/* A window side that reaches every key; small enough that position arithmetic fits 32 bits. */
#define RAPT_UNBOUNDED (1 << 30)

enum { RAPT_BATCH_AXIS, RAPT_TOKEN_AXIS, RAPT_HEAD_AXIS, RAPT_LAST_AXIS };

RAPT_INLINE bool rapt_is_backward(rapt_pass pass) {
    return pass == RAPT_BACKWARD || pass == RAPT_BACKWARD_TANGENT;
}

RAPT_INLINE bool rapt_is_tangent(rapt_pass pass) {
    return pass == RAPT_FORWARD_TANGENT || pass == RAPT_BACKWARD_TANGENT;
}

#if defined(__CUDACC__)
#define RAPT_INFINITY __int_as_float(0x7f800000)

RAPT_INLINE uint32_t rapt_float_bits(float x) {
    return __float_as_uint(x);
}

RAPT_INLINE float rapt_bits_float(uint32_t bits) {
    return __uint_as_float(bits);
}

RAPT_INLINE void rapt_atomic_or(uint32_t *word, uint32_t bits) {
    asm volatile("red.global.or.b32 [%0], %1;" ::"l"(word), "r"(bits));
}
#else
#define RAPT_INFINITY __builtin_inff()

RAPT_INLINE uint32_t rapt_float_bits(float x) {
    uint32_t bits;
    __builtin_memcpy(&bits, &x, sizeof bits);
    return bits;
}

RAPT_INLINE float rapt_bits_float(uint32_t bits) {
    float x;
    __builtin_memcpy(&x, &bits, sizeof x);
    return x;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the builtin writes through it. */
RAPT_INLINE void rapt_atomic_or(uint32_t *word, uint32_t bits) {
    __atomic_fetch_or(word, bits, __ATOMIC_RELAXED);
}
#endif

/* exp2 and log2 at the device's own speed. Device code has no libm. */
#if defined(__CUDACC__)
RAPT_INLINE float rapt_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

RAPT_INLINE float rapt_log2(float x) {
    asm("lg2.approx.f32 %0, %0;" : "+f"(x));
    return x;
}
#elif defined(__AMDGCN__)
RAPT_INLINE float rapt_exp2(float x) {
    return __builtin_amdgcn_exp2f(x);
}

RAPT_INLINE float rapt_log2(float x) {
    return __builtin_amdgcn_logf(x);
}
#else
RAPT_INLINE float rapt_exp2(float x) {
    return __builtin_exp2f(x);
}

RAPT_INLINE float rapt_log2(float x) {
    return __builtin_log2f(x);
}
#endif

/* CUDA's exact division is a call, and any call serialises Hopper's matrix products. */
RAPT_INLINE float rapt_divide(float a, float b) {
#if defined(__CUDACC__)
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a / b;
#endif
}

RAPT_INLINE float rapt_exp(float x) {
    return rapt_exp2(x * RAPT_LOG2E);
}

RAPT_INLINE float rapt_log(float x) {
    return rapt_log2(x) * RAPT_LN2;
}

RAPT_INLINE float rapt_abs(float x) {
    return rapt_bits_float(rapt_float_bits(x) & 0x7fffffffU);
}

RAPT_INLINE int rapt_min(int a, int b) {
    return a < b ? a : b;
}

RAPT_INLINE int rapt_max(int a, int b) {
    return a > b ? a : b;
}

RAPT_INLINE int rapt_clamp(int x, int low, int high) {
    return rapt_min(rapt_max(x, low), high);
}

RAPT_INLINE int rapt_ceil_div(int a, int b) {
    return (a + b - 1) / b;
}

/* The element offset of a row of a tensor. */
RAPT_INLINE int64_t rapt_row_offset(const rapt_tensor *t, int batch, int token, int head) {
    return batch * t->stride[RAPT_BATCH_AXIS] + token * t->stride[RAPT_TOKEN_AXIS] +
           head * t->stride[RAPT_HEAD_AXIS];
}

RAPT_INLINE int64_t rapt_offset(const rapt_tensor *t, int batch, int token, int head, int last) {
    return rapt_row_offset(t, batch, token, head) + last * t->stride[RAPT_LAST_AXIS];
}

#endif
