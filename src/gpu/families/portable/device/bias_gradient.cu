/* dBias, in the bias's own shape. A block owns one tile of it, counted in tokens, and recomputes
 * every tile of scores that is summed into it, in a fixed order. It writes every element.
 *
 * Shared memory (shape.h) holds one tile's four panels, row terms, bias, mask and dropout cells,
 * loaded between two barriers; other blocks hide the wait. The result leaves through it too. */
#include "gpu/families/portable/device/gradient.h"

/* What is left of the block's index, and the part of the sums that it has made out so far. */
typedef struct place {
    uint32_t index;
    int part;
} place;

/* The block's run of an axis: one index, unless the axis is summed over. */
RAPT_INLINE rapt_interval share_of(const rapt_bias_arguments *b, int axis, int extent, place *at) {
    uint32_t shares = (uint32_t)b->shares[axis];
    int share = (int)(at->index % shares);
    int length = rapt_ceil_div(extent, (int)shares);
    at->index /= shares;
    if (!b->target.stride[axis]) at->part = at->part * (int)shares + share;
    rapt_interval run = {share * length, rapt_min(share * length + length, extent)};
    return run;
}

RAPT_INLINE void add_tile(const rapt_portable_arguments *a, const work *w, const sight *seen,
                          step at, int64_t *staged, rapt_sum *total) {
    rapt_sum d[SCORE_BLOCKS];
    find_score_gradients(a, w, seen, at, staged, NULL, d);
    RAPT_EACH (y, OWN_ROWS) {
        RAPT_EACH (x, OWN_COLUMNS) *score(total, y, x) += *score(d, y, x);
    }
}

/* Sums the tile along its summed axes, and writes it. */
RAPT_INLINE void write_tile(const rapt_bias_arguments *b, int part, int batch, int head, int query,
                            int key, rapt_sum *total) {
    const rapt_problem *p = &b->common.problem;
    const rapt_tensor *to = &b->target;
    float *tile = (float *)rapt_shared(0);
    int pitch = TILE_COLUMNS + 1;
    rapt_barrier();
    RAPT_EACH (y, OWN_ROWS) {
        RAPT_EACH (x, OWN_COLUMNS) tile[own_row(y) * pitch + own_column(x)] = *score(total, y, x);
    }
    rapt_barrier();
    int rows = to->stride[RAPT_TOKEN_AXIS] ? rapt_min(TILE_ROWS, (int)p->len_q - query) : TILE_ROWS;
    int columns =
        to->stride[RAPT_LAST_AXIS] ? rapt_min(TILE_COLUMNS, (int)p->len_k - key) : TILE_COLUMNS;
    if (!to->stride[RAPT_LAST_AXIS]) {
        for (int row = rapt_thread(); row < rows; row += THREADS) {
            for (int i = 1; i < columns; i++) tile[row * pitch] += tile[row * pitch + i];
        }
        columns = 1;
        rapt_barrier();
    }
    if (!to->stride[RAPT_TOKEN_AXIS]) {
        for (int column = rapt_thread(); column < columns; column += THREADS) {
            for (int i = 1; i < rows; i++) tile[column] += tile[i * pitch + column];
        }
        rows = 1;
        rapt_barrier();
    }
    int pieces = TILE_COLUMNS / RAPT_PIECE;
    int64_t origin = part * b->part_stride + rapt_offset(to, batch, query, head, key);
    for (int i = rapt_thread(); i < rows * pieces; i += THREADS) {
        int row = i / pieces;
        int column = i % pieces * RAPT_PIECE;
        rapt_piece piece;
        RAPT_EACH (e, RAPT_PIECE) piece.at[e] = tile[row * pitch + column + e];
        int64_t offset = origin + row * to->stride[RAPT_TOKEN_AXIS];
        rapt_store_piece(rapt_piece_at(to, to->type, offset, column, columns), piece);
    }
}

/* A thread adds up one element's parts, which are dense and in the order of the axes. */
RAPT_INLINE void add_parts(const rapt_bias_arguments *b) {
    const rapt_tensor *d_bias = &b->common.problem.d_bias;
    int64_t element = (int64_t)rapt_block() * THREADS + rapt_thread();
    if (element >= b->part_stride) return;
    float sum = 0.0f;
    for (int part = 0; part < b->parts; part++)
        sum += ((const float *)b->target.data)[part * b->part_stride + element];
    int64_t offset = 0;
    RAPT_EACH (axis, 4) {
        if (!b->target.stride[axis]) continue;
        offset += element / b->target.stride[axis] * d_bias->stride[axis];
        element %= b->target.stride[axis];
    }
    rapt_write(d_bias->data, d_bias->type, offset, sum);
}

RAPT_INLINE void bias_gradient(const rapt_bias_arguments *b) {
    if (b->adding) {
        add_parts(b);
        return;
    }
    const rapt_portable_arguments *a = &b->common;
    const rapt_problem *p = &a->problem;
    place where = {(uint32_t)rapt_block(), 0};
    rapt_interval key_tiles =
        share_of(b, RAPT_LAST_AXIS, rapt_ceil_div((int)p->len_k, TILE_COLUMNS), &where);
    rapt_interval query_tiles =
        share_of(b, RAPT_TOKEN_AXIS, rapt_ceil_div((int)p->len_q, TILE_ROWS), &where);
    rapt_interval heads = share_of(b, RAPT_HEAD_AXIS, (int)p->heads_q, &where);
    rapt_interval batches = share_of(b, RAPT_BATCH_AXIS, (int)p->batch, &where);

    rapt_sum total[SCORE_BLOCKS];
    clear_sums(total, SCORE_BLOCKS);
    int64_t staged = NOTHING_STAGED;
    work w = {0};
    for (w.batch = batches.begin; w.batch < batches.end; w.batch++) {
        find_spans(p, &w);
        for (int tile = query_tiles.begin; tile < query_tiles.end; tile++) {
            w.row = tile * TILE_ROWS - w.queries.start;
            if (w.row + TILE_ROWS <= 0 || w.row >= w.queries.length) continue;
            sight seen = sight_of(p, &w);
            rapt_interval tokens = {w.keys.start + seen.any.begin, w.keys.start + seen.any.end};
            rapt_interval touched = rapt_tiles_touching(tokens, TILE_COLUMNS);
            int first = rapt_max(touched.begin, key_tiles.begin) * TILE_COLUMNS - w.keys.start;
            int end = rapt_min(touched.end, key_tiles.end) * TILE_COLUMNS - w.keys.start;
            for (int head = heads.begin; head < heads.end && first < end; head++) {
                for (step at = {head, first, false};; at.column += TILE_COLUMNS) {
                    at = skip_hidden(a, &w, at, TILE_COLUMNS, end);
                    if (at.column >= end) break;
                    add_tile(a, &w, &seen, at, &staged, total);
                }
            }
        }
    }
    write_tile(b, where.part, batches.begin, heads.begin, query_tiles.begin * TILE_ROWS,
               key_tiles.begin * TILE_COLUMNS, total);
}

RAPT_KERNEL(bias_gradient, rapt_bias_arguments, THREADS, OCCUPANCY)
