/* Prints a program as the functions that rules/function.h describes. All that it prints is its own
 * words and numbers: no name or other text of the user's. */
#include "core/function/program.h"

#include <stdio.h>
#include <stdlib.h>

#define NAME_OF(name, kind, value) #name,
static const char *const names[] = {RAPT_OPERATIONS(NAME_OF) "CONSTANT",
                                    "NUMBER",
                                    "EXTENT",
                                    "STRIDE",
                                    "LOAD",
                                    "MISFITS",
                                    "SCORE",
                                    "BATCH",
                                    "HEAD",
                                    "QUERY",
                                    "KEY",
                                    "DISTANCE"};
_Static_assert(sizeof names / sizeof *names == RAPT_OP_DISTANCE + 1, "each code has a name");

const char *rapt_opcode_name(int code) {
    return names[code];
}

static const char *coordinate(const rapt_operation *op) {
    static const char *const members[] = {"batch", "head", "query", "key"};
    return members[op->code - RAPT_OP_BATCH];
}

/* Of an input that is the same for every score. */
static void print_setting(FILE *to, const rapt_operation *op) {
    if (op->code == RAPT_OP_CONSTANT) {
        fprintf(to, "0x%xU", op->detail);
    } else if (op->code == RAPT_OP_NUMBER) {
        fprintf(to, "bound->numbers[%u]", op->detail);
    } else {
        fprintf(to, "(uint32_t)bound->tensors[%u].%s[%u]", op->detail / 4,
                op->code == RAPT_OP_EXTENT ? "extent" : "stride", op->detail % 4);
    }
}

/* An int that is the distance, its negative or its size, as a float. A kernel has that for one
 * addition. Null for any other int. */
static const char *as_distance(const rapt_program *f, rapt_value value) {
    const rapt_operation *op = &f->operations[value];
    if (op->code == RAPT_OP_DISTANCE) return "distance";
    if (op->code == RAPT_OP_ABS && as_distance(f, op->operands[0])) return "rapt_abs(distance)";
    bool negates = op->code == RAPT_OP_SUBTRACT && !op->operands[0];
    return negates && f->operations[op->operands[1]].code == RAPT_OP_DISTANCE ? "0.0f - distance"
                                                                              : NULL;
}

static void print_value(FILE *to, const rapt_program *f, const rapt_operation *op) {
    const rapt_value *from = op->operands;
    bool scores_alone = !rapt_needs(op, RAPT_KEEPS) && !rapt_needs(op, RAPT_FAULTS);
    if (op->code == RAPT_OP_TO_FLOAT && scores_alone && as_distance(f, from[0])) {
        fprintf(to, "rapt_float_bits(%s)", as_distance(f, from[0]));
    } else if (op->code == RAPT_OP_TANH && op->depends & RAPT_ON_SCORE) {
        fprintf(to, "rapt_float_bits(RAPT_HOOK_TANH(rapt_bits_float(v%d)))", from[0]);
    } else if (op->code < RAPT_OP_CONSTANT) {
        fprintf(to, "rapt_op_%s(v%d, v%d, v%d)", names[op->code], from[0], from[1], from[2]);
    } else if (op->code < RAPT_OP_LOAD) {
        print_setting(to, op);
    } else if (op->code == RAPT_OP_LOAD) {
        fprintf(to, "rapt_fetch(bound->tensors[%u].data, %d, (int)v%d)", op->detail,
                (int)f->types[op->detail], from[0]);
    } else if (op->code == RAPT_OP_MISFITS) {
        fprintf(to, "rapt_misfits(bound->tensors[%u].data, (int)v%d)", op->detail, from[0]);
    } else if (op->code == RAPT_OP_SCORE) {
        fputs("rapt_float_bits(score)", to);
    } else if (op->code == RAPT_OP_DISTANCE) {
        fputs("(uint32_t)(at.query - at.key)", to);
    } else {
        fprintf(to, "(uint32_t)at.%s", coordinate(op));
    }
}

static void print_bounds(FILE *to, const rapt_program *f, const rapt_operation *op) {
    const rapt_value *from = op->operands, *at = op->indices;
    if (op->code < RAPT_OP_CONSTANT) {
        fprintf(to, "rapt_bound(RAPT_OP_%s, v%d, v%d, v%d)", names[op->code], from[0], from[1],
                from[2]);
    } else if (op->code < RAPT_OP_LOAD) {
        fputs("rapt_bounds_of_word(", to);
        print_setting(to, op);
        fprintf(to, ", %d)", op->kind == RAPT_KIND_FLOAT);
    } else if (op->code <= RAPT_OP_MISFITS) {
        fprintf(to, "rapt_bound_load(&bound->tensors[%u], %d, %d, v%d, v%d, v%d, v%d, box)",
                op->detail, (int)f->types[op->detail], op->code == RAPT_OP_MISFITS, at[0], at[1],
                at[2], at[3]);
    } else if (op->code == RAPT_OP_DISTANCE) {
        fputs("rapt_between(box->first.query - box->last.key, box->last.query - box->first.key)",
              to);
    } else {
        fprintf(to, "rapt_between(box->first.%s, box->last.%s)", coordinate(op), coordinate(op));
    }
}

/* Starts a function, and works out what the outputs in `wanted` need. */
static void print_start(FILE *to, const rapt_program *f, const char *head, unsigned wanted,
                        bool bounds) {
    fprintf(to, "RAPT_INLINE %s {\n", head);
    for (int i = 0; i < f->count; i++) {
        if (!(f->operations[i].needed_by & wanted)) continue;
        fprintf(to, "    const %s v%d = ", bounds ? "rapt_bounds" : "uint32_t", i);
        (bounds ? print_bounds : print_value)(to, f, &f->operations[i]);
        fputs(";\n", to);
    }
}

