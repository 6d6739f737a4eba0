/* Stands in for NVRTC: it writes the line that module.h describes. `clang` does so for AMD. */
#include "gpu/driver/cuda_api.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it makes a declaration. */
#define DECLARE(result, name, parameters)                                                          \
    __attribute__((visibility("default"))) result name parameters;
RAPT_NVRTC_FUNCTIONS(DECLARE)

#define ARCH_OPTION "--gpu-architecture="

struct _nvrtcProgram {
    char source[128], code[1 << 19];
    const char *generated;
};

unsigned nvrtcVersion(int *major, int *minor) {
    *major = 13;
    *minor = 0;
    return 0;
}

/* As NVRTC 12.8, it does not know sm_103. */
static const int known_archs[] = {80, 86, 90, 100};

unsigned nvrtcGetNumSupportedArchs(int *count) {
    *count = sizeof known_archs / sizeof *known_archs;
    return 0;
}

unsigned nvrtcGetSupportedArchs(int *archs) {
    memcpy(archs, known_archs, sizeof known_archs);
    return 0;
}

const char *nvrtcGetErrorString(unsigned result) {
    return result ? "out of memory" : "no error";
}

unsigned nvrtcCreateProgram(struct _nvrtcProgram **program, const char *text, const char *name,
                            int header_count, const char *const *headers,
                            const char *const *header_names) {
    (void)text;
    *program = calloc(1, sizeof **program);
    if (!*program) return NVRTC_ERROR_OUT_OF_MEMORY;
    snprintf((*program)->source, sizeof(*program)->source, "%s", name);
    for (int i = 0; i < header_count; i++) {
        if (!strcmp(header_names[i], "rules/generated.h")) (*program)->generated = headers[i];
    }
    return 0;
}

unsigned nvrtcDestroyProgram(struct _nvrtcProgram **program) {
    free(*program);
    return 0;
}

unsigned nvrtcCompileProgram(struct _nvrtcProgram *program, int count, const char *const *options) {
    FILE *code = fmemopen(program->code, sizeof program->code, "w");
    if (!code) return NVRTC_ERROR_OUT_OF_MEMORY;
    for (int i = 0; i < count; i++) {
        if (strncmp(options[i], ARCH_OPTION, strlen(ARCH_OPTION)) == 0)
            fprintf(code, "%s %s", options[i] + strlen(ARCH_OPTION), program->source);
    }
    for (int i = 0; i < count; i++) {
        if (strncmp(options[i], "-D", 2) == 0) fprintf(code, " %s", options[i]);
    }
    fprintf(code, "\n%s", program->generated ? program->generated : "");
    fclose(code);
    return 0;
}

unsigned nvrtcGetProgramLogSize(struct _nvrtcProgram *program, size_t *size) {
    (void)program;
    *size = 1;
    return 0;
}

unsigned nvrtcGetProgramLog(struct _nvrtcProgram *program, char *log) {
    (void)program;
    log[0] = '\0';
    return 0;
}

unsigned nvrtcGetCUBINSize(struct _nvrtcProgram *program, size_t *size) {
    *size = strlen(program->code) + 1;
    return 0;
}

unsigned nvrtcGetCUBIN(struct _nvrtcProgram *program, char *code) {
    memcpy(code, program->code, strlen(program->code) + 1);
    return 0;
}
