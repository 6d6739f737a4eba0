/* Clears the sums of latent backward (backward_arguments.h), or writes them to d_k and d_v. A
 * thread takes 16 columns of one key. */
#include "gpu/families/latent/device/backward_arguments.h"
#include "gpu/side/device/piece.h"

RAPT_INLINE void finish(const latent_backward_arguments *a) {
    const rapt_problem *p = &a->in.p;
    rapt_await_previous();
    rapt_release_next();
    int key_panels = (int)p->dim_qk / 64, panels = key_panels + LATENT_PANELS;
    int64_t run = (int64_t)rapt_block() / panels * LATENT_FINISH_THREADS + rapt_thread();
    int panel = rapt_block() % panels, key = (int)(run / 4);
    if (key >= a->keys) return;
    bool values = panel >= key_panels, summed = !values || !a->joined;
    float *sums = a->sums + panel * a->keys * 64 + 16 * run;

    rapt_piece halves[2] = {rapt_zero_piece(), rapt_zero_piece()};
    RAPT_EACH (n, 2) {
        if (summed && a->clears) rapt_store_floats(sums + 8 * n, halves[n]);
        if (summed && !a->clears) halves[n] = rapt_load_floats(sums + 8 * n);
    }
    const rapt_tensor *to = values ? &p->d_v : &p->d_k;
    if (a->clears || !to->type) return;
    int64_t row = rapt_row_offset(to, key / (int)p->len_k, key % (int)p->len_k, 0);
    int first = 64 * (values ? panel - key_panels : panel) + 16 * (int)(run % 4);
    RAPT_EACH (n, 2) {
        rapt_piece piece;
        RAPT_EACH (i, 8) piece.at[i] = halves[i / 4].at[(i & 2) * 2 + 2 * n + (i & 1)];
        rapt_store_piece(rapt_piece_at(to, to->type, row, first + 8 * n, first + 16), piece);
    }
}

RAPT_KERNEL(finish, latent_backward_arguments, LATENT_FINISH_THREADS, 1)
