/* Work on a row of a tile. One thread holds a whole row, or a run of its columns, so nothing here
 * needs another lane. It goes by chunks, which are what one load from tensor memory brings. */
#ifndef RAPT_BLACKWELL_ROWS_H
#define RAPT_BLACKWELL_ROWS_H

#include "gpu/families/blackwell/device/block.h"
#include "gpu/families/blackwell/device/eights.h"
#include "gpu/persistent/device/scoring.h"
#include "rules/softmax.h"

#define CHUNK RAPT_TMEM_LOAD_COLUMNS

/* This thread's lane of tensor memory, which is its row in every tile. */
RAPT_INLINE int own_lane(void) {
    return (uint32_t)rapt_thread() % TILE;
}

RAPT_INLINE rapt_pair pair_at(const float *x) {
    return rapt_pair{x[0], x[1]};
}

RAPT_INLINE void put_pair(float *x, rapt_pair pair) {
    x[0] = pair.x;
    x[1] = pair.y;
}

RAPT_INLINE void scale_chunk(float *x, float factor) {
    RAPT_EACH (n, CHUNK / 2)
        put_pair(x + 2 * n, rapt_pair_product(pair_at(x + 2 * n), rapt_twice(factor)));
}

/* Which scores a thread holds. A row past the band's end stands in for the last one. */
typedef struct score_row {
    const tile_record *record;
    bool transposed;
    int number, head;
} score_row;

RAPT_INLINE void read_bias(float bias[CHUNK], const rapt_tensor *t, score_row row, int column) {
    const tile_record *record = row.record;
    int own = record->row_start + row.number, other = record->column_start + column;
    int64_t first = rapt_offset(t, record->batch, row.transposed ? other : own, row.head,
                                row.transposed ? own : other);
    int64_t stride = t->stride[row.transposed ? RAPT_TOKEN_AXIS : RAPT_LAST_AXIS];
    int present = record->band.columns - column;
    bool aligned = ((uintptr_t)t->data + first * rapt_type_size(BIAS_TYPE)) % 16 == 0;
    if (!row.transposed && stride == 1 && present >= CHUNK && aligned) {
        RAPT_EACH (n, CHUNK / 8) load_eight(bias + 8 * n, t->data, BIAS_TYPE, first + 8 * n);
        return;
    }
    RAPT_EACH (n, CHUNK) {
        bias[n] = n < present ? rapt_read(t->data, BIAS_TYPE, first) : 0.0f;
        first = (int64_t)rapt_pinned_address(first + stride);
    }
}

/* Turns a chunk of products, from `column` on, into scores. `derivatives` may be null. */
RAPT_INLINE void take_steps(float *s, float *derivatives, const rapt_problem *p, float scale,
                            score_row row, int column) {
    const tile_record *record = row.record;
    const rapt_scoring how = {p,
                              RAPT_DEFINED_STEPS,
                              scale,
                              0.0f,
                              record->batch,
                              record->band.shift,
                              row.transposed,
                              record->band.origin};
    rapt_hook_row hooked = rapt_hook_row_of(&how, row.head, row.number, 0);
    float bias[CHUNK];
    if (BIAS_TYPE) read_bias(bias, &p->bias, row, column);
    RAPT_EACH (n, CHUNK) {
        rapt_score score =
            rapt_hook(&how, &hooked, column, n, s[n], 0.0f, BIAS_TYPE ? bias[n] : 0.0f);
        s[n] = score.value;
        if (derivatives) derivatives[n] = score.derivative;
    }
    /* Else the next chunk's reads start beside this one's, and registers run out. */
    if (BIAS_TYPE || SCORE_MOD) rapt_pin(s, CHUNK);
}

/* Puts -inf in those of a chunk's columns that its row does not see. */
RAPT_INLINE void hide_unseen(float *s, rapt_interval seen, int column) {
    uint32_t bits = rapt_low_bits(seen.end - column) & ~rapt_low_bits(seen.begin - column);
    RAPT_EACH (n, CHUNK) {
        if (!(bits & 1U << n)) s[n] = -RAPT_INFINITY;
    }
}

/* Stores a chunk as part of a product's first operand, whose elements start at `address`. */
RAPT_INLINE void store_operand(uint32_t address, int chunk, const float *x) {
    uint32_t words[CHUNK / 2];
    if (TYPE == RAPT_E4M3) {
        RAPT_EACH (n, CHUNK / 4)
            words[n] = rapt_pack_e4m3(x[4 * n], x[4 * n + 1], x[4 * n + 2], x[4 * n + 3]);
        rapt_tmem_store8(address + chunk * CHUNK / 4, words);
    } else {
        RAPT_EACH (n, CHUNK / 2) words[n] = rapt_pack(TYPE, x[2 * n], x[2 * n + 1]);
        rapt_tmem_store16(address + chunk * CHUNK / 2, words);
    }
}

/* Writes the first `count` of a chunk, a multiple of 8, to a tensor's row. */
RAPT_INLINE void store_chunk(const rapt_tensor *to, int type, int64_t offset, const float *x,
                             int count) {
    RAPT_EACH (n, CHUNK / 8) {
        if (8 * n < count) store_eight(to->data, type, offset + 8 * n, x + 8 * n);
    }
}

#endif
