#include "emulator/fiber.h"
#include "emulator/machine.h"

#include <stdint.h>
#include <sys/mman.h>

#ifdef EMU_ASAN
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#endif

enum { STACK_BYTES = EMU_STACK_BYTES, GUARD_BYTES = 64 << 10, CACHE_LINE = 64 };

static void (*fiber_body)(void);
static emu_fiber *leaving;

static void arrive(void *fake_stack) {
#ifdef EMU_ASAN
    __sanitizer_finish_switch_fiber(fake_stack, &leaving->stack, &leaving->stack_bytes);
#else
    (void)fake_stack;
#endif
}

static void begin(void) {
    arrive(NULL);
    fiber_body();
}

#ifdef __x86_64__
/* swapcontext makes a system call, which would be most of the emulator's time. */
void emu_swap_stacks(emu_registers *from, emu_registers *to);
__asm__(".text\n.hidden emu_swap_stacks\n.globl emu_swap_stacks\nemu_swap_stacks:\n"
        "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

static void aim(emu_fiber *fiber) {
    uintptr_t *top = (uintptr_t *)((char *)fiber->stack + fiber->stack_bytes);
    *--top = 0;
    *--top = (uintptr_t)begin;
    for (int saved = 0; saved < 6; saved++) *--top = 0;
    fiber->registers = top;
}
#else
#define emu_swap_stacks swapcontext

static void aim(emu_fiber *fiber) {
    getcontext(&fiber->registers);
    fiber->registers.uc_stack =
        (stack_t){.ss_sp = (void *)fiber->stack, .ss_size = fiber->stack_bytes};
    makecontext(&fiber->registers, begin, 0);
}
#endif

bool emu_fiber_reset(emu_fiber *fiber, void (*body)(void)) {
    static unsigned made;
    if (!fiber->stack) {
        char *memory = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (memory == MAP_FAILED || mprotect(memory, GUARD_BYTES, PROT_NONE)) return false;
        fiber->stack = memory + GUARD_BYTES;
        /* Staggered, or the tops of all stacks would fight over the same sets of the cache. */
        fiber->stack_bytes = STACK_BYTES - made++ % 64 * 5 * CACHE_LINE;
    }
    fiber_body = body;
    aim(fiber);
    return true;
}

void emu_fiber_abandon(const emu_fiber *fiber) {
#ifdef EMU_ASAN
    __asan_unpoison_memory_region(fiber->stack, fiber->stack_bytes);
#else
    (void)fiber;
#endif
}

void emu_fiber_switch(emu_fiber *from, emu_fiber *to, bool for_good) {
    void *fake_stack = NULL;
    leaving = from;
#ifdef EMU_ASAN
    __sanitizer_start_switch_fiber(for_good ? NULL : &fake_stack, to->stack, to->stack_bytes);
#else
    (void)for_good;
#endif
    emu_swap_stacks(&from->registers, &to->registers);
    arrive(fake_stack);
}
