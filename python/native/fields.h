/* Every argument that Python can name, and the field of the call that it fills. */
#ifndef RAPT_NATIVE_FIELDS_H
#define RAPT_NATIVE_FIELDS_H

#include "core/fields.h"
#include "native.h"

typedef enum field_kind {
    /* Arrays. */
    TENSOR,
    WORDS, /* `detail` is its rapt_words */
    WORKSPACE,
    CAPTURED, /* or its gradient */
    /* Numbers and text. */
    FLAG, /* sets the bit `detail` */
    INTEGER,
    REAL, /* also sets the bit `detail` */
    ALIGN,
    WINDOW,
    BLOCK_SIZE,
    TEXT,
    NAMES,
    DTYPE,
    MEMO, /* a rapt.MaskMemo */
} field_kind;

typedef struct field {
    const char *name;
    field_kind kind;
    unsigned role[RAPT_PASS_COUNT];
    size_t offset;   /* in a call */
    uint64_t detail; /* of a tensor, its rapt_type_rule */
    rapt_axis axes[4];
} field;

#define FOUR_CAPTURED(X, role, a, b, c, d)                                                         \
    X(a, CAPTURED, role, 0) X(b, CAPTURED, role, 0) X(c, CAPTURED, role, 0) X(d, CAPTURED, role, 0)
#define EACH_CAPTURED(X, name, role)                                                               \
    FOUR_CAPTURED(X, role, name##0, name##1, name##2, name##3)                                     \
    FOUR_CAPTURED(X, role, name##4, name##5, name##6, name##7)
_Static_assert(RAPT_MAX_CAPTURED == 8, "EACH_CAPTURED must name them all");

/* The arguments that rapt_problem has no field for, or several. */
#define OWN_ARGUMENTS(X)                                                                           \
    X(workspace, WORKSPACE, WRITTEN, 0)                                                            \
    X(threads, INTEGER, READ, offsetof(call, context.threads))                                     \
    X(heads_first, FLAG, READ, 0)                                                                  \
    X(align, ALIGN, READ, 0)                                                                       \
    X(window, WINDOW, READ, 0)                                                                     \
    X(block_size, BLOCK_SIZE, READ, 0)                                                             \
    X(kernels, TEXT, READ, offsetof(call, problem.kernels))                                        \
    X(score_mod, TEXT, READ, offsetof(call, problem.score_mod))                                    \
    X(mask_mod, TEXT, READ, offsetof(call, problem.mask_mod))                                      \
    X(captured_names, NAMES, READ, 0)                                                              \
    EACH_CAPTURED(X, captured_, READ)                                                              \
    X(out_dtype, DTYPE, READ, 0)

/* ARG_q and so on: each argument's place in `fields`. */
enum {
#define NUMBERED(keyword, ...) ARG_##keyword,
#define RAPT_TENSOR(id, member, ...) ARG_##member,
#define RAPT_ARRAY(member, keyword, ...) ARG_##keyword,
#define RAPT_REAL NUMBERED
#define RAPT_INTEGER RAPT_ARRAY
#define RAPT_FLAG RAPT_ARRAY
#include "core/fields.def"
    OWN_ARGUMENTS(NUMBERED) EACH_CAPTURED(NUMBERED, d_captured_, WRITTEN) FIELDS
};

extern const field fields[FIELDS];

/* Whether a tensor has a row for each token and head, in the order that `heads_first` says. Any
 * other has its heads first, as PyTorch's masks do. */
static inline bool has_rows(const field *f) {
    return f->axes[0] == QUERY_ENTRIES || f->axes[0] == KEY_ENTRIES || f->axes[0] == NEW_ENTRIES;
}

/* Names to places in `fields`. A buffer is a result, or an input that only backward has. */
extern PyObject *option_names, *buffer_names;
extern PyObject *field_names[FIELDS];

#endif
