/* How the wide family cuts a problem into pieces. device/arguments.h defines the words. */
#ifndef RAPT_WIDE_PIECES_H
#define RAPT_WIDE_PIECES_H

#include "gpu/families/wide/device/arguments.h"

/* What a plan decides. A run may be smaller, and then a piece may hold more units. */
typedef struct wide_cut {
    int tiles;         /* of P and dS that a piece takes in the workspace */
    int rows, columns; /* of a piece of a unit that has more */
} wide_cut;

int rapt_wide_tiles_of(int64_t tokens);

/* Whether all sequences have the same band, which the host knows. */
bool rapt_wide_has_one_band(const rapt_problem *p);

wide_piece rapt_wide_whole(const rapt_problem *p);
wide_cut rapt_wide_cut(const rapt_problem *p, int most_tiles);

/* It is also the first. */
wide_piece rapt_wide_largest_piece(const rapt_problem *p, wide_cut cut);

/* Moves to the next piece that may have work. False if there is none. */
bool rapt_wide_next_piece(const rapt_problem *p, wide_piece largest, wide_piece *piece);

#endif
