/* The lists family: key_indices that number blocks of keys, on Hopper. See docs/key-blocks.md. */
#include "gpu/families/lists/device/arguments.h"
#include "gpu/persistent/planning.h"
#include "gpu/side/device/arguments.h"

#include <string.h>

#define DEVICE "gpu/families/lists/device/"

/* Of a round's parts. With half as much, the rounds' ragged ends would cost 8% of the time. */
#define ROUND_BYTES ((int64_t)1 << 30)

/* In a smaller block, most of each product would be padding. */
#define SMALLEST_BLOCK 16
#define MOST_NUMBERS (1 << 29)

enum { INVERT, MAIN, COMBINE, PREPARE, FINISH };

typedef struct lists_config {
    int piece_keys, tile_picks, section_lists, round_lists, round_tiles;
    int processor_blocks;
    size_t rounds, key_sums, tiles, sorted, parts, units, totals, rows; /* in the workspace */
} lists_config;

_Static_assert(sizeof(lists_config) <= sizeof((rapt_choice *)0)->config, "it must fit a choice");

static int64_t groups(int64_t count, int64_t size) {
    return (count + size - 1) / size;
}

static int64_t within(int64_t x, int64_t low, int64_t high) {
    return x > high ? high : x < low ? low : x;
}

static int slices(int64_t dim) {
    return (int)groups(dim, LISTS_SLICE);
}

static bool is_wide(const rapt_problem *p) {
    return p->dim_qk > 128 || p->dim_v > 128;
}

static int64_t head_lists(const rapt_problem *p) {
    return rapt_entries(p, &p->queries) * p->len_q;
}

static int64_t all_keys(const rapt_problem *p) {
    return rapt_entries(p, &p->keys) * p->len_k * p->heads_kv;
}

static int64_t block_pieces(const rapt_problem *p, int piece_keys) {
    return groups(within(p->len_k, 1, p->key_block), piece_keys);
}

/* An empty list has one pick too, which stands for no key. */
static int64_t list_picks(const rapt_problem *p, int piece_keys) {
    return (p->index_count ? p->index_count : 1) * block_pieces(p, piece_keys);
}

static size_t key_sum_bytes(const rapt_problem *p) {
    if (!p->d_k.type && !p->d_v.type) return 0;
    return (size_t)(all_keys(p) * (slices(p->dim_qk) + slices(p->dim_v))) * LISTS_SLICE *
           sizeof(float);
}

static rapt_features takes(const rapt_target *target, rapt_pass pass) {
    if (strcmp(target->arch, "sm_90") != 0) return 0;
    rapt_features both =
        RAPT_FEATURE(KEY_INDICES) | RAPT_EXTENT_FEATURES | RAPT_HOOK_FEATURES | RAPT_FEATURE(SINKS);
    if (pass == RAPT_BACKWARD) return both | RAPT_FEATURE(D_LSE) | RAPT_FEATURE(WIDE_OUT);
    return both | RAPT_FEATURE(PAGES) | RAPT_FEATURE(CACHE_INDEX) | RAPT_FEATURE(DETERMINISTIC) |
           RAPT_FEATURE(INVARIANT);
}

static const char *refusal(const rapt_target *target, const rapt_problem *p, rapt_pass pass) {
    (void)target;
    if (!p->key_indices.type || p->key_block < SMALLEST_BLOCK)
        return "it needs key_indices, with a key_block of 16 or more";
    int widest = pass == RAPT_FORWARD ? 256 : 128;
    if (p->dim_qk % 8 || p->dim_v % 8 || p->dim_qk > widest || p->dim_v > widest)
        return "head dims must be multiples of 8, and at most 128, or 256 in forward";
    double lists = (double)head_lists(p) * (double)p->heads_kv;
    if (lists * (double)list_picks(p, LISTS_STEP_ROWS) > MOST_NUMBERS ||
        lists * rapt_group_size(p) > MOST_NUMBERS || p->batch * p->heads_kv > MOST_NUMBERS)
        return "there are too many picks to number";
    return rapt_persistent_misfit(p, pass);
}

