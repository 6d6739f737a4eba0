/* Finds the tiles that mask, block_mask or mask_mod hides from all of a unit's rows. Each lane asks
 * about one tile, so no launch comes first. */
#ifndef RAPT_KERNELS_DECODE_SKIP_H
#define RAPT_KERNELS_DECODE_SKIP_H

#include "gpu/families/decode/device/schedule.h"
#include "rules/function.h"

/* Token descales are fetched for consecutive tiles. */
#define SKIPS ((MASK || BLOCK_MASK || RAPT_HAS_MASK_MOD) && !TOKEN_DESCALES)

/* The tiles to visit: bit 0 is the present one, and bit n the one n tiles later. */
typedef uint64_t route;

/* Moves on to the next tile, and returns how many keys later it starts. */
RAPT_INLINE int advance(route *tiles) {
    if (!SKIPS) return TILE_K;
    *tiles >>= 1;
    int passed = *tiles ? rapt_lowest_bit(*tiles) : 0;
    *tiles >>= passed;
    return (passed + 1) * TILE_K;
}

RAPT_INLINE bool blocks_show(const rapt_problem *p, int b, query first, query last,
                             rapt_interval keys) {
    const rapt_tensor *mask = &p->block_mask;
    int last_head = mask->stride[RAPT_HEAD_AXIS] ? last.head : first.head;
    int height = (int)p->block_q, width = (int)p->block_k;
    bool shown = false;
    for (int row = first.token / height; row <= last.token / height; row++) {
        for (int head = first.head; head <= last_head; head++) {
            for (int column = keys.begin / width; column <= (keys.end - 1) / width; column++)
                shown |=
                    ((const uint8_t *)mask->data)[rapt_offset(mask, b, row, head, column)] != 0;
        }
    }
    return shown;
}

/* It stops at the first kept byte, so a shown tile costs about one load. */
RAPT_INLINE bool any_kept(const uint8_t *bytes, int64_t step, int count) {
    RAPT_NO_UNROLL
    for (int i = 0; i < count;) {
        const uint8_t *at = bytes + i * step;
        if (step == 1 && count - i >= 16 && (uint64_t)at % 16 == 0) {
            rapt_bytes16 run = *(const rapt_bytes16 *)at;
            if (run.word[0] | run.word[1] | run.word[2] | run.word[3]) return true;
            i += 16;
        } else {
            if (*at) return true;
            i++;
        }
    }
    return false;
}

RAPT_INLINE bool mask_shows(const rapt_tensor *mask, int b, query first, query last,
                            rapt_interval keys) {
    int last_token = mask->stride[RAPT_TOKEN_AXIS] ? last.token : first.token;
    int last_head = mask->stride[RAPT_HEAD_AXIS] ? last.head : first.head;
    int64_t step = mask->stride[RAPT_LAST_AXIS];
    for (int token = first.token; token <= last_token; token++) {
        for (int head = first.head; head <= last_head; head++) {
            int64_t at = rapt_offset(mask, b, token, head, keys.begin);
            if (any_kept((const uint8_t *)mask->data + at, step, step ? keys.end - keys.begin : 1))
                return true;
        }
    }
    return false;
}

RAPT_INLINE bool tile_may_show(const rapt_decode_arguments *a, const segment *s,
                               rapt_interval columns) {
    const rapt_problem *p = &a->problem;
    const rapt_unit *unit = &s->record.unit;
    query first = query_of(a->group, unit, 0), last = query_of(a->group, unit, unit->rows - 1);
    if (first.index != last.index) {
        first.head = unit->kv_head * a->group.value;
        last.head = first.head + a->group.value - 1;
    }
    rapt_interval keys = {s->first_key + columns.begin, s->first_key + columns.end};
    if (BLOCK_MASK && !blocks_show(p, unit->b, first, last, keys)) return false;
#if RAPT_HAS_MASK_MOD
    rapt_interval rows = {first.index, last.index + 1};
    rapt_box box = rapt_box_of(&s->band, unit->b, first.head, last.head, rows, columns);
    if (!rapt_may_be_true(rapt_keeps_over(rapt_bindings_of(p), &box))) return false;
#endif
    return !MASK || mask_shows(&p->mask, unit->b, first, last, keys);
}

/* Of RAPT_LANES tiles from column `begin` on. Every warp gets the same answer. */
RAPT_INLINE route shown_tiles(const rapt_decode_arguments *a, const segment *s, int begin) {
    int first = begin + rapt_lane() * TILE_K;
    rapt_interval columns = {first, rapt_min(first + TILE_K, s->columns.end)};
    return rapt_ballot(columns.begin < columns.end && tile_may_show(a, s, columns));
}

#endif
