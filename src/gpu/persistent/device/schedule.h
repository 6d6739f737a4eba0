/* Turns tickets into work, for the one warp of a block that schedules. See ticket_schedule. */
#ifndef RAPT_PERSISTENT_SCHEDULE_H
#define RAPT_PERSISTENT_SCHEDULE_H

#include "gpu/persistent/device/arguments.h"
#include "gpu/prim/hopper.h"

typedef struct scheduled_work {
    int batch, unit, block; /* batch is -1 when the work has run out */
    int split;
} scheduled_work;

/* A ragged batch is read 32 sequences at a time. Tickets only rise, so it is read once. */
typedef struct schedule_cursor {
    int next_batch, begin; /* `begin` is the first ticket of the 32 */
    int end; /* lane l: the ticket after the last one of sequence next_batch - 32 + l */
} schedule_cursor;

/* Returns the first of them. */
RAPT_INLINE int draw_tickets(const ticket_schedule *s, int count) {
    return rapt_uniform(rapt_lane() == 0 ? (int)rapt_atomic_count(s->counter, count) : 0);
}

RAPT_INLINE int draw_ticket(const ticket_schedule *s) {
    return draw_tickets(s, 1);
}

/* For a block whose first ticket was its own number. */
RAPT_INLINE int next_ticket(const ticket_schedule *s, int ticket) {
    return rapt_block_count() + (s->counter ? draw_ticket(s) : ticket);
}

/* Splits `index` into a unit and a block. The smallest section goes first, to keep the end even. */
RAPT_INLINE scheduled_work work_in_sections(const ticket_schedule *s, uint32_t index,
                                            uint32_t units, uint32_t blocks, uint32_t other_tokens,
                                            uint32_t splits) {
    uint32_t size = section_units(s, units, other_tokens) * splits;
    units *= splits;
    uint32_t first = units % size;
    if (index < first * blocks) {
        size = first;
        first = 0;
    } else {
        first += (index - first * blocks) / (size * blocks) * size;
    }
    index -= first * blocks;
    int block = index / size;
    uint32_t part = first + index % size;
    scheduled_work work = {0, (int)(part / splits),
                           s->last_block_first ? (int)blocks - 1 - block : block,
                           (int)(part % splits)};
    return work;
}

RAPT_INLINE int side_length(const rapt_problem *p, bool keys, int batch) {
    return keys ? rapt_key_span(p, batch).length : rapt_query_span(p, batch).length;
}

/* Moves the cursor to the sequence that holds `ticket`, and returns it, or -1. *first becomes its
 * first ticket, or the one after the last of all. */
RAPT_INLINE int seek_sequence(const ticket_schedule *s, const rapt_problem *p, bool over_keys,
                              schedule_cursor *cursor, int ticket, int *first) {
    for (;;) {
        int passed = __popc((uint32_t)rapt_ballot(cursor->end <= ticket));
        *first = passed ? (int)rapt_shuffle(cursor->end, passed - 1) : cursor->begin;
        if (passed < RAPT_LANES) return cursor->next_batch - RAPT_LANES + passed;
        if (cursor->next_batch >= p->batch) return -1;

        /* After 32 empty sequences, jump over any more, unless their faults must be reported. */
        const rapt_sequences *side = over_keys ? &p->keys : &p->queries;
        if (side->offsets && cursor->next_batch && *first == cursor->begin && !p->faults) {
            int next = rapt_sequence_near(p, side, 0, side->offsets[cursor->next_batch]);
            cursor->next_batch = rapt_max(next, cursor->next_batch);
        }

        int batch = cursor->next_batch + rapt_lane();
        int length = batch < p->batch ? side_length(p, over_keys, batch) : 0;
        uint32_t sum =
            rapt_ceil_div(length, s->block_tokens) * s->units * (over_keys ? s->splits : 1);
        /* Faulty offsets can overlap, and so claim more than all the tokens. */
        for (int step = 1; step < RAPT_LANES; step *= 2) {
            uint32_t before = __shfl_up_sync(~0U, sum, step);
            if (rapt_lane() >= step) sum = min(sum + before, (uint32_t)s->tickets);
        }
        cursor->begin = *first;
        cursor->end = min(*first + sum, (uint32_t)s->tickets);
        cursor->next_batch += RAPT_LANES;
    }
}

RAPT_INLINE scheduled_work find_work(const ticket_schedule *s, const rapt_problem *p,
                                     bool over_keys, schedule_cursor *cursor, int ticket) {
    scheduled_work work = {-1, 0, 0, 0};
    int splits = over_keys ? s->splits : 1;
    int end = s->tickets;
    if (rapt_is_ragged(over_keys ? &p->keys : &p->queries)) {
        int batch = seek_sequence(s, p, over_keys, cursor, ticket, &end);
        if (batch >= 0) {
            int blocks = rapt_ceil_div(side_length(p, over_keys, batch), s->block_tokens);
            work = work_in_sections(s, ticket - end, s->units, blocks,
                                    side_length(p, !over_keys, batch), splits);
            work.batch = batch;
        }
    } else if (ticket < end) {
        uint32_t batch = (uint32_t)p->batch;
        int blocks = rapt_ceil_div((int)(over_keys ? p->len_k : p->len_q), s->block_tokens);
        int whole_units = over_keys ? s->whole_units : 0;
        bool whole = over_keys && ticket < whole_units * blocks;
        int first = whole ? 0 : whole_units;
        work = work_in_sections(s, ticket - first * blocks,
                                whole ? whole_units : batch * s->units - first, blocks,
                                (int)(over_keys ? p->len_q : p->len_k), whole ? 1 : splits);
        work.unit += first;
        uint32_t inner = s->batch_innermost ? batch : s->units;
        int quotient = work.unit / inner;
        int remainder = work.unit % inner;
        work.batch = s->batch_innermost ? remainder : quotient;
        work.unit = s->batch_innermost ? quotient : remainder;
    }
    return work;
}

#endif
