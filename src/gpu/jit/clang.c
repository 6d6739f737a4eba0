/* Compiles for AMD with the clang that ROCm brings, or any other that is new enough. The kernels
 * are C there. No shell is involved. */
#include "core/files.h"
#include "gpu/base/packages.h"
#include "gpu/jit/amd.h"

#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define NEWEST_NAMED_MAJOR 24
#define MAX_CODE_BYTES ((size_t)1 << 28)
#define MAX_REPORT_BYTES 65536
#define SCRATCH_BYTES 1024

static rapt_amd_tool clang;

/* Reads to the end, so that the writer never blocks, and keeps what fits. */
static void drain(int file, char *text, size_t size) {
    size_t used = 0;
    char piece[512];
    for (ssize_t count; (count = read(file, piece, sizeof piece));) {
        if (count < 0 && errno == EINTR) continue;
        if (count < 0) break;
        size_t kept = (size_t)count < size - 1 - used ? (size_t)count : size - 1 - used;
        memcpy(text + used, piece, kept);
        used += kept;
    }
    text[used] = '\0';
}

static int start_program(const char *const *arguments, int output, pid_t *child) {
    posix_spawn_file_actions_t actions;
    int error = posix_spawn_file_actions_init(&actions);
    if (error) return error;
    error = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    if (!error) error = posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
    if (!error) {
        error = posix_spawnp(child, arguments[0], &actions, NULL, (char **)arguments, environ);
    }
    posix_spawn_file_actions_destroy(&actions);
    return error;
}

/* Returns whether it succeeded. `output` gets what it printed, or why it did not start. */
static bool run_program(const char *const *arguments, char *output, size_t size) {
    int ends[2];
    pid_t child = 0;
    int error = pipe2(ends, O_CLOEXEC) == 0 ? 0 : errno;
    if (!error) {
        error = start_program(arguments, ends[1], &child);
        close(ends[1]);
        drain(ends[0], output, size);
        close(ends[0]);
    }
    if (error) {
        snprintf(output, size, "cannot run %.200s: %s", arguments[0], strerror(error));
        return false;
    }
    /* A process that ignores SIGCHLD gets no status; a missing output then shows a failure. */
    int status = 0;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
    return status == 0;
}

static bool try_program(const char *root, const char *rest) {
    char output[1024];
    if (!root) return false;
    snprintf(clang.path, sizeof clang.path, "%s%s", root, rest);
    if (!run_program((const char *[]){clang.path, "--version", NULL}, output, sizeof output) ||
        rapt_number_after(output, "clang version ") < RAPT_OLDEST_CLANG) {
        return false;
    }
    snprintf(clang.version, sizeof clang.version, "%.*s", (int)strcspn(output, "\n"), output);
    return true;
}

static bool try_packages(const char *folder) {
    return try_program(folder, "/_rocm_sdk_core/lib/llvm/bin/clang");
}

static bool search(void) {
    if (try_program(rapt_variable("ROCM_PATH"), "/llvm/bin/clang") ||
        rapt_visit_package_folders(try_packages) || try_program("/opt/rocm", "/llvm/bin/clang") ||
        try_program("amdclang", "")) {
        return true;
    }
    for (int major = NEWEST_NAMED_MAJOR; major >= RAPT_OLDEST_CLANG; major--) {
        char suffix[16];
        snprintf(suffix, sizeof suffix, "-%d", major);
        if (try_program("clang", suffix)) return true;
    }
    return try_program("clang", "");
}

static rapt_status write_source(const char *scratch, const rapt_embedded *source) {
    char file[PATH_MAX];
    snprintf(file, sizeof file, "%s/%s", scratch, source->name);
    rapt_make_parents(file);
    return rapt_file_replace(AT_FDCWD, file, source->start, strlen(source->start), 0600);
}

static rapt_status compile_in(const char *scratch, const rapt_recipe *recipe, rapt_binary *binary) {
    for (int i = 0; i < recipe->source_count; i++) {
        RAPT_TRY(write_source(scratch, recipe->sources[i]));
    }
    const rapt_embedded generated = {RAPT_GENERATED_NAME, recipe->generated, NULL};
    if (recipe->generated) RAPT_TRY(write_source(scratch, &generated));
    char cpu[64], input[PATH_MAX], output[PATH_MAX];
    snprintf(cpu, sizeof cpu, "-mcpu=%s", recipe->arch);
    snprintf(input, sizeof input, "%s/%s", scratch, recipe->sources[0]->name);
    snprintf(output, sizeof output, "%s/kernel.hsaco", scratch);
    const char *arguments[RAPT_MAX_OPTIONS + 16] = {clang.path,   "--target=amdgcn-amd-amdhsa",
                                                    cpu,          rapt_code_object_option(recipe),
                                                    "-std=gnu11", "-ffreestanding",
                                                    "-nostdinc",  "-I",
                                                    scratch,      "-o",
                                                    output,       "-xc",
                                                    input};
    int count = 0;
    while (arguments[count]) count++;
    for (int i = 0; i < recipe->option_count; i++) arguments[count++] = recipe->options[i];

    binary->report = malloc(MAX_REPORT_BYTES);
    if (!binary->report)
        return rapt_fail(RAPT_OUT_OF_MEMORY, "no memory to compile %s", recipe->name);
    if (!run_program(arguments, binary->report, MAX_REPORT_BYTES) || access(output, F_OK) != 0) {
        return rapt_compile_failure(recipe, binary->report);
    }
    return rapt_file_read(AT_FDCWD, output, MAX_CODE_BYTES, &binary->code, &binary->size);
}

static int remove_file(const char *file, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    remove(file);
    return 0;
}

static rapt_status compile(const rapt_recipe *recipe, rapt_binary *binary) {
    const char *temporary = rapt_variable("TMPDIR");
    if (!temporary || temporary[0] != '/') temporary = "/tmp";
    char scratch[SCRATCH_BYTES];
    snprintf(scratch, sizeof scratch, "%s/rapt-XXXXXX", temporary);
    if (!mkdtemp(scratch)) {
        return rapt_fail(RAPT_FILE_ERROR, "cannot make a folder in %s to compile in: %s", temporary,
                         strerror(errno));
    }
    rapt_status status = compile_in(scratch, recipe, binary);
    nftw(scratch, remove_file, 8, FTW_DEPTH | FTW_PHYS);
    return status;
}

const rapt_amd_tool *rapt_find_clang(const char *named) {
    clang.compile = compile;
    return (named ? try_program(named, "") : search()) ? &clang : NULL;
}
