/* Joins the parts of split units. There is a block for each slot of the workspace, and the slots of
 * a unit divide its output between them, so the work stays even however the keys were split.
 * Neighbouring lanes take different parts of the same piece of a row. */
#include "gpu/side/device/fill.h"
#include "gpu/side/device/partial.h"
#include "gpu/side/device/rows.h"

RAPT_INLINE rapt_partial join_lanes(rapt_partial own, int lanes) {
    float largest = rapt_lanes_max(own.reference, lanes);
    float weight = rapt_exp(own.reference - rapt_finite_reference(largest));
    rapt_partial all = {largest, own.sum * weight, rapt_piece_times(own.values, weight)};
    for (int mask = 1; mask < lanes; mask *= 2) {
        all.sum += rapt_shuffle_xor_float(all.sum, mask);
        RAPT_EACH (i, RAPT_PIECE)
            all.values.at[i] += rapt_shuffle_xor_float(all.values.at[i], mask);
    }
    return all;
}

RAPT_INLINE rapt_partial load_part(const rapt_join_arguments *a, int first_block, int part, int row,
                                   int first) {
    int64_t at =
        rapt_part_slot(a->splits, first_block + part * a->team_size, part) * a->slots.rows + row;
    rapt_partial loaded = {a->slots.stats[2 * at], a->slots.stats[2 * at + 1],
                           rapt_load_floats(a->slots.sums + at * a->slots.width + first)};
    return loaded;
}

RAPT_INLINE void join_slot(const rapt_join_arguments *a, int slot) {
    const rapt_problem *p = &a->problem;
    rapt_await_previous();
    if (!a->slots.records[slot].parts) return;
    rapt_part record = a->slots.records[slot];
    int first_block = slot / rapt_slots_per_block(a->splits) - record.part * a->team_size;
    int row_pieces = rapt_ceil_div((int)p->dim_v, RAPT_PIECE);
    int own_pieces = rapt_ceil_div(record.unit.rows * row_pieces, record.parts);
    int end = rapt_min((record.part + 1) * own_pieces, record.unit.rows * row_pieces);
    int lanes = 1;
    while (lanes < rapt_min(record.parts, RAPT_LANES) && lanes * own_pieces < JOIN_THREADS)
        lanes *= 2;
    int member = rapt_thread() % lanes;

    for (int next = record.part * own_pieces; next < end; next += JOIN_THREADS / lanes) {
        int piece = next + rapt_thread() / lanes;
        int row = piece / row_pieces;
        int first = piece % row_pieces * RAPT_PIECE;
        rapt_partial joined = rapt_empty_partial();
        for (int part = member; part < record.parts && piece < end; part += lanes)
            joined = rapt_join_partials(joined, load_part(a, first_block, part, row, first));
        joined = join_lanes(joined, lanes);
        if (member || piece >= end) continue;
        query q = query_of(a->group, &record.unit, row);
        float gain = finish_query(p, &record.unit, q, joined.reference, joined.sum, first == 0);
        int64_t at = rapt_row_offset(&p->out, record.unit.b, q.token, q.head);
        rapt_store_piece(rapt_piece_at(&p->out, p->out.type, at, first, (int)p->dim_v),
                         rapt_piece_times(joined.values, gain));
    }
}

/* The grid's first blocks fill instead. They need not wait: the attend kernel let this one start
 * only once all earlier work had ended. */
RAPT_INLINE void join(const rapt_join_arguments *a) {
    rapt_release_next();
    if (rapt_block() >= a->fill_blocks) {
        join_slot(a, rapt_block() - a->fill_blocks);
    } else {
        fill_task queries = {false, false, false};
        rapt_fence();
        fill_tokens(&a->problem, queries, rapt_block(), JOIN_THREADS);
    }
}

RAPT_KERNEL(join, rapt_join_arguments, JOIN_THREADS, 1)
