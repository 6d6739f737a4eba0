/* Loading paged keys: in boxes that each lie in one page or, with GATHERS, key by key.
 *
 * A producer warp takes five or six cycles for each instruction, so it has only a few hundred for a
 * step. This code therefore has no branches, and reads a tile's record only once. */
#ifndef RAPT_HOPPER_FORWARD_PAGES_H
#define RAPT_HOPPER_FORWARD_PAGES_H

#include "gpu/families/hopper/device/forward_common.h"

/* A tile's row of the page table. No entry is read outside its `count` columns from `first`, as the
 * pages of keys that the tile cannot see may have been freed. */
typedef struct table_row {
    const int32_t *pages;
    int key_start, first, count;
} table_row;

/* `reach` is how many keys a looked-up column stands for. */
RAPT_INLINE table_row table_row_of(const rapt_problem *p, const forward_record *record, int reach) {
    int first = record->first_seen - (reach - 1);
    return table_row{p->page_table + record->entry * p->page_table_stride, record->key_start, first,
                     record->entry < 0 ? 0 : rapt_max(record->band.columns - first, 0)};
}

RAPT_INLINE bool is_looked_up(const table_row *table, int column) {
    return (uint32_t)(column - table->first) < (uint32_t)table->count;
}

/* The entry is not checked here, so nothing waits for it until the next step. */
RAPT_INLINE int fetch_page(const forward_arguments *a, const table_row *table, int column,
                           bool wanted) {
    const int32_t *at = table->pages + rapt_quotient(table->key_start + column, a->page_size);
    return (wanted & is_looked_up(table, column)) ? *at : 0;
}

/* Where the key lies whose page was fetched. Its entry is -1 if it must read as zeros. */
RAPT_INLINE rapt_place paged_place(const forward_arguments *a, const table_row *table, int column,
                                   bool wanted, int page, bool *faulty) {
    bool read = wanted & is_looked_up(table, column), exists = rapt_page_exists(&a->p, page);
    *faulty |= read & !exists;
    return rapt_place{(read & exists) ? page : -1,
                      rapt_remainder(table->key_start + column, a->page_size)};
}

/* A piece is the keys of one box. Lane l has piece l of those from a step's row `first` on. */
typedef struct lane_piece {
    rapt_place place;
    int keys; /* that exist */
} lane_piece;

RAPT_INLINE int fetch_piece(const forward_arguments *a, const table_row *table, int column,
                            int first) {
    int row = first + rapt_lane() * a->piece_keys;
    return fetch_page(a, table, column + row, row < TILE_K);
}

RAPT_INLINE lane_piece place_piece(const forward_arguments *a, const table_row *table, int column,
                                   int first, int page) {
    int row = first + rapt_lane() * a->piece_keys;
    bool faulty = false;
    rapt_place place = paged_place(a, table, column + row, row < TILE_K, page, &faulty);
    if (faulty) rapt_report(&a->p, RAPT_FAULT_PAGE);
    int keys = rapt_min(table->first + table->count - column - row, a->piece_keys);
    return lane_piece{place, place.entry < 0 ? 0 : keys};
}

/* One lane starts every lane's box, as TMA takes uniform registers. */
RAPT_INLINE void load_pieces(const forward_arguments *a, lane_piece piece, int first, int kv_head,
                             landing to, const tensor_map *map, map_axes axes, int barrier) {
    rapt_corner own = token_corner(axes, piece.place.entry, kv_head, piece.place.token, piece.keys);
    int end = rapt_min(first + RAPT_LANES * a->piece_keys, TILE_K);
    RAPT_NO_UNROLL
    for (int lane = 0, row = first; row < end; lane++, row += a->piece_keys) {
        rapt_corner corner = own;
        corner.at[2] = (int)rapt_shuffle(own.at[2], lane);
        corner.at[3] = (int)rapt_shuffle(own.at[3], lane);
        if (!rapt_elect()) continue;
        load_panels_of(CACHE_BYTES, to.tile + row * RAPT_PANEL_BYTES, to.rows, to.dim, map, corner,
                       barrier, RAPT_EVICT_LAST);
    }
}

/* `piece` is this lane's of the first 32. There are more only if a plan is run on smaller pages
 * than it was made for. */
