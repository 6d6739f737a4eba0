/* Loading and multiplying the panels of a gathered tile.
 *
 * Each side has a first operand, q or k, and a second: v, or dO or qv. They stay in shared memory
 * whole or, with CHUNK, pass through one panel for each side, that many dims at a time. */
#ifndef RAPT_PORTABLE_GATHER_PANELS_H
#define RAPT_PORTABLE_GATHER_PANELS_H

#include "gpu/families/portable/device/gather_slots.h"
#include "gpu/families/portable/device/product.h"
#include "rules/fp8_rows.h"

#define DIM_OF(second) ((second) ? DIM_V : DIM_QK)
#define SPAN_OF(second) (CHUNK ? CHUNK : DIM_OF(second)) /* the dims that are there at once */

/* The 16-dim blocks of a span, and of a whole row of sums, that each warp of a row has. */
#define SPAN_BLOCKS(second) (SPAN_OF(second) / 16 / COLUMN_WARPS)
#define OWN_BLOCKS(second) (DIM_OF(second) / 16 / COLUMN_WARPS)

typedef struct operand {
    const rapt_tensor *tensor;
    int type, dim;
    bool keys;
    panel to;
} operand;

RAPT_INLINE operand operand_of(const rapt_problem *p, bool columns, bool second) {
    rapt_gather_map map = gather_map();
    operand o;
    o.keys = columns != (KEY_ROWS != 0);
    o.tensor = o.keys       ? (second ? &p->v : &p->k)
               : !second    ? &p->q
               : D_OUT_TYPE ? &p->d_out
                            : &p->qv;
    o.type = o.keys ? KV_TYPE : second && D_OUT_TYPE ? D_OUT_TYPE : Q_TYPE;
    o.dim = (int)(second ? p->dim_v : p->dim_qk);
    bool apart = second && !CHUNK && !(o.keys && V_IN_K);
    int base = columns ? (apart ? map.columns_v : map.columns_qk)
               : apart ? map.rows_v
                       : map.rows_qk;
    o.to = panel_of(base, columns ? TILE_COLUMNS : TILE_ROWS, SPAN_OF(apart));
    return o;
}

/* Where a slot's row lies along the operand's batch and token axes; the entry is -1 if nowhere. */
RAPT_INLINE rapt_place place_of(const work *w, slots tile, bool keys, int slot, int *head) {
    *head = keys ? w->head : tile.queries[slot].head;
    if (keys) return tile.keys[slot].place;
    int row = tile.queries[slot].row;
    rapt_place place = {row < 0 ? -1 : w->batch, w->queries.start + row};
    return place;
}

RAPT_INLINE void move_fp8_piece(panel to, int offset, rapt_fp8_row row, int dim, bool present) {
    if (dim >= RAPT_ROW_NARROW_DIM(KV_TYPE)) {
        rapt_copy_async(offset, row.wide + (dim - RAPT_ROW_NARROW_DIM(KV_TYPE)), present);
        return;
    }
    rapt_bytes8 narrow = {{0, 0}};
    if (present) narrow = *(const rapt_bytes8 *)(row.narrow + dim);
    float scale = present ? rapt_fp8_row_scale(KV_TYPE, row, dim / RAPT_ROW_GROUP(KV_TYPE)) : 0.0f;
    rapt_piece piece;
    RAPT_EACH (pair, RAPT_PIECE / 2) {
        uint32_t halves =
            rapt_widen_fp8(RAPT_F16, RAPT_E4M3, narrow.word[pair / 2] >> 16 * (pair % 2));
        RAPT_EACH (half, 2) piece.at[2 * pair + half] = rapt_unpack(RAPT_F16, halves, half) * scale;
    }
    put_piece(to, offset, piece);
}

/* Eight threads take 64 dims of a row, so that each reads whole lines. */
RAPT_INLINE void gather_wide(const rapt_problem *p, const work *w, slots tile, operand o,
                             int first_dim) {
    uint32_t thread = rapt_thread_anew();
    int near_row = (int)(thread / 8), near_dim = (int)(thread % 8 * 8);
    RAPT_EACH (pass, rapt_ceil_div(o.to.rows, THREADS / 8)) {
        int row = pass * (THREADS / 8), head;
        if (row + THREADS / 8 > o.to.rows && row + near_row >= o.to.rows) continue;
        rapt_place place = place_of(w, tile, o.keys, row + near_row, &head);
        int64_t start = rapt_row_offset(o.tensor, place.entry, place.token, head);
        RAPT_EACH (line, rapt_ceil_div(o.to.width, 64)) {
            if (64 * line + 64 > o.to.width && 64 * line + near_dim >= o.to.width) continue;
            int offset = rapt_tile_near(plane(o.to, 0), row, 64 * line, near_row, near_dim);
            int dim = first_dim + 64 * line + near_dim;
            bool present = place.entry >= 0 && dim < o.dim;
            if (rapt_is_fp8_rows(o.type)) {
                move_fp8_piece(o.to, offset, rapt_fp8_row_at(o.tensor, o.type, p->page_size, place),
                               dim, present);
            } else {
                const char *from =
                    (const char *)o.tensor->data + (start + dim) * rapt_type_size(o.type);
                move_wide_piece(o.to, offset, from, o.type, present);
            }
        }
    }
}

