/* One output of a program on the host: its value at one score, or its bounds over a box. */
#include "core/function/program.h"

static uint32_t input_at(const rapt_operation *op, const rapt_bindings *bound, rapt_point at) {
    switch (op->code) {
    case RAPT_OP_NUMBER:
        return bound->numbers[op->detail];
    case RAPT_OP_EXTENT:
        return (uint32_t)bound->tensors[op->detail / 4].extent[op->detail % 4];
    case RAPT_OP_STRIDE:
        return (uint32_t)bound->tensors[op->detail / 4].stride[op->detail % 4];
    case RAPT_OP_BATCH:
        return (uint32_t)at.batch;
    case RAPT_OP_HEAD:
        return (uint32_t)at.head;
    case RAPT_OP_QUERY:
        return (uint32_t)at.query;
    case RAPT_OP_KEY:
        return (uint32_t)at.key;
    case RAPT_OP_DISTANCE:
        return (uint32_t)(at.query - at.key);
    default:
        return op->detail;
    }
}

uint32_t rapt_operation_at(const rapt_program *f, const rapt_operation *op,
                           const rapt_bindings *bound, rapt_point at, const uint32_t operands[3]) {
    if (op->code < RAPT_OP_CONSTANT)
        return rapt_operate(op->code, operands[0], operands[1], operands[2]);
    if (op->code == RAPT_OP_LOAD)
        return rapt_fetch(bound->tensors[op->detail].data, f->types[op->detail], (int)operands[0]);
    if (op->code == RAPT_OP_MISFITS)
        return rapt_misfits(bound->tensors[op->detail].data, (int)operands[0]);
    return input_at(op, bound, at);
}

uint32_t rapt_program_at(const rapt_program *f, const rapt_bindings *bound, rapt_output output,
                         rapt_point at) {
    uint32_t values[RAPT_MAX_KEPT_OPERATIONS];
    values[0] = 0;
    for (int i = 1; i <= f->outputs[output]; i++) {
        const rapt_operation *op = &f->operations[i];
        if (!rapt_needs(op, output)) continue;
        const rapt_value *from = op->operands;
        const uint32_t operands[] = {values[from[0]], values[from[1]], values[from[2]]};
        values[i] = rapt_operation_at(f, op, bound, at, operands);
    }
    return values[f->outputs[output]];
}

rapt_bounds rapt_program_over(const rapt_program *f, const rapt_bindings *bound, rapt_output output,
                              const rapt_box *box) {
    /* Among the inputs only the distance falls as a coordinate rises. */
    const rapt_point nearest = {0, 0, box->first.query, box->last.key};
    const rapt_point furthest = {0, 0, box->last.query, box->first.key};
    rapt_bounds values[RAPT_MAX_KEPT_OPERATIONS];
    values[0] = rapt_between(0.0, 0.0);
    for (int i = 1; i <= f->outputs[output]; i++) {
        const rapt_operation *op = &f->operations[i];
        if (!rapt_needs(op, output)) continue;
        const rapt_value *from = op->operands, *at = op->indices;
        bool is_float = op->kind == RAPT_KIND_FLOAT, is_distance = op->code == RAPT_OP_DISTANCE;
        if (op->code < RAPT_OP_CONSTANT) {
            values[i] = rapt_bound(op->code, values[from[0]], values[from[1]], values[from[2]]);
        } else if (op->code == RAPT_OP_LOAD || op->code == RAPT_OP_MISFITS) {
            values[i] = rapt_bound_load(&bound->tensors[op->detail], f->types[op->detail],
                                        op->code == RAPT_OP_MISFITS, values[at[0]], values[at[1]],
                                        values[at[2]], values[at[3]], box);
        } else {
            uint32_t first = input_at(op, bound, is_distance ? nearest : box->first);
            uint32_t last = input_at(op, bound, is_distance ? furthest : box->last);
            values[i] = rapt_hull(rapt_bounds_of_word(first, is_float),
                                  rapt_bounds_of_word(last, is_float));
        }
    }
    return values[f->outputs[output]];
}
