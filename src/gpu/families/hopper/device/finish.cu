/* Runs after backward: adds up the parts of 64 rows of a gradient, which lie in the workspace in
 * register order, and writes them scaled. */
#include "gpu/families/hopper/device/backward_arguments.h"
#include "gpu/families/hopper/device/tiles.h"

#define COLUMNS 64

RAPT_INLINE void finish(const finish_arguments *a) {
    const rapt_problem *p = &a->p;
    rapt_await_previous();
    rapt_release_next();
    /* Backwards, so that what backward wrote last is read while L2 still has it. */
    uint32_t index =
        a->heads * a->blocks * (a->block_tokens / HOPPER_GROUP_ROWS) - 1 - rapt_block();
    int head = index % a->heads;
    int group = index / a->heads;
    int block_tokens = a->block_tokens;
    int groups = block_tokens / HOPPER_GROUP_ROWS;
    const rapt_sequences *side = a->over_keys ? &p->keys : &p->queries;
    int tokens = (int)(a->over_keys ? p->len_k : p->len_q);
    int batch = padded_block_owner(p, side, tokens, group / groups, block_tokens);
    int kv_head = a->over_keys ? head : head / rapt_group_size(p);
    if (backward_unit(p, batch, kv_head) < a->first_unit) return;
    rapt_span span = rapt_sequence(p, side, tokens, batch);
    int first_group =
        groups * (int)padded_first_block(side, tokens, batch, span.start, block_tokens);
    int first_row = (group - first_group) * HOPPER_GROUP_ROWS;
    if (first_row < 0 || first_row >= span.length) return;

    int block = first_row / block_tokens;
    int64_t entry = a->over_keys
                        ? backward_part_entry(p, a->first_unit, batch, head, span.start, block)
                        : backward_sum_entry(&a->w, p, batch, head, first_group / groups, block);
    int64_t piece = entry * groups + group % groups;
    int part_quads = a->sum_dim / 8 * FINISH_THREADS;
    const rapt_bytes16 *quads =
        (const rapt_bytes16 *)a->sums + piece * a->parts * part_quads + rapt_thread();
    for (int column = 0; column < a->dim; column += COLUMNS) {
        float sum[COLUMNS / 2] = {};
        RAPT_NO_UNROLL
        for (int part = 0; part < a->parts; part++) {
            RAPT_UNROLL
            for (int quad = 0; quad < COLUMNS / 8; quad++) {
                int at = rapt_min(column + 8 * quad, a->dim - 8) / 8 * FINISH_THREADS;
                rapt_bytes16 four = rapt_load_fresh16(quads + part * part_quads + at);
                RAPT_UNROLL
                for (int n = 0; n < 4; n++) sum[4 * quad + n] += rapt_bits_float(four.word[n]);
            }
        }
        store_rows(sum, COLUMNS, a->factor, &a->to, TYPE,
                   rapt_offset(&a->to, batch, span.start + first_row, head, column),
                   span.length - first_row, a->dim - column);
    }
}

RAPT_KERNEL(finish, finish_arguments, FINISH_THREADS, 4)
