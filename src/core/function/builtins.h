/* What the language's operators and functions mean, as operations. */
#ifndef RAPT_CORE_FUNCTION_BUILTINS_H
#define RAPT_CORE_FUNCTION_BUILTINS_H

#include "core/function/program.h"

/* How a function treats its arguments' types. */
typedef enum rapt_arguments { RAPT_TAKES_BOTH, RAPT_TAKES_INTS, RAPT_TAKES_FLOATS } rapt_arguments;

typedef struct rapt_builtin {
    const char *spelling;
    int count;      /* of arguments */
    int precedence; /* of an operator between two operands; otherwise 0 */
    rapt_arguments takes;
    /* Either an operation for each type, or a function that emits several. */
    rapt_opcode on_ints, on_floats;
    rapt_value (*emit)(rapt_program *f, rapt_value a, rapt_value b);
} rapt_builtin;

/* Ends with a null spelling. */
extern const rapt_builtin rapt_builtins[];

/* Converts the arguments as C does. Those of RAPT_TAKES_INTS must be no floats. */
rapt_value rapt_apply(rapt_program *f, const rapt_builtin *builtin, rapt_value a, rapt_value b);

#endif