/* The portable forward takes one query at a time, with 16 heads to a product, and writes no parts.
 * That is faster for small blocks, and where few queries share each block, as in decoding. The
 * costs are an H200's picoseconds for one entry, at head dim 128. */
static bool defers(const rapt_target *target, const rapt_problem *p, rapt_pass pass) {
    (void)target;
    if (pass == RAPT_BACKWARD) return false;
    double keys = (double)p->key_block, pieces = (double)groups(p->key_block, 64);
    double by_query = 85 * keys * (double)groups(rapt_group_size(p), 16);
    double by_block = 195 * pieces * rapt_group_size(p);
    /* In invariant mode the choice must not depend on the lengths. */
    if (p->flags & RAPT_INVARIANT) return by_query < by_block;
    int64_t length = p->keys.offsets ? p->len_k / within(p->batch, 1, INT32_MAX) : p->len_k;
    if (p->keys.max_length) length = within(p->keys.max_length, 1, length);
    double blocks = (double)p->batch * (double)groups(length, p->key_block);
    double entries = (double)head_lists(p) * (double)p->index_count;
    return entries * by_query < entries * by_block + 17000 * pieces * blocks;
}

/* As many as fit a multiprocessor's registers and shared memory, of which the driver takes 1 KiB
 * for each. */
static int processor_blocks(const rapt_problem *p, const rapt_choice *choice, int piece_keys) {
    int most =
        choice->pass == RAPT_BACKWARD ? 128 / piece_keys : 3 - (is_wide(p) || piece_keys > 64);
    return rapt_min(most, (choice->target.shared_bytes + 1024) /
                              (choice->variants[MAIN].shared_bytes + 1024));
}

static void choose_main(const rapt_problem *p, rapt_choice *choice) {
    lists_config *c = (lists_config *)choice->config;
    bool backward = choice->pass == RAPT_BACKWARD;
    int dim_qk = slices(p->dim_qk) * LISTS_SLICE, dim_v = slices(p->dim_v) * LISTS_SLICE;
    c->piece_keys = p->key_block % 128 == 0 && !is_wide(p) ? 128 : 64;
    rapt_variant *v = &choice->variants[MAIN];
    rapt_start_specific(v, backward ? DEVICE "backward.cu" : DEVICE "forward.cu",
                        backward ? "lists_backward" : "lists_forward",
                        backward ? 2 * c->piece_keys : LISTS_THREADS);
    v->shared_bytes = lists_layout_of(backward, c->piece_keys, dim_qk, dim_v).bytes;
    c->processor_blocks = processor_blocks(p, choice, c->piece_keys);
    rapt_define_number(v, "DIM_QK", "_d", dim_qk);
    rapt_define_number(v, "DIM_V", "x", dim_v);
    rapt_define_number(v, "TILE_K", "_k", c->piece_keys);
    rapt_define(v, "BLOCKS", c->processor_blocks);
    rapt_define_type(v, "TYPE", NULL, p->q.type, RAPT_ABSENT);
    rapt_define_steps(v, p, offsetof(lists_arguments, p));
}

static void choose_others(const rapt_problem *p, rapt_choice *choice) {
    bool backward = choice->pass == RAPT_BACKWARD;
    rapt_variant *v = choice->variants;
    rapt_start_specific(&v[INVERT], DEVICE "invert.cu", "lists_invert", LISTS_INVERT_THREADS);
    v[INVERT].shared_bytes = LISTS_INVERT_SHARED_BYTES;
    rapt_start_specific(&v[COMBINE], DEVICE "combine.cu", "lists_combine", LISTS_THREADS);
    rapt_define_number(&v[COMBINE], "SLICES", "_s", slices(backward ? p->dim_qk : p->dim_v));
    rapt_define_option(&v[COMBINE], "BACKWARD", "dq", backward);
    if (!backward) return;
    rapt_start_specific(&v[PREPARE], DEVICE "prepare.cu", "lists_prepare", LISTS_THREADS);
    rapt_define_type(&v[PREPARE], "TYPE", NULL, p->q.type, RAPT_ABSENT);
    rapt_start_specific(&v[FINISH], DEVICE "finish.cu", "lists_finish", LISTS_THREADS);
}

