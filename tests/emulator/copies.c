/* cp.async. In a watched kernel a copy is a write by the warp's copy agent. In any other, its
 * target is NaN until its own thread has waited for it. */
#include "emulator/memory.h"

#include <string.h>

enum { COPY_BYTES = 16, MOST_COPIES = 1024, GROUPS = 8 };
_Static_assert(sizeof((emu_thread *)0)->committed_batches == GROUPS * sizeof(uint32_t), "a ring");

struct emu_pending_copies {
    int count;
    struct {
        int offset;
        uint32_t batch;
        char bytes[COPY_BYTES];
    } at[MOST_COPIES];
};

static int copy_agent(void) {
    return EMU_COPY_AGENTS + emu_now.warp->number;
}

void emu_copy_async(int offset, const void *bytes16) {
    emu_thread *t = emu_now.thread;
    emu_check_shared("cp.async", offset, COPY_BYTES, COPY_BYTES);
    t->last_batch = t->open_batch;
    if (emu_now.launch->watched) {
        emu_async_write(emu_event_of(copy_agent(), t->open_batch), offset, COPY_BYTES);
        memcpy(emu.shared + offset, bytes16, COPY_BYTES);
        return;
    }
    if (!t->pending) t->pending = emu_allocate(sizeof *t->pending);
    struct emu_pending_copies *p = t->pending;
    if (p->count == MOST_COPIES) emu_fail("too many asynchronous copies are in flight");
    p->at[p->count].offset = offset;
    p->at[p->count].batch = t->open_batch;
    memcpy(p->at[p->count++].bytes, bytes16, COPY_BYTES);
    memset(emu.shared + offset, EMU_POISON, COPY_BYTES);
}

void emu_copy_commit(void) {
    emu_thread *t = emu_now.thread;
    t->committed_batches[t->commits++ % GROUPS] = t->open_batch++;
}

/* The thread's copies up to `batch` have landed. Returns the batch up to which the warp's have. */
static uint32_t land(uint32_t batch) {
    if (batch > emu_now.thread->landed_batch) emu_now.thread->landed_batch = batch;
    for (const emu_thread *t = emu_now.warp->threads; t < emu_now.warp->threads + 32; t++) {
        if (t->last_batch > t->landed_batch && t->landed_batch < batch) batch = t->landed_batch;
    }
    return batch;
}

void emu_copy_wait(int pending) {
    emu_thread *t = emu_now.thread;
    if (pending >= GROUPS) emu_fail("the emulator keeps only %d groups of copies", GROUPS);
    if (t->commits <= (uint32_t)pending) return;
    uint32_t batch = t->committed_batches[(t->commits - 1 - (uint32_t)pending) % GROUPS];
    if (emu_now.launch->watched) {
        batch = land(batch);
        emu_raise(&emu_now.warp->clock.seen[copy_agent()], &batch, 1);
    }
    struct emu_pending_copies *p = t->pending;
    if (!p) return;
    int done = 0;
    for (; done < p->count && p->at[done].batch <= batch; done++)
        memcpy(emu.shared + p->at[done].offset, p->at[done].bytes, COPY_BYTES);
    p->count -= done;
    memmove(p->at, p->at + done, (size_t)p->count * sizeof *p->at);
}

void emu_arrive_after_copies(int barrier) {
    emu_mbarrier_signal(barrier, emu_event_of(copy_agent(), land(emu_now.thread->open_batch++)));
}

static void start_block(void) {
    emu_thread *first = emu_now.block->warps[0].threads;
    for (emu_thread *t = first; t < first + emu.threads; t++) {
        t->open_batch = 1;
        t->last_batch = t->landed_batch = t->commits = 0;
        if (t->pending) t->pending->count = 0;
    }
}

const emu_part emu_copies_part = {.start_block = start_block};
