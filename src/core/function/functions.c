#include "core/function/functions.h"

#include "core/function/tokens.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* What a plan owns. It keeps copies of all that a run must repeat. */
typedef struct compiled {
    rapt_functions functions; /* first, so that the two pointers convert */
    rapt_program program;
    char *score_mod, *mask_mod;
    char tensor_names[RAPT_MAX_CAPTURED][RAPT_MAX_NAME_BYTES + 1];
    char number_names[RAPT_MAX_NUMBERS][RAPT_MAX_NAME_BYTES + 1];
    rapt_type number_types[RAPT_MAX_NUMBERS], gradient_types[RAPT_MAX_CAPTURED];
} compiled;

static rapt_type gradient_type(const rapt_problem *p, int tensor) {
    return p->d_captured ? p->d_captured[tensor].type : RAPT_ABSENT;
}

static void bind(const rapt_problem *p, const rapt_program *program, rapt_functions *to) {
    *to = (rapt_functions){.program = program};
    for (int i = 0; i < p->captured_count; i++) {
        const rapt_captured *t = &p->captured[i];
        rapt_bound_tensor *bound = &to->bindings.tensors[i];
        bound->data = t->data;
        to->gradient_elements[i] = gradient_type(p, i) != RAPT_ABSENT;
        for (int axis = 0; axis < 4; axis++) {
            bound->extent[axis] = axis < t->axes ? (int)t->extent[axis] : 1;
            bound->stride[axis] = bound->extent[axis] > 1 ? (int)t->stride[axis] : 0;
            to->gradient_elements[i] *= bound->extent[axis];
        }
    }
    for (int i = 0; i < p->number_count; i++) {
        const rapt_number *n = &p->numbers[i];
        to->bindings.numbers[i] =
            n->type == RAPT_F32 ? rapt_float_bits((float)n->value) : (uint32_t)(int32_t)n->value;
    }
}

static rapt_status add_scatters(const rapt_problem *p, rapt_program *f) {
    const rapt_value result = f->outputs[RAPT_NEW_SCORE];
    for (rapt_value i = 0; i <= result; i++) {
        int tensor = (int)f->operations[i].detail;
        if (f->operations[i].code != RAPT_OP_LOAD || !gradient_type(p, tensor)) continue;
        rapt_value partial = rapt_derive(f, result, i);
        if (rapt_is_word(f, partial, 0)) continue;
        RAPT_REQUIRE(f->scatter_count < RAPT_MAX_SCATTERS,
                     "score_mod reads over %d elements whose gradients are wanted",
                     RAPT_MAX_SCATTERS);
        f->scatters[f->scatter_count++] =
            (rapt_scatter){tensor, rapt_emit_dense_offset(f, i), partial};
    }
    return RAPT_OK;
}

static rapt_status compile(const rapt_problem *p, rapt_program *f) {
    for (int i = 0; i < p->captured_count; i++) {
        f->types[i] = p->captured[i].type;
        f->axes[i] = p->captured[i].axes;
    }
    rapt_emit_int(f, 0);
    rapt_value *outputs = f->outputs, score_faults = 0, mask_faults = 0;
    rapt_value score = rapt_emit_input(f, RAPT_OP_SCORE, RAPT_KIND_FLOAT, 0);
    outputs[RAPT_NEW_SCORE] = score;
    outputs[RAPT_KEEPS] = rapt_emit_int(f, 1);
    uint64_t used = 0;
    if (p->score_mod)
        RAPT_TRY(rapt_parse(f, p, false, &outputs[RAPT_NEW_SCORE], &score_faults, &used));
    if (p->mask_mod) RAPT_TRY(rapt_parse(f, p, true, &outputs[RAPT_KEEPS], &mask_faults, &used));
    for (int i = 0; i < p->captured_count; i++) {
        RAPT_REQUIRE(used >> i & 1, "no function reads the captured \"%s\"", p->captured[i].name);
    }
    for (int i = 0; i < p->number_count; i++) {
        RAPT_REQUIRE(used >> (RAPT_MAX_CAPTURED + i) & 1, "no function reads the captured \"%s\"",
                     p->numbers[i].name);
    }
    score_faults = rapt_emit(f, RAPT_OP_SELECT, outputs[RAPT_KEEPS], score_faults, 0);
    outputs[RAPT_FAULTS] = rapt_emit(f, RAPT_OP_OR, mask_faults, score_faults, 0);
    outputs[RAPT_DERIVATIVE] = rapt_derive(f, outputs[RAPT_NEW_SCORE], score);
    RAPT_TRY(add_scatters(p, f));
    rapt_program_trim(f);
    RAPT_REQUIRE(!f->overflowed,
                 "the functions are too long: with their derivatives they need over %d operations",
                 RAPT_MAX_KEPT_OPERATIONS);
    return RAPT_OK;
}

