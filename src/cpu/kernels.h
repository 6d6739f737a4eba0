/* The microkernels: all that is compiled once for each instruction set. The passes are written
 * over this table, and call it a tile at a time.
 *
 * Scores are held transposed, as [key][query], so that each vector lane follows one query: the
 * softmax has no horizontal step, and a row's arithmetic does not depend on its neighbours.
 *
 * Operands of products are arrays of 32-bit words, declared as floats. A word holds `pack`
 * elements that are adjacent along the axis that is summed: one fp32, or two bf16. */
#ifndef RAPT_CPU_KERNELS_H
#define RAPT_CPU_KERNELS_H

#include "cpu/operations.h"
#include "rules/dropout.h"
#include "rules/score.h"

/* Rows of words; `pitch` counts the words from one row to the next. */
typedef struct rapt_matrix {
    float *at;
    int64_t pitch;
} rapt_matrix;

/* Rows of a caller's tensor. A null row reads as zeros. `step` is the last axis's stride. */
typedef struct rapt_rows {
    const void *const *at;
    int count, dim;
    rapt_type type;
    int64_t step;
} rapt_rows;

/* Rows that will soon be wanted. Products fetch them into the cache a few at a time as they go:
 * rows lie a page or so apart, where the processor's own prefetchers do not follow. */
typedef struct rapt_wish {
    const char *at;
    int64_t bytes;
} rapt_wish;

typedef struct rapt_wishes {
    rapt_wish *next, *end;
} rapt_wishes;

/* c[rows][columns] = a[rows][depth] b[depth][columns], with `depth` in words. */
typedef struct rapt_product {
    rapt_matrix c, a, b;
    int rows, columns, depth;
    bool add;           /* to what c holds */
    bool a_turned;      /* a is held as [depth][rows]; only with a pack of 1 */
    const float *decay; /* with `add` and a pack of 1, it may first multiply each column of c */
    rapt_wishes *wishes;
} rapt_product;

#define RAPT_CPU_MAX_ROWS 512

/* What differs between the query rows of a block, laid out for vector loads. */
typedef struct rapt_lanes {
    int32_t begin[RAPT_CPU_MAX_ROWS], end[RAPT_CPU_MAX_ROWS]; /* the columns that a row sees */
    int32_t row[RAPT_CPU_MAX_ROWS], head[RAPT_CPU_MAX_ROWS];
    uint32_t stream[4][RAPT_CPU_MAX_ROWS];                      /* of dropout */
    float reference[RAPT_CPU_MAX_ROWS], sum[RAPT_CPU_MAX_ROWS]; /* running, in forward */
    float decay[RAPT_CPU_MAX_ROWS]; /* the last tile's factor on those sums */
    float log_sum[RAPT_CPU_MAX_ROWS], delta[RAPT_CPU_MAX_ROWS]; /* in backward */
    float t_lse[RAPT_CPU_MAX_ROWS], t_delta[RAPT_CPU_MAX_ROWS]; /* in backward's tangent */
    int group; /* the lanes from one token to the next */
} rapt_lanes;

/* The scores of `keys` keys from `column` on, by `width` lanes from `lane` on. Every array has the
 * shape and pitch of `scores`, and is null when its option is off. */
typedef struct rapt_tile {
    rapt_lanes *lanes;
    int lane, width, column, keys;
    bool one_row; /* in decoding, the vectors run along the keys of the row in `lane` */
    int64_t pitch;
    float *scores;
    float scale;       /* positive; what `scores` has yet to be multiplied by */
    float *latent;     /* qv.v */
    float *addend;     /* the bias, or -inf where a mask hides the score */
    float *derivative; /* of the scores */
    float *bend;       /* likewise; see rapt_score */
    float *kept;       /* what multiplies a weight after the sum: dropout's and V's factors */
    float *given;      /* gets what score_mod is given */
    bool partial;      /* mask_mod may hide some of it */
    /* Products skip the last `corner_keys` keys of the first `corner_lanes` lanes. */
    int corner_keys, corner_lanes;
} rapt_tile;

/* A row's totals in forward's tangent: of P as stored, and of P T before and after it is stored. */
enum { RAPT_WEIGHTS, RAPT_WEIGHED, RAPT_WEIGHED_AS_STORED, RAPT_TANGENT_TOTALS };

/* What backward's tangent has for a tile, in arrays shaped as its scores. */
typedef struct rapt_tile_tangents {
    float scale;                /* of t_products */
    float *t_products;          /* the tangents of q.k */
    float *d_probs, *t_d_probs; /* dO.v and dO.t_v */
    float *across, *t_across;
} rapt_tile_tangents;

