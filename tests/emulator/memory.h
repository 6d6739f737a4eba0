/* How the models of instructions reach shared memory and mbarriers. */
#ifndef RAPT_EMULATOR_MEMORY_H
#define RAPT_EMULATOR_MEMORY_H

#include "emulator/grid.h"

/* The bytes that a swizzle permutes, and the grain at which asynchronous reads are tracked. */
enum { EMU_LINE_BYTES = 128 };

/* Fails unless the bytes lie in the block's shared memory, at a multiple of `alignment`. */
void emu_check_shared(const char *instruction, int offset, int bytes, int alignment);

/* Accesses that the running warp starts and an agent carries out, as `event`. They fail on a race.
 * The caller moves the bytes at once: with no race, nothing can tell when they moved. */
void emu_async_write(emu_event event, int offset, int bytes);
void emu_async_read(emu_event event, int line);

/* The warp's loads of shared memory are over: it has fenced, or is taken to have used them. */
void emu_loads_land(void);

/* Where a swizzle of `span` bytes (32, 64 or 128; 16 is none) puts an offset. */
static inline int emu_swizzled(int offset, int span) {
    return offset ^ (offset >> 7 & (span / 16 - 1)) << 4;
}

/* The event of a load that completes on an mbarrier, and its completion. */
emu_event emu_mbarrier_load(int barrier);
void emu_mbarrier_credit(int barrier, int bytes);

/* An arrival that tells of `event` and of nothing else. */
void emu_mbarrier_signal(int barrier, emu_event event);

/* For messages. */
const char *emu_mbarrier_name(int index);
emu_text emu_last_wait(void);
bool emu_uses_tmem(void);

#endif
