#include "gpu/families/hopper/shares.h"

#define MOST_SPLITS 64

/* In steps: starting a tile, a split tile's trip through memory, and the launches that end it. */
#define TILE_COST 1.5
#define SPLIT_COST 3.0
#define LAUNCH_COST 6.0
/* The share of the time that splitting must promise to save. An idle processor is not all loss:
 * it leaves its power to the others. */
#define LEAST_GAIN 0.01
#define PART_PENALTY 0.003 /* the same for each part, since parts take workspace */
#define BULK_PENALTY 0.1   /* and for more workspace than plain fp32 sums would take */

typedef struct workload {
    double steps, tiles; /* of the longest tile, and of a unit */
    int units, section_units, processors;
    bool triangular;
    int lag_waves;
    /* A unit's floats: of dQ's sums, of one part of dK and dV, and of the sums that a kernel with a
     * tile for each query head would need. */
    double query_floats, part_floats, plain_floats;
} workload;

static int unit_count(const rapt_problem *p) {
    return backward_unit(p, (int)p->batch, 0);
}

static int section_tokens(const rapt_hopper_shares *s, const rapt_problem *p) {
    if (!s->counted && !s->batch_innermost) return 0;
    return (int)(s->section_bytes / (rapt_group_size(p) * (6 * p->dim_qk + 2 * p->dim_v)));
}

static workload workload_of(const rapt_choice *choice, const rapt_problem *p,
                            rapt_hopper_steps steps, const rapt_hopper_shares *s) {
    int tile_q = steps.tile_q;
    int64_t queries = rapt_hopper_typical_length(p, &p->queries, p->len_q);
    int64_t seen = rapt_hopper_reach(p, queries);
    ticket_schedule sections = {.section_tokens = section_tokens(s, p)};
    workload w = {(double)rapt_group_size(p) * rapt_hopper_round(seen, tile_q) / tile_q,
                  (double)rapt_padded_blocks(p, true, BACKWARD_TILE_K) / (double)p->batch,
                  unit_count(p),
                  section_units(&sections, unit_count(p), (int)queries),
                  rapt_usable_processors(choice, p),
                  .triangular = rapt_work_differs(p) && seen == queries};
    double d_q_floats = (double)queries * rapt_group_size(p) * (double)p->dim_qk;
    w.query_floats = steps.sums_queries ? d_q_floats : 0.0;
    w.part_floats = w.tiles * BACKWARD_TILE_K * (double)(p->dim_qk + p->dim_v);
    w.plain_floats = d_q_floats + (rapt_group_size(p) > 1 ? w.part_floats : 0.0);
    return w;
}

static double larger(double a, double b) {
    return a > b ? a : b;
}

/* When the last tile of `units` ends, if they follow `before` steps on every processor. */
static double end_of(const workload *w, double before, int units, int splits, double *busy) {
    double overhead = TILE_COST + (splits > 1 ? SPLIT_COST : 0.0);
    double longest = w->steps / splits + overhead;
    double waves = w->tiles * splits / w->processors; /* of one unit */
    double each = waves * (w->triangular ? w->steps / splits / 2 + overhead : longest);
    *busy = before + units * each;
    if (!units) return before;
    if (!w->triangular) {
        int64_t whole_waves = (int64_t)(units * waves + 0.999);
        return before > 0.0 ? *busy + longest / 2 : (double)whole_waves * longest;
    }
    /* The last section's longest tile starts while a third of each running tile is left. */
    double start = *busy - rapt_min(w->section_units, units) * each - longest / 3;
    return larger(larger(start, 0.0) + longest, *busy + longest / 16);
}

static double time_with(const workload *w, int splits, int split_units) {
    double busy;
    double whole = end_of(w, 0.0, w->units - split_units, 1, &busy);
    return larger(whole, end_of(w, busy, split_units, splits, &busy));
}

/* A lag of a section keeps the tickets in order, and some waves more spare the waiting. Tiles that
 * are cut short end soon after they start, and need half as many. */
static int lag_of(const workload *w, int splits, int split_units) {
    if (!w->lag_waves) return 0;
    int parts = split_units == w->units ? splits : 1;
    int waves = parts > 2 ? rapt_ceil_div(w->lag_waves, 2) : w->lag_waves;
    int lag = w->section_units + rapt_ceil_div(waves * w->processors, (int)w->tiles * parts);
    return lag < w->units ? lag : 0;
}

