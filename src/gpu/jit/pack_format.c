#include "gpu/jit/pack_format.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define CODE_ALIGNMENT 64

_Static_assert(sizeof(rapt_pack) == 64 && sizeof(rapt_pack_entry) == 176, "the format is fixed");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packs are read in place");

static size_t aligned(size_t offset) {
    return (offset + CODE_ALIGNMENT - 1) / CODE_ALIGNMENT * CODE_ALIGNMENT;
}

static size_t index_end(size_t count) {
    return sizeof(rapt_pack) + count * sizeof(rapt_pack_entry);
}

rapt_digest rapt_pack_index_checksum(const rapt_pack *pack) {
    size_t start = offsetof(rapt_pack, size);
    return rapt_digest_of((const char *)pack + start, index_end(pack->count) - start);
}

/* An entry starts with its key. */
static int compare_keys(const void *a, const void *b) {
    return rapt_digest_compare(*(const rapt_digest *)a, *(const rapt_digest *)b);
}

rapt_status rapt_pack_build(const rapt_pack_item *items, size_t count, rapt_pack **built) {
    size_t size = index_end(count);
    for (size_t i = 0; i < count; i++) size = aligned(size) + items[i].binary->size;
    if (size > RAPT_MAX_PACK_BYTES) {
        return rapt_fail(RAPT_FILE_ERROR, "the pack would have %zu bytes, but the limit is %zu",
                         size, RAPT_MAX_PACK_BYTES);
    }
    rapt_pack *pack = *built = calloc(size, 1);
    if (!pack) return rapt_fail(RAPT_OUT_OF_MEMORY, "no memory for a pack of %zu bytes", size);
    memcpy(pack->magic, RAPT_PACK_MAGIC, sizeof pack->magic);
    pack->version = RAPT_PACK_VERSION;
    pack->count = count;
    pack->sources = rapt_sources_digest();
    pack->size = index_end(count);
    for (size_t i = 0; i < count; i++) {
        const rapt_binary *binary = items[i].binary;
        rapt_pack_entry *entry = &pack->index[i];
        entry->key = items[i].key;
        entry->checksum = rapt_digest_of(binary->code, binary->size);
        entry->offset = aligned(pack->size);
        entry->size = binary->size;
        entry->least_driver = (uint32_t)binary->least_driver;
        entry->slowed = binary->slowed;
        memcpy(entry->arch, items[i].recipe->arch, sizeof entry->arch);
        memcpy(entry->name, items[i].recipe->name, sizeof entry->name - 1);
        memcpy((char *)pack + entry->offset, binary->code, binary->size);
        pack->size = entry->offset + entry->size;
    }
    qsort(pack->index, count, sizeof *pack->index, compare_keys);
    pack->checksum = rapt_pack_index_checksum(pack);
    return RAPT_OK;
}

static bool is_printable(const char *text, size_t capacity) {
    size_t length = 0;
    while (length < capacity && text[length] >= ' ' && text[length] <= '~') length++;
    return length < capacity && !text[length];
}

static bool is_well_formed(const rapt_pack *pack, size_t i) {
    const rapt_pack_entry *entry = &pack->index[i];
    return entry->offset >= index_end(pack->count) && entry->offset % CODE_ALIGNMENT == 0 &&
           entry->offset < pack->size && entry->size && entry->size <= pack->size - entry->offset &&
           is_printable(entry->arch, sizeof entry->arch) &&
           is_printable(entry->name, sizeof entry->name) &&
           (i == 0 || compare_keys(entry - 1, entry) < 0);
}

rapt_status rapt_pack_check_index(const void *data, size_t size, const char *origin) {
    const rapt_pack *pack = data;
    if (size < sizeof *pack || memcmp(pack->magic, RAPT_PACK_MAGIC, sizeof pack->magic) != 0) {
        return rapt_fail(RAPT_FILE_ERROR, "%s is not a pack from `rapt compile`", origin);
    }
    if (pack->version != RAPT_PACK_VERSION) {
        return rapt_fail(RAPT_FILE_ERROR, "%s has format %" PRIu64 ", but Rapt %s reads format %d",
                         origin, pack->version, rapt_version(), RAPT_PACK_VERSION);
    }
    if (pack->size != size) {
        return rapt_fail(RAPT_FILE_ERROR,
                         "%s is damaged: it has %zu bytes, but should have %" PRIu64, origin, size,
                         pack->size);
    }
    if (pack->count > (size - sizeof *pack) / sizeof *pack->index ||
        rapt_digest_compare(pack->checksum, rapt_pack_index_checksum(pack)) != 0) {
        return rapt_fail(RAPT_FILE_ERROR, "%s is damaged: its index fails its checksum", origin);
    }
    size_t code_bytes = 0;
    for (size_t i = 0; i < pack->count; i++) {
        /* The sum bounds the work of checking a file whose kernels overlap. */
        if (!is_well_formed(pack, i) || (code_bytes += pack->index[i].size) > size) {
            return rapt_fail(RAPT_FILE_ERROR, "%s is damaged: entry %zu is malformed", origin, i);
        }
    }
    return RAPT_OK;
}

rapt_status rapt_pack_check(const void *data, size_t size, const char *origin) {
    RAPT_TRY(rapt_pack_check_index(data, size, origin));
    const rapt_pack *pack = data;
    rapt_binary code;
    for (size_t i = 0; i < pack->count; i++) {
        RAPT_TRY(rapt_pack_code(pack, &pack->index[i], origin, &code));
    }
    return RAPT_OK;
}

const rapt_pack_entry *rapt_pack_find(const rapt_pack *pack, rapt_digest key) {
    return bsearch(&key, pack->index, pack->count, sizeof *pack->index, compare_keys);
}

rapt_status rapt_pack_code(const rapt_pack *pack, const rapt_pack_entry *entry, const char *origin,
                           rapt_binary *binary) {
    *binary = (rapt_binary){.code = (char *)pack + entry->offset,
                            .size = entry->size,
                            .least_driver = (int)entry->least_driver,
                            .slowed = entry->slowed};
    if (rapt_digest_compare(entry->checksum, rapt_digest_of(binary->code, entry->size)) == 0) {
        return RAPT_OK;
    }
    return rapt_fail(RAPT_FILE_ERROR, "%s is damaged: %s for %s fails its checksum", origin,
                     entry->name, entry->arch);
}
