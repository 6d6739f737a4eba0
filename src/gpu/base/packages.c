#include "gpu/base/packages.h"

#include "core/settings.h"

#include <glob.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define MAX_FOLDERS 4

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
