/* What the stand-in's CUDA and HIP sides share. */
#ifndef RAPT_TESTS_STAND_IN_MACHINE_H
#define RAPT_TESTS_STAND_IN_MACHINE_H

#include "stand_in.h"

#define INSIST(condition) ((condition) ? (void)0 : broken_rule(__func__, #condition))
#define MAY_FAIL()                                                                                 \
    if (is_failing(__func__)) return stand_in.failure

/* NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are parts of a declaration. */
#define EXPORT(result, name, parameters)                                                           \
    __attribute__((visibility("default"))) result name parameters;

/* A function's handle is its module's. */
typedef struct module {
    int card;
    const void *image; /* HIP keeps the caller's */
    char arch[24];
    unsigned threads, argument_bytes; /* 0 where the code does not say */
    unsigned allowed_shared_bytes;
} module;

_Noreturn void broken_rule(const char *call, const char *rule);
bool is_failing(const char *call);
int card_count(void);
const char *card_name(int card);
int card_shared_bytes(int card);

/* Reads a cubin, an AMD code object or the stand-in's own code. */
void read_code(const void *code, module *m);

module *module_load(const void *code);
void module_unload(module *m);
void record_launch(const module *m, stand_in_launch launch, const void *argument, size_t size);

#endif
