/* The public entry points: each validates its arguments, then calls the device's back end. */
#include "core/backend.h"
#include "core/function/functions.h"
#include "core/validate.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define TEXT_OF(x) #x
#define TEXT(x) TEXT_OF(x)

const char *rapt_version(void) {
    return TEXT(RAPT_VERSION_MAJOR) "." TEXT(RAPT_VERSION_MINOR) "." TEXT(RAPT_VERSION_PATCH);
}

static const rapt_backend *backend_of(rapt_device device) {
    return device == RAPT_CPU ? &rapt_cpu_backend : &rapt_gpu_backend;
}

rapt_status rapt_plan_create(const rapt_problem *problem, rapt_pass pass, rapt_plan **plan) {
    RAPT_REQUIRE(plan, "plan is null");
    *plan = NULL;
    rapt_problem checked;
    RAPT_TRY(rapt_problem_read(problem, pass, RAPT_PLANNING, &checked));
    rapt_settings settings;
    RAPT_TRY(rapt_settings_parse(checked.kernels ? checked.kernels : rapt_variable("RAPT_KERNELS"),
                                 &settings));

    rapt_plan *made = calloc(1, sizeof *made);
    if (!made) return rapt_fail(RAPT_OUT_OF_MEMORY, "no memory for a plan");
    made->problem = checked;
    made->pass = pass;
    made->backend = backend_of(checked.device);
    rapt_status status = rapt_functions_make(&made->problem);
    if (status == RAPT_OK) status = made->backend->plan(made, &settings);
    if (status != RAPT_OK) {
        rapt_functions_free(&made->problem);
        free(made);
        return status;
    }
    status = rapt_settings_all_taken(&settings, made->kernels);
    if (status != RAPT_OK) {
        rapt_plan_destroy(made);
        return status;
    }
    *plan = made;
    return RAPT_OK;
}

void rapt_plan_destroy(rapt_plan *plan) {
    if (!plan) return;
    plan->backend->destroy(plan);
    rapt_functions_free(&plan->problem);
    free(plan);
}

size_t rapt_plan_workspace(const rapt_plan *plan) {
    return plan && plan->workspace ? plan->workspace + RAPT_WORKSPACE_ALIGNMENT - 1 : 0;
}

size_t rapt_plan_mask_memo(const rapt_plan *plan) {
    return plan ? plan->mask_memo : 0;
}

const char *rapt_plan_kernels(const rapt_plan *plan) {
    return plan ? plan->kernels : "";
}

/* A null context lends nothing. */
static rapt_status read_context(const rapt_context *given, size_t workspace, rapt_context *c) {
    static const rapt_context nothing = {.struct_size = sizeof nothing};
    RAPT_TRY(rapt_struct_read("context", given ? given : &nothing, sizeof(size_t), c, sizeof *c));
    RAPT_REQUIRE(c->threads >= 0, "context.threads is %" PRId64 ", but must be 0 or more",
                 c->threads);
    RAPT_REQUIRE(c->parallel_for || !c->pool, "context.pool is set, which needs parallel_for");
    if (!workspace) return RAPT_OK;
    RAPT_REQUIRE(c->workspace_size >= workspace,
                 "context.workspace_size is %zu, but the plan needs %zu bytes", c->workspace_size,
                 workspace);
    RAPT_REQUIRE(c->workspace, "context.workspace is null, but the plan needs %zu bytes",
                 workspace);
    size_t skipped = -(uintptr_t)c->workspace % RAPT_WORKSPACE_ALIGNMENT;
    c->workspace = (char *)c->workspace + skipped;
    c->workspace_size -= skipped;
    return RAPT_OK;
}

rapt_status rapt_run(const rapt_plan *plan, const rapt_problem *problem,
                     const rapt_context *context) {
    RAPT_REQUIRE(plan, "plan is null");
    rapt_problem checked;
    rapt_context lent;
    RAPT_TRY(rapt_problem_read(problem, plan->pass, RAPT_RUNNING, &checked));
    RAPT_TRY(rapt_problem_fits(&plan->problem, &checked));
    rapt_functions functions;
    RAPT_TRY(rapt_functions_bind(&plan->problem, &checked, &functions));
    RAPT_TRY(read_context(context, rapt_plan_workspace(plan), &lent));
    if (checked.flags & RAPT_CHECK_INDICES) RAPT_TRY(rapt_indices_check(&checked));
    return plan->backend->run(plan, &checked, &lent);
}

rapt_status rapt_merge(const rapt_merge_problem *problem, const rapt_context *context) {
    rapt_merge_problem checked;
    rapt_context lent;
    RAPT_TRY(rapt_merge_read(problem, &checked));
    RAPT_TRY(read_context(context, 0, &lent));
    return backend_of(checked.device)->merge(&checked, &lent);
}

rapt_status rapt_store(const rapt_store_problem *problem, const rapt_context *context) {
    rapt_store_problem checked;
    rapt_context lent;
    RAPT_TRY(rapt_store_read(problem, &checked));
    RAPT_TRY(read_context(context, 0, &lent));
    return backend_of(checked.device)->store(&checked, &lent);
}

rapt_status rapt_device_count(rapt_device device, int32_t *count) {
    RAPT_REQUIRE(count, "count is null");
    *count = 0;
    RAPT_TRY(rapt_device_check(device, 0));
    return backend_of(device)->count(device, count);
}

rapt_status rapt_device_describe(rapt_device device, int32_t index, rapt_device_info *info) {
    rapt_device_info full;
    RAPT_REQUIRE(info, "info is null");
    RAPT_REQUIRE(
        info->struct_size > sizeof(size_t),
        "info.struct_size is %zu, but must be the size of the struct (%zu in this version)",
        info->struct_size, sizeof full);
    RAPT_TRY(rapt_device_check(device, index));
    memset(&full, 0, sizeof full);
    full.struct_size = sizeof full;
    RAPT_TRY(backend_of(device)->describe(device, index, &full));
    full.struct_size = info->struct_size;
    memcpy(info, &full, full.struct_size < sizeof full ? full.struct_size : sizeof full);
    return RAPT_OK;
}
