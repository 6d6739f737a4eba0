/* The latent family: one shared head of 512 columns that are both key and value, with or without 64
 * more that are key alone. A plan does not bind where v lies, so a later family stands by for runs
 * whose layout is another. */
#include "core/tensors.h"
#include "gpu/families/latent/common.h"

#include <string.h>

static rapt_features takes(const rapt_target *target, rapt_pass pass) {
    if (strcmp(target->arch, "sm_90") != 0) return 0;
    rapt_features both = RAPT_EXTENT_FEATURES | RAPT_FEATURE(KEY_INDICES) | RAPT_FEATURE(SINKS);
    if (pass == RAPT_BACKWARD) return both | RAPT_FEATURE(D_LSE);
    return both | RAPT_FEATURE(WIDE_OUT) | RAPT_FEATURE(QV) | RAPT_FEATURE(FP8_ROWS) |
           RAPT_FEATURE(PAGES) | RAPT_FEATURE(CACHE_INDEX) | RAPT_FEATURE(MAX_LOGIT) |
           RAPT_FEATURE(DETERMINISTIC);
}

static bool is_aligned(const rapt_tensor *t) {
    uint64_t bits = (uint64_t)t->stride[RAPT_BATCH_AXIS] | (uint64_t)t->stride[RAPT_TOKEN_AXIS] |
                    (uint64_t)t->stride[RAPT_HEAD_AXIS];
    return !t->type || (t->stride[RAPT_LAST_AXIS] == 1 &&
                        (bits * rapt_type_size(t->type) | (uintptr_t)t->data) % 16 == 0);
}

static const char *layout_misfit(const rapt_problem *p) {
    if (!p->qv.type && !rapt_v_is_in_k(p))
        return "v must be the first columns of k, unless qv is given";
    bool keys =
        rapt_is_fp8_rows(p->k.type) || (rapt_map_reaches(rapt_key_view(p, &p->k, p->dim_qk)) &&
                                        rapt_map_reaches(rapt_key_view(p, &p->v, p->dim_v)));
    bool gradients = is_aligned(&p->d_out) && is_aligned(&p->d_q);
    if (keys && gradients && is_aligned(&p->q) && is_aligned(&p->qv) && is_aligned(&p->out))
        return NULL;
    return "its tensors need contiguous rows, aligned to 16 bytes, at rising addresses";
}

static const char *refusal(const rapt_target *target, const rapt_problem *p, rapt_pass pass) {
    (void)target;
    int64_t rotary = p->dim_qk - (p->qv.type ? 0 : LATENT_DIM);
    if (p->heads_kv != 1 || p->dim_v != LATENT_DIM || (rotary && rotary != LATENT_ROTARY_DIM))
        return "it needs one KV head, dim_v 512, and dim_qk 576 or 512, or 64 with qv";
    if (p->k.type == RAPT_ROWS_584 && p->page_size % 2)
        return "it reads the scales of 584-byte rows in pairs, so page_size must be even";
    if (p->len_q * p->heads_q > INT32_MAX / 2) return "len_q times heads_q must be under 2^30";
    if (pass == RAPT_BACKWARD) {
        if (!p->key_indices.type) return "its backward needs key_indices";
        if (p->batch * (p->len_q > p->len_k ? p->len_q : p->len_k) > INT32_MAX &&
            !(p->queries.offsets && p->keys.offsets))
            return "the batch must have under 2^31 tokens";
    }
    return layout_misfit(p);
}

/* A few rows are bound by memory, and the decode family starts and joins them sooner. */
static bool defers(const rapt_target *target, const rapt_problem *p, rapt_pass pass) {
    (void)target, (void)pass;
    return rapt_longest_queries(p) * p->heads_q <= 16 && !p->key_indices.type &&
           !rapt_is_fp8_rows(p->k.type);
}

static bool has_standby(const rapt_choice *choice) {
    return ((const rapt_latent_config *)choice->config)->has_standby;
}

static rapt_status choose(const rapt_problem *p, rapt_settings *settings, rapt_choice *choice) {
    ((rapt_latent_config *)choice->config)->has_standby =
        !settings->family[0] && !rapt_is_fp8_rows(p->k.type);
    return choice->pass == RAPT_FORWARD ? rapt_latent_choose_forward(p, settings, choice)
                                        : rapt_latent_choose_backward(p, settings, choice);
}

static const char *misfit(const rapt_choice *choice, const rapt_problem *p) {
    return has_standby(choice) ? NULL : layout_misfit(p);
}

static bool leaves(const rapt_choice *choice, const rapt_problem *p, void *workspace,
                   rapt_problem *rest) {
    *rest = *p;
    return has_standby(choice) && (!workspace || layout_misfit(p));
}

static rapt_status run(const rapt_choice *choice, const rapt_problem *p, void *workspace,
                       void *stream) {
    if (layout_misfit(p)) return RAPT_OK;
    return choice->pass == RAPT_FORWARD ? rapt_latent_run_forward(choice, p, workspace, stream)
                                        : rapt_latent_run_backward(choice, p, workspace, stream);
}

const rapt_family rapt_latent_family = {.name = "latent",
                                        .optional = true,
                                        .few_variants = true,
                                        .takes = takes,
                                        .refusal = refusal,
                                        .defers = defers,
                                        .choose = choose,
                                        .misfit = misfit,
                                        .run = run,
                                        .leaves = leaves};
