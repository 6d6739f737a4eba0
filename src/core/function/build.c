/* Appends operations to a program, in their simplest form. */
#include "core/function/program.h"

#include <string.h>

#define KIND_OF(name, kind, value) RAPT_KIND_##kind,
static const uint8_t kinds[] = {RAPT_OPERATIONS(KIND_OF)};

static rapt_value append(rapt_program *f, rapt_operation op) {
    for (int i = 0; i < f->count; i++) {
        const rapt_operation *old = &f->operations[i];
        if (old->code == op.code && old->kind == op.kind && old->detail == op.detail &&
            !memcmp(old->operands, op.operands, sizeof op.operands) &&
            !memcmp(old->indices, op.indices, sizeof op.indices))
            return (rapt_value)i;
    }
    f->overflowed |= f->count == RAPT_MAX_OPERATIONS;
    if (f->overflowed) return 0;
    for (int n = 0; n < 3; n++) op.depends |= f->operations[op.operands[n]].depends;
    f->operations[f->count] = op;
    return (rapt_value)f->count++;
}

rapt_value rapt_emit_input(rapt_program *f, rapt_opcode code, rapt_kind kind, uint32_t detail) {
    static const uint8_t depends[] = {
        [RAPT_OP_SCORE] = RAPT_ON_SCORE, [RAPT_OP_BATCH] = RAPT_ON_BATCH,
        [RAPT_OP_HEAD] = RAPT_ON_HEAD,   [RAPT_OP_QUERY] = RAPT_ON_QUERY,
        [RAPT_OP_KEY] = RAPT_ON_KEY,     [RAPT_OP_DISTANCE] = RAPT_ON_DISTANCE};
    if (code == RAPT_OP_CONSTANT && kind != RAPT_KIND_FLOAT)
        kind = detail <= 1 ? RAPT_KIND_TRUTH : RAPT_KIND_INT;
    return append(f, (rapt_operation){code, kind, depends[code], .detail = detail});
}

rapt_value rapt_emit_int(rapt_program *f, int i) {
    return rapt_emit_input(f, RAPT_OP_CONSTANT, RAPT_KIND_INT, (uint32_t)i);
}

rapt_value rapt_emit_float(rapt_program *f, float x) {
    return rapt_emit_input(f, RAPT_OP_CONSTANT, RAPT_KIND_FLOAT, rapt_float_bits(x));
}

static bool is_constant(const rapt_program *f, rapt_value a) {
    return f->operations[a].code == RAPT_OP_CONSTANT;
}

bool rapt_is_word(const rapt_program *f, rapt_value a, uint32_t word) {
    return is_constant(f, a) && f->operations[a].detail == word;
}

static rapt_kind result_kind(const rapt_program *f, rapt_opcode code, rapt_value a, rapt_value b,
                             rapt_value c) {
    const rapt_operation *ops = f->operations;
    if (code == RAPT_OP_SELECT) return rapt_max(ops[b].kind, ops[c].kind);
    bool bitwise = code == RAPT_OP_AND || code == RAPT_OP_OR || code == RAPT_OP_XOR;
    return bitwise ? rapt_max(ops[a].kind, ops[b].kind) : kinds[code];
}

enum { NOTHING_SIMPLER = -1 };

/* Identities that hold for every operand. */
static int simplified(rapt_program *f, rapt_opcode code, rapt_value a, rapt_value b, rapt_value c) {
    const uint32_t one = rapt_float_bits(1.0f);
    const rapt_operation *ops = f->operations;
    bool truths = result_kind(f, code, a, b, c) == RAPT_KIND_TRUTH;
    switch (code) {
    case RAPT_OP_SELECT:
        if (is_constant(f, a)) return ops[a].detail ? b : c;
        return b == c ? b : NOTHING_SIMPLER;
    case RAPT_OP_AND:
        if (!a || !b) return 0;
        if (truths && is_constant(f, a)) return b;
        return truths && is_constant(f, b) ? a : NOTHING_SIMPLER;
    case RAPT_OP_OR:
    case RAPT_OP_ADD:
        return !a ? b : !b ? a : NOTHING_SIMPLER;
    case RAPT_OP_MULTIPLY:
        return !a || !b ? 0 : NOTHING_SIMPLER;
    case RAPT_OP_F_MULTIPLY:
        return rapt_is_word(f, a, one) ? b : rapt_is_word(f, b, one) ? a : NOTHING_SIMPLER;
    case RAPT_OP_F_CHAIN:
        if (!is_constant(f, a)) return rapt_is_word(f, b, one) ? a : NOTHING_SIMPLER;
        return rapt_bits_float(ops[a].detail) == 0.0f ? a
                                                      : rapt_emit(f, RAPT_OP_F_MULTIPLY, a, b, 0);
    default:
        return NOTHING_SIMPLER;
    }
}

