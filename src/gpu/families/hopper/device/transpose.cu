/* Copies fp8 values into the layout that forward's second product needs: blocks of (dim, keys),
 * with zeros past a sequence's end, in transpose_tile's order. Where many tiles of queries read
 * each value, this is faster than having every one of them transpose it. */
#include "gpu/families/hopper/device/forward_arguments.h"
#include "gpu/prim/hopper_math.h"

RAPT_INLINE const uint8_t *value_row(const rapt_problem *p, int batch, int head, rapt_span keys,
                                     int column) {
    if (column >= keys.length) return 0;
    rapt_place place = rapt_key_place(p, rapt_cache_entry(p, batch), keys.start + column);
    if (place.entry < 0) return 0;
    return (const uint8_t *)p->v.data + rapt_row_offset(&p->v, place.entry, place.token, head);
}

RAPT_INLINE void transpose(const transpose_arguments *a) {
    const rapt_problem *p = &a->p;
    rapt_await_previous();
    rapt_release_next();
    int head = rapt_block() % (int)p->heads_kv;
    int block = rapt_block() / (int)p->heads_kv;
    int batch = padded_block_owner(p, &p->keys, (int)p->len_k, block, a->block_keys);
    rapt_span keys = rapt_key_span(p, batch);
    int own =
        block - (int)padded_first_block(&p->keys, (int)p->len_k, batch, keys.start, a->block_keys);
    if (own < 0 || own * a->block_keys >= keys.length) return;

    /* A thread makes one word, of four keys, in each of 16 rows at a time. */
    int row_words = a->block_keys / 4;
    int word = rapt_thread() % row_words;
    int teams = TRANSPOSE_THREADS / row_words;
    int team = rapt_thread() / row_words;
    if (team == teams) return;
    int first = own * a->block_keys + 16 * (word >> 2) + 2 * (word & 3);
    const uint8_t *rows[4];
    RAPT_UNROLL
    for (int n = 0; n < 4; n++)
        rows[n] = value_row(p, batch, head, keys, first + n % 2 + n / 2 * 8);
    uint32_t *to =
        (uint32_t *)a->blocks + ((int64_t)head * a->block_count + block) * p->dim_v * row_words;

    for (int dim = 16 * team; dim < p->dim_v; dim += 16 * teams) {
        rapt_bytes16 x[4] = {};
        RAPT_UNROLL
        for (int n = 0; n < 4; n++) {
            if (rows[n]) x[n] = *(const rapt_bytes16 *)(rows[n] + dim);
        }
        RAPT_UNROLL
        for (int d = 0; d < 16; d++) {
            uint32_t byte_of_each = 0x40 + 0x11 * (d % 4);
            uint32_t low = rapt_permute(x[0].word[d / 4], x[1].word[d / 4], byte_of_each);
            uint32_t high = rapt_permute(x[2].word[d / 4], x[3].word[d / 4], byte_of_each);
            to[(dim + d) * row_words + word] = rapt_permute(low, high, 0x5410);
        }
    }
}

RAPT_KERNEL(transpose, transpose_arguments, TRANSPOSE_THREADS, 4)
