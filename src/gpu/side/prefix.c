#include "gpu/side/prefix.h"

#include "rules/sequence.h"

enum { SPLIT, MERGE };

/* The most workspace for the parts' outputs. A run with more queries does not share. */
#define MOST_PART_BYTES ((int64_t)32 << 20)

/* A shorter part saves less than it costs to merge. */
#define LEAST_PART_KEYS 128

/* The query rows that one processor works on at once: a wide tile, or two of half the size. */
#define PROCESSOR_ROWS 128

/* The most heads that a wide tile packs. */
#define MOST_PACKED_HEADS 16

/* With any other feature, a query's weights over the prefix depend on its sequence, or the call
 * has a result or a promise that a merge would not keep. */
#define SHARING_FEATURES                                                                           \
    (RAPT_FEATURE(SHARED_PREFIX) | RAPT_FEATURE(PAGES) | RAPT_FEATURE(CACHE_INDEX) |               \
     RAPT_FEATURE(FP32) | RAPT_FEATURE(FP8) | RAPT_FEATURE(FP8_FNUZ) | RAPT_FEATURE(FP8_CACHE) |   \
     RAPT_FEATURE(DESCALE) | RAPT_FEATURE(TOKEN_DESCALE) | RAPT_FEATURE(FAST_ACCUMULATE) |         \
     RAPT_FEATURE(WIDE_OUT) | RAPT_FEATURE(CAUSAL) | RAPT_FEATURE(OFFSETS) |                       \
     RAPT_FEATURE(LENGTHS) | RAPT_FEATURE(POSITIONS) | RAPT_FEATURE(SOFTCAP) | RAPT_FEATURE(QV) |  \
     RAPT_FEATURE(DRAFT_MASK) | RAPT_FEATURE(SINKS) | RAPT_FEATURE(APPEND) |                       \
     RAPT_FEATURE(ROTARY) | RAPT_FEATURE(DETERMINISTIC) | RAPT_FEATURE(ANY_LAYOUT))

typedef struct config {
    int64_t rows;                                  /* that there is room for, over all parts */
    size_t words, part_out, part_stats, own_stats; /* offsets in the workspace */
} config;

static int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t groups(int64_t count, int64_t size) {
    return (count + size - 1) / size;
}

static int64_t all_tokens(const rapt_problem *p) {
    return rapt_entries(p, &p->queries) * p->len_q;
}

static int64_t part_width(const rapt_problem *p) {
    return groups(p->dim_v, RAPT_PIECE) * RAPT_PIECE;
}

static int64_t most_rows(const rapt_problem *p) {
    return MOST_PART_BYTES / (part_width(p) * (int64_t)sizeof(float));
}

bool rapt_prefix_may_share(const rapt_problem *p) {
    return p->shared_prefix && !(rapt_features_of(p) & ~SHARING_FEATURES) && !p->splits &&
           p->batch > 1 && p->len_q && p->len_k && p->heads_q <= most_rows(p);
}

static int packed_heads(const rapt_problem *p) {
    return 1 << __builtin_ctz((unsigned)rapt_group_size(p) | MOST_PACKED_HEADS);
}

bool rapt_prefix_fills_wide_tiles(const rapt_problem *prefix) {
    return prefix->len_q * packed_heads(prefix) > PROCESSOR_ROWS / 2;
}

/* Makes the tokens of all entries one sequence, which every part reads. Returns whether it can. */
static bool flatten(const rapt_problem *p, rapt_tensor *t) {
    int64_t *stride = t->stride, entry = stride[RAPT_BATCH_AXIS];
    stride[RAPT_BATCH_AXIS] = 0;
    if (!t->type || p->queries.offsets) return true;
    if (p->len_q == 1) stride[RAPT_TOKEN_AXIS] = entry;
    return entry == p->len_q * stride[RAPT_TOKEN_AXIS];
}

