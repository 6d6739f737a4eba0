/* The documented dropout mapping, one score at a time. */
#include "check/oracle.h"

static void philox(uint32_t x[4], uint64_t key, int rounds) {
    for (uint32_t round = 0; round < (uint32_t)rounds; round++) {
        uint64_t a = 0xD2511F53ULL * x[0], b = 0xCD9E8D57ULL * x[2];
        x[0] = (uint32_t)(b >> 32) ^ x[1] ^ ((uint32_t)key + round * 0x9E3779B9U);
        x[2] = (uint32_t)(a >> 32) ^ x[3] ^ ((uint32_t)(key >> 32) + round * 0xBB67AE85U);
        x[1] = (uint32_t)b;
        x[3] = (uint32_t)a;
    }
}

static uint32_t cell(int64_t at) {
    return (uint32_t)(at / 16 * 4 + at % 8 / 2);
}

static int member(int64_t at) {
    return (int)(at % 16 / 8 * 2 + at % 2);
}

bool dropout_keeps(const attention_case *c, int64_t b, int64_t head, int64_t row, int64_t column) {
    uint32_t x[4] = {(uint32_t)DROPOUT_OFFSET, (uint32_t)(DROPOUT_OFFSET >> 32),
                     (uint32_t)(c->first_batch + b), (uint32_t)(c->first_head + head)};
    philox(x, dropout_seed_of(c), 10);
    uint64_t key = (uint64_t)x[1] << 32 | x[0];
    x[0] = cell(column);
    x[1] = cell(row);
    philox(x, key, 7);
    uint32_t dither = (x[0] ^ x[1] ^ x[2] ^ x[3]) >> 9;
    uint32_t cut = ((uint32_t)((float)c->dropout * 0x1p31) + dither) >> 23;
    return (x[member(row)] >> 8 * member(column) & 0xff) >= cut;
}
