/* A case's functions in float64. It takes the library's parse of the text, as a list of named
 * operations, but none of its arithmetic or derivatives. */
#include "cases/captures.h"
#include "check/oracle.h"
#include "core/function/list.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A value, its derivative by the score, and the error to be expected of it in fp32. */
typedef struct dual {
    double value, slope, noise;
} dual;

static double wrapped(int64_t i) {
    return (int32_t)(uint32_t)i;
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

/* A row is a name, a value, and its derivatives by x, y and z. i and j are x and y as ints. */
#define MEANINGS(X)                                                                                \
    X(ADD, wrapped(i + j), 0, 0, 0)                                                                \
    X(SUBTRACT, wrapped(i - j), 0, 0, 0)                                                           \
    X(MULTIPLY, wrapped(i *j), 0, 0, 0)                                                            \
    X(QUOTIENT, j ? wrapped(i / j) : 0, 0, 0, 0)                                                   \
    X(REMAINDER, j ? fmod(x, y) : 0, 0, 0, 0)                                                      \
    X(FLOOR_DIV, j ? wrapped((int64_t)floor(x / y)) : 0, 0, 0, 0)                                  \
    X(FLOOR_MOD, j ? x - y *floor(x / y) : 0, 0, 0, 0)                                             \
    X(FROM_END, i < 0 ? wrapped(i + j) : x, 0, 0, 0)                                               \
    X(AND, wrapped(i &j), 0, 0, 0)                                                                 \
    X(OR, wrapped(i | j), 0, 0, 0)                                                                 \
    X(XOR, wrapped(i ^ j), 0, 0, 0)                                                                \
    X(SHIFT_LEFT, j >= 0 && j < 32 ? wrapped(i * (INT64_C(1) << j)) : 0, 0, 0, 0)                  \
    X(SHIFT_RIGHT, floor(ldexp(x, j >= 0 && j < 32 ? (int)-j : -32)), 0, 0, 0)                     \
    X(MIN, fmin(x, y), 0, 0, 0)                                                                    \
    X(MAX, fmax(x, y), 0, 0, 0)                                                                    \
    X(ABS, wrapped(llabs(i)), 0, 0, 0)                                                             \
    X(LESS, x < y, 0, 0, 0)                                                                        \
    X(AT_MOST, x <= y, 0, 0, 0)                                                                    \
    X(EQUAL, x == y, 0, 0, 0)                                                                      \
    X(SELECT, i ? y : z, 0, i != 0, i == 0)                                                        \
    X(TO_INT, (double)i, 0, 0, 0)                                                                  \
    X(TO_FLOAT, x, 0, 0, 0)                                                                        \
    X(F_LESS, x < y, 0, 0, 0)                                                                      \
    X(F_AT_MOST, x <= y, 0, 0, 0)                                                                  \
    X(F_EQUAL, x == y, 0, 0, 0)                                                                    \
    X(F_NEGATE, -x, -1, 0, 0)                                                                      \
    X(F_ADD, x + y, 1, 1, 0)                                                                       \
    X(F_MULTIPLY, (x * y), y, x, 0)                                                                \
    X(F_MULTIPLY_ADD, (x * y + z), y, x, 1)                                                        \
    X(F_DIVIDE, x / y, 1 / y, -x / y / y, 0)                                                       \
    X(F_MIN, isnan(x + y) ? x + y : fmin(x, y), ((x < y) + (x <= y)) / 2.0,                        \
      ((x > y) + (x >= y)) / 2.0, 0)                                                               \
    X(F_MAX, isnan(x + y) ? x + y : fmax(x, y), ((x > y) + (x >= y)) / 2.0,                        \
      ((x < y) + (x <= y)) / 2.0, 0)                                                               \
    X(F_ABS, fabs(x), (x > 0) - (x < 0), 0, 0)                                                     \
    X(FLOOR, floor(x), 0, 0, 0)                                                                    \
    X(ROUND, rint(x), 0, 0, 0)                                                                     \
    X(SQRT, sqrt(x), 0.5 / sqrt(x), 0, 0)                                                          \
    X(EXP2, exp2(x), exp2(x) * M_LN2, 0, 0)                                                        \
    X(LOG, log(x), 1 / x, 0, 0)                                                                    \
    X(LOG2, log2(x), M_LOG2E / x, 0, 0)                                                            \
    X(TANH, tanh(x), 1 - tanh(x) * tanh(x), 0, 0)                                                  \
    X(SIGMOID, sigmoid(x), sigmoid(x) * sigmoid(-x), 0, 0)                                         \
    X(SIN, sin(x), cos(x), 0, 0)                                                                   \
    X(COS, cos(x), -sin(x), 0, 0)
#define INPUTS(X)                                                                                  \
    X(CONSTANT, 0)                                                                                 \
    X(NUMBER, 0)                                                                                   \
    X(EXTENT, 0)                                                                                   \
    X(STRIDE, 0)                                                                                   \
    X(LOAD, 0)                                                                                     \
    X(SCORE, 0)                                                                                    \
    X(BATCH, 0)                                                                                    \
    X(HEAD, 0)                                                                                     \
    X(QUERY, 0)                                                                                    \
    X(KEY, 0)                                                                                      \
    X(DISTANCE, 0)

#define NUMBERED(name, ...) IS_##name,
#define NAMED(name, ...) #name,
enum { MEANINGS(NUMBERED) INPUTS(NUMBERED) UNKNOWN };
static const char *const names[] = {MEANINGS(NAMED) INPUTS(NAMED)};

struct oracle_functions {
    rapt_problem problem; /* owns the program */
    const rapt_program *program;
    int meanings[RAPT_MAX_KEPT_OPERATIONS];
};

rapt_status oracle_functions_start(oracle *o) {
    const attention_case *c = o->w->c;
    if (o->functions || !(c->score_mod.count || c->mask_mod.count)) return RAPT_OK;
    struct oracle_functions *f = o->functions = allocate(1, sizeof *f);
    case_add_functions(c, RAPT_FORWARD, &f->problem);
    RAPT_TRY(rapt_functions_make(&f->problem));
    f->program = rapt_program_of(&f->problem);
    for (int i = 0; i < f->program->count; i++) {
        const char *name = rapt_opcode_name(f->program->operations[i].code);
        while (f->meanings[i] < UNKNOWN && strcmp(names[f->meanings[i]], name) != 0)
            f->meanings[i]++;
    }
    return RAPT_OK;
}

void oracle_functions_free(oracle *o) {
    if (o->functions) rapt_functions_free(&o->functions->problem);
    free(o->functions);
}

static int64_t whole(double x) {
    return isnan(x) ? 0 : (int64_t)fmax(fmin(x, INT32_MAX), INT32_MIN);
}

static dual operate(int meaning, const dual from[3]) {
    double x = from[0].value, y = from[1].value, z = from[2].value, by[3] = {0};
    int64_t i = whole(x), j = whole(y);
    dual made = {NAN, 0, 0};
#define CASE(name, result, by_x, by_y, by_z)                                                       \
    case IS_##name:                                                                                \
        made.value = (result), by[0] = (by_x), by[1] = (by_y), by[2] = (by_z);                     \
        break;
    switch (meaning) { MEANINGS(CASE) }
    for (int n = 0; n < 3; n++) {
        if (by[n] != 0 && from[n].slope != 0) made.slope += by[n] * from[n].slope;
        if (by[n] != 0 && from[n].noise != 0) made.noise += fabs(by[n]) * from[n].noise;
    }
    return made;
}

static double input(const attention_case *c, const rapt_operation *op, int meaning, double offset,
                    const int64_t at[4]) {
    const case_captures *own = captures_of(c);
    const uint32_t tensor = op->detail / 4, axis = op->detail % 4;
    float constant;
    memcpy(&constant, &op->detail, sizeof constant);
    switch (meaning) {
    case IS_CONSTANT:
        return op->kind == RAPT_KIND_FLOAT ? constant : wrapped(op->detail);
    case IS_NUMBER:
        return own->numbers[op->detail].value;
    case IS_EXTENT:
        return (double)own->tensors[tensor].extent[axis];
    case IS_STRIDE:
        return (double)own->tensors[tensor].stride[axis];
    case IS_LOAD:
        return captured_value(c, (int)op->detail, (int64_t)offset);
    case IS_DISTANCE:
        return (double)(at[2] - at[3]);
    default:
        return (double)at[meaning - IS_BATCH];
    }
}

static dual evaluate(const oracle *o, rapt_output output, const int64_t at[4], dual score) {
    const rapt_program *f = o->functions->program;
    dual values[RAPT_MAX_KEPT_OPERATIONS];
    values[0] = (dual){0};
    for (int i = 1; i <= f->outputs[output]; i++) {
        const rapt_operation *op = &f->operations[i];
        if (!(op->needed_by >> output & 1)) continue;
        int meaning = o->functions->meanings[i];
        const rapt_value *from = op->operands;
        const dual operands[] = {values[from[0]], values[from[1]], values[from[2]]};
        dual *v = &values[i];
        if (meaning == IS_SCORE) {
            *v = score;
        } else if (meaning >= IS_CONSTANT && meaning < UNKNOWN) {
            *v = (dual){input(o->w->c, op, meaning, operands[0].value, at), 0, 0};
        } else {
            *v = operate(meaning, operands);
        }
        if (op->kind != RAPT_KIND_FLOAT) continue;
        /* The language's floats are fp32, which decides where a rounded one falls. */
        if (v->slope == 0) v->value = (float)v->value;
        if (isfinite(v->value)) v->noise += 0x1p-23 * fabs(v->value);
    }
    return values[f->outputs[output]];
}

bool functions_keep(const oracle *o, const int64_t at[4]) {
    return !o->functions || evaluate(o, RAPT_KEEPS, at, (dual){0}).value != 0;
}

void functions_modify(const oracle *o, const int64_t at[4], double *score, double *derivative,
                      double *noise) {
    if (!o->functions) return;
    dual made = evaluate(o, RAPT_NEW_SCORE, at, (dual){*score, *derivative, *noise});
    *score = made.value;
    *derivative = made.slope;
    *noise = made.noise;
}
