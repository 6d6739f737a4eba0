/* Blackwell's tensor memory: its allocation, loads, stores and fences. It starts as NaN.
 *
 * Each column of each 32 lanes remembers its last write and its readers. A warp's load or store
 * becomes an event that others can wait for only after the warp's own wait and then its
 * fence::before_thread_sync. What a warp has waited for counts only after its
 * fence::after_thread_sync. */
#include "emulator/tmem.h"

#include <string.h>

enum { COLUMNS = 512, LANES = 32, QUARTERS = EMU_TMEM_LANES / LANES, MOST_LOADS = 8 };
enum { READERS = 1 + EMU_MOST_WARPS / QUARTERS }; /* the products, and then a quarter's warps */

/* Times that no clock reaches. */
enum { UNFENCED = (1 << EMU_TIME_BITS) - 2, UNWAITED };

typedef struct cell {
    emu_event write, reads[READERS];
    uint32_t shape; /* of the product that wrote it */
} cell;

typedef struct pending_load {
    float *registers[LANES];
    int column, count;
} pending_load;

typedef struct warp_state {
    emu_clock fenced;
    pending_load loads[MOST_LOADS];
    int load_count;
} warp_state;

static struct block_state {
    emu_strip strips[EMU_TMEM_STRIPS][COLUMNS];
    cell cells[QUARTERS][COLUMNS];
    int owners[COLUMNS]; /* the size of the allocation that holds a column, or 0 */
    bool used, relinquished;
    warp_state warps[EMU_MOST_WARPS];
} states[EMU_LIVE_BLOCKS];

typedef struct tmem_request {
    emu_request request; /* its number is a count of columns, and its first word an address */
    void *registers;
} tmem_request;

static struct block_state *state(void) {
    return &states[emu_now.block->slot];
}

static warp_state *own_state(void) {
    return &state()->warps[emu_now.warp->number];
}

bool emu_uses_tmem(void) {
    return state()->used;
}

emu_strip *emu_tmem_strip(int strip) {
    return state()->strips[strip];
}

static void ask(const emu_instruction *instruction, int count, uint32_t address, void *registers) {
    tmem_request r = {{.instruction = instruction, .number = count, .words = {address}}, registers};
    emu_meet(&r.request);
}

static void require_agreement(const emu_request *first) {
    for (int l = 1; l < LANES; l++) {
        const emu_request *other = emu_now.warp->requests[l];
        if (other->number != first->number || other->words[0] != first->words[0])
            emu_fail("its lanes give %s different operands", first->instruction->name);
    }
}

static int checked_column(const char *instruction, uint32_t address, int count, int lane) {
    int column = (int)(address & 0xffff);
    if ((int)(address >> 16) != lane) {
        emu_fail("%s starts at lane %u of tensor memory, but here it must start at lane %d",
                 instruction, address >> 16, lane);
    }
    for (int n = column; n < column + count; n++) {
        if (n >= COLUMNS || !state()->owners[n])
            emu_fail("%s takes column %d of tensor memory, which is not allocated", instruction, n);
    }
    return column;
}

static bool is_product(emu_event event) {
    return emu_agent_of(event) >= EMU_PRODUCT_AGENTS;
}

static void require_order(const char *instruction, int column, emu_event before, bool wrote) {
    uint32_t time = emu_time_of(before);
    bool own = emu_agent_of(before) == emu_warp_agent();
    if (own ? time != UNWAITED : emu_has_seen(&own_state()->fenced, before)) return;
    const char *lack = "without waiting for";
    if (emu_has_seen(&emu_now.warp->clock, before)) lack = "with no tcgen05.fence::after since";
    if (time == UNFENCED) lack = "with no tcgen05.fence::before after";
    if (time == UNWAITED) lack = "with no tcgen05.wait after";
    const char *other = is_product(before) ? "mma" : wrote ? "st" : "ld";
    emu_fail("%s takes column %d of tensor memory %s warp %d's tcgen05.%s, which %s it. %s",
             instruction, column, lack, emu_agent_of(before) % EMU_MOST_WARPS, other,
             wrote ? "writes" : "reads", emu_last_wait().text);
}

/* A product may overwrite what an earlier one of its thread has yet to read. The PTX manual of 9.1
 * does not promise that, but FlashAttention-4 rests on it. */
static void write_cell(const char *instruction, cell *c, int column, emu_event event,
                       uint32_t shape) {
    if (!shape || c->shape != shape) require_order(instruction, column, c->write, true);
    for (int n = is_product(event); n < READERS; n++)
        require_order(instruction, column, c->reads[n], false);
    *c = (cell){.write = event, .shape = shape};
}

