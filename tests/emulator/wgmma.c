/* Hopper's warpgroup products. Each warp makes its own 16 rows. A sum stays here from its first
 * product until the wait for its last, and meanwhile its registers and A's are stamped as owned. */
#include "emulator/operand.h"

#include <string.h>

enum { MOST_SUMS = 8, LANES = 32, GROUP_WARPS = 4 };
#define OWNED (1U << 31) /* in a stamp, with the serial number of a group */

typedef struct flying_sum {
    float *registers[LANES];
    int count; /* in each lane; 0 if this one is free */
    uint32_t group;
    emu_strip columns[EMU_MOST_COLUMNS];
} flying_sum;

/* Stamps outlive a block, so groups have serial numbers that never start again. */
typedef struct warp_state {
    uint32_t open_group, first_group;
    bool fenced;
    uint64_t history; /* a hash of what it has run */
    flying_sum sums[MOST_SUMS];
} warp_state;

static warp_state states[EMU_LIVE_BLOCKS * EMU_MOST_WARPS];

typedef struct product_request {
    emu_request request;
    emu_element element;
    int flags, count;
    float *sum;
    const uint32_t *words;
    uint64_t a, b;
} product_request;

static warp_state *state(void) {
    return &states[emu_warp_agent()];
}

static const product_request *request_of(int lane) {
    return (const product_request *)emu_now.warp->requests[lane];
}

static void ask(const emu_instruction *instruction, int number) {
    emu_request request = {.instruction = instruction, .number = number};
    emu_meet(&request);
}

static bool fence(emu_request *first) {
    (void)first;
    emu_now.warp->fences++;
    state()->fenced = true;
    return true;
}

void emu_products_fence(void) {
    static const emu_instruction instruction = {.name = "wgmma.fence", .answer = fence};
    ask(&instruction, 0);
}

void emu_touched_in_flight(uint32_t stamp, bool writes) {
    uint32_t group = stamp & ~OWNED;
    emu_fail("it %s a register of a wgmma that it has not %s: group %u, when it has committed %u "
             "and waited for %u. %s",
             writes ? "writes" : "reads", group == state()->open_group ? "committed" : "waited for",
             group - state()->first_group + 1, state()->open_group - state()->first_group,
             (emu_now.warp->finished & ~OWNED) + 1 - state()->first_group, emu_last_wait().text);
}

/* Registers that are `shared` may belong to an earlier product too. */
static void own_registers(int lane, const void *registers, int count, bool shared) {
    const emu_warp *w = emu_now.warp;
    uintptr_t at = (uintptr_t)registers - (uintptr_t)w->threads[lane].fiber.stack;
    if (at >= EMU_STACK_BYTES) emu_fail("a wgmma's sums or first operand are not in registers");
    uint32_t *stamps = w->threads[lane].stamps + at / 4;
    uint32_t owned = OWNED | state()->open_group;
    uint32_t fences = w->fences;
    uint32_t latest = 0;
    bool touched = false;
    for (int i = 0; i < count; i++) {
        touched |= stamps[i] == fences;
        latest = stamps[i] > latest ? stamps[i] : latest;
        stamps[i] = owned;
    }
    if (!shared && latest > w->finished) emu_touched_in_flight(latest, true);
    if (touched || !state()->fenced) {
        emu_fail("a wgmma uses registers that were touched since the last wgmma.fence. %s",
                 emu_last_wait().text);
    }
}

/* Register i of lane l is row l / 4 + 8 (i / 2 % 2) and column 8 (i / 4) + 2 (l % 4) + i % 2. */
static void trade_sum(flying_sum *s, bool lands) {
    for (int l = 0; l < LANES; l++) {
        float *own = (float *)&s->columns[2 * (l % 4)] + l / 4;
        float *registers = s->registers[l];
        for (int i = 0; i < s->count; i += 4, own += 8 * EMU_STRIP_ROWS) {
            for (int n = 0; n < 4; n++) {
                float *element = own + n % 2 * EMU_STRIP_ROWS + n / 2 * 8;
                *(lands ? &registers[i + n] : element) = lands ? *element : registers[i + n];
            }
        }
    }
}

/* Products of one shape may follow each other on one sum, with no fence and no wait. */
static flying_sum *take_sum(const product_request *r) {
    flying_sum *s = NULL;
    bool follows = false;
    for (flying_sum *t = state()->sums; t < state()->sums + MOST_SUMS && !follows; t++) {
        follows = t->count == r->count && t->registers[0] == r->sum;
        if (follows || (!s && !t->count)) s = t;
    }
    if (!s) emu_fail("the emulator keeps only %d sums in flight", MOST_SUMS);
    for (int l = 0; l < LANES && !(follows && s->group == state()->open_group); l++) {
        s->registers[l] = request_of(l)->sum;
        own_registers(l, s->registers[l], r->count, follows);
    }
    s->count = r->count;
    s->group = state()->open_group;
    if (!(r->flags & EMU_ADD)) {
        memset(s->columns, 0, 2 * (size_t)r->count * sizeof *s->columns);
    } else if (!follows) {
        trade_sum(s, false);
    }
    return s;
}

static emu_tile tile_of(uint64_t descriptor, bool transposed) {
    static const int swizzles[] = {16, 128, 64, 32};
    if (descriptor & ~0xc0003fff3fff3fffULL)
        emu_fail("descriptor %#llx sets a reserved bit or a base", (unsigned long long)descriptor);
    return (emu_tile){(int)(descriptor & 0x3fff) << 4, (int)(descriptor >> 16 & 0x3fff) << 4,
                      (int)(descriptor >> 32 & 0x3fff) << 4, swizzles[descriptor >> 62],
                      transposed};
}

