/* Brings queries, keys and values into shared memory. Keys outside the segment, and those of a bad
 * page, become zeros without being read. */
#ifndef RAPT_KERNELS_DECODE_LOAD_H
#define RAPT_KERNELS_DECODE_LOAD_H

#include "gpu/families/decode/device/skip.h"
#include "gpu/side/device/piece.h"

/* The threads that copy one key, and how many keys of a tile each helps to copy. */
#define LOAD_LANES (THREADS > 8 * TILE_K ? THREADS / TILE_K : 8)
#define PASS_KEYS (THREADS / LOAD_LANES)
#define PASSES (TILE_K / PASS_KEYS)

/* Over an fp8 cache, each 32 columns are stored as their even pairs, then their odd pairs. */
RAPT_INLINE void store_queries(rapt_tile tile, int row, int first, rapt_piece piece) {
    if (!FP8_CACHE) {
        *(rapt_bytes16 *)rapt_shared(tile_offset(tile, TILE_ROWS, 0, 0, row, first)) =
            rapt_pack_piece(MATH_TYPE, piece);
    }
    RAPT_EACH (odd, FP8_CACHE ? 2 : 0) {
        rapt_bytes8 bytes = {{rapt_pack(MATH_TYPE, piece.at[2 * odd], piece.at[2 * odd + 1]),
                              rapt_pack(MATH_TYPE, piece.at[2 * odd + 4], piece.at[2 * odd + 5])}};
        int column = (first & ~31) + 16 * odd + (first & 31) / 2;
        *(rapt_bytes8 *)rapt_shared(tile_offset(tile, TILE_ROWS, 0, 0, row, column)) = bytes;
    }
}

/* Pieces that need no conversion join the next group of copies. */
RAPT_INLINE void load_queries(const rapt_decode_arguments *a, const rapt_unit *unit,
                              const rapt_tensor *from, int dim, rapt_tile tile) {
    uint32_t pieces = tile.width / RAPT_PIECE;
    RAPT_NO_UNROLL
    for (uint32_t i = rapt_thread(); i < TILE_ROWS * pieces; i += THREADS) {
        int row = (int)(i / pieces);
        int first = (int)(i % pieces * RAPT_PIECE);
        rapt_piece piece = rapt_zero_piece();
        if (row < unit->rows && first < dim) {
            query q = query_of(a->group, unit, row);
            int64_t at = rapt_row_offset(from, unit->b, q.token, q.head);
            rapt_piece_place place = rapt_piece_at(from, Q_TYPE, at, first, dim);
            if (!FP8_CACHE && rapt_piece_is_wide(place)) {
                rapt_copy_async(tile_offset(tile, TILE_ROWS, 0, 0, row, first), place.address,
                                true);
                continue;
            }
            piece = rapt_load_piece(place);
        }
        store_queries(tile, row, first, piece);
    }
}

/* Walks a segment's keys. Of the lanes that copy the same keys, each finds one key of a tile for
 * them all. Its page number is fetched a tile before it is checked and used. */
typedef struct loader {
    int entry, kv_head;
    int token, end; /* this lane's key of the next tile, and the segment's end */
    int page;
    route tiles; /* from that tile on */
} loader;

/* The addresses of a lane's key and value, or 0. */
typedef struct found_key {
    uint64_t k, v;
} found_key;

RAPT_INLINE int load_key(void) {
    return (int)((uint32_t)rapt_thread() / LOAD_LANES);
}

RAPT_INLINE int load_column(void) {
    return (int)((uint32_t)rapt_thread() % LOAD_LANES * 8);
}

RAPT_INLINE void fetch_page(const rapt_decode_arguments *a, loader *l) {
    const rapt_problem *p = &a->problem;
    if (!p->page_table || l->token >= l->end) return;
    l->page =
        p->page_table[l->entry * p->page_table_stride + rapt_quotient(l->token, a->page_size)];
}

RAPT_INLINE loader loader_of(const rapt_decode_arguments *a, const segment *s, route tiles) {
    int entry = rapt_cache_entry(&a->problem, s->record.unit.b);
    int key = rapt_lane() % PASSES * PASS_KEYS + load_key();
    loader l = {rapt_max(entry, 0),
                s->record.unit.kv_head,
                s->first_key + s->columns.begin + key,
                entry < 0 ? 0 : s->first_key + s->columns.end,
                0,
                tiles};
    fetch_page(a, &l);
    return l;
}

RAPT_INLINE uint64_t row_address(const rapt_tensor *t, rapt_place place, int head) {
    int64_t offset = rapt_row_offset(t, place.entry, place.token, head) * (2 / PACKING);
    return place.entry < 0 ? 0 : (uint64_t)t->data + (uint64_t)offset;
}

RAPT_INLINE found_key find_next_key(const rapt_decode_arguments *a, loader *l) {
    const rapt_problem *p = &a->problem;
    rapt_place place = {l->token < l->end ? l->entry : -1, l->token};
    if (p->page_table && place.entry >= 0) {
        place.entry = rapt_checked_page(p, l->page);
        place.token = rapt_remainder(l->token, a->page_size);
    }
    l->token += advance(&l->tiles);
    fetch_page(a, l);
    found_key found = {row_address(&p->k, place, l->kv_head),
                       row_address(&p->v, place, l->kv_head)};
    return found;
}

/* The rows fill `width` of the tile's columns, and the rest is padding. */
RAPT_INLINE void copy_rows(uint64_t own_row, int width, rapt_tile tile) {
    int never_padding = tile.width - rapt_decode_column_step(GROUPED, SIDE_WARPS);
    RAPT_EACH (pass, PASSES) {
        int finder = (rapt_lane() & -LOAD_LANES) + pass;
        uint64_t high = rapt_shuffle((uint32_t)(own_row >> 32), finder);
        uint64_t row = high << 32 | rapt_shuffle((uint32_t)own_row, finder);
        RAPT_UNROLL
        for (int column = 0; column < tile.width; column += 8 * LOAD_LANES) {
            int end = column + 8 * LOAD_LANES;
            if (end > tile.width && column + load_column() >= tile.width) continue;
            bool inside = end <= never_padding || column + load_column() < width;
            uint64_t from = row + (uint32_t)(2 * load_column()) + (uint32_t)(2 * column);
            int to = tile_offset(tile, TILE_K, pass * PASS_KEYS, column, load_key(), load_column());
            rapt_copy_async(to, (const void *)from, row && inside);
        }
    }
}

RAPT_INLINE void load_tile(const rapt_problem *p, found_key found, int stage) {
    copy_rows(found.k, (int)p->dim_qk / PACKING, key_tile(stage));
    if (!V_IN_K) copy_rows(found.v, (int)p->dim_v / PACKING, value_tile(stage));
}

#endif
