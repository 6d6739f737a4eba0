/* How Hopper's backward shares its work out among the processors. */
#ifndef RAPT_GPU_HOPPER_SHARES_H
#define RAPT_GPU_HOPPER_SHARES_H

#include "gpu/families/hopper/common.h"

/* A run may be smaller than its plan, and then keeps these. */
typedef struct rapt_hopper_shares {
    int splits, split_units; /* each tile of the last `split_units` units is cut into `splits` */
    int section_bytes;
    int lag, section_units; /* see backward_workspace; with a lag, no section has more units */
    bool counted, batch_innermost, heads_outermost;
} rapt_hopper_shares;

typedef struct rapt_hopper_steps {
    int tile_q;
    bool ordered;
    bool beside;       /* another launch takes the processors that fall idle */
    bool sums_queries; /* dQ has sums in the workspace */
} rapt_hopper_steps;

rapt_hopper_shares rapt_hopper_choose_shares(const rapt_choice *choice, const rapt_problem *p,
                                             rapt_hopper_steps steps, rapt_settings *settings,
                                             rapt_status *status);

/* How many units' sums of dQ the workspace holds. */
int rapt_hopper_summed_units(int lag, int units);

ticket_schedule rapt_hopper_backward_schedule(const rapt_hopper_shares *shares,
                                              const rapt_problem *p, uint32_t *counter);

#endif
