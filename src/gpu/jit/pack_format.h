/* The file format of compiled kernels. A cache entry is a pack of one.
 *
 * A header, an index sorted by key, then each kernel's code at a multiple of 64 bytes. Numbers are
 * little-endian. One checksum covers the header and the index, which has one for each kernel.
 *
 * One entry may hold text in place of code: the cases that the pack was compiled for. It has a key
 * of zero and no architecture, so no plan ever asks for it. */
#ifndef RAPT_GPU_PACK_FORMAT_H
#define RAPT_GPU_PACK_FORMAT_H

#include "gpu/jit/compiler.h"

#define RAPT_PACK_MAGIC "RAPTPACK"
#define RAPT_PACK_VERSION 1
#define RAPT_PACK_CASES_KEY ((rapt_digest){0})
#define RAPT_MAX_PACK_BYTES ((size_t)1 << 32)

typedef struct rapt_pack_entry {
    rapt_digest key, checksum;
    uint64_t offset, size;
    uint32_t least_driver, slowed; /* as in rapt_binary */
    char arch[24], name[96];       /* a longer name is cut */
} rapt_pack_entry;

typedef struct rapt_pack {
    char magic[8];
    uint64_t version;
    rapt_digest checksum; /* from the next field to the end of the index */
    uint64_t size, count;
    rapt_digest sources; /* rapt_sources_digest of the library that made it */
    rapt_pack_entry index[];
} rapt_pack;

/* A kernel to write. The key is the recipe's, or for the cache, one that covers the compiler. */
typedef struct rapt_pack_item {
    rapt_digest key;
    const rapt_recipe *recipe;
    const rapt_binary *binary;
} rapt_pack_item;

/* Keys must differ. The caller frees *built. */
rapt_status rapt_pack_build(const rapt_pack_item *items, size_t count, rapt_pack **built);

/* Checks the header and the index of 8-byte-aligned data. `origin` names it in messages. */
rapt_status rapt_pack_check_index(const void *data, size_t size, const char *origin);
/* The same, and every kernel's checksum. */
rapt_status rapt_pack_check(const void *data, size_t size, const char *origin);

/* These take a pack whose index has been checked. */
const rapt_pack_entry *rapt_pack_find(const rapt_pack *pack, rapt_digest key);
/* Points *binary into the pack, so it is not to be freed. */
rapt_status rapt_pack_code(const rapt_pack *pack, const rapt_pack_entry *entry, const char *origin,
                           rapt_binary *binary);

rapt_digest rapt_pack_index_checksum(const rapt_pack *pack);

#endif
