/* After backward: adds up the parts of one gradient in a fixed order, and writes it in its type.
 *
 * A team of warps takes a 16x16 block. Each warp adds up some of the parts, and leaves them in its
 * tile of shared memory. After the one barrier, the team's first warp adds up those tiles. */
#include "gpu/families/brief/device/shape.h"
#include "gpu/side/device/piece.h"

enum { WARPS = RAPT_BRIEF_FINISH_WARPS, PITCH = RAPT_BRIEF_FINISH_PITCH };

RAPT_INLINE float *tile_at(int warp, int row, int column) {
    return (float *)rapt_shared(4 * ((16 * warp + row) * PITCH + column));
}

RAPT_INLINE int take_digit(uint32_t *number, int base) {
    int digit = (int)(*number % (uint32_t)base);
    *number /= (uint32_t)base;
    return digit;
}

RAPT_INLINE void finish(const rapt_brief_finish_arguments *a) {
    const rapt_brief_sums *sums = &a->sums;
    uint32_t number = (uint32_t)rapt_block() * WARPS + (uint32_t)rapt_warp();
    int member = take_digit(&number, a->team), column = take_digit(&number, sums->columns);
    int row = take_digit(&number, sums->rows), head = take_digit(&number, sums->heads);
    int batch = (int)number;
    int parts = batch < sums->batch ? sums->parts : 0;
    rapt_sum total = rapt_zero_sum();
    rapt_await_previous();
    RAPT_UNROLL_BY_4
    for (int part = member; part < parts; part += a->team) {
        rapt_sum sum = rapt_added_sum(rapt_brief_sums_at(sums, part, batch, head, row, column));
        RAPT_EACH (e, RAPT_LANE_SUMS) *rapt_register(&total, e) += *rapt_register(&sum, e);
    }
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        RAPT_EACH (c, RAPT_LANE_COLUMNS)
            *tile_at(rapt_warp(), rapt_row(r), rapt_column(c)) = total.at[r][c];
    }
    rapt_barrier();

    int down = rapt_lane() / 2, along = rapt_lane() % 2 * RAPT_PIECE;
    if (member || !parts || 16 * row + down >= a->rows) return;
    rapt_piece piece = rapt_zero_piece();
    for (int other = 0; other < a->team; other++) {
        rapt_piece more = rapt_load_floats(tile_at(rapt_warp() + other, down, along));
        RAPT_EACH (e, RAPT_PIECE) piece.at[e] += more.at[e];
    }
    int64_t offset = rapt_row_offset(&a->to, batch, 16 * row + down, head);
    rapt_store_piece(rapt_piece_at(&a->to, a->to.type, offset, 16 * column + along, a->columns),
                     rapt_piece_times(piece, a->scale));
}

RAPT_KERNEL(finish, rapt_brief_finish_arguments, WARPS *RAPT_LANES, 5)
