/* One compilation serves as many variants as it can: a -D value that is not compiled in becomes a
 * read of a table. The results are kept in the build folder, under a hash of the preprocessed text.
 */
#include "emulator/compiler.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_BUILDS = 4096, MOST_WORDS = EMU_MOST_DEFINES + 64 };

/* Which -D values are compiled in. A source gets the first of these that compiles. */
typedef enum constants { NO_CONSTANTS, SHAPE_CONSTANTS, ALL_CONSTANTS } constants;

/* Those that choose a wgmma's type and width. */
static const char *const shapes[] = {"TYPE",   "Q_TYPE",     "KV_TYPE",  "DIM_QK",    "DIM_V",
                                     "TILE_K", "TILE_Q",     "DQ_WIDTH", "CROWDED",   "SIDE_WARPS",
                                     "DIM",    "KEY_BLOCKS", "PANELS",   "HEAD_TILES"};

static _Thread_local char message[PATH_MAX + 256];

bool emu_is_watched(const emu_variant *v) {
    return strncmp(v->arch, "sm_", 3) == 0 && v->arch[strlen(v->arch) - 1] == 'a';
}

static bool is_constant(const char *name, constants level) {
    for (size_t i = 0; level == SHAPE_CONSTANTS && i < sizeof shapes / sizeof *shapes; i++) {
        if (strcmp(name, shapes[i]) == 0) return true;
    }
    return level == ALL_CONSTANTS;
}

static const char *layout_of(const char *arch) {
    if (strncmp(arch, "sm_", 3) == 0) return "-DRAPT_LAYOUT_MMA";
    if (strncmp(arch, "gfx9", 4) == 0) return "-DRAPT_LAYOUT_MFMA";
    return strncmp(arch, "gfx11", 5) == 0 ? "-DRAPT_LAYOUT_WMMA11" : "-DRAPT_LAYOUT_WMMA12";
}

static uint64_t hashed(uint64_t hash, const char *bytes, size_t count) {
    for (size_t i = 0; i < count; i++) hash = (hash ^ (unsigned char)bytes[i]) * 0x100000001b3;
    return hash;
}

static uint64_t hashed_text(uint64_t hash, const char *text) {
    return hashed(hash, text, strlen(text) + 1);
}

static const char *const *command_of(const emu_variant *v) {
    static const char *const plain[] = {EMU_COMMAND, EMU_PLAIN_OPTIONS, NULL};
    static const char *const watched[] = {EMU_COMMAND, EMU_WATCHED_OPTIONS, NULL};
    return emu_is_watched(v) ? watched : plain;
}

/* The folder under which the variant's rules/generated.h lies. */
static void find_generated(const emu_variant *v, char folder[PATH_MAX]) {
    snprintf(folder, PATH_MAX, "%s/%016" PRIx64, EMU_CACHE, hashed_text(1, v->generated));
}

static void write_generated(const emu_variant *v) {
    char folder[PATH_MAX], path[PATH_MAX + 32], partial[PATH_MAX + 32];
    find_generated(v, folder);
    snprintf(path, sizeof path, "%s/rules", folder);
    mkdir(EMU_CACHE, 0700);
    mkdir(folder, 0700);
    mkdir(path, 0700);
    snprintf(partial, sizeof partial, "%s/%d", folder, (int)getpid());
    snprintf(path, sizeof path, "%s/rules/generated.h", folder);
    FILE *file = fopen(partial, "we");
    if (!file) return;
    fputs(v->generated, file);
    if (!fclose(file)) rename(partial, path);
}

/* Tests plant faults in a copy of the kernels. */
static const char *sources_folder(void) {
    const char *other = getenv("RAPT_EMULATOR_SOURCES");
    return other ? other : EMU_ROOT "/src";
}

/* Runs the compiler, with `log` as its outputs. Returns its process, or 0. */
static pid_t start_compiler(const emu_variant *v, constants level, const char *const *action,
                            int log) {
    const char *sources = sources_folder();
    char input[PATH_MAX];
    char defines[EMU_MOST_DEFINES][EMU_PATH_BYTES];
    snprintf(input, sizeof input, "%s/%s", sources, v->source);
    char generated[PATH_MAX];
    find_generated(v, generated);
    const char *const rest[] = {"-I", sources, "-I", generated, layout_of(v->arch), input, NULL};
    const char *const *const lists[] = {command_of(v), rest, action};
    const char *words[MOST_WORDS] = {0};
    int count = 0;
    for (int i = 0; i < 3; i++) {
        for (const char *const *word = lists[i]; *word; word++) words[count++] = *word;
    }
    for (int i = 0; i < v->count; i++) {
        bool constant = is_constant(v->names[i], level);
        snprintf(defines[i], sizeof *defines, constant ? "-D%s=%d" : "-D%s=emu_define(%d)",
                 v->names[i], constant ? v->values[i] : i);
        words[count++] = defines[i];
    }
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, log, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, log, STDERR_FILENO);
    pid_t child;
    int error = posix_spawnp(&child, words[0], &actions, NULL, (char **)words, environ);
    posix_spawn_file_actions_destroy(&actions);
    return error ? 0 : child;
}

