/* The inputs that only latent and top-k attention have: lists of keys, and DeepSeek's cache rows.
 * Like the oracle, this shares no rule with the library. */
#include "cases/workload.h"

#include <math.h>
#include <string.h>

static int64_t common_factor(int64_t a, int64_t b) {
    return b ? common_factor(b, a % b) : a;
}

/* As an indexer's: different blocks, of those that the query sees, and then gaps. */
static void choose_seen(const attention_case *c, stretch seen, uint64_t stream, int32_t *list) {
    int64_t first = seen.start / block_of(c);
    int64_t count = seen.length ? divide_up(seen.start + seen.length, block_of(c)) - first : 0;
    int64_t start = (int64_t)(random_bits(stream, 0) >> 34);
    int64_t step = (int64_t)(random_bits(stream, 1) >> 34);
    while (count && common_factor(count, step) != 1) step++;
    for (int64_t n = 0; n < c->indices; n++)
        list[n] = n < count ? (int32_t)(first + (start + n * step) % count) : -1;
}

static void choose_any(const attention_case *c, int64_t keys, uint64_t stream, int32_t *list) {
    for (int64_t n = 0; n < c->indices; n++) {
        double place = random_uniform(stream, (uint64_t)n) * 1.25;
        list[n] = place < 1 && keys ? (int32_t)(place * (double)keys) / (int32_t)block_of(c) : -1;
    }
}

/* The lists of tokens in no sequence hold an entry that would be a fault. */
void fill_lists(const workload *w) {
    const attention_case *c = w->c;
    const words *all = &w->words[W_KEY_INDICES];
    memset(all->values, 0x7f, (size_t)all->count * sizeof *all->values);
    for (int64_t b = 0; b < c->batch; b++) {
        const sequence *s = &w->sequences[b];
        for (int64_t i = 0; i < s->queries.length * list_heads(c); i++) {
            int64_t row = i / list_heads(c), at = list_at(c, b, s->queries.start + row, i);
            uint64_t stream = random_bits((uint64_t)c->seed, (uint64_t)at);
            if (c->any_indices) {
                choose_any(c, s->keys.length, stream, all->values + at);
            } else {
                choose_seen(c, visible_keys(c, s, row), stream, all->values + at);
            }
        }
    }
}

/* Each group gets a random power of two as its scale, which changes none of its values. */
void store_fp8_row(const workload *w, char *cache, const int64_t place[3]) {
    const array *k = &w->arrays[T_K];
    const float *x = input_row(k, place[0], place[1], 0);
    bool scales_last = w->c->fp8_rows == 584;
    int narrow = (int)k->extent[3] - 64, group = scales_last ? 64 : 128;
    char *page = cache + place[0] * k->stride[0];
    char *row = page + place[1] * (scales_last ? 576 : 656);
    char *scales = scales_last ? page + k->extent[1] * 576 + place[1] * 8 : row + narrow;
    for (int first = 0; first < narrow; first += group) {
        int shift = (int)(random_bits((uint64_t)(row - cache), (uint64_t)first) % 4);
        for (int i = first; i < first + group; i++) shift *= fabsf(x[i]) <= 448.0f / 8;
        for (int i = first; i < first + group; i++)
            write_number(RAPT_E4M3, row, i, x[i] * (float)(1 << shift));
        if (scales_last) {
            scales[first / group] = (char)(127 - shift);
        } else {
            write_number(RAPT_F32, scales, first / group, ldexp(1, -shift));
        }
    }
    char *wide = row + narrow + (scales_last ? 0 : 16);
    for (int i = 0; i < 64; i++) write_number(RAPT_BF16, wide, i, x[narrow + i]);
}
