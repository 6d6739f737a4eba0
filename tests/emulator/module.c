#include "emulator/module.h"
#include "emulator/compiler.h"
#include "emulator/grid.h"
#include "emulator/matrix.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct emu_module {
    emu_variant variant;
    emu_entry entry;
    bool has_run;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static bool parse(const char *code, emu_variant *v) {
    int used = 0;
    if (sscanf(code, "%47s %95s%n", v->arch, v->source, &used) != 2) return false;
    for (code += used; *code == ' ' && v->count < EMU_MOST_DEFINES; code += used, v->count++) {
        if (sscanf(code, " -D%47[^=]=%d%n", v->names[v->count], &v->values[v->count], &used) != 2)
            return false;
    }
    v->generated = code + 1;
    return *code == '\n';
}

const char *emu_load(const char *code, emu_module **module) {
    emu_module *m = calloc(1, sizeof *m);
    const char *failure = "this is not the emulator's own code";
    if (m && parse(code, &m->variant)) {
        pthread_mutex_lock(&lock);
        failure = emu_compile(&m->variant, &m->entry);
        pthread_mutex_unlock(&lock);
    }
    if (failure) free(m);
    *module = failure ? NULL : m;
    return failure;
}

/* Adds a line to the file that $RAPT_EMULATOR_LOG names, which shows what the tests have run. */
static const char *log_first_run(emu_module *m) {
    const char *path = getenv("RAPT_EMULATOR_LOG");
    if (m->has_run || !path) return NULL;
    m->has_run = true;
    FILE *log = fopen(path, "ae");
    if (!log) return "the file that RAPT_EMULATOR_LOG names cannot be opened";
    fprintf(log, "%s %s\n", m->variant.arch, m->variant.source);
    fclose(log);
    return NULL;
}

const char *emu_start(emu_module *m, unsigned blocks, unsigned threads, unsigned shared_bytes,
                      const void *argument) {
    emu_launch launch = {.entry = m->entry,
                         .defines = m->variant.values,
                         .lanes = strncmp(m->variant.arch, "gfx9", 4) == 0 ? 64 : 32,
                         .threads = (int)threads,
                         .shared_bytes = (int)shared_bytes,
                         .blocks = (int)blocks,
                         .watched = emu_is_watched(&m->variant),
                         .argument = argument};
    pthread_mutex_lock(&lock);
    emu_unit = emu_unit_of(m->variant.arch);
    const char *failure = emu_run(&launch);
    if (!failure) failure = log_first_run(m);
    pthread_mutex_unlock(&lock);
    return failure;
}