static int64_t part_bytes(const rapt_problem *p, rapt_pass pass) {
    return 2 * LISTS_SLICE * slices(pass == RAPT_BACKWARD ? p->dim_qk : p->dim_v) *
           (int64_t)rapt_group_size(p);
}

static void choose_sizes(const rapt_problem *p, rapt_settings *settings, rapt_choice *choice,
                         rapt_status *status) {
    lists_config *c = (lists_config *)choice->config;
    int64_t lists = head_lists(p) * p->heads_kv, picks = list_picks(p, c->piece_keys);
    int64_t group = rapt_group_size(p);
    int64_t gathered = 2 * group * (p->dim_qk + (choice->pass == RAPT_BACKWARD ? p->dim_v : 0));
    int64_t round = within(ROUND_BYTES / (picks * part_bytes(p, choice->pass)), 1, lists);
    int64_t sections = groups(round, within(choice->target.l2_bytes / 3 / gathered, 1, round));
    int64_t section = rapt_ranged_setting(settings, "section_lists", (int)groups(round, sections),
                                          1, MOST_NUMBERS, status);
    c->section_lists = (int)within(section, 1, lists);
    sections = rapt_ranged_setting(settings, "round_sections", (int)groups(round, section), 1,
                                   MOST_NUMBERS, status);
    sections = within(sections, 1, groups(lists, c->section_lists));
    c->round_lists = (int)(sections * c->section_lists);

    /* Long tiles save reads of K and V, but blocks end together only if each takes several. */
    int64_t round_picks = within(c->round_lists, 1, lists) * picks;
    int64_t blocks = (int64_t)choice->target.processors * c->processor_blocks;
    int64_t rows = within(round_picks * group / (8 * blocks), 256, 2048) & -LISTS_STEP_ROWS;
    c->tile_picks = rapt_ranged_setting(settings, "tile_picks", (int)within(rows / group, 1, rows),
                                        1, MOST_NUMBERS / (int)group, status);
    c->round_tiles = (int)round_picks;
}

static void reserve_workspace(const rapt_problem *p, rapt_choice *choice) {
    lists_config *c = (lists_config *)choice->config;
    bool backward = choice->pass == RAPT_BACKWARD;
    size_t *total = &choice->workspace;
    int64_t lists = head_lists(p) * p->heads_kv;
    size_t rounds = (size_t)groups(lists, c->round_lists), group = (size_t)rapt_group_size(p);
    size_t picks = (size_t)list_picks(p, c->piece_keys);
    size_t parts = backward && !p->d_q.type ? 0 : (size_t)within(c->round_lists, 1, lists) * picks;
    /* These two start as zeros. */
    c->rounds = rapt_reserve(total, rounds * sizeof(lists_round));
    c->key_sums = rapt_reserve(total, key_sum_bytes(p));
    c->tiles = rapt_reserve(total, rounds * (size_t)c->round_tiles * sizeof(lists_tile));
    c->sorted = rapt_reserve(total, (size_t)lists * picks * sizeof(int));
    c->parts = rapt_reserve(total, parts * (size_t)part_bytes(p, choice->pass));
    c->units = rapt_reserve(total, parts * group * sizeof(float));
    c->totals = rapt_reserve(total, backward ? 0 : parts * group * sizeof(lists_total));
    c->rows = rapt_reserve(total, backward ? (size_t)lists * group * sizeof(lists_row) : 0);
}

