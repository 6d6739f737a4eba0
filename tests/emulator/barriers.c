/* A block's sixteen barriers, of which 0 is the whole block's, and its pool of registers. */
#include "emulator/grid.h"
#include "emulator/memory.h"

#include <string.h>

enum { BARRIERS = 16, REGISTER_FILE = 65536 };

typedef struct barrier {
    int arrived, waiting, expected; /* in threads */
    uint32_t generation;
    bool votes, result;
    emu_clock gathered, ended;
} barrier;

static struct block_state {
    barrier barriers[BARRIERS];
    int used, spare_registers, registers[EMU_MOST_WARPS];
} states[EMU_LIVE_BLOCKS];

typedef struct barrier_request {
    emu_request request; /* its number is the barrier's */
    int threads;
    bool waits, vote, joined;
    uint32_t generation;
} barrier_request;

static struct block_state *state(void) {
    return &states[emu_now.block->slot];
}

static void join_barrier(barrier *b, barrier_request *r) {
    if (b->arrived && b->expected != r->threads) {
        emu_fail("at %s, barrier %d is for %d threads, but others have joined it for %d",
                 r->request.site, r->request.number, r->threads, b->expected);
    }
    for (uint64_t lanes = emu_now.warp->live; lanes; lanes &= lanes - 1)
        b->votes |= ((barrier_request *)emu_now.warp->requests[__builtin_ctzll(lanes)])->vote;
    b->expected = r->threads;
    b->arrived += emu_now.launch->lanes;
    if (r->waits) b->waiting += emu_now.launch->lanes;
    /* Only a wait at different instructions would need this, which synccheck reports. */
    if (r->request.number && b->waiting == emu_now.launch->threads) {
        emu_fail("at %s, the whole block waits at named barrier %d; it must meet at one "
                 "rapt_barrier",
                 r->request.site, r->request.number);
    }
    r->joined = true;
    r->generation = b->generation;
    /* PTX has this guarantee for bar.sync, and not for bar.arrive. */
    if (r->waits && emu_now.launch->watched) emu_loads_land();
    emu_release(&b->gathered);
}

/* The block's own barrier does not wait for warps that have ended. */
static int expected_threads(const barrier *b) {
    return b->expected ? b->expected : emu_now.block->live_warps * emu_now.launch->lanes;
}

static void end_if_full(barrier *b) {
    if (!b->arrived || b->arrived < expected_threads(b)) return;
    if (emu_now.launch->watched) b->ended = b->gathered;
    b->result = b->votes;
    b->votes = false;
    b->arrived = b->waiting = 0;
    b->generation++;
}

static bool pass_barrier(emu_request *first) {
    barrier_request *r = (barrier_request *)first;
    barrier *b = &state()->barriers[first->number];
    if (!r->joined) join_barrier(b, r);
    end_if_full(b);
    if (!r->waits) return true;
    if (b->generation == r->generation) return false;
    if (emu_now.launch->watched) emu_join(&emu_now.warp->clock, &b->ended);
    return true;
}

static emu_text awaited_barrier(const emu_request *first) {
    const barrier *b = &state()->barriers[first->number];
    if (!first->number) return emu_format("the block's barrier");
    return emu_format("named barrier %d at %s, which has %d of %d threads", first->number,
                      first->site, b->arrived, b->expected);
}

bool emu_barrier(bool vote) {
    static const emu_instruction instruction = {"the block's barrier", EMU_LIVE_LANES, pass_barrier,
                                                awaited_barrier};
    barrier_request r = {.request = {.instruction = &instruction}, .waits = true, .vote = vote};
    emu_meet(&r.request);
    return state()->barriers[0].result;
}

void emu_named_barrier(int id, int threads, bool waits, const char *site) {
    static const emu_instruction instruction = {"a named barrier", EMU_EVERY_LANE, pass_barrier,
                                                awaited_barrier};
    if (id < 1 || id >= BARRIERS || threads <= 0 || threads % 32)
        emu_fail("at %s, there is no named barrier %d for %d threads", site, id, threads);
    if (id >= state()->used) state()->used = id + 1;
    barrier_request r = {
        .request = {&instruction, site, id, {0}}, .threads = threads, .waits = waits};
    emu_meet(&r.request);
}

static bool trade_registers(emu_request *first) {
    int *own = &state()->registers[emu_now.warp->number];
    if (first->number - *own > state()->spare_registers) return false;
    state()->spare_registers -= first->number - *own;
    *own = first->number;
    return true;
}

static emu_text awaited_registers(const emu_request *first) {
    return emu_format("%d registers a thread at %s, which the block's pool cannot pay",
                      first->number, first->site);
}

void emu_set_registers(int count, bool takes, const char *site) {
    static const emu_instruction instruction = {"setmaxnreg", EMU_EVERY_LANE, trade_registers,
                                                awaited_registers};
    int own = state()->registers[emu_now.warp->number];
    if (count % 8 || count < 24 || count > 256 || (takes ? count < own : count > own))
        emu_fail("at %s, setmaxnreg cannot go from %d registers to %d", site, own, count);
    emu_request request = {.instruction = &instruction, .site = site, .number = count};
    emu_meet(&request);
}

/* The `blocks` of a kernel that trades registers have the whole file between them, and no thread
 * starts with over 248. */
void emu_share_registers(int blocks) {
    int each = REGISTER_FILE / blocks / emu.threads / 8 * 8,
        *own = &state()->registers[emu_now.warp->number];
    if (!*own) *own = each < 248 ? each : 248;
}

static void start_block(void) {
    struct block_state *s = state();
    memset(s->barriers, 0, (size_t)s->used * sizeof *s->barriers);
    s->used = 1;
    s->spare_registers = 0;
    memset(s->registers, 0, sizeof s->registers);
}

static void end_block(void) {
    for (int id = 1; id < state()->used; id++) {
        const barrier *b = &state()->barriers[id];
        if (!b->arrived) continue;
        emu_fail("block %d ends while named barrier %d has %d of %d threads", emu.block, id,
                 b->arrived, b->expected);
    }
}

const emu_part emu_barriers_part = {.start_block = start_block, .end_block = end_block};
