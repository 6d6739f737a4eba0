/* usage: rapt_host_tests [PATTERN], where a pattern such as 'cache*' matches FILE/TEST. */
#include "harness.h"

#include "core/files.h"

#include <fnmatch.h>
#include <ftw.h>
#include <glob.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_TESTS 256

typedef struct test {
    char name[128];
    void (*run)(void);
} test;

static test tests[MAX_TESTS];
static size_t test_count;
static char log_text[1 << 16];

void add_test(const char *file, const char *name, void (*run)(void)) {
    const char *stem = strrchr(file, '/') + strlen("/test_");
    if (test_count == MAX_TESTS) abort();
    test *added = &tests[test_count++];
    snprintf(added->name, sizeof added->name, "%.*s/%s", (int)strcspn(stem, "."), stem, name);
    added->run = run;
}

void check_holds(const char *text, const char *words, const char *file, int line) {
    if (!strstr(text, words)) fail_at(file, line, "\"%s\" lacks \"%s\"", text, words);
}

void check_status(rapt_status got, rapt_status wanted, const char *words, const char *file,
                  int line) {
    if (got != wanted) {
        fail_at(file, line, "status %d, not %d (%s)", got, wanted, got ? rapt_last_error() : words);
    }
    if (got) check_holds(rapt_last_error(), words, file, line);
}

void skip_because(const char *reason) {
    printf("skipped: %s\n", reason);
    exit(EXIT_SUCCESS);
}

static void keep_line(void *data, const char *line) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    rapt_append(data, sizeof log_text, "\n", line);
    pthread_mutex_unlock(&lock);
}

const char *logged(void) {
    return log_text;
}

pid_t start_process(void (*body)(void)) {
    fflush(NULL);
    pid_t process = fork();
    assert_true(process >= 0);
    if (process) return process;
    body();
    exit(EXIT_SUCCESS);
}

void finish_process(pid_t process) {
    int status;
    assert_int_equal(waitpid(process, &status, 0), process);
    assert_int_equal(status, 0);
}

void write_file(const char *path, const void *data, size_t size) {
    assert_ok(rapt_file_replace(AT_FDCWD, path, data, size, 0600));
}

void write_text(const char *path, const char *text) {
    write_file(path, text, strlen(text));
}

char *read_file(const char *path, size_t *size) {
    char *data;
    assert_ok(rapt_file_read(AT_FDCWD, path, SIZE_MAX / 2, &data, size));
    return data;
}

size_t find_files(const char *pattern, char first[256]) {
    glob_t found;
    if (glob(pattern, 0, NULL, &found) != 0) return 0;
    size_t count = found.gl_pathc;
    if (first) snprintf(first, 256, "%s", found.gl_pathv[0]);
    globfree(&found);
    return count;
}

static void set_environment(void) {
    const char *const cleared[] = {"RAPT_KERNELS",    "RAPT_PACKS",     "RAPT_TUNING",
                                   "RAPT_TRAP_STUCK", "RAPT_LINE_INFO", "RAPT_CACHE_MB",
                                   "RAPT_HIPRTC",     "XDG_CACHE_HOME"};
    for (size_t i = 0; i < COUNT(cleared); i++) unsetenv(cleared[i]);
    setenv("RAPT_CUDA_DRIVER", STAND_IN_LIBRARY, 1);
    setenv("RAPT_HIP_RUNTIME", STAND_IN_LIBRARY, 1);
    setenv("RAPT_NVRTC", STAND_IN_LIBRARY, 1);
    setenv("RAPT_CLANG", STAND_IN_CLANG, 1);
    setenv("RAPT_CACHE_DIR", CACHE, 1);
    umask(022);
    rapt_set_log(keep_line, log_text);
}

static int remove_file(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static bool passes(const test *t) {
    char folder[] = "/tmp/rapt-test-XXXXXX";
    if (!mkdtemp(folder)) return false;
    fflush(NULL);
    pid_t process = fork();
    if (process == 0) {
        assert_int_equal(chdir(folder), 0);
        t->run();
        exit(EXIT_SUCCESS);
    }
    int status = -1;
    if (process > 0) waitpid(process, &status, 0);
    nftw(folder, remove_file, 8, FTW_DEPTH | FTW_PHYS);
    if (status) fprintf(stderr, "FAILED %s\n", t->name);
    return status == 0;
}

int main(int argc, char **argv) {
    int ran = 0, failed = 0;
    set_environment();
    for (size_t i = 0; i < test_count; i++) {
        if (argc > 1 && fnmatch(argv[1], tests[i].name, 0) != 0) continue;
        ran++;
        failed += !passes(&tests[i]);
    }
    printf("%d of %d tests failed\n", failed, ran);
    return failed || !ran;
}
