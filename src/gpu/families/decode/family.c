/* The decode family: few queries over many keys, and any problem that asks for splits. */
#include "core/tensors.h"
#include "gpu/families/decode/tiling.h"
#include "gpu/side/device/arguments.h"
#include "gpu/side/parts.h"
#include "gpu/side/passes.h"
#include "rules/band.h"
#include "rules/number.h"

#include <string.h>

enum { ATTEND, ATTEND_V_IN_K, JOIN };

#define MOST_TEAM_SIZE 8
#define JOIN_THREADS 128

/* How evenly whole units must fill the card for splitting not to pay. */
#define EVEN_ENOUGH 0.9

/* The rows that a prefill family gives to one block. */
#define PREFILL_ROWS 128

typedef struct config {
    int tile_rows;
    int blocks[2]; /* on a processor, for each attend kernel */
    int team_size; /* 0 chooses for each run */
    int whole;     /* 1 never splits a unit, 0 always shares evenly, and -1 chooses */
    bool light;    /* one block keeps up with a processor's share of the memory */
    bool mixed;    /* a later family is ready for long sequences */
    rapt_parts_plan parts;
    size_t left_lengths; /* in the workspace */
} config;

_Static_assert(sizeof(config) <= sizeof((rapt_choice *)0)->config, "the config must fit");

static config config_of(const rapt_choice *choice) {
    config c;
    memcpy(&c, choice->config, sizeof c);
    return c;
}

static int64_t groups(int64_t count, int64_t size) {
    return (count + size - 1) / size;
}

static bool rows_are_aligned(const rapt_tensor *t, int64_t dim) {
    int64_t size = rapt_type_size(t->type);
    uint64_t bits = (uint64_t)dim | (uint64_t)t->stride[RAPT_BATCH_AXIS] |
                    (uint64_t)t->stride[RAPT_TOKEN_AXIS] | (uint64_t)t->stride[RAPT_HEAD_AXIS];
    return t->stride[RAPT_LAST_AXIS] == 1 && (bits * size | (uintptr_t)t->data) % 16 == 0;
}

static const char *misfit(const rapt_choice *choice, const rapt_problem *p) {
    (void)choice;
    if (rows_are_aligned(&p->k, p->dim_qk) && rows_are_aligned(&p->v, p->dim_v)) return NULL;
    return "the rows of k and v must be contiguous, aligned to 16 bytes and a multiple of that "
           "long";
}

/* It is not invariant, since its shares of the keys depend on the batch. */
static rapt_features takes(const rapt_target *target, rapt_pass pass) {
    (void)target;
    if (pass != RAPT_FORWARD) return 0;
    return RAPT_EXTENT_FEATURES | RAPT_STEP_FEATURES | RAPT_MASK_FEATURES | RAPT_FEATURE(SINKS) |
           RAPT_FEATURE(FP8) | RAPT_FEATURE(FP8_FNUZ) | RAPT_FEATURE(FP8_CACHE) |
           RAPT_FEATURE(DESCALE) | RAPT_FEATURE(TOKEN_DESCALE) | RAPT_FEATURE(FAST_ACCUMULATE) |
           RAPT_FEATURE(WIDE_OUT) | RAPT_FEATURE(PAGES) | RAPT_FEATURE(CACHE_INDEX) |
           RAPT_FEATURE(MAX_LOGIT) | RAPT_FEATURE(SPLITS) | RAPT_FEATURE(DRAFT_MASK) |
           RAPT_FEATURE(DETERMINISTIC);
}

static const char *refusal(const rapt_target *target, const rapt_problem *p, rapt_pass pass) {
    (void)pass;
    if (p->len_q * p->heads_q > INT32_MAX / 2) return "len_q times heads_q must be under 2^30";
    if (p->max_logit.type && p->v_token_descale.type)
        return "it cannot give max_logit beside v_token_descale";
    if (!rapt_decode_fits(target, p)) return "the head dims need more shared memory than there is";
    return misfit(NULL, p);
}