RAPT_INLINE void gather_any(const work *w, slots tile, operand o, int first_dim) {
    RAPT_NO_UNROLL
    for (int i = rapt_thread(); i < o.to.rows * (o.to.width / 8); i += THREADS) {
        int row = i / (o.to.width / 8), dim = i % (o.to.width / 8) * 8, head;
        rapt_place place = place_of(w, tile, o.keys, row, &head);
        rapt_piece_place from = rapt_piece_at(
            o.tensor, o.type, rapt_row_offset(o.tensor, place.entry, place.token, head),
            first_dim + dim, place.entry < 0 ? 0 : o.dim);
        put_piece(o.to, rapt_tile_at(plane(o.to, 0), row, dim), rapt_load_piece(from));
    }
}

/* The panel is complete after await_loads. An empty slot's row is zeros. */
RAPT_INLINE void gather(const rapt_problem *p, const work *w, slots tile, operand o,
                        int first_dim) {
    if (WIDE_IN || rapt_is_fp8_rows(o.type)) {
        gather_wide(p, w, tile, o, first_dim);
    } else {
        gather_any(w, tile, o, first_dim);
    }
}

/* Starts to load the operands that a side keeps whole. */
RAPT_INLINE void gather_side(const rapt_problem *p, const work *w, slots tile, bool columns) {
    if (CHUNK) return;
    gather(p, w, tile, operand_of(p, columns, false), 0);
    operand second = operand_of(p, columns, true);
    if (second.keys ? !V_IN_K : D_OUT_TYPE || LATENT) gather(p, w, tile, second, 0);
}

/* With CHUNK, brings a span of an operand in, once every warp has left its panel. */
RAPT_INLINE void bring(const rapt_problem *p, const work *w, slots tile, operand o, int first_dim) {
    if (!CHUNK) return;
    rapt_barrier();
    gather(p, w, tile, o, first_dim);
    await_loads();
}

/* The warp's products of the rows' first or second operand with the columns'. */
RAPT_INLINE void gathered_dots(const rapt_problem *p, const work *w, slots tile, bool second,
                               rapt_sum *dots) {
    operand rows = operand_of(p, false, second), columns = operand_of(p, true, second);
    clear_sums(dots, SCORE_BLOCKS);
    RAPT_NO_UNROLL
    for (int dim = 0; dim < DIM_OF(second); dim += SPAN_OF(second)) {
        if (CHUNK) {
            rapt_barrier();
            gather(p, w, tile, rows, dim);
            gather(p, w, tile, columns, dim);
            await_loads();
        }
        multiply_views(dots, ROW_BLOCKS, COLUMN_BLOCKS, rows_from(rows.to, warp_row()),
                       rows_from(columns.to, warp_column()), SPAN_OF(second));
    }
}

/* The rows' sums are [span][row block][the warp's blocks of the span]. These give the place of one
 * among them, and the first dim of its block. */
RAPT_INLINE int sum_index(bool second, int row_block, int block) {
    int blocks = SPAN_BLOCKS(second);
    return (block / blocks * ROW_BLOCKS + row_block) * blocks + block % blocks;
}

RAPT_INLINE int sum_dim(bool second, int block) {
    int blocks = SPAN_BLOCKS(second);
    return block / blocks * SPAN_OF(second) +
           16 * (rapt_warp() % COLUMN_WARPS * blocks + block % blocks);
}

/* Adds the tile's weights, which all warps have shared, times an operand of the columns. */
RAPT_INLINE void add_weighted(const rapt_problem *p, const work *w, slots tile, bool second,
                              panel weights, rapt_sum *sums) {
    operand columns = operand_of(p, true, second);
    RAPT_EACH (span, DIM_OF(second) / SPAN_OF(second)) {
        bring(p, w, tile, columns, span * SPAN_OF(second));
        multiply_views(sums + sum_index(second, 0, span * SPAN_BLOCKS(second)), ROW_BLOCKS,
                       SPAN_BLOCKS(second), rows_from(weights, warp_row()),
                       columns_from(columns.to, sum_dim(second, 0)), TILE_COLUMNS);
    }
}

/* Writes the lane's part of its row y of sums to the row of a tensor at an element offset. */
RAPT_INLINE void write_own_row(const rapt_tensor *t, int64_t row, int dim, bool second,
                               const rapt_sum *sums, int y, float gain) {
    bool pairs = WIDE_OUT && RAPT_COLUMN_RUN > 1;
    RAPT_EACH (block, OWN_BLOCKS(second)) {
        const float *values =
            sums[sum_index(second, y / RAPT_LANE_ROWS, block)].at[y % RAPT_LANE_ROWS];
        RAPT_EACH (c, RAPT_LANE_COLUMNS) {
            int d = sum_dim(second, block) + rapt_column(c);
            if (d >= dim || (pairs && c % 2)) continue;
            if (pairs) {
                *(uint32_t *)((uint16_t *)t->data + row + d) =
                    rapt_pack(NARROW_TYPE, values[c] * gain, values[c | 1] * gain);
            } else {
                rapt_write(t->data, t->type == RAPT_F32 ? RAPT_F32 : NARROW_TYPE,
                           row + d * t->stride[RAPT_LAST_AXIS], values[c] * gain);
            }
        }
    }
}

#endif
