/* Finds races in a watched kernel's shared memory. Each word remembers its last write and each
 * warp's last read. Reads by wgmma and TMA are remembered by the line. */
#include "emulator/memory.h"

#include <string.h>

enum { MOST_LINES = 2048, LINE_WORDS = EMU_LINE_BYTES / 4 };
enum { ASYNC_READERS = EMU_MBARRIER_AGENTS - EMU_PRODUCT_AGENTS };
#define BY_WORD (~0U)

typedef struct line_state {
    emu_event write;        /* of the whole line, or BY_WORD */
    uint32_t readers;       /* a set of warps */
    uint64_t async_readers; /* a set of agents, from EMU_PRODUCT_AGENTS on */
} line_state;

/* Only what `lines` points to is valid. */
typedef struct shadow {
    line_state lines[MOST_LINES];
    emu_event writes[MOST_LINES][LINE_WORDS];
    uint32_t reads[EMU_MOST_WARPS][MOST_LINES][LINE_WORDS];
    uint32_t async_reads[ASYNC_READERS][MOST_LINES];
} shadow;

static shadow shadows[EMU_LIVE_BLOCKS];

void emu_check_shared(const char *instruction, int offset, int bytes, int alignment) {
    if (offset >= 0 && offset <= emu.shared_bytes - bytes && !(offset & (alignment - 1))) return;
    emu_fail("%s takes %d bytes at shared byte %d, but there are %d, and it needs a multiple of %d",
             instruction, bytes, offset, emu.shared_bytes, alignment);
}

static emu_text doer_of(emu_event event) {
    int agent = emu_agent_of(event);
    int warp = agent % EMU_MOST_WARPS;
    if (agent < EMU_COPY_AGENTS) return emu_format("warp %d", warp);
    if (agent < EMU_PRODUCT_AGENTS) return emu_format("warp %d's cp.async", warp);
    if (agent < EMU_STORE_AGENTS)
        return emu_format("warp %d's %s", warp, emu_uses_tmem() ? "tcgen05.mma" : "wgmma");
    if (agent < EMU_MBARRIER_AGENTS) return emu_format("warp %d's TMA store", warp);
    return emu_format("the TMA load for phase %u of %s", emu_time_of(event) - 1,
                      emu_mbarrier_name(agent - EMU_MBARRIER_AGENTS));
}

typedef struct access {
    emu_event event;
    bool writes;
} access;

static void require_order(access now, access before, int word) {
    if (emu_has_seen(&emu_now.warp->clock, before.event)) return;
    emu_fail("%s %s shared byte %d without waiting for %s, which %s it. %s",
             doer_of(now.event).text, now.writes ? "writes" : "reads", 4 * word,
             doer_of(before.event).text, before.writes ? "writes" : "reads", emu_last_wait().text);
}

static void require_written(const shadow *s, access now, int line, int first, int end) {
    emu_event write = s->lines[line].write;
    if (write != BY_WORD) require_order(now, (access){write, true}, line * LINE_WORDS + first);
    for (int i = first; write == BY_WORD && i < end; i++)
        require_order(now, (access){s->writes[line][i], true}, line * LINE_WORDS + i);
}

/* An arrival can overtake its warp's loads, and then so can a TMA load that waited for it. */
static void require_landed(access now, emu_event read, int word) {
    if (emu_agent_of(now.event) < EMU_MBARRIER_AGENTS ||
        emu_time_of(read) <= emu_now.warp->clock.landed[emu_agent_of(read)]) {
        return;
    }
    emu_fail("%s writes shared byte %d, but %s may still be reading it: no proxy fence, barrier or "
             "product came between that read and the arrival. %s",
             doer_of(now.event).text, 4 * word, doer_of(read).text, emu_last_wait().text);
}

static void require_read(const shadow *s, access now, int line, int first, int end) {
    for (uint64_t set = s->lines[line].async_readers; set; set &= set - 1) {
        int n = __builtin_ctzll(set);
        emu_event read = emu_event_of(EMU_PRODUCT_AGENTS + n, s->async_reads[n][line]);
        require_order(now, (access){read, false}, line * LINE_WORDS + first);
    }
    for (uint32_t set = s->lines[line].readers; set; set &= set - 1) {
        int warp = __builtin_ctz(set);
        int agent = emu_now.block->slot * EMU_MOST_WARPS + warp;
        for (int i = first; i < end; i++) {
            emu_event read = emu_event_of(agent, s->reads[warp][line][i]);
            require_order(now, (access){read, false}, line * LINE_WORDS + i);
            require_landed(now, read, line * LINE_WORDS + i);
        }
    }
}

