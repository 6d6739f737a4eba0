/* Panels: tiles of q, k, v or dO in shared memory, as the matrix instructions want them. Loading
 * widens fp8, splits fp32 into parts, and puts zeros outside the sequence and the head dim. */
#ifndef RAPT_PORTABLE_PANEL_H
#define RAPT_PORTABLE_PANEL_H

#include "gpu/families/portable/device/config.h"
#include "gpu/side/device/piece.h"

typedef struct panel {
    int base, rows, width;
} panel;

/* One head of one sequence of a tensor. */
typedef struct source {
    const rapt_tensor *tensor;
    const char *origin; /* of its first row or, if paged, of its head in page 0 */
    int type, dim, entry;
    rapt_span span;
    bool paged;
} source;

RAPT_INLINE panel panel_of(int base, int rows, int width) {
    panel made = {base, rows, width};
    return made;
}

RAPT_INLINE rapt_tile plane(panel of, int part) {
    return rapt_tile_of(of.base + part * of.rows * RAPT_TILE_PITCH(of.width), of.width);
}

RAPT_INLINE source source_of(const rapt_tensor *t, int type, int64_t dim, int entry, int head,
                             rapt_span span, bool paged) {
    int64_t offset = rapt_row_offset(t, paged ? 0 : entry, paged ? 0 : span.start, head);
    source made = {
        t,    (const char *)t->data + offset * rapt_type_size(type), type, (int)dim, entry, span,
        paged};
    return made;
}

RAPT_INLINE source query_source(const work *w, const rapt_tensor *t, int type, int64_t dim,
                                int head) {
    return source_of(t, type, dim, w->batch, head, w->queries, false);
}

RAPT_INLINE source key_source(const rapt_problem *p, const work *w, const rapt_tensor *t,
                              int64_t dim, int head) {
    int entry = D_OUT_TYPE || REGULAR ? w->batch : rapt_cache_entry(p, w->batch);
    source made = source_of(t, KV_TYPE, dim, entry, head, w->keys, PAGED != 0);
    if (!D_OUT_TYPE && !REGULAR && entry < 0) made.span.length = 0;
    return made;
}

/* Three bf16 numbers hold an fp32 exactly. The first is cut short, since rounding could overflow.
 * Each call takes the next part out of a pair of numbers. */
RAPT_INLINE uint32_t take_part(int part, float *low, float *high) {
    if (PARTS == 1) return rapt_pack(MATRIX_TYPE, *low, *high);
    uint32_t pair = part == 1 ? rapt_pack(RAPT_BF16, *low, *high)
                              : rapt_float_bits(*low) >> 16 | (rapt_float_bits(*high) & ~0xffffU);
    *low -= rapt_unpack(RAPT_BF16, pair, 0);
    *high -= rapt_unpack(RAPT_BF16, pair, 1);
    return pair;
}

RAPT_INLINE void put_piece(panel to, int offset, rapt_piece piece) {
    RAPT_EACH (part, PARTS) {
        rapt_bytes16 bytes;
        RAPT_EACH (w, 4) bytes.word[w] = take_part(part, &piece.at[2 * w], &piece.at[2 * w + 1]);
        *(rapt_bytes16 *)rapt_shared(offset + plane(to, part).base - to.base) = bytes;
    }
}

RAPT_INLINE void move_wide_piece(panel to, int offset, const char *from, int type, bool present) {
    if (type == MATRIX_TYPE) {
        rapt_copy_async(offset, from, present);
    } else if (type == RAPT_F32) {
        put_piece(to, offset, present ? rapt_load_floats(from) : rapt_zero_piece());
    } else {
        rapt_bytes8 narrow = {{0, 0}};
        if (present) narrow = *(const rapt_bytes8 *)from;
        rapt_bytes16 bytes;
        RAPT_EACH (w, 4)
            bytes.word[w] = rapt_widen_fp8(MATRIX_TYPE, type, narrow.word[w / 2] >> 16 * (w % 2));
        *(rapt_bytes16 *)rapt_shared(offset) = bytes;
    }
}

RAPT_INLINE bool has_row(const source *from, int row) {
    return (uint32_t)row < (uint32_t)from->span.length;
}

/* Elements from the origin to a row. Clears *present if its page is bad. */
RAPT_INLINE int64_t row_offset(const rapt_problem *p, const source *from, int row, bool *present) {
    rapt_place place = {0, row};
    if (from->paged && *present) {
        place = rapt_key_place(p, from->entry, from->span.start + row);
        *present = place.entry >= 0;
    }
    return rapt_row_offset(from->tensor, place.entry, place.token, 0);
}

/* Eight threads take 64 columns of a row, so that each reads whole lines. */
RAPT_INLINE void load_wide(const rapt_problem *p, panel to, const source *from, int first_row,
                           int first_column) {
    int size = rapt_type_size(from->type);
    uint32_t thread = rapt_thread_anew();
    int near_row = (int)(thread / 8);
    int near_column = (int)(thread % 8 * 8);
    int columns_left = from->dim - first_column - near_column;
    const char *start = from->origin + (first_column + near_column) * size;
    const char *at = start;
    RAPT_EACH (pass, rapt_ceil_div(to.rows, THREADS / 8)) {
        int row = pass * (THREADS / 8);
        if (row + THREADS / 8 > to.rows && row + near_row >= to.rows) continue;
        bool present = has_row(from, first_row + row + near_row);
        if (from->paged || pass == 0) {
            at = start + row_offset(p, from, first_row + row + near_row, &present) * size;
        } else {
            at += from->tensor->stride[RAPT_TOKEN_AXIS] * (THREADS / 8 * size);
        }
        RAPT_EACH (line, rapt_ceil_div(to.width, 64)) {
            int column = 64 * line;
            if (column + 64 > to.width && column + near_column >= to.width) continue;
            move_wide_piece(to, rapt_tile_near(plane(to, 0), row, column, near_row, near_column),
                            at + column * size, from->type, present && column < columns_left);
        }
    }
}

RAPT_INLINE void load_any(const rapt_problem *p, panel to, const source *from, int first_row,
                          int first_column) {
    RAPT_NO_UNROLL
    for (int i = rapt_thread(); i < to.rows * (to.width / 8); i += THREADS) {
        int row = i / (to.width / 8);
        int column = i % (to.width / 8) * 8;
        bool present = has_row(from, first_row + row);
        int64_t offset = row_offset(p, from, first_row + row, &present);
        rapt_tensor head = *from->tensor;
        head.data = (void *)from->origin;
        rapt_piece_place place = rapt_piece_at(&head, from->type, offset, first_column + column,
                                               present ? from->dim : 0);
        put_piece(to, rapt_tile_at(plane(to, 0), row, column), rapt_load_piece(place));
    }
}

/* The panel is complete after await_loads. */
RAPT_INLINE void load_panel(const rapt_problem *p, panel to, const source *from, int first_row,
                            int first_column) {
    if (WIDE_IN || rapt_is_wide(from->tensor, from->dim)) {
        load_wide(p, to, from, first_row, first_column);
    } else {
        load_any(p, to, from, first_row, first_column);
    }
}

#endif
