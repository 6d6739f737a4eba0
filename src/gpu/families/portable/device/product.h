/* A warp's products of panels. Arrays of sums are row-major, in 16x16 blocks. */
#ifndef RAPT_PORTABLE_PRODUCT_H
#define RAPT_PORTABLE_PRODUCT_H

#include "gpu/families/portable/device/panel.h"
#include "gpu/prim/fragment_steps.h"

typedef struct factor {
    rapt_operand part[3];
} factor;

/* A side of a product: the panel's rows from `first` on, summed along the row; or, `across`, its
 * columns from `first` on, summed down the column. */
typedef struct view {
    panel of;
    int first;
    bool across;
} view;

RAPT_INLINE view rows_from(panel of, int first) {
    view made = {of, first, false};
    return made;
}

RAPT_INLINE view columns_from(panel of, int first) {
    view made = {of, first, true};
    return made;
}

RAPT_INLINE factor left_factor(view v, int block, int step) {
    factor f;
    RAPT_EACH (part, PARTS) {
        rapt_tile tile = plane(v.of, part);
        f.part[part] = v.across ? rapt_load_a_across(tile, v.first + 16 * block, 16 * step)
                                : rapt_load_a(tile, v.first + 16 * block, 16 * step);
    }
    return f;
}

RAPT_INLINE factor right_factor(view v, int block, int step) {
    factor f;
    RAPT_EACH (part, PARTS) {
        rapt_tile tile = plane(v.of, part);
        f.part[part] = v.across ? rapt_load_b_across(tile, v.first + 16 * block, 16 * step)
                                : rapt_load_b(tile, v.first + 16 * block, 16 * step);
    }
    return f;
}

/* The next part of a sum, in a form that rounds to it exactly. */
RAPT_INLINE rapt_sum take_sum_part(int part, rapt_sum *rest) {
    rapt_sum taken = *rest;
    if (PARTS == 1) return taken;
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        RAPT_EACH (c, RAPT_LANE_COLUMNS / 2) {
            uint32_t pair = take_part(part, &rest->at[r][2 * c], &rest->at[r][2 * c + 1]);
            RAPT_EACH (half, 2) taken.at[r][2 * c + half] = rapt_unpack(RAPT_BF16, pair, half);
        }
    }
    return taken;
}

RAPT_INLINE factor sum_as_factor(rapt_sum sum) {
    factor f;
    RAPT_EACH (part, PARTS) {
        rapt_sum taken = take_sum_part(part, &sum);
        f.part[part] = rapt_sum_as_a(MATRIX_TYPE, &taken);
    }
    return f;
}

/* Writes the warp's scores to their place in a panel of the whole tile. */
RAPT_INLINE void share_scores(panel to, const rapt_sum *scores) {
    RAPT_EACH (i, SCORE_BLOCKS) {
        rapt_sum rest = scores[i];
        RAPT_EACH (part, PARTS) {
            rapt_sum taken = take_sum_part(part, &rest);
            rapt_store_sum(MATRIX_TYPE, plane(to, part), warp_row() + 16 * (i / COLUMN_BLOCKS),
                           warp_column() + 16 * (i % COLUMN_BLOCKS), &taken);
        }
    }
}

/* fp32 takes the six largest products of parts, smallest first, and adds their total outside the
 * tensor cores, which would cut it short. The order mirrors with KEY_ROWS, so that backward
 * recomputes forward's scores bit for bit. */
RAPT_INLINE void multiply_factors(rapt_sum *sum, const factor *a, const factor *b) {
    if (PARTS == 1) {
        rapt_multiply(MATRIX_TYPE, sum, &a->part[0], &b->part[0]);
        return;
    }
    rapt_sum total = rapt_zero_sum();
    RAPT_EACH (rank, 3) {
        RAPT_EACH (i, 3 - rank) {
            int left = KEY_ROWS ? i : 2 - rank - i;
            rapt_multiply(RAPT_BF16, &total, &a->part[left], &b->part[2 - rank - left]);
        }
    }
    RAPT_EACH (r, RAPT_LANE_ROWS) {
        RAPT_EACH (c, RAPT_LANE_COLUMNS) sum->at[r][c] += total.at[r][c];
    }
}

/* Where the card multiplies two steps at once, an even step waits for the odd one after it. */
#define PAIRS_STEPS (PARTS == 1 && RAPT_HAS_WIDE_MATRIX)