rapt_status rapt_functions_make(rapt_problem *p) {
    if (!p->score_mod && !p->mask_mod) return RAPT_OK;
    compiled *c = calloc(1, sizeof *c);
    if (!c) return rapt_fail(RAPT_OUT_OF_MEMORY, "no memory to compile a function");
    p->functions = &c->functions;
    rapt_status status = compile(p, &c->program);
    if (status == RAPT_OK) {
        c->program.printed = rapt_program_print(&c->program);
        c->score_mod = strdup(p->score_mod ? p->score_mod : "");
        c->mask_mod = strdup(p->mask_mod ? p->mask_mod : "");
        if (!c->program.printed || !c->score_mod || !c->mask_mod)
            status = rapt_fail(RAPT_OUT_OF_MEMORY, "no memory to compile a function");
    }
    if (status != RAPT_OK) {
        rapt_functions_free(p);
        p->functions = NULL;
        return status;
    }
    bind(p, &c->program, &c->functions);
    for (int i = 0; i < p->captured_count; i++) {
        strcpy(c->tensor_names[i], p->captured[i].name);
        c->gradient_types[i] = gradient_type(p, i);
    }
    for (int i = 0; i < p->number_count; i++) {
        strcpy(c->number_names[i], p->numbers[i].name);
        c->number_types[i] = p->numbers[i].type;
    }
    return RAPT_OK;
}

const rapt_program *rapt_program_of(const rapt_problem *p) {
    return p->functions->program;
}

void rapt_functions_free(const rapt_problem *p) {
    compiled *c = (compiled *)p->functions;
    if (!c) return;
    free(c->program.printed);
    free(c->score_mod);
    free(c->mask_mod);
    free(c);
}

rapt_status rapt_functions_bind(const rapt_problem *planned, rapt_problem *p,
                                rapt_functions *bound) {
    const compiled *c = (const compiled *)planned->functions;
    if (!c) return RAPT_OK;
    RAPT_REQUIRE(!p->score_mod || !strcmp(p->score_mod, c->score_mod),
                 "score_mod is not the text that the plan was made with");
    RAPT_REQUIRE(!p->mask_mod || !strcmp(p->mask_mod, c->mask_mod),
                 "mask_mod is not the text that the plan was made with");
    bind(p, &c->program, bound);
    for (int i = 0; i < p->captured_count; i++) {
        const rapt_captured *t = &p->captured[i];
        RAPT_REQUIRE(
            !strcmp(t->name, c->tensor_names[i]) && t->type == c->program.types[i] &&
                t->axes == c->program.axes[i] && gradient_type(p, i) == c->gradient_types[i],
            "captured[%d] differs from the plan's \"%s\" in its name, its type, its number "
            "of axes or its gradient's type",
            i, c->tensor_names[i]);
        RAPT_REQUIRE(bound->gradient_elements[i] <= c->functions.gradient_elements[i],
                     "\"%s\" has %" PRId64 " elements, but the plan has room for the gradient of "
                     "%" PRId64,
                     t->name, bound->gradient_elements[i], c->functions.gradient_elements[i]);
    }
    for (int i = 0; i < p->number_count; i++) {
        RAPT_REQUIRE(!strcmp(p->numbers[i].name, c->number_names[i]) &&
                         p->numbers[i].type == c->number_types[i],
                     "numbers[%d] differs from the plan's \"%s\" in its name or its type", i,
                     c->number_names[i]);
    }
    p->functions = bound;
    return RAPT_OK;
}

int64_t rapt_gradient_doubles(const rapt_problem *p) {
    int64_t total = 0;
    for (int i = 0; p->functions && i < RAPT_MAX_CAPTURED; i++)
        total += p->functions->gradient_elements[i];
    return total;
}

bool rapt_mask_mod_keeps(const rapt_problem *p, rapt_point at) {
    const rapt_functions *own = p->functions;
    return !p->mask_mod || rapt_program_at(own->program, &own->bindings, RAPT_KEEPS, at);
}

rapt_status rapt_bad_read(const rapt_problem *p, rapt_point at) {
    const rapt_functions *own = p->functions;
    uint32_t faults = rapt_program_at(own->program, &own->bindings, RAPT_FAULTS, at);
    char place[96];
    snprintf(place, sizeof place, "b = %d, h = %d, q_idx = %d and kv_idx = %d", at.batch, at.head,
             at.query, at.key);
    int first = __builtin_ctz(faults | 1U << RAPT_OVERFLOW_BIT);
    RAPT_REQUIRE(first != RAPT_OVERFLOW_BIT, "at %s, a function's int needs over 32 bits", place);
    const rapt_captured *t = &p->captured[first];
    return rapt_fail(RAPT_INVALID_ARGUMENT, "at %s, a function reads outside \"%s\"%s", place,
                     t->name,
                     t->type == RAPT_I64 ? ", or reads a value there that needs over 32 bits" : "");
}
