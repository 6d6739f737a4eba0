/* What users' functions are made of. Every value is a 32-bit word that holds an int or a float, and
 * every operation is defined for all words: ints wrap, and dividing one by zero gives zero. */
#ifndef RAPT_RULES_OPERATIONS_H
#define RAPT_RULES_OPERATIONS_H

#include "rules/elementary.h"

RAPT_INLINE int rapt_negated(int i) {
    return (int)(0U - (uint32_t)i);
}

#if defined(__CUDACC__) || defined(__AMDGCN__) || defined(RAPT_EMULATED)
/* Rounds `down`, or else towards zero. It has no branch, and its one division is of j alone, so a
 * divisor that a tile's scores share costs each about ten instructions. The estimate from the
 * reciprocal is at most 1 short. */
RAPT_INLINE int rapt_int_quotient(int i, int j, bool down) {
    uint32_t size = j < 0 ? 0U - (uint32_t)j : (uint32_t)j, sign = (uint32_t)((i ^ j) >> 31);
    uint32_t nonzero = 0U - (j != 0), reciprocal = ~0U / (size | ~nonzero) & nonzero;
    uint32_t n = (i < 0 ? 0U - (uint32_t)i : (uint32_t)i) + (down ? sign & (size - 1) : 0);
    uint32_t estimate = (uint32_t)((uint64_t)n * reciprocal >> 32);
    return (int)(((estimate + (n - estimate * size > size - 1)) ^ sign) - sign);
}
#else
/* Rounds `down`, or else towards zero. A CPU has no vector division of ints, but that of doubles is
 * exact. */
RAPT_INLINE int rapt_int_quotient(int i, int j, bool down) {
    int safe = ((j == 0) | (j == -1)) ? 1 : j;
    int quotient = (int)((double)i / (double)safe), remainder = i - quotient * safe;
    quotient -= down & (remainder != 0) & ((remainder ^ j) < 0);
    return j == 0 ? 0 : j == -1 ? rapt_negated(i) : quotient;
}
#endif

RAPT_INLINE int rapt_int_remainder(int i, int j, bool down) {
    uint32_t remainder = (uint32_t)i - (uint32_t)rapt_int_quotient(i, j, down) * (uint32_t)j;
    return (int)(remainder & (0U - (j != 0)));
}

/* Rounds towards zero and saturates. NaN gives 0. */
RAPT_INLINE int rapt_int_of(float x) {
    bool fits = (x > -0x1p31f) & (x < 0x1p31f);
    int whole = (int)(fits ? x : 0.0f);
    return fits ? whole : x > 0.0f ? 0x7fffffff : x < 0.0f ? -0x7fffffff - 1 : 0;
}

/* A row is a name, whether the result is an INT, a FLOAT or a TRUTH (0 or 1), and its value. The
 * operands are a, b and c as words; i and j as ints; and x, y and z as floats. */
