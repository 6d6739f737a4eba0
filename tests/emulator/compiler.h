/* Compiles a kernel's source for the CPU. */
#ifndef RAPT_EMULATOR_COMPILER_H
#define RAPT_EMULATOR_COMPILER_H

#include <stdbool.h>

enum { EMU_MOST_DEFINES = 64, EMU_NAME_BYTES = 48, EMU_PATH_BYTES = 96 };

typedef struct emu_variant {
    char arch[EMU_NAME_BYTES], source[EMU_PATH_BYTES];
    const char *generated; /* lasts only while the variant is compiled */
    int count;
    char names[EMU_MOST_DEFINES][EMU_NAME_BYTES];
    int values[EMU_MOST_DEFINES];
} emu_variant;

typedef void (*emu_entry)(const void *argument);

/* A kernel for one architecture alone, such as sm_90a, is C++ and reports its loads and stores. */
bool emu_is_watched(const emu_variant *variant);

/* Returns null, or what went wrong. The entry needs the variant's values. Not thread-safe. */
const char *emu_compile(const emu_variant *variant, emu_entry *entry);

#endif
