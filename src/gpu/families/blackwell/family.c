/* The Blackwell family: which problems it takes. */
#include "gpu/families/blackwell/passes.h"
#include "gpu/families/portable/bias_gradient.h"

#include <string.h>

static rapt_features takes(const rapt_target *target, rapt_pass pass) {
    if (strcmp(target->arch, "sm_100") != 0 && strcmp(target->arch, "sm_103") != 0) return 0;
    rapt_features both = RAPT_EXTENT_FEATURES | RAPT_HOOK_FEATURES | RAPT_FEATURE(BIAS) |
                         RAPT_FEATURE(SINKS) | RAPT_FEATURE(WIDE_OUT) | RAPT_FEATURE(DETERMINISTIC);
    if (pass == RAPT_BACKWARD)
        return both | RAPT_FEATURE(D_LSE) | RAPT_FEATURE(D_BIAS) | RAPT_FEATURE(D_CAPTURED);
    if (pass != RAPT_FORWARD) return 0;
    return both | RAPT_FEATURE(FP8) | RAPT_FEATURE(DESCALE) | RAPT_FEATURE(FAST_ACCUMULATE) |
           RAPT_FEATURE(PAGES) | RAPT_FEATURE(CACHE_INDEX) | RAPT_FEATURE(MAX_LOGIT) |
           RAPT_FEATURE(INVARIANT);
}

static const char *backward_refusal(const rapt_problem *p) {
    if (!p->d_q.type && !p->d_k.type && !p->d_v.type) return "it needs d_q, d_k or d_v";
    /* Tiles of keys add to dQ in any order, and only a sum of two does not depend on it. */
    if (p->flags & RAPT_DETERMINISTIC && p->d_q.type && p->len_k > 2 * BLACKWELL_TILE)
        return "its d_q is deterministic only up to 256 keys";
    bool too_short = p->queries.offsets && p->batch > 64 && p->batch * 16 > p->len_q;
    return too_short ? "its workspace pads each sequence to a block, and these are too short"
                     : rapt_bias_gradient_refusal(p);
}

static const char *refusal(const rapt_target *target, const rapt_problem *p, rapt_pass pass) {
    if (target->is_relative) return "it needs a compiler that knows the card's own architecture";
    int step = 16 / rapt_type_size(p->q.type), widest_qk = pass == RAPT_FORWARD ? 192 : 128;
    if (p->dim_qk % step || p->dim_v % step || p->dim_qk > widest_qk || p->dim_v > 128) {
        return "head dims must be multiples of 16 bytes, and at most 128, or 192 for q and k in "
               "forward";
    }
    int64_t tiles = rapt_padded_blocks(p, false, 8) + rapt_padded_blocks(p, true, BLACKWELL_TILE);
    if (tiles * p->heads_q > 1 << 30) return "there are too many tiles to number";
    if (pass == RAPT_BACKWARD && backward_refusal(p)) return backward_refusal(p);
    return rapt_persistent_misfit(p, pass);
}

static rapt_status choose(const rapt_problem *p, rapt_settings *settings, rapt_choice *choice) {
    if (choice->pass == RAPT_FORWARD) return rapt_blackwell_choose_forward(p, settings, choice);
    return rapt_blackwell_choose_backward(p, settings, choice);
}

static const char *misfit(const rapt_choice *choice, const rapt_problem *p) {
    return rapt_persistent_misfit(p, choice->pass);
}

static rapt_status run(const rapt_choice *choice, const rapt_problem *p, void *workspace,
                       void *stream) {
    if (choice->pass == RAPT_FORWARD)
        return rapt_blackwell_run_forward(choice, p, workspace, stream);
    return rapt_blackwell_run_backward(choice, p, workspace, stream);
}

const rapt_family rapt_blackwell_family = {.name = "blackwell",
                                           .unproven = true,
                                           .takes = takes,
                                           .refusal = refusal,
                                           .choose = choose,
                                           .misfit = misfit,
                                           .run = run};
