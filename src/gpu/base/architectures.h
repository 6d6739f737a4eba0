/* The GPU architectures that Rapt runs on, and which of them can run one another's code. */
#ifndef RAPT_GPU_ARCHITECTURES_H
#define RAPT_GPU_ARCHITECTURES_H

#include "gpu/base/runtime.h"

#define RAPT_MAX_BUILDS 10

/* What kernels are chosen for, and what they are then compiled for. The two differ only for AMD's
 * generic code, which serves a whole generation. */
typedef struct rapt_build {
    rapt_target target;
    char arch[16];
} rapt_build;

/* Reads a name such as "sm_90", "sm_90a", "9.0", "gfx942:sramecc+:xnack-" or "gfx11-generic", in
 * any letter case. The target has the figures of a typical card. */
rapt_status rapt_build_parse(const char *name, rapt_build *build);

/* 90 for "sm_90" or "sm_90a". */
int rapt_sm_number(const char *arch);

/* Fails unless the card has the matrix instructions that the kernels need. */
rapt_status rapt_target_check(const rapt_target *target);

/* Blackwell's code takes a few more registers than earlier cards' for the same source. */
bool rapt_needs_more_registers(const rapt_target *target);

/* The type that the portable kernels' fp8 matrix instructions take; RAPT_ABSENT if there are none.
 */
rapt_type rapt_matrix_fp8(const rapt_target *target);

/* Whether one of those instructions takes four times the usual k. */
bool rapt_has_wide_matrix(const rapt_target *target);

/* The builds that a card can run: its own, then its relatives', nearest first. Returns how many. */
int rapt_builds_for(const rapt_target *card, rapt_build builds[RAPT_MAX_BUILDS]);

#endif
