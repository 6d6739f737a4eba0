/* The microkernels of one instruction set. The build compiles this file once for each, with
 * RAPT_SIMD naming its header and RAPT_SET its name. */
#include "cpu/kernels/convert.h"
#include "cpu/kernels/decode.h"
#include "cpu/kernels/score.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/tangent.h"

#ifdef tile_dot
#include "cpu/kernels/multiply_tiles.h"
#else
#include "cpu/kernels/multiply.h"
#endif

#define TEXT_OF(x) #x
#define TEXT(x) TEXT_OF(x)
#define TABLE_OF(set) rapt_kernels_##set
#define TABLE(set) TABLE_OF(set)

extern const rapt_loops RAPT_LOOPS(RAPT_SET);

const rapt_kernels TABLE(RAPT_SET) = {
    .name = TEXT(RAPT_SET),
    .lanes = LANES,
    .pack = PACK,
    .row_step = ROW_STEP,
    .depth_step = DEPTH_STEP,
    TILE_SIZES,
    THREAD_HOOKS,
    .widen = widen,
    .narrow = narrow,
    .stage = stage,
    .stage_across = stage_across,
    .transpose = transpose,
    .add = add,
    .dot = dot,
    .multiply = multiply,
    .hide = hide,
    .score = score,
    .clip = clip,
    .draw = draw,
    .softmax = softmax,
    .probabilities = probabilities,
    .gradient = gradient,
    .weigh = weigh,
    .gradient_tangent = gradient_tangent,
    .chunk_scores = chunk_scores,
    .chunk_values = chunk_values,
    .row_softmax = row_softmax,
    .loops = &RAPT_LOOPS(RAPT_SET),
};
