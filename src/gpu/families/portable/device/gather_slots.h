/* Slots: which query or key each row and column of a gathered tile is, and how a block finds the
 * next tile's. */
#ifndef RAPT_PORTABLE_GATHER_SLOTS_H
#define RAPT_PORTABLE_GATHER_SLOTS_H

#include "gpu/families/portable/device/config.h"
#include "gpu/families/portable/device/gather_shape.h"
#include "rules/lists.h"

typedef struct __attribute__((aligned(RAPT_SLOT_BYTES), may_alias)) query_slot {
    int row, head; /* the row is -1 if the slot is empty */
    rapt_interval seen;
} query_slot;

typedef struct __attribute__((aligned(RAPT_SLOT_BYTES), may_alias)) key_slot {
    int column; /* RAPT_NO_KEY if the slot is empty */
    rapt_place place;
} key_slot;

/* A tile's slots. */
typedef struct slots {
    query_slot *queries;
    key_slot *keys;
} slots;

RAPT_INLINE rapt_gather_map gather_map(void) {
    rapt_portable_shape shape = {RAPT_PORTABLE_FIELDS(PORTABLE_VALUE) BIAS_TYPE};
    return rapt_gather_map_of(shape, V_IN_K, RAPT_LANES);
}

/* `table` is the place of the columns' slots in their ring. */
RAPT_INLINE slots slots_at(int table) {
    void *rows = rapt_shared(gather_map().row_slots);
    void *columns = rapt_shared(gather_map().column_slots + table * TILE_COLUMNS * RAPT_SLOT_BYTES);
    slots made = {(query_slot *)(KEY_ROWS ? columns : rows),
                  (key_slot *)(KEY_ROWS ? rows : columns)};
    return made;
}

RAPT_INLINE int next_table(int table) {
    return table + 1 == RAPT_SLOT_TABLES ? 0 : table + 1;
}

RAPT_INLINE key_slot key_slot_of(const rapt_problem *p, const work *w, int column) {
    key_slot slot = {column, {-1, 0}};
    if (column == RAPT_NO_KEY) return slot;
    slot.place.entry = D_OUT_TYPE ? w->batch : rapt_cache_entry(p, w->batch);
    slot.place.token = w->keys.start + column;
    if (PAGED) slot.place = rapt_key_place(p, slot.place.entry, slot.place.token);
    return slot;
}

/* ---- Rows that are the heads of one query: the walk along its list ---- */

typedef struct list_walk {
    const int32_t *list; /* null if the query has none: a place is then a column */
    rapt_interval seen;
    int place, end, stride;
} list_walk;

/* The blocks that share a query's heads. */
RAPT_INLINE int head_tiles(const rapt_problem *p) {
    return rapt_ceil_div(rapt_group_size(p), TILE_ROWS);
}

/* Fills the rows' slots. The splits of a list take its tiles in turn. */
RAPT_INLINE list_walk start_list(const rapt_problem *p, const work *w, int splits) {
    rapt_band band = rapt_band_of(p, w->queries, w->keys);
    list_walk walk = {NULL, rapt_band_row(&band, w->row), 0, 0, splits * TILE_COLUMNS};
    for (int i = rapt_thread(); i < TILE_ROWS; i += THREADS) {
        int member = w->part % head_tiles(p) * TILE_ROWS + i;
        bool real = member < rapt_group_size(p);
        query_slot slot = {real ? w->row : -1,
                           w->head * rapt_group_size(p) + (real ? member : 0),
                           {walk.seen.begin, real ? walk.seen.end : 0}};
        slots_at(0).queries[i] = slot;
    }
    if (p->key_indices.type) {
        walk.list = rapt_list_of(p, w->batch, w->queries.start + w->row, w->head);
        walk.end = rapt_list_places(p);
    } else {
        walk.place = walk.seen.begin / walk.stride * walk.stride;
        walk.end = walk.seen.end;
    }
    walk.place += w->part / head_tiles(p) * TILE_COLUMNS;
    return walk;
}

/* Fills a table with the next places that have a key in the band, and returns whether there were
 * any. Every warp reads the list, so all agree without a barrier. */
RAPT_INLINE bool follow_list(const rapt_problem *p, const work *w, list_walk *walk, int table) {
    bool found = false;
    for (; !found && walk->place < walk->end; walk->place += walk->stride) {
        RAPT_EACH (pass, rapt_ceil_div(TILE_COLUMNS, RAPT_LANES)) {
            int i = pass * RAPT_LANES + rapt_lane();
            if (i >= TILE_COLUMNS) continue;
            int column = walk->place + i;
            if (walk->list) column = rapt_listed_column(p, walk->list, column, w->keys.length);
            if (!rapt_interval_has(walk->seen, column)) column = RAPT_NO_KEY;
            found |= column != RAPT_NO_KEY;
            if (rapt_warp() == pass % WARPS) slots_at(table).keys[i] = key_slot_of(p, w, column);
        }
        found = rapt_any(found);
    }
    return found;
}

/* ---- Rows that are neighbouring keys: the search for the queries that list them ---- */

/* An entry of a query's list that has some of the block's keys. */
typedef struct __attribute__((aligned(8), may_alias)) hit {
    int row, column;
} hit;

/* Hits wait in a ring, in an order that depends only on the lists. */
typedef struct search {
    int first_row, end_row; /* the first is that of thread 0's next entry */
    int first_entry;
    int oldest, waiting; /* in the ring */
    int members_taken;   /* of the oldest hit's group of heads */
} search;

