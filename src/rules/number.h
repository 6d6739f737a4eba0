/* Number formats: exact widening and round-to-nearest-even narrowing, one element at a time. Hot
 * loops use their instruction set's conversions, which give the same bits. */
#ifndef RAPT_RULES_NUMBER_H
#define RAPT_RULES_NUMBER_H

#include "rules/base.h"

RAPT_INLINE int rapt_type_size(int type) {
    if (type == RAPT_F32 || type == RAPT_I32) return 4;
    return type == RAPT_F16 || type == RAPT_BF16 ? 2 : 1;
}

RAPT_INLINE bool rapt_is_fp8(int type) {
    return type == RAPT_E4M3 || type == RAPT_E4M3_FNUZ;
}

/* rules/fp8_rows.h reads these. Their elements are bytes. */
RAPT_INLINE bool rapt_is_fp8_rows(int type) {
    return type == RAPT_ROWS_656 || type == RAPT_ROWS_584;
}

/* The value of a small float's bits, sign aside. */
RAPT_INLINE float rapt_widen(uint32_t magnitude, int mantissa_bits, int bias) {
    if (magnitude >> mantissa_bits) {
        return rapt_bits_float((magnitude << (23 - mantissa_bits)) + ((127U - bias) << 23));
    }
    return (float)magnitude * rapt_bits_float((128U - bias - mantissa_bits) << 23);
}

/* The nearest small float to a magnitude that is not NaN, capped at the bits `largest`. */
RAPT_INLINE uint32_t rapt_narrow(float magnitude, int mantissa_bits, int bias, uint32_t largest) {
    uint32_t bits = rapt_float_bits(magnitude);
    int dropped = 23 - mantissa_bits;
    if (bits < (128U - bias) << 23) {
        /* Adding a number whose last place is the smallest subnormal does the rounding. */
        uint32_t magic = (128U - bias + dropped) << 23;
        return rapt_float_bits(magnitude + rapt_bits_float(magic)) - magic;
    }
    bits += (1U << (dropped - 1)) - 1 + (bits >> dropped & 1);
    bits = (bits - ((127U - bias) << 23)) >> dropped;
    return bits < largest ? bits : largest;
}

RAPT_INLINE float rapt_with_sign(float magnitude, uint32_t negative) {
    return rapt_bits_float(rapt_float_bits(magnitude) | negative << 31);
}

RAPT_INLINE bool rapt_is_nan(float x) {
    return (rapt_float_bits(x) & 0x7fffffffU) > 0x7f800000U;
}

/* The value of a 16-bit or 8-bit float. */
RAPT_INLINE float rapt_decode(int type, uint32_t bits) {
    const float nan = rapt_bits_float(0x7fc00000U);
    if (type == RAPT_BF16) return rapt_bits_float(bits << 16);
    if (type == RAPT_F16) {
        uint32_t magnitude = bits & 0x7fff;
        if (magnitude > 0x7c00) return nan;
        return rapt_with_sign(magnitude == 0x7c00 ? RAPT_INFINITY : rapt_widen(magnitude, 10, 15),
                              bits >> 15);
    }
    if (type == RAPT_E4M3 ? (bits & 0x7f) == 0x7f : bits == 0x80) return nan;
    return rapt_with_sign(rapt_widen(bits & 0x7f, 3, type == RAPT_E4M3 ? 7 : 8), bits >> 7);
}

/* The bits of a 16-bit or 8-bit float. fp8 has no infinity, and saturates. */
RAPT_INLINE uint32_t rapt_encode(int type, float x) {
    uint32_t bits = rapt_float_bits(x);
    uint32_t sign = bits >> 31;
    bool nan = rapt_is_nan(x);
    if (type == RAPT_BF16) return nan ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    if (type == RAPT_F16)
        return nan ? 0x7fff : sign << 15 | rapt_narrow(rapt_abs(x), 10, 15, 0x7c00);
    if (type == RAPT_E4M3) return nan ? 0x7f : sign << 7 | rapt_narrow(rapt_abs(x), 3, 7, 0x7e);
    if (nan) return 0x80;
    uint32_t magnitude = rapt_narrow(rapt_abs(x), 3, 8, 0x7f);
    return magnitude ? sign << 7 | magnitude : 0;
}

RAPT_INLINE float rapt_load(const void *data, int type, int64_t offset) {
    if (type == RAPT_F32) return ((const float *)data)[offset];
    if (rapt_type_size(type) == 2) return rapt_decode(type, ((const uint16_t *)data)[offset]);
    return rapt_decode(type, ((const uint8_t *)data)[offset]);
}

RAPT_INLINE void rapt_put(void *data, int type, int64_t offset, float x) {
    if (type == RAPT_F32) {
        ((float *)data)[offset] = x;
    } else if (rapt_type_size(type) == 2) {
        ((uint16_t *)data)[offset] = (uint16_t)rapt_encode(type, x);
    } else {
        ((uint8_t *)data)[offset] = (uint8_t)rapt_encode(type, x);
    }
}

/* A (batch, -, head, -) tensor's value, or `absent` if it is not given. */
RAPT_INLINE float rapt_head_value(const rapt_tensor *t, int batch, int head, float absent) {
    return t->type ? rapt_load(t->data, t->type, rapt_row_offset(t, batch, 0, head)) : absent;
}

#endif
