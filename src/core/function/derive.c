/* Derivatives, carried forward through the list. Unlike a backward sweep, that lets no NaN in from
 * a branch that was not taken. Where there is no derivative, it takes PyTorch's. */
#include "core/function/program.h"

#define EMIT(code, a, b) rapt_emit(f, RAPT_OP_##code, a, b, 0)
#define SELECT(condition, a, b) rapt_emit(f, RAPT_OP_SELECT, condition, a, b)
#define REAL(x) rapt_emit_float(f, x)

/* Here value 0 stands for a derivative that is zero whatever it is multiplied by. So does a zero
 * that was `chosen`, as by a clamp, which takes a test for each score. */
static rapt_value times(rapt_program *f, bool chosen, rapt_value tangent, rapt_value factor) {
    return tangent ? rapt_emit(f, chosen ? RAPT_OP_F_CHAIN : RAPT_OP_F_MULTIPLY, tangent, factor, 0)
                   : 0;
}

static bool chooses(rapt_opcode code) {
    return code == RAPT_OP_SELECT || code == RAPT_OP_F_MIN || code == RAPT_OP_F_MAX ||
           code == RAPT_OP_F_ABS;
}

static rapt_value plus(rapt_program *f, rapt_value a, rapt_value b) {
    return !a ? b : !b ? a : EMIT(F_ADD, a, b);
}

static rapt_value choose(rapt_program *f, rapt_value condition, rapt_value a, rapt_value b) {
    return SELECT(condition, a ? a : REAL(0.0f), b ? b : REAL(0.0f));
}

/* The derivative of a function of x alone, whose value is y. */
static rapt_value slope(rapt_program *f, rapt_opcode code, rapt_value x, rapt_value y) {
    switch (code) {
    case RAPT_OP_F_NEGATE:
        return REAL(-1.0f);
    case RAPT_OP_F_ABS:
        return SELECT(EMIT(F_LESS, REAL(0.0f), x), REAL(1.0f),
                      SELECT(EMIT(F_LESS, x, REAL(0.0f)), REAL(-1.0f), REAL(0.0f)));
    case RAPT_OP_SQRT:
        return EMIT(F_DIVIDE, REAL(0.5f), y);
    case RAPT_OP_EXP2:
        return EMIT(F_MULTIPLY, y, REAL(RAPT_LN2));
    case RAPT_OP_LOG:
        return EMIT(F_DIVIDE, REAL(1.0f), x);
    case RAPT_OP_LOG2:
        return EMIT(F_DIVIDE, REAL(RAPT_LOG2E), x);
    case RAPT_OP_TANH:
        return EMIT(F_ADD, REAL(1.0f), EMIT(F_MULTIPLY, EMIT(F_NEGATE, y, 0), y));
    case RAPT_OP_SIGMOID:
        return EMIT(F_MULTIPLY, y, EMIT(F_ADD, REAL(1.0f), EMIT(F_NEGATE, y, 0)));
    case RAPT_OP_SIN:
        return EMIT(COS, x, 0);
    case RAPT_OP_COS:
        return EMIT(F_NEGATE, EMIT(SIN, x, 0), 0);
    default:
        return 0;
    }
}

static rapt_value tangent_of(rapt_program *f, rapt_value y, const rapt_value *tangents,
                             bool chosen) {
    const rapt_operation op = f->operations[y];
    rapt_value a = op.operands[0], b = op.operands[1];
    rapt_value da = tangents[a], db = tangents[b], dc = tangents[op.operands[2]];
    if (op.kind != RAPT_KIND_FLOAT || !(da || db || dc)) return 0;
    switch (op.code) {
    case RAPT_OP_SELECT:
        return choose(f, a, db, dc);
    case RAPT_OP_F_ADD:
        return plus(f, da, db);
    case RAPT_OP_F_MULTIPLY:
    case RAPT_OP_F_MULTIPLY_ADD:
        return plus(f, plus(f, times(f, chosen, da, b), times(f, chosen, db, a)), dc);
    case RAPT_OP_F_DIVIDE:
        return times(f, chosen, plus(f, da, times(f, chosen, db, EMIT(F_NEGATE, y, 0))),
                     EMIT(F_DIVIDE, REAL(1.0f), b));
    case RAPT_OP_F_MIN:
    case RAPT_OP_F_MAX:
        return choose(f, EMIT(F_EQUAL, a, b), times(f, chosen, plus(f, da, db), REAL(0.5f)),
                      choose(f, EMIT(F_EQUAL, a, y), da, db));
    default: {
        rapt_value factor = slope(f, op.code, a, y);
        return factor ? times(f, chosen, da, factor) : 0;
    }
    }
}

rapt_value rapt_derive(rapt_program *f, rapt_value result, rapt_value by) {
    bool feeds[RAPT_MAX_OPERATIONS] = {0};
    feeds[result] = true;
    for (int i = result; i > by; i--) {
        for (int n = 0; n < 3; n++) feeds[f->operations[i].operands[n]] |= feeds[i];
    }
    rapt_value tangents[RAPT_MAX_OPERATIONS] = {0};
    bool chosen[RAPT_MAX_OPERATIONS] = {0};
    tangents[by] = REAL(1.0f);
    for (int i = by + 1; i <= result; i++) {
        if (!feeds[i]) continue;
        for (int n = 0; n < 3; n++) chosen[i] |= chosen[f->operations[i].operands[n]];
        tangents[i] = tangent_of(f, (rapt_value)i, tangents, chosen[i]);
        chosen[i] = tangents[i] && (chosen[i] || chooses(f->operations[i].code));
    }
    return tangents[result] ? tangents[result] : REAL(0.0f);
}
