#include "gpu/jit/cache.h"

#include "core/files.h"
#include "gpu/jit/pack_format.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define SUFFIX ".kernel"
#define NAME_BYTES (RAPT_DIGEST_DIGITS + sizeof SUFFIX)
#define DEFAULT_MEGABYTES 1024
#define MAX_MEGABYTES (1 << 24)
#define MAX_ENTRY_BYTES ((size_t)1 << 28)

/* A partial file of this age was left by a process that died. */
#define ABANDONED_SECONDS 600

static rapt_status read_limit(rapt_cache *cache) {
    const char *text = rapt_variable("RAPT_CACHE_MB");
    char *end = "";
    long long megabytes = text ? strtoll(text, &end, 10) : DEFAULT_MEGABYTES;
    RAPT_REQUIRE(!*end && megabytes >= 0 && megabytes <= MAX_MEGABYTES,
                 "RAPT_CACHE_MB is \"%.40s\", but must be a whole number from 0 to %d", text,
                 MAX_MEGABYTES);
    cache->limit_bytes = megabytes << 20;
    return RAPT_OK;
}

static rapt_status read_path(rapt_cache *cache) {
    const char *root = rapt_variable("RAPT_CACHE_DIR"), *rest = "";
    if (!root && (root = rapt_variable("XDG_CACHE_HOME"))) rest = "/rapt";
    if (!root && (root = rapt_variable("HOME"))) rest = "/.cache/rapt";
    RAPT_REQUIRE(!root || snprintf(cache->path, PATH_MAX, "%s%s", root, rest) < PATH_MAX,
                 "the kernel cache's path, %.40s..., is too long", root);
    return RAPT_OK;
}

/* Returns 0, or why the last folder could not be made. */
static int make_folders(char *path) {
    rapt_make_parents(path);
    return mkdir(path, 0700) == 0 || errno == EEXIST ? 0 : errno;
}

/* The GPU runs what the cache holds, so no one else may be able to write it. */
static bool is_private(const struct stat *status) {
    return (status->st_uid == geteuid() || status->st_uid == 0) &&
           !(status->st_mode & (S_IWGRP | S_IWOTH));
}

static rapt_status go_without(rapt_cache *cache, const char *cause) {
    rapt_cache_close(cache);
    snprintf(cache->absence, sizeof cache->absence, "%s", cause);
    return RAPT_OK;
}

