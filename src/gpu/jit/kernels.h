/* From variants to loaded kernels, by way of memory, the packs, the disk cache or the compiler. */
#ifndef RAPT_GPU_KERNELS_H
#define RAPT_GPU_KERNELS_H

#include "gpu/driver/driver.h"

/* Needs the card to be current, and to run code built for `arch`. What has to be compiled is
 * compiled in parallel. The log is called only on this thread. */
rapt_status rapt_kernels_load(const rapt_card *card, const char *arch,
                              const rapt_variant *const *variants, int count,
                              const rapt_kernel **kernels);

#endif