RAPT_INLINE void load_paged(const forward_arguments *a, const forward_record *record, int column,
                            lane_piece piece, int kv_head, landing to, const tensor_map *map,
                            map_axes axes, int barrier) {
    RAPT_NO_UNROLL
    for (int first = 0;;) {
        load_pieces(a, piece, first, kv_head, to, map, axes, barrier);
        first += RAPT_LANES * a->piece_keys;
        if (first >= TILE_K) return;
        table_row table = table_row_of(&a->p, record, a->piece_keys);
        piece = place_piece(a, &table, column, first, fetch_piece(a, &table, column, first));
    }
}

/* The keys of a step that one warp gathers, and that one of its lanes looks up. */
#define WARP_KEYS (PLANNER_GATHERS ? TILE_K : COPIER_KEYS)
#define LANE_KEYS ((WARP_KEYS + RAPT_LANES - 1) / RAPT_LANES)

/* One number for each of a lane's keys: its page, or its place on a tensor map's `end` axis, which
 * reaches every key in 31 bits. A place of -1 reads as zeros. */
typedef struct lane_keys {
    int of[LANE_KEYS];
} lane_keys;

/* `column` is that of the warp's first key. */
RAPT_INLINE lane_keys fetch_pages(const forward_arguments *a, const table_row *table, int column) {
    lane_keys pages;
    RAPT_EACH (n, LANE_KEYS) {
        int row = n * RAPT_LANES + rapt_lane();
        pages.of[n] = fetch_page(a, table, column + row, row < WARP_KEYS);
    }
    return pages;
}

RAPT_INLINE void place_keys(const forward_arguments *a, const table_row *table, int column,
                            lane_keys pages, lane_keys *keys, lane_keys *values) {
    bool faulty = false;
    RAPT_EACH (n, LANE_KEYS) {
        int row = n * RAPT_LANES + rapt_lane();
        rapt_place at = paged_place(a, table, column + row, row < WARP_KEYS, pages.of[n], &faulty);
        keys->of[n] = at.entry < 0 ? -1 : at.entry * a->k_axes.batch + at.token * a->k_axes.token;
        values->of[n] = at.entry < 0 ? -1 : at.entry * a->v_axes.batch + at.token * a->v_axes.token;
    }
    if (faulty) rapt_report(&a->p, RAPT_FAULT_PAGE);
}

/* So many lanes copy each key, 16 bytes at a time. */
#define KEY_LANES 4

/* Copies the warp's keys to the rows of a tile from `first_row` on, and arrives once they land.
 * `dim` is a constant: the tensor's own, which the tile pads with zeros. */
RAPT_INLINE void gather_rows(const gathered_tensor *from, int dim, lane_keys keys, int kv_head,
                             landing to, int first_row, int barrier) {
    RAPT_ASSUME(WARP_KEYS % 8 == 0, "a warp's rows start where the swizzle repeats");
    const int pass_keys = RAPT_LANES / KEY_LANES, bytes = to.dim * CACHE_BYTES;
    int lane = rapt_thread_anew() & 31, quad = lane % KEY_LANES;
    /* Two keys that a quarter of the warp writes at once lie 4 apart, and so in different banks. */
    int own = (lane & 4) + (lane >> 3);
    uint64_t base =
        rapt_pinned_address((uint64_t)from->data + kv_head * from->head_bytes + 16 * quad);
    int rows_at = to.tile + first_row * RAPT_PANEL_BYTES;
    RAPT_EACH (pass, WARP_KEYS / pass_keys) {
        int row = pass * pass_keys;
        int place = (int)rapt_shuffle(keys.of[row / RAPT_LANES], row % RAPT_LANES + own);
        const char *key = (const char *)(base + (uint64_t)(uint32_t)place * from->place_bytes);
        RAPT_EACH (n, rapt_ceil_div(bytes, 16 * KEY_LANES)) {
            int byte = 16 * KEY_LANES * n;
            bool whole = byte + 16 * KEY_LANES <= dim * CACHE_BYTES;
            int at = rapt_tile_offset(0, own, byte / 16 % 8 + quad) +
                     (byte / RAPT_PANEL_BYTES * to.rows + row) * RAPT_PANEL_BYTES;
            rapt_copy_unless_negative(rows_at + at, key + byte,
                                      whole || byte + 16 * quad < dim * CACHE_BYTES ? place : -1);
        }
    }
    rapt_arrive_after_copies(barrier);
}

#endif
