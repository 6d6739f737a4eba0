/* What the families of persistent kernels share on the host. */
#ifndef RAPT_GPU_PERSISTENT_PLANNING_H
#define RAPT_GPU_PERSISTENT_PLANNING_H

#include "gpu/base/family.h"
#include "gpu/persistent/device/layout.h"
#include "gpu/persistent/tensor_map.h"

/* Whether the sequences have one bias between them, and so should run together. */
static inline bool rapt_shares_bias(const rapt_problem *p) {
    return p->bias.type && !p->bias.stride[RAPT_BATCH_AXIS] && p->batch > 1;
}

/* rapt_variant_start for the card's own architecture alone, such as sm_90a. */
void rapt_start_specific(rapt_variant *v, const char *source, const char *name, int threads);

/* Defines and names the type and the options of a kernel that makes scores. */
void rapt_define_scores(rapt_variant *v, const rapt_problem *p, size_t problem_at);

/* A setting that must lie in a range. A value outside it sets *status. */
int rapt_ranged_setting(rapt_settings *settings, const char *name, int otherwise, int low, int high,
                        rapt_status *status);

/* Whether blocks of tokens differ in their work, so that tiles should be handed out by a counter.
 */
bool rapt_work_differs(const rapt_problem *p);

/* An upper bound on the blocks of all sequences; exact for dense ones. */
int64_t rapt_padded_blocks(const rapt_problem *p, bool keys, int block_tokens);

int rapt_usable_processors(const rapt_choice *choice, const rapt_problem *p);

/* Null, or why the pass's tensors or its scale are beyond such a kernel. */
const char *rapt_persistent_misfit(const rapt_problem *p, rapt_pass pass);

/* Forward's tickets, for tiles of `rows` rows that 2^pack_shift query heads share. */
ticket_schedule rapt_query_schedule(const rapt_problem *p, int rows, int pack_shift,
                                    int section_bytes);

/* A counter of tickets, and the kernel in `slot` that zeroes it. */
typedef struct rapt_counter_plan {
    size_t offset; /* in the workspace */
    int slot;
} rapt_counter_plan;

rapt_counter_plan rapt_counter_choose(rapt_choice *choice, int slot, const char *name);
rapt_status rapt_counter_start(const rapt_choice *choice, rapt_counter_plan plan,
                               ticket_schedule *schedule, void *workspace, void *stream);

#endif
