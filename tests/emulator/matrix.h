/* The matrix instructions that only some of AMD's cards have. A kernel is compiled once for each
 * register layout, so it learns of them at run time. */
#ifndef RAPT_EMULATOR_MATRIX_H
#define RAPT_EMULATOR_MATRIX_H

#include "emulator/machine.h"

#pragma GCC visibility push(default)

typedef enum emu_number { EMU_HALF, EMU_BRAIN, EMU_SINGLE, EMU_OCP, EMU_FNUZ } emu_number;

/* Those of the card that runs the launch. */
typedef struct emu_matrix_unit {
    bool has_fp8, fnuz;
    bool wide;    /* 32 k of 16 bits, and 128 of fp8 */
    bool flushes; /* 16-bit subnormal inputs count as zeros */
} emu_matrix_unit;

extern emu_matrix_unit emu_unit;

emu_matrix_unit emu_unit_of(const char *arch);

/* An instruction to which each lane gives `count` neighbouring k on each side. */
void emu_multiply_runs(emu_layout layout, emu_number type, int count, float *sum, const void *a,
                       const void *b);

#pragma GCC visibility pop

#endif
