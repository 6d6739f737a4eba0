/* What a forward and a backward block have in common: the records that describe tiles to all their
 * warps, and the start and the end of their tensor memory.
 *
 * RECORD_FULL announces a record, and RECORD_EMPTY counts the warps that have finished its tile.
 * A loader arrives at RECORD_WANTED near the end of a tile. To claim the next one sooner would
 * balance the blocks worse. */
#ifndef RAPT_BLACKWELL_BLOCK_H
#define RAPT_BLACKWELL_BLOCK_H

#include "gpu/families/blackwell/device/arguments.h"
#include "gpu/persistent/device/boxes.h"
#include "gpu/persistent/device/schedule.h"
#include "gpu/prim/tcgen05.h"

#define TILE BLACKWELL_TILE
#define ELEMENT_BYTES rapt_type_size(TYPE)
#define GROUP_WARPS (RAPT_GROUP_THREADS / RAPT_LANES)
#define RECORDS 4
#define CLAIM_AHEAD 2 /* steps */

/* Two warpgroups work on scores, and a third on sums. The warps of the last have a job each. */
enum { SUMS_WARP = 2 * GROUP_WARPS, ISSUER = 3 * GROUP_WARPS, SCHEDULER, LOADER, SECOND_LOADER };

/* Rows are queries in forward and keys in backward. */
typedef struct tile_record {
    rapt_band band;
    int batch; /* -1: there is no more work */
    int head, first_row;
    int row_start, column_start; /* of the sequence, along the token axes */
    rapt_interval steps;         /* the tiles of columns that it takes */

    /* Forward's alone. */
    int entry, first_seen;
    rapt_interval halves[BLACKWELL_HALVES]; /* each one's steps; none only if it has no rows */
} tile_record;

/* Offsets in shared memory. A kernel's own barriers follow. */
enum {
    RECORD_FULL = RECORDS * sizeof(tile_record),
    RECORD_EMPTY = RECORD_FULL + 8 * RECORDS,
    RECORD_WANTED = RECORD_EMPTY + 8 * RECORDS,
    PRODUCTS_DONE = RECORD_WANTED + 8,
    TMEM_ADDRESS = PRODUCTS_DONE + 8,
    OWN_BARRIERS = TMEM_ADDRESS + 8,
};

/* A named barrier. */
enum { TMEM_UNUSED = 1 };

/* An arrival that tells of what all the warp's lanes have done. */
RAPT_INLINE void hand_over(int barrier) {
    rapt_warp_barrier();
    warp_arrive(barrier);
}

/* The same, when that includes loads or stores of tensor memory, which have been waited for. */
RAPT_INLINE void hand_over_tmem(int barrier) {
    rapt_tmem_fence_before();
    hand_over(barrier);
}

/* A wait after which the warp, or its products, may touch the tensor memory that it protects. */
RAPT_INLINE void take_over_tmem(int barrier, int parity) {
    rapt_wait(barrier, parity);
    rapt_tmem_fence_after();
}

RAPT_INLINE void commit_products(int barrier) {
    if (rapt_elect()) rapt_tmem_commit(barrier);
}

RAPT_INLINE tile_record *record_of(int tile) {
    return (tile_record *)rapt_shared(0) + rapt_ring_at(tile, RECORDS).slot;
}

RAPT_INLINE const tile_record *await_record(int tile) {
    rapt_ring ring = rapt_ring_at(tile, RECORDS);
    rapt_wait(RECORD_FULL + 8 * ring.slot, ring.parity);
    return record_of(tile);
}

RAPT_INLINE void free_record(int tile) {
    hand_over(RECORD_EMPTY + 8 * rapt_ring_at(tile, RECORDS).slot);
}

RAPT_INLINE bool is_tile(const tile_record *record) {
    return rapt_uniform(record->batch) >= 0;
}

RAPT_INLINE rapt_interval uniform_interval(rapt_interval interval) {
    return rapt_interval{rapt_uniform(interval.begin), rapt_uniform(interval.end)};
}

typedef struct work_source {
    schedule_cursor cursor;
    int ticket;
} work_source;

/* The scheduler's next work, once the block is near enough to needing it. */
RAPT_INLINE scheduled_work claim_work(const ticket_schedule *s, const rapt_problem *p,
                                      bool over_keys, work_source *from, int tile) {
    if (tile) rapt_wait(RECORD_WANTED, (tile - 1) & 1);
    from->ticket = tile ? next_ticket(s, from->ticket) : rapt_block();
    return find_work(s, p, over_keys, &from->cursor, from->ticket);
}

RAPT_INLINE void publish_record(int tile, const tile_record *record) {
    rapt_ring ring = rapt_ring_at(tile, RECORDS);
    /* Every warp has finished the tile that had this place. */
    rapt_wait(RECORD_EMPTY + 8 * ring.slot, ring.parity ^ 1);
    if (rapt_elect()) *record_of(tile) = *record;
    hand_over(RECORD_FULL + 8 * ring.slot);
}

/* The address of one of the block's columns, in lane 0 and in the lanes that this warp reaches. */
RAPT_INLINE uint32_t column_address(int column) {
    return rapt_uniform(*(const int *)rapt_shared(TMEM_ADDRESS)) + column;
}

RAPT_INLINE uint32_t own_address(int column) {
    return rapt_tmem_own(column_address(column));
}

/* Follows the set-up of the kernel's own barriers. `readers` warps read each record. */
RAPT_INLINE void start_block(int readers) {
    rapt_mbarriers_init(RECORD_FULL, RECORDS, 1);
    rapt_mbarriers_init(RECORD_EMPTY, RECORDS, readers);
    rapt_mbarriers_init(RECORD_WANTED, 1, 1);
    rapt_mbarriers_init(PRODUCTS_DONE, 1, 1);
    if (rapt_uniform(rapt_warp()) == ISSUER) {
        rapt_tmem_allocate(TMEM_ADDRESS, RAPT_TMEM_COLUMNS);
        rapt_tmem_allocates_no_more();
    }
    rapt_mbarrier_publish();
    rapt_tmem_fence_before();
    rapt_barrier();
    rapt_tmem_fence_after();
    /* Until now, the previous kernel may have been writing the inputs or the counter. */
    rapt_await_previous();
    rapt_release_next();
}

/* The first three warpgroups end with this. */
RAPT_INLINE void leave_tmem(void) {
    rapt_tmem_fence_before();
    rapt_named_arrive(TMEM_UNUSED, (ISSUER + 1) * RAPT_LANES);
}

/* The issuer ends with this. No commit may arrive in shared memory after the block has gone. */
RAPT_INLINE void free_tmem(void) {
    commit_products(PRODUCTS_DONE);
    rapt_wait(PRODUCTS_DONE, 0);
    rapt_named_sync(TMEM_UNUSED, (ISSUER + 1) * RAPT_LANES);
    rapt_tmem_fence_after();
    rapt_tmem_free(column_address(0), RAPT_TMEM_COLUMNS);
}

#endif
