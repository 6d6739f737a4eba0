/* The wide family: Hopper's backward pass at head dims above 192. There q, k, v and d_out
 * hardly fit on chip together, but a score costs so much that storing it is cheap. So it takes a
 * bounded piece of the problem at a time (pieces.h): one kernel writes the piece's P and dS to the
 * workspace, and another multiplies them into the gradients. */
#include "gpu/families/wide/pieces.h"
#include "gpu/persistent/planning.h"

#include <string.h>

enum { PREPARE, SCORES, PRODUCTS };
enum { KEPT_TILE_BYTES = WIDE_PLANES * WIDE_TILE * WIDE_TILE * 2, USUAL_TILES = 2112 };

/* While a piece's products run, the scores of the one before or after it do. */
enum { OVERLAPPED_BUFFERS = 3 };

typedef struct config {
    wide_cut cut;
    int buffers; /* that each hold a piece's P and dS */
    int width;
    bool held;
    size_t counters, deltas, kept, sums[WIDE_GRADIENTS]; /* in the workspace */
} config;
_Static_assert(sizeof(config) <= sizeof((rapt_choice){0}.config), "the choice holds the config");

static rapt_features takes(const rapt_target *target, rapt_pass pass) {
    if (strcmp(target->arch, "sm_90") != 0 || pass != RAPT_BACKWARD) return 0;
    return (RAPT_EXTENT_FEATURES & ~RAPT_FEATURE(OFFSETS)) | RAPT_HOOK_FEATURES |
           RAPT_FEATURE(BIAS) | RAPT_FEATURE(SINKS) | RAPT_FEATURE(WIDE_OUT) |
           RAPT_FEATURE(DETERMINISTIC) | RAPT_FEATURE(D_LSE);
}

static const char *refusal(const rapt_target *target, const rapt_problem *p, rapt_pass pass) {
    (void)target;
    if (p->dim_qk % 8 || p->dim_v % 8) return "head dims must be multiples of 16 bytes";
    if (!p->d_q.type && !p->d_k.type && !p->d_v.type) return "it needs d_q, d_k or d_v";
    if ((double)p->batch * (double)p->heads_q * (double)p->len_q > 1 << 30)
        return "there are too many queries to number";
    return rapt_persistent_misfit(p, pass);
}

static bool holds_rows(const rapt_problem *p) {
    return p->dim_qk <= WIDE_HELD_DIM && p->dim_v <= WIDE_HELD_DIM;
}

/* Whether the tiles would be less than `eighths` full of scores. */
static bool is_mostly_padding(const rapt_problem *p, int eighths) {
    int64_t tiles = (int64_t)rapt_wide_tiles_of(p->len_q) * rapt_wide_tiles_of(p->len_k);
    return 8 * p->len_q * p->len_k < eighths * tiles * WIDE_TILE * WIDE_TILE;
}

/* The Hopper family adds to dQ once for each tile, which at its widest heads costs more than
 * storing the scores. But one block sums a whole line of a piece, so a long line leaves processors
 * idle, and so do the uneven pieces of a causal unit that is cut. */
static bool beats_hopper(const rapt_problem *p) {
    enum { NARROWER_DIM = 192, LONGEST_LINE = 64 };
    if (p->dim_qk <= NARROWER_DIM || p->dim_v <= NARROWER_DIM || is_mostly_padding(p, 6) ||
        p->len_k <= WIDE_TILE || !rapt_wide_has_one_band(p) || p->window_left < RAPT_UNBOUNDED ||
        p->chunk) {
        return false;
    }
    const wide_piece whole = rapt_wide_whole(p);
    const wide_piece most = rapt_wide_largest_piece(p, rapt_wide_cut(p, USUAL_TILES));
    bool is_cut = most.rows < whole.rows || most.columns < whole.columns;
    bool is_uneven = is_cut && p->window_right < RAPT_UNBOUNDED;
    /* Ordering its additions costs the Hopper family more than uneven pieces cost this one. */
    return rapt_max(most.rows, most.columns) <= LONGEST_LINE &&
           (!is_uneven || p->flags & RAPT_DETERMINISTIC);
}

/* The portable kernels win if our tiles would be mostly padding, or our pieces mostly hidden. */
static bool defers(const rapt_target *target, const rapt_problem *p, rapt_pass pass) {
    enum { NARROW_BAND = 256, LONG_SEQUENCE = 4096 };
    (void)target;
    (void)pass;
    if (holds_rows(p)) return !beats_hopper(p);
    bool narrow =
        p->window_left + p->window_right < NARROW_BAND || (p->chunk && p->chunk <= NARROW_BAND);
    return is_mostly_padding(p, 2) || (narrow && p->len_k > LONG_SEQUENCE);
}

static int parts_of(const rapt_problem *p, int gradient, int width) {
    const rapt_tensor *wanted[] = {&p->d_q, &p->d_k, &p->d_v};
    int64_t dim = gradient == WIDE_D_V ? p->dim_v : p->dim_qk;
    return wanted[gradient]->type ? rapt_ceil_div((int)dim, width) : 0;
}