int emu_tmem_product_reads(emu_event event, uint32_t address, int columns) {
    const char *name = "tcgen05.mma's first operand";
    int first = checked_column(name, address, columns, 0);
    for (int n = 0; n < QUARTERS * columns; n++) {
        cell *c = &state()->cells[n % QUARTERS][first + n / QUARTERS];
        require_order(name, first + n / QUARTERS, c->write, true);
        c->reads[0] = event;
    }
    return first;
}

int emu_tmem_product_writes(emu_event event, uint32_t address, int columns, uint32_t shape) {
    const char *name = "tcgen05.mma's sum";
    int first = checked_column(name, address, columns, 0);
    for (int n = 0; n < QUARTERS * columns; n++) {
        int column = first + n / QUARTERS;
        write_cell(name, &state()->cells[n % QUARTERS][column], column, event, shape);
    }
    return first;
}

static int own_quarter(void) {
    return emu_now.warp->number % QUARTERS;
}

static emu_event *own_read(cell *c) {
    return &c->reads[1 + emu_now.warp->number / QUARTERS];
}

/* In the shape 32x32b, register j of thread t is lane t of the warp's, at column j. */
static void move_words(void *registers, int lane, int column, int count, bool stores) {
    int row = own_quarter() * LANES + lane;
    for (int j = 0; j < count; j++) {
        float *word =
            (float *)&emu_tmem_strip(row / EMU_STRIP_ROWS)[column + j] + row % EMU_STRIP_ROWS;
        float *own = (float *)registers + j;
        memcpy(stores ? word : own, stores ? own : word, sizeof *word);
    }
}

static void *registers_of(int lane) {
    return ((const tmem_request *)emu_now.warp->requests[lane])->registers;
}

static int own_columns(const emu_request *first) {
    require_agreement(first);
    return checked_column(first->instruction->name, first->words[0], first->number,
                          own_quarter() * LANES);
}

/* The registers are NaN until the wait. */
static bool load(emu_request *first) {
    int column = own_columns(first), count = first->number;
    for (int n = column; n < column + count; n++) {
        cell *c = &state()->cells[own_quarter()][n];
        require_order(first->instruction->name, n, c->write, true);
        *own_read(c) = emu_event_of(emu_warp_agent(), UNWAITED);
    }
    warp_state *own = own_state();
    if (own->load_count == MOST_LOADS) emu_fail("it has %d tcgen05.ld with no wait", MOST_LOADS);
    pending_load *pending = &own->loads[own->load_count++];
    *pending = (pending_load){.column = column, .count = count};
    for (int l = 0; l < LANES; l++)
        pending->registers[l] = memset(registers_of(l), EMU_POISON, (size_t)count * sizeof(float));
    return true;
}

void emu_tmem_load(float *registers, int count, uint32_t address) {
    static const emu_instruction instruction = {.name = "tcgen05.ld", .answer = load};
    ask(&instruction, count, address, registers);
}

static bool store(emu_request *first) {
    int column = own_columns(first), count = first->number;
    for (int n = column; n < column + count; n++) {
        write_cell(first->instruction->name, &state()->cells[own_quarter()][n], n,
                   emu_event_of(emu_warp_agent(), UNWAITED), 0);
    }
    for (int l = 0; l < LANES; l++) move_words(registers_of(l), l, column, count, true);
    return true;
}

void emu_tmem_store(uint32_t address, const uint32_t *words, int count) {
    static const emu_instruction instruction = {.name = "tcgen05.st", .answer = store};
    ask(&instruction, count, address, (void *)words);
}

/* Gives a new time to those of the warp's stores, or of its loads, that have the time `from`. */
static void retime(bool stores, uint32_t from, uint32_t to) {
    cell *cells = state()->cells[own_quarter()];
    for (cell *c = cells; c < cells + COLUMNS; c++) {
        emu_event *event = stores ? &c->write : own_read(c);
        if (*event == emu_event_of(emu_warp_agent(), from))
            *event = emu_event_of(emu_warp_agent(), to);
    }
}

static bool finish_accesses(emu_request *first) {
    require_agreement(first);
    bool stores = first->number;
    retime(stores, UNWAITED, UNFENCED);
    for (warp_state *own = own_state(); !stores && own->load_count;) {
        const pending_load *pending = &own->loads[--own->load_count];
        for (int l = 0; l < LANES; l++)
            move_words(pending->registers[l], l, pending->column, pending->count, false);
    }
    return true;
}