static rapt_status choose(const rapt_problem *p, rapt_settings *settings, rapt_choice *choice) {
    rapt_status status = RAPT_OK;
    choose_main(p, choice);
    choose_others(p, choice);
    choose_sizes(p, settings, choice, &status);
    reserve_workspace(p, choice);
    return status;
}

static const char *misfit(const rapt_choice *choice, const rapt_problem *p) {
    return rapt_persistent_misfit(p, choice->pass);
}

static lists_arguments arguments_of(const rapt_choice *choice, const rapt_problem *p, char *base) {
    const lists_config *c = (const lists_config *)choice->config;
    return (lists_arguments){
        .p = *p,
        .group = rapt_divisor_of(rapt_group_size(p)),
        .head_lists = rapt_divisor_of((int)head_lists(p)),
        .list_picks = rapt_divisor_of((int)list_picks(p, c->piece_keys)),
        .block_pieces = rapt_divisor_of((int)block_pieces(p, c->piece_keys)),
        .piece_keys = c->piece_keys,
        .tile_picks = c->tile_picks,
        .section_lists = c->section_lists,
        .round_lists = c->round_lists,
        .round_tiles = c->round_tiles,
        .key_slices = slices(p->dim_qk),
        .value_slices = slices(p->dim_v),
        .rounds = (lists_round *)(base + c->rounds),
        .tiles = (lists_tile *)(base + c->tiles),
        .sorted = (int *)(base + c->sorted),
        .parts = choice->pass == RAPT_FORWARD || p->d_q.type ? (uint16_t *)(base + c->parts) : NULL,
        .units = (float *)(base + c->units),
        .totals = (lists_total *)(base + c->totals),
        .rows = (lists_row *)(base + c->rows),
        .key_sums = key_sum_bytes(p) ? (float *)(base + c->key_sums) : NULL,
    };
}

static rapt_status launch(const rapt_choice *choice, int slot, int64_t blocks,
                          const lists_arguments *a, void *stream) {
    rapt_launch how = {blocks, 0, true, a, sizeof *a};
    return rapt_gpu_launch(choice->kernels[slot], &how, stream);
}

static int64_t row_blocks(int64_t rows) {
    return groups(rows, LISTS_THREADS / LISTS_ROW_LANES);
}

static rapt_status run(const rapt_choice *choice, const rapt_problem *p, void *workspace,
                       void *stream) {
    const lists_config *c = (const lists_config *)choice->config;
    lists_arguments a = arguments_of(choice, p, workspace);
    int64_t lists = head_lists(p) * p->heads_kv, group = rapt_group_size(p);
    RAPT_TRY(
        rapt_gpu_zero(p->device, a.rounds, c->key_sums - c->rounds + key_sum_bytes(p), stream));
    int64_t shares = groups(lists, c->section_lists) + p->batch * p->heads_kv;
    RAPT_TRY(launch(choice, INVERT, shares, &a, stream));
    if (choice->pass == RAPT_BACKWARD)
        RAPT_TRY(launch(choice, PREPARE, row_blocks(lists * group), &a, stream));

    int blocks = rapt_min(rapt_usable_processors(choice, p) * c->processor_blocks, c->round_tiles);
    for (int64_t left = lists; left > 0; left -= c->round_lists, a.round++) {
        RAPT_TRY(launch(choice, MAIN, blocks, &a, stream));
        int64_t rows = a.parts ? within(left, 1, c->round_lists) * group : 0;
        RAPT_TRY(launch(choice, COMBINE, row_blocks(rows), &a, stream));
    }
    return a.key_sums ? launch(choice, FINISH, row_blocks(all_keys(p)), &a, stream) : RAPT_OK;
}

const rapt_family rapt_lists_family = {.name = "lists",
                                       .takes = takes,
                                       .refusal = refusal,
                                       .defers = defers,
                                       .choose = choose,
                                       .misfit = misfit,
                                       .run = run};
