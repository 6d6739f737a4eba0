/* The tiles and buffers of Hopper's forward kernel. */
#ifndef RAPT_GPU_HOPPER_TILING_H
#define RAPT_GPU_HOPPER_TILING_H

#include "gpu/families/hopper/common.h"
#include "gpu/families/hopper/device/forward_arguments.h"

/* 2 to this power query heads may share a tile. */
int rapt_hopper_widest_pack_shift(const rapt_problem *p);

rapt_status rapt_hopper_choose_tiling(const rapt_choice *choice, const rapt_problem *p,
                                      rapt_settings *settings, forward_shape *shape);

#endif
