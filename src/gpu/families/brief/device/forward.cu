/* forward.h, with products that each warp makes alone. */
#include "gpu/families/brief/device/warp_products.h"

#include "gpu/families/brief/device/forward.h"

RAPT_KERNEL(forward, rapt_brief_arguments, THREADS, OCCUPANCY)
