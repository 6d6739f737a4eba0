/* All that a kernel compiled for the CPU knows of the machine that runs it. Each GPU thread is a
 * fiber, and each instruction that is more than arithmetic is a call. A call that breaks a rule of
 * the hardware does not return, and fails the launch. */
#ifndef RAPT_EMULATOR_MACHINE_H
#define RAPT_EMULATOR_MACHINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { EMU_STACK_BYTES = 256 << 10 };

/* The running thread. */
typedef struct emu_view {
    int thread, block, block_count, threads, shared_bytes;
    char *shared;
    const int *defines;
    /* Its stack stands for its registers, and each word has a stamp: `fences` when it was last
     * touched, or more than `finished` while a product in flight owns it. */
    uintptr_t stack;
    uint32_t *stamps, fences, finished;
} emu_view;

extern emu_view emu;

/* The kernel's entry point. */
void rapt_kernel(const void *argument);

__attribute__((noreturn, format(printf, 1, 2))) void emu_fail(const char *format, ...);

/* lanes.c */
void emu_warp_barrier(void);
uint32_t emu_shuffle(uint32_t x, int lane);
uint64_t emu_ballot(bool vote);
void emu_ldmatrix(uint32_t word[4], int offset, bool transposed);
void emu_stmatrix(int offset, const uint32_t word[4], bool transposed);

/* matrix.c */
typedef enum emu_layout { EMU_MMA, EMU_MFMA, EMU_WMMA11, EMU_WMMA12 } emu_layout;
void emu_multiply(emu_layout layout, bool bf16, float *sum, const uint32_t *a, const uint32_t *b);

/* barriers.c. A `site` is a file and a line, for messages. */
bool emu_barrier(bool vote); /* returns whether any thread voted */
void emu_named_barrier(int id, int threads, bool waits, const char *site);
void emu_share_registers(int blocks);
void emu_set_registers(int count, bool takes, const char *site);

/* mbarriers.c */
void emu_mbarrier_init(int barrier, int arrivals, const char *name, int index);
void emu_arrive(int barrier, int bytes);
void emu_wait(int barrier, int parity, const char *site);
bool emu_peek(int barrier, int parity, const char *site);

/* copies.c */
void emu_copy_async(int offset, const void *bytes16);
void emu_copy_commit(void);
void emu_copy_wait(int pending);
void emu_arrive_after_copies(int barrier);

/* tma.c */
void emu_check_map(const void *map);
void emu_box_load(int to, const void *map, const int corner[5], int barrier);
void emu_box_store(const void *map, const int corner[5], int from);
void emu_bulk_load(int to, const void *from, int bytes, int barrier);
void emu_stores_commit(void);
void emu_stores_wait_read(void);

/* wgmma.c */
typedef enum emu_element { EMU_F16, EMU_BF16, EMU_E4M3 } emu_element;
enum { EMU_TRANSPOSE_A = 1, EMU_TRANSPOSE_B = 2, EMU_ADD = 4 };
void emu_products_fence(void);
/* A is in `words`, or if those are null behind the descriptor `a`. */
void emu_wgmma(emu_element element, int flags, float *sum, int count, const uint32_t *words,
               uint64_t a, uint64_t b);
void emu_products_commit(void);
void emu_products_wait(int pending);
__attribute__((noreturn)) void emu_touched_in_flight(uint32_t stamp, bool writes);

/* tmem.c and tcgen05.c */
void emu_tmem_allocate(int slot, int columns);
void emu_tmem_relinquish(void);
void emu_tmem_free(uint32_t address, int columns);
void emu_tmem_fence_before(void);
void emu_tmem_fence_after(void);
void emu_tmem_load(float *registers, int count, uint32_t address);
void emu_tmem_store(uint32_t address, const uint32_t *words, int count);
void emu_tmem_wait(bool stores);
/* `a` is an address in tensor memory if A is `held` there, and else a descriptor. */
void emu_tmem_mma(bool fp8, bool held, uint32_t sum, uint64_t a, uint64_t b, uint32_t instruction,
                  bool add);
void emu_tmem_commit(int barrier);

/* shared.c and global.c */
void emu_access_shared(int offset, int bytes, bool writes);
void emu_drop_reads(bool drops);
void emu_proxy_fence(void);

typedef enum emu_access { EMU_READ, EMU_FRESH_READ, EMU_WRITE, EMU_ATOMIC } emu_access;
void emu_access_global(const void *at, size_t bytes, emu_access access);
void emu_global_fence(void);
void emu_signal(const void *at, bool releases); /* an atomic change of a counter */
void emu_acquire(const int *at);
void emu_poll(const char *site); /* one pass of a loop that waits for a counter */

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
