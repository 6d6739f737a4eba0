/* Which kernels run a problem. It touches no GPU, so plans and `rapt compile` choose alike. */
#ifndef RAPT_GPU_SELECTION_H
#define RAPT_GPU_SELECTION_H

#include "core/features.h"
#include "gpu/base/family.h"

/* A selection's choices, in the order of their kernels' names. */
#define RAPT_CHOICES(s) &(s)->main, &(s)->rest, &(s)->prefix, &(s)->prefix_passes, &(s)->side
#define RAPT_CHOICE_COUNT 5
#define RAPT_MAX_SELECTED (RAPT_CHOICE_COUNT * RAPT_MAX_KERNELS)

typedef struct rapt_selection {
    const rapt_family *family;
    const rapt_family *rest_family;   /* null, or the one for the sequences that `family` leaves */
    const rapt_family *prefix_family; /* null, or the one for a shared prefix (side/prefix.h) */
    rapt_choice main, rest, prefix, prefix_passes, side;
    int64_t splits; /* for the families: the problem's, or 0 if those needed too much workspace */
    size_t rest_offset, prefix_offset, prefix_passes_offset, side_offset;
    size_t workspace; /* the main one comes first */
} rapt_selection;

/* The features that the family and the side passes take between them. */
rapt_features rapt_family_features(const rapt_family *family, const rapt_target *target,
                                   rapt_pass pass);

/* Whether the family cannot run the problem. If so, `reason` says why. */
bool rapt_family_refuses(const rapt_family *family, const rapt_target *target,
                         const rapt_problem *problem, rapt_pass pass,
                         char reason[RAPT_REASON_BYTES]);

/* `problem` is normalised. The settings that the family knows are marked as taken. */
rapt_status rapt_select(const rapt_target *target, const rapt_problem *problem, rapt_pass pass,
                        rapt_settings *settings, rapt_selection *selection);

/* Whether the family is an optional one that the settings did not ask for. */
bool rapt_selection_is_optional(const rapt_selection *selection, const rapt_settings *settings);

/* The slots in use, of each choice in turn. Returns how many. */
int rapt_selection_variants(const rapt_selection *selection,
                            const rapt_variant *variants[RAPT_MAX_SELECTED]);

/* Their names, separated by spaces. */
void rapt_selection_names(const rapt_selection *selection, char *names, size_t size);

#endif
