/* Interprets a problem's functions over a tile, a strip of a few hundred scores at a time. What
 * depends only on the row, on the column or on their distance is worked out once for each. */
#ifndef RAPT_CPU_STRIPS_H
#define RAPT_CPU_STRIPS_H

#include "core/function/functions.h"
#include "cpu/team.h"

/* A strip is `keys` lines of the tile's width, from its key `key` on, with no gaps between them. */
typedef struct rapt_strips {
    const rapt_worker *worker;
    const rapt_program *program;
    const rapt_tile *tile;
    const float *scores; /* what score_mod is given, shaped as the tile */
    unsigned wanted;     /* a bit for each output */
    int key, keys, most_keys;
    uint8_t stage[RAPT_MAX_KEPT_OPERATIONS];
    bool widened[RAPT_MAX_KEPT_OPERATIONS];
    int32_t picks[RAPT_CPU_MAX_ROWS]; /* each lane's row, less the first */
} rapt_strips;

/* The bytes of a worker's `registers`. */
int64_t rapt_register_bytes(const rapt_problem *p);

/* The tile's first `rows` lanes are real. The others get values that mean nothing. */
void rapt_strips_open(rapt_strips *s, const rapt_worker *w, const rapt_tile *tile, int rows,
                      const float *scores, unsigned wanted);
/* Works out the next strip. Returns false after the last. */
bool rapt_strips_next(rapt_strips *s);
/* A wanted output's value at each score of the strip. */
const uint32_t *rapt_strip_of(const rapt_strips *s, rapt_value value);

#endif