static bool succeeds(pid_t child) {
    int status = -1;
    return child && waitpid(child, &status, 0) == child && status == 0;
}

static uint64_t command_hash(const emu_variant *v) {
    uint64_t hash = 0xcbf29ce484222325;
    for (const char *const *word = command_of(v); *word; word++) hash = hashed_text(hash, *word);
    return hash;
}

static uint64_t source_hash(const emu_variant *v, constants level) {
    uint64_t hash = command_hash(v);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return 0;
    pid_t child = start_compiler(v, level, (const char *[]){"-E", "-P", NULL}, ends[1]);
    close(ends[1]);
    char text[4096];
    for (ssize_t count; (count = read(ends[0], text, sizeof text)) > 0;)
        hash = hashed(hash, text, (size_t)count);
    close(ends[0]);
    succeeds(child);
    return hash;
}

static uint64_t files_stamp;

static int stamp_file(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)place;
    if (kind != FTW_F || strstr(path, "/__pycache__/")) return 0;
    files_stamp +=
        hashed(hashed_text(1, path), (const char *)&status->st_ctim, sizeof status->st_ctim);
    return 0;
}

/* Preprocessing takes longer than most tests' runs. So a link keeps source_hash for later
 * processes, under a name that changes with any file that a kernel may include. */
static uint64_t kept_source_hash(const emu_variant *v, constants level, uint64_t key) {
    if (!files_stamp) {
        const char *folders[] = {sources_folder(), EMU_ROOT "/include", EMU_ROOT "/tests/emulator"};
        for (size_t i = 0; i < sizeof folders / sizeof *folders; i++)
            nftw(folders[i], stamp_file, 8, 0);
    }
    char link[PATH_MAX], digits[20] = "";
    snprintf(link, sizeof link, "%s/%016" PRIx64 "-%016" PRIx64, EMU_CACHE, files_stamp,
             hashed(command_hash(v), (const char *)&key, sizeof key));
    if (readlink(link, digits, sizeof digits - 1) > 0) return strtoull(digits, NULL, 16);
    uint64_t hash = source_hash(v, level);
    snprintf(digits, sizeof digits, "%016" PRIx64, hash);
    (void)!symlink(digits, link); /* another process may have been first */
    return hash;
}

/* The log doubles as a lock between processes, and as the record of a compilation that failed. */
static emu_entry build(const emu_variant *v, constants level, uint64_t key) {
    mkdir(EMU_CACHE, 0700);
    char stem[PATH_MAX - 8];
    char library[PATH_MAX];
    char path[PATH_MAX];
    snprintf(stem, sizeof stem, "%s/%016" PRIx64, EMU_CACHE, kept_source_hash(v, level, key));
    snprintf(library, sizeof library, "%s.so", stem);
    snprintf(path, sizeof path, "%s.log", stem);
    snprintf(message, sizeof message, "%s does not compile for the CPU: see %s", v->source, path);
    int log = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (log < 0) return NULL;
    flock(log, LOCK_EX);
    if (access(library, F_OK) != 0 && (level == ALL_CONSTANTS || lseek(log, 0, SEEK_END) == 0)) {
        snprintf(path, sizeof path, "%s.new", stem);
        const char *link[] = {"-shared", "-o", path, "-xnone", EMU_LIBRARY, "-lm", "-lc", NULL};
        if (succeeds(start_compiler(v, level, link, log))) rename(path, library);
    }
    close(log);
    if (access(library, F_OK) != 0) return NULL;
    void *handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
    emu_entry entry = NULL;
    if (handle) *(void **)&entry = dlsym(handle, "rapt_kernel");
    if (!entry) snprintf(message, sizeof message, "%s", dlerror());
    return entry;
}

static emu_entry remembered_build(const emu_variant *v, constants level) {
    static struct {
        uint64_t key;
        emu_entry entry;
    } builds[MOST_BUILDS];
    static int count;
    uint64_t key = hashed_text(hashed_text(level, layout_of(v->arch)), v->source);
    key = hashed_text(key, v->generated);
    for (int i = 0; i < v->count; i++) {
        key = hashed_text(key, v->names[i]);
        if (is_constant(v->names[i], level))
            key = hashed(key, (const char *)&v->values[i], sizeof *v->values);
    }
    for (int i = 0; i < count; i++) {
        if (builds[i].key == key) return builds[i].entry;
    }
    emu_entry entry = build(v, level, key);
    if (count < MOST_BUILDS && (entry || level != ALL_CONSTANTS)) {
        builds[count].key = key;
        builds[count++].entry = entry;
    }
    return entry;
}

const char *emu_compile(const emu_variant *v, emu_entry *entry) {
    *entry = NULL;
    if (*v->generated) write_generated(v);
    for (constants level = NO_CONSTANTS; level <= ALL_CONSTANTS && !*entry; level++)
        *entry = remembered_build(v, level);
    return *entry ? NULL : message;
}