static void print_test(FILE *to, const rapt_program *f, const char *name, rapt_output output) {
    char head[128];
    snprintf(head, sizeof head, "uint32_t rapt_%s_at(const rapt_bindings *bound, rapt_point at)",
             name);
    print_start(to, f, head, 1U << output, false);
    fprintf(to, "    return v%d;\n}\n", f->outputs[output]);
    snprintf(head, sizeof head,
             "rapt_bounds rapt_%s_over(const rapt_bindings *bound, const rapt_box *box)", name);
    print_start(to, f, head, 1U << output, true);
    fprintf(to, "    return v%d;\n}\n", f->outputs[output]);
}

static bool varies_alone(const rapt_operation *op, int side) {
    return (op->depends & (RAPT_ON_QUERY | RAPT_ON_KEY | RAPT_ON_DISTANCE)) == side;
}

/* Marks the mask's terms of one side (rules/function.h): the last values that vary with it alone,
 * if they took a read or a division. */
static void find_terms(const rapt_program *f, int side, bool is_term[RAPT_MAX_OPERATIONS]) {
    bool costly[RAPT_MAX_OPERATIONS] = {0};
    for (int i = 0; i < f->count; i++) {
        const rapt_operation *op = &f->operations[i];
        if (!rapt_needs(op, RAPT_KEEPS)) continue;
        bool alone = varies_alone(op, side);
        costly[i] = alone && (op->code == RAPT_OP_LOAD ||
                              (op->code >= RAPT_OP_QUOTIENT && op->code <= RAPT_OP_FLOOR_MOD));
        for (int n = 0; n < 3; n++) {
            if (!costly[op->operands[n]]) continue;
            costly[i] |= alone;
            is_term[op->operands[n]] |= !alone;
        }
    }
    is_term[f->outputs[RAPT_KEEPS]] |= costly[f->outputs[RAPT_KEEPS]];
}

static void print_terms(FILE *to, const rapt_program *f, const char *name, int side) {
    bool is_term[RAPT_MAX_OPERATIONS] = {0};
    find_terms(f, side, is_term);
    char head[128];
    snprintf(head, sizeof head,
             "rapt_terms rapt_%s_terms(const rapt_bindings *bound, rapt_point at)", name);
    print_start(to, f, head, 1U << RAPT_KEEPS, false);
    fputs("    rapt_terms terms = {0, {0}};\n", to);
    for (int i = 0, count = 0; i < f->count; i++) {
        is_term[i] &= count < RAPT_MOST_TERMS;
        if (is_term[i]) fprintf(to, "    terms.of[%d] = v%d, terms.count++;\n", count++, i);
    }
    fprintf(to,
            "    return terms;\n}\nRAPT_INLINE uint32_t rapt_keeps_with_%s(const rapt_bindings "
            "*bound, rapt_point at, rapt_terms terms) {\n",
            name);
    for (int i = 0, count = 0; i < f->count; i++) {
        if (!rapt_needs(&f->operations[i], RAPT_KEEPS)) continue;
        fprintf(to, "    const uint32_t v%d = ", i);
        if (is_term[i]) fprintf(to, "terms.of[%d]", count++);
        if (!is_term[i]) print_value(to, f, &f->operations[i]);
        fputs(";\n", to);
    }
    fprintf(to, "    return v%d;\n}\n", f->outputs[RAPT_KEEPS]);
}

static void print_scatters(FILE *to, const rapt_program *f) {
    print_start(to, f,
                "rapt_share rapt_share_of(int n, const rapt_bindings *bound, rapt_point at, "
                "float score, float distance)",
                1U << RAPT_SCATTERS, false);
    fputs("    rapt_share share = {0, 0, 0, 0.0f};\n", to);
    for (int n = 0; n < f->scatter_count; n++) {
        const rapt_scatter *s = &f->scatters[n];
        fprintf(to, "    if (n == %d) share = rapt_share_in(%d, %d, v%d, v%d);\n", n, s->tensor,
                f->operations[s->offset].depends, s->offset, s->partial);
    }
    fputs("    return share;\n}\n", to);
}

char *rapt_program_print(const rapt_program *f) {
    char *text = NULL;
    size_t size = 0;
    FILE *to = open_memstream(&text, &size);
    if (!to) return NULL;
    fprintf(to, "#define RAPT_ONLY_ADDS %d\n", rapt_only_adds(f));
    fprintf(to, "#define RAPT_HAS_MASK_MOD %d\n", !rapt_is_word(f, f->outputs[RAPT_KEEPS], 1));
    fprintf(to, "#define RAPT_SHARE_COUNT %d\n", f->scatter_count);
    print_start(to, f,
                "rapt_modified rapt_score_mod(const rapt_bindings *bound, rapt_point at, "
                "float score, float distance)",
                1U << RAPT_NEW_SCORE | 1U << RAPT_DERIVATIVE, false);
    fprintf(to, "    return rapt_modified_to(v%d, v%d);\n}\n", f->outputs[RAPT_NEW_SCORE],
            f->outputs[RAPT_DERIVATIVE]);
    print_test(to, f, "keeps", RAPT_KEEPS);
    print_test(to, f, "faults", RAPT_FAULTS);
    print_terms(to, f, "query", RAPT_ON_QUERY);
    print_terms(to, f, "key", RAPT_ON_KEY);
    print_scatters(to, f);
    if (fclose(to) == 0) return text;
    free(text);
    return NULL;
}
