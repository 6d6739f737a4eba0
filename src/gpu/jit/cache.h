/* Compiled kernels on disk, shared without locks by all of one user's processes. */
#ifndef RAPT_GPU_CACHE_H
#define RAPT_GPU_CACHE_H

#include "gpu/jit/compiler.h"

#include <limits.h>

typedef struct rapt_cache {
    int folder;          /* negative when there is no cache */
    char path[PATH_MAX]; /* empty when none is named */
    char absence[160];   /* why there is none */
    int64_t limit_bytes;
} rapt_cache;

/* Opens the folder that the environment names, and makes it if `create`. It fails only on a wrong
 * setting; a folder that cannot be had leaves a cache that holds nothing. */
rapt_status rapt_cache_open(rapt_cache *cache, bool create);
void rapt_cache_close(rapt_cache *cache);

/* `compiler` is the compiler's version. Damage is a miss; it and failed writes are logged. */
bool rapt_cache_read(const rapt_cache *cache, const rapt_recipe *recipe, const char *compiler,
                     rapt_binary *binary);
void rapt_cache_write(const rapt_cache *cache, const rapt_recipe *recipe, const char *compiler,
                      const rapt_binary *binary);

void rapt_cache_measure(const rapt_cache *cache, int64_t *entries, int64_t *bytes);

#endif
