/* Turns lists inside out. A block takes what one unit has of one section, sorts its picks by their
 * piece of keys, and adds the tiles that they make to the section's round.
 *
 * Shared memory has a counter for each of LISTS_BINS pieces, and then the warps' totals. */
#include "gpu/families/lists/device/picks.h"

#define THREADS LISTS_INVERT_THREADS
#define WARPS (THREADS / RAPT_LANES)
#define AT_ONCE 8 /* entries that a thread has on their way */

typedef struct share {
    list_unit unit;
    int unit_number, round;
    rapt_interval picks;
} share;

typedef struct tally {
    uint32_t picks, tiles;
} tally;

RAPT_INLINE uint32_t *bins(void) {
    return (uint32_t *)rapt_shared(0);
}

/* A block's number is its unit's plus its section's, which no two shares have in common. */
RAPT_INLINE share find_share(const lists_arguments *a) {
    const rapt_problem *p = &a->p;
    int low = 0;
    for (int high = (int)(p->batch * p->heads_kv) - 1; low < high;) {
        int middle = (low + high + 1) / 2, batch = middle % (int)p->batch;
        int first =
            first_list_of(a, batch, middle / (int)p->batch, rapt_query_span(p, batch).start);
        if (first / a->section_lists + middle <= rapt_block()) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    list_unit unit = unit_numbered(a, low);
    int end = unit.first_list + unit.band.rows;
    int first = rapt_min(rapt_block() - low, end / a->section_lists + 1) * a->section_lists;
    rapt_interval lists = overlap({unit.first_list, end}, {first, first + a->section_lists});
    int picks = lists.begin < lists.end ? a->list_picks.value : 0;
    return share{unit, low, first / a->round_lists, {lists.begin * picks, lists.end * picks}};
}

/* Counts each pick whose piece has a bin. If it `places` them, a bin holds its next place. */
RAPT_INLINE void count_picks(const lists_arguments *a, const share *s, int first_piece,
                             bool places) {
    for (int first = s->picks.begin + rapt_thread(); first < s->picks.end;
         first += AT_ONCE * THREADS) {
        int queries[AT_ONCE], numbers[AT_ONCE], entries[AT_ONCE];
        RAPT_EACH (i, AT_ONCE) {
            int pick = first + i * THREADS;
            queries[i] = rapt_quotient(pick, a->list_picks) - s->unit.first_list;
            numbers[i] = rapt_remainder(pick, a->list_picks);
            entries[i] = pick < s->picks.end ? picked_entry(a, &s->unit, queries[i], numbers[i])
                                             : RAPT_NO_KEY;
        }
        RAPT_EACH (i, AT_ONCE) {
            int bin = picked_piece(a, &s->unit, queries[i], numbers[i], entries[i]) - first_piece;
            if (bin < 0 || bin >= LISTS_BINS) continue;
            uint32_t place = rapt_atomic_count(bins() + bin, 1);
            if (places) a->sorted[place] = first + i * THREADS;
        }
    }
    rapt_barrier();
}

/* The sum over the threads before this one. *all gets the block's. */
RAPT_INLINE tally sum_before(tally own, tally *all) {
    tally *warps = (tally *)(bins() + LISTS_BINS), sum = own;
    for (int step = 1; step < RAPT_LANES; step *= 2) {
        int lane = rapt_max(rapt_lane() - step, 0);
        tally other = {rapt_shuffle(sum.picks, lane), rapt_shuffle(sum.tiles, lane)};
        if (rapt_lane() >= step) sum = tally{sum.picks + other.picks, sum.tiles + other.tiles};
    }
    if (rapt_lane() == RAPT_LANES - 1) warps[rapt_warp()] = sum;
    rapt_barrier();
    tally before = {sum.picks - own.picks, sum.tiles - own.tiles};
    *all = tally{0, 0};
    for (int warp = 0; warp < WARPS; warp++) {
        if (warp == rapt_warp())
            before = tally{before.picks + all->picks, before.tiles + all->tiles};
        *all = tally{all->picks + warps[warp].picks, all->tiles + warps[warp].tiles};
    }
    return before;
}

/* Turns counts into places from `first` on, and writes the tiles. Returns the place after them. */
RAPT_INLINE int make_tiles(const lists_arguments *a, const share *s, int first_piece, int pieces,
                           int first) {
    int width = rapt_ceil_div(pieces, THREADS);
    rapt_interval own = {rapt_thread() * width, rapt_min((rapt_thread() + 1) * width, pieces)};
    tally count = {0, 0}, all;
    for (int bin = own.begin; bin < own.end; bin++) {
        count.picks += bins()[bin];
        count.tiles += rapt_ceil_div((int)bins()[bin], a->tile_picks);
    }
    tally before = sum_before(count, &all);
    uint32_t *first_tile = bins() + LISTS_BINS + 2 * WARPS;
    if (rapt_thread() == 0) *first_tile = rapt_atomic_count(&a->rounds[s->round].tiles, all.tiles);
    rapt_barrier();

    lists_tile *tiles = a->tiles + (int64_t)s->round * a->round_tiles;
    uint32_t tile = *first_tile + before.tiles;
    int place = first + (int)before.picks;
    for (int bin = own.begin; bin < own.end; bin++) {
        int left = (int)bins()[bin];
        bins()[bin] = place;
        for (; left; tile++) {
            int taken = rapt_min(left, a->tile_picks);
            /* Faulty offsets can make sequences overlap, and so claim more than all the tiles. */
            if (tile < (uint32_t)a->round_tiles)
                tiles[tile] = lists_tile{s->unit_number, first_piece + bin, place, taken};
            place += taken;
            left -= taken;
        }
    }
    rapt_barrier();
    return first + (int)all.picks;
}

RAPT_INLINE void invert(const lists_arguments *a) {
    rapt_await_previous();
    rapt_release_next();
    const share s = find_share(a);
    if (s.picks.begin >= s.picks.end) return;
    int pieces = rapt_ceil_div(s.unit.band.columns, (int)a->p.key_block) * a->block_pieces.value;
    int place = s.picks.begin;
    for (int first = 0; first < pieces; first += LISTS_BINS) {
        int count = rapt_min(pieces - first, LISTS_BINS);
        for (int bin = rapt_thread(); bin < count; bin += THREADS) bins()[bin] = 0;
        rapt_barrier();
        count_picks(a, &s, first, false);
        place = make_tiles(a, &s, first, count, place);
        count_picks(a, &s, first, true);
    }
}

RAPT_KERNEL(invert, lists_arguments, THREADS, 1)
