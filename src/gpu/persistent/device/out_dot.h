/* A row's dO.O, which four neighbouring lanes share. Define TYPE, OUT_TYPE and DIM_V first; the
 * last is at least the head dim, and a multiple of 32. */
#ifndef RAPT_PERSISTENT_OUT_DOT_H
#define RAPT_PERSISTENT_OUT_DOT_H

#include "gpu/prim/hopper.h"
#include "rules/sequence.h"

RAPT_INLINE void read_eight(float x[8], const void *data, int type, int64_t offset) {
    const rapt_bytes16 *at =
        (const rapt_bytes16 *)((const char *)data + offset * rapt_type_size(type));
    rapt_bytes16 words[2] = {at[0], at[type == RAPT_F32]};
    RAPT_UNROLL
    for (int n = 0; n < 8; n++) {
        x[n] = type == RAPT_F32 ? rapt_bits_float(words[n / 4].word[n % 4])
                                : rapt_unpack(type, words[0].word[n / 2], n % 2);
    }
}

/* This thread's share of dO.O. Every load is made, so that all are in flight at once. */
RAPT_INLINE float partial_dot(const rapt_problem *p, int batch, int token, int head) {
    int64_t out = rapt_row_offset(&p->out, batch, token, head);
    int64_t d_out = rapt_row_offset(&p->d_out, batch, token, head);
    float dot = 0.0f;
    RAPT_UNROLL
    for (int first = 0; first < DIM_V; first += 32) {
        int column = first + 8 * (rapt_lane() & 3);
        bool exists = column < p->dim_v;
        float x[8], y[8];
        read_eight(x, p->out.data, OUT_TYPE, out + (exists ? column : 0));
        read_eight(y, p->d_out.data, TYPE, d_out + (exists ? column : 0));
        float sum = dot;
        RAPT_UNROLL
        for (int n = 0; n < 8; n++) sum = rapt_fma(x[n], y[n], sum);
        dot = exists ? sum : dot;
    }
    return dot;
}

#endif
