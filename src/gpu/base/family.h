/* A family of attention kernels. The GPU back end takes the first family that accepts a problem.
 *
 * A family writes out, lse and stats, or d_q, d_k, d_v and d_bias, for every token inside a
 * sequence, and raises max_logit atomically. The side passes (gpu/side/passes.h) do the rest for
 * all families alike: appending and rotating, tokens in no sequence, max_logit's first value,
 * probs, dropout_mask, dropout_state, d_sinks, and problems with no batch, queries or keys. */
#ifndef RAPT_GPU_FAMILY_H
#define RAPT_GPU_FAMILY_H

#include "gpu/base/runtime.h"

#define RAPT_MAX_KERNELS 8

typedef struct rapt_choice {
    rapt_target target;
    rapt_pass pass;
    /* Slots are numbered by the family; one with no source is unused. */
    rapt_variant variants[RAPT_MAX_KERNELS];
    const rapt_kernel *kernels[RAPT_MAX_KERNELS]; /* loaded by the back end after `choose` */
    size_t workspace;
    _Alignas(8) char config[256]; /* the family's own */
} rapt_choice;

typedef struct rapt_family {
    const char *name;
    /* It has never run on its hardware, so only a setting or a tuning entry selects it. */
    bool unproven;
    /* A later family must be able to run whatever it can, and does when there is no compiler. Packs
     * leave it out, as its variants follow the lengths too closely, unless it has `few_variants`.
     */
    bool optional, few_variants;
    /* The features that it takes; none if it lacks the pass on the target. */
    rapt_features (*takes)(const rapt_target *target, rapt_pass pass);
    /* Optional: null, or why it cannot run a problem although it takes all its features. */
    const char *(*refusal)(const rapt_target *target, const rapt_problem *problem, rapt_pass pass);
    /* Optional: whether a later family is faster on a problem that this one could run. */
    bool (*defers)(const rapt_target *target, const rapt_problem *problem, rapt_pass pass);
    /* Fills in a zeroed choice whose target and pass are set. It touches no GPU. */
    rapt_status (*choose)(const rapt_problem *problem, rapt_settings *settings,
                          rapt_choice *choice);
    /* Optional: null, or why the choice cannot run these pointers and strides. It is asked before
     * anything is launched. */
    const char *(*misfit)(const rapt_choice *choice, const rapt_problem *problem);
    rapt_status (*run)(const rapt_choice *choice, const rapt_problem *problem, void *workspace,
                       void *stream);
    /* Optional: whether `run` itself does the work of rapt_side_lendable_fill. */
    bool (*fills)(const rapt_choice *choice, const rapt_problem *problem);
    /* Optional: whether `run` leaves some sequences to a later family, which then runs `*rest`.
     * It is asked when planning, with a null workspace, and again for each run. */
    bool (*leaves)(const rapt_choice *choice, const rapt_problem *problem, void *workspace,
                   rapt_problem *rest);
    /* Optional: what runs the tangent passes under this family's name. Only it is given them. */
    const struct rapt_family *tangents;
} rapt_family;

/* The query tokens of the longest sequence, as far as the host can tell. */
static inline int64_t rapt_longest_queries(const rapt_problem *p) {
    if (p->queries.max_length && rapt_is_ragged(&p->queries)) return p->queries.max_length;
    return p->queries.offsets && p->len_q <= rapt_likely_batch(p) ? 1 : p->len_q;
}

/* In order of preference, ending with null. */
extern const rapt_family *const rapt_families[];

extern const rapt_family rapt_blackwell_family;
extern const rapt_family rapt_brief_family;
extern const rapt_family rapt_decode_family;
extern const rapt_family rapt_hopper_family;
extern const rapt_family rapt_latent_family;
extern const rapt_family rapt_lists_family;
extern const rapt_family rapt_portable_family;
extern const rapt_family rapt_wide_family;

#endif
