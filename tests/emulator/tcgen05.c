/* Blackwell's products. Both descriptors are decoded by the PTX manual's tables, which share
 * nothing with src/gpu/prim, and a bit that is reserved or not modelled fails the launch.
 *
 * A product is in flight from its issue until a warp has waited for a commit that follows it. Any
 * access in that time that could tell whether it has run is a race. */
#include "emulator/tmem.h"

#include <string.h>

static struct block_state {
    const emu_thread *issuer;
    uint32_t commits;
} states[EMU_LIVE_BLOCKS];

typedef struct product {
    emu_element element;
    int columns;
    bool a_transposed, b_transposed;
} product;

/* Takes bits `low` to `high` out of a descriptor. */
static int take_bits(uint64_t *rest, int low, int high) {
    uint64_t mask = ((2ULL << (high - low)) - 1) << low;
    int field = (int)((*rest & mask) >> low);
    *rest &= ~mask;
    return field;
}

static void require(bool holds, const char *kind, uint64_t descriptor, const char *fault) {
    if (!holds) emu_fail("%s descriptor %#llx %s", kind, (unsigned long long)descriptor, fault);
}

static emu_tile decode_matrix(uint64_t descriptor, bool transposed) {
    static const int swizzles[8] = {[0] = 16, [2] = 128, [4] = 64, [6] = 32};
    uint64_t rest = descriptor;
    emu_tile tile = {.transposed = transposed};
    tile.start = take_bits(&rest, 0, 13) << 4;
    tile.leading = take_bits(&rest, 16, 29) << 4;
    tile.stride = take_bits(&rest, 32, 45) << 4;
    require(take_bits(&rest, 46, 48) == 1, "matrix", descriptor, "is not of version 1");
    require(!take_bits(&rest, 49, 52), "matrix", descriptor,
            "has a base offset or an absolute leading address, which are not modelled");
    tile.swizzle = swizzles[take_bits(&rest, 61, 63)];
    require(tile.swizzle, "matrix", descriptor, "has no swizzle that is modelled");
    require(!rest, "matrix", descriptor, "sets a reserved bit");
    require(tile.swizzle == 16 || tile.start % (8 * tile.swizzle) < EMU_LINE_BYTES, "matrix",
            descriptor, "starts inside its swizzle's pattern, with no base offset");
    return tile;
}

static product decode_instruction(uint32_t descriptor, bool fp8) {
    uint64_t rest = descriptor;
    require(!take_bits(&rest, 0, 3) && !take_bits(&rest, 13, 14) && !take_bits(&rest, 30, 31),
            "instruction", descriptor, "is sparse, saturates, negates or shifts");
    require(take_bits(&rest, 4, 5) == 1, "instruction", descriptor, "has no fp32 sum");
    int format = take_bits(&rest, 7, 9);
    require(take_bits(&rest, 10, 12) == format && format <= !fp8, "instruction", descriptor,
            "has operands that are not both fp16, bf16 or e4m3");
    product made = {.element = fp8 ? EMU_E4M3 : format ? EMU_BF16 : EMU_F16};
    made.a_transposed = take_bits(&rest, 15, 15);
    made.b_transposed = take_bits(&rest, 16, 16);
    made.columns = take_bits(&rest, 17, 22) << 3;
    require(made.columns && made.columns <= EMU_MOST_COLUMNS && made.columns % 16 == 0,
            "instruction", descriptor, "has an N that is not 16 to 256 by sixteens");
    require(take_bits(&rest, 24, 28) << 4 == EMU_TMEM_LANES, "instruction", descriptor,
            "has an M other than 128");
    require(!rest, "instruction", descriptor, "sets a reserved bit");
    return made;
}

/* The products since the last commit are one event. A commit covers only its own thread's, so a
 * second thread that issues is nearly always a missing election. */
static emu_event open_event(void) {
    struct block_state *s = &states[emu_now.block->slot];
    if (s->issuer && s->issuer != emu_now.thread)
        emu_fail("a second thread of the block issues a tcgen05.mma or a commit");
    s->issuer = emu_now.thread;
    return emu_event_of(EMU_PRODUCT_AGENTS + emu_now.warp->number, s->commits + 1);
}

/* A row's elements fill the words of its lane in order, from the low bits up. */
static void read_held(emu_operand *to, const emu_strip *columns, emu_element element) {
    to->step = emu_depth(element);
    to->down = 1;
    for (int row = 0; row < EMU_STRIP_ROWS; row++) {
        uint32_t words[EMU_DEPTH_BYTES / 4];
        for (int n = 0; n < EMU_DEPTH_BYTES / 4; n++)
            memcpy(&words[n], (const float *)&columns[n] + row, sizeof *words);
        emu_widen(to->at + row * to->step, words, element);
        emu_widen(to->at + row * to->step + to->step / 2, words + 4, element);
    }
}

void emu_tmem_mma(bool fp8, bool held, uint32_t sum, uint64_t a, uint64_t b, uint32_t instruction,
                  bool add) {
    static emu_operand left, right;
    emu_event event = open_event();
    product p = decode_instruction(instruction, fp8);
    require(!held || !p.a_transposed, "instruction", instruction,
            "transposes an operand in tensor memory");
    emu_tile a_tile = held ? (emu_tile){0} : decode_matrix(a, p.a_transposed);
    emu_tile b_tile = decode_matrix(b, p.b_transposed);
    int a_column = held ? emu_tmem_product_reads(event, (uint32_t)a, EMU_DEPTH_BYTES / 4) : 0;
    uint32_t shape = sum << 16 | (uint32_t)p.columns << 1 | fp8;
    int first = emu_tmem_product_writes(event, sum, p.columns, shape);
    if (held && a_column < first + p.columns && a_column + EMU_DEPTH_BYTES / 4 > first)
        emu_fail("a tcgen05.mma's sum overlaps its first operand");

    emu_read_operand(&right, b_tile, p.element, 0, p.columns, event);
    for (int strip = 0; strip < EMU_TMEM_STRIPS; strip++) {
        emu_strip *columns = emu_tmem_strip(strip), rows[EMU_DEPTH_BYTES];
        if (held) {
            read_held(&left, columns + a_column, p.element);
        } else {
            emu_read_operand(&left, a_tile, p.element, strip * EMU_STRIP_ROWS, EMU_STRIP_ROWS,
                             event);
        }
        emu_strips_of(rows, &left, p.element);
        if (!add) memset(columns + first, 0, (size_t)p.columns * sizeof *columns);
        emu_add_wide_product(columns + first, p.columns, rows, &right, p.element);
    }
}

/* The arrival tells of the products, but the issuer itself learns nothing by making it. */
void emu_tmem_commit(int barrier) {
    emu_event event = open_event();
    uint32_t *seen = &emu_now.warp->clock.seen[emu_agent_of(event)], before = *seen;
    *seen = ++states[emu_now.block->slot].commits;
    emu_arrive(barrier, 0);
    *seen = before;
}

static void start_block(void) {
    states[emu_now.block->slot] = (struct block_state){0};
}

const emu_part emu_tcgen05_part = {.start_block = start_block};
