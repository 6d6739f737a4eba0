#include "gpu/jit/compiler.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

const rapt_compiler *rapt_compiler_of(rapt_device device) {
    return device == RAPT_CUDA ? &rapt_nvrtc : &rapt_amd_compiler;
}

const rapt_build *rapt_compilable_build(const rapt_build *builds, int count) {
    const rapt_compiler *compiler = rapt_compiler_of(builds->target.device);
    const char *version, *path;
    if (count == 1 || !compiler->knows || compiler->find(&version, &path)) return builds;
    for (int i = 0; i < count; i++) {
        if (compiler->knows(builds[i].arch)) return &builds[i];
    }
    return builds;
}

void rapt_binary_free(rapt_binary *binary) {
    free(binary->code);
    free(binary->report);
    *binary = (rapt_binary){0};
}

rapt_status rapt_compile_failure(const rapt_recipe *recipe, const char *report) {
    /* Warnings must not push the first error out of the message. */
    const char *from = strstr(report, "error");
    while (from && from > report && from[-1] != '\n') from--;
    return rapt_fail(RAPT_COMPILE_ERROR, "%s did not compile for %s:\n%s", recipe->name,
                     recipe->arch, from ? from : report);
}

static int larger(int number, const char *digits) {
    long other = strtol(digits, NULL, 10);
    return other > number && other <= INT_MAX ? (int)other : number;
}

int rapt_number_after(const char *report, const char *label) {
    int number = 0;
    for (const char *at = report; (at = strstr(at, label)); at++) {
        number = larger(number, at + strlen(label));
    }
    return number;
}

int rapt_number_before(const char *report, const char *label) {
    int number = 0;
    for (const char *at = report; (at = strstr(at, label)); at++) {
        const char *digits = at;
        while (digits > report && isdigit((unsigned char)digits[-1])) digits--;
        number = larger(number, digits);
    }
    return number;
}
