/* Which kernels run a problem. It touches no GPU, so plans and `rapt compile` choose alike. */
#ifndef RAPT_GPU_SELECTION_H
#define RAPT_GPU_SELECTION_H

#include "core/features.h"
#include "gpu/base/family.h"

#define RAPT_MAX_SELECTED (3 * RAPT_MAX_KERNELS)

typedef struct rapt_selection {
    const rapt_family *family;
    const rapt_family *rest_family; /* null, or the one for the sequences that `family` leaves */
    rapt_choice main, rest, side;
    int64_t splits; /* for the families: the problem's, or 0 if those needed too much workspace */
    size_t rest_offset, side_offset, workspace; /* the main workspace comes first */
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

/* The slots in use: of main, rest, then side. Returns how many. */
int rapt_selection_variants(const rapt_selection *selection,
                            const rapt_variant *variants[RAPT_MAX_SELECTED]);

/* Their names, separated by spaces. */
void rapt_selection_names(const rapt_selection *selection, char *names, size_t size);

#endif
