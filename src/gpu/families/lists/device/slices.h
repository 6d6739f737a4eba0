/* What the kernels around the products share: four lanes take a row, and write it by slices. */
#ifndef RAPT_LISTS_SLICES_H
#define RAPT_LISTS_SLICES_H

#include "gpu/families/lists/device/picks.h"
#include "gpu/side/device/side.h"
#include "rules/softmax.h"

RAPT_INLINE int64_t launch_row(void) {
    return ((int64_t)rapt_block() * LISTS_THREADS + rapt_thread()) / LISTS_ROW_LANES;
}

/* Where a list's query lies in q. */
typedef struct list_place {
    int entry, token, kv_head;
} list_place;

RAPT_INLINE list_place place_of(const lists_arguments *a, int list) {
    uint32_t token = rapt_remainder(list, a->head_lists), length = (uint32_t)a->p.len_q;
    return list_place{(int)(token / length), (int)(token % length),
                      rapt_quotient(list, a->head_lists)};
}

/* Lane l comes with the pairs of columns at 8 n + 2 l, and writes the 8 columns from 8 l. All lanes
 * take part; a row that does not exist has a `dim` of 0. */
RAPT_INLINE void write_slice(rapt_piece x, const rapt_tensor *to, int64_t row, int slice, int dim) {
    RAPT_EACH (bit, 2) {
        int lanes = 1 << bit;
        bool upper = rapt_lane() & lanes;
        RAPT_EACH (low, RAPT_PIECE) {
            if (low & 2 * lanes) continue;
            int high = low + 2 * lanes;
            float traded = rapt_shuffle_xor_float(upper ? x.at[low] : x.at[high], lanes);
            x.at[low] = upper ? traded : x.at[low];
            x.at[high] = upper ? x.at[high] : traded;
        }
    }
    int first = slice * LISTS_SLICE + rapt_lane() % LISTS_ROW_LANES * RAPT_PIECE;
    if (first < dim) rapt_store_piece(rapt_piece_at(to, to->type, row, first, dim), x);
}

#endif