/* The keys that one sequence's queries see, at most. */
static int64_t seen_keys(const rapt_problem *p) {
    int64_t window = p->window_left + p->window_right + rapt_longest_queries(p);
    int64_t keys = p->keys.max_length && rapt_is_ragged(&p->keys) ? p->keys.max_length : p->len_k;
    return window < keys ? window : keys;
}

/* Ragged queries over a cache are how servers batch prefill with decoding. */
static bool may_be_mixed(const rapt_problem *p) {
    bool cached = p->page_table || p->cache_index || p->k_new.type ||
                  (p->queries.offsets && !p->keys.offsets);
    return cached && rapt_is_ragged(&p->queries) && p->batch > 1 && !p->splits &&
           p->len_q > RAPT_DECODE_MOST_TOKENS;
}

static bool defers(const rapt_target *target, const rapt_problem *p, rapt_pass pass) {
    (void)pass;
    int64_t tokens = rapt_longest_queries(p);
    if (p->splits > 1 || tokens <= RAPT_DECODE_MOST_TOKENS || may_be_mixed(p)) return false;
    int64_t prefill_blocks = rapt_likely_batch(p) * p->heads_q * groups(tokens, PREFILL_ROWS);
    bool starved = 3 * prefill_blocks < target->processors && seen_keys(p) >= 4 * tokens + 2048;
    return p->splits || !starved;
}

static rapt_problem rest_of(const rapt_problem *p, const int32_t *lengths) {
    static const int32_t planned;
    rapt_problem rest = *p;
    rest.queries.lengths = lengths ? lengths : &planned;
    rest.queries.length_sums = NULL;
    return rest;
}

static bool has_long_sequences(const config *c, const rapt_problem *p) {
    return c->mixed && rapt_longest_queries(p) > RAPT_DECODE_MOST_TOKENS;
}

static bool leaves(const rapt_choice *choice, const rapt_problem *p, void *workspace,
                   rapt_problem *rest) {
    config c = config_of(choice);
    if (workspace ? !has_long_sequences(&c, p) : !c.mixed) return false;
    *rest = rest_of(p, workspace ? (int32_t *)((char *)workspace + c.left_lengths) : NULL);
    return true;
}

/* Parts of fewer than 16 keys would only add empty ones. */
static int64_t useful_splits(const rapt_problem *p) {
    int64_t most = groups(p->len_k, 16);
    return p->splits < most ? p->splits : most;
}

static int64_t sequence_units(const rapt_problem *p, int64_t tokens, int tile_rows) {
    return p->heads_kv * groups(tokens * rapt_group_size(p), tile_rows);
}

/* Exact unless the queries are ragged. */
static int64_t most_units(const rapt_problem *p, int tile_rows) {
    int64_t units = sequence_units(p, p->len_q, tile_rows);
    return p->queries.offsets ? units + (p->batch - 1) * p->heads_kv : p->batch * units;
}

/* Only latent attention is worth a second kernel. */
static bool v_may_be_in_k(const rapt_problem *p) {
    return p->dim_qk > 256 && p->dim_v < p->dim_qk;
}

static bool may_split(const config *c, const rapt_problem *p) {
    return p->splits ? p->splits > 1 : c->whole != 1;
}

static void reserve_workspace(const rapt_problem *p, int width, config *c, rapt_choice *choice) {
    size_t blocks =
        (size_t)choice->target.processors * (size_t)rapt_max(c->blocks[0], c->blocks[1]);
    if (blocks < MOST_TEAM_SIZE) blocks = MOST_TEAM_SIZE;
    if (p->splits) blocks = (size_t)(most_units(p, c->tile_rows) * useful_splits(p));
    size_t slots = may_split(c, p) ? blocks * (size_t)rapt_slots_per_block(!!p->splits) : 0;
    int rows = rapt_min(c->tile_rows, (int)p->len_q * rapt_group_size(p));
    c->parts = rapt_parts_reserve(choice, slots, rows, width);
    c->left_lengths =
        rapt_reserve(&choice->workspace, c->mixed ? (size_t)p->batch * sizeof(int32_t) : 0);
}

