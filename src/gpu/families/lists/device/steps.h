/* What forward and backward do alike: take tiles, gather rows, make scores and write parts.
 *
 * A tile's rows are the heads of each of its picks in turn, and a step takes 64 of them. Each warp
 * has its own 16, and its lane l looks after row l % 16 of those. The includer defines GROUPS, the
 * warpgroups that share a tile's keys out between them. */
#ifndef RAPT_LISTS_STEPS_H
#define RAPT_LISTS_STEPS_H

#include "gpu/families/lists/device/picks.h"
#include "gpu/persistent/device/scoring.h"
#include "gpu/persistent/device/sums.h"
#include "rules/softmax.h"

#define WARP_ROWS 16
#define GROUP_KEYS (TILE_K / GROUPS)
#define SCORES (GROUP_KEYS / 2)
#define NO_PICK (-1)

typedef struct open_tile {
    list_unit unit;
    rapt_interval columns; /* this warpgroup's */
    int first, rows;
} open_tile;

RAPT_INLINE int own_group(void) {
    return GROUPS > 1 ? rapt_uniform(rapt_warp() / 4) : 0;
}

RAPT_INLINE int warp_first_row(void) {
    return WARP_ROWS * (GROUPS > 1 ? rapt_warp() % 4 : rapt_warp());
}

/* Returns false when the round has no such tile. */
RAPT_INLINE bool find_tile(const lists_arguments *a, uint32_t ticket, open_tile *t) {
    if (ticket >= min(a->rounds[a->round].tiles, (uint32_t)a->round_tiles)) return false;
    lists_tile tile = a->tiles[(int64_t)a->round * a->round_tiles + ticket];
    t->unit = unit_numbered(a, rapt_uniform(tile.unit));
    t->columns = overlap(piece_columns(a, rapt_uniform(tile.piece)), {0, t->unit.band.columns});
    t->columns.begin += GROUP_KEYS * own_group();
    t->first = rapt_uniform(tile.first);
    t->rows = rapt_uniform(tile.count) * a->group.value;
    return true;
}

/* A block's first ticket is its own number. The barrier also frees the last tile's K and V. */
RAPT_INLINE uint32_t next_ticket(const lists_arguments *a, int offset) {
    uint32_t *ticket = (uint32_t *)rapt_shared(offset);
    if (rapt_thread() == 0) *ticket = rapt_atomic_count(&a->rounds[a->round].drawn, 1);
    rapt_barrier();
    return rapt_block_count() + rapt_uniform((int)*ticket);
}

RAPT_INLINE int lane_row(void) {
    return warp_first_row() + rapt_lane() % WARP_ROWS;
}

RAPT_INLINE int pick_at(const lists_arguments *a, const open_tile *t, int row) {
    return row < t->rows ? a->sorted[t->first + rapt_quotient(row, a->group)] : NO_PICK;
}

/* `query` counts from the start of the sequence, and `head` within the group. */
typedef struct tile_row {
    int pick, query, head;
} tile_row;

RAPT_INLINE tile_row row_of(const lists_arguments *a, const open_tile *t, int row, int pick) {
    int query = pick == NO_PICK ? 0 : rapt_quotient(pick, a->list_picks) - t->unit.first_list;
    return tile_row{pick, query, rapt_remainder(row, a->group)};
}

/* Starts copying a warp's rows into a tile of `rows` rows. `own` is the offset in `from` of this
 * lane's row. What lies past `dim`, and a row that does not `exist`, becomes zeros. */
RAPT_INLINE void copy_rows(int to, int rows, int padded_dim, const rapt_tensor *from, int64_t own,
                           bool exists, int64_t dim) {
    uint64_t start = rapt_pinned_address((uint64_t)((const uint16_t *)from->data + own));
    int row = rapt_lane() / 8, unit = rapt_lane() % 8;
    uint32_t existing = (uint32_t)rapt_ballot(exists) >> row;
    int near = rapt_tile_offset(rows, warp_first_row() + row, unit);
    RAPT_EACH (i, WARP_ROWS / 4) {
        uint64_t address = (uint64_t)rapt_shuffle((uint32_t)(start >> 32), row + 4 * i) << 32 |
                           rapt_shuffle((uint32_t)start, row + 4 * i);
        const char *source = (const char *)rapt_pinned_address(address + 16 * unit);
        /* Four rows on, the swizzle trades the halves of a panel. */
        int target = to + (near ^ i % 2 * RAPT_PANEL_BYTES / 2) + 4 * i * RAPT_PANEL_BYTES;
        RAPT_EACH (panel, shared_panels(padded_dim, 2)) {
            uint32_t present = 64 * panel + 8 * unit < (int)dim ? existing : 0;
            rapt_copy_async(target + panel * rows * RAPT_PANEL_BYTES,
                            source + panel * RAPT_PANEL_BYTES, present >> 4 * i & 1);
        }
    }
}

/* Of q or d_out. */
RAPT_INLINE void copy_queries(const lists_arguments *a, const open_tile *t, tile_row row, int to,
                              const rapt_tensor *from, int padded_dim, int64_t dim) {
    int64_t own = rapt_row_offset(from, t->unit.batch, t->unit.query_start + row.query,
                                  t->unit.kv_head * a->group.value + row.head);
    copy_rows(to, LISTS_STEP_ROWS, padded_dim, from, own, row.pick != NO_PICK, dim);
}

/* A page that no query sees may have any number, and hold anything. */
RAPT_INLINE bool is_seen(const lists_arguments *a, const open_tile *t, int column) {
    for (int row = 0; row < t->rows; row += a->group.value) {
        int query = row_of(a, t, row, pick_at(a, t, row)).query;
        if (rapt_interval_has(rapt_band_row(&t->unit.band, query), column)) return true;
    }
    return false;
}