int rapt_hopper_summed_units(int lag, int units) {
    return lag && lag <= units / 2 ? 2 * lag : units;
}

static bool is_bulky(const workload *w, int splits, int split_units) {
    int summed = rapt_hopper_summed_units(lag_of(w, splits, split_units), w->units);
    return summed * w->query_floats + w->part_floats * splits * split_units >
           w->units * w->plain_floats;
}

/* Splitting the last tiles evens out the processors' loads. */
static void choose_splits(const workload *w, bool partly, int most, rapt_hopper_shares *s) {
    double least = (1.0 - LEAST_GAIN) * time_with(w, 1, 0) - LAUNCH_COST;
    s->splits = 1;
    s->split_units = w->units;
    for (int splits = 2; splits <= most && splits <= w->steps; splits++) {
        for (int units = w->units; units > 0; units = partly ? (int)(0.75 * units) : 0) {
            double time = time_with(w, splits, units) * (1.0 + PART_PENALTY * splits);
            if (is_bulky(w, splits, units)) time *= 1.0 + BULK_PENALTY;
            if (time >= least) continue;
            least = time;
            s->splits = splits;
            s->split_units = units;
        }
    }
}

rapt_hopper_shares rapt_hopper_choose_shares(const rapt_choice *choice, const rapt_problem *p,
                                             rapt_hopper_steps steps, rapt_settings *settings,
                                             rapt_status *status) {
    bool ordered = steps.ordered;
    rapt_hopper_shares s = {.batch_innermost = rapt_shares_bias(p)};
    s.counted = rapt_ranged_setting(settings, "counted", ordered || rapt_work_differs(p), ordered,
                                    1, status);
    s.section_bytes = rapt_ranged_setting(settings, "section_mb", 10, 0, 1024, status) << 20;
    workload w = workload_of(choice, p, steps, &s);

    bool in_order = !s.batch_innermost && !rapt_is_ragged(&p->keys);
    bool can_tidy =
        p->d_q.type == p->q.type && !ordered && in_order && !rapt_is_ragged(&p->queries);
    w.lag_waves = rapt_ranged_setting(settings, "lag_waves", 2 * can_tidy, 0, 8 * can_tidy, status);

    /* The parts would take workspace for each sequence. */
    int most_splits = rapt_is_swarm(p) ? 1 : MOST_SPLITS;
    choose_splits(&w, in_order && !steps.beside, most_splits, &s);
    s.splits = rapt_ranged_setting(settings, "query_splits", s.splits, 1, most_splits, status);
    int split_units = rapt_ranged_setting(settings, "split_units", s.split_units,
                                          in_order ? 1 : w.units, INT32_MAX, status);
    s.split_units = s.splits > 1 ? rapt_min(split_units, w.units) : 0;

    s.lag = lag_of(&w, s.splits, s.split_units);
    s.section_units = w.section_units;
    bool banded = 2 * rapt_hopper_reach(p, p->len_q) <= p->len_q;
    s.heads_outermost = rapt_ranged_setting(settings, "heads_outermost", banded && s.splits == 1, 0,
                                            s.splits == 1, status);
    return s;
}

/* Tiles take their first keys first: those see the most queries, and in order they must lead. */
ticket_schedule rapt_hopper_backward_schedule(const rapt_hopper_shares *shares,
                                              const rapt_problem *p, uint32_t *counter) {
    int units = unit_count(p);
    ticket_schedule s = {
        .units = (int)p->heads_kv,
        .splits = shares->splits,
        .whole_units = shares->splits > 1 ? rapt_max(units - shares->split_units, 0) : 0,
        .block_tokens = BACKWARD_TILE_K,
        .section_tokens = section_tokens(shares, p),
        .batch_innermost = shares->batch_innermost,
    };
    if (shares->counted || shares->lag || s.whole_units) s.counter = counter;
    if (shares->lag && s.section_tokens / p->len_q > shares->section_units) {
        s.section_tokens = shares->section_units * (int)p->len_q;
    }
    int64_t unsplit = (int64_t)s.whole_units * rapt_ceil_div((int)p->len_k, BACKWARD_TILE_K);
    int64_t tiles = rapt_padded_blocks(p, true, BACKWARD_TILE_K) * p->heads_kv;
    s.tickets = (int)(unsplit + (tiles - unsplit) * s.splits);
    return s;
}