/* Adds a step and the one before it, whose left factors come just before this one's. */
RAPT_INLINE void multiply_two_steps(rapt_sum *sums, int rows, int columns, const factor *left,
                                    view right, int step) {
    RAPT_EACH (j, columns) {
        rapt_operand b[2] = {right_factor(right, j, step - 1).part[0],
                             right_factor(right, j, step).part[0]};
        RAPT_EACH (i, rows) {
            rapt_operand a[2] = {left[i - rows].part[0], left[i].part[0]};
            rapt_multiply_steps(MATRIX_TYPE, &sums[i * columns + j], a, b, 2);
        }
    }
}

/* Adds one step of 16 along the summed axis, of `steps` that are all taken in turn. */
RAPT_INLINE void multiply_step(rapt_sum *sums, int rows, int columns, const factor *left,
                               view right, int step, int steps) {
    if (PAIRS_STEPS && (step | 1) < steps) {
        if (step % 2) multiply_two_steps(sums, rows, columns, left, right, step);
        return;
    }
    RAPT_EACH (j, columns) {
        factor b = right_factor(right, j, step);
        RAPT_EACH (i, rows) multiply_factors(&sums[i * columns + j], &left[i], &b);
    }
}

/* `rows` is at most 4. */
RAPT_INLINE void multiply_views(rapt_sum *sums, int rows, int columns, view left, view right,
                                int depth) {
    factor kept[2 * 4];
    RAPT_EACH (step, depth / 16) {
        factor *a = kept + (PAIRS_STEPS ? step % 2 * rows : 0);
        RAPT_EACH (i, rows) a[i] = left_factor(left, i, step);
        multiply_step(sums, rows, columns, a, right, step, depth / 16);
    }
}

/* Multiplies the warp's scores, straight from its registers. */
RAPT_INLINE void multiply_scores(rapt_sum *sums, int columns, const rapt_sum *scores, view right) {
    factor kept[2 * ROW_BLOCKS];
    RAPT_EACH (step, COLUMN_BLOCKS) {
        factor *a = kept + (PAIRS_STEPS ? step % 2 * ROW_BLOCKS : 0);
        RAPT_EACH (i, ROW_BLOCKS) a[i] = sum_as_factor(scores[i * COLUMN_BLOCKS + step]);
        multiply_step(sums, ROW_BLOCKS, columns, a, right, step, COLUMN_BLOCKS);
    }
}

/* The length of an array for hold_rows. */
#define HELD(width) (HOLD ? ROW_BLOCKS * ((width) / 16) : 1)

RAPT_INLINE void hold_rows(factor *held, panel rows) {
    RAPT_EACH (i, ROW_BLOCKS * (rows.width / 16))
        held[i] = left_factor(rows_from(rows, warp_row()), i % ROW_BLOCKS, i / ROW_BLOCKS);
}

/* Adds the products of the warp's rows, which HOLD finds in `held`, with its columns. */
RAPT_INLINE void add_dots(rapt_sum *dots, panel rows, const factor *held, panel columns) {
    view right = rows_from(columns, warp_column());
    if (HOLD) {
        RAPT_EACH (step, rows.width / 16)
            multiply_step(dots, ROW_BLOCKS, COLUMN_BLOCKS, held + step * ROW_BLOCKS, right, step,
                          rows.width / 16);
    } else {
        multiply_views(dots, ROW_BLOCKS, COLUMN_BLOCKS, rows_from(rows, warp_row()), right,
                       rows.width);
    }
}

/* The same for heads too wide to keep: both sides pass through shared memory, CHUNK dims at a time.
 * Each load follows a barrier, so other warps may still be reading those panels on entry. */
RAPT_INLINE void stream_dots(const rapt_problem *p, rapt_sum *dots, const source *rows,
                             int first_row, const source *columns, int first_column) {
    rapt_portable_map map = shared_map();
    panel left = panel_of(map.rows_qk, TILE_ROWS, CHUNK);
    panel right = panel_of(map.columns_qk, TILE_COLUMNS, CHUNK);
    RAPT_NO_UNROLL
    for (int dim = 0; dim < rows->dim; dim += CHUNK) {
        rapt_barrier();
        load_panel(p, left, rows, first_row, dim);
        load_panel(p, right, columns, first_column, dim);
        await_loads();
        multiply_views(dots, ROW_BLOCKS, COLUMN_BLOCKS, rows_from(left, warp_row()),
                       rows_from(right, warp_column()), CHUNK);
    }
}

#endif
