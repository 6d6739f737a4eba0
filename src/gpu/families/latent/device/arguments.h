/* What the host and the latent kernels agree on: their arguments and their shared memory.
 *
 * A cached row is 8 panels of 64 latent columns, which are both key and value, and perhaps a ninth
 * of rotary columns, which are key alone. Its "back" is the first 4 panels and its "front" the
 * rest. The two have rings of their own, because they are needed and freed at different times. */
#ifndef RAPT_LATENT_ARGUMENTS_H
#define RAPT_LATENT_ARGUMENTS_H

#include "gpu/persistent/device/layout.h"
#include "gpu/side/device/parts.h"
#include "rules/band.h"

#define LATENT_DIM 512
#define LATENT_ROTARY_DIM 64
#define LATENT_ROWS 64 /* of a tile of queries, and of a step's keys */
#define LATENT_PANEL_BYTES (LATENT_ROWS * MAP_PANEL_BYTES)
#define LATENT_PANELS (LATENT_DIM / 64)
#define LATENT_BACK_PANELS 4
#define LATENT_BACK_STAGES 2
#define LATENT_COPIERS 3
#define LATENT_RECORDS 2
#define LATENT_PLACE_SLOTS 3

/* Of staged fp8 rows (wideners.h). With it, two rows that are read together share no bank. */
#define LATENT_STAGING_PITCH 576

/* Rows at `base`, numbered by two indices. */
typedef struct latent_source {
    const char *base;
    int64_t outer_bytes, inner_bytes;
} latent_source;

/* The latent and the rotary columns of some rows. A query's indices are its token and head, and a
 * key's are its rapt_place. */
typedef struct latent_rows {
    latent_source latent, rotary;
    int64_t latent_batch_bytes, rotary_batch_bytes; /* of queries */
} latent_rows;

typedef struct latent_inputs {
    rapt_problem p;
    latent_rows queries, keys;
    rapt_divisor heads, page_size;
} latent_inputs;

typedef struct latent_forward_arguments {
    tensor_map latent_map, rotary_map;
    map_axes latent_axes, rotary_axes;
    latent_inputs in;
    rapt_part_slots slots;
    rapt_divisor team_size;
    int teams;
} latent_forward_arguments;

/* A tile of queries and some of its keys, as the planner describes them to the other warps. With a
 * list, `places` are places in it, and otherwise columns. */
typedef struct latent_record {
    rapt_part part;
    rapt_band band;
    rapt_interval places;
    int first_key, entry;
    int steps; /* 0: there is no more work */
} latent_record;

/* Bit n of `present` says whether the step has a key n. `edge` says that some score is hidden. */
typedef struct __attribute__((aligned(16))) latent_step {
    uint32_t present[2];
    int column, edge;
} latent_step;

typedef struct planner_layout {
    int places, steps, records;
    int places_full, places_empty, record_full, record_empty;
} planner_layout;

RAPT_INLINE planner_layout planner_layout_of(int *total) {
    planner_layout at;
    at.places = shared_place(total, LATENT_PLACE_SLOTS * LATENT_ROWS * (int)sizeof(rapt_place));
    at.steps = shared_place(total, LATENT_PLACE_SLOTS * (int)sizeof(latent_step));
    at.records = shared_place(total, LATENT_RECORDS * (int)sizeof(latent_record));
    at.places_full = shared_place(total, 8 * LATENT_PLACE_SLOTS);
    at.places_empty = shared_place(total, 8 * LATENT_PLACE_SLOTS);
    at.record_full = shared_place(total, 8 * LATENT_RECORDS);
    at.record_empty = shared_place(total, 8 * LATENT_RECORDS);
    return at;
}

typedef struct latent_shape {
    int panels;        /* of a row: 8 or 9 */
    int front_stages;  /* 2 or 3 */
    int query_panels;  /* those that are not held in registers */
    int handed_bytes;  /* of each buffer that the first warpgroup hands on */
    int handed_stages; /* 1 or 2 */
    int staged;        /* fp8 rows wait in shared memory to be widened */
} latent_shape;

/* Forward's scorer holds six panels of Q in registers, or five where the adders need the rest to
 * widen fp8 rows. */
RAPT_INLINE latent_shape latent_forward_shape(int panels, bool widens) {
    latent_shape plain = {panels, 3, panels - 6, LATENT_PANEL_BYTES, 2, false};
    latent_shape widening = {panels, 2, panels - 5, LATENT_PANEL_BYTES, 1, true};
    return widens ? widening : plain;
}

typedef struct latent_layout {
    int front_bytes, back_bytes;
    int front, back, queries, handed, staging, notes, cursor;
    planner_layout planner;
    int front_full, front_empty, back_full, back_empty, handed_full, handed_late, handed_empty;
    int staging_full, staging_empty;
    int total;
} latent_layout;

/* Four numbers for each four lanes, which share two rows. */
#define LATENT_NOTE_BYTES (LATENT_ROWS / 2 * 16)

RAPT_INLINE latent_layout latent_layout_of(latent_shape s) {
    latent_layout at;
    at.front_bytes = (s.panels - LATENT_BACK_PANELS) * LATENT_PANEL_BYTES;
    at.back_bytes = LATENT_BACK_PANELS * LATENT_PANEL_BYTES;
    at.total = 0;
    at.front = shared_place(&at.total, s.front_stages * at.front_bytes);
    at.back = shared_place(&at.total, LATENT_BACK_STAGES * at.back_bytes);
    at.queries = shared_place(&at.total, s.query_panels * LATENT_PANEL_BYTES);
    at.handed = shared_place(&at.total, s.handed_stages * s.handed_bytes);
    at.staging = shared_place(&at.total, s.staged * LATENT_ROWS * LATENT_STAGING_PITCH);
    at.notes = shared_place(&at.total, s.handed_stages * LATENT_NOTE_BYTES);
    at.planner = planner_layout_of(&at.total);
    at.cursor = shared_place(&at.total, 4 * (int)sizeof(int64_t));
    at.front_full = shared_place(&at.total, 8 * s.front_stages);
    at.front_empty = shared_place(&at.total, 8 * s.front_stages);
    at.back_full = shared_place(&at.total, 8 * LATENT_BACK_STAGES);
    at.back_empty = shared_place(&at.total, 8 * LATENT_BACK_STAGES);
    at.handed_full = shared_place(&at.total, 8 * s.handed_stages);
    at.handed_late = shared_place(&at.total, 8 * s.handed_stages);
    at.handed_empty = shared_place(&at.total, 8 * s.handed_stages);
    at.staging_full = shared_place(&at.total, 8 * s.staged);
    at.staging_empty = shared_place(&at.total, 8 * s.staged);
    return at;
}

#endif
