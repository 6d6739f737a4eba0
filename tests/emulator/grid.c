/* Runs a grid as unkindly as the programming model allows. Each warp runs alone until it must
 * wait, warps and blocks go in changing orders, and shared memory starts as NaN. Only a few blocks
 * are live at once, as if another kernel held the rest of the card. */
#include "emulator/grid.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

emu_view emu;
struct emu_now emu_now;

static const emu_part *const parts[] = {&emu_barriers_part, &emu_mbarriers_part, &emu_copies_part,
                                        &emu_tma_part,      &emu_wgmma_part,     &emu_tmem_part,
                                        &emu_tcgen05_part,  &emu_shared_part,    &emu_global_part};
#define TELL_PARTS(what)                                                                           \
    for (size_t part = 0; part < sizeof parts / sizeof(void *); part++)                            \
    parts[part]->what ? parts[part]->what() : (void)0

static emu_block blocks[EMU_LIVE_BLOCKS];
static emu_thread threads[EMU_LIVE_BLOCKS][EMU_MOST_THREADS];
static emu_fiber scheduler;
static jmp_buf failed;
static char failure[3600];

static uint32_t random_bits(void) {
    static uint64_t state;
    state = state * 6364136223846793005 + 1442695040888963407;
    return (uint32_t)(state >> 32);
}

bool emu_toss(void) {
    return random_bits() >> 31;
}

emu_text emu_format(const char *format, ...) {
    emu_text made;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(made.text, sizeof made.text, format, arguments);
    va_end(arguments);
    return made;
}

void emu_fail(const char *format, ...) {
    int used = 0;
    if (emu_now.warp) {
        used = snprintf(failure, sizeof failure, "block %d, warp %d: ", emu_now.block->number,
                        emu_now.warp->number);
    }
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(failure + used, sizeof failure - (size_t)used, format, arguments);
    va_end(arguments);
    if (emu_now.thread) emu_fiber_switch(&emu_now.thread->fiber, &scheduler, true);
    longjmp(failed, 1);
}

void *emu_allocate(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory) emu_fail("the emulator is out of memory");
    return memory;
}

const emu_block *emu_block_in(int slot) {
    return &blocks[slot];
}

/* Runs the warp's next ready lane, or else the scheduler. */
static void pass_on(emu_fiber *from, bool for_good) {
    emu_warp *w = emu_now.warp;
    emu_fiber *to = &scheduler;
    emu_now.thread = NULL;
    if (w->ready) {
        int lane = __builtin_ctzll(w->ready);
        w->ready &= w->ready - 1;
        emu_now.thread = &w->threads[lane];
        to = &emu_now.thread->fiber;
        emu.thread = w->number * emu_now.launch->lanes + lane;
        emu.stack = (uintptr_t)to->stack;
        emu.stamps = emu_now.thread->stamps;
    }
    emu_fiber_switch(from, to, for_good);
}

void emu_meet(emu_request *request) {
    emu_now.warp->requests[emu_now.thread - emu_now.warp->threads] = request;
    pass_on(&emu_now.thread->fiber, false);
}

static void thread_body(void) {
    emu_now.launch->entry(emu_now.launch->argument);
    emu_now.warp->live &= ~(1ULL << (emu_now.thread - emu_now.warp->threads));
    pass_on(&emu_now.thread->fiber, true);
}

static uint64_t all_lanes(void) {
    return ~0ULL >> (64 - emu_now.launch->lanes);
}

