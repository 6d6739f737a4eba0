/* After a fused backward: scales the sums of dQ and writes them in its type. They lie in register
 * order, so a block turns its tile of them round in shared memory. */
#include "gpu/families/portable/device/work.h"
#include "gpu/side/device/piece.h"

enum { WARPS = RAPT_ROW_KERNEL_THREADS / RAPT_LANES };
enum { DIMS = RAPT_FINISH_DIMS, PIECES = DIMS / RAPT_PIECE };

RAPT_INLINE void turn_round(const rapt_portable_arguments *a, const work *w, int rows, int dim) {
    float *tile = (float *)rapt_shared(0);
    RAPT_EACH (round, RAPT_ROW_KERNEL_TILE * DIMS / 256 / WARPS) {
        int block = round * WARPS + rapt_warp();
        int row = block / (DIMS / 16) * 16;
        int column = block % (DIMS / 16) * 16;
        if (row >= rows || dim + column >= a->problem.dim_qk) continue;
        rapt_sum sum =
            rapt_added_sum(d_q_sums_at(a, w, w->head, w->row + row) + 16 * (dim + column));
        RAPT_EACH (r, RAPT_LANE_ROWS) {
            RAPT_EACH (c, RAPT_LANE_COLUMNS)
                tile[(row + rapt_row(r)) * RAPT_FINISH_PITCH + column + rapt_column(c)] =
                    sum.at[r][c];
        }
    }
}

RAPT_INLINE void finish(const rapt_portable_arguments *a) {
    const rapt_problem *p = &a->problem;
    work w = find_work(a, false, RAPT_ROW_KERNEL_TILE, a->slices);
    if (w.idle) return;
    int rows = rapt_min(RAPT_ROW_KERNEL_TILE, w.queries.length - w.row);
    int dim = w.part * DIMS;
    turn_round(a, &w, rows, dim);
    rapt_barrier();
    for (int i = rapt_thread(); i < rows * PIECES; i += RAPT_ROW_KERNEL_THREADS) {
        int row = i / PIECES;
        int column = i % PIECES * RAPT_PIECE;
        rapt_piece piece = rapt_load_floats(rapt_shared(4 * (row * RAPT_FINISH_PITCH + column)));
        int64_t offset = rapt_row_offset(&p->d_q, w.batch, w.queries.start + w.row + row, w.head);
        rapt_store_piece(rapt_piece_at(&p->d_q, D_Q_TYPE, offset, dim + column, (int)p->dim_qk),
                         rapt_piece_times(piece, p->scale));
    }
}

RAPT_KERNEL(finish, rapt_portable_arguments, RAPT_ROW_KERNEL_THREADS, 4)
