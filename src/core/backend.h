/* What core asks of a back end. Problems arrive validated and normalised (see rules/base.h), and a
 * run's problem has been checked against its plan's. */
#ifndef RAPT_CORE_BACKEND_H
#define RAPT_CORE_BACKEND_H

#include "core/error.h"
#include "core/settings.h"
#include "rules/features.h"

#define RAPT_WORKSPACE_ALIGNMENT 256

struct rapt_plan {
    rapt_problem problem; /* but for `functions`, its pointers only say what was given */
    rapt_pass pass;
    const struct rapt_backend *backend;

    /* Set by the back end. */
    size_t workspace; /* core adds room to align it */
    size_t mask_memo;
    char kernels[1024]; /* readable names, separated by spaces */
    void *state;
};

typedef struct rapt_backend {
    /* Takes the settings that it knows; core refuses any that are left. On failure it leaves
     * nothing to destroy. */
    rapt_status (*plan)(rapt_plan *plan, rapt_settings *settings);
    void (*destroy)(rapt_plan *plan);
    /* The context is complete, and its workspace is aligned and large enough. Sizes may be 0. */
    rapt_status (*run)(const rapt_plan *plan, const rapt_problem *problem,
                       const rapt_context *context);
    rapt_status (*merge)(const rapt_merge_problem *problem, const rapt_context *context);
    rapt_status (*store)(const rapt_store_problem *problem, const rapt_context *context);
    rapt_status (*count)(rapt_device device, int32_t *count);
    rapt_status (*describe)(rapt_device device, int32_t index, rapt_device_info *info);
} rapt_backend;

extern const rapt_backend rapt_cpu_backend;
extern const rapt_backend rapt_gpu_backend;

/* The features that the CPU takes, with any instruction set. */
rapt_features rapt_cpu_takes(rapt_pass pass);

/* The most workspace for the results of split keys. A call that would need more has so many queries
 * that splitting gains nothing. */
#define RAPT_MAX_SPLIT_BYTES ((size_t)32 << 20)

/* Appends `bytes` to a workspace of size *total, and returns where they start. */
static inline size_t rapt_reserve(size_t *total, size_t bytes) {
    size_t start = *total;
    *total += (bytes + RAPT_WORKSPACE_ALIGNMENT - 1) & ~(size_t)(RAPT_WORKSPACE_ALIGNMENT - 1);
    return start;
}

#endif
