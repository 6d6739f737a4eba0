#include "core/files.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define MAX_LINKS 40

static rapt_status failure(const char *action, const char *name, const char *cause) {
    return rapt_fail(RAPT_FILE_ERROR, "cannot %s %s: %s", action, name, cause);
}

static rapt_status read_open_file(int file, const char *name, size_t limit, char **data,
                                  size_t *size) {
    struct stat status;
    if (fstat(file, &status) != 0) return failure("read", name, strerror(errno));
    if (!S_ISREG(status.st_mode)) return failure("read", name, "it is not a regular file");
    size_t expected = (size_t)status.st_size;
    if (expected > limit) {
        return rapt_fail(RAPT_FILE_ERROR, "%s has %zu bytes, but the limit is %zu", name, expected,
                         limit);
    }
    char *bytes = malloc(expected + 1);
    if (!bytes) return rapt_fail(RAPT_OUT_OF_MEMORY, "no memory to read %s", name);
    for (size_t done = 0; done < expected;) {
        ssize_t count = read(file, bytes + done, expected - done);
        if (count > 0) {
            done += (size_t)count;
        } else if (count == 0 || errno != EINTR) {
            const char *cause = count ? strerror(errno) : "it shrank while it was being read";
            free(bytes);
            return failure("read", name, cause);
        }
    }
    bytes[expected] = '\0';
    *data = bytes;
    *size = expected;
    return RAPT_OK;
}

rapt_status rapt_file_read(int folder, const char *name, size_t limit, char **data, size_t *size) {
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    int file = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return failure("read", name, strerror(errno));
    rapt_status status = read_open_file(file, name, limit, data, size);
    close(file);
    return status;
}

static bool write_all(int file, const char *bytes, size_t size) {
    while (size) {
        ssize_t count = write(file, bytes, size);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) return false;
        bytes += count;
        size -= (size_t)count;
    }
    return true;
}

/* Only root can give a file away, so the owner is kept where that is allowed. */
static bool take_after(int file, const struct stat *old) {
    if (fchown(file, old->st_uid, old->st_gid) != 0) (void)!fchown(file, (uid_t)-1, old->st_gid);
    return fchmod(file, old->st_mode & ALLPERMS) == 0;
}

/* `old` is null, or the file whose permissions to keep. */
static rapt_status replace(int folder, const char *name, const void *data, size_t size, mode_t mode,
                           const struct stat *old) {
    /* Containers that share a folder can have the same process ids, but hardly the same clock. */
    static _Atomic unsigned serial;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    char partial[PATH_MAX + 64];
    snprintf(partial, sizeof partial, "%s.%x-%x-%lx" RAPT_PARTIAL_SUFFIX, name, (unsigned)getpid(),
             serial++, (unsigned long)now.tv_nsec);

    int file = openat(folder, partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (file < 0) return failure("write", name, strerror(errno));
    int error = write_all(file, data, size) && (!old || take_after(file, old)) ? 0 : errno;
    if (close(file) != 0 && !error) error = errno;
    if (!error && renameat(folder, partial, folder, name) != 0) error = errno;
    if (!error) return RAPT_OK;
    unlinkat(folder, partial, 0);
    return failure("write", name, strerror(error));
}

rapt_status rapt_file_replace(int folder, const char *name, const void *data, size_t size,
                              mode_t mode) {
    struct stat old;
    if (fstatat(folder, name, &old, 0) == 0 && !S_ISREG(old.st_mode)) {
        return failure("write", name, "it is not a regular file");
    }
    return replace(folder, name, data, size, mode, NULL);
}

/* Unlike realpath, this also follows a link to a file that is not there yet. */
static void follow_links(const char *path, char target[PATH_MAX]) {
    char link[PATH_MAX];
    snprintf(target, PATH_MAX, "%s", path);
    ssize_t length;
    for (int i = 0; i < MAX_LINKS && (length = readlink(target, link, sizeof link)) > 0; i++) {
        char *slash = link[0] == '/' ? NULL : strrchr(target, '/');
        char *name = slash ? slash + 1 : target;
        snprintf(name, (size_t)(target + PATH_MAX - name), "%.*s", (int)length, link);
    }
}

rapt_status rapt_file_check_savable(const char *path) {
    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (exists ? access(path, W_OK) != 0 : errno != ENOENT) {
        return failure("write", path, strerror(errno));
    }
    if (exists && S_ISDIR(old.st_mode)) return failure("write", path, strerror(EISDIR));
    if (exists && !S_ISREG(old.st_mode)) return RAPT_OK;
    char target[PATH_MAX];
    follow_links(path, target);
    if (access(dirname(target), W_OK | X_OK) != 0) return failure("write", path, strerror(errno));
    return RAPT_OK;
}

static rapt_status write_in_place(const char *path, const void *data, size_t size) {
    int file = open(path, O_WRONLY | O_CLOEXEC);
    if (file < 0) return failure("write", path, strerror(errno));
    int error = write_all(file, data, size) ? 0 : errno;
    if (error) (void)!ftruncate(file, 0);
    close(file);
    return error ? failure("write", path, strerror(error)) : RAPT_OK;
}

rapt_status rapt_file_save(const char *path, const void *data, size_t size) {
    RAPT_TRY(rapt_file_check_savable(path));
    struct stat old;
    bool exists = stat(path, &old) == 0;
    /* An empty file has nothing to lose, and may be one that a shell has opened for the output. */
    if (exists && (!S_ISREG(old.st_mode) || !old.st_size)) return write_in_place(path, data, size);
    char target[PATH_MAX];
    follow_links(path, target);
    return replace(AT_FDCWD, target, data, size, exists ? 0600 : 0666, exists ? &old : NULL);
}

void rapt_make_parents(char *path) {
    for (char *slash = path; *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
}
