/* What the host and all the Hopper kernels agree on. */
#ifndef RAPT_HOPPER_ARGUMENTS_H
#define RAPT_HOPPER_ARGUMENTS_H

#include "gpu/persistent/device/layout.h"
#include "gpu/side/device/tile_map.h"
#include "rules/band.h"

#define HOPPER_GROUP_ROWS 64 /* of one warpgroup's products */
#define HOPPER_WARP_ROWS 16

#endif