rapt_status rapt_cache_open(rapt_cache *cache, bool create) {
    cache->folder = -1;
    cache->path[0] = cache->absence[0] = '\0';
    RAPT_TRY(read_limit(cache));
    RAPT_TRY(read_path(cache));
    if (!cache->limit_bytes) return go_without(cache, "RAPT_CACHE_MB is 0");
    if (!cache->path[0]) return go_without(cache, "neither RAPT_CACHE_DIR nor HOME is set");

    int error = create ? make_folders(cache->path) : 0;
    cache->folder = open(cache->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    struct stat status;
    if (cache->folder < 0 || fstat(cache->folder, &status) != 0) {
        return go_without(cache, strerror(error ? error : errno));
    }
    if (is_private(&status)) return RAPT_OK;
    go_without(cache, "other users can write it");
    if (!rapt_variable("RAPT_CACHE_DIR")) return RAPT_OK;
    return rapt_fail(RAPT_FILE_ERROR,
                     "RAPT_CACHE_DIR is %s, but other users can write it: name a folder of your "
                     "own, or run `chmod go-w` on it",
                     cache->path);
}

void rapt_cache_close(rapt_cache *cache) {
    if (cache->folder >= 0) close(cache->folder);
    cache->folder = -1;
}

static rapt_digest name_entry(const rapt_recipe *recipe, const char *compiler,
                              char name[NAME_BYTES]) {
    rapt_digest key = recipe->key;
    rapt_digest_add_text(&key, compiler);
    rapt_digest_format(key, name);
    memcpy(name + RAPT_DIGEST_DIGITS, SUFFIX, sizeof SUFFIX);
    return key;
}

static rapt_status read_entry(int folder, const char *name, rapt_digest key, rapt_binary *binary) {
    size_t size;
    RAPT_TRY(rapt_file_read(folder, name, MAX_ENTRY_BYTES, &binary->code, &size));
    RAPT_TRY(rapt_pack_check(binary->code, size, name));
    const rapt_pack_entry *entry = rapt_pack_find((const rapt_pack *)binary->code, key);
    if (!entry) return rapt_fail(RAPT_FILE_ERROR, "%s holds another kernel", name);
    binary->size = entry->size;
    binary->slowed = entry->slowed;
    memmove(binary->code, binary->code + entry->offset, binary->size);
    return RAPT_OK;
}

bool rapt_cache_read(const rapt_cache *cache, const rapt_recipe *recipe, const char *compiler,
                     rapt_binary *binary) {
    char name[NAME_BYTES];
    rapt_digest key = name_entry(recipe, compiler, name);
    struct stat status;
    if (cache->folder < 0 || fstatat(cache->folder, name, &status, AT_SYMLINK_NOFOLLOW) != 0) {
        return false;
    }
    bool trusted = is_private(&status);
    if (trusted && read_entry(cache->folder, name, key, binary) == RAPT_OK) {
        /* The time of last use decides what a full cache drops. */
        utimensat(cache->folder, name, NULL, 0);
        return true;
    }
    rapt_log_event("rebuilding %s in %s: %s", recipe->name, cache->path,
                   trusted ? rapt_last_error() : "other users can write its entry");
    rapt_binary_free(binary);
    return false;
}

typedef struct stored_file {
    struct timespec used;
    int64_t bytes;
    char name[NAME_BYTES];
} stored_file;

typedef struct listing {
    stored_file *files; /* as many as memory allowed */
    size_t listed, capacity;
    int64_t entries, bytes;
} listing;

/* What follows an entry's name at the start of `name`, or null if the file is not the cache's. */
static const char *after_entry_name(const char *name) {
    bool ours = strspn(name, "0123456789abcdef") == RAPT_DIGEST_DIGITS &&
                strncmp(name + RAPT_DIGEST_DIGITS, SUFFIX, strlen(SUFFIX)) == 0;
    return ours ? name + NAME_BYTES - 1 : NULL;
}

static void list_file(listing *list, const char *name, const struct stat *status) {
    list->entries++;
    list->bytes += status->st_size;
    if (list->listed == list->capacity) {
        size_t capacity = 2 * list->capacity + 64;
        stored_file *files = realloc(list->files, capacity * sizeof *files);
        if (!files) return;
        list->files = files;
        list->capacity = capacity;
    }
    stored_file *file = &list->files[list->listed++];
    file->used = status->st_mtim;
    file->bytes = status->st_size;
    memcpy(file->name, name, NAME_BYTES);
}

static listing list_entries(const rapt_cache *cache, bool drop_abandoned) {
    listing list = {0};
    int folder = openat(cache->folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *stream = folder < 0 ? NULL : fdopendir(folder);
    if (!stream) {
        if (folder >= 0) close(folder);
        return list;
    }
    for (const struct dirent *file; (file = readdir(stream));) {
        const char *rest = after_entry_name(file->d_name);
        struct stat status;
        if (!rest || fstatat(folder, file->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0) continue;
        if (!*rest) {
            list_file(&list, file->d_name, &status);
        } else if (drop_abandoned && strstr(rest, RAPT_PARTIAL_SUFFIX) &&
                   status.st_mtime < time(NULL) - ABANDONED_SECONDS) {
            unlinkat(folder, file->d_name, 0);
        }
    }
    closedir(stream);
    return list;
}

static int compare_use(const void *a, const void *b) {
    struct timespec x = ((const stored_file *)a)->used, y = ((const stored_file *)b)->used;
    if (x.tv_sec != y.tv_sec) return x.tv_sec < y.tv_sec ? -1 : 1;
    return (x.tv_nsec > y.tv_nsec) - (x.tv_nsec < y.tv_nsec);
}

static void trim(const rapt_cache *cache) {
    listing list = list_entries(cache, true);
    if (list.listed && list.bytes > cache->limit_bytes) {
        qsort(list.files, list.listed, sizeof *list.files, compare_use);
        for (size_t i = 0; i < list.listed && list.bytes > cache->limit_bytes; i++) {
            unlinkat(cache->folder, list.files[i].name, 0);
            list.bytes -= list.files[i].bytes;
        }
    }
    free(list.files);
}

void rapt_cache_write(const rapt_cache *cache, const rapt_recipe *recipe, const char *compiler,
                      const rapt_binary *binary) {
    if (!cache->limit_bytes) return;
    const char *cause = cache->absence;
    if (cache->folder >= 0) {
        char name[NAME_BYTES];
        rapt_pack_item item = {name_entry(recipe, compiler, name), recipe, binary};
        rapt_pack *pack = NULL;
        rapt_status status = rapt_pack_build(&item, 1, &pack);
        if (!status) status = rapt_file_replace(cache->folder, name, pack, pack->size, 0644);
        free(pack);
        trim(cache);
        if (status == RAPT_OK) return;
        cause = rapt_last_error();
    }
    rapt_log_event("%s was not saved in the kernel cache %s: %s", recipe->name, cache->path, cause);
}

void rapt_cache_measure(const rapt_cache *cache, int64_t *entries, int64_t *bytes) {
    listing list = list_entries(cache, false);
    free(list.files);
    *entries = list.entries;
    *bytes = list.bytes;
}
