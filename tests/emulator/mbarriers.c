/* mbarriers. A phase ends when its arrivals and its bytes have all come, and a wait can tell only
 * the parity of the current phase. Phases are counted from 0. */
#include "emulator/memory.h"

#include <stdio.h>
#include <string.h>

/* An mbarrier's own 8 bytes hold this, plus its index. */
#define MARK 0xffffffff7fc0ba00ULL

typedef struct mbarrier {
    char name[48];
    int arrivals, pending, bytes;
    uint32_t phase;
    uint32_t awaited, loaded; /* the last phase, plus 1, that was waited for, and that had a load */
    emu_event made;
    emu_clock gathered, ended;
} mbarrier;

static struct block_state {
    mbarrier all[EMU_MOST_MBARRIERS];
    int count;
} states[EMU_LIVE_BLOCKS];

static struct block_state *state(void) {
    return &states[emu_now.block->slot];
}

static int agent_of(const mbarrier *b) {
    return EMU_MBARRIER_AGENTS + (int)(b - state()->all);
}

static mbarrier *find(int offset) {
    emu_check_shared("an mbarrier", offset, 8, 8);
    uint64_t mark;
    memcpy(&mark, emu.shared + offset, sizeof mark);
    if (mark - MARK >= (uint64_t)state()->count)
        emu_fail("shared byte %d holds no mbarrier, or it has been overwritten", offset);
    mbarrier *b = &state()->all[mark - MARK];
    if (!emu_has_seen(&emu_now.warp->clock, b->made))
        emu_fail("it uses %s with no barrier since that was set up", b->name);
    return b;
}

void emu_mbarrier_init(int barrier, int arrivals, const char *name, int index) {
    emu_check_shared("an mbarrier", barrier, 8, 8);
    if (arrivals < 1 || arrivals >> 20) emu_fail("%s cannot count %d arrivals", name, arrivals);
    if (state()->count == EMU_MOST_MBARRIERS) emu_fail("the emulator has no more mbarriers");
    uint64_t mark = MARK + (uint64_t)state()->count;
    memcpy(emu.shared + barrier, &mark, sizeof mark);
    mbarrier *b = &state()->all[state()->count++];
    int agent = emu_warp_agent();
    *b = (mbarrier){.arrivals = arrivals,
                    .pending = arrivals,
                    .made = emu_event_of(agent, emu_now.warp->clock.seen[agent])};
    const char *member = strrchr(name, '.');
    snprintf(b->name, sizeof b->name, "%s[%d]", member ? member + 1 : name, index);
}

static void end_if_complete(mbarrier *b) {
    if (b->pending || b->bytes) return;
    b->pending = b->arrivals;
    b->gathered.seen[agent_of(b)] = ++b->phase;
    b->ended = b->gathered;
}

static void count_arrival(mbarrier *b) {
    if (!b->pending) {
        emu_fail("it arrives at %s, whose phase %u has had its %d arrivals and lacks %d bytes",
                 b->name, b->phase, b->arrivals, b->bytes);
    }
    /* PTX asks for this, since a waiter that is two phases late would wait for ever. */
    if (b->awaited < b->phase) {
        emu_fail("it arrives in phase %u of %s, but nobody has waited for phase %u. %s", b->phase,
                 b->name, b->phase - 1, emu_last_wait().text);
    }
    b->pending--;
    end_if_complete(b);
}

void emu_arrive(int barrier, int bytes) {
    mbarrier *b = find(barrier);
    if (bytes < 0 || bytes >> 20) emu_fail("%s cannot expect %d bytes", b->name, bytes);
    emu_release(&b->gathered);
    if (b->pending) b->bytes += bytes;
    count_arrival(b);
}

void emu_mbarrier_signal(int barrier, emu_event event) {
    mbarrier *b = find(barrier);
    uint32_t time = emu_time_of(event);
    emu_raise(&b->gathered.seen[emu_agent_of(event)], &time, 1);
    count_arrival(b);
}

emu_event emu_mbarrier_load(int barrier) {
    mbarrier *b = find(barrier);
    b->loaded = b->phase + 1;
    return emu_event_of(agent_of(b), b->loaded);
}

void emu_mbarrier_credit(int barrier, int bytes) {
    mbarrier *b = find(barrier);
    b->bytes -= bytes;
    end_if_complete(b);
}

static bool is_news(const mbarrier *b) {
    return emu_now.warp->clock.seen[agent_of(b)] < b->phase;
}

/* A request's number is the mbarrier's index, and its first word the parity. */
static bool test_phase(emu_request *request) {
    mbarrier *b = &state()->all[request->number];
    emu_warp *w = emu_now.warp;
    if ((b->phase & 1) == request->words[0]) return false;
    if (is_news(b)) emu_join(&w->clock, &b->ended);
    b->awaited = b->phase;
    w->last_wait.site = request->site;
    w->last_wait.mbarrier = request->number;
    w->last_wait.parity = (int)request->words[0];
    return true;
}

static emu_text awaited_phase(const emu_request *request) {
    const mbarrier *b = &state()->all[request->number];
    return emu_format("parity %u of %s at %s; its phase %u lacks %d of %d arrivals and %d bytes",
                      request->words[0], b->name, request->site, b->phase, b->pending, b->arrivals,
                      b->bytes);
}

static bool ask(const emu_instruction *instruction, int barrier, int parity, const char *site) {
    const mbarrier *b = find(barrier);
    if (parity & ~1) emu_fail("at %s, %d is not a parity", site, parity);
    emu_request request = {instruction, site, (int)(b - state()->all), {(uint32_t)parity}};
    emu_meet(&request);
    return request.words[1];
}

void emu_wait(int barrier, int parity, const char *site) {
    static const emu_instruction instruction = {"a wait", EMU_ONE_LANE, test_phase, awaited_phase};
    ask(&instruction, barrier, parity, site);
}

/* Half of the time, a phase that the warp cannot know to have ended is late. */
static bool peek(emu_request *request) {
    bool late = emu_now.warp->coin && is_news(&state()->all[request->number]);
    request->words[1] = !late && test_phase(request);
    emu_now.warp->peek_failed = !request->words[1];
    return true;
}

bool emu_peek(int barrier, int parity, const char *site) {
    static const emu_instruction instruction = {"a peek", EMU_ONE_LANE, peek, NULL};
    return ask(&instruction, barrier, parity, site);
}

const char *emu_mbarrier_name(int index) {
    return state()->all[index].name;
}

emu_text emu_last_wait(void) {
    const emu_warp *w = emu_now.warp;
    if (!w->last_wait.site) return emu_format("It has waited for no mbarrier");
    return emu_format("Its last wait was for parity %d of %s, at %s", w->last_wait.parity,
                      emu_mbarrier_name(w->last_wait.mbarrier), w->last_wait.site);
}

static void start_block(void) {
    state()->count = 0;
}

static void end_block(void) {
    for (const mbarrier *b = state()->all; b < state()->all + state()->count; b++) {
        if (b->loaded <= b->awaited) continue;
        emu_fail("block %d ends, but nobody has waited for the loads of phase %u of %s", emu.block,
                 b->loaded - 1, b->name);
    }
}

const emu_part emu_mbarriers_part = {.start_block = start_block, .end_block = end_block};
