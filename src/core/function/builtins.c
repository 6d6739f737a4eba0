#include "core/function/builtins.h"

#include <stddef.h>

#define EMIT(code, a, b) rapt_emit(f, RAPT_OP_##code, a, b, 0)
#define SELECT(condition, a, b) rapt_emit(f, RAPT_OP_SELECT, condition, a, b)
#define REAL(x) rapt_emit_float(f, x)

/* Each takes two arguments of one type; a function of one ignores the second. */
#define COMPOSED(name) static rapt_value name(rapt_program *f, rapt_value a, rapt_value b)

static bool is_float(const rapt_program *f, rapt_value a) {
    return f->operations[a].kind == RAPT_KIND_FLOAT;
}

COMPOSED(negated) {
    (void)b;
    return is_float(f, a) ? EMIT(F_NEGATE, a, 0) : EMIT(SUBTRACT, 0, a);
}

COMPOSED(difference) {
    return is_float(f, a) ? EMIT(F_ADD, a, negated(f, b, 0)) : EMIT(SUBTRACT, a, b);
}

COMPOSED(greater) {
    return is_float(f, a) ? EMIT(F_LESS, b, a) : EMIT(LESS, b, a);
}

COMPOSED(at_least) {
    return is_float(f, a) ? EMIT(F_AT_MOST, b, a) : EMIT(AT_MOST, b, a);
}

COMPOSED(unequal) {
    return rapt_emit_not(f, is_float(f, a) ? EMIT(F_EQUAL, a, b) : EMIT(EQUAL, a, b));
}

COMPOSED(is_zero) {
    (void)b;
    return rapt_emit_not(f, a);
}

COMPOSED(inverted) {
    (void)b;
    return EMIT(XOR, a, rapt_emit_int(f, -1));
}

COMPOSED(unchanged) {
    (void)f, (void)b;
    return a;
}

COMPOSED(ceiling) {
    return negated(f, EMIT(FLOOR, negated(f, a, b), 0), b);
}

COMPOSED(truncated) {
    return SELECT(EMIT(F_LESS, a, REAL(0.0f)), ceiling(f, a, b), EMIT(FLOOR, a, 0));
}

COMPOSED(exponential) {
    (void)b;
    return EMIT(EXP2, EMIT(F_MULTIPLY, a, REAL(RAPT_LOG2E)), 0);
}

/* A negative base needs a whole exponent, and then an odd one keeps its sign. */
COMPOSED(power) {
    rapt_value size = EMIT(EXP2, EMIT(F_MULTIPLY, b, EMIT(LOG2, EMIT(F_ABS, a, 0), 0)), 0);
    rapt_value half = EMIT(F_MULTIPLY, b, REAL(0.5f));
    rapt_value of_negative =
        SELECT(EMIT(F_EQUAL, EMIT(FLOOR, half, 0), half), size,
               SELECT(EMIT(F_EQUAL, EMIT(FLOOR, b, 0), b), negated(f, size, 0), REAL(RAPT_NAN)));
    /* At a base of 0 the logarithm has no derivative, but these two powers do. */
    rapt_value of_zero = SELECT(EMIT(F_EQUAL, b, REAL(0.0f)), REAL(1.0f),
                                SELECT(EMIT(F_EQUAL, b, REAL(1.0f)), a,
                                       SELECT(EMIT(F_LESS, REAL(0.0f), b), REAL(0.0f), size)));
    return SELECT(EMIT(F_EQUAL, a, REAL(0.0f)), of_zero,
                  SELECT(EMIT(F_LESS, a, REAL(0.0f)), of_negative, size));
}

#define BOTH(name, float_name) RAPT_TAKES_BOTH, RAPT_OP_##name, RAPT_OP_##float_name, NULL
#define INTS(name) RAPT_TAKES_INTS, RAPT_OP_##name, RAPT_OP_##name, NULL
#define FLOATS(name) RAPT_TAKES_FLOATS, RAPT_OP_##name, RAPT_OP_##name, NULL
#define BY(takes, function) RAPT_TAKES_##takes, RAPT_OP_ADD, RAPT_OP_ADD, function

/* && and || have precedences 2 and 1. They are the parser's, since they guard reads. */
const rapt_builtin rapt_builtins[] = {
    {"*", 2, 10, BOTH(MULTIPLY, F_MULTIPLY)},
    {"/", 2, 10, BOTH(QUOTIENT, F_DIVIDE)},
    {"%", 2, 10, INTS(REMAINDER)},
    {"+", 2, 9, BOTH(ADD, F_ADD)},
    {"-", 2, 9, BY(BOTH, difference)},
    {"<<", 2, 8, INTS(SHIFT_LEFT)},
    {">>", 2, 8, INTS(SHIFT_RIGHT)},
    {"<", 2, 7, BOTH(LESS, F_LESS)},
    {"<=", 2, 7, BOTH(AT_MOST, F_AT_MOST)},
    {">", 2, 7, BY(BOTH, greater)},
    {">=", 2, 7, BY(BOTH, at_least)},
    {"==", 2, 6, BOTH(EQUAL, F_EQUAL)},
    {"!=", 2, 6, BY(BOTH, unequal)},
    {"&", 2, 5, INTS(AND)},
    {"^", 2, 4, INTS(XOR)},
    {"|", 2, 3, INTS(OR)},
    {"-", 1, 0, BY(BOTH, negated)},
    {"+", 1, 0, BY(BOTH, unchanged)},
    {"!", 1, 0, BY(BOTH, is_zero)},
    {"~", 1, 0, BY(INTS, inverted)},
    {"abs", 1, 0, BOTH(ABS, F_ABS)},
    {"min", 2, 0, BOTH(MIN, F_MIN)},
    {"max", 2, 0, BOTH(MAX, F_MAX)},
    {"floor_div", 2, 0, INTS(FLOOR_DIV)},
    {"floor_mod", 2, 0, INTS(FLOOR_MOD)},
    {"from_end", 2, 0, INTS(FROM_END)},
    {"fabs", 1, 0, FLOATS(F_ABS)},
    {"floor", 1, 0, FLOATS(FLOOR)},
    {"ceil", 1, 0, BY(FLOATS, ceiling)},
    {"trunc", 1, 0, BY(FLOATS, truncated)},
    {"rint", 1, 0, FLOATS(ROUND)},
    {"sqrt", 1, 0, FLOATS(SQRT)},
    {"exp", 1, 0, BY(FLOATS, exponential)},
    {"exp2", 1, 0, FLOATS(EXP2)},
    {"log", 1, 0, FLOATS(LOG)},
    {"log2", 1, 0, FLOATS(LOG2)},
    {"pow", 2, 0, BY(FLOATS, power)},
    {"tanh", 1, 0, FLOATS(TANH)},
    {"sigmoid", 1, 0, FLOATS(SIGMOID)},
    {"sin", 1, 0, FLOATS(SIN)},
    {"cos", 1, 0, FLOATS(COS)},
    {0},
};

rapt_value rapt_apply(rapt_program *f, const rapt_builtin *builtin, rapt_value a, rapt_value b) {
    bool floats = builtin->takes == RAPT_TAKES_FLOATS || is_float(f, a) || is_float(f, b);
    if (floats) a = rapt_emit_as(f, RAPT_KIND_FLOAT, a);
    if (floats && builtin->count == 2) b = rapt_emit_as(f, RAPT_KIND_FLOAT, b);
    if (builtin->emit) return builtin->emit(f, a, b);
    return rapt_emit(f, floats ? builtin->on_floats : builtin->on_ints, a, b, 0);
}
