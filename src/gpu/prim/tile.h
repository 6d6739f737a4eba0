/* A matrix of 16-bit numbers in shared memory, laid out so that fragments load without bank
 * conflicts: rows of whole 128-byte lines are swizzled, and other rows are padded. */
#ifndef RAPT_PRIM_TILE_H
#define RAPT_PRIM_TILE_H

#include "rules/base.h"

/* Bytes in a row of `width` numbers, a multiple of 16. */
#define RAPT_TILE_PITCH(width) (2 * (width) + ((width) % 64 ? 16 : 0))

typedef struct rapt_tile {
    int base; /* bytes into shared memory, a multiple of 16; of 128 for speed */
    int width;
    bool packed; /* its rows of 32 numbers are swizzled too, and take 64 bytes */
} rapt_tile;

RAPT_INLINE rapt_tile rapt_tile_of(int base, int width) {
    rapt_tile tile = {base, width, false};
    return tile;
}

/* The shared-memory offset of element (row + near_row, column + near_column). `row` is a multiple
 * of 8, and `column` has no bit in common with `near_column`. Pass what varies by lane as the near
 * parts: then an unrolled loop needs few address registers. Eight columns stay together. */
RAPT_INLINE int rapt_tile_near(rapt_tile tile, int row, int column, int near_row, int near_column) {
    if (tile.packed) {
        int inside = (near_row * 64 + (2 * near_column ^ (near_row & 6) << 3)) ^ 2 * column;
        return tile.base + row * 64 + inside;
    }
    int pitch = RAPT_TILE_PITCH(tile.width);
    if (tile.width % 64)
        return tile.base + (row * pitch + 2 * column) + (near_row * pitch + 2 * near_column);
    int near = (near_row * pitch + (2 * near_column ^ (near_row & 7) << 4)) ^ 2 * (column & 63);
    return tile.base + (row * pitch + 2 * (column & ~63)) + near;
}

RAPT_INLINE int rapt_tile_at(rapt_tile tile, int row, int column) {
    return rapt_tile_near(tile, 0, 0, row, column);
}

#endif
