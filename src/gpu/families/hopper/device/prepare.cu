/* Runs before backward, on one block of queries of one head: finds each row's delta and exponent
 * offset, and readies the block's dQ. Four threads share a row. It also zeroes every counter that
 * backward reads, since the workspace may hold anything. */
#include "gpu/families/hopper/device/backward_arguments.h"
#include "gpu/persistent/device/out_dot.h"
#include "rules/softmax.h"

#define THREADS (PREPARE_ROW_THREADS * TILE_Q)

RAPT_INLINE void zero_quads(void *to, int first, int count, int stride) {
    for (int quad = first; quad < count; quad += stride)
        ((rapt_bytes16 *)to)[quad] = rapt_bytes16{};
}

typedef struct query_block {
    rapt_span queries;
    int batch, first_row;
    bool exists;
} query_block;

RAPT_INLINE query_block find_block(const rapt_problem *p, int block) {
    query_block b;
    b.batch = padded_block_owner(p, &p->queries, (int)p->len_q, block, TILE_Q);
    b.queries = rapt_query_span(p, b.batch);
    b.first_row = TILE_Q * (block - (int)padded_first_block(&p->queries, (int)p->len_q, b.batch,
                                                            b.queries.start, TILE_Q));
    b.exists = b.first_row >= 0 && b.first_row < b.queries.length;
    return b;
}

RAPT_INLINE void prepare_block(const prepare_arguments *a, int head, int block) {
    const rapt_problem *p = &a->p;
    query_block found = find_block(p, block);
    if (!found.exists) return;
    rapt_span queries = found.queries;
    int batch = found.batch, first_row = found.first_row;
    int64_t entry = backward_entry(&a->w, head, block);

    /* Start the row's loads. */
    int row = rapt_thread() / 4;
    bool exists = first_row + row < queries.length;
    int token = queries.start + (exists ? first_row + row : first_row);
    rapt_row_stats stats = rapt_saved_row(p, batch, token, head);
    float dot = partial_dot(p, batch, token, head);

    /* Clear dQ's sums. In order there are none to clear, but a block that sees no key needs its
     * d_q. */
    if (a->w.ordered) {
        rapt_band band = rapt_band_of(p, queries, rapt_key_span(p, batch));
        rapt_interval tiles = rapt_band_tiles(&band, first_row, TILE_Q, BACKWARD_TILE_K);
        if (tiles.end <= tiles.begin && exists) {
            int size = rapt_type_size(p->d_q.type);
            zero_quads((char *)p->d_q.data + size * rapt_row_offset(&p->d_q, batch, token, head),
                       rapt_lane() & 3, (int)p->dim_qk * size / 16, 4);
        }
    } else if (a->w.query_sums &&
               (!a->w.lag || backward_unit(p, batch, head / rapt_group_size(p)) < a->w.lag)) {
        int floats = TILE_Q * a->w.query_sum_dim;
        int own = first_row / TILE_Q;
        int64_t sums = backward_sum_entry(&a->w, p, batch, head, block - own, own);
        zero_quads(a->w.query_sums + sums * floats, rapt_thread(), floats / 4, THREADS);
    }

    /* Write the rows for backward. One huge score marks the whole block. */
    float delta = rapt_row_delta(p, batch, token, head, rapt_lanes_sum(dot, 4));
    bool empty = !exists || stats.reference == RAPT_INFINITY;
    bool huge = __syncthreads_or(!empty && rapt_abs(stats.reference) > RAPT_HUGE_SCORE);
    float offset = empty ? -RAPT_INFINITY : -RAPT_LOG2E * (stats.reference + stats.log_sum);
    if (rapt_lane() & 3) return;
    int64_t at = 2 * TILE_Q * entry + backward_row_index(row);
    a->w.rows[at] = huge ? RAPT_INFINITY : offset;
    a->w.rows[at + TILE_Q] = empty ? 0.0f : -delta;
}

/* Of packed queries: no block after the last token's holds one. */
RAPT_INLINE int64_t used_blocks(const rapt_problem *p) {
    int tokens = rapt_clamp(p->queries.offsets[p->batch], 0, (int)p->len_q);
    int sequences = rapt_sequence_near(p, &p->queries, 0, tokens - 1) + 1;
    return padded_block_count(&p->queries, tokens, sequences, TILE_Q);
}

RAPT_INLINE void prepare(const prepare_arguments *a) {
    RAPT_ASSUME(PREPARE_ROW_THREADS == 4 && DIM_V % 32 == 0, "four lanes take 32 dims at a time");
    const rapt_problem *p = &a->p;
    rapt_await_previous();
    rapt_release_next();
    if (rapt_block() == 0 && rapt_thread() < BACKWARD_COUNTERS) a->counters[rapt_thread()] = 0;
    /* Backwards, so that what backward reads first is what L2 saw last. */
    uint32_t index = rapt_block_count() - 1 - rapt_block();
    int head = index % (uint32_t)p->heads_q;
    int block = index / (uint32_t)p->heads_q;
    int64_t entry = head * a->w.sum_blocks + block;
    /* Even in an entry that looks unused: with faulty offsets, backward may still wait on it. */
    if (a->w.ordered && rapt_thread() < 2) a->w.turns[2 * entry + rapt_thread()] = 0;
    if (a->w.lag && entry < backward_unit(p, (int)p->batch, 0) && rapt_thread() == 0)
        a->w.turns[entry] = 0;
    if (!SWARM) return prepare_block(a, head, block);

    /* A swarm has more blocks than the grid. Few hold a query, so each lane looks at one. */
    int64_t end = used_blocks(p), stride = a->w.sum_blocks, first = block;
    do {
        int64_t own = first + rapt_lane() * stride;
        uint32_t left = 1;
        if (end > stride) left = (uint32_t)rapt_ballot(own < end && find_block(p, (int)own).exists);
        for (; left; left &= left - 1)
            prepare_block(a, head, (int)(first + (__ffs(left) - 1) * stride));
    } while ((first += RAPT_LANES * stride) < end);
}

RAPT_KERNEL(prepare, prepare_arguments, THREADS, 2)
