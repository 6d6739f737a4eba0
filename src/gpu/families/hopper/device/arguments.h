/* What the host and all the Hopper kernels agree on: tensor maps and schedules. */
#ifndef RAPT_HOPPER_ARGUMENTS_H
#define RAPT_HOPPER_ARGUMENTS_H

#include "gpu/side/device/tile_map.h"
#include "rules/band.h"

#define HOPPER_GROUP_ROWS 64 /* of one warpgroup's products */
#define HOPPER_WARP_ROWS 16
#define HOPPER_PANEL_BYTES 128

/* A map's bounds are those of its tensor, but a sequence must end at its own length. So a map's
 * axes are (dim, head, row, end, wrap). A box with n tokens left in its sequence starts n short of
 * this extent of `row`, and from its row n on it loads zeros and stores nothing. `end` is the place
 * of the token after those n, in any batch entry. `wrap`, at this same coordinate, takes the
 * surplus rows off again by overflowing the address. Moving the base back instead faults, when a
 * box lies wholly out of bounds and the base is not mapped. */
#define HOPPER_ROW_EXTENT (1 << 30)

typedef struct __attribute__((aligned(64))) hopper_map {
    uint64_t encoded[16];
} hopper_map;

/* What one step along each of a tensor's axes adds to `head` or to `end`. */
typedef struct hopper_axes {
    int head, token, batch;
} hopper_axes;

/* A persistent kernel's work is numbered by tickets. Each stands for one block of tokens, in one
 * unit (a head, or a few) of one sequence. Units are taken in sections whose data fits L2, and
 * within a section the longest blocks go first. */
typedef struct hopper_schedule {
    uint32_t *counter; /* of the tickets drawn, which an earlier kernel zeroes; null strides */
    int tickets;       /* exact for dense problems, and otherwise an upper bound */
    int units;         /* in a sequence */
    int splits;        /* over keys: each unit is this many, which share its queries out, */
    int whole_units;   /* but for these first ones of a dense problem, over all its sequences */
    int block_tokens;
    int section_tokens; /* the tokens of the other side, over all its units, that fill a section */
    bool last_block_first;
    bool batch_innermost; /* so that sequences that share a bias run together */
} hopper_schedule;

RAPT_INLINE int hopper_section_units(const hopper_schedule *s, int units, int other_tokens) {
    return rapt_clamp(s->section_tokens / rapt_max(other_tokens, 1), 1, units);
}

/* Where a sequence's first block lies in a workspace that pads each one to whole blocks. */
RAPT_INLINE int64_t hopper_first_block(const rapt_sequences *s, int tokens, int batch, int start,
                                       int block_tokens) {
    if (s->offsets) return start / block_tokens + batch;
    return (int64_t)batch * rapt_ceil_div(tokens, block_tokens);
}

RAPT_INLINE int64_t hopper_block_count(const rapt_sequences *s, int tokens, int batch,
                                       int block_tokens) {
    return hopper_first_block(s, tokens, batch, tokens, block_tokens);
}

/* The sequence that a block of that workspace would belong to. */
RAPT_INLINE int hopper_block_owner(const rapt_problem *p, const rapt_sequences *s, int tokens,
                                   int block, int block_tokens) {
    if (!s->offsets) return block / rapt_ceil_div(tokens, block_tokens);
    int low = 0;
    for (int high = (int)p->batch - 1; low < high;) {
        int middle = (low + high + 1) / 2;
        int start = rapt_slot(p, s, tokens, middle).start;
        if (hopper_first_block(s, tokens, middle, start, block_tokens) <= block) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    return low;
}

RAPT_INLINE int hopper_panels(int dim, int element_bytes) {
    return rapt_ceil_div(dim * element_bytes, HOPPER_PANEL_BYTES);
}

RAPT_INLINE int hopper_tile_bytes(int rows, int dim, int element_bytes) {
    return rows * hopper_panels(dim, element_bytes) * HOPPER_PANEL_BYTES;
}

/* Appends `bytes` to a map of shared memory, and returns where they start. */
RAPT_INLINE int hopper_place(int *total, int bytes) {
    *total += bytes;
    return *total - bytes;
}

#endif
