/* mixes COUNT SEED FAMILY...: prints a file of random cases for `rapt check`. Each mixes options,
 * sizes on both sides of the tiles' edges, tile sizes and numbers of threads. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LENGTH(array) (int)(sizeof(array) / sizeof *(array))
#define NUMBER_FROM(...) ((int[]){__VA_ARGS__})[below(LENGTH(((int[]){__VA_ARGS__})))]
#define TEXT_FROM(...)                                                                             \
    ((const char *[]){__VA_ARGS__})[below(LENGTH(((const char *[]){__VA_ARGS__})))]

#define MAX_BATCH 4

static uint64_t state;

static int below(int limit) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (int)((state >> 33) % (uint64_t)limit);
}

static bool one_in(int n) {
    return below(n) == 0;
}

typedef struct mix {
    int batch, dim_qk, dim_v, append;
    bool backward, paged, fp8, listed;
} mix;

static void print_list(const char *key, const char *side, const int *values, int count) {
    printf(" %s_%s=", key, side);
    for (int b = 0; b < count; b++) printf("%s%d", b ? "/" : "", values[b]);
}

/* Every sequence keeps `spare` tokens of room after its own. */
static void print_side(const mix *m, const char *side, int tokens, bool packed, int spare) {
    int slots[MAX_BATCH];
    int starts[MAX_BATCH];
    int lengths[MAX_BATCH];
    int positions[MAX_BATCH];
    bool padded = one_in(5);
    int total = packed ? below(3) : tokens + spare;
    for (int b = 0; b < m->batch; b++) {
        int slot = packed ? NUMBER_FROM(0, 1, tokens, below(tokens + 1)) : tokens;
        starts[b] = padded ? below(slot / 2 + 1) : 0;
        lengths[b] = one_in(3) ? slot - starts[b] : below(slot - starts[b] + 1);
        positions[b] = below(40);
        slots[b] = slot + spare;
        total += packed ? slots[b] : 0;
    }
    printf(" len_%s=%d", side, total);
    if (packed) print_list("lens", side, slots, m->batch);
    if (padded) print_list("starts", side, starts, m->batch);
    if (one_in(3)) print_list("lengths", side, lengths, m->batch);
    if (one_in(10)) print_list("positions", side, positions, m->batch);
    if (one_in(10)) printf(" position_%s=%d", side, below(70));
}

static void print_shape(const char *key) {
    printf(" %s=%s", key, one_in(3) ? "1" : "B");
    for (const char *axis = "HQK"; *axis; axis++) printf("x%c", one_in(4) ? '1' : *axis);
}

static void print_types(mix *m) {
    const char *type = TEXT_FROM("bf16", "bf16", "bf16", "fp32", "fp32", "fp16");
    const char *fp8 = TEXT_FROM("e4m3", "e4m3fnuz");
    m->fp8 = !m->backward && strcmp(type, "fp32") != 0 && one_in(3);
    printf(" dtype=%s", m->fp8 && one_in(2) ? fp8 : type);
    if (m->fp8) printf(" kv_type=%s descale=%s", fp8, TEXT_FROM("1", "H", "BxH"));
    if (one_in(4)) printf(" out_type=fp32");
    if (m->backward && one_in(4)) printf(" grad_type=fp32");
    if (m->backward && one_in(6)) printf(" d_out_type=fp32");
    if (one_in(2)) printf(" layout=%s", TEXT_FROM("heads-first", "padded", "strided", "unaligned"));
}

static void print_masks_and_scores(const mix *m) {
    printf(" mask=%s",
           TEXT_FROM("none", "none", "causal", "causal", "causal-top-left", "top-left"));
    if (one_in(5)) printf(" window=%d", below(100));
    if (one_in(8)) printf(" window_right=%d", below(50));
    if (one_in(8)) printf(" chunk=%d", 1 + below(90));
    if (one_in(6)) print_shape("bool_mask");
    if (one_in(6)) {
        print_shape("block_mask");
        printf(" block_q=%d", NUMBER_FROM(1, 24, 64));
        printf(" block_k=%d", NUMBER_FROM(5, 32, 64));
    }
    if (one_in(4)) {
        print_shape("bias");
        printf(" bias_type=%s", TEXT_FROM("fp32", "fp16", "bf16"));
    }
    if (one_in(6)) printf(" alibi=%s", TEXT_FROM("H", "BxH"));
    if (one_in(6)) printf(" sinks=%s", TEXT_FROM("H", "BxH"));
    if (one_in(6)) printf(" softcap=%d", NUMBER_FROM(2, 30));
    if (one_in(8)) printf(" scale=%s", TEXT_FROM("0", "-0.125", "0.5"));
    bool dropout = one_in(6);
    if (dropout) printf(" dropout=%s first_head=3", TEXT_FROM("0.1", "0.5"));
    printf(" outputs=lse%s", one_in(3) ? "/stats" : "");
    if (one_in(4)) printf("/max_logit");
    if (!m->listed && one_in(10)) printf("/probs");
    if (dropout && one_in(2)) printf("/dropout_mask");
    if (!m->backward) return;
    if (one_in(5)) printf(" d_lse=1");
    if (one_in(6)) printf(" grads=%s", TEXT_FROM("d_q", "d_k", "d_v", "d_k/d_v"));
}