/* Returns the lanes that may go on. Those that wait alone go first, to catch the others up. */
static uint64_t answer_requests(emu_warp *w) {
    emu_request *first = w->requests[__builtin_ctzll(w->live)];
    uint64_t answered = 0;
    const emu_instruction *other = NULL;
    bool alone = false;
    w->coin = emu_toss();
    w->peek_failed = false;
    for (uint64_t lanes = w->live; lanes; lanes &= lanes - 1) {
        emu_request *request = w->requests[__builtin_ctzll(lanes)];
        if (request->instruction->takes == EMU_ONE_LANE) {
            alone = true;
            if (request->instruction->answer(request)) answered |= lanes & -lanes;
        } else if (request->instruction != first->instruction) {
            other = request->instruction;
        }
    }
    if (alone) return answered;
    if (other) emu_fail("some lanes run %s, and others %s", first->instruction->name, other->name);
    if (first->instruction->takes == EMU_EVERY_LANE && w->live != all_lanes())
        emu_fail("%s needs every lane, but some have ended", first->instruction->name);
    return first->instruction->answer(first) ? w->live : 0;
}

/* Runs a warp until it must wait or has ended, and returns whether it moved at all. */
static bool run_warp(emu_warp *w) {
    bool moved = false;
    emu_now.warp = w;
    while (w->live && (w->ready || (w->ready = answer_requests(w)))) {
        emu.fences = w->fences;
        emu.finished = w->finished;
        pass_on(&scheduler, false);
        if (*failure) longjmp(failed, 1);
        if (w->clock.seen[emu_warp_agent()] >> (EMU_TIME_BITS - 1))
            emu_fail("the launch is too long for the emulator's clocks");
        moved = true;
        if (w->live) continue;
        TELL_PARTS(end_warp);
        emu_now.block->live_warps--;
    }
    emu_now.warp = NULL;
    return moved;
}

static void enter_block(emu_block *b) {
    emu_now.block = b;
    emu.block = b->number;
    emu.shared = b->shared;
}

static void start_warp(emu_block *b, int number) {
    const emu_launch *launch = emu_now.launch;
    emu_warp *w = &b->warps[number];
    w->number = number;
    w->threads = &threads[b->slot][number * launch->lanes];
    w->live = w->ready = all_lanes();
    w->peek_failed = false;
    w->last_wait.site = NULL;
    for (emu_thread *t = w->threads; t < w->threads + launch->lanes; t++) {
        t->drops_reads = false;
        if (!emu_fiber_reset(&t->fiber, thread_body)) emu_fail("there is no memory for a stack");
        if (launch->watched && !t->stamps) t->stamps = emu_allocate(EMU_STACK_BYTES);
    }
}

/* A slot's agents go on counting from block to block, so its earlier blocks count as seen. */
static void start_block(emu_block *b, int number) {
    emu_clock clock = {0};
    uint32_t *own = &clock.seen[b->slot * EMU_MOST_WARPS];
    for (int w = 0; w < b->warp_count; w++)
        own[w] = b->warps[w].clock.seen[b->slot * EMU_MOST_WARPS + w];
    b->number = number;
    b->live_warps = b->warp_count;
    enter_block(b);
    memset(b->shared, EMU_POISON, (size_t)emu.shared_bytes);
    for (int w = 0; w < b->warp_count; w++) {
        start_warp(b, w);
        own[w]++;
        b->warps[w].clock = clock;
        own[w]--;
    }
    TELL_PARTS(start_block);
}

static bool run_warps(emu_block *b, uint32_t chosen) {
    bool backwards = emu_toss();
    bool moved = false;
    for (int n = 0; n < b->warp_count; n++) {
        int w = backwards ? b->warp_count - 1 - n : n;
        if (chosen >> w & 1) moved |= run_warp(&b->warps[w]);
    }
    return moved;
}

/* Gives a block a few rounds, in each of which some of its warps run. */
static bool run_block(emu_block *b) {
    bool moved = false;
    enter_block(b);
    for (uint32_t rounds = 1 + random_bits() % 32; rounds && b->live_warps; rounds--) {
        if (!run_warps(b, random_bits()) && !run_warps(b, ~0U)) break;
        moved = true;
    }
    if (!b->live_warps) TELL_PARTS(end_block);
    return moved;
}