static rapt_status choose(const rapt_problem *p, rapt_settings *settings, rapt_choice *choice) {
    const rapt_target *target = &choice->target;
    config c = {.whole = -1};
    c.mixed = may_be_mixed(p) && !settings->family[0];
    int64_t tokens = has_long_sequences(&c, p) ? 1 : rapt_longest_queries(p);
    rapt_decode_shape shape;
    RAPT_TRY(rapt_decode_shape_for(target, p, tokens, settings, &shape));
    c.tile_rows = 16 * shape.row_warps;
    bool both = v_may_be_in_k(p) && shape.dim_v <= shape.dim_qk;
    for (int slot = ATTEND; slot <= (both ? ATTEND_V_IN_K : ATTEND); slot++) {
        rapt_decode_tiling tiling = {shape, 0};
        tiling.shape.v_in_k = slot == ATTEND_V_IN_K;
        /* Settings are for the kernel that this layout would run. */
        rapt_settings none = {0};
        bool expected = tiling.shape.v_in_k == (both && rapt_v_is_in_k(p));
        RAPT_TRY(rapt_decode_tile(target, expected ? settings : &none, &tiling));
        rapt_decode_variant(target, p, &tiling, &choice->variants[slot]);
        c.blocks[slot] = tiling.blocks;
        c.light = rapt_decode_is_light(p, &tiling);
    }
    if (!p->splits) {
        RAPT_TRY(rapt_decode_setting(settings, "team", 0, MOST_TEAM_SIZE, &c.team_size));
        RAPT_TRY(rapt_decode_setting(settings, "whole", -1, 1, &c.whole));
    }
    if (!p->splits && c.whole < 0 && p->len_k <= 2 * RAPT_DECODE_LEAST_SHARE) c.whole = 1;
    if (may_split(&c, p)) rapt_join_variant(&choice->variants[JOIN], "decode-join", JOIN_THREADS);
    reserve_workspace(p, shape.dim_v, &c, choice);
    memcpy(choice->config, &c, sizeof c);
    return RAPT_OK;
}

/* The largest that leaves no block of a team idle, and few of the card's. */
static int team_size_for(int64_t units, int64_t blocks) {
    int size = MOST_TEAM_SIZE;
    while (units % size || 20 * (blocks % size) > blocks) size--;
    return size;
}

/* Whether equal jobs keep every one of `workers` busy for as long as the others. */
static bool fills_evenly(int64_t jobs, int64_t teams, int team_size, int64_t workers) {
    int64_t rounds = groups(jobs, teams);
    int64_t blocks_each = groups(groups(jobs, rounds) * team_size, workers);
    return (double)(jobs * team_size) >= EVEN_ENOUGH * (double)(rounds * blocks_each * workers);
}

static int64_t free_processors(const rapt_choice *choice, const rapt_problem *p) {
    int64_t processors = choice->target.processors - p->reserved_sms;
    return processors < 1 ? 1 : processors;
}

/* Sets the arguments' teams and splits, and returns how many blocks they were to fill. */
static int64_t deal(const rapt_choice *choice, const config *c, int slot,
                    rapt_decode_arguments *a) {
    const rapt_problem *p = &a->problem;
    int64_t processors = free_processors(choice, p);
    int64_t blocks = processors * c->blocks[slot];
    int64_t units = sequence_units(p, rapt_is_ragged(&p->queries) ? 1 : p->len_q, c->tile_rows);
    if (p->splits) {
        a->splits = (int)useful_splits(p);
        int64_t parts = most_units(p, c->tile_rows) * a->splits;
        a->team_size = rapt_divisor_of(1);
        a->teams = (int)(parts < INT32_MAX ? parts : INT32_MAX);
        return a->teams;
    }
    /* With no second unit to start, a second block would only add parts to join. */
    int64_t keys_each = p->batch * units * seen_keys(p) / processors;
    if (c->light && p->batch * units <= processors && keys_each >= 2 * RAPT_DECODE_LEAST_SHARE)
        blocks = processors;
    int team_size = c->team_size ? c->team_size : team_size_for(units, blocks);
    a->team_size = rapt_divisor_of(team_size);
    a->teams = rapt_max((int)(blocks / team_size), 1);
    int64_t jobs = p->batch * groups(units, team_size);
    bool whole = seen_keys(p) <= 2 * RAPT_DECODE_LEAST_SHARE && !p->keys.max_length;
    bool even = fills_evenly(jobs, a->teams, team_size, c->light ? processors : blocks);
    a->splits = c->whole < 0 ? whole || (even && !a->ragged) : c->whole;
    bool one_token_each = !rapt_is_ragged(&p->queries) || p->len_q == p->batch;
    if (even && c->whole < 0 && !a->splits && one_token_each) a->even_jobs = (int)jobs;
    if (a->splits && !a->ragged) a->teams = (int)groups(jobs, groups(jobs, a->teams));
    return blocks;
}

