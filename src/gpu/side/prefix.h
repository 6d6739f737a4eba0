/* A shared prefix, as two problems that any family can run and two small kernels:
 *
 *   1. prefix_split finds the sequences that share the prefix, and takes it off their keys.
 *   2. A family runs all the queries, as one sequence, over the prefix. Its parts form a batch, so
 *      that they fill the card.
 *   3. The plan's own family runs each sequence over what it has left, into the real outputs.
 *   4. prefix_merge joins the parts to those outputs.
 *
 * Only whole pages are shared. A run that cannot share gives the plain problem to step 3's kernels.
 */
#ifndef RAPT_GPU_SIDE_PREFIX_H
#define RAPT_GPU_SIDE_PREFIX_H

#include "gpu/base/family.h"
#include "gpu/side/device/prefix.h"

/* One run's sub-problems. */
typedef struct rapt_prefix_split {
    rapt_problem prefix, own;
    rapt_prefix_arguments arguments;
} rapt_prefix_split;

/* Whether some run of the plan could share: it has the option, and none that rules sharing out. */
bool rapt_prefix_may_share(const rapt_problem *problem);

/* Whether the prefix has enough rows for a tile of the Hopper family. */
bool rapt_prefix_fills_wide_tiles(const rapt_problem *prefix);

/* Fills in a zeroed choice whose target and pass are set, and the largest sub-problems. */
void rapt_prefix_choose(const rapt_problem *problem, rapt_choice *passes, rapt_prefix_split *split);

/* Returns whether this run shares. `wide` says that the Hopper family has the prefix. */
bool rapt_prefix_cut(const rapt_choice *passes, const rapt_problem *problem, bool wide,
                     void *workspace, rapt_prefix_split *split);

rapt_status rapt_prefix_before(const rapt_choice *passes, const rapt_prefix_split *split,
                               void *stream);
rapt_status rapt_prefix_after(const rapt_choice *passes, const rapt_prefix_split *split,
                              void *stream);

#endif
