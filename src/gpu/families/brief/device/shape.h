/* What the host and the brief kernels agree on: a variant's parameters, the shared-memory map that
 * follows from them, and the kernels' arguments.
 *
 * Each warp of a block owns 16 queries. A block *walks*: it takes a run of batch entries, which
 * keeps a shared bias on chip, or else a run of one sequence's queries, which keeps its keys. */
#ifndef RAPT_BRIEF_SHAPE_H
#define RAPT_BRIEF_SHAPE_H

#include "gpu/prim/tile.h"
#include "rules/divisor.h"
#include "rules/number.h"

#define RAPT_BRIEF_FIELDS(X)                                                                       \
    X(backward, BACKWARD)                                                                          \
    X(dim, DIM) /* the wider head dim, padded */                                                   \
    X(warps, WARPS)                                                                                \
    X(key_blocks, KEY_BLOCKS) /* of 16 keys, in a tile */                                          \
    X(key_tiles, KEY_TILES)   /* at most; backward says only whether there is more than 1 */       \
    X(keeps_keys, KEEPS_KEYS) /* it walks the queries, not the batch */                            \
    X(steps, STEPS)           /* for each batch entry, at most; 1 if it keeps its keys */          \
    X(groups, GROUPS)         /* its products are wgmma */                                         \
    X(masks, MASKS)                                                                                \
    X(bias_gradient, BIAS_GRADIENT)                                                                \
    X(occupancy, OCCUPANCY)

#define RAPT_BRIEF_MOST_KEY_BLOCKS 8

enum { RAPT_BRIEF_NO_MASK, RAPT_BRIEF_MASKS_KEYS, RAPT_BRIEF_MASKS_SCORES };
enum { RAPT_BRIEF_NO_D_BIAS, RAPT_BRIEF_WRITES_D_BIAS, RAPT_BRIEF_SUMS_D_BIAS };

#define RAPT_BRIEF_MEMBER(field, macro) int field;
typedef struct rapt_brief_shape {
    RAPT_BRIEF_FIELDS(RAPT_BRIEF_MEMBER)
    int bias_type;
} rapt_brief_shape;

/* In bytes. There are two stages of queries, each Q or, in backward, Q, dO and O. There are two of
 * K and V, unless the keys are kept. Backward then has P and dS. Last comes each step's bias, where
 * an fp32 one takes two tiles: its high halves and its low. */
typedef struct rapt_brief_map {
    int query_tile, key_tile, score_tile;
    int query_stage, key_stage, bias_step;
    int keys, scores, bias, end;
} rapt_brief_map;

RAPT_INLINE rapt_brief_map rapt_brief_map_of(rapt_brief_shape s) {
    rapt_brief_map map;
    int pitch = s.dim == 32 ? 64 : RAPT_TILE_PITCH(s.dim);
    map.query_tile = 16 * s.warps * pitch;
    map.key_tile = 16 * s.key_blocks * pitch;
    map.score_tile = 16 * s.warps * RAPT_TILE_PITCH(16 * s.key_blocks);
    map.query_stage = (s.backward ? 3 : 1) * map.query_tile;
    map.key_stage = s.keeps_keys ? 0 : 2 * map.key_tile;
    map.bias_step = s.bias_type ? rapt_type_size(s.bias_type) / 2 * map.score_tile : 0;
    map.keys = 2 * map.query_stage;
    map.scores = map.keys + map.key_stage + 2 * map.key_tile;
    map.bias = map.scores + (s.backward ? 2 * map.score_tile : 0);
    map.end = map.bias + s.steps * map.bias_step;
    return map;
}

/* A tensor's fp32 sums in the workspace, as [part][batch][head][row][column] of 16x16 blocks. */
typedef struct rapt_brief_sums {
    float *data;
    int parts, batch, heads, rows, columns;
} rapt_brief_sums;

RAPT_INLINE float *rapt_brief_sums_at(const rapt_brief_sums *s, int part, int batch, int head,
                                      int row, int column) {
    int64_t matrix = ((int64_t)part * s->batch + batch) * s->heads + head;
    return s->data + ((matrix * s->rows + row) * s->columns + column) * 256;
}

/* A tensor whose rows move 16 bytes at a time. Its strides count bytes, and fit 32 bits so that a
 * multiple takes one instruction. */
typedef struct rapt_brief_rows {
    char *data;
    uint32_t batch, token, head;
    int length, dim;
} rapt_brief_rows;

/* Blocks are numbered by head first, so that those which read one line of memory run together; then
 * by `fixed`, the coordinate that they do not walk; then by their share of the walk. */
typedef struct rapt_brief_arguments {
    rapt_problem problem;
    rapt_divisor heads, fixed, group, query_tiles, key_tiles;
    int walk, walk_end;
    rapt_brief_rows q, k, v, out, d_out, d_q, d_k, d_v;
    rapt_brief_rows bias; /* with no data, it is read a number at a time */
    struct {
        rapt_brief_sums d_q, d_k, d_v, d_bias;
    } sums; /* with no data, the tensor is written directly */
} rapt_brief_arguments;

#define RAPT_BRIEF_FINISH_WARPS 8
#define RAPT_BRIEF_FINISH_PITCH 20 /* floats */

typedef struct rapt_brief_finish_arguments {
    rapt_brief_sums sums;
    rapt_tensor to;
    int rows, columns;
    int team; /* the warps that share a block's parts; a power of two */
    float scale;
} rapt_brief_finish_arguments;

#endif
