#include "gpu/side/parts.h"

void rapt_join_variant(rapt_variant *v, const char *name, int threads) {
    rapt_variant_start(v, "gpu/side/device/join.cu", name, threads);
    rapt_define(v, "JOIN_THREADS", threads);
}

rapt_parts_plan rapt_parts_reserve(rapt_choice *choice, size_t slots, int rows, int width) {
    rapt_parts_plan plan = {.rows = rows, .width = width};
    size_t row_bytes = slots * (size_t)rows * sizeof(float);
    plan.records = rapt_reserve(&choice->workspace, slots * sizeof(rapt_part));
    plan.stats = rapt_reserve(&choice->workspace, 2 * row_bytes);
    plan.sums = rapt_reserve(&choice->workspace, (size_t)width * row_bytes);
    return plan;
}

rapt_part_slots rapt_parts_in(const rapt_parts_plan *plan, void *workspace) {
    char *space = workspace;
    return (rapt_part_slots){(rapt_part *)(space + plan->records), (float *)(space + plan->stats),
                             (float *)(space + plan->sums), plan->rows, plan->width};
}

rapt_status rapt_join_launch(const rapt_kernel *kernel, rapt_join_arguments *a, int64_t blocks,
                             void *stream) {
    rapt_launch launch = {a->fill_blocks + blocks * rapt_slots_per_block(a->splits), 0, true, a,
                          sizeof *a};
    return rapt_gpu_launch(kernel, &launch, stream);
}