/* A few query rows against up to RAPT_CPU_CHUNK rows of a cache, read where they lie: `offset`
 * bytes past each of `at`. `dim` is a multiple of the lanes, and the type is not fnuz. */
#define RAPT_CPU_CHUNK 16
typedef struct rapt_chunk {
    const void *const *at;
    int64_t offset;
    const void *const *ahead; /* rows to prefetch meanwhile */
    int64_t ahead_offset, ahead_bytes;
    int count, dim, queries;
    rapt_type type;
} rapt_chunk;

typedef struct rapt_kernels {
    const char *name;
    int lanes, pack;
    int row_step, depth_step; /* what a product's rows, and its depth in elements, must divide by */
    int tile_rows, tile_keys, backward_rows, backward_keys; /* the best sizes of tile */

    /* Each thread brackets its use of `multiply` with these, which may be null. */
    void (*enter)(void), (*leave)(void);

    /* One row to fp32, padded with zeros to whole vectors; and back, times `gain`. */
    void (*widen)(float *to, const void *from, rapt_type type, int64_t step, int dim);
    void (*narrow)(void *to, rapt_type type, int64_t step, const float *from, int dim, float gain);
    /* Rows to operands, padded with zeros to whole vectors. `stage` packs along each row, and
     * `stage_across` packs neighbouring rows together. */
    void (*stage)(rapt_matrix to, const rapt_rows *rows);
    void (*stage_across)(rapt_matrix to, const rapt_rows *rows);
    /* Rounds both sizes up to whole vectors. */
    void (*transpose)(rapt_matrix to, rapt_matrix from, int rows, int columns);
    void (*add)(float *to, const float *from, int64_t count, float gain);
    float (*dot)(const float *a, const float *b, int count);
    void (*multiply)(const rapt_product *product);

    /* Sets row[n] to -inf where mask[n * step] is false. */
    void (*hide)(float *row, const uint8_t *mask, int64_t step, int count);
    void (*score)(rapt_tile *tile, const rapt_scoring *scoring);
    /* Sets to -inf the scores of these keys of the tile that are outside their row's band. */
    void (*clip)(const rapt_tile *tile, int first_key, int end_key);
    void (*draw)(const rapt_tile *tile, uint32_t threshold, int row_position, int key_position,
                 float gain);

    /* Updates each row's reference, sum and decay, and leaves the weights in `scores`, packed along
     * the keys. The decay multiplies the `dim` rows of `out`. */
    void (*softmax)(const rapt_tile *tile, float *out, int dim);
    /* Leaves fp32 probabilities in `scores`, from each row's reference and log_sum. */
    void (*probabilities)(const rapt_tile *tile);
    /* From the scores and dO.v. Leaves P in `scores` and dS in `d_probs`, both packed along the
     * queries. With a pack of 2, it also leaves dS in `across`, packed along the keys. */
    void (*gradient)(const rapt_tile *tile, float *d_probs, float *across);

    /* After `softmax`: turns the tangents of q.k, which lack `scale`, into the scores' tangents
     * times the weights, packed as those are. It adds to each lane's totals, which are a tile's
     * pitch apart. */
    void (*weigh)(const rapt_tile *tile, float *t_products, float scale, float *totals);
    /* As `gradient`, but it leaves P's tangent in `scores`, and dS's in t_d_probs and t_across. */
    void (*gradient_tangent)(const rapt_tile *tile, const rapt_tile_tangents *arrays);

    /* Decoding, where scores are [query][key] and the lanes run along the head dim. */
    void (*chunk_scores)(rapt_matrix scores, rapt_matrix queries, const rapt_chunk *keys);
    void (*chunk_values)(rapt_matrix out, rapt_matrix weights, const rapt_chunk *values);
    void (*row_softmax)(float *scores, int keys, float scale, float *reference, float *sum,
                        float *out, int dim);

    const rapt_loops *loops;
} rapt_kernels;

RAPT_INLINE int rapt_round_up(int x, int step) {
    return rapt_ceil_div(x, step) * step;
}

/* The matrix that starts at a row and column of another. */
RAPT_INLINE rapt_matrix rapt_matrix_at(rapt_matrix m, int64_t row, int64_t column) {
    rapt_matrix part = {m.at + row * m.pitch + column, m.pitch};
    return part;
}

#endif
