/* How the model of tcgen05's products reaches tensor memory. */
#ifndef RAPT_EMULATOR_TMEM_H
#define RAPT_EMULATOR_TMEM_H

#include "emulator/operand.h"

enum { EMU_TMEM_LANES = 128, EMU_TMEM_STRIPS = EMU_TMEM_LANES / EMU_STRIP_ROWS };

/* The columns of 16 lanes. */
emu_strip *emu_tmem_strip(int strip);

/* The running thread's product, `event`, reads these columns of every lane, or makes its sum in
 * them. They fail on a race, and return the first column. Products with the same `shape`, which is
 * not 0, may follow each other on one sum. */
int emu_tmem_product_reads(emu_event event, uint32_t address, int columns);
int emu_tmem_product_writes(emu_event event, uint32_t address, int columns, uint32_t shape);

#endif
