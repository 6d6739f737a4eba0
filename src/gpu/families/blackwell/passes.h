/* The Blackwell family's passes, on the host. */
#ifndef RAPT_GPU_BLACKWELL_PASSES_H
#define RAPT_GPU_BLACKWELL_PASSES_H

#include "gpu/families/blackwell/device/arguments.h"
#include "gpu/persistent/planning.h"

/* A head dim as whole panels of shared memory. */
static inline int rapt_blackwell_panel_dim(int64_t dim, int element_bytes) {
    return shared_panels((int)dim, element_bytes) * MAP_PANEL_BYTES / element_bytes;
}

rapt_status rapt_blackwell_choose_forward(const rapt_problem *p, rapt_settings *settings,
                                          rapt_choice *choice);
rapt_status rapt_blackwell_choose_backward(const rapt_problem *p, rapt_settings *settings,
                                           rapt_choice *choice);
rapt_status rapt_blackwell_run_forward(const rapt_choice *choice, const rapt_problem *p,
                                       void *workspace, void *stream);
rapt_status rapt_blackwell_run_backward(const rapt_choice *choice, const rapt_problem *p,
                                        void *workspace, void *stream);

#endif
