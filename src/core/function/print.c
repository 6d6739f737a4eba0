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

static void print_value(FILE *to, const rapt_program *f, const rapt_operation *op) {
    const rapt_value *from = op->operands;
    if (op->code == RAPT_OP_TANH && op->depends & RAPT_ON_SCORE) {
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

static void print_scatters(FILE *to, const rapt_program *f) {
    print_start(to, f,
                "rapt_share rapt_share_of(int n, const rapt_bindings *bound, rapt_point at, "
                "float score)",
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
                "float score)",
                1U << RAPT_NEW_SCORE | 1U << RAPT_DERIVATIVE, false);
    fprintf(to, "    return rapt_modified_to(v%d, v%d);\n}\n", f->outputs[RAPT_NEW_SCORE],
            f->outputs[RAPT_DERIVATIVE]);
    print_test(to, f, "keeps", RAPT_KEEPS);
    print_test(to, f, "faults", RAPT_FAULTS);
    print_scatters(to, f);
    if (fclose(to) == 0) return text;
    free(text);
    return NULL;
}
