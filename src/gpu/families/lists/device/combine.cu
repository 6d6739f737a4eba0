/* Joins a round's parts, in the order of each list: into the output and its statistics, or with
 * BACKWARD into dQ. Each of a row's four lanes looks up one pick, and all four add each of them. */
#include "gpu/families/lists/device/slices.h"

#define MOST_SLICES 8

/* One lane's pick, of the four in hand. */
typedef struct looked_up {
    bool exists;
    float unit;
    lists_total total;
} looked_up;

RAPT_INLINE looked_up look_up(const lists_arguments *a, bool exists, int pick, int head) {
    looked_up found = {exists, 0.0f, {-RAPT_INFINITY, 0.0f}};
    int64_t row = part_row(a, pick, head);
    if (exists) found.unit = a->units[row];
    if (exists && !BACKWARD) found.total = a->totals[row];
    return found;
}

/* Moves a row's reference to take in four more parts, and returns the weight of this lane's. */
RAPT_INLINE float weigh_part(lists_total part, lists_total *row, rapt_piece *sums) {
    float top = rapt_maximum(row->reference, rapt_lanes_max(part.reference, LISTS_ROW_LANES));
    float base = top == -RAPT_INFINITY ? 0.0f : top;
    float kept = rapt_exp(row->reference - base), weight = rapt_exp(part.reference - base);
    *row = lists_total{top, rapt_fma(part.sum, weight, rapt_rounded_product(row->sum, kept))};
    RAPT_EACH (slice, SLICES) sums[slice] = rapt_piece_times(sums[slice], kept);
    return weight;
}

RAPT_INLINE void add_parts(const lists_arguments *a, int first_pick, int head, looked_up own,
                           lists_total *total, rapt_piece *sums) {
    int first_lane = rapt_lane() & -LISTS_ROW_LANES;
    uint32_t existing = (uint32_t)(rapt_ballot(own.exists) >> first_lane);
    rapt_bytes16 shares[LISTS_ROW_LANES][MOST_SLICES];
    RAPT_EACH (n, LISTS_ROW_LANES) {
        const rapt_bytes16 *from = part_share(a, first_pick + n, head, SLICES);
        RAPT_EACH (slice, SLICES) {
            shares[n][slice] = rapt_bytes16{};
            if (existing >> n & 1) shares[n][slice] = from[slice * part_slice_stride(a)];
        }
    }
    float own_factor = own.unit * (BACKWARD ? 1.0f : weigh_part(own.total, total, sums));
    RAPT_EACH (n, LISTS_ROW_LANES) {
        float factor = rapt_shuffle_float(own_factor, first_lane + n);
        RAPT_EACH (slice, SLICES) {
            RAPT_EACH (i, RAPT_PIECE) {
                float x = rapt_unpack(RAPT_F16, shares[n][slice].word[i / 2], i % 2);
                sums[slice].at[i] = rapt_fma(x, factor, sums[slice].at[i]);
            }
        }
    }
}

RAPT_INLINE void combine(const lists_arguments *a) {
    RAPT_ASSUME(SLICES <= MOST_SLICES, "a row's sums fit the registers");
    const rapt_problem *p = &a->p;
    rapt_await_previous();
    rapt_release_next();

    /* Find the row. One that lies past the round, or in no sequence, has only to keep in step. */
    int first = a->round * a->round_lists;
    int last = rapt_min(first + a->round_lists, a->head_lists.value * (int)p->heads_kv) - 1;
    int wanted = first + rapt_quotient((int)launch_row(), a->group), list = rapt_min(wanted, last);
    int head = rapt_remainder((int)launch_row(), a->group);
    list_place at = place_of(a, list);
    list_unit unit = unit_of(a, rapt_sequence_near(p, &p->queries, at.entry, at.token), at.kv_head);
    int query = at.token - unit.query_start;
    bool exists = wanted == list && query >= 0 && query < unit.band.rows;

    /* Add its parts. Entries are fetched one turn ahead. */
    rapt_piece sums[MOST_SLICES] = {};
    lists_total total = {-RAPT_INFINITY, 0.0f};
    int lane = rapt_lane() % LISTS_ROW_LANES;
    int entry = exists ? picked_entry(a, &unit, query, lane) : RAPT_NO_KEY;
    for (int n = 0; n < a->list_picks.value; n += LISTS_ROW_LANES) {
        bool seen = picked_piece(a, &unit, query, n + lane, entry) != RAPT_NO_KEY;
        if (exists) entry = picked_entry(a, &unit, query, n + lane + LISTS_ROW_LANES);
        int pick = list * a->list_picks.value + n;
        add_parts(a, pick, head, look_up(a, seen, pick + lane, head), &total, sums);
    }

    /* Write it. */
    head += at.kv_head * a->group.value;
    float gain = p->scale;
    if (!BACKWARD) {
        float sink = rapt_head_value(&p->sinks, unit.batch, head, -RAPT_INFINITY);
        rapt_row_result result =
            rapt_finish_row(total.reference, rapt_lanes_sum(total.sum, LISTS_ROW_LANES), sink);
        if (exists && lane == 0) rapt_save_row(p, at.entry, at.token, head, result.stats);
        gain = result.gain;
    }
    const rapt_tensor *to = BACKWARD ? &p->d_q : &p->out;
    int dim = exists ? (int)(BACKWARD ? p->dim_qk : p->dim_v) : 0;
    RAPT_EACH (slice, SLICES) {
        write_slice(rapt_piece_times(sums[slice], gain), to,
                    rapt_row_offset(to, at.entry, at.token, head), slice, dim);
    }
}

RAPT_KERNEL(combine, lists_arguments, LISTS_THREADS, SLICES > 4 ? 2 : 4)
