/* A problem's score_mod and mask_mod as one list of operations with no branches. The CPU interprets
 * the list, and a GPU gets it printed as C. Users' text goes no further than the parser. */
#ifndef RAPT_CORE_FUNCTION_LIST_H
#define RAPT_CORE_FUNCTION_LIST_H

#include "rapt.h"

#include <stdbool.h>

#define RAPT_MAX_OPERATIONS 2048 /* before the unused ones are dropped */
#define RAPT_MAX_KEPT_OPERATIONS 512
#define RAPT_MAX_SCATTERS 16
#define RAPT_OVERFLOW_BIT RAPT_MAX_CAPTURED

/* An operation's place in the list. Value 0 is the int 0, which stands for a missing operand. */
typedef uint16_t rapt_value;

typedef enum rapt_kind { RAPT_KIND_TRUTH, RAPT_KIND_INT, RAPT_KIND_FLOAT } rapt_kind;

/* The outputs. An operation has the bit of each one that needs it. */
typedef enum rapt_output {
    RAPT_NEW_SCORE,
    RAPT_DERIVATIVE, /* of the new score by the old */
    RAPT_KEEPS,
    RAPT_FAULTS, /* a bit for each captured tensor of which a read is bad, and the overflow bit */
    RAPT_SCATTERS,
} rapt_output;

typedef struct rapt_operation {
    uint8_t code, kind; /* the code is one of rules/operations.h */
    uint8_t depends, needed_by;
    rapt_value operands[3]; /* all earlier; a load's is its offset */
    rapt_value indices[4];  /* from which a load's offset was made */
    /* A constant's word, a number's or a tensor's place, or 4 times that plus an axis. */
    uint32_t detail;
} rapt_operation;

/* One read of a tensor whose gradient is wanted: its element `offset`, counted densely, gets the
 * new score's gradient times `partial`. */
typedef struct rapt_scatter {
    int tensor;
    rapt_value offset, partial;
} rapt_scatter;

typedef struct rapt_program {
    int count, scatter_count;
    rapt_operation operations[RAPT_MAX_OPERATIONS];
    rapt_value outputs[RAPT_SCATTERS];
    rapt_scatter scatters[RAPT_MAX_SCATTERS];
    rapt_type types[RAPT_MAX_CAPTURED];
    int axes[RAPT_MAX_CAPTURED];
    bool overflowed; /* a limit was met, and the list means nothing */
    char *printed;   /* as device code; see rules/function.h */
} rapt_program;

/* Compiles a valid problem's functions, if it has any, and sets p->functions. */
rapt_status rapt_functions_make(rapt_problem *p);
void rapt_functions_free(const rapt_problem *p);
const rapt_program *rapt_program_of(const rapt_problem *p);

/* Such as "ADD". */
const char *rapt_opcode_name(int code);

#endif