/* Word n of lane l is in row l / 4 + 8 (n % 2), from byte 16 (n / 2) + 4 (l % 4). */
static void read_registers(emu_strip *a, emu_element element) {
    int each = emu_depth(element) / 8;
    for (int l = 0; l < LANES; l++) {
        float x[16];
        own_registers(l, request_of(l)->words, 4, true);
        emu_widen(x, request_of(l)->words, element);
        for (int n = 0; n < 4; n++) {
            float *to = (float *)&a[(n / 2 * 4 + l % 4) * each] + l / 4 + 8 * (n % 2);
            for (int e = 0; e < each; e++) to[e * EMU_STRIP_ROWS] = x[n * each + e];
        }
    }
}

static void note_history(const product_request *r) {
    for (int l = 1; l < LANES; l++) {
        const product_request *other = request_of(l);
        if (other->a != r->a || other->b != r->b || other->flags != r->flags)
            emu_fail("its lanes give a wgmma different descriptors");
    }
    const uint64_t operands[] = {r->a, r->b, (uint64_t)r->count, (uint64_t)r->flags};
    for (int i = 0; i < 4; i++) state()->history = (state()->history ^ operands[i]) * 0x100000001b3;
}

static bool multiply(emu_request *first) {
    static emu_operand operand;
    const product_request *r = (const product_request *)first;
    note_history(r);
    flying_sum *s = take_sum(r);
    emu_event event = emu_event_of(EMU_PRODUCT_AGENTS + emu_now.warp->number,
                                   state()->open_group - state()->first_group + 1);
    int transposes = r->element == EMU_E4M3 ? 0 : r->flags;
    emu_strip a[EMU_DEPTH_BYTES];
    if (r->words) {
        read_registers(a, r->element);
    } else {
        emu_read_operand(&operand, tile_of(r->a, transposes & EMU_TRANSPOSE_A), r->element,
                         emu_now.warp->number % GROUP_WARPS * EMU_STRIP_ROWS, EMU_STRIP_ROWS,
                         event);
        emu_strips_of(a, &operand, r->element);
    }
    emu_read_operand(&operand, tile_of(r->b, transposes & EMU_TRANSPOSE_B), r->element, 0,
                     2 * r->count, event);
    emu_add_product(s->columns, 2 * r->count, a, &operand, r->element);
    return true;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the wait writes the sum. */
void emu_wgmma(emu_element element, int flags, float *sum, int count, const uint32_t *words,
               uint64_t a, uint64_t b) {
    static const emu_instruction instruction = {.name = "wgmma", .answer = multiply};
    if (count % 4 || count < 4 || 2 * count > EMU_MOST_COLUMNS)
        emu_fail("no wgmma has %d columns", 2 * count);
    product_request r = {{.instruction = &instruction}, element, flags, count, sum, words, a, b};
    emu_meet(&r.request);
}

static bool commit(emu_request *first) {
    (void)first;
    state()->open_group++;
    emu_loads_land();
    return true;
}

void emu_products_commit(void) {
    static const emu_instruction instruction = {.name = "wgmma.commit_group", .answer = commit};
    ask(&instruction, 0);
}

static bool finish_groups(emu_request *first) {
    warp_state *own = state();
    emu_warp *w = emu_now.warp;
    int64_t last = (int64_t)own->open_group - 1 - first->number;
    if (last <= (w->finished & ~OWNED)) return true;
    w->finished = OWNED | (uint32_t)last;
    w->clock.seen[EMU_PRODUCT_AGENTS + w->number] = (uint32_t)last - own->first_group + 1;
    for (flying_sum *s = own->sums; s < own->sums + MOST_SUMS; s++) {
        if (!s->count || s->group > last) continue;
        trade_sum(s, true);
        s->count = 0;
    }
    return true;
}

void emu_products_wait(int pending) {
    static const emu_instruction instruction = {.name = "wgmma.wait_group",
                                                .answer = finish_groups};
    ask(&instruction, pending);
}

static void start_block(void) {
    emu_block *b = emu_now.block;
    for (int n = 0; emu_now.launch->watched && n < b->warp_count; n++) {
        warp_state *s = &states[b->slot * EMU_MOST_WARPS + n];
        b->warps[n].finished = OWNED | s->open_group;
        b->warps[n].fences++;
        s->first_group = ++s->open_group;
        s->fenced = false;
        s->history = 0;
        for (int i = 0; i < MOST_SUMS; i++) s->sums[i].count = 0;
    }
}

static void end_warp(void) {
    for (int i = 0; emu_now.launch->watched && i < MOST_SUMS; i++) {
        if (state()->sums[i].count) emu_fail("it ends without waiting for a wgmma");
    }
}

static void end_block(void) {
    const warp_state *s = &states[emu_now.block->slot * EMU_MOST_WARPS];
    for (int n = 0; emu_now.launch->watched && n < emu_now.block->warp_count; n++) {
        if (s[n].history == s[n - n % GROUP_WARPS].history) continue;
        emu_fail("in block %d, warp %d has not run the same products as the first of its warpgroup",
                 emu.block, n);
    }
}

const emu_part emu_wgmma_part = {start_block, end_warp, end_block, NULL};
