/* What the host and a persistent kernel agree on: tensor maps and schedules. */
#ifndef RAPT_PERSISTENT_ARGUMENTS_H
#define RAPT_PERSISTENT_ARGUMENTS_H

#include "rules/sequence.h"

/* The width of a box, which is also that of its swizzle. */
#define MAP_PANEL_BYTES 128

/* A map's bounds are those of its tensor, but a sequence must end at its own length. So a map's
 * axes are (dim, head, row, end, wrap). A box with n tokens left in its sequence starts n short of
 * this extent of `row`, and from its row n on it loads zeros and stores nothing. `end` is the place
 * of the token after those n, in any batch entry. `wrap`, at this same coordinate, takes the
 * surplus rows off again by overflowing the address. Moving the base back instead faults, when a
 * box lies wholly out of bounds and the base is not mapped. */
#define MAP_ROW_EXTENT (1 << 30)

typedef struct __attribute__((aligned(64))) tensor_map {
    uint64_t encoded[16];
} tensor_map;

/* What one step along each of a tensor's axes adds to `head` or to `end`. */
typedef struct map_axes {
    int head, token, batch;
} map_axes;

/* A persistent kernel's work is numbered by tickets. Each stands for one block of tokens, in one
 * unit (a head, or a few) of one sequence. Units are taken in sections whose data fits L2, and
 * within a section the longest blocks go first. */
typedef struct ticket_schedule {
    uint32_t *counter; /* of the tickets drawn, which an earlier kernel zeroes; null strides */
    int tickets;       /* exact for dense problems, and otherwise an upper bound */
    int units;         /* in a sequence */
    int splits;        /* over keys: each unit is this many, which share its queries out, */
    int whole_units;   /* but for these first ones of a dense problem, over all its sequences */
    int block_tokens;
    int section_tokens; /* the tokens of the other side, over all its units, that fill a section */
    bool last_block_first;
    bool batch_innermost; /* so that sequences that share a bias run together */
} ticket_schedule;

typedef struct zero_counter_arguments {
    uint32_t *counter;
} zero_counter_arguments;

RAPT_INLINE int section_units(const ticket_schedule *s, int units, int other_tokens) {
    return rapt_clamp(s->section_tokens / rapt_max(other_tokens, 1), 1, units);
}

#endif
