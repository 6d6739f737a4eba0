/* backward.h, with products that each warp makes alone. */
#include "gpu/families/brief/device/warp_products.h"

#include "gpu/families/brief/device/backward.h"

RAPT_KERNEL(backward, rapt_brief_arguments, THREADS, OCCUPANCY)
