/* DeepSeek's fp8 cache rows. A row is a key, and its first 512 values are also the value. It starts
 * with a narrow part in e4m3, which has a scale for each group, and ends with 64 values in bf16.
 *
 *   RAPT_ROWS_656   a token: 512 e4m3, 4 fp32 scales, 64 bf16
 *   RAPT_ROWS_584   a page:  448 e4m3 and 64 bf16 for each token; then 8 bytes for each token,
 *                            which are 7 scales in e8m0 and a byte of padding
 *
 * The narrow and the wide part of a row each start on a multiple of RAPT_ROW_ALIGNMENT bytes. */
#ifndef RAPT_RULES_FP8_ROWS_H
#define RAPT_RULES_FP8_ROWS_H

#include "rules/number.h"
#include "rules/sequence.h"

#define RAPT_ROW_WIDE_DIM 64
#define RAPT_ROW_VALUE_DIM 512
#define RAPT_ROW_ALIGNMENT 16

#define RAPT_ROW_BYTES(type) ((type) == RAPT_ROWS_656 ? 656 : 584)
#define RAPT_ROW_NARROW_DIM(type) ((type) == RAPT_ROWS_656 ? 512 : 448)
#define RAPT_ROW_DIM(type) (RAPT_ROW_NARROW_DIM(type) + RAPT_ROW_WIDE_DIM)
/* Where the wide part lies, from the narrow one. */
#define RAPT_ROW_WIDE_BYTE(type) ((type) == RAPT_ROWS_656 ? 528 : 448)
/* The narrow values that share a scale. */
#define RAPT_ROW_GROUP(type) ((type) == RAPT_ROWS_656 ? 128 : 64)

typedef struct rapt_fp8_row {
    uint8_t *narrow, *scales;
    uint16_t *wide;
} rapt_fp8_row;

/* `type` is the cache's, given apart so that a kernel can fix it. The place must exist. */
RAPT_INLINE rapt_fp8_row rapt_fp8_row_at(const rapt_tensor *cache, int type, int64_t page_size,
                                         rapt_place place) {
    uint8_t *entry = (uint8_t *)cache->data + place.entry * cache->stride[RAPT_BATCH_AXIS];
    rapt_fp8_row row;
    if (type == RAPT_ROWS_656) {
        row.narrow = entry + place.token * cache->stride[RAPT_TOKEN_AXIS];
        row.scales = row.narrow + 512;
    } else {
        row.narrow = entry + (int64_t)place.token * 576;
        row.scales = entry + page_size * 576 + (int64_t)place.token * 8;
    }
    row.wide = (uint16_t *)(row.narrow + RAPT_ROW_WIDE_BYTE(type));
    return row;
}

/* e8m0 is an exponent alone: 0 stands for 2^-127, and 255 for NaN. */
RAPT_INLINE float rapt_e8m0_value(uint32_t bits) {
    return rapt_bits_float(bits << 23 | (bits == 0 || bits == 255 ? 1U << 22 : 0));
}

RAPT_INLINE float rapt_fp8_row_scale(int type, rapt_fp8_row row, int group) {
    if (type == RAPT_ROWS_656) return ((const float *)row.scales)[group];
    return rapt_e8m0_value(row.scales[group]);
}

/* Writes and returns a group's scale: the least power of two, from 2^-13 up, that brings its
 * largest magnitude within e4m3's 448. DeepSeek's own caches have the same. */
RAPT_INLINE float rapt_fp8_row_set_scale(int type, rapt_fp8_row row, int group, float largest,
                                         bool writes) {
    uint32_t biased =
        (uint32_t)rapt_max((int)((rapt_float_bits(largest) + 0x1fffff) >> 23) - 8, 127 - 13);
    if (writes && type == RAPT_ROWS_656) ((float *)row.scales)[group] = rapt_e8m0_value(biased);
    if (writes && type == RAPT_ROWS_584) row.scales[group] = (uint8_t)biased;
    return rapt_e8m0_value(biased);
}

#endif
