/* Checks of everything that a caller hands in. They read an array only for RAPT_CHECK_INDICES. */
#ifndef RAPT_CORE_VALIDATE_H
#define RAPT_CORE_VALIDATE_H

#include "core/error.h"
#include "rules/base.h"

#include <inttypes.h>

/* Whether tensors must have their data, as in a run, or may lack it, as in planning. */
typedef enum rapt_stage { RAPT_PLANNING, RAPT_RUNNING } rapt_stage;

/* Copies a caller's struct of any version into this version's. `least` is the size that holds the
 * fields which every use needs. */
rapt_status rapt_struct_read(const char *name, const void *given, size_t least, void *copy,
                             size_t size);

/* Validate and normalise (see rules/base.h). */
rapt_status rapt_problem_read(const rapt_problem *given, rapt_pass pass, rapt_stage stage,
                              rapt_problem *problem);
rapt_status rapt_merge_read(const rapt_merge_problem *given, rapt_merge_problem *problem);
rapt_status rapt_store_read(const rapt_store_problem *given, rapt_store_problem *problem);

/* Holds each field against its row of fields.def. */
rapt_status rapt_fields_check(const rapt_problem *problem, rapt_pass pass);

/* Fails unless the integer `field` of the struct `p` is in range. */
#define RAPT_IN_RANGE(field, least, most)                                                          \
    RAPT_REQUIRE(rapt_within((int64_t)p->field, least, most),                                      \
                 "%s is %" PRId64 ", but must be from %" PRId64 " to %" PRId64, #field,            \
                 (int64_t)p->field, (int64_t)(least), (int64_t)(most))

RAPT_INLINE bool rapt_within(int64_t value, int64_t least, int64_t most) {
    return value >= least && value <= most;
}

/* Whether a plan made for `planned` can run `problem`. Both are normalised. */
rapt_status rapt_problem_fits(const rapt_problem *planned, const rapt_problem *problem);

/* Refuses an offset, length, position or page that a run on the CPU would have to clamp. */
rapt_status rapt_indices_check(const rapt_problem *problem);

rapt_status rapt_device_check(rapt_device device, int32_t index);

#endif
