/* What is known to have happened before what.
 *
 * An agent is anything that touches memory in an order of its own: a warp, or a stream of
 * asynchronous work. Each counts its own time, and an event is an agent and a time. A clock holds
 * the latest time of each agent that its owner has waited for, directly or through others. Two
 * accesses race if the later one's clock has not seen the earlier, whatever order they ran in. */
#ifndef RAPT_EMULATOR_CLOCK_H
#define RAPT_EMULATOR_CLOCK_H

#include <stdbool.h>
#include <stdint.h>

enum { EMU_LIVE_BLOCKS = 3, EMU_MOST_WARPS = 32, EMU_MOST_MBARRIERS = 96 };

/* The first agent of each kind. The warps of all live blocks come first; the rest are a block's
 * own. Those before the products write in the generic proxy. */
enum {
    EMU_COPY_AGENTS = EMU_LIVE_BLOCKS * EMU_MOST_WARPS,      /* a warp's cp.async, by batch */
    EMU_PRODUCT_AGENTS = EMU_COPY_AGENTS + EMU_MOST_WARPS,   /* a warp's wgmma, by group */
    EMU_STORE_AGENTS = EMU_PRODUCT_AGENTS + EMU_MOST_WARPS,  /* a warp's TMA stores */
    EMU_MBARRIER_AGENTS = EMU_STORE_AGENTS + EMU_MOST_WARPS, /* an mbarrier's loads, by phase */
    EMU_AGENTS = EMU_MBARRIER_AGENTS + EMU_MOST_MBARRIERS,
};

typedef struct emu_clock {
    uint32_t seen[EMU_AGENTS];
    uint32_t fenced[EMU_PRODUCT_AGENTS]; /* what a proxy fence has followed */
    uint32_t landed[EMU_COPY_AGENTS];    /* the warps' loads that are known to be over */
} emu_clock;

/* 0 is an event that every clock has seen. */
typedef uint32_t emu_event;
enum { EMU_TIME_BITS = 23 };

static inline emu_event emu_event_of(int agent, uint32_t time) {
    return (uint32_t)agent << EMU_TIME_BITS | time;
}

static inline int emu_agent_of(emu_event event) {
    return (int)(event >> EMU_TIME_BITS);
}

static inline uint32_t emu_time_of(emu_event event) {
    return event & ((1U << EMU_TIME_BITS) - 1);
}

static inline bool emu_has_seen(const emu_clock *clock, emu_event event) {
    return emu_time_of(event) <= clock->seen[emu_agent_of(event)];
}

static inline void emu_raise(uint32_t *restrict to, const uint32_t *restrict from, int count) {
    for (int i = 0; i < count; i++) to[i] = to[i] > from[i] ? to[i] : from[i];
}

static inline void emu_join(emu_clock *to, const emu_clock *from) {
    emu_raise(to->seen, from->seen, EMU_AGENTS);
    emu_raise(to->fenced, from->fenced, EMU_PRODUCT_AGENTS);
    emu_raise(to->landed, from->landed, EMU_COPY_AGENTS);
}

#endif
