/* Invariant mode's chunks. A sequence's keys are cut at fixed places. Each chunk is attended to
 * alone, and the results are folded from the last chunk to the first. A row's bits are then the
 * same whether one block takes its chunks in turn or many blocks share them. */
#ifndef RAPT_HOPPER_CHUNKS_H
#define RAPT_HOPPER_CHUNKS_H

#include "rules/band.h"

/* Chunks double in size after each 16, so a sequence has few of them and none is a large share. */
#define CHUNKS_OF_A_SIZE 16

/* The keys in the smallest chunks: a whole number of steps. */
RAPT_INLINE int smallest_chunk(int tile_k) {
    return rapt_ceil_div(512, tile_k) * tile_k;
}

RAPT_INLINE int chunk_of(int column, int tile_k) {
    int count = (int)((uint32_t)column / (uint32_t)smallest_chunk(tile_k)), doublings = 0;
    while (count >> doublings >= 2 * CHUNKS_OF_A_SIZE) doublings++;
    return doublings * CHUNKS_OF_A_SIZE + (count >> doublings);
}

RAPT_INLINE int chunk_start(int chunk, int tile_k) {
    int doublings = rapt_max(chunk / CHUNKS_OF_A_SIZE - 1, 0);
    return ((chunk - doublings * CHUNKS_OF_A_SIZE) << doublings) * smallest_chunk(tile_k);
}

/* The chunks that hold some of these columns. */
RAPT_INLINE rapt_interval chunks_touching(rapt_interval columns, int tile_k) {
    rapt_interval chunks = {0, 0};
    if (columns.end <= columns.begin) return chunks;
    chunks.begin = chunk_of(columns.begin, tile_k);
    chunks.end = chunk_of(columns.end - 1, tile_k) + 1;
    return chunks;
}

/* Results wait in the workspace as rows of quads, of which the four lanes that share a row write
 * every fourth. Quad q has the sums of columns c, c + 1, c + 8 and c + 9. The last four quads each
 * start with the row's total. */
RAPT_INLINE int chunk_row_floats(int dim) {
    return 16 * (rapt_ceil_div(dim, 16) + 1);
}

RAPT_INLINE int chunk_quad_column(int quad) {
    return 16 * (quad / 4) + 2 * (quad % 4);
}

/* With one part, each block keeps the fold of its tile's rows. With more, each part takes every
 * `parts`-th chunk of a tile and leaves it in `rows`, and a join kernel folds them. */
typedef struct chunk_workspace {
    float *rows;
    int parts;
    int64_t query_rows; /* of the whole problem */
} chunk_workspace;

RAPT_INLINE int64_t chunk_row(const chunk_workspace *w, const rapt_problem *p, int chunk, int batch,
                              int token, int head) {
    int64_t entry = p->queries.offsets ? 0 : batch;
    return chunk * w->query_rows + (entry * p->len_q + token) * p->heads_q + head;
}

#endif
