/* Where a unit's lists lie, which keys a pick stands for, and where its part goes. */
#ifndef RAPT_LISTS_PICKS_H
#define RAPT_LISTS_PICKS_H

#include "gpu/families/lists/device/arguments.h"
#include "gpu/prim/device.h"
#include "rules/band.h"
#include "rules/lists.h"

/* One KV head of one sequence. */
typedef struct list_unit {
    int batch, kv_head;
    int first_list, query_start, key_start;
    rapt_band band;
} list_unit;

RAPT_INLINE int first_list_of(const lists_arguments *a, int batch, int kv_head, int query_start) {
    int before = a->p.queries.offsets ? 0 : batch * (int)a->p.len_q;
    return kv_head * a->head_lists.value + before + query_start;
}

RAPT_INLINE list_unit unit_of(const lists_arguments *a, int batch, int kv_head) {
    rapt_span queries = rapt_query_span(&a->p, batch), keys = rapt_key_span(&a->p, batch);
    return list_unit{batch,         kv_head,    first_list_of(a, batch, kv_head, queries.start),
                     queries.start, keys.start, rapt_band_of(&a->p, queries, keys)};
}

/* Units are numbered in the order of their lists. */
RAPT_INLINE list_unit unit_numbered(const lists_arguments *a, uint32_t number) {
    uint32_t batch = (uint32_t)a->p.batch;
    return unit_of(a, (int)(number % batch), (int)(number / batch));
}

/* Pieces are numbered through all the blocks of a sequence. The last may run past its end. */
RAPT_INLINE rapt_interval piece_columns(const lists_arguments *a, int piece) {
    int block = rapt_quotient(piece, a->block_pieces), width = (int)a->p.key_block;
    int begin = block * width + (piece - block * a->block_pieces.value) * a->piece_keys;
    return rapt_interval{begin, rapt_min(begin + a->piece_keys, (block + 1) * width)};
}

RAPT_INLINE rapt_interval overlap(rapt_interval x, rapt_interval y) {
    return rapt_interval{rapt_max(x.begin, y.begin), rapt_min(x.end, y.end)};
}

/* The entry behind a query's pick number n, which may lie past the end of its list. */
RAPT_INLINE int picked_entry(const lists_arguments *a, const list_unit *unit, int query, int n) {
    const rapt_problem *p = &a->p;
    const int32_t *list = rapt_list_of(p, unit->batch, unit->query_start + query, unit->kv_head);
    int place = rapt_quotient(n, a->block_pieces);
    return place < p->index_count ? rapt_list_entry(p, list, place) : RAPT_NO_KEY;
}

/* That pick's piece, or RAPT_NO_KEY if the query sees none of it. Such a pick gets no part. */
RAPT_INLINE int picked_piece(const lists_arguments *a, const list_unit *unit, int query, int n,
                             int entry) {
    if (rapt_entry_column(&a->p, entry, unit->band.columns) == RAPT_NO_KEY) return RAPT_NO_KEY;
    int piece = entry * a->block_pieces.value + rapt_remainder(n, a->block_pieces);
    rapt_interval seen = overlap(piece_columns(a, piece), rapt_band_row(&unit->band, query));
    return seen.begin < seen.end ? piece : RAPT_NO_KEY;
}

/* Where one head's row of a pick's part lies in `units` and `totals`. */
RAPT_INLINE int64_t part_row(const lists_arguments *a, int pick, int head) {
    return (int64_t)(pick - a->round * a->round_lists * a->list_picks.value) * a->group.value +
           head;
}

/* This lane's share of that row's first slice. */
RAPT_INLINE rapt_bytes16 *part_share(const lists_arguments *a, int pick, int head, int slices) {
    return (rapt_bytes16 *)a->parts + (part_row(a, pick, 0) * slices + head) * LISTS_ROW_LANES +
           rapt_lane() % LISTS_ROW_LANES;
}

RAPT_INLINE int part_slice_stride(const lists_arguments *a) {
    return a->group.value * LISTS_ROW_LANES;
}

/* This lane's first quad of a key's sums. Keys are numbered as lists are. */
RAPT_INLINE float *key_sums_of(const lists_arguments *a, int64_t key) {
    return a->key_sums + key * (a->key_slices + a->value_slices) * LISTS_SLICE +
           4 * (rapt_lane() % LISTS_ROW_LANES);
}

#endif
