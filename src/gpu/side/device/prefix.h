/* What the host passes to the two kernels of a shared prefix (gpu/side/prefix.h). */
#ifndef RAPT_SIDE_DEVICE_PREFIX_H
#define RAPT_SIDE_DEVICE_PREFIX_H

#include "gpu/side/device/arguments.h"

#define RAPT_PREFIX_MOST_PARTS 64

/* Stretches of the page table. They serve as the cache_index and keys.lengths of a problem whose
 * page_table_stride is 1, so that a row can begin at any entry. */
typedef struct rapt_table_runs {
    int32_t *entries, *lengths;
} rapt_table_runs;

typedef struct rapt_prefix_arguments {
    rapt_problem problem;
    rapt_table_runs parts; /* [part] of the prefix */
    rapt_table_runs own;   /* [batch] what is left of each sequence */
    int32_t *shares;       /* [batch] whether that lacks the prefix */
    int pages, part_pages, part_count;

    /* (part, token, head, ...) over each part. Tokens run through the whole batch. */
    rapt_tensor part_out, part_stats;
    rapt_tensor own_stats;
    int row_threads; /* of the merge; a power of two */
} rapt_prefix_arguments;

#endif
