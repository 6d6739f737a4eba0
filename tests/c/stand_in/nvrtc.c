/* Compiles nothing, at once: its code is a line of text that names the architecture. */
#include "gpu/driver/cuda_api.h"
#include "machine.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define QUORUM_MILLISECONDS 60000

RAPT_NVRTC_FUNCTIONS(EXPORT)

struct _nvrtcProgram {
    char code[sizeof stand_in.last_options];
};

static const char *report(void) {
    const char *planted = getenv("STAND_IN_REPORT");
    return planted ? planted : "0 bytes stack frame, 0 bytes spill stores\nUsed 32 registers\n";
}

unsigned nvrtcVersion(int *major, int *minor) {
    *major = 13;
    *minor = stand_in.nvrtc_minor;
    return 0;
}

/* The last three are unknown to NVRTC 12.8, which STAND_IN_OLD_NVRTC stands for. */
static const int known_archs[] = {80, 86, 87, 89, 90, 100, 120, 103, 110, 121};

static size_t known_count(void) {
    return sizeof known_archs / sizeof *known_archs - (getenv("STAND_IN_OLD_NVRTC") ? 3 : 0);
}

unsigned nvrtcGetNumSupportedArchs(int *count) {
    *count = (int)known_count();
    return 0;
}

unsigned nvrtcGetSupportedArchs(int *archs) {
    memcpy(archs, known_archs, known_count() * sizeof *archs);
    return 0;
}

const char *nvrtcGetErrorString(unsigned error) {
    (void)error;
    return "planted fault";
}

unsigned nvrtcCreateProgram(struct _nvrtcProgram **program, const char *source, const char *name,
                            int count, const char *const *headers, const char *const *names) {
    MAY_FAIL();
    INSIST(*source && strncmp(name, "gpu/", strlen("gpu/")) == 0);
    for (int i = 0; i < count; i++) INSIST(*headers[i] && *names[i]);
    *program = calloc(1, sizeof **program);
    INSIST(*program);
    return 0;
}

unsigned nvrtcDestroyProgram(struct _nvrtcProgram **program) {
    free(*program);
    *program = NULL;
    return 0;
}

unsigned nvrtcCompileProgram(struct _nvrtcProgram *program, int count, const char *const *options) {
    MAY_FAIL();
    stand_in.compilations++;
    for (int waited = 0; stand_in.compilations < stand_in.compile_quorum; waited++) {
        INSIST(waited < QUORUM_MILLISECONDS);
        usleep(1000);
    }
    char arch[24];
    INSIST(count && sscanf(options[0], "--gpu-architecture=%23s", arch) == 1);
    char *end = program->code + sprintf(program->code, STAND_IN_CODE "%s", arch);
    for (int i = 1; i < count; i++) end += sprintf(end, " %.63s", options[i]);

    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    memcpy(stand_in.last_options, program->code, sizeof program->code);
    pthread_mutex_unlock(&lock);
    return 0;
}

unsigned nvrtcGetProgramLogSize(struct _nvrtcProgram *program, size_t *size) {
    MAY_FAIL();
    INSIST(program);
    *size = strlen(report()) + 1;
    return 0;
}

unsigned nvrtcGetProgramLog(struct _nvrtcProgram *program, char *log) {
    MAY_FAIL();
    INSIST(program);
    memcpy(log, report(), strlen(report()) + 1);
    return 0;
}

static size_t code_size(const struct _nvrtcProgram *program) {
    INSIST(program->code[0]);
    size_t size = strlen(program->code) + 1;
    return size > stand_in.code_bytes ? size : stand_in.code_bytes;
}

unsigned nvrtcGetCUBINSize(struct _nvrtcProgram *program, size_t *size) {
    MAY_FAIL();
    *size = code_size(program);
    return 0;
}

unsigned nvrtcGetCUBIN(struct _nvrtcProgram *program, char *code) {
    MAY_FAIL();
    memset(code, 0, code_size(program));
    memcpy(code, program->code, strlen(program->code) + 1);
    return 0;
}
