#include "gpu/jit/compiler.h"

#include <ctype.h>
#include <glob.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_FOLDERS 4

const rapt_compiler *rapt_compiler_of(rapt_device device) {
    return device == RAPT_CUDA ? &rapt_nvrtc : &rapt_amd_clang;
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

typedef struct folder_list {
    int count;
    char paths[MAX_FOLDERS][PATH_MAX];
} folder_list;

static void add_folder_of(folder_list *list, const char *file) {
    const char *name = strstr(file, "/site-packages/");
    if (!name) name = strstr(file, "/dist-packages/");
    if (!name || list->count == MAX_FOLDERS) return;
    char *folder = list->paths[list->count];
    snprintf(folder, PATH_MAX, "%.*s", (int)(strchr(name + 1, '/') - file), file);
    for (int i = 0; i < list->count; i++) {
        if (strcmp(list->paths[i], folder) == 0) return;
    }
    list->count++;
}

static int add_loaded_object(struct dl_phdr_info *object, size_t size, void *list) {
    (void)size;
    if (object->dlpi_name) add_folder_of(list, object->dlpi_name);
    return 0;
}

static void add_environment(folder_list *list, const char *variable) {
    const char *prefix = rapt_variable(variable);
    if (!prefix) return;
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/lib/python3*/site-packages/", prefix);
    glob_t found;
    if (glob(pattern, GLOB_MARK, NULL, &found) != 0) return;
    for (size_t i = 0; i < found.gl_pathc; i++) add_folder_of(list, found.gl_pathv[i]);
    globfree(&found);
}

bool rapt_visit_package_folders(bool (*visit)(const char *folder)) {
    folder_list list = {0};
    char program[PATH_MAX] = "";
    if (readlink("/proc/self/exe", program, sizeof program - 1) > 0) add_folder_of(&list, program);
    dl_iterate_phdr(add_loaded_object, &list);
    add_environment(&list, "VIRTUAL_ENV");
    add_environment(&list, "CONDA_PREFIX");
    for (int i = 0; i < list.count; i++) {
        if (visit(list.paths[i])) return true;
    }
    return false;
}
