/* Reports a Hopper kernel's loads and stores to the machine. The kernel is compiled with
 * -fsanitize=thread, which calls these before each access, and is linked without that runtime. */
#ifndef RAPT_EMULATOR_WATCH_H
#define RAPT_EMULATOR_WATCH_H

#include "emulator/machine.h"

#define EMU_HOOK extern "C" __attribute__((used, noinline)) EMU_UNWATCHED

static inline EMU_UNWATCHED void emu_watch(const void *at, size_t bytes, bool writes) {
    uintptr_t own = (uintptr_t)at - emu.stack;
    uintptr_t shared = (uintptr_t)at - (uintptr_t)emu.shared;
    if (__builtin_expect(own < EMU_STACK_BYTES, 1)) {
        uint32_t *stamp = emu.stamps + own / 4;
        for (size_t n = 0; n < bytes; n += 4, stamp++) {
            if (__builtin_expect(*stamp > emu.finished, 0)) emu_touched_in_flight(*stamp, writes);
            *stamp = emu.fences;
        }
    } else if (shared < (uintptr_t)emu.shared_bytes) {
        emu_access_shared((int)shared, (int)bytes, writes);
    } else if (bytes) {
        emu_access_global(at, bytes, writes ? EMU_WRITE : EMU_READ);
    }
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the compiler chooses these names. */
#define EMU_HOOKS(kind, bytes)                                                                     \
    EMU_HOOK void __tsan_##kind##read##bytes(void *at) {                                           \
        emu_watch(at, bytes, false);                                                               \
    }                                                                                              \
    EMU_HOOK void __tsan_##kind##write##bytes(void *at) {                                          \
        emu_watch(at, bytes, true);                                                                \
    }
EMU_HOOKS(, 1)
EMU_HOOKS(, 2)
EMU_HOOKS(, 4)
EMU_HOOKS(, 8)
EMU_HOOKS(, 16)
EMU_HOOKS(unaligned_, 2)
EMU_HOOKS(unaligned_, 4)
EMU_HOOKS(unaligned_, 8)
EMU_HOOKS(unaligned_, 16)

EMU_HOOK void __tsan_read_range(void *at, long bytes) {
    emu_watch(at, (size_t)bytes, false);
}

EMU_HOOK void __tsan_write_range(void *at, long bytes) {
    emu_watch(at, (size_t)bytes, true);
}

EMU_HOOK void __tsan_init(void) {}

EMU_HOOK void *__tsan_memset(void *to, int byte, size_t bytes) {
    emu_watch(to, bytes, true);
    return __builtin_memset(to, byte, bytes);
}

EMU_HOOK void *__tsan_memmove(void *to, const void *from, size_t bytes) {
    emu_watch(from, bytes, false);
    emu_watch(to, bytes, true);
    return __builtin_memmove(to, from, bytes);
}

EMU_HOOK void *__tsan_memcpy(void *to, const void *from, size_t bytes) {
    return __tsan_memmove(to, from, bytes);
}

/* For rapt_atomic_or. */
EMU_HOOK uint32_t __tsan_atomic32_fetch_or(volatile void *at, uint32_t bits, int) {
    uint32_t before = *(uint32_t *)at;
    *(uint32_t *)at = before | bits;
    return before;
}
/* NOLINTEND(bugprone-reserved-identifier) */

#endif
