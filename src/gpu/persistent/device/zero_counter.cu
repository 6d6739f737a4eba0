/* Zeroes the counter of tickets for the kernel that follows, since the workspace may hold anything.
 * Unlike a memset, it lets that kernel start while the one before is still running. */
#include "gpu/persistent/device/arguments.h"
#include "gpu/prim/device.h"

RAPT_INLINE void zero_counter(const zero_counter_arguments *a) {
    rapt_release_next();
    rapt_await_previous();
    if (rapt_thread() == 0) *a->counter = 0;
}

RAPT_KERNEL(zero_counter, zero_counter_arguments, RAPT_LANES, 1)
