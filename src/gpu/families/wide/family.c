/* The wide family: Hopper's backward pass at head dims above 256. There q, k, v and d_out do not
 * fit on chip together, but a score costs so much that storing it is cheap. So it takes a bounded
 * piece of the problem at a time (device/arguments.h): one kernel writes the piece's P and dS to
 * the workspace, and another multiplies them into the gradients. */
#include "gpu/families/wide/device/arguments.h"
#include "gpu/persistent/planning.h"

#include <string.h>

enum { PREPARE, SCORES, PRODUCTS };
enum { KEPT_TILE_BYTES = WIDE_PLANES * WIDE_TILE * WIDE_TILE * 2, USUAL_TILES = 2048 };

typedef struct config {
    int tiles;         /* of P and dS that the workspace holds */
    int rows, columns; /* of a piece of a unit that has more */
    int width;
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

static int tiles_of(int64_t tokens) {
    return rapt_ceil_div((int)tokens, WIDE_TILE);
}

/* The portable kernels win if our tiles would be mostly padding, or our pieces mostly hidden. */
static bool defers(const rapt_target *target, const rapt_problem *p, rapt_pass pass) {
    enum { HOPPER_DIM = 256, NARROW_BAND = 256, LONG_SEQUENCE = 4096 };
    (void)target, (void)pass;
    if (p->dim_qk <= HOPPER_DIM && p->dim_v <= HOPPER_DIM) return true;
    bool narrow =
        p->window_left + p->window_right < NARROW_BAND || (p->chunk && p->chunk <= NARROW_BAND);
    int64_t padded = (int64_t)tiles_of(p->len_q) * tiles_of(p->len_k) * WIDE_TILE * WIDE_TILE;
    return 4 * p->len_q * p->len_k < padded || (narrow && p->len_k > LONG_SEQUENCE);
}

static wide_piece whole_of(const rapt_problem *p) {
    return (wide_piece){.units = (int)(p->batch * p->heads_kv),
                        .rows = tiles_of(p->len_q) * rapt_group_size(p),
                        .columns = tiles_of(p->len_k)};
}

/* The size of the fewest equal shares of `count` that are no larger than `most`. */
static int even_share(int count, int most) {
    return rapt_ceil_div(count, rapt_ceil_div(count, most));
}

/* Pieces are near to square, since each one moves the sums along both of its sides. */
static void cut_units(wide_piece whole, config *c) {
    int side = 1;
    while ((side + 1) * (side + 1) <= c->tiles) side++;
    c->columns = even_share(whole.columns, rapt_max(side, c->tiles / whole.rows));
    c->rows = even_share(whole.rows, c->tiles / c->columns);
}

/* A run may be smaller than its plan, and then a piece may hold more units. */
static wide_piece largest_piece(wide_piece whole, const config *c) {
    int fitting = c->tiles / whole.rows / whole.columns;
    if (!fitting) return (wide_piece){.units = 1, .rows = c->rows, .columns = c->columns};
    whole.units = even_share(whole.units, fitting);
    return whole;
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
    wide_piece whole = whole_of(p);
    cut_units(whole, c);
    wide_piece piece = largest_piece(whole, c);
    c->tiles = piece.units * piece.rows * piece.columns;
    c->counters = rapt_reserve(workspace, 2 * sizeof(uint32_t));
    c->deltas = rapt_reserve(workspace, sizeof(float) * (size_t)(p->batch * p->heads_q * p->len_q));
    c->kept = rapt_reserve(workspace, (size_t)c->tiles * KEPT_TILE_BYTES);
    for (int i = 0; i < WIDE_GRADIENTS; i++) {
        bool is_cut = i == WIDE_D_Q ? c->columns < whole.columns : c->rows < whole.rows;
        size_t lines = !is_cut ? 0 : i == WIDE_D_Q ? c->rows : whole.columns;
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
    c->tiles = rapt_ranged_setting(settings, "piece_tiles", USUAL_TILES, 1, 1 << 16, &status);
    RAPT_TRY(status);
    reserve(p, c, &choice->workspace);

    rapt_variant *v = &choice->variants[PREPARE];
    rapt_start_specific(v, "gpu/families/wide/device/prepare.cu", "wide_prepare",
                        32 * WIDE_PREPARE_ROWS);
    rapt_define_type(v, "TYPE", NULL, p->q.type, RAPT_ABSENT);
    rapt_define_type(v, "OUT_TYPE", NULL, p->out.type, p->q.type);

    v = &choice->variants[SCORES];
    rapt_start_specific(v, "gpu/families/wide/device/scores.cu", "wide_scores", WIDE_THREADS);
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
    const rapt_view kept = {&planes, (int64_t)WIDE_PLANES * c->tiles, WIDE_TILE,
                            WIDE_TILE / WIDE_STEP, WIDE_STEP};
    const rapt_view q = rapt_query_view(p, &p->q, p->dim_qk),
                    k = rapt_key_view(p, &p->k, p->dim_qk);
    const rapt_view d_out = rapt_query_view(p, &p->d_out, p->dim_v);
#define BOXES(view, tokens, to)                                                                    \
    { view, tokens, true, &(to).map, &(to).axes }
    const rapt_map_boxes maps[] = {
        BOXES(q, WIDE_TILE, s->q),
        BOXES(k, WIDE_TILE, s->k),
        BOXES(d_out, WIDE_TILE, s->d_out),
        BOXES(rapt_key_view(p, &p->v, p->dim_v), WIDE_TILE, s->v),
        BOXES(kept, WIDE_WARP_ROWS, s->kept),
        BOXES(k, WIDE_STEP, m->factors[WIDE_D_Q]),
        BOXES(q, WIDE_STEP, m->factors[WIDE_D_K]),
        BOXES(d_out, WIDE_STEP, m->factors[WIDE_D_V]),
        BOXES(kept, WIDE_STEP, m->kept),
    };
#undef BOXES
    return rapt_maps_make(maps, sizeof maps / sizeof *maps);
}

/* Whether the host can tell that a piece has no work. The first along a line may have zeros to
 * write. */
static bool is_idle(const rapt_problem *p, wide_piece piece) {
    if (!piece.first_row || !piece.first_column ||
        rapt_features_of(p) &
            (RAPT_FEATURE(STARTS) | RAPT_FEATURE(LENGTHS) | RAPT_FEATURE(POSITIONS))) {
        return false;
    }
    rapt_band band = rapt_band_of(p, rapt_query_span(p, 0), rapt_key_span(p, 0));
    int first = piece.first_row / rapt_group_size(p);
    int end = rapt_ceil_div(piece.first_row + piece.rows, rapt_group_size(p));
    rapt_interval met =
        rapt_band_tiles(&band, first * WIDE_TILE, (end - first) * WIDE_TILE, WIDE_TILE);
    return !rapt_interval_meets(met, piece.first_column, piece.columns);
}

static rapt_status run_piece(const rapt_choice *choice, wide_piece piece, wide_scores_arguments *s,
                             wide_products_arguments *m, void *stream) {
    const config *c = (const config *)choice->config;
    int processors = rapt_usable_processors(choice, &s->p);
    int unit_products = rapt_max(piece.rows, piece.columns) * all_parts(&s->p, c->width);
    s->work.piece = m->work.piece = piece;
    s->work.schedule.tickets = piece.units * piece.rows * piece.columns;
    m->work.schedule.tickets = piece.units * unit_products;
    rapt_launch scores = {rapt_min(processors, s->work.schedule.tickets), 0, true, s, sizeof *s};
    rapt_launch products = {rapt_min(processors, m->work.schedule.tickets), 0, true, m, sizeof *m};
    RAPT_TRY(rapt_gpu_launch(choice->kernels[SCORES], &scores, stream));
    return rapt_gpu_launch(choice->kernels[PRODUCTS], &products, stream);
}

static rapt_status run(const rapt_choice *choice, const rapt_problem *p, void *workspace,
                       void *stream) {
    const config *c = (const config *)choice->config;
    char *base = workspace;
    uint32_t *counters = (uint32_t *)(base + c->counters);
    wide_prepare_arguments first = {*p, (float *)(base + c->deltas), counters};
    wide_scores_arguments s = {.work = {.schedule.counter = counters, .next_counter = counters + 1},
                               .deltas = first.deltas,
                               .p = *p};
    wide_products_arguments m = {
        .work = {.schedule.counter = counters + 1, .next_counter = counters}, .p = *p};
    for (int i = 0; i < WIDE_GRADIENTS; i++) {
        m.parts[i] = parts_of(p, i, c->width);
        m.sums[i] = (float *)(base + c->sums[i]);
    }
    RAPT_TRY(make_maps(c, p, base, &s, &m));
    rapt_launch prepare = {
        rapt_ceil_div((int)(p->batch * p->heads_q * p->len_q), WIDE_PREPARE_ROWS), 0, true, &first,
        sizeof first};
    RAPT_TRY(rapt_gpu_launch(choice->kernels[PREPARE], &prepare, stream));

    const wide_piece whole = whole_of(p), most = largest_piece(whole, c);
    for (int unit = 0; unit < whole.units; unit += most.units) {
        for (int row = 0; row < whole.rows; row += most.rows) {
            for (int column = 0; column < whole.columns; column += most.columns) {
                wide_piece piece = {unit,   rapt_min(most.units, whole.units - unit),
                                    row,    rapt_min(most.rows, whole.rows - row),
                                    column, rapt_min(most.columns, whole.columns - column)};
                if (!is_idle(p, piece)) RAPT_TRY(run_piece(choice, piece, &s, &m, stream));
            }
        }
    }
    return RAPT_OK;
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
