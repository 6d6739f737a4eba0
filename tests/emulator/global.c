/* Finds races in global memory within one launch of a watched kernel, and models the counters by
 * which blocks wait for each other. A word remembers its last write and its last read. Two plain
 * writes may race, as they do when a caller's faulty offsets make sequences overlap. */
#include "emulator/memory.h"

#include <stdlib.h>
#include <string.h>

#ifdef EMU_ASAN
#include <sanitizer/asan_interface.h>
#endif

enum { PAGE_WORDS = 1024, BUCKETS = 1 << 14, WARP_AGENTS = EMU_COPY_AGENTS };
#define ATOMIC (1U << 31) /* in a write's event */

typedef struct word_state {
    emu_event write, read;
} word_state;

typedef struct page {
    struct page *next, *older;
    uintptr_t number;
    uint32_t (**released)[WARP_AGENTS]; /* for each word that is a counter: what it tells of */
    word_state words[PAGE_WORDS];
} page;

static page *buckets[BUCKETS], *newest;
static uint32_t signals;

/* A fence makes later atomics release, and earlier ones acquire. */
static struct fence_state {
    uint32_t released[WARP_AGENTS], heard[WARP_AGENTS];
} fences[WARP_AGENTS];

static page *page_of(uintptr_t word, bool makes) {
    uintptr_t number = word / PAGE_WORDS;
    page **bucket = &buckets[number % BUCKETS];
    page *p = *bucket;
    while (p && p->number != number) p = p->next;
    if (p || !makes) return p;
    p = emu_allocate(sizeof *p);
    p->next = *bucket;
    p->older = newest;
    p->number = number;
    return newest = *bucket = p;
}

static void require_order(uintptr_t word, const char *now, emu_event before, const char *did) {
    if (emu_has_seen(&emu_now.warp->clock, before)) return;
    int agent = emu_agent_of(before);
    emu_fail("it %s global address %#zx without waiting for warp %d of block %d, which %s it: no "
             "release and acquire lie between them. %s",
             now, (size_t)word * 4, agent % EMU_MOST_WARPS,
             emu_block_in(agent / EMU_MOST_WARPS)->number, did, emu_last_wait().text);
}

static void touch(word_state *s, uintptr_t word, emu_access access, emu_event event) {
    static const char *const verbs[] = {"reads", "reads", "writes", "adds to"};
    bool was_atomic = s->write & ATOMIC;
    if (access != (was_atomic ? EMU_ATOMIC : EMU_WRITE))
        require_order(word, verbs[access], s->write & ~ATOMIC, was_atomic ? "adds to" : "writes");
    if (access < EMU_WRITE) {
        s->read = event;
        return;
    }
    require_order(word, verbs[access], s->read, "reads");
    s->write = event | (access == EMU_ATOMIC ? ATOMIC : 0);
}

/* Inputs are most of what is read, so a plain read counts only near something written. */
void emu_access_global(const void *at, size_t bytes, emu_access access) {
#ifdef EMU_ASAN
    if (__asan_region_is_poisoned((void *)at, bytes))
        emu_fail("it touches %zu bytes at %p, outside every array", bytes, at);
#endif
    if (access == EMU_WRITE && bytes < 4) return;
    uintptr_t end = ((uintptr_t)at + bytes + 3) / 4;
    for (uintptr_t word = (uintptr_t)at / 4; word < end; word++) {
        page *p = page_of(word, access != EMU_READ);
        if (!p) return;
        int agent = emu_warp_agent();
        touch(&p->words[word % PAGE_WORDS], word, access,
              emu_event_of(agent, emu_now.warp->clock.seen[agent]));
    }
}

static uint32_t *released_by(const void *counter) {
    uintptr_t word = (uintptr_t)counter / 4;
    page *p = page_of(word, true);
    if (!p->released) p->released = emu_allocate(PAGE_WORDS * sizeof(void *));
    uint32_t(**times)[WARP_AGENTS] = &p->released[word % PAGE_WORDS];
    if (!*times) *times = emu_allocate(sizeof **times);
    return **times;
}

static void release(uint32_t *to) {
    uint32_t *seen = emu_now.warp->clock.seen;
    emu_raise(to, seen, WARP_AGENTS);
    seen[emu_warp_agent()]++;
}

void emu_global_fence(void) {
    struct fence_state *f = &fences[emu_warp_agent()];
    emu_raise(emu_now.warp->clock.seen, f->heard, WARP_AGENTS);
    release(f->released);
}

void emu_signal(const void *at, bool releases) {
    struct fence_state *f = &fences[emu_warp_agent()];
    uint32_t *told = released_by(at);
    emu_access_global(at, 4, EMU_ATOMIC);
    emu_raise(f->heard, told, WARP_AGENTS);
    emu_raise(told, f->released, WARP_AGENTS);
    if (releases) release(told);
    signals++;
}

void emu_acquire(const int *at) {
    emu_now.warp->polled = at;
    emu_raise(emu_now.warp->clock.seen, released_by(at), WARP_AGENTS);
}

/* Another pass is worth making only after some counter has changed. */
static bool poll(emu_request *request) {
    return request->words[0] != signals;
}

static emu_text awaited_counter(const emu_request *request) {
    const int *at = emu_now.warp->polled;
    if (!at) return emu_format("something that it does not acquire, at %s", request->site);
    return emu_format("another block at %s, whose counter stays at %d", request->site, *at);
}

void emu_poll(const char *site) {
    static const emu_instruction instruction = {"a poll", EMU_ONE_LANE, poll, awaited_counter};
    emu_request request = {&instruction, site, 0, {emu_now.thread->signals_seen}};
    emu_meet(&request);
    emu_now.thread->signals_seen = signals;
}

static void start_block(void) {
    if (!emu_now.launch->watched) return;
    emu_block *b = emu_now.block;
    memset(&fences[b->slot * EMU_MOST_WARPS], 0, (size_t)b->warp_count * sizeof *fences);
    for (int w = 0; w < b->warp_count; w++) b->warps[w].polled = NULL;
}

static void end_launch(void) {
    while (newest) {
        page *p = newest;
        newest = p->older;
        buckets[p->number % BUCKETS] = NULL;
        for (int i = 0; p->released && i < PAGE_WORDS; i++) free(p->released[i]);
        free((void *)p->released);
        free(p);
    }
}

const emu_part emu_global_part = {.start_block = start_block, .end_launch = end_launch};
