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
    /* Numbers and text. */
    FLAG, /* sets the bit `detail` */
    INTEGER,
    REAL, /* also sets the bit `detail` */
    ALIGN,
    WINDOW,
    BLOCK_SIZE,
    KERNELS,
    DTYPE,
} field_kind;

typedef struct field {
    const char *name;
    field_kind kind;
    unsigned role[2]; /* by pass */
    size_t offset;    /* in a call */
    uint64_t detail;  /* of a tensor, its rapt_type_rule */
    rapt_axis axes[4];
} field;

/* The arguments that rapt_problem has no field for, or several. */
#define OWN_ARGUMENTS(X)                                                                           \
    X(workspace, WORKSPACE, WRITTEN, 0)                                                            \
    X(threads, INTEGER, READ, offsetof(call, context.threads))                                     \
    X(heads_first, FLAG, READ, 0)                                                                  \
    X(align, ALIGN, READ, 0)                                                                       \
    X(window, WINDOW, READ, 0)                                                                     \
    X(block_size, BLOCK_SIZE, READ, 0)                                                             \
    X(kernels, KERNELS, READ, 0)                                                                   \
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
    OWN_ARGUMENTS(NUMBERED) FIELDS
};

extern const field fields[FIELDS];

/* Names to places in `fields`. A buffer is a result, or an input that only backward has. */
extern PyObject *option_names, *buffer_names;
extern PyObject *field_names[FIELDS];

#endif