static void read_runs(rapt_problem *p, rapt_table_runs runs) {
    p->shared_prefix = 0;
    p->page_table_stride = 1;
    p->cache_index = runs.entries;
    p->cache_entries = INT32_MAX;
    p->keys.lengths = runs.lengths;
    p->keys.length_sums = NULL;
    /* The lengths count the appended keys. */
    p->k_new = p->v_new = p->rotary_cos = p->rotary_sin = (rapt_tensor){0};
    p->len_new = 0;
}

/* From the split's arguments. Returns whether the queries' layout allows it. */
static bool make_problems(const rapt_problem *p, rapt_prefix_split *split) {
    const rapt_prefix_arguments *a = &split->arguments;
    rapt_problem *own = &split->own, *prefix = &split->prefix;
    *own = *prefix = *p;
    read_runs(own, a->own);
    own->stats = a->own_stats;
    int64_t longest = p->keys.max_length - a->pages * p->page_size;
    if (p->keys.max_length) own->keys.max_length = longest > 0 ? longest : 1;

    prefix->queries = prefix->keys = (rapt_sequences){0};
    read_runs(prefix, a->parts);
    prefix->batch = a->part_count;
    prefix->len_q = all_tokens(p);
    prefix->len_k = least(a->part_pages * p->page_size, p->len_k);
    prefix->flags &= ~(uint64_t)RAPT_CAUSAL;
    prefix->window_right = RAPT_UNBOUNDED;
    prefix->splits = 1;
    prefix->out = a->part_out;
    prefix->stats = a->part_stats;
    prefix->lse = prefix->sinks = prefix->draft_mask = (rapt_tensor){0};
    /* A sequence shares only if the pages are sound, and its factors are the first sequence's. */
    prefix->faults = NULL;
    prefix->q_descale.stride[RAPT_BATCH_AXIS] = prefix->k_descale.stride[RAPT_BATCH_AXIS] =
        prefix->v_descale.stride[RAPT_BATCH_AXIS] = 0;
    bool flat = flatten(p, &prefix->q);
    return flatten(p, &prefix->qv) && flat;
}

/* When planning, `space` is null, and every pointer only says that it is given. */
static void place(const config *c, const rapt_problem *p, char *space, rapt_prefix_arguments *a) {
    static int32_t planned;
    int32_t **words[] = {&a->parts.entries, &a->parts.lengths, &a->own.entries, &a->own.lengths,
                         &a->shares};
    for (int64_t i = 0, at = 0; i < 5; at += i++ < 2 ? RAPT_PREFIX_MOST_PARTS : p->batch)
        *words[i] = space ? (int32_t *)(space + c->words) + at : &planned;
    int64_t tokens = all_tokens(p), heads = p->heads_q;
    a->part_out =
        rapt_dense(space ? space + c->part_out : NULL, RAPT_F32, tokens, heads, part_width(p));
    a->part_stats = rapt_dense(space ? space + c->part_stats : NULL, RAPT_F32, tokens, heads, 2);
    a->own_stats = rapt_dense(space ? space + c->own_stats : NULL, RAPT_F32, p->len_q, heads, 2);
    if (p->queries.offsets) a->own_stats.stride[RAPT_BATCH_AXIS] = 0;
    if (p->stats.type) a->own_stats = p->stats;
}

