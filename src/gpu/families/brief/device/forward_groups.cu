/* forward.h, with Hopper's products of four warps. */
#include "gpu/families/brief/device/group_products.h"

#include "gpu/families/brief/device/forward.h"

RAPT_KERNEL(forward, rapt_brief_arguments, THREADS, OCCUPANCY)