#define QUEUE_LENGTH rapt_queue_length(THREADS, TILE_COLUMNS)

RAPT_INLINE hit *queued(const search *s, int n) {
    int at = s->oldest + n;
    return (hit *)rapt_shared(gather_map().queue) + (at < QUEUE_LENGTH ? at : at - QUEUE_LENGTH);
}

/* Fills the rows' slots. Each of `parts` blocks searches an equal share of the queries. */
RAPT_INLINE search start_search(const rapt_problem *p, const work *w, int parts) {
    for (int i = rapt_thread(); i < TILE_ROWS; i += THREADS)
        slots_at(0).keys[i] =
            key_slot_of(p, w, w->row + i < w->keys.length ? w->row + i : RAPT_NO_KEY);
    rapt_band band = rapt_band_transposed(rapt_band_of(p, w->queries, w->keys));
    rapt_interval rows = rapt_band_any(&band, w->row, TILE_ROWS);
    int share = rapt_ceil_div(w->queries.length, parts);
    search s = {rapt_max(rows.begin, w->part * share),
                rapt_min(rows.end, (w->part + 1) * share),
                0,
                0,
                0,
                0};
    if (!p->index_count) s.end_row = 0;
    return s;
}

/* Moves a row and an entry of its list on by whole lists and by some more entries. */
RAPT_INLINE void advance(const rapt_problem *p, int *row, int *entry, int lists, int entries) {
    bool carry = *entry + entries >= (int)p->index_count;
    *row += lists + carry;
    *entry += entries - (carry ? (int)p->index_count : 0);
}

/* Returns the sum of `count` over the threads before this one, and leaves the block's in *total. */
RAPT_INLINE int count_before(int count, int *total) {
    int *by_warp = (int *)rapt_shared(gather_map().exchange);
    int through = count;
    if (rapt_any(count)) {
        RAPT_UNROLL
        for (int reach = 1; reach < RAPT_LANES; reach *= 2) {
            int below = (int)rapt_shuffle(through, rapt_max(rapt_lane() - reach, 0));
            if (rapt_lane() >= reach) through += below;
        }
    }
    if (rapt_lane() == RAPT_LANES - 1) by_warp[rapt_warp()] = through;
    rapt_barrier();
    *total = 0;
    RAPT_EACH (warp, WARPS) {
        *total += by_warp[warp];
        if (warp < rapt_warp()) through += by_warp[warp];
    }
    return through - count;
}

RAPT_INLINE void search_round(const rapt_problem *p, const work *w, search *s) {
    int width = (int)p->index_count;
    int row = s->first_row, entry = s->first_entry;
    advance(p, &row, &entry, rapt_thread() / width, rapt_thread() % width);
    hit found[RAPT_SEARCH_ENTRIES];
    RAPT_EACH (i, RAPT_SEARCH_ENTRIES) {
        const int32_t *list = rapt_list_of(p, w->batch, w->queries.start + row, w->head);
        found[i].row = row;
        found[i].column = row < s->end_row ? rapt_list_entry(p, list, entry) : RAPT_NO_KEY;
        advance(p, &row, &entry, THREADS / width, THREADS % width);
        advance(p, &s->first_row, &s->first_entry, THREADS / width, THREADS % width);
    }
    rapt_interval own = {w->row, w->row + TILE_ROWS};
    int count = 0;
    RAPT_EACH (i, RAPT_SEARCH_ENTRIES) {
        int column = rapt_entry_column(p, found[i].column, w->keys.length);
        found[i].column =
            rapt_interval_meets(own, column, (int)p->key_block) ? column : RAPT_NO_KEY;
        count += found[i].column != RAPT_NO_KEY;
    }
    int total;
    int n = s->waiting + count_before(count, &total);
    RAPT_EACH (i, RAPT_SEARCH_ENTRIES) {
        if (found[i].column != RAPT_NO_KEY) *queued(s, n++) = found[i];
    }
    s->waiting += total;
    rapt_barrier();
}

/* Fills a table with the heads of the next hits, and returns whether there were any. */
RAPT_INLINE bool follow_search(const rapt_problem *p, const work *w, search *s, int table) {
    int group = rapt_group_size(p);
    while ((int64_t)s->waiting * group < s->members_taken + TILE_COLUMNS &&
           s->first_row < s->end_row)
        search_round(p, w, s);
    if (!s->waiting) return false;
    for (int i = rapt_thread(); i < TILE_COLUMNS; i += THREADS) {
        int n = (s->members_taken + i) / group;
        query_slot slot = {-1, w->head * group + (s->members_taken + i) % group, {0, 0}};
        if (n < s->waiting) {
            rapt_band band = rapt_band_of(p, w->queries, w->keys);
            hit found = *queued(s, n);
            slot.row = found.row;
            slot.seen = rapt_band_row(&band, found.row);
            slot.seen.begin = rapt_max(slot.seen.begin, found.column);
            slot.seen.end = rapt_min(slot.seen.end, found.column + (int)p->key_block);
        }
        slots_at(table).queries[i] = slot;
    }
    int finished = rapt_min((s->members_taken + TILE_COLUMNS) / group, s->waiting);
    s->members_taken = (s->members_taken + TILE_COLUMNS) % group;
    s->oldest = (s->oldest + finished) % QUEUE_LENGTH;
    s->waiting -= finished;
    return true;
}

#endif
