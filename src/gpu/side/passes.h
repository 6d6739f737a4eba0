/* The small kernels that run around any family, so that every family gives the same answers on
 * the rare options. A plain dense problem launches none of them.
 *
 * To plan: call rapt_side_choose, give rapt_side_family_problem's result to the family's `refusal`
 * and `choose`, load the variants of both choices, and reserve both workspaces. */
#ifndef RAPT_GPU_SIDE_PASSES_H
#define RAPT_GPU_SIDE_PASSES_H

#include "gpu/base/family.h"

/* The features that these passes add to those that a family takes. */
rapt_features rapt_side_takes(rapt_features family, rapt_pass pass);

/* Fills in a zeroed choice whose target and pass are set. It touches no GPU and may use no slot. */
void rapt_side_choose(const rapt_problem *problem, rapt_choice *side);

/* Gives the captured tensors' gradients their sums, in the side passes' workspace. */
void rapt_side_bind_sums(const rapt_choice *side, void *workspace,
                         struct rapt_functions *functions);

/* The problem as the family must see it, when planning (`workspace` null) and when running. With
 * rotary tables, its q is the rotated copy in the side passes' workspace. */
rapt_problem rapt_side_family_problem(const rapt_choice *side, const rapt_problem *problem,
                                      void *workspace);

/* Whether the family runs at all: it does not if there is no batch, no query or no key. */
bool rapt_side_needs_family(const rapt_problem *problem);

/* Whether a side pass comes just before the family. Then everything earlier in the stream has ended
 * by the time that an overlapped kernel starts, and the lengths can be read at once. */
bool rapt_side_precedes_family(const rapt_problem *problem);

/* If forward's only side pass before the family would zero the queries in no sequence, how many
 * calls of fill_tokens (device/fill.h) that is; else 0. A family may make them, and save a launch.
 */
int rapt_side_lendable_fill(const rapt_problem *problem);

/* These run before and after the family, or with nothing between them. They take the caller's
 * problem and the side passes' own workspace, and need the device to be current. */
rapt_status rapt_side_before(const rapt_choice *side, const rapt_problem *problem,
                             bool family_fills, void *workspace, void *stream);
rapt_status rapt_side_after(const rapt_choice *side, const rapt_problem *problem, void *workspace,
                            void *stream);

/* The public merge and store each have one kernel for all types, strides and sizes. `variant`
 * starts zeroed. */
void rapt_store_variant(const rapt_target *target, rapt_variant *variant);
rapt_status rapt_store_launch(const rapt_kernel *kernel, const rapt_store_problem *problem,
                              void *stream);
void rapt_merge_variant(const rapt_target *target, rapt_variant *variant);
rapt_status rapt_merge_launch(const rapt_kernel *kernel, const rapt_merge_problem *problem,
                              void *stream);

#endif