static int all_parts(const rapt_problem *p, int width) {
    return parts_of(p, WIDE_D_Q, width) + parts_of(p, WIDE_D_K, width) +
           parts_of(p, WIDE_D_V, width);
}

static void reserve(const rapt_problem *p, config *c, size_t *workspace) {
    const wide_piece whole = rapt_wide_whole(p), most = rapt_wide_largest_piece(p, c->cut);
    bool is_one =
        most.units == whole.units && most.rows == whole.rows && most.columns == whole.columns;
    c->buffers = is_one ? 1 : OVERLAPPED_BUFFERS;
    c->counters = rapt_reserve(workspace, 2 * sizeof(uint32_t));
    c->deltas = rapt_reserve(workspace, sizeof(float) * (size_t)(p->batch * p->heads_q * p->len_q));
    c->kept = rapt_reserve(workspace, (size_t)c->buffers * (size_t)c->cut.tiles * KEPT_TILE_BYTES);
    for (int i = 0; i < WIDE_GRADIENTS; i++) {
        bool is_cut = i == WIDE_D_Q ? most.columns < whole.columns : most.rows < whole.rows;
        size_t lines = !is_cut ? 0 : i == WIDE_D_Q ? most.rows : whole.columns;
        c->sums[i] = rapt_reserve(workspace, lines * WIDE_TILE * sizeof(float) *
                                                 (size_t)(parts_of(p, i, c->width) * c->width));
    }
}

/* Gives a kernel as many stages as fit beside its staging, unless `setting` asks for fewer. */
static rapt_status define_stages(rapt_variant *v, const rapt_target *target,
                                 rapt_settings *settings, const char *setting, int width,
                                 int staging_bytes) {
    rapt_status status = RAPT_OK;
    int fixed = WIDE_CONTROL_BYTES + staging_bytes;
    int most = rapt_min((target->shared_bytes - fixed) / wide_stage_bytes(width), WIDE_MOST_STAGES);
    int stages = rapt_ranged_setting(settings, setting, most, 2, most, &status);
    rapt_define_number(v, "STAGES", "_s", stages);
    v->shared_bytes = fixed + stages * wide_stage_bytes(width);
    return status;
}

static rapt_status choose(const rapt_problem *p, rapt_settings *settings, rapt_choice *choice) {
    config *c = (config *)choice->config;
    rapt_status status = RAPT_OK;
    int panels = 3 * all_parts(p, 3 * WIDE_STEP) < 4 * all_parts(p, 4 * WIDE_STEP) ? 3 : 4;
    c->width = WIDE_STEP * rapt_ranged_setting(settings, "panels", panels, 2, 4, &status);
    int tiles = rapt_ranged_setting(settings, "piece_tiles", USUAL_TILES, 1, 1 << 16, &status);
    c->held = rapt_ranged_setting(settings, "hold", holds_rows(p), 0, holds_rows(p), &status);
    RAPT_TRY(status);
    c->cut = rapt_wide_cut(p, tiles);
    reserve(p, c, &choice->workspace);

    rapt_variant *v = &choice->variants[PREPARE];
    rapt_start_specific(v, "gpu/families/wide/device/prepare.cu", "wide_prepare",
                        4 * WIDE_PREPARE_ROWS);
    rapt_define_type(v, "TYPE", NULL, p->q.type, RAPT_ABSENT);
    rapt_define_type(v, "OUT_TYPE", NULL, p->out.type, p->q.type);
    rapt_define_number(v, "DIM_V", "_v", 256 * rapt_ceil_div((int)p->dim_v, 256));

    v = &choice->variants[SCORES];
    if (c->held) {
        rapt_start_specific(v, "gpu/families/wide/device/held_scores.cu", "wide_held_scores",
                            WIDE_THREADS);
    } else {
        rapt_start_specific(v, "gpu/families/wide/device/scores.cu", "wide_scores", WIDE_THREADS);
    }
    rapt_define_scores(v, p, offsetof(wide_scores_arguments, p));
    RAPT_TRY(
        define_stages(v, &choice->target, settings, "score_stages", WIDE_TILE, WIDE_STAGING_BYTES));

    v = &choice->variants[PRODUCTS];
    rapt_start_specific(v, "gpu/families/wide/device/products.cu", "wide_products", WIDE_THREADS);
    rapt_define_type(v, "TYPE", NULL, p->q.type, RAPT_ABSENT);
    rapt_define_number(v, "DIM", "_d", c->width);
    return define_stages(v, &choice->target, settings, "stages", c->width, 0);
}

static const char *misfit(const rapt_choice *choice, const rapt_problem *p) {
    return rapt_persistent_misfit(p, choice->pass);
}

