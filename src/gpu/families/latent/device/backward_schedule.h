/* Backward's tiles, which the blocks take in rotation. A tile is some heads of one query. */
#ifndef RAPT_LATENT_BACKWARD_SCHEDULE_H
#define RAPT_LATENT_BACKWARD_SCHEDULE_H

#include "gpu/families/latent/device/backward_arguments.h"
#include "gpu/families/latent/device/planner.h"

/* A record's part is its slice of the columns. Returns false for a token in no sequence. */
RAPT_INLINE bool describe_tile(const latent_backward_arguments *a, uint32_t ticket, int head_tiles,
                               latent_record *record) {
    const rapt_problem *p = &a->in.p;
    uint32_t groups = (uint32_t)a->head_tiles / head_tiles, query = ticket / groups;
    uint32_t flat = a->first_token + query % a->tokens;
    int token = flat % (uint32_t)p->len_q, first_head = ticket % groups * head_tiles * LATENT_ROWS;
    int b = rapt_sequence_near(p, &p->queries, flat / (uint32_t)p->len_q, token);
    /* This warp has few registers, so the token and the head wait in the record. */
    rapt_unit *unit = &record->part.unit;
    record->part.part = query / a->tokens;
    record->entry = b;
    record->places = rapt_interval{token, first_head};
    describe_sequence(p, b, record);
    rapt_warp_barrier();
    int index = record->places.begin - unit->first_token, head = record->places.end;
    if (index < 0 || index >= record->band.rows) return false;
    unit->first_row = index * a->in.heads.value + head;
    unit->rows = rapt_min(a->in.heads.value - head, head_tiles * LATENT_ROWS);
    rapt_warp_barrier();
    rapt_interval places = all_places(&a->in, record);
    record->places = places;
    record->steps = rapt_max(steps_over(places), 1);
    return true;
}

RAPT_INLINE void plan_tiles(const latent_backward_arguments *a, int head_tiles, int slices) {
    for (int tile = 0, count = 0, ticket = rapt_block();; tile++) {
        latent_record *record = claim_record(tile);
        bool found = false;
        for (; !found && ticket < a->head_tiles / head_tiles * a->tokens * slices;
             ticket += rapt_block_count()) {
            rapt_warp_barrier();
            found = describe_tile(a, ticket, head_tiles, record);
        }
        if (!found) record->steps = 0;
        announce_record(tile);
        if (!found) return;
        count = plan_steps(&a->in, record, count);
    }
}

/* A tile's P for its first step. Its dS follows. */
RAPT_INLINE char *first_weights(const latent_backward_arguments *a, const rapt_unit *unit) {
    const rapt_problem *p = &a->in.p;
    query q = query_of(a->in.heads, unit, 0);
    int token = (p->queries.offsets ? 0 : unit->b * (int)p->len_q) + q.token - a->first_token;
    int64_t tile = (int64_t)token * a->steps * a->head_tiles + q.head / LATENT_ROWS;
    return a->weights + tile * 2 * LATENT_PANEL_BYTES;
}

RAPT_INLINE int step_weight_bytes(const latent_backward_arguments *a) {
    return a->head_tiles * 2 * LATENT_PANEL_BYTES;
}

#endif
