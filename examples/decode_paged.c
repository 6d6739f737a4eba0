/* A decoding loop over a paged cache, on the CPU. One plan serves every step: the prompts, then a
 * token for each sequence. On a GPU the arrays would be in its memory, and the rest is the same.
 *
 *     cc decode_paged.c $(pkg-config --cflags --libs rapt) && ./a.out */
#include <rapt.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCH = 3, HEADS = 8, KV_HEADS = 2, DIM = 64, STEPS = 40 };
enum { PAGE_SIZE = 16, PAGES = 16, PAGES_IN_ROW = 6, MOST_NEW_TOKENS = 64 };

static const int32_t prompts[BATCH] = {5, 33, 16};

static float k_pool[PAGES][PAGE_SIZE][KV_HEADS][DIM], v_pool[PAGES][PAGE_SIZE][KV_HEADS][DIM];
static int32_t page_table[BATCH][PAGES_IN_ROW], cached[BATCH], pages_used;

/* A step's new tokens, packed: sequence b has those from offsets[b] to offsets[b + 1]. */
static int32_t offsets[BATCH + 1];
static float q[MOST_NEW_TOKENS][HEADS][DIM], out[MOST_NEW_TOKENS][HEADS][DIM];
static float k_new[MOST_NEW_TOKENS][KV_HEADS][DIM], v_new[MOST_NEW_TOKENS][KV_HEADS][DIM];

static void stop(const char *reason) {
    fprintf(stderr, "%s\n", reason);
    exit(EXIT_FAILURE);
}

static void check(rapt_status status) {
    if (status != RAPT_OK) stop(rapt_last_error());
}

static rapt_tensor packed(void *data, int64_t heads) {
    return rapt_dense(data, RAPT_F32, 0, heads, DIM); /* no tokens between sequences: stride 0 */
}

/* The model's part. With q = 0 every score is equal, so a token's output is the mean of its
 * sequence's values so far. Each value is its own position. */
static void add_token(int sequence, int position, int row) {
    if (position % PAGE_SIZE == 0) {
        if (pages_used == PAGES || position / PAGE_SIZE == PAGES_IN_ROW) stop("the cache is full");
        page_table[sequence][position / PAGE_SIZE] = pages_used++;
    }
    for (int i = 0; i < KV_HEADS * DIM; i++) {
        k_new[row][i / DIM][i % DIM] = 1;
        v_new[row][i / DIM][i % DIM] = (float)position;
    }
}

int main(void) {
    /* The lengths are upper bounds. What a step really holds is in the arrays. */
    rapt_problem problem = {
        .struct_size = sizeof problem,
        .flags = RAPT_CAUSAL | RAPT_CHECK_INDICES, /* on a GPU, give `faults` instead */
        .batch = BATCH,
        .len_q = MOST_NEW_TOKENS,
        .len_new = MOST_NEW_TOKENS,
        .len_k = (int64_t)PAGES_IN_ROW * PAGE_SIZE,
        .heads_q = HEADS,
        .heads_kv = KV_HEADS,
        .dim_qk = DIM,
        .q = packed(q, HEADS),
        .out = packed(out, HEADS),
        .queries.offsets = offsets,
        .k_new = packed(k_new, KV_HEADS),
        .v_new = packed(v_new, KV_HEADS),
        .new_keys.offsets = offsets,
        .k = rapt_dense(k_pool, RAPT_F32, PAGE_SIZE, KV_HEADS, DIM),
        .v = rapt_dense(v_pool, RAPT_F32, PAGE_SIZE, KV_HEADS, DIM),
        .keys.lengths = cached,
        .page_table = page_table[0],
        .page_table_stride = PAGES_IN_ROW,
        .page_size = PAGE_SIZE,
        .page_count = PAGES,
    };
    rapt_plan *plan;
    check(rapt_plan_create(&problem, RAPT_FORWARD, &plan));
    size_t bytes = rapt_plan_workspace(plan);
    rapt_context context = {
        .struct_size = sizeof context, .workspace = malloc(bytes), .workspace_size = bytes};

    for (int step = 0; step <= STEPS; step++) {
        for (int b = 0; b < BATCH; b++) {
            int count = step ? 1 : prompts[b];
            for (int i = 0; i < count; i++) add_token(b, cached[b] + i, offsets[b] + i);
            offsets[b + 1] = offsets[b] + count;
        }
        check(rapt_run(plan, &problem, &context)); /* appends the new tokens, and attends */
        for (int b = 0; b < BATCH; b++) cached[b] += offsets[b + 1] - offsets[b];
    }

    for (int b = 0; b < BATCH; b++) {
        printf("%d tokens, last output %.2f\n", cached[b], out[offsets[b]][0][0]);
    }
    free(context.workspace);
    rapt_plan_destroy(plan);
    return 0;
}