/* `k` and `v` are where the warpgroup's rows of them start. */
RAPT_INLINE void copy_keys(const lists_arguments *a, const open_tile *t, int k, int v) {
    const rapt_problem *p = &a->p;
    int entry = rapt_cache_entry(p, t->unit.batch);
    RAPT_EACH (n, GROUP_KEYS / LISTS_STEP_ROWS) {
        int column = t->columns.begin + n * LISTS_STEP_ROWS + lane_row();
        rapt_place at = {-1, 0};
        if (column < t->columns.end && (!p->page_table || is_seen(a, t, column)))
            at = rapt_key_place(p, entry, t->unit.key_start + column);
        int64_t key = rapt_row_offset(&p->k, at.entry, at.token, t->unit.kv_head);
        int64_t value = rapt_row_offset(&p->v, at.entry, at.token, t->unit.kv_head);
        int skipped = n * LISTS_STEP_ROWS * RAPT_PANEL_BYTES;
        copy_rows(k + skipped, TILE_K, DIM_QK, &p->k, key, at.entry >= 0, p->dim_qk);
        copy_rows(v + skipped, TILE_K, DIM_V, &p->v, value, at.entry >= 0, p->dim_v);
    }
}

/* The lane that looks after the row which one half of this thread's registers holds. */
RAPT_INLINE int lane_of_half(int half) {
    return rapt_thread_row(half) % WARP_ROWS;
}

/* That row, in the step that starts at `first`. */
RAPT_INLINE tile_row held_row(const lists_arguments *a, const open_tile *t, int first,
                              int lane_pick, int half) {
    return row_of(a, t, first + rapt_thread_row(half),
                  (int)rapt_shuffle((uint32_t)lane_pick, lane_of_half(half)));
}

/* Whether this lane's row sees every column of the tile. */
RAPT_INLINE bool sees_all(const lists_arguments *a, const open_tile *t, int pick) {
    rapt_interval seen = rapt_band_row(&t->unit.band, row_of(a, t, 0, pick).query);
    return pick != NO_PICK &&
           rapt_interval_covers(overlap(t->columns, seen), t->columns.begin, GROUP_KEYS);
}

typedef struct row_scoring {
    rapt_scoring how;
    rapt_hook_row hook;
    uint32_t seen; /* a bit for each of this thread's columns */
    int column;
} row_scoring;

RAPT_INLINE row_scoring scoring_of(const lists_arguments *a, const open_tile *t, tile_row row) {
    const list_unit *unit = &t->unit;
    const rapt_scoring how = {&a->p,       RAPT_DEFINED_STEPS, a->p.scale, 0.0f,
                              unit->batch, unit->band.shift,   false,      unit->band.origin};
    int head = unit->kv_head * a->group.value + row.head, column = t->columns.begin;
    rapt_interval seen = overlap(t->columns, rapt_band_row(&unit->band, row.query));
    uint32_t bits = rapt_low_bits(rapt_columns_before(seen.end - column)) &
                    ~rapt_low_bits(rapt_columns_before(seen.begin - column));
    return row_scoring{how, rapt_hook_row_of(&how, head, row.query, rapt_thread_column()),
                       row.pick == NO_PICK ? 0 : bits, column};
}

/* Of register i. The value has yet to be multiplied by pending_scale. */
RAPT_INLINE rapt_score hooked(const row_scoring rows[2], int i, float product) {
    const row_scoring *row = &rows[rapt_sum_half(i)];
    return rapt_hook(&row->how, &row->hook, row->column, rapt_sum_column(i), product, 0.0f, 0.0f);
}

/* The whole score that such a value stands for. At an `edge` it may be hidden, and is then -inf. */
RAPT_INLINE float whole_score(const row_scoring rows[2], int i, float value, bool edge) {
    const row_scoring *row = &rows[rapt_sum_half(i)];
    if (edge && !(row->seen >> (i / 4 * 2 + i % 2) & 1)) return -RAPT_INFINITY;
    return rapt_rounded_product(value, pending_scale(row->how.problem, row->how.scale));
}

/* Writes one of this thread's two rows of a sum as a part. Its unit puts the row's largest number
 * just under 2^15, so fp16 holds a row of any size, and keeps 11 bits of all but the tiniest. */
RAPT_INLINE void write_part(const lists_arguments *a, tile_row row, const float *sum, int dim,
                            int half) {
    const uint32_t exponent_bits = 0x7f800000, one = rapt_float_bits(1.0f);
    float tops[2] = {0x1p-112f, 0.0f};
    RAPT_EACH (i, dim / 2) {
        if (rapt_sum_half(i) == half)
            tops[i % 2] = rapt_maximum(tops[i % 2], rapt_magnitude(sum[i]));
    }
    float top = rapt_lanes_max(rapt_maximum(tops[0], tops[1]), LISTS_ROW_LANES);
    uint32_t unit = (rapt_float_bits(top) & exponent_bits) - (14U << 23);
    float inverse = rapt_bits_float(2 * one - unit);
    if (row.pick == NO_PICK) return;

    rapt_bytes16 *to = part_share(a, row.pick, row.head, dim / LISTS_SLICE);
    if (rapt_lane() % LISTS_ROW_LANES == 0)
        a->units[part_row(a, row.pick, row.head)] = rapt_bits_float(unit);
    RAPT_EACH (slice, dim / LISTS_SLICE) {
        rapt_bytes16 share;
        RAPT_EACH (n, 4) {
            const float *pair = sum + 16 * slice + 4 * n + 2 * half;
            share.word[n] = rapt_pack(RAPT_F16, pair[0] * inverse, pair[1] * inverse);
        }
        to[slice * part_slice_stride(a)] = share;
    }
}

#endif
