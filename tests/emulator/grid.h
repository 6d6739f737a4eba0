/* The running grid, as the models of instructions see it: its blocks, warps and threads, and how
 * an instruction makes lanes meet or wait. */
#ifndef RAPT_EMULATOR_GRID_H
#define RAPT_EMULATOR_GRID_H

#include "emulator/clock.h"
#include "emulator/fiber.h"
#include "emulator/machine.h"

enum { EMU_MOST_THREADS = 1024, EMU_MOST_LANES = 64, EMU_POISON = 0xff };

typedef struct emu_launch {
    void (*entry)(const void *argument);
    const int *defines;
    int lanes, threads, shared_bytes, blocks;
    bool watched; /* the kernel reports its loads and stores, so races can be found */
    const void *argument;
} emu_launch;

/* Runs a whole grid. Returns null, or the rule that the kernel broke. Not thread-safe. */
const char *emu_run(const emu_launch *launch);

typedef struct emu_request emu_request;
typedef struct emu_warp emu_warp;

typedef struct emu_text {
    char text[256];
} emu_text;

typedef struct emu_instruction {
    const char *name;
    enum { EMU_EVERY_LANE, EMU_LIVE_LANES, EMU_ONE_LANE } takes;
    /* Carries it out, or returns false to be asked again later. It gets the first lane's request
     * and, unless it takes one lane, finds the others in emu_now.warp->requests. */
    bool (*answer)(emu_request *request);
    emu_text (*awaited)(const emu_request *request); /* for one that may return false */
} emu_instruction;

/* An instruction with more operands puts this at the start of a struct of its own. */
struct emu_request {
    const emu_instruction *instruction;
    const char *site;
    int number;
    uint32_t words[4];
};

/* A thread's cp.async are numbered by batches, which end at each commit or arrival. */
typedef struct emu_thread {
    emu_fiber fiber;
    uint32_t *stamps;
    uint32_t open_batch, last_batch, landed_batch;
    uint32_t commits, committed_batches[8];
    uint32_t last_store, committed_store; /* TMA's, as times of the warp's store agent */
    uint32_t signals_seen;
    bool drops_reads;
    struct emu_pending_copies *pending;
} emu_thread;

struct emu_warp {
    int number;
    emu_thread *threads;
    emu_request *requests[EMU_MOST_LANES];
    uint64_t live, ready; /* sets of lanes */
    bool coin;            /* tossed anew at each meeting, for choices that its lanes share */
    bool peek_failed;     /* then what it reads before its next meeting is a guess */
    emu_clock clock;
    struct {
        const char *site;
        int mbarrier, parity;
    } last_wait;
    const int *polled;
    uint32_t stores;
    uint32_t fences, finished; /* for emu_view */
};

typedef struct emu_block {
    int number, slot, warp_count, live_warps;
    char *shared;
    emu_warp warps[EMU_MOST_WARPS];
} emu_block;

extern struct emu_now {
    const emu_launch *launch;
    emu_block *block;
    emu_warp *warp;
    emu_thread *thread; /* null while a request is answered */
} emu_now;

/* Stops the running thread until its request has been answered. */
void emu_meet(emu_request *request);

bool emu_toss(void);
__attribute__((format(printf, 1, 2))) emu_text emu_format(const char *format, ...);
void *emu_allocate(size_t bytes); /* zeroed */

/* The block in a slot, which may have ended. */
const emu_block *emu_block_in(int slot);

static inline int emu_warp_agent(void) {
    return emu_now.block->slot * EMU_MOST_WARPS + emu_now.warp->number;
}

/* Puts all that the warp knows into `to`. What it does from here on is later. */
static inline void emu_release(emu_clock *to) {
    if (!emu_now.launch->watched) return;
    emu_join(to, &emu_now.warp->clock);
    emu_now.warp->clock.seen[emu_warp_agent()]++;
}

/* A part of the machine keeps its own state for each slot of a live block. Any of these may be
 * null. `end_warp` and `end_block` check that nothing was left in flight. */
typedef struct emu_part {
    void (*start_block)(void), (*end_warp)(void), (*end_block)(void), (*end_launch)(void);
} emu_part;

extern const emu_part emu_barriers_part, emu_mbarriers_part, emu_copies_part, emu_tma_part,
    emu_wgmma_part, emu_tmem_part, emu_tcgen05_part, emu_shared_part, emu_global_part;

#endif
