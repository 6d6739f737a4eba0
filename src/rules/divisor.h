/* Division by a number that the host knows. */
#ifndef RAPT_RULES_DIVISOR_H
#define RAPT_RULES_DIVISOR_H

#include "rules/base.h"

/* Divides numbers in [0, 2^31) in three instructions, where a GPU's division takes twenty. */
typedef struct rapt_divisor {
    int value;
    uint32_t factor, shift;
} rapt_divisor;

RAPT_INLINE rapt_divisor rapt_divisor_of(int value) {
    rapt_divisor d = {value, 0, 0};
    while (((int64_t)1 << d.shift) < value) d.shift++;
    d.factor = (uint32_t)(((((int64_t)1 << d.shift) - value) << 32) / value + 1);
    return d;
}

RAPT_INLINE int rapt_quotient(int n, rapt_divisor d) {
    return (int)(((uint32_t)((uint64_t)(uint32_t)n * d.factor >> 32) + (uint32_t)n) >> d.shift);
}

RAPT_INLINE int rapt_remainder(int n, rapt_divisor d) {
    return n - rapt_quotient(n, d) * d.value;
}

#endif
