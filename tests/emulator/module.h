/* Kernels compiled for the CPU. The stand-in compilers do no work: their "code" is the line
 *
 *     <architecture> <source> -D<name>=<value> ...
 *
 * and then the text of rules/generated.h, if the kernel has one. Loading it
 * compiles that source of the tree with the host's compiler. */
#ifndef RAPT_EMULATOR_MODULE_H
#define RAPT_EMULATOR_MODULE_H

/* What a stand-in call returns when it fails. */
#define EMU_FAILED 999

typedef struct emu_module emu_module;

/* These return null, or what went wrong. They are thread-safe. */
const char *emu_load(const char *code, emu_module **module);
const char *emu_start(emu_module *module, unsigned blocks, unsigned threads, unsigned shared_bytes,
                      const void *argument);

#endif
