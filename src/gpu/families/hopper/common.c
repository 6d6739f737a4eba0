#include "gpu/families/hopper/common.h"

bool rapt_hopper_gathers(const rapt_problem *p) {
    return p->page_table && p->dim_v <= RAPT_HOPPER_MAX_DIM &&
           rapt_map_end_bytes(rapt_key_view(p, &p->k, p->dim_qk)) <= UINT32_MAX &&
           rapt_map_end_bytes(rapt_key_view(p, &p->v, p->dim_v)) <= UINT32_MAX;
}

bool rapt_hopper_stages_bias(const rapt_problem *p) {
    return p->bias.type && rapt_type_size(p->bias.type) == 2 && rapt_type_size(p->q.type) == 2 &&
           !p->keys.offsets && !p->keys.starts &&
           rapt_map_reaches(rapt_query_view(p, &p->bias, p->len_k));
}

int64_t rapt_hopper_typical_length(const rapt_problem *p, const rapt_sequences *s, int64_t tokens) {
    int64_t longest = s->max_length ? s->max_length : tokens;
    /* Work grows with the square of a length, so the longer sequences count for more. */
    int64_t twice_mean = 2 * tokens / rapt_likely_batch(p) + 1;
    return s->offsets && twice_mean < longest ? twice_mean : longest;
}

int64_t rapt_hopper_reach(const rapt_problem *p, int64_t other_tokens) {
    int64_t reach = p->window_left + p->window_right + 1;
    if (p->chunk && p->chunk < reach) reach = p->chunk;
    if (reach < 1) return 1;
    return reach < other_tokens ? reach : other_tokens;
}
