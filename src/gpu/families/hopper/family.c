/* The Hopper family: which problems it takes. */
#include "gpu/families/hopper/common.h"
#include "gpu/families/portable/bias_gradient.h"

#include <string.h>

static rapt_features takes(const rapt_target *target, rapt_pass pass) {
    if (strcmp(target->arch, "sm_90") != 0) return 0;
    rapt_features both = RAPT_EXTENT_FEATURES | RAPT_HOOK_FEATURES | RAPT_FEATURE(BIAS) |
                         RAPT_MASK_FEATURES | RAPT_FEATURE(SINKS) | RAPT_FEATURE(DROPOUT) |
                         RAPT_FEATURE(WIDE_OUT) | RAPT_FEATURE(DETERMINISTIC) |
                         RAPT_FEATURE(INVARIANT);
    if (pass == RAPT_BACKWARD)
        return both | RAPT_FEATURE(D_LSE) | RAPT_FEATURE(D_BIAS) | RAPT_FEATURE(D_CAPTURED);
    return both | RAPT_FEATURE(FP8) | RAPT_FEATURE(FP8_CACHE) | RAPT_FEATURE(DESCALE) |
           RAPT_FEATURE(FAST_ACCUMULATE) | RAPT_FEATURE(PAGES) | RAPT_FEATURE(CACHE_INDEX) |
           RAPT_FEATURE(MAX_LOGIT) | RAPT_FEATURE(DRAFT_MASK);
}

static const char *refusal(const rapt_target *target, const rapt_problem *p, rapt_pass pass) {
    (void)target;
    bool fp8 = p->q.type == RAPT_E4M3;
    int step = 16 / rapt_type_size(p->k.type);
    int widest = RAPT_HOPPER_MAX_DIM * (pass == RAPT_FORWARD && !rapt_is_fp8(p->k.type) ? 2 : 1);
    if (p->dim_qk % step || p->dim_v % step || p->dim_qk > widest || p->dim_v > widest) {
        return "head dims must be multiples of 16 bytes, and at most 256, or 512 in forward over "
               "16-bit keys";
    }
    if (fp8 && p->dropout != 0.0f) return "it has no dropout in fp8";
    /* A carry after the last key that a row sees, which its tile decides, would round its sum. */
    bool hides_first_keys = p->window_left < RAPT_UNBOUNDED || p->chunk || rapt_is_masked(p);
    if (fp8 && p->flags & RAPT_INVARIANT && hides_first_keys) {
        return "in fp8 it is not invariant under a left window, chunks or masks";
    }
    if (pass == RAPT_BACKWARD) {
        if (rapt_bias_gradient_refusal(p)) return rapt_bias_gradient_refusal(p);
        if (!p->d_q.type && !p->d_k.type && !p->d_v.type) return "it needs d_q, d_k or d_v";
        if (p->d_q.type && p->queries.offsets && p->batch > 64 && p->batch * 16 > p->len_q &&
            !rapt_is_swarm(p)) {
            return "its workspace pads each sequence to a block, and these are too short";
        }
    }
    if ((rapt_padded_blocks(p, false, 4) + rapt_padded_blocks(p, true, 32)) * p->heads_q >
        1 << 30) {
        return "there are too many tiles to number";
    }
    return rapt_persistent_misfit(p, pass);
}

static rapt_status choose(const rapt_problem *p, rapt_settings *settings, rapt_choice *choice) {
    return choice->pass == RAPT_FORWARD ? rapt_hopper_choose_forward(p, settings, choice)
                                        : rapt_hopper_choose_backward(p, settings, choice);
}

static const char *misfit(const rapt_choice *choice, const rapt_problem *p) {
    bool staged = choice->pass == RAPT_FORWARD ? rapt_hopper_forward_stages_bias(choice)
                                               : rapt_hopper_backward_stages_bias(choice);
    if (staged && !rapt_hopper_stages_bias(p)) {
        return "bias needs contiguous rows, aligned to 16 bytes, at rising addresses";
    }
    if (choice->pass == RAPT_FORWARD && rapt_hopper_forward_gathers(choice) &&
        !rapt_hopper_gathers(p)) {
        return "the tokens of k and v must lie under 4 GiB apart";
    }
    if (choice->pass == RAPT_BACKWARD && rapt_hopper_backward_sums_bias(choice) &&
        !rapt_hopper_sums_bias(p)) {
        return "bias and d_bias need contiguous rows, aligned to 16 bytes, and len_k a multiple of "
               "8";
    }
    return rapt_persistent_misfit(p, choice->pass);
}

static rapt_status run(const rapt_choice *choice, const rapt_problem *p, void *workspace,
                       void *stream) {
    return choice->pass == RAPT_FORWARD ? rapt_hopper_run_forward(choice, p, workspace, stream)
                                        : rapt_hopper_run_backward(choice, p, workspace, stream);
}

const rapt_family rapt_hopper_family = {.name = "hopper",
                                        .takes = takes,
                                        .refusal = refusal,
                                        .choose = choose,
                                        .misfit = misfit,
                                        .run = run,
                                        .tangents = &rapt_hopper_tangents};
