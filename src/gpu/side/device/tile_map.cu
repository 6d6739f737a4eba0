/* Makes the tile map. With a boolean mask a warp reads each square; a block mask has so few
 * entries in a square that a thread does, and a thread bounds mask_mod over it. A thread
 * whose entries a memo knows has nothing to do. */
#include "gpu/prim/fragment.h"
#include "gpu/side/device/side.h"
#include "gpu/side/device/tile_map.h"
#include "rules/function.h"

/* Inclusive ranges of indices along a mask's query and key axes. */
typedef struct square {
    int batch, head;
    int first_row, last_row, first_column, last_column;
} square;

RAPT_INLINE square square_of(const rapt_tile_map_arguments *a, int entry) {
    const rapt_divisor *extent = a->extent;
    square s;
    s.first_column = rapt_remainder(entry, extent[RAPT_LAST_AXIS]) * RAPT_MAP_SQUARE;
    entry = rapt_quotient(entry, extent[RAPT_LAST_AXIS]);
    s.first_row = rapt_remainder(entry, extent[RAPT_TOKEN_AXIS]) * RAPT_MAP_SQUARE;
    entry = rapt_quotient(entry, extent[RAPT_TOKEN_AXIS]);
    s.head = rapt_remainder(entry, extent[RAPT_HEAD_AXIS]);
    s.batch = rapt_quotient(entry, extent[RAPT_HEAD_AXIS]);
    s.last_row = rapt_min(s.first_row + RAPT_MAP_SQUARE, (int)a->problem.len_q) - 1;
    s.last_column = rapt_min(s.first_column + RAPT_MAP_SQUARE, (int)a->problem.len_k) - 1;
    return s;
}

RAPT_INLINE int kind_of_word(uint32_t word) {
    bool has_zero_byte = ((word - 0x01010101U) & ~word & 0x80808080U) != 0;
    return (word ? RAPT_TILE_KEEPS : 0) | (has_zero_byte ? RAPT_TILE_HIDES : 0);
}

/* What one of `lanes` lanes finds in its share of a square, which it takes in runs of 16. */
RAPT_INLINE int scan(const rapt_tensor *mask, square s, int lane, int lanes) {
    int64_t step = mask->stride[RAPT_LAST_AXIS];
    int rows = mask->stride[RAPT_TOKEN_AXIS] ? s.last_row - s.first_row + 1 : 1;
    int columns = step ? s.last_column - s.first_column + 1 : 1;
    int runs = rapt_ceil_div(columns, 16);
    int kind = 0;
    RAPT_UNROLL_BY_4
    for (int i = lane; i < rows * runs; i += lanes) {
        int column = i % runs * 16;
        const uint8_t *run =
            (const uint8_t *)mask->data +
            rapt_offset(mask, s.batch, s.first_row + i / runs, s.head, s.first_column + column);
        int count = rapt_min(columns - column, 16);
        if (step == 1 && count == 16 && (uint64_t)run % 16 == 0) {
            rapt_bytes16 bytes = *(const rapt_bytes16 *)run;
            RAPT_EACH (w, 4) kind |= kind_of_word(bytes.word[w]);
        } else {
            for (int e = 0; e < count; e++)
                kind |= run[e * step] ? RAPT_TILE_KEEPS : RAPT_TILE_HIDES;
        }
    }
    return kind;
}

RAPT_INLINE int block_kind(const rapt_problem *p, square s) {
    if (!p->block_mask.type) return RAPT_TILE_KEEPS;
    s.first_row /= (int)p->block_q;
    s.last_row /= (int)p->block_q;
    s.first_column /= (int)p->block_k;
    s.last_column /= (int)p->block_k;
    return scan(&p->block_mask, s, 0, 1);
}

#if RAPT_HAS_MASK_MOD
RAPT_INLINE rapt_interval part_in(rapt_span span, int first, int last) {
    rapt_interval part = {rapt_max(first - span.start, 0),
                          rapt_min(last + 1 - span.start, span.length)};
    return part;
}

/* Tokens in no sequence count for neither bit. */
RAPT_INLINE int function_kind(const rapt_tile_map_arguments *a, square s) {
    const rapt_problem *p = &a->problem;
    int first = s.batch, last = s.batch, kind = 0;
    if (!a->map.stride[RAPT_BATCH_AXIS]) {
        first = rapt_sequence_near(p, &p->queries, 0, s.first_row);
        last = rapt_sequence_near(p, &p->queries, 0, s.last_row);
    }
    for (int b = first; b <= last; b++) {
        rapt_span queries = rapt_query_span(p, b), keys = rapt_key_span(p, b);
        rapt_interval rows = part_in(queries, s.first_row, s.last_row);
        rapt_interval columns = part_in(keys, s.first_column, s.last_column);
        if (rows.end <= rows.begin || columns.end <= columns.begin) continue;
        rapt_band band = rapt_band_of(p, queries, keys);
        rapt_box box = rapt_box_of(&band, b, s.head, s.head, rows, columns);
        rapt_bounds keeps = rapt_keeps_over(rapt_bindings_of(p), &box);
        kind |= (rapt_may_be_true(keeps) ? RAPT_TILE_KEEPS : 0) |
                (rapt_may_be_false(keeps) ? RAPT_TILE_HIDES : 0);
    }
    return kind;
}
#else
#define function_kind(a, s) RAPT_TILE_KEEPS
#endif

RAPT_INLINE int kind_of(const rapt_tile_map_arguments *a, square s) {
    const rapt_problem *p = &a->problem;
    int kind = block_kind(p, s);
    if (RAPT_HAS_MASK_MOD && kind & RAPT_TILE_KEEPS) {
        int found = function_kind(a, s);
        kind = found & RAPT_TILE_KEEPS ? kind | found : found;
    }
    if (p->mask.type && kind & RAPT_TILE_KEEPS) {
        int found = scan(&p->mask, s, rapt_lane(), RAPT_LANES);
        if (!rapt_any(found & RAPT_TILE_KEEPS)) kind = RAPT_TILE_HIDES;
        if (rapt_any(found & RAPT_TILE_HIDES)) kind |= RAPT_TILE_HIDES;
    }
    return kind;
}

/* Whether the memo knows all of this thread's entries. The loads overlap. */
RAPT_INLINE bool remembers(const rapt_tile_map_arguments *a, uint32_t first) {
    if (!a->problem.mask_memo) return false;
    int known = RAPT_MAP_KNOWN;
    RAPT_UNROLL_BY_4
    for (uint32_t entry = first; entry < (uint32_t)a->entries; entry += a->step)
        known &= a->map.kinds[entry];
    /* A run on another stream may be filling the memo, and a warp that scans must stay together. */
    return a->problem.mask.type ? rapt_any(known) : known;
}

RAPT_INLINE void classify(const rapt_tile_map_arguments *a) {
    bool by_warp = a->problem.mask.type;
    uint32_t thread = rapt_block() * RAPT_MAP_THREADS + rapt_thread();
    uint32_t first = by_warp ? thread / RAPT_LANES : thread;
    if (remembers(a, first)) return;
    RAPT_NO_UNROLL
    for (uint32_t entry = first; entry < (uint32_t)a->entries; entry += a->step) {
        int kind = kind_of(a, square_of(a, (int)entry));
        if (!by_warp || !rapt_lane()) a->map.kinds[entry] = (uint8_t)(kind | RAPT_MAP_KNOWN);
    }
}

RAPT_KERNEL(classify, rapt_tile_map_arguments, RAPT_MAP_THREADS, 4)