void emu_tmem_wait(bool stores) {
    static const emu_instruction instruction = {.name = "tcgen05.wait", .answer = finish_accesses};
    ask(&instruction, stores, 0, NULL);
}

static bool fence_before(emu_request *first) {
    (void)first;
    for (int stores = 0; stores < 2; stores++)
        retime(stores, UNFENCED, emu_now.warp->clock.seen[emu_warp_agent()]);
    return true;
}

void emu_tmem_fence_before(void) {
    static const emu_instruction instruction = {.name = "tcgen05.fence::before",
                                                .answer = fence_before};
    ask(&instruction, 0, 0, NULL);
}

static bool fence_after(emu_request *first) {
    (void)first;
    own_state()->fenced = emu_now.warp->clock;
    return true;
}

void emu_tmem_fence_after(void) {
    static const emu_instruction instruction = {.name = "tcgen05.fence::after",
                                                .answer = fence_after};
    ask(&instruction, 0, 0, NULL);
}

static void require_size(const emu_request *first) {
    int count = first->number;
    require_agreement(first);
    if (count < 32 || count > COLUMNS || count & (count - 1))
        emu_fail("%s takes %d columns, not a power of two from 32 to 512", first->instruction->name,
                 count);
}

/* It gives the last columns that are free, so a kernel cannot count on getting the first. To the
 * others it is a write by this warp. */
static bool allocate(emu_request *first) {
    struct block_state *s = state();
    require_size(first);
    if (s->relinquished) emu_fail("tcgen05.alloc follows relinquish_alloc_permit");
    int count = first->number, slot = (int)first->words[0];
    for (int start = COLUMNS - count, n; start >= 0; start -= count) {
        for (n = 0; n < count && !s->owners[start + n];) n++;
        if (n < count) continue;
        for (n = start; n < start + count; n++) {
            s->owners[n] = count;
            for (int q = 0; q < QUARTERS; q++) {
                int agent = emu_warp_agent();
                s->cells[q][n] =
                    (cell){.write = emu_event_of(agent, emu_now.warp->clock.seen[agent])};
            }
        }
        for (n = 0; n < EMU_TMEM_STRIPS; n++)
            memset(&s->strips[n][start], EMU_POISON, (size_t)count * sizeof(emu_strip));
        emu_check_shared("tcgen05.alloc", slot, sizeof start, sizeof start);
        emu_access_shared(slot, sizeof start, true);
        memcpy(emu.shared + slot, &start, sizeof start);
        return s->used = true;
    }
    return false;
}

static emu_text awaited_columns(const emu_request *first) {
    return emu_format("%d free columns of tensor memory", first->number);
}

void emu_tmem_allocate(int slot, int columns) {
    static const emu_instruction instruction = {"tcgen05.alloc", EMU_EVERY_LANE, allocate,
                                                awaited_columns};
    ask(&instruction, columns, (uint32_t)slot, NULL);
}

static bool relinquish(emu_request *first) {
    (void)first;
    return state()->relinquished = true;
}

void emu_tmem_relinquish(void) {
    static const emu_instruction instruction = {.name = "tcgen05.relinquish_alloc_permit",
                                                .answer = relinquish};
    ask(&instruction, 0, 0, NULL);
}

static bool deallocate(emu_request *first) {
    const char *name = first->instruction->name;
    require_size(first);
    int count = first->number, start = checked_column(name, first->words[0], count, 0);
    if (start % count || state()->owners[start] != count)
        emu_fail("%s frees %d columns from %d, which are not one allocation", name, count, start);
    for (int n = start; n < start + count; n++) {
        for (int q = 0; q < QUARTERS; q++) write_cell(name, &state()->cells[q][n], n, 0, 0);
        state()->owners[n] = 0;
    }
    return true;
}

void emu_tmem_free(uint32_t address, int columns) {
    static const emu_instruction instruction = {.name = "tcgen05.dealloc", .answer = deallocate};
    ask(&instruction, columns, address, NULL);
}

static void start_block(void) {
    struct block_state *s = state();
    if (!s->used && !s->relinquished) return;
    s->used = s->relinquished = false;
    memset(s->owners, 0, sizeof s->owners);
    memset(s->warps, 0, sizeof s->warps);
}

static void end_block(void) {
    for (int n = 0; state()->used && n < COLUMNS; n++) {
        if (state()->owners[n])
            emu_fail("block %d ends without freeing column %d of tensor memory", emu.block, n);
    }
}

const emu_part emu_tmem_part = {.start_block = start_block, .end_block = end_block};