static void write_words(shadow *s, emu_event event, int line, int first, int end) {
    require_written(s, (access){event, true}, line, first, end);
    require_read(s, (access){event, true}, line, first, end);
    line_state *l = &s->lines[line];
    if (end - first == LINE_WORDS) {
        *l = (line_state){.write = event};
        return;
    }
    for (int i = 0; l->write != BY_WORD && i < LINE_WORDS; i++) s->writes[line][i] = l->write;
    l->write = BY_WORD;
    for (int i = first; i < end; i++) s->writes[line][i] = event;
}

static void read_words(shadow *s, emu_event event, int line, int first, int end) {
    require_written(s, (access){event, false}, line, first, end);
    int warp = emu_now.warp->number;
    uint32_t *times = s->reads[warp][line];
    if (!(s->lines[line].readers >> warp & 1)) memset(times, 0, sizeof s->reads[0][0]);
    s->lines[line].readers |= 1U << warp;
    for (int i = first; i < end; i++) times[i] = emu_time_of(event);
}

static inline void touch(access now, int offset, int bytes) {
    shadow *s = &shadows[emu_now.block->slot];
    for (int word = offset / 4, last = (offset + bytes - 1) / 4; word <= last;) {
        int line = word / LINE_WORDS;
        int end = line < last / LINE_WORDS ? LINE_WORDS : last % LINE_WORDS + 1;
        (now.writes ? write_words : read_words)(s, now.event, line, word % LINE_WORDS, end);
        word = line * LINE_WORDS + end;
    }
}

void emu_access_shared(int offset, int bytes, bool writes) {
    const emu_warp *w = emu_now.warp;
    emu_check_shared(writes ? "a store" : "a load", offset, bytes, 1);
    if (!writes && (w->peek_failed || (emu_now.thread && emu_now.thread->drops_reads))) return;
    int agent = emu_warp_agent();
    touch((access){emu_event_of(agent, w->clock.seen[agent]), writes}, offset, bytes);
}

void emu_drop_reads(bool drops) {
    emu_now.thread->drops_reads = drops;
}

void emu_async_write(emu_event event, int offset, int bytes) {
    touch((access){event, true}, offset, bytes);
}

static void require_fenced(access now, emu_event write, int word) {
    require_order(now, (access){write, true}, word);
    int agent = emu_agent_of(write);
    if (agent >= EMU_PRODUCT_AGENTS || emu_time_of(write) <= emu_now.warp->clock.fenced[agent])
        return;
    emu_fail("%s reads shared byte %d, but no proxy fence has followed the write by %s. %s",
             doer_of(now.event).text, 4 * word, doer_of(write).text, emu_last_wait().text);
}

void emu_async_read(emu_event event, int line) {
    shadow *s = &shadows[emu_now.block->slot];
    line_state *l = &s->lines[line];
    int n = emu_agent_of(event) - EMU_PRODUCT_AGENTS;
    /* A write since the same event's last read would have been a race. */
    if (l->async_readers >> n & 1 && s->async_reads[n][line] == emu_time_of(event)) return;
    access now = {event, false};
    if (l->write != BY_WORD) require_fenced(now, l->write, line * LINE_WORDS);
    for (int i = 0; l->write == BY_WORD && i < LINE_WORDS; i++) {
        if (!i || s->writes[line][i] != s->writes[line][i - 1])
            require_fenced(now, s->writes[line][i], line * LINE_WORDS + i);
    }
    l->async_readers |= 1ULL << n;
    s->async_reads[n][line] = emu_time_of(event);
}

void emu_loads_land(void) {
    emu_clock *clock = &emu_now.warp->clock;
    int agent = emu_warp_agent();
    clock->landed[agent] = clock->seen[agent]++;
}

/* It covers what the warp has waited for too, so the writer or the reader may run it. */
void emu_proxy_fence(void) {
    emu_clock *clock = &emu_now.warp->clock;
    memcpy(clock->fenced, clock->seen, sizeof clock->fenced);
    emu_loads_land();
}

static void start_block(void) {
    if (!emu_now.launch->watched) return;
    size_t lines = ((size_t)emu.shared_bytes + EMU_LINE_BYTES - 1) / EMU_LINE_BYTES;
    if (lines > MOST_LINES) emu_fail("no card has %d bytes of shared memory", emu.shared_bytes);
    memset(shadows[emu_now.block->slot].lines, 0, lines * sizeof(line_state));
}

const emu_part emu_shared_part = {.start_block = start_block};
