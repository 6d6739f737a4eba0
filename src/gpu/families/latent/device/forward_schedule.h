/* Deals forward's tiles out along a line of jobs (side/device/line.h). Costs count steps. */
#ifndef RAPT_LATENT_FORWARD_SCHEDULE_H
#define RAPT_LATENT_FORWARD_SCHEDULE_H

#include "gpu/families/latent/device/planner.h"
#include "gpu/side/device/line.h"

/* Starting and finishing a tile. */
#define TILE_COST 2

/* A smaller share saves less than it costs to join. */
#define LEAST_SHARE 4

/* Of writing parts of so many rows, and joining them. */
#define JOIN_COST(rows) (2 + (rows) / 6)

typedef struct sequence {
    int jobs, job_cost;
} sequence;

/* With lists, each query has tiles of its own. */
RAPT_INLINE int tiles_of_query(const latent_inputs *in) {
    return rapt_ceil_div(in->heads.value, LATENT_ROWS);
}

/* Every job of a sequence is taken to cost as much as its middle query. */
RAPT_INLINE sequence sequence_of(const latent_forward_arguments *a, const rapt_band *band) {
    int tiles = LISTS ? band->rows * tiles_of_query(&a->in)
                      : rapt_ceil_div(band->rows * a->in.heads.value, LATENT_ROWS);
    int steps = steps_over(rapt_band_row(band, band->rows / 2));
    if (LISTS) steps = rapt_min(steps, rapt_ceil_div(rapt_list_places(&a->in.p), LATENT_ROWS));
    return sequence{rapt_quotient(tiles + a->team_size.value - 1, a->team_size),
                    TILE_COST + rapt_max(steps, 1)};
}

/* All threads take part. Equal jobs stay whole, unless cutting them gains more than it costs. */
RAPT_INLINE cursor find_stretch(const latent_forward_arguments *a, int threads) {
    rapt_interval own = own_sequences(&a->in.p, threads);
    int own_usual = 0, *first_cost = (int *)rapt_shared(AT.cursor);
    int64_t cost = 0, total;
    RAPT_NO_UNROLL
    for (int b = own.begin; b < own.end; b++) {
        latent_record record;
        describe_sequence(&a->in.p, b, &record);
        sequence s = sequence_of(a, &record.band);
        cost += (int64_t)s.jobs * s.job_cost;
        own_usual = own_usual && s.job_cost != own_usual ? -1 : s.job_cost;
    }
    if (rapt_thread() == 0) *first_cost = rapt_max(own_usual, 1);
    int64_t before = sum_before(cost, threads, &total);
    int usual = *first_cost;
    bool differs = own_usual && own_usual != usual;
    int64_t share = wide_quotient(total + a->teams - 1, a->teams);
    if (share < LEAST_SHARE) share = LEAST_SHARE;
    int64_t whole = wide_quotient(share + usual - 1, usual) * usual;
    if (!__syncthreads_or(differs) && whole <= share + JOIN_COST(a->slots.rows)) share = whole;
    int64_t begin = share * rapt_quotient(rapt_block(), a->team_size);
    cursor c = {0, begin, total - begin < share ? total - begin : share, share};
    return locate(c, own.begin, before, cost);
}

/* A sequence's jobs are dealt like cards among the stretches that it spans. Each then has long ones
 * and short ones, and those that run at the same time are neighbours, with many keys in common. */
RAPT_INLINE int dealt_job(int job, int jobs, int64_t cost, int64_t share) {
    int64_t spanned = wide_quotient(cost + share - 1, share);
    uint32_t hands = spanned < jobs ? (int)spanned : jobs;
    uint32_t each = jobs / hands, larger = jobs % hands, in_larger = larger * (each + 1);
    if (job < in_larger) return job % (each + 1) * hands + job / (each + 1);
    return (job - in_larger) % each * hands + larger + (job - in_larger) / each;
}

/* Moves the cursor over one job, or past a sequence that has no more. Returns whether this block
 * has a tile in it. All lanes write the same record. This warp has few registers, so it keeps
 * nothing that it can read back from there. */
RAPT_INLINE bool next_tile(const latent_forward_arguments *a, cursor *kept, latent_record *record) {
    const latent_inputs *in = &a->in;
    rapt_warp_barrier();
    describe_sequence(&in->p, kept->b, record);
    rapt_warp_barrier();
    sequence s = sequence_of(a, &record->band);
    int64_t cost = (int64_t)s.jobs * s.job_cost;
    cursor c = *kept;
    bool has_job = c.into < cost;
    rapt_part part;
    job_stretch taken = take_job(&c, s.job_cost, &part);
    if (!has_job) c = *kept;
    pass_if_done(&c, cost);
    rapt_warp_barrier();
    *kept = c;
    if (!has_job) return false;
    record->part.part = part.part;
    record->part.parts = part.parts;

    int tile = dealt_job(taken.job, s.jobs, cost, c.share) * a->team_size.value +
               rapt_remainder(rapt_block(), a->team_size);
    int index = LISTS ? (uint32_t)tile / tiles_of_query(in) : 0;
    int tokens = LISTS ? rapt_min(index + 1, record->band.rows) : record->band.rows;
    int first_row = index * in->heads.value + (tile - index * tiles_of_query(in)) * LATENT_ROWS;
    int rows = rapt_min(tokens * in->heads.value - first_row, LATENT_ROWS);
    if (rows <= 0) return false;
    record->part.unit.first_row = first_row;
    record->part.unit.rows = rows;
    record->entry = rapt_cache_entry(&in->p, record->part.unit.b);
    rapt_warp_barrier();

    rapt_interval places = all_places(in, record);
    int64_t steps = steps_over(places);
    int span = s.job_cost - TILE_COST;
    int first = (int)wide_quotient(steps * rapt_max(taken.from - TILE_COST, 0), span);
    int end = (int)wide_quotient(steps * rapt_max(taken.to - TILE_COST, 0), span);
    record->places = rapt_interval{places.begin + first * LATENT_ROWS,
                                   rapt_min(places.end, places.begin + end * LATENT_ROWS)};
    /* A tile that sees nothing takes a step with no keys, and so writes zeros. */
    record->steps = rapt_max(end - first, 1);
    return true;
}

RAPT_INLINE void plan_tiles(const latent_forward_arguments *a, cursor *kept) {
    for (int tile = 0, count = 0;; tile++) {
        latent_record *record = claim_record(tile);
        bool found = false;
        while (!found && kept->left > 0 && kept->b < a->in.p.batch)
            found = next_tile(a, kept, record);
        if (!found) record->steps = 0;
        announce_record(tile);
        if (!found) return;
        count = plan_steps(&a->in, record, count);
    }
}

#endif
