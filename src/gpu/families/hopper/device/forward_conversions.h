/* What the converters do to an fp8 tile, in place, before the products can read it. */
#ifndef RAPT_HOPPER_FORWARD_CONVERSIONS_H
#define RAPT_HOPPER_FORWARD_CONVERSIONS_H

#include "gpu/families/hopper/device/forward_common.h"

/* A lane's part of eight rows of one fp8 panel: both halves of the panel, in two of the rows. */
typedef struct narrow_rows {
    rapt_bytes8 bytes[2][2];
} narrow_rows;

/* The two rows that half a warp reads at once lie 4 apart, and so in different banks. */
RAPT_INLINE int widened_row(int lane, int pass) {
    return (lane >> 1 & 4) + (lane >> 4) + 2 * pass;
}

RAPT_INLINE narrow_rows read_narrow(int rows_at, int lane) {
    narrow_rows narrow;
    RAPT_EACH (pass, 2) {
        int at = rapt_tile_offset(0, widened_row(lane, pass), (lane & 7) >> 1) + 8 * (lane & 1);
        RAPT_EACH (half, 2) {
            narrow.bytes[pass][half] =
                *(const rapt_bytes8 *)rapt_shared(rows_at + (at ^ 64 * half));
        }
    }
    return narrow;
}

RAPT_INLINE void write_wide(int rows_at, int lane, int type, narrow_rows narrow, int halves) {
    RAPT_EACH (pass, 2) {
        int at = rapt_tile_offset(0, widened_row(lane, pass), lane & 7);
        RAPT_EACH (half, halves) {
            rapt_bytes16 wide;
            RAPT_EACH (n, 4) {
                uint32_t pair = narrow.bytes[pass][half].word[n / 2] >> 16 * (n % 2);
                wide.word[n] = rapt_widen_fp8(type, CACHE_TYPE, pair);
            }
            *(rapt_bytes16 *)rapt_shared(rows_at + half * TILE_K * RAPT_PANEL_BYTES + at) = wide;
        }
    }
}

/* Widens a converter's rows to `type`, eight at a time. An fp8 panel becomes two, which overwrite
 * only itself and those before it. */
RAPT_INLINE void widen_tile(landing from, int type, int converter) {
    const int panel_bytes = TILE_K * RAPT_PANEL_BYTES, group_bytes = 8 * RAPT_PANEL_BYTES;
    const int groups = TILE_K / CONVERTERS / 8, count = groups * shared_panels(from.dim, 1);
    int lane = rapt_thread_anew() & 31;
    int narrow_at = from.tile + converter * groups * group_bytes;
    int wide_at = narrow_at - widening_room(from.dim);
    narrow_rows next = read_narrow(narrow_at, lane);
    RAPT_EACH (n, count) {
        narrow_rows rows = next;
        /* Every lane has read the rows that are now overwritten. */
        rapt_warp_barrier();
        if (n + 1 < count) {
            int ahead = (n + 1) / groups * panel_bytes + (n + 1) % groups * group_bytes;
            next = read_narrow(narrow_at + ahead, lane);
        }
        int panel = 2 * (n / groups);
        write_wide(wide_at + panel * panel_bytes + n % groups * group_bytes, lane, type, rows,
                   rapt_min(shared_panels(from.dim, 2) - panel, 2));
    }
}

/* A square has 8 by 8 blocks of 16 by 16 bytes. Moving along its diagonal changes these bits of an
 * offset. */
#define DIAGONAL_STEP (16 * RAPT_PANEL_BYTES + 16)

/* The n-th of the four blocks (i, i ^ distance) that, with their mirror images, cover a distance.
 * On the diagonal, where a block is its own image, its neighbour takes that place. */
RAPT_INLINE int paired_block(int distance, int n) {
    int bit = distance ? distance & -distance : 1;
    return n / bit * 2 * bit + n % bit;
}

/* Transposes the blocks (i, i ^ distance) of a square whose first `keys` by `columns` matter. The
 * lower half of a warp gives the addresses of one block, and the upper half those of its partner.
 */
RAPT_INLINE void transpose_blocks(int square, int keys, int columns, int distance) {
    int lane = rapt_thread_anew() & 31;
    int partner = (lane >> 4) * rapt_max(distance, 1) * DIAGONAL_STEP;
    int from = rapt_tile_offset(0, lane & 15, distance) ^ partner;
    /* A lane gets two neighbouring columns. The upper half of the warp stores the odd one first, so
     * that a matrix's eight rows fall in different banks. */
    int column = 2 * (lane & 7) + ((lane >> 3 ^ lane >> 2) & 1);
    int to = rapt_tile_offset(0, 16 * distance + column, 0) ^ partner;
    uint32_t first_bytes = lane >> 4 ? 0x7531 : 0x6420;
    RAPT_EACH (batch, 2) {
        uint32_t words[2][4];
        bool matters[2];
        RAPT_EACH (n, 2) {
            int i = paired_block(distance, 2 * batch + n), j = i ^ distance;
            matters[n] = (16 * i < keys && 16 * j < columns) || (16 * j < keys && 16 * i < columns);
            if (matters[n]) rapt_ldmatrix(words[n], square + (from ^ i * DIAGONAL_STEP), true);
        }
        RAPT_EACH (n, 2) {
            if (!matters[n]) continue;
            uint32_t rows[4];
            RAPT_EACH (m, 4) {
                rows[m] =
                    rapt_permute(words[n][m & 2], words[n][m | 1], first_bytes ^ (m & 1) * 0x1111);
            }
            int i = paired_block(distance, 2 * batch + n);
            rapt_stmatrix(square + (to ^ i * DIAGONAL_STEP), rows, false);
        }
    }
}

/* fp8 products cannot transpose, so V becomes (columns, keys). Each 16 keys go in the order 0, 1,
 * 8, 9, 2, 3, 10, 11 and so on, in which a thread holds their weights. `converter` is a constant.
 */
RAPT_INLINE void transpose_tile(int tile, int converter) {
    RAPT_ASSUME(!TRANSPOSES || TILE_K <= FORWARD_SQUARE || DIM_V <= FORWARD_SQUARE,
                "with one row or column of squares, each stays where it landed");
    RAPT_EACH (n, rapt_ceil_div(rapt_max(TILE_K, DIM_V), FORWARD_SQUARE)) {
        int keys = TILE_K - (TILE_K > FORWARD_SQUARE ? n * FORWARD_SQUARE : 0);
        int columns = DIM_V - (DIM_V > FORWARD_SQUARE ? n * FORWARD_SQUARE : 0);
        RAPT_EACH (k, 8 / CONVERTERS) {
            transpose_blocks(tile + n * FORWARD_SQUARE * FORWARD_SQUARE, keys, columns,
                             CONVERTERS * k + converter);
        }
    }
}

#endif
