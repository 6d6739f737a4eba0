/* The band of keys that each query sees: causal masks, windows, chunks and ragged ends.
 *
 * Rows and columns count from the start of their own sequence. The transposed band has the same
 * form, so backward uses these functions with keys as rows. */
#ifndef RAPT_RULES_BAND_H
#define RAPT_RULES_BAND_H

#include "rules/sequence.h"

/* begin <= index < end; empty when end <= begin. */
typedef struct rapt_interval {
    int begin, end;
} rapt_interval;

typedef struct rapt_band {
    int rows, columns;
    int shift;         /* row r lies on column r + shift */
    int before, after; /* how far it sees to each side of that column */
    int chunk, origin; /* chunks are counted from position 0; column 0 is at `origin` */
} rapt_band;

RAPT_INLINE rapt_band rapt_band_of(const rapt_problem *p, rapt_span queries, rapt_span keys) {
    int alignment = p->flags & RAPT_TOP_LEFT ? 0 : keys.length - queries.length;
    rapt_band band = {
        queries.length,      keys.length,          alignment + queries.position - keys.position,
        (int)p->window_left, (int)p->window_right, (int)p->chunk,
        keys.position};
    return band;
}

RAPT_INLINE rapt_band rapt_band_transposed(rapt_band b) {
    rapt_band t = {b.columns, b.rows, -b.shift, b.after, b.before, b.chunk, b.origin + b.shift};
    return t;
}

/* The columns that a row sees. Both ends lie in [0, columns] and never fall as the row rises. */
RAPT_INLINE rapt_interval rapt_band_row(const rapt_band *b, int row) {
    int centre = row + b->shift;
    int begin = centre - b->before;
    int end = centre + b->after + 1;
    if (b->chunk) {
        /* Unsigned, the division takes a GPU fewer registers. */
        int position = centre + b->origin;
        int rest = (int)((uint32_t)(position < 0 ? ~position : position) % (uint32_t)b->chunk);
        int chunk_begin = centre - (position < 0 ? b->chunk - 1 - rest : rest);
        begin = rapt_max(begin, chunk_begin);
        end = rapt_min(end, chunk_begin + b->chunk);
    }
    rapt_interval seen = {rapt_clamp(begin, 0, b->columns), rapt_clamp(end, 0, b->columns)};
    return seen;
}

RAPT_INLINE int rapt_band_last_row(const rapt_band *b, int first_row, int row_count) {
    return rapt_min(first_row + row_count, b->rows) - 1;
}

/* Covers every column that some row of a tile sees. Rows past the band's end see nothing. */
RAPT_INLINE rapt_interval rapt_band_any(const rapt_band *b, int first_row, int row_count) {
    rapt_interval any = {0, 0};
    if (first_row >= b->rows) return any;
    any.begin = rapt_band_row(b, first_row).begin;
    any.end = rapt_band_row(b, rapt_band_last_row(b, first_row, row_count)).end;
    return any;
}

/* The columns that every row of a tile sees: they need no mask. */
RAPT_INLINE rapt_interval rapt_band_all(const rapt_band *b, int first_row, int row_count) {
    rapt_interval all = {rapt_band_row(b, rapt_band_last_row(b, first_row, row_count)).begin,
                         rapt_band_row(b, first_row).end};
    return all;
}

/* The tiles of `width` columns that an interval touches. */
RAPT_INLINE rapt_interval rapt_tiles_touching(rapt_interval columns, int width) {
    rapt_interval tiles = {0, 0};
    if (columns.end <= columns.begin) return tiles;
    tiles.begin = columns.begin / width;
    tiles.end = rapt_ceil_div(columns.end, width);
    return tiles;
}

/* The tiles of `width` columns that a tile of rows meets. Unlike rapt_tiles_touching it is exactly
 * mutual, even where the band is empty: in the transposed band, each of them meets this tile. */
RAPT_INLINE rapt_interval rapt_band_tiles(const rapt_band *b, int first_row, int row_count,
                                          int width) {
    rapt_interval any = rapt_band_any(b, first_row, row_count);
    rapt_interval tiles = {any.begin / width, rapt_ceil_div(any.end, width)};
    if (any.begin == b->columns) tiles.end = tiles.begin;
    return tiles;
}

RAPT_INLINE bool rapt_interval_has(rapt_interval interval, int index) {
    return index >= interval.begin && index < interval.end;
}

RAPT_INLINE bool rapt_interval_meets(rapt_interval interval, int first, int count) {
    return first < interval.end && first + count > interval.begin;
}

RAPT_INLINE bool rapt_interval_covers(rapt_interval interval, int first, int count) {
    return first >= interval.begin && first + count <= interval.end;
}

#endif