void rapt_prefix_choose(const rapt_problem *p, rapt_choice *passes, rapt_prefix_split *split) {
    rapt_variant_start(&passes->variants[SPLIT], "gpu/side/device/prefix_split.cu", "prefix_split",
                       RAPT_SIDE_THREADS);
    passes->variants[SPLIT].shared_bytes = RAPT_SIDE_SHARED_BYTES;
    rapt_variant_start(&passes->variants[MERGE], "gpu/side/device/prefix_merge.cu", "prefix_merge",
                       RAPT_SIDE_THREADS);

    config *c = (config *)passes->config;
    int64_t rows = least(all_tokens(p) * p->heads_q, most_rows(p));
    int64_t filling = (int64_t)passes->target.processors * PROCESSOR_ROWS;
    c->rows = rows > filling ? rows : least(filling, rows * RAPT_PREFIX_MOST_PARTS);
    c->rows = least(c->rows, most_rows(p));
    size_t *total = &passes->workspace, pair = 2 * sizeof(float);
    c->words =
        rapt_reserve(total, (size_t)(2 * RAPT_PREFIX_MOST_PARTS + 3 * p->batch) * sizeof(int32_t));
    c->part_out = rapt_reserve(total, (size_t)(c->rows * part_width(p)) * sizeof(float));
    c->part_stats = rapt_reserve(total, (size_t)c->rows * pair);
    c->own_stats = rapt_reserve(total, (size_t)rows * pair);

    rapt_prefix_arguments *a = &split->arguments;
    *a = (rapt_prefix_arguments){.part_pages = (int)groups(p->len_k, p->page_size),
                                 .part_count = RAPT_PREFIX_MOST_PARTS};
    place(c, p, NULL, a);
    make_problems(p, split);
    split->prefix.len_q = rows / p->heads_q;
}

/* As many as give every processor its rows once. */
static int64_t wanted_parts(const rapt_choice *passes, const rapt_problem *p, bool wide) {
    int heads = wide ? packed_heads(p) : rapt_group_size(p), each = wide ? 1 : 2;
    int64_t tiles = p->heads_q / heads * groups(all_tokens(p) * heads, PROCESSOR_ROWS / each);
    return (passes->target.processors - p->reserved_sms) * each / tiles;
}

bool rapt_prefix_cut(const rapt_choice *passes, const rapt_problem *p, bool wide, void *workspace,
                     rapt_prefix_split *split) {
    const config *c = (const config *)passes->config;
    if (!rapt_prefix_may_share(p)) return false;
    int64_t pages = least(p->shared_prefix, p->len_k) / p->page_size;
    int64_t room = least(c->rows / (all_tokens(p) * p->heads_q), RAPT_PREFIX_MOST_PARTS);
    int64_t table_rows = p->cache_index ? p->cache_entries : p->batch;
    bool numbered = table_rows * p->page_table_stride + p->len_k < INT32_MAX;
    if (!pages || !room || !numbered) return false;

    int64_t parts = least(wanted_parts(passes, p, wide), pages * p->page_size / LEAST_PART_KEYS);
    int64_t part_pages = groups(pages, parts > 1 ? least(parts, room) : 1);
    rapt_prefix_arguments *a = &split->arguments;
    *a = (rapt_prefix_arguments){.problem = *p,
                                 .pages = (int)pages,
                                 .part_pages = (int)part_pages,
                                 .part_count = (int)groups(pages, part_pages),
                                 .row_threads = 1};
    while (a->row_threads * RAPT_PIECE < p->dim_v) a->row_threads *= 2;
    place(c, p, workspace, a);
    return make_problems(p, split);
}

rapt_status rapt_prefix_before(const rapt_choice *passes, const rapt_prefix_split *split,
                               void *stream) {
    const rapt_prefix_arguments *a = &split->arguments;
    rapt_launch launch = {a->problem.batch, 0, true, a, sizeof *a};
    return rapt_gpu_launch(passes->kernels[SPLIT], &launch, stream);
}

rapt_status rapt_prefix_after(const rapt_choice *passes, const rapt_prefix_split *split,
                              void *stream) {
    const rapt_prefix_arguments *a = &split->arguments;
    int64_t threads = all_tokens(&a->problem) * a->problem.heads_q * a->row_threads;
    rapt_launch launch = {groups(threads, RAPT_SIDE_THREADS), 0, true, a, sizeof *a};
    return rapt_gpu_launch(passes->kernels[MERGE], &launch, stream);
}