/* To the map of P and dS, an entry is a plane of a tile and a head is one of its panels. */
static rapt_status make_maps(const config *c, const rapt_problem *p, char *workspace,
                             wide_scores_arguments *s, wide_products_arguments *m) {
    const rapt_tensor planes = {
        .data = workspace + c->kept,
        .type = p->q.type,
        .stride = {(int64_t)WIDE_TILE * WIDE_TILE, WIDE_STEP, (int64_t)WIDE_TILE * WIDE_STEP, 1}};
    const rapt_view kept = {&planes, (int64_t)WIDE_PLANES * c->buffers * c->cut.tiles, WIDE_TILE,
                            WIDE_TILE / WIDE_STEP, WIDE_STEP};
    const rapt_view q = rapt_query_view(p, &p->q, p->dim_qk),
                    k = rapt_key_view(p, &p->k, p->dim_qk);
    const rapt_view d_out = rapt_query_view(p, &p->d_out, p->dim_v);
    const int keys = c->held ? WIDE_STEP : WIDE_TILE;
#define BOXES(view, tokens, to)                                                                    \
    { view, tokens, true, &(to).map, &(to).axes }
    const rapt_map_boxes maps[] = {
        BOXES(q, WIDE_TILE, s->q),
        BOXES(k, keys, s->k),
        BOXES(d_out, WIDE_TILE, s->d_out),
        BOXES(rapt_key_view(p, &p->v, p->dim_v), keys, s->v),
        BOXES(kept, WIDE_WARP_ROWS, s->kept),
        BOXES(k, WIDE_STEP, m->factors[WIDE_D_Q]),
        BOXES(q, WIDE_STEP, m->factors[WIDE_D_K]),
        BOXES(d_out, WIDE_STEP, m->factors[WIDE_D_V]),
        BOXES(kept, WIDE_STEP, m->kept),
    };
#undef BOXES
    return rapt_maps_make(maps, sizeof maps / sizeof *maps);
}

typedef struct launcher {
    const rapt_choice *choice;
    void *stream;
    uint32_t *counters;
    int launches;
    wide_scores_arguments scores;
    wide_products_arguments products;
} launcher;

static rapt_status launch(launcher *l, int slot, wide_piece piece, bool beside) {
    const rapt_problem *p = &l->scores.p;
    int parts = all_parts(p, ((const config *)l->choice->config)->width);
    int unit_tickets =
        slot == SCORES ? piece.rows * piece.columns : rapt_max(piece.rows, piece.columns) * parts;
    int turn = l->launches++ % 2, tickets = piece.units * unit_tickets;
    l->scores.work = l->products.work = (wide_work){
        piece, {.counter = l->counters + turn, .tickets = tickets}, l->counters + !turn, beside};
    rapt_launch how = {rapt_min(rapt_usable_processors(l->choice, p), tickets), 0, true,
                       slot == SCORES ? (const void *)&l->scores : &l->products,
                       slot == SCORES ? sizeof l->scores : sizeof l->products};
    return rapt_gpu_launch(l->choice->kernels[slot], &how, l->stream);
}

/* With several buffers, a piece's products are launched after the next piece's scores. No launch
 * then needs the one before it, and it takes the processors that that one leaves. */
static rapt_status launch_pieces(launcher *l, const config *c, const rapt_problem *p) {
    const wide_piece most = rapt_wide_largest_piece(p, c->cut);
    const bool overlaps = c->buffers > 1;
    wide_piece piece = most, behind;
    int count = 0;
    do {
        piece.first_tile = count % c->buffers * c->cut.tiles;
        RAPT_TRY(launch(l, SCORES, piece, overlaps && count));
        if (overlaps && count) RAPT_TRY(launch(l, PRODUCTS, behind, true));
        if (!overlaps) RAPT_TRY(launch(l, PRODUCTS, piece, false));
        behind = piece;
        count++;
    } while (rapt_wide_next_piece(p, most, &piece));
    bool resumes = behind.first_row || behind.first_column;
    return overlaps ? launch(l, PRODUCTS, behind, count > 1 && !resumes) : RAPT_OK;
}

static rapt_status run(const rapt_choice *choice, const rapt_problem *p, void *workspace,
                       void *stream) {
    const config *c = (const config *)choice->config;
    char *base = workspace;
    wide_prepare_arguments first = {*p, (float *)(base + c->deltas),
                                    (uint32_t *)(base + c->counters)};
    launcher l = {choice, stream, first.next_counter, .scores = {.deltas = first.deltas, .p = *p},
                  .products.p = *p};
    for (int i = 0; i < WIDE_GRADIENTS; i++) {
        l.products.parts[i] = parts_of(p, i, c->width);
        l.products.sums[i] = (float *)(base + c->sums[i]);
    }
    RAPT_TRY(make_maps(c, p, base, &l.scores, &l.products));
    rapt_launch prepare = {
        rapt_ceil_div((int)(p->batch * p->heads_q * p->len_q), WIDE_PREPARE_ROWS), 0, true, &first,
        sizeof first};
    RAPT_TRY(rapt_gpu_launch(choice->kernels[PREPARE], &prepare, stream));
    return launch_pieces(&l, c, p);
}

const rapt_family rapt_wide_family = {.name = "wide",
                                      .optional = true,
                                      .few_variants = true,
                                      .takes = takes,
                                      .refusal = refusal,
                                      .defers = defers,
                                      .choose = choose,
                                      .misfit = misfit,
                                      .run = run};
