/* Runs after backward: turns each key's sums into dK and dV. A key that nothing picked gets 0. */
#include "gpu/families/lists/device/slices.h"

RAPT_INLINE void finish(const lists_arguments *a) {
    const rapt_problem *p = &a->p;
    rapt_await_previous();
    rapt_release_next();
    int64_t tokens = rapt_entries(p, &p->keys) * p->len_k;
    bool exists = launch_row() < tokens * p->heads_kv;
    int64_t key = exists ? launch_row() : 0, token = key % tokens;
    const float *sums = key_sums_of(a, key);
    for (int slice = 0; slice < a->key_slices + a->value_slices; slice++) {
        bool values = slice >= a->key_slices;
        const rapt_tensor *to = values ? &p->d_v : &p->d_k;
        if (!to->type) continue;
        rapt_piece x;
        RAPT_EACH (half, 2) {
            rapt_bytes16 quad = *(const rapt_bytes16 *)(sums + slice * LISTS_SLICE + 16 * half);
            RAPT_EACH (i, 4) x.at[4 * half + i] = rapt_bits_float(quad.word[i]);
        }
        int64_t row = rapt_row_offset(to, (int)(token / p->len_k), (int)(token % p->len_k),
                                      (int)(key / tokens));
        write_slice(rapt_piece_times(x, values ? 1.0f : p->scale), to, row,
                    slice - (values ? a->key_slices : 0),
                    exists ? (int)(values ? p->dim_v : p->dim_qk) : 0);
    }
}

RAPT_KERNEL(finish, lists_arguments, LISTS_THREADS, 8)
