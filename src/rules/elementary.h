/* Elementary functions for users' score and mask functions. They have no branches, so that a CPU's
 * compiler vectorises them, and no calls, which would serialise Hopper's matrix products. People
 * round them to find buckets, so they are exact wherever the true result is a small integer. */
#ifndef RAPT_RULES_ELEMENTARY_H
#define RAPT_RULES_ELEMENTARY_H

#include "rules/score.h"

#define RAPT_NAN rapt_bits_float(0x7fc00000U)

#if defined(__CUDACC__)
RAPT_INLINE float rapt_unfused_product(float a, float b) {
    return __fmul_rn(a, b);
}

RAPT_INLINE float rapt_multiply_add(float a, float b, float c) {
    return __fmaf_rn(a, b, c);
}

RAPT_INLINE float rapt_floor(float x) {
    asm("cvt.rmi.f32.f32 %0, %0;" : "+f"(x));
    return x;
}

RAPT_INLINE float rapt_round(float x) {
    asm("cvt.rni.f32.f32 %0, %0;" : "+f"(x));
    return x;
}

/* One step of Newton's method corrects each approximation, unless that meets an infinity. */
RAPT_INLINE float rapt_ratio(float a, float b) {
    float rough = rapt_divide(a, b);
    float fine = rough + rapt_divide(__fmaf_rn(-rough, b, a), b);
    return fine == fine ? fine : rough;
}

RAPT_INLINE float rapt_root(float x) {
    float rough;
    asm("sqrt.approx.f32 %0, %1;" : "=f"(rough) : "f"(x));
    float fine = rough + rapt_divide(__fmaf_rn(-rough, rough, x), 2.0f * rough);
    return fine == fine ? fine : rough;
}
#else
RAPT_INLINE float rapt_unfused_product(float a, float b) {
    float product = a * b;
#if defined(__AMDGCN__)
    __asm__("" : "+v"(product));
#endif
    return product;
}

RAPT_INLINE float rapt_multiply_add(float a, float b, float c) {
#if defined(__AMDGCN__)
    return __builtin_fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

RAPT_INLINE float rapt_floor(float x) {
    return __builtin_floorf(x);
}

RAPT_INLINE float rapt_round(float x) {
    return __builtin_rintf(x);
}

RAPT_INLINE float rapt_ratio(float a, float b) {
    return a / b;
}

RAPT_INLINE float rapt_root(float x) {
    return __builtin_sqrtf(x);
}
#endif

RAPT_INLINE float rapt_power_of_two(float x) {
#if defined(__CUDACC__) || defined(__AMDGCN__)
    return rapt_exp2(x);
#else
    float bounded = x > -160.0f ? (x < 160.0f ? x : 160.0f) : -160.0f;
    int whole = (int)(bounded + 160.5f) - 160;
    float t = (bounded - (float)whole) * RAPT_LN2;
    float series = 1.0f / 120.0f + t * (1.0f / 720.0f + t * (1.0f / 5040.0f));
    series = 1.0f + t * (1.0f + t * (0.5f + t * (1.0f / 6.0f + t * (1.0f / 24.0f + t * series))));
    /* Neither half of the exponent leaves fp32's range. */
    float y = series * rapt_bits_float((uint32_t)(whole / 2 + 127) << 23) *
              rapt_bits_float((uint32_t)(whole - whole / 2 + 127) << 23);
    return x == x ? y : x;
#endif
}

/* x is 2^whole times a number near 1, whose natural logarithm is `rest`. */
RAPT_INLINE float rapt_logarithm(float x, bool natural) {
    bool subnormal = x < 0x1p-126f;
    uint32_t bits = rapt_float_bits(subnormal ? x * 0x1p24f : x) + (0x3f800000U - 0x3f3504f3U);
    float whole = (float)((int)(bits >> 23) - (subnormal ? 151 : 127));
    float f = rapt_bits_float((bits & 0x7fffffU) + 0x3f3504f3U) - 1.0f;
    float s = rapt_divide(f, 2.0f + f), z = s * s, half_square = 0.5f * f * f;
    float series = z * (2.0f / 3.0f + z * (2.0f / 5.0f + z * (2.0f / 7.0f + z * (2.0f / 9.0f))));
    float small = s * (half_square + series) - half_square;
    /* ln 2 in two parts, of which the first multiplies exactly. */
    float y = natural ? whole * 0x1.62e4p-1f + (f + (small + whole * 0x1.7f7d1cp-20f))
                      : whole + (f + small) * RAPT_LOG2E;
    y = x == 0.0f ? -RAPT_INFINITY : x == RAPT_INFINITY ? x : y;
    return x >= 0.0f ? y : RAPT_NAN;
}

/* sin(x + quarters * pi / 2). Angles are positions times frequencies, so fp64 reduces them. */
RAPT_INLINE float rapt_sine(float x, int quarters) {
    const double shifter = 0x1.8p52; /* adding it rounds to a whole number */
    double turns = (double)x * 0x1.45f306dc9c883p-3 + 0.25 * quarters;
    double nearest = turns + shifter;
    turns -= nearest - shifter;
    turns = turns > 0.25 ? 0.5 - turns : turns < -0.25 ? -0.5 - turns : turns;
    float t = (float)(turns * 0x1.921fb54442d18p2), z = t * t;
    float series = 1.0f / 362880.0f + z * (-1.0f / 39916800.0f + z * (1.0f / 6227020800.0f));
    return t + t * z * (-1.0f / 6.0f + z * (1.0f / 120.0f + z * (-1.0f / 5040.0f + z * series)));
}

#endif
