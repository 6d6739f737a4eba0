/* The gradients of captured tensors. A block takes a tile of queries and recomputes its tiles of
 * scores, as the dBias kernel does. For each read in score_mod, a tile's shares go through shared
 * memory, where those that feed one element are added up. Atomics add the results to fp64 sums. */
#include "gpu/families/portable/device/gradient.h"

#define PITCH (TILE_COLUMNS + 1)

/* Some of a tile's scores in a straight line. */
typedef struct line {
    int row, column, down, along, length;
} line;

/* The tile is cut into lines along which an offset that varies with `depends` stays the same. */
RAPT_INLINE int count_lines(int depends) {
    if (!(depends & (RAPT_ON_KEY | RAPT_ON_DISTANCE))) return TILE_ROWS;
    if (!(depends & (RAPT_ON_QUERY | RAPT_ON_DISTANCE))) return TILE_COLUMNS;
    return depends & (RAPT_ON_QUERY | RAPT_ON_KEY) ? TILE_ROWS * TILE_COLUMNS
                                                   : TILE_ROWS + TILE_COLUMNS - 1;
}

RAPT_INLINE line line_of(int depends, int n) {
    line row = {n, 0, 0, 1, TILE_COLUMNS}, column = {0, n, 1, 0, TILE_ROWS};
    line point = {n / TILE_COLUMNS, n % TILE_COLUMNS, 0, 0, 1};
    line diagonal = {rapt_max(n - TILE_COLUMNS + 1, 0), rapt_max(TILE_COLUMNS - 1 - n, 0), 1, 1, 0};
    diagonal.length = rapt_min(TILE_ROWS - diagonal.row, TILE_COLUMNS - diagonal.column);
    if (!(depends & (RAPT_ON_KEY | RAPT_ON_DISTANCE))) return row;
    if (!(depends & (RAPT_ON_QUERY | RAPT_ON_DISTANCE))) return column;
    return depends & (RAPT_ON_QUERY | RAPT_ON_KEY) ? point : diagonal;
}

RAPT_INLINE rapt_share share_at(const rapt_problem *p, const work *w, const sight *seen, step at,
                                int read, int row, int column, float given) {
    rapt_point point =
        rapt_point_of(&seen->band, w->batch, at.head, w->row + row, at.column + column);
    return rapt_share_of(read, rapt_bindings_of(p), point, given, (float)(point.query - point.key));
}

RAPT_INLINE void scatter(const rapt_problem *p, const work *w, const sight *seen, step at, int read,
                         rapt_sum *given, rapt_sum *d) {
    float *tile = (float *)rapt_shared(0);
    rapt_barrier();
    RAPT_EACH (y, OWN_ROWS) {
        RAPT_EACH (x, OWN_COLUMNS) {
            float gradient = *score(d, y, x);
            rapt_share share =
                share_at(p, w, seen, at, read, own_row(y), own_column(x), *score(given, y, x));
            /* A hidden score's partial derivative may be NaN. */
            tile[own_row(y) * PITCH + own_column(x)] =
                gradient == 0.0f ? 0.0f : gradient * share.partial;
        }
    }
    rapt_barrier();
    int depends = share_at(p, w, seen, at, read, 0, 0, 0.0f).depends;
    for (int n = rapt_thread(); n < count_lines(depends); n += THREADS) {
        line own = line_of(depends, n);
        float sum = 0.0f;
        for (int i = 0; i < own.length; i++)
            sum += tile[(own.row + i * own.down) * PITCH + own.column + i * own.along];
        rapt_share share = share_at(p, w, seen, at, read, own.row, own.column, 0.0f);
        if (sum != 0.0f)
            rapt_atomic_add_double(rapt_bindings_of(p)->tensors[share.tensor].sums + share.offset,
                                   sum);
    }
}

RAPT_INLINE void captured_gradient(const rapt_portable_arguments *a) {
    const rapt_problem *p = &a->problem;
    work w = find_work(a, false, TILE_ROWS, 1);
    if (w.idle) return;
    sight seen = sight_of(p, &w);
    step at = {w.head, seen.any.begin / TILE_COLUMNS * TILE_COLUMNS, false};
    for (;; at.column += TILE_COLUMNS) {
        at = skip_hidden(a, &w, at, TILE_COLUMNS, seen.any.end);
        if (at.column >= seen.any.end) return;
        rapt_sum given[SCORE_BLOCKS];
        rapt_sum d[SCORE_BLOCKS];
        int64_t staged = NOTHING_STAGED;
        find_score_gradients(a, &w, &seen, at, &staged, given, d);
        RAPT_EACH (read, RAPT_SHARE_COUNT) scatter(p, &w, &seen, at, read, given, d);
    }
}

RAPT_KERNEL(captured_gradient, rapt_portable_arguments, THREADS, OCCUPANCY)
