/* Making, printing and evaluating the list of operations. */
#ifndef RAPT_CORE_FUNCTION_PROGRAM_H
#define RAPT_CORE_FUNCTION_PROGRAM_H

#include "core/error.h"
#include "core/function/list.h"
#include "rules/bounds.h"

/* build.c. Each returns an equal value if the list has one, and folds constants. */
rapt_value rapt_emit(rapt_program *f, rapt_opcode code, rapt_value a, rapt_value b, rapt_value c);
rapt_value rapt_emit_input(rapt_program *f, rapt_opcode code, rapt_kind kind, uint32_t detail);
rapt_value rapt_emit_int(rapt_program *f, int i);
rapt_value rapt_emit_float(rapt_program *f, float x);
rapt_value rapt_emit_as(rapt_program *f, rapt_kind kind, rapt_value a);
rapt_value rapt_emit_not(rapt_program *f, rapt_value a);
/* Clamps the indices. *bad gets whether that changed one, or the element does not fit an int. */
rapt_value rapt_emit_load(rapt_program *f, int tensor, const rapt_value indices[4],
                          rapt_value *bad);
rapt_value rapt_emit_dense_offset(rapt_program *f, rapt_value load);
bool rapt_is_word(const rapt_program *f, rapt_value a, uint32_t word);
/* Drops what no output needs. */
void rapt_program_trim(rapt_program *f);

/* parse.c. Adds one function, and gives its result and its faults. `used` gets a bit for each
 * tensor, and after those for each number, that the text names. */
rapt_status rapt_parse(rapt_program *f, const rapt_problem *p, bool is_mask, rapt_value *result,
                       rapt_value *faults, uint64_t *used);
bool rapt_is_free_name(const char *name);

/* derive.c */
rapt_value rapt_derive(rapt_program *f, rapt_value result, rapt_value by);

/* print.c. Null if there is no memory. */
char *rapt_program_print(const rapt_program *f);

/* evaluate.c. Nothing that these work out may depend on the score. */
uint32_t rapt_operation_at(const rapt_program *f, const rapt_operation *op,
                           const rapt_bindings *bound, rapt_point at, const uint32_t operands[3]);
uint32_t rapt_program_at(const rapt_program *f, const rapt_bindings *bound, rapt_output output,
                         rapt_point at);
rapt_bounds rapt_program_over(const rapt_program *f, const rapt_bindings *bound, rapt_output output,
                              const rapt_box *box);

RAPT_INLINE bool rapt_needs(const rapt_operation *op, rapt_output output) {
    return op->needed_by >> output & 1;
}

RAPT_INLINE const rapt_operation *rapt_output_of(const rapt_program *f, rapt_output output) {
    return &f->operations[f->outputs[output]];
}

RAPT_INLINE bool rapt_only_adds(const rapt_program *f) {
    return rapt_is_word(f, f->outputs[RAPT_DERIVATIVE], rapt_float_bits(1.0f));
}

RAPT_INLINE bool rapt_may_fault(const rapt_program *f) {
    return !rapt_is_word(f, f->outputs[RAPT_FAULTS], 0);
}

#endif
