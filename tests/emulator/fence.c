/* `rapt check` keeps all its arrays in one allocation, where AddressSanitizer would miss a read
 * past the end of one. Linked into that program, this poisons all between them during a run. */
#include "cases/workload.h"

#include <sanitizer/asan_interface.h>

rapt_status __real_workload_run(const workload *w, const rapt_plan *plan, rapt_pass pass,
                                int64_t copy, int64_t threads);

rapt_status __wrap_workload_run(const workload *w, const rapt_plan *plan, rapt_pass pass,
                                int64_t copy, int64_t threads) {
    size_t workspace = rapt_plan_workspace(plan);
    size_t all = (size_t)w->workspace_offset + workspace + GUARD_BYTES;
    __asan_poison_memory_region(w->memory, all);
    for (const array *a = w->arrays; a < w->arrays + TENSOR_COUNT; a++) {
        if (a->type) __asan_unpoison_memory_region(w->memory + a->offset, (size_t)array_bytes(a));
    }
    for (const words *list = w->words; list < w->words + WORD_ARRAYS; list++)
        __asan_unpoison_memory_region(w->memory + list->offset, 4 * (size_t)list->count);
    __asan_unpoison_memory_region(w->memory + w->workspace_offset, workspace);
    rapt_status status = __real_workload_run(w, plan, pass, copy, threads);
    __asan_unpoison_memory_region(w->memory, all);
    return status;
}
