/* How the decode kernel is shaped for a problem and a card. */
#ifndef RAPT_GPU_DECODE_TILING_H
#define RAPT_GPU_DECODE_TILING_H

#include "gpu/base/runtime.h"
#include "gpu/families/decode/device/arguments.h"

typedef struct rapt_decode_tiling {
    rapt_decode_shape shape;
    int blocks; /* that share a processor */
} rapt_decode_tiling;

/* Whether the smallest tiling fits the card's shared memory. */
bool rapt_decode_fits(const rapt_target *target, const rapt_problem *problem);

/* The padded dims and the warps, for sequences of about `tokens` queries. */
rapt_status rapt_decode_shape_for(const rapt_target *target, const rapt_problem *problem,
                                  int64_t tokens, rapt_settings *settings,
                                  rapt_decode_shape *shape);

/* Completes a tiling whose shape has come from rapt_decode_shape_for. */
rapt_status rapt_decode_tile(const rapt_target *target, rapt_settings *settings,
                             rapt_decode_tiling *tiling);

/* Whether a single block on each processor can keep up with the memory. */
bool rapt_decode_is_light(const rapt_problem *problem, const rapt_decode_tiling *tiling);

void rapt_decode_variant(const rapt_target *target, const rapt_problem *problem,
                         const rapt_decode_tiling *tiling, rapt_variant *variant);

/* Replaces *value with the named setting, if that is given. */
rapt_status rapt_decode_setting(rapt_settings *settings, const char *name, int low, int high,
                                int *value);

#endif
