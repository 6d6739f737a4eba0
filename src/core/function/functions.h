/* A problem's functions: checking what they capture, compiling them for a plan, and binding them
 * for a run. A normalised problem points at one of these structs, if it has a function. */
#ifndef RAPT_CORE_FUNCTION_FUNCTIONS_H
#define RAPT_CORE_FUNCTION_FUNCTIONS_H

#include "core/function/program.h"
#include "core/validate.h"

typedef struct rapt_functions {
    const rapt_program *program;
    rapt_bindings bindings; /* a plan's has no addresses to follow */
    /* The elements of each tensor whose gradient is wanted; 0 for the others. */
    int64_t gradient_elements[RAPT_MAX_CAPTURED];
} rapt_functions;

/* The rules of the fields themselves. */
rapt_status rapt_captured_check(const rapt_problem *p, rapt_stage stage);

/* Checks a run's functions against its plan's, fills in `bound`, and points p->functions at it. */
rapt_status rapt_functions_bind(const rapt_problem *planned, rapt_problem *p,
                                rapt_functions *bound);

/* The doubles in which all the wanted gradients are summed, one tensor after another. */
int64_t rapt_gradient_doubles(const rapt_problem *p);

/* Whether mask_mod, if there is one, keeps a score. */
bool rapt_mask_mod_keeps(const rapt_problem *p, rapt_point at);

/* The error for a score at which a function's read is bad. */
rapt_status rapt_bad_read(const rapt_problem *p, rapt_point at);

#endif
