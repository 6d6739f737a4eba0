#include "gpu/persistent/planning.h"

#include <math.h>

void rapt_start_specific(rapt_variant *v, const char *source, const char *name, int threads) {
    rapt_variant_start(v, source, name, threads);
    v->suffix[0] = 'a';
}

void rapt_define_scores(rapt_variant *v, const rapt_problem *p, size_t problem_at) {
    rapt_define_type(v, "TYPE", NULL, p->q.type, RAPT_ABSENT);
    rapt_define_steps(v, p, problem_at);
    rapt_define_option(v, "MASKS", "masks", rapt_is_masked(p));
    rapt_define_option(v, "DROPOUT", "dropout", p->dropout != 0.0f);
}

int rapt_ranged_setting(rapt_settings *settings, const char *name, int otherwise, int low, int high,
                        rapt_status *status) {
    int value = rapt_setting(settings, name, otherwise);
    if (value >= low && value <= high) return value;
    if (*status == RAPT_OK) {
        *status =
            rapt_fail(RAPT_UNSUPPORTED, "kernels sets %s=%d, but here it must be from %d to %d",
                      name, value, low, high);
    }
    return low;
}

bool rapt_work_differs(const rapt_problem *p) {
    return p->window_left < RAPT_UNBOUNDED || p->window_right < RAPT_UNBOUNDED || p->chunk ||
           rapt_is_masked(p) || rapt_is_ragged(&p->queries) || rapt_is_ragged(&p->keys);
}

int64_t rapt_padded_blocks(const rapt_problem *p, bool keys, int block_tokens) {
    return padded_block_count(keys ? &p->keys : &p->queries, (int)(keys ? p->len_k : p->len_q),
                              (int)p->batch, block_tokens);
}

int rapt_usable_processors(const rapt_choice *choice, const rapt_problem *p) {
    return rapt_max(choice->target.processors - (int)p->reserved_sms, 1);
}

static const char *unreachable_tensor(const rapt_problem *p, rapt_pass pass) {
#define REACH(side, tensor, dim)                                                                   \
    if (!rapt_map_reaches(rapt_##side##_view(p, &p->tensor, p->dim))) {                            \
        return #tensor " needs contiguous rows, aligned to 16 bytes, at rising addresses";         \
    }
    REACH(query, q, dim_qk)
    REACH(key, k, dim_qk)
    REACH(key, v, dim_v)
    REACH(query, out, dim_v)
    if (pass == RAPT_FORWARD) return NULL;
    REACH(query, d_out, dim_v)
    REACH(query, d_q, dim_qk)
    REACH(key, d_k, dim_qk)
    REACH(key, d_v, dim_v)
    return NULL;
#undef REACH
}

/* The kernels fold scale / softcap into one number, and multiply the cap or scale by log2(e). */
static const char *unfoldable_scale(const rapt_problem *p) {
    double scale = fabs((double)p->scale), cap = p->softcap;
    bool far_apart = cap && scale && (scale < 0x1p-126 * cap || scale > 0x1p100 * cap);
    if (scale <= 0x1p126 && cap <= 0x1p100 && !far_apart) return NULL;
    return "scale, softcap or their ratio is too near the end of fp32's range";
}

const char *rapt_persistent_misfit(const rapt_problem *p, rapt_pass pass) {
    return unfoldable_scale(p) ? unfoldable_scale(p) : unreachable_tensor(p, pass);
}

ticket_schedule rapt_query_schedule(const rapt_problem *p, int rows, int pack_shift,
                                    int section_bytes) {
    ticket_schedule s = {
        .units = (int)p->heads_q >> pack_shift,
        .block_tokens = rows >> pack_shift,
        .last_block_first = p->window_right < p->window_left,
        .batch_innermost = rapt_shares_bias(p),
    };
    s.tickets = (int)rapt_padded_blocks(p, false, s.block_tokens) * s.units;
    if (rapt_work_differs(p) || s.batch_innermost) {
        int sharers = s.batch_innermost ? 1 : rapt_group_size(p) >> pack_shift;
        int64_t tokens =
            section_bytes / ((p->dim_qk + p->dim_v) * rapt_type_size(p->k.type)) * sharers;
        s.section_tokens = tokens < INT32_MAX ? (int)tokens : INT32_MAX;
    }
    return s;
}

rapt_counter_plan rapt_counter_choose(rapt_choice *choice, int slot, const char *name) {
    rapt_start_specific(&choice->variants[slot], "gpu/persistent/device/zero_counter.cu", name, 32);
    return (rapt_counter_plan){rapt_reserve(&choice->workspace, sizeof(uint32_t)), slot};
}

rapt_status rapt_counter_start(const rapt_choice *choice, rapt_counter_plan plan,
                               ticket_schedule *schedule, void *workspace, void *stream) {
    schedule->counter = (uint32_t *)((char *)workspace + plan.offset);
    zero_counter_arguments a = {schedule->counter};
    rapt_launch launch = {1, 0, true, &a, sizeof a};
    return rapt_gpu_launch(choice->kernels[plan.slot], &launch, stream);
}
