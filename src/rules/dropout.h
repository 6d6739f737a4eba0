/* Which probabilities dropout keeps. This mapping is frozen: every back end and release gives the
 * same mask for the same seed, offset, batch, head, row and column.
 *
 * One Philox4x32-7 call serves a cell of 16 scores: rows {r, r+1, r+8, r+9} by columns
 * {c, c+1, c+8, c+9}, with r and c even and below 8 within a 16x16 block. Matrix instructions hold
 * such a cell in two lanes, whether the scores are transposed or not. Each score gets one byte.
 * The threshold's fraction is dithered per cell, so the probability is exact to 2^-31. */
#ifndef RAPT_RULES_DROPOUT_H
#define RAPT_RULES_DROPOUT_H

#include "rules/base.h"

#define RAPT_DROPOUT_ROUNDS 7

typedef struct rapt_words {
    uint32_t word[4];
} rapt_words;

/* The random stream of one head of one sequence. */
typedef struct rapt_dropout {
    rapt_words stream;  /* two words of key, and the upper two of the counter */
    uint32_t threshold; /* the probability of dropping, times 2^31 */
} rapt_dropout;

RAPT_INLINE rapt_words rapt_philox(rapt_words counter, uint32_t key0, uint32_t key1, int rounds) {
    for (int round = 0; round < rounds; round++) {
        uint64_t low = (uint64_t)counter.word[0] * 0xD2511F53U;
        uint64_t high = (uint64_t)counter.word[2] * 0xCD9E8D57U;
        rapt_words next = {{(uint32_t)(high >> 32) ^ counter.word[1] ^ key0, (uint32_t)high,
                            (uint32_t)(low >> 32) ^ counter.word[3] ^ key1, (uint32_t)low}};
        counter = next;
        key0 += 0x9E3779B9U;
        key1 += 0xBB67AE85U;
    }
    return counter;
}

RAPT_INLINE uint64_t rapt_dropout_seed(const rapt_problem *p) {
    return p->dropout_seed + (p->dropout_seed_at ? *p->dropout_seed_at : 0);
}

RAPT_INLINE uint64_t rapt_dropout_offset(const rapt_problem *p) {
    return p->dropout_offset + (p->dropout_offset_at ? *p->dropout_offset_at : 0);
}

/* What survivors are multiplied by. */
RAPT_INLINE float rapt_dropout_gain(const rapt_problem *p) {
    return p->dropout < 1.0f ? rapt_divide(1.0f, 1.0f - p->dropout) : 0.0f;
}

RAPT_INLINE uint32_t rapt_dropout_threshold(const rapt_problem *p) {
    return (uint32_t)(p->dropout * 2147483648.0f);
}

RAPT_INLINE rapt_dropout rapt_dropout_of(const rapt_problem *p, int batch, int head) {
    uint64_t seed = rapt_dropout_seed(p);
    uint64_t offset = rapt_dropout_offset(p);
    rapt_words name = {{(uint32_t)offset, (uint32_t)(offset >> 32),
                        (uint32_t)(p->first_batch + batch), (uint32_t)(p->first_head + head)}};
    if (p->shard_origin) {
        name.word[2] += (uint32_t)p->shard_origin[0];
        name.word[3] += (uint32_t)p->shard_origin[1];
    }
    rapt_dropout dropout = {rapt_philox(name, (uint32_t)seed, (uint32_t)(seed >> 32), 10),
                            rapt_dropout_threshold(p)};
    return dropout;
}

/* The cell that holds a row or column, and which of the cell's four it is. A row's coordinate is
 * its span's position plus its index, with no bottom-right shift; likewise a column's. */
RAPT_INLINE uint32_t rapt_dropout_cell_of(int coordinate) {
    return (uint32_t)coordinate >> 4 << 2 | ((uint32_t)coordinate >> 1 & 3);
}

RAPT_INLINE int rapt_dropout_member(int coordinate) {
    return (coordinate >> 2 & 2) | (coordinate & 1);
}

/* The bit of a cell's result that is set when that score is kept. */
RAPT_INLINE int rapt_dropout_bit(int row_member, int column_member) {
    return 8 * column_member + 7 - row_member;
}

/* Word w of the random output serves row member w, and its byte n column member n. A score is
 * kept when its byte is at least the cell's cut, which lies in [0, 256]. */
RAPT_INLINE uint32_t rapt_dropout_cell(const rapt_dropout *d, uint32_t row_cell,
                                       uint32_t column_cell) {
    rapt_words counter = {{column_cell, row_cell, d->stream.word[2], d->stream.word[3]}};
    rapt_words r = rapt_philox(counter, d->stream.word[0], d->stream.word[1], RAPT_DROPOUT_ROUNDS);
    uint32_t dither = (r.word[0] ^ r.word[1] ^ r.word[2] ^ r.word[3]) >> 9;
    uint32_t cut = (d->threshold + dither) >> 23;
    /* byte >= cut is the carry out of byte + (256 - cut), taken in all four bytes at once. */
    uint32_t high = cut <= 128 ? 0x80808080U : 0;
    uint32_t low = (256 - cut - (high & 128)) * 0x01010101U;
    uint32_t kept = 0;
    for (int w = 0; w < 4; w++) {
        uint32_t carry = (r.word[w] & 0x7f7f7f7fU) + low;
        kept |= (((r.word[w] & carry) | ((r.word[w] | carry) & high)) & 0x80808080U) >> w;
    }
    return kept;
}

RAPT_INLINE bool rapt_dropout_keeps(const rapt_dropout *d, int row, int column) {
    uint32_t kept = rapt_dropout_cell(d, rapt_dropout_cell_of(row), rapt_dropout_cell_of(column));
    return kept >> rapt_dropout_bit(rapt_dropout_member(row), rapt_dropout_member(column)) & 1;
}

#endif