static void print_serving(mix *m) {
    m->paged = one_in(2);
    if (m->paged) printf(" page=%d", NUMBER_FROM(1, 16, 48, 256));
    m->append = one_in(3) ? NUMBER_FROM(1, 3, 40) : 0;
    if (m->append) printf(" append=%d", m->append);
    if (m->append && m->dim_qk > 1 && one_in(2)) {
        printf(" rotary=%d", 2 + 2 * below(m->dim_qk / 2));
        printf(" rotary_interleaved=%d", one_in(2));
        printf(" rotary_fixed_query=%d", one_in(3));
    }
    if (one_in(6)) printf(" qv=1");
    if (one_in(4)) printf(" splits=%d", NUMBER_FROM(1, 2, 3, 8));
    if (one_in(6)) printf(" invariant=1");
}

static void print_lists(void) {
    printf(" indices=%d", NUMBER_FROM(1, 5, 40, 130));
    printf(" key_block=%d", NUMBER_FROM(0, 1, 1, 3, 16, 64));
    printf(" any_indices=%d", one_in(2));
    printf(" shared_indices=%d", one_in(3));
}

static void print_settings(const mix *m, const char *family) {
    printf(" kernels=family=%s,workers=%d", family, NUMBER_FROM(1, 2, 3, 7));
    if (one_in(3)) return;
    int rows = NUMBER_FROM(32, 64, 96);
    int keys = NUMBER_FROM(32, 64, 96);
    printf(",tile_q=%d,tile_k=%d,block_q=%d", rows, keys, rows * (1 + below(3)));
    if (m->backward) printf(",stripe=%d", keys * (1 + below(3)));
}

static void print_mix(int number, const char *family) {
    mix m = {.batch = 1 + below(MAX_BATCH)};
    m.backward = one_in(2);
    m.listed = one_in(5);
    m.dim_qk = NUMBER_FROM(1, 7, 16, 32, 48, 64, 64, 72, 100, 128);
    m.dim_v = one_in(3) ? NUMBER_FROM(1, 9, 32, 80) : m.dim_qk;
    int kv_heads = NUMBER_FROM(1, 1, 2, 3);
    printf("%s-%d\tpasses=%s input_seed=%d batch=%d heads_kv=%d heads_q=%d dim_qk=%d dim_v=%d",
           family, number, m.backward ? "fwd/bwd" : "fwd", number, m.batch, kv_heads,
           kv_heads * NUMBER_FROM(1, 1, 2, 5), m.dim_qk, m.dim_v);
    print_types(&m);
    print_masks_and_scores(&m);
    if (m.listed) print_lists();
    if (!m.backward) print_serving(&m);
    bool indexed = !m.backward && one_in(5);
    if (indexed) printf(" cache_index=1");
    int queries =
        (!m.backward || m.listed) && one_in(2) ? 1 + below(4) : NUMBER_FROM(1, 17, 33, 64, 65, 150);
    print_side(&m, "q", queries, one_in(4), 0);
    int keys = one_in(12) ? 600 : NUMBER_FROM(1, 31, 64, 65, 130, 290);
    print_side(&m, "k", keys, !m.paged && !indexed && one_in(4), m.append);
    print_settings(&m, family);
    printf("\n");
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fprintf(stderr, "usage: %s COUNT SEED FAMILY...\n", argv[0]);
        return 2;
    }
    state = strtoull(argv[2], NULL, 10);
    printf("name\textra\n");
    for (int family = 3; family < argc; family++) {
        for (int number = 0; number < strtol(argv[1], NULL, 10); number++)
            print_mix(number, argv[family]);
    }
    return 0;
}