/* Forms that cost less for each score. Only arithmetic on the score may round differently. */
static int cheaper(rapt_program *f, rapt_opcode code, rapt_value a, rapt_value b) {
    const rapt_operation x = f->operations[a], y = f->operations[b];
    bool on_score = (x.depends | y.depends) & RAPT_ON_SCORE;
    if (code == RAPT_OP_SUBTRACT && x.code == RAPT_OP_QUERY && y.code == RAPT_OP_KEY)
        return rapt_emit_input(f, RAPT_OP_DISTANCE, RAPT_KIND_INT, 0);
    if (code == RAPT_OP_SUBTRACT && x.code == RAPT_OP_KEY && y.code == RAPT_OP_QUERY)
        return rapt_emit(f, code, 0, rapt_emit(f, code, b, a, 0), 0);
    if (code == RAPT_OP_F_DIVIDE && on_score && !(y.depends & RAPT_ON_SCORE)) {
        rapt_value inverse = rapt_emit(f, code, rapt_emit_float(f, 1.0f), b, 0);
        return rapt_emit(f, RAPT_OP_F_MULTIPLY, a, inverse, 0);
    }
    if (code == RAPT_OP_F_NEGATE && x.code == RAPT_OP_F_MULTIPLY) {
        rapt_value negated = rapt_emit(f, code, x.operands[0], 0, 0);
        return rapt_emit(f, RAPT_OP_F_MULTIPLY, negated, x.operands[1], 0);
    }
    if (code == RAPT_OP_F_ADD && on_score && y.code == RAPT_OP_F_MULTIPLY)
        return rapt_emit(f, RAPT_OP_F_MULTIPLY_ADD, y.operands[0], y.operands[1], a);
    return NOTHING_SIMPLER;
}

rapt_value rapt_emit(rapt_program *f, rapt_opcode code, rapt_value a, rapt_value b, rapt_value c) {
    if (f->overflowed) return 0;
    const rapt_operation *ops = f->operations;
    rapt_kind kind = result_kind(f, code, a, b, c);
    if (is_constant(f, a) && is_constant(f, b) && is_constant(f, c)) {
        uint32_t word = rapt_operate(code, ops[a].detail, ops[b].detail, ops[c].detail);
        return rapt_emit_input(f, RAPT_OP_CONSTANT, kind, word);
    }
    int simpler = simplified(f, code, a, b, c);
    if (simpler == NOTHING_SIMPLER) simpler = cheaper(f, code, a, b);
    if (simpler != NOTHING_SIMPLER) return (rapt_value)simpler;
    return append(f, (rapt_operation){code, kind, .operands = {a, b, c}});
}

rapt_value rapt_emit_not(rapt_program *f, rapt_value a) {
    if (f->operations[a].kind != RAPT_KIND_FLOAT) return rapt_emit(f, RAPT_OP_EQUAL, a, 0, 0);
    return rapt_emit(f, RAPT_OP_F_EQUAL, a, rapt_emit_float(f, 0.0f), 0);
}

rapt_value rapt_emit_as(rapt_program *f, rapt_kind kind, rapt_value a) {
    rapt_kind own = f->operations[a].kind;
    if (own == kind) return a;
    if (kind == RAPT_KIND_TRUTH) return rapt_emit_not(f, rapt_emit_not(f, a));
    if (kind == RAPT_KIND_FLOAT) return rapt_emit(f, RAPT_OP_TO_FLOAT, a, 0, 0);
    return own == RAPT_KIND_FLOAT ? rapt_emit(f, RAPT_OP_TO_INT, a, 0, 0) : a;
}

static rapt_value of_axis(rapt_program *f, rapt_opcode code, int tensor, int axis) {
    return rapt_emit_input(f, code, RAPT_KIND_INT, (uint32_t)(4 * tensor + axis));
}

