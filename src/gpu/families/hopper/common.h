/* What the Hopper family's two passes share on the host. */
#ifndef RAPT_GPU_HOPPER_H
#define RAPT_GPU_HOPPER_H

#include "gpu/families/hopper/device/backward_arguments.h"
#include "gpu/persistent/planning.h"
#include "gpu/side/tile_map.h"
#include "rules/number.h"

/* The most columns of one product. Forward makes a wider output in two launches. */
#define RAPT_HOPPER_MAX_DIM 256

/* Whether TMA can bring the bias in tiles that start at any multiple of 8 keys. */
bool rapt_hopper_stages_bias(const rapt_problem *p);

/* The tokens that a sequence is likely to have, and the most of the other side that one sees. */
int64_t rapt_hopper_typical_length(const rapt_problem *p, const rapt_sequences *s, int64_t tokens);
int64_t rapt_hopper_reach(const rapt_problem *p, int64_t other_tokens);

static inline int rapt_hopper_round(int64_t x, int step) {
    return (int)((x + step - 1) / step * step);
}

rapt_status rapt_hopper_choose_forward(const rapt_problem *p, rapt_settings *settings,
                                       rapt_choice *choice);
rapt_status rapt_hopper_choose_backward(const rapt_problem *p, rapt_settings *settings,
                                        rapt_choice *choice);

/* Whether the pass has planned to load the bias by TMA, and to run Hopper's dBias kernel. */
bool rapt_hopper_forward_stages_bias(const rapt_choice *choice);
bool rapt_hopper_backward_stages_bias(const rapt_choice *choice);
bool rapt_hopper_backward_sums_bias(const rapt_choice *choice);

/* Whether k and v can be copied key by key, and whether forward has planned to. */
bool rapt_hopper_gathers(const rapt_problem *p);
bool rapt_hopper_forward_gathers(const rapt_choice *choice);

/* Whether that kernel can take the problem. Choosing says whether it will. */
bool rapt_hopper_sums_bias(const rapt_problem *p);
bool rapt_hopper_choose_bias_gradient(const rapt_problem *p, int entry_rows,
                                      rapt_settings *settings, rapt_choice *choice,
                                      rapt_status *status);
rapt_status rapt_hopper_run_bias_gradient(const rapt_choice *choice, const backward_arguments *b,
                                          void *stream);

rapt_status rapt_hopper_run_forward(const rapt_choice *choice, const rapt_problem *p,
                                    void *workspace, void *stream);
rapt_status rapt_hopper_run_backward(const rapt_choice *choice, const rapt_problem *p,
                                     void *workspace, void *stream);

extern const rapt_family rapt_hopper_tangents;

#endif