static int attend_slot(const rapt_choice *choice, const rapt_problem *p) {
    return choice->variants[ATTEND_V_IN_K].source && rapt_v_is_in_k(p) ? ATTEND_V_IN_K : ATTEND;
}

static bool has_plain_spans(const rapt_problem *p) {
    const rapt_sequences *q = &p->queries, *k = &p->keys;
    return k->lengths && !k->offsets && !k->starts && !k->positions && !p->k_new.type &&
           !q->starts && !q->lengths && !q->length_sums && !q->positions;
}

/* On a full card the rehearsing block takes a team's place. One block more than `room` could lack
 * its slots of the workspace, or make two teams' blocks share a processor and end late. */
static void add_rehearsal(int64_t room, rapt_decode_arguments *a) {
    a->rehearses = a->guesses && a->plain_spans && a->problem.len_k > 0 && !a->splits &&
                   !a->even_jobs && a->teams > 1;
    if (a->rehearses && (int64_t)a->teams * a->team_size.value >= room) a->teams--;
}

/* All but the workspace. */
static rapt_decode_arguments arguments_of(const rapt_choice *choice, const rapt_problem *p) {
    config c = config_of(choice);
    rapt_decode_arguments a = {.problem = *p};
    a.group = rapt_divisor_of(rapt_group_size(p));
    if (p->page_table) a.page_size = rapt_divisor_of((int)p->page_size);
    a.ragged = rapt_is_ragged(&p->queries) || rapt_is_ragged(&p->keys) || p->queries.positions ||
               p->keys.positions;
    a.plain_spans = has_plain_spans(p);
    int slot = attend_slot(choice, p);
    int64_t room = deal(choice, &c, slot, &a);
    if (a.splits != 1 && !has_long_sequences(&c, p)) a.fill_blocks = rapt_side_lendable_fill(p);
    a.settled = !a.fill_blocks && rapt_side_precedes_family(p);
    /* A length that is not written yet must not be reported as a fault. */
    a.guesses = a.ragged && !a.settled && !p->faults && p->batch <= RAPT_DECODE_GUESSED;
    add_rehearsal(room, &a);
    return a;
}

static bool fills(const rapt_choice *choice, const rapt_problem *p) {
    return rapt_side_lendable_fill(p) && arguments_of(choice, p).fill_blocks;
}

static rapt_status run(const rapt_choice *choice, const rapt_problem *p, void *workspace,
                       void *stream) {
    config c = config_of(choice);
    int slot = attend_slot(choice, p);
    rapt_decode_arguments a = arguments_of(choice, p);
    char *space = workspace;
    if (has_long_sequences(&c, p)) a.left_lengths = (int32_t *)(space + c.left_lengths);
    if (a.splits != 1) a.slots = rapt_parts_in(&c.parts, workspace);
    int64_t blocks = (int64_t)a.teams * a.team_size.value;
    rapt_launch launch = {blocks + a.rehearses, 0, true, &a, sizeof a};
    RAPT_TRY(rapt_gpu_launch(choice->kernels[slot], &launch, stream));
    if (!a.slots.records) return RAPT_OK;
    rapt_join_arguments join = {*p, a.slots, a.group, a.team_size.value, a.splits, a.fill_blocks};
    return rapt_join_launch(choice->kernels[JOIN], &join, blocks, stream);
}

const rapt_family rapt_decode_family = {.name = "decode",
                                        .takes = takes,
                                        .refusal = refusal,
                                        .defers = defers,
                                        .choose = choose,
                                        .misfit = misfit,
                                        .run = run,
                                        .fills = fills,
                                        .leaves = leaves};
