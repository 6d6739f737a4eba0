#include "gpu/jit/packs.h"

#include "core/files.h"

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct loaded_pack {
    const struct loaded_pack *next;
    const rapt_pack *pack;
    char name[];
} loaded_pack;

/* Packs are only ever added at the front, so readers take no lock. */
static _Atomic(const loaded_pack *) packs;
static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool prepared;

bool rapt_pack_is_stale(const rapt_pack *pack, const char *name, char remark[RAPT_REMARK_BYTES]) {
    if (rapt_digest_compare(pack->sources, rapt_sources_digest()) == 0) return false;
    bool built_in = (const char *)pack == rapt_embedded_packs[0].start;
    snprintf(
        remark, RAPT_REMARK_BYTES,
        "%.400s is from another version of Rapt, so it may lack kernels; rebuild it with `rapt "
        "compile --from %.400s -o NEW.pack`",
        name, built_in ? "OLD.pack" : name);
    return true;
}

/* Keeps the pack, unless the same one is there already. */
static rapt_status add(const rapt_pack *pack, const char *name, bool *kept) {
    size_t name_size = strlen(name) + 1;
    loaded_pack *added = malloc(sizeof *added + name_size);
    if (!added) return rapt_fail(RAPT_OUT_OF_MEMORY, "no memory to load %s", name);
    added->pack = pack;
    memcpy(added->name, name, name_size);

    pthread_mutex_lock(&adding);
    const loaded_pack *same = added->next = packs;
    while (same && rapt_digest_compare(same->pack->checksum, pack->checksum)) same = same->next;
    if (!same) packs = added;
    pthread_mutex_unlock(&adding);

    char remark[RAPT_REMARK_BYTES];
    *kept = !same;
    if (same) {
        free(added);
    } else if (rapt_pack_is_stale(pack, name, remark)) {
        rapt_log_event(RAPT_WARNING "%s", remark);
    }
    return RAPT_OK;
}

rapt_status rapt_pack_load(const char *path) {
    RAPT_REQUIRE(path, "path is null");
    char *data;
    size_t size;
    RAPT_TRY(rapt_file_read(AT_FDCWD, path, RAPT_MAX_PACK_BYTES, &data, &size));
    bool kept = false;
    rapt_status status = rapt_pack_check(data, size, path);
    if (status == RAPT_OK) status = add((const rapt_pack *)data, path, &kept);
    if (!kept) free(data);
    return status;
}

rapt_status rapt_packs_prepare(void) {
    if (prepared) return RAPT_OK;
    /* Only the index is checked here, so that unused kernels are never read from the disk. */
    for (const rapt_embedded *file = rapt_embedded_packs; file->name; file++) {
        size_t size = (uintptr_t)file->end - (uintptr_t)file->start;
        RAPT_TRY(rapt_pack_check_index(file->start, size, file->name));
        RAPT_TRY(add((const rapt_pack *)file->start, file->name, &(bool){0}));
    }
    const char *list = rapt_variable("RAPT_PACKS");
    while (list && *(list += strspn(list, ":"))) {
        size_t length = strcspn(list, ":");
        char path[PATH_MAX + 1];
        snprintf(path, sizeof path, "%.*s", (int)length, list);
        rapt_status status = rapt_pack_load(path);
        if (status != RAPT_OK) return rapt_fail(status, "RAPT_PACKS: %s", rapt_last_error());
        list += length;
    }
    prepared = true;
    return RAPT_OK;
}

static const loaded_pack *pack_with(rapt_digest key, int driver_major) {
    for (const loaded_pack *loaded = packs; loaded; loaded = loaded->next) {
        const rapt_pack_entry *entry = rapt_pack_find(loaded->pack, key);
        if (entry && entry->least_driver <= (uint32_t)driver_major) return loaded;
    }
    return NULL;
}

bool rapt_packs_have(rapt_digest key, int driver_major) {
    return pack_with(key, driver_major) != NULL;
}

rapt_status rapt_packs_code(rapt_digest key, int driver_major, rapt_binary *binary) {
    const loaded_pack *loaded = pack_with(key, driver_major);
    if (!loaded) return RAPT_OK;
    return rapt_pack_code(loaded->pack, rapt_pack_find(loaded->pack, key), loaded->name, binary);
}

void rapt_packs_explain_miss(rapt_digest key, char remark[RAPT_REMARK_BYTES]) {
    remark[0] = '\0';
    for (const loaded_pack *loaded = packs; loaded; loaded = loaded->next) {
        const rapt_pack_entry *entry = rapt_pack_find(loaded->pack, key);
        if (!remark[0]) rapt_pack_is_stale(loaded->pack, loaded->name, remark);
        if (entry) {
            snprintf(remark, RAPT_REMARK_BYTES, "%s has it only for drivers of CUDA %d or later",
                     loaded->name, (int)entry->least_driver);
            return;
        }
    }
}

void rapt_packs_visit(void (*visit)(void *data, const char *name, const rapt_pack *pack),
                      void *data) {
    for (const loaded_pack *at = packs; at; at = at->next) visit(data, at->name, at->pack);
}