static rapt_value clamped(rapt_program *f, int tensor, int axis, rapt_value index) {
    rapt_value extent = of_axis(f, RAPT_OP_EXTENT, tensor, axis);
    rapt_value last = rapt_emit(f, RAPT_OP_SUBTRACT, extent, rapt_emit_int(f, 1), 0);
    return rapt_emit(f, RAPT_OP_MIN, rapt_emit(f, RAPT_OP_MAX, index, 0, 0), last, 0);
}

rapt_value rapt_emit_load(rapt_program *f, int tensor, const rapt_value indices[4],
                          rapt_value *bad) {
    rapt_type type = f->types[tensor];
    rapt_operation load = {RAPT_OP_LOAD, .detail = (uint32_t)tensor};
    *bad = 0;
    for (int axis = 0; axis < f->axes[tensor]; axis++) {
        rapt_value index = load.indices[axis] = indices[axis];
        rapt_value step = rapt_emit(f, RAPT_OP_MULTIPLY, clamped(f, tensor, axis, index),
                                    of_axis(f, RAPT_OP_STRIDE, tensor, axis), 0);
        load.operands[0] = rapt_emit(f, RAPT_OP_ADD, load.operands[0], step, 0);
        rapt_value extent = of_axis(f, RAPT_OP_EXTENT, tensor, axis);
        rapt_value outside = rapt_emit(f, RAPT_OP_OR, rapt_emit(f, RAPT_OP_LESS, index, 0, 0),
                                       rapt_emit(f, RAPT_OP_AT_MOST, extent, index, 0), 0);
        *bad = rapt_emit(f, RAPT_OP_OR, *bad, outside, 0);
    }
    if (type == RAPT_I64) {
        rapt_operation test = load;
        test.code = RAPT_OP_MISFITS;
        *bad = rapt_emit(f, RAPT_OP_OR, *bad, append(f, test), 0);
    }
    if (type != RAPT_BOOL) load.kind = rapt_is_float(type) ? RAPT_KIND_FLOAT : RAPT_KIND_INT;
    return append(f, load);
}

rapt_value rapt_emit_dense_offset(rapt_program *f, rapt_value load) {
    int tensor = (int)f->operations[load].detail;
    rapt_value offset = 0;
    for (int axis = 0; axis < f->axes[tensor]; axis++) {
        offset =
            rapt_emit(f, RAPT_OP_MULTIPLY, offset, of_axis(f, RAPT_OP_EXTENT, tensor, axis), 0);
        rapt_value index = clamped(f, tensor, axis, f->operations[load].indices[axis]);
        offset = rapt_emit(f, RAPT_OP_ADD, offset, index, 0);
    }
    return offset;
}

void rapt_program_trim(rapt_program *f) {
    rapt_operation *ops = f->operations;
    ops[0].needed_by = UINT8_MAX;
    for (int n = 0; n < RAPT_SCATTERS; n++) ops[f->outputs[n]].needed_by |= 1 << n;
    for (rapt_scatter *s = f->scatters; s < f->scatters + f->scatter_count; s++) {
        ops[s->offset].needed_by |= 1 << RAPT_SCATTERS;
        ops[s->partial].needed_by |= 1 << RAPT_SCATTERS;
    }
    for (int i = f->count - 1; i > 0; i--) {
        for (int n = 0; n < 3; n++) ops[ops[i].operands[n]].needed_by |= ops[i].needed_by;
        for (int n = 0; n < 4; n++) ops[ops[i].indices[n]].needed_by |= ops[i].needed_by;
    }
    rapt_value moved[RAPT_MAX_OPERATIONS] = {0};
    int kept = 0;
    for (int i = 0; i < f->count; i++) {
        if (!ops[i].needed_by) continue;
        rapt_operation *op = &ops[moved[i] = (rapt_value)kept++];
        *op = ops[i];
        for (int n = 0; n < 3; n++) op->operands[n] = moved[op->operands[n]];
        for (int n = 0; n < 4; n++) op->indices[n] = moved[op->indices[n]];
    }
    f->count = kept;
    f->overflowed |= kept > RAPT_MAX_KEPT_OPERATIONS;
    for (int n = 0; n < RAPT_SCATTERS; n++) f->outputs[n] = moved[f->outputs[n]];
    for (rapt_scatter *s = f->scatters; s < f->scatters + f->scatter_count; s++)
        *s = (rapt_scatter){s->tensor, moved[s->offset], moved[s->partial]};
}
