/* Chooses and launches Hopper's dBias kernel. */
#include "gpu/families/portable/bias_gradient.h"
#include "gpu/families/hopper/common.h"
#include "gpu/families/hopper/device/bias_gradient_arguments.h"

/* How many indices along an axis are summed into one element. */
static int summed(const rapt_problem *p, int axis) {
    if (p->d_bias.stride[axis]) return 1;
    return (int)(axis == RAPT_BATCH_AXIS ? p->batch : p->heads_q);
}

static int64_t tile_count(const rapt_problem *p) {
    return p->batch / summed(p, RAPT_BATCH_AXIS) * (p->heads_q / summed(p, RAPT_HEAD_AXIS)) *
           rapt_ceil_div((int)p->len_q, BIAS_TILE) * rapt_ceil_div((int)p->len_k, BIAS_TILE);
}

bool rapt_hopper_sums_bias(const rapt_problem *p) {
    if (!p->d_bias.type || !rapt_hopper_stages_bias(p) || p->queries.offsets || p->queries.starts) {
        return false;
    }
    /* One tile of the bias must serve all that is summed. */
    if (summed(p, RAPT_BATCH_AXIS) > 1 && p->bias.stride[RAPT_BATCH_AXIS]) return false;
    if (summed(p, RAPT_HEAD_AXIS) > 1 && p->bias.stride[RAPT_HEAD_AXIS]) return false;
    return p->len_k % 8 == 0 && tile_count(p) <= 1 << 30 &&
           rapt_map_reaches(rapt_query_view(p, &p->d_bias, p->len_k));
}

bool rapt_hopper_choose_bias_gradient(const rapt_problem *p, int entry_rows,
                                      rapt_settings *settings, rapt_choice *choice,
                                      rapt_status *status) {
    /* The portable kernel can also share out the sums, which a small bias needs. */
    bool able = rapt_hopper_sums_bias(p);
    bool fills = able && 4 * tile_count(p) >= rapt_usable_processors(choice, p);
    if (!rapt_ranged_setting(settings, "bias_tiles", fills, 0, able, status)) return false;

    rapt_variant *v = &choice->variants[RAPT_BIAS_GRADIENT_SLOT];
    rapt_start_specific(v, "gpu/families/hopper/device/bias_gradient.cu", "hopper_dbias",
                        BIAS_THREADS);
    rapt_define_scores(v, p, offsetof(bias_gradient_arguments, p));
    rapt_define_number(v, "DIM_QK", "_d", rapt_hopper_round(p->dim_qk, 16));
    rapt_define_number(v, "DIM_V", "v", rapt_hopper_round(p->dim_v, 16));
    rapt_define_number(v, "ENTRY_ROWS", "_q", entry_rows);
    rapt_define(v, "STAGED_BIAS", 1);
    v->shared_bytes = BIAS_SHARED_BYTES;
    return true;
}

rapt_status rapt_hopper_run_bias_gradient(const rapt_choice *choice, const backward_arguments *b,
                                          void *stream) {
    const rapt_problem *p = &b->p;
    bias_gradient_arguments a = {
        .w = b->w,
        .tiles = (int)tile_count(p),
        .summed_batch = summed(p, RAPT_BATCH_AXIS),
        .summed_heads = summed(p, RAPT_HEAD_AXIS),
        .tile_map = b->tile_map,
        .p = *p,
    };
    const rapt_map_boxes maps[] = {
        {rapt_query_view(p, &p->q, p->dim_qk), BIAS_TILE, true, &a.q, &a.q_axes},
        {rapt_key_view(p, &p->k, p->dim_qk), BIAS_TILE, true, &a.k, &a.k_axes},
        {rapt_key_view(p, &p->v, p->dim_v), BIAS_TILE, true, &a.v, &a.v_axes},
        {rapt_query_view(p, &p->d_out, p->dim_v), BIAS_TILE, true, &a.d_out, &a.d_out_axes},
        {rapt_query_view(p, &p->bias, p->len_k), BIAS_TILE, true, &a.bias, &a.bias_axes},
    };
    RAPT_TRY(rapt_maps_make(maps, sizeof maps / sizeof *maps));
    rapt_launch launch = {rapt_min(rapt_usable_processors(choice, p), a.tiles), 0, true, &a,
                          sizeof a};
    return rapt_gpu_launch(choice->kernels[RAPT_BIAS_GRADIENT_SLOT], &launch, stream);
}
