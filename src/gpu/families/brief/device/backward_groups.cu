/* backward.h, with Hopper's products of four warps. */
#include "gpu/families/brief/device/group_products.h"

#include "gpu/families/brief/device/backward.h"

RAPT_KERNEL(backward, rapt_brief_arguments, THREADS, OCCUPANCY)
