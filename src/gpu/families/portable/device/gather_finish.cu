/* After a gathering backward: scales the sums of a gradient and writes them in its type. A thread
 * takes 16 dims of a row. */
#include "gpu/families/portable/device/gather_shape.h"
#include "gpu/families/portable/device/gather_sums.h"
#include "gpu/side/device/piece.h"

RAPT_INLINE void finish(const rapt_sums_arguments *a) {
    const rapt_tensor *t = &a->gradient;
    int blocks = rapt_summed_dim(a->dim) / 16;
    int64_t index = (int64_t)rapt_block() * RAPT_ROW_KERNEL_THREADS + rapt_thread();
    int64_t row = index / blocks, token = row / a->heads;
    if (row >= a->rows) return;
    int64_t offset = rapt_row_offset(t, (int)(token / a->tokens), (int)(token % a->tokens),
                                     (int)(row % a->heads));
    rapt_piece sums[2] = {rapt_load_floats(a->sums + 16 * index),
                          rapt_load_floats(a->sums + 16 * index + 8)};
    RAPT_EACH (half, 2) {
        rapt_piece piece;
        RAPT_EACH (i, RAPT_PIECE) {
            int at = summed_at(RAPT_PIECE * half + i);
            piece.at[i] = sums[at / RAPT_PIECE].at[at % RAPT_PIECE] * a->scale;
        }
        int first = (int)(index % blocks) * 16 + RAPT_PIECE * half;
        rapt_store_piece(rapt_piece_at(t, t->type, offset, first, a->dim), piece);
    }
}

RAPT_KERNEL(finish, rapt_sums_arguments, RAPT_ROW_KERNEL_THREADS, 2)