static emu_text awaited_by(emu_warp *w) {
    emu_now.warp = w;
    const emu_request *waiting = NULL;
    for (uint64_t lanes = w->live; lanes; lanes &= lanes - 1) {
        const emu_request *request = w->requests[__builtin_ctzll(lanes)];
        if (!waiting || request->instruction->takes == EMU_ONE_LANE) waiting = request;
    }
    return waiting ? waiting->instruction->awaited(waiting) : emu_format("%s", "");
}

/* Neighbouring warps that wait for the same thing share a line. */
__attribute__((noreturn)) static void report_deadlock(int unstarted) {
    char report[sizeof failure] = "";
    FILE *out = fmemopen(report, sizeof report - 1, "w");
    if (!out) emu_fail("deadlock");
    if (unstarted) fprintf(out, ", and %d more cannot start until one ends", unstarted);
    for (emu_block *b = blocks; b < blocks + EMU_LIVE_BLOCKS; b++) {
        enter_block(b);
        for (int first = 0, last; b->live_warps && first < b->warp_count; first = last + 1) {
            emu_text what = awaited_by(&b->warps[first]);
            for (last = first; last + 1 < b->warp_count; last++) {
                if (strcmp(awaited_by(&b->warps[last + 1]).text, what.text) != 0) break;
            }
            if (!*what.text) continue;
            fprintf(out, first == last ? "\n  block %d, warp %d" : "\n  block %d, warps %d",
                    b->number, first);
            if (first != last) fprintf(out, " to %d", last);
            fprintf(out, ": waiting for %s", what.text);
        }
    }
    fclose(out);
    emu_now.warp = NULL;
    /* A caller may cut the message short. */
    fprintf(stderr, "emulator: every live block waits%s\n", report);
    emu_fail("deadlock: every live block waits%s", report);
}

static void run_grid(int slots) {
    int count = emu_now.launch->blocks;
    bool backwards = emu_toss();
    for (int started = 0, live = 0; live || started < count;) {
        bool moved = false;
        int first = (int)(random_bits() % (uint32_t)slots);
        for (int n = 0; n < slots && !moved; n++) {
            emu_block *b = &blocks[(first + n) % slots];
            if (!b->live_warps && started < count) {
                start_block(b, backwards ? count - 1 - started : started);
                started++, live++;
            }
            if (!b->live_warps) continue;
            moved = run_block(b);
            live -= !b->live_warps;
        }
        if (!moved) report_deadlock(count - started);
    }
}

static void ready_slot(int slot) {
    emu_block *b = &blocks[slot];
    b->slot = slot;
    b->warp_count = emu.threads / emu_now.launch->lanes;
    b->shared = emu_allocate(emu.shared_bytes ? (size_t)emu.shared_bytes : 1);
    for (int w = 0; w < b->warp_count; w++) b->warps[w].clock.seen[slot * EMU_MOST_WARPS + w] = 0;
}

const char *emu_run(const emu_launch *launch) {
    if (launch->threads <= 0 || launch->threads > EMU_MOST_THREADS ||
        launch->threads % launch->lanes)
        return "a block must be whole warps, and at most 1024 threads";
    *failure = '\0';
    emu_now = (struct emu_now){.launch = launch};
    emu = (emu_view){.block_count = launch->blocks,
                     .threads = launch->threads,
                     .shared_bytes = launch->shared_bytes,
                     .defines = launch->defines};
    if (!setjmp(failed)) {
        /* Only a watched kernel has the instructions to wait for another block. */
        int slots = launch->watched ? EMU_LIVE_BLOCKS : 1;
        for (int slot = 0; slot < slots; slot++) ready_slot(slot);
        run_grid(slots);
    }
    TELL_PARTS(end_launch);
    for (int slot = 0; slot < EMU_LIVE_BLOCKS; slot++) {
        for (int t = 0; blocks[slot].live_warps && t < launch->threads; t++)
            emu_fiber_abandon(&threads[slot][t].fiber);
        free(blocks[slot].shared);
        blocks[slot].shared = NULL;
        blocks[slot].live_warps = 0;
    }
    return *failure ? failure : NULL;
}