#define RAPT_OPERATIONS(X)                                                                         \
    X(ADD, INT, a + b)                                                                             \
    X(SUBTRACT, INT, a - b)                                                                        \
    X(MULTIPLY, INT, (a * b))                                                                      \
    X(QUOTIENT, INT, rapt_int_quotient(i, j, false))                                               \
    X(REMAINDER, INT, rapt_int_remainder(i, j, false))                                             \
    X(FLOOR_DIV, INT, rapt_int_quotient(i, j, true))                                               \
    X(FLOOR_MOD, INT, rapt_int_remainder(i, j, true))                                              \
    X(FROM_END, INT, i < 0 ? a + b : a)                                                            \
    X(AND, INT, (a & b))                                                                           \
    X(OR, INT, a | b)                                                                              \
    X(XOR, INT, a ^ b)                                                                             \
    X(SHIFT_LEFT, INT, b < 32 ? a << (b & 31) : 0)                                                 \
    X(SHIFT_RIGHT, INT, i >> (b < 31 ? b : 31))                                                    \
    X(MIN, INT, rapt_min(i, j))                                                                    \
    X(MAX, INT, rapt_max(i, j))                                                                    \
    X(ABS, INT, i < 0 ? rapt_negated(i) : i)                                                       \
    X(LESS, TRUTH, i < j)                                                                          \
    X(AT_MOST, TRUTH, i <= j)                                                                      \
    X(EQUAL, TRUTH, i == j)                                                                        \
    X(SELECT, INT, a ? b : c)                                                                      \
    X(TO_INT, INT, rapt_int_of(x))                                                                 \
    X(TO_FLOAT, FLOAT, (float)i)                                                                   \
    X(F_LESS, TRUTH, x < y)                                                                        \
    X(F_AT_MOST, TRUTH, x <= y)                                                                    \
    X(F_EQUAL, TRUTH, x == y)                                                                      \
    X(F_NEGATE, FLOAT, -x)                                                                         \
    X(F_ADD, FLOAT, x + y)                                                                         \
    X(F_MULTIPLY, FLOAT, rapt_unfused_product(x, y))                                               \
    X(F_MULTIPLY_ADD, FLOAT, rapt_multiply_add(x, y, z))                                           \
    X(F_CHAIN, FLOAT, x == 0.0f ? 0.0f : rapt_unfused_product(x, y))                               \
    X(F_DIVIDE, FLOAT, rapt_ratio(x, y))                                                           \
    X(F_MIN, FLOAT, ((x < y) | (x != x)) ? x : y)                                                  \
    X(F_MAX, FLOAT, ((x > y) | (x != x)) ? x : y)                                                  \
    X(F_ABS, FLOAT, rapt_abs(x))                                                                   \
    X(FLOOR, FLOAT, rapt_floor(x))                                                                 \
    X(ROUND, FLOAT, rapt_round(x))                                                                 \
    X(SQRT, FLOAT, rapt_root(x))                                                                   \
    X(EXP2, FLOAT, rapt_power_of_two(x))                                                           \
    X(LOG, FLOAT, rapt_logarithm(x, true))                                                         \
    X(LOG2, FLOAT, rapt_logarithm(x, false))                                                       \
    X(TANH, FLOAT, rapt_tanh_given(x, rapt_power_of_two(2.0f * RAPT_LOG2E * x)))                   \
    X(SIGMOID, FLOAT, rapt_divide(1.0f, 1.0f + rapt_power_of_two(-RAPT_LOG2E * x)))                \
    X(SIN, FLOAT, rapt_sine(x, 0))                                                                 \
    X(COS, FLOAT, rapt_sine(x, 1))

#define RAPT_OPERATION_CODE(name, kind, value) RAPT_OP_##name,
typedef enum rapt_opcode {
    RAPT_OPERATIONS(RAPT_OPERATION_CODE)
    /* The inputs. */
    RAPT_OP_CONSTANT,
    RAPT_OP_NUMBER, /* one of the problem's */
    RAPT_OP_EXTENT, /* of an axis of a captured tensor */
    RAPT_OP_STRIDE,
    RAPT_OP_LOAD,
    RAPT_OP_MISFITS, /* whether the int64 that a load reads does not fit an int */
    RAPT_OP_SCORE,
    RAPT_OP_BATCH,
    RAPT_OP_HEAD,
    RAPT_OP_QUERY,
    RAPT_OP_KEY,
    RAPT_OP_DISTANCE, /* the query's position less the key's */
} rapt_opcode;

#define RAPT_WORD_OF_INT(value) (uint32_t)(value)
#define RAPT_WORD_OF_TRUTH(value) (uint32_t)(value)
#define RAPT_WORD_OF_FLOAT(value) rapt_float_bits(value)

/* rapt_op_ADD and so on. */
#define RAPT_OPERATION_FUNCTION(name, kind, value)                                                 \
    RAPT_INLINE uint32_t rapt_op_##name(uint32_t a, uint32_t b, uint32_t c) {                      \
        const int i = (int)a, j = (int)b;                                                          \
        const float x = rapt_bits_float(a), y = rapt_bits_float(b), z = rapt_bits_float(c);        \
        (void)i, (void)j, (void)x, (void)y, (void)z;                                               \
        return RAPT_WORD_OF_##kind(value);                                                         \
    }
RAPT_OPERATIONS(RAPT_OPERATION_FUNCTION)

#define RAPT_OPERATION_CASE(name, kind, value)                                                     \
    case RAPT_OP_##name:                                                                           \
        return rapt_op_##name(a, b, c);

/* The code must not be an input's. */
RAPT_INLINE uint32_t rapt_operate(int code, uint32_t a, uint32_t b, uint32_t c) {
    switch (code) {
        RAPT_OPERATIONS(RAPT_OPERATION_CASE)
    default:
        return 0;
    }
}

#endif
