/* Plans and launches the kernel that joins the parts of split units. Any family can use it. */
#ifndef RAPT_GPU_PARTS_H
#define RAPT_GPU_PARTS_H

#include "gpu/base/family.h"
#include "gpu/side/device/parts.h"

typedef struct rapt_parts_plan {
    size_t records, stats, sums; /* in the family's workspace */
    int rows, width;
} rapt_parts_plan;

void rapt_join_variant(rapt_variant *v, const char *name, int threads);

rapt_parts_plan rapt_parts_reserve(rapt_choice *choice, size_t slots, int rows, int width);
rapt_part_slots rapt_parts_in(const rapt_parts_plan *plan, void *workspace);

/* `blocks` made the parts. */
rapt_status rapt_join_launch(const rapt_kernel *kernel, rapt_join_arguments *a, int64_t blocks,
                             void *stream);

#endif
