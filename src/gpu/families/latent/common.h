/* What the latent family's passes share on the host. */
#ifndef RAPT_LATENT_COMMON_H
#define RAPT_LATENT_COMMON_H

#include "gpu/families/latent/device/arguments.h"
#include "gpu/persistent/planning.h"

/* Each pass's config starts with this. */
typedef struct rapt_latent_config {
    bool has_standby;
} rapt_latent_config;

/* The panels of a cached row. */
int rapt_latent_panels(const rapt_problem *p);

/* Starts a variant of a kernel that has a planner (device/planner.h). */
void rapt_latent_variant(rapt_variant *v, const char *source, const char *name, int warpgroups,
                         const rapt_problem *p, bool boxes);

/* Of tensors that are laid out as the queries are. The rotary columns start at `first`. */
latent_rows rapt_latent_rows(const rapt_tensor *latent, const rapt_tensor *rotary, int first);

latent_inputs rapt_latent_inputs(const rapt_problem *p);

rapt_status rapt_latent_choose_forward(const rapt_problem *p, rapt_settings *settings,
                                       rapt_choice *choice);
rapt_status rapt_latent_run_forward(const rapt_choice *choice, const rapt_problem *p,
                                    void *workspace, void *stream);

rapt_status rapt_latent_choose_backward(const rapt_problem *p, rapt_settings *settings,
                                        rapt_choice *choice);
rapt_status rapt_latent_run_backward(const rapt_choice *choice, const rapt_problem *p,
                                     void *workspace, void *stream);

#endif
