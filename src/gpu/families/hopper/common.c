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

void rapt_hopper_start(rapt_variant *v, const char *source, const char *name, int threads) {
    rapt_variant_start(v, source, name, threads);
    v->suffix[0] = 'a';
}

void rapt_hopper_define_scores(rapt_variant *v, const rapt_problem *p, size_t problem_at) {
    rapt_define_type(v, "TYPE", NULL, p->q.type, RAPT_ABSENT);
    rapt_define_steps(v, p, problem_at);
    rapt_define_option(v, "MASKS", "masks", rapt_is_masked(p));
    rapt_define_option(v, "DROPOUT", "dropout", p->dropout != 0.0f);
}

int rapt_hopper_setting(rapt_settings *settings, const char *name, int otherwise, int low, int high,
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

bool rapt_hopper_uneven(const rapt_problem *p) {
    return p->window_left < RAPT_UNBOUNDED || p->window_right < RAPT_UNBOUNDED || p->chunk ||
           rapt_is_masked(p) || rapt_is_ragged(&p->queries) || rapt_is_ragged(&p->keys);
}

int64_t rapt_hopper_typical_length(const rapt_problem *p, const rapt_sequences *s, int64_t tokens) {
    int64_t longest = s->max_length ? s->max_length : tokens;
    /* Work grows with the square of a length, so the longer sequences count for more. */
    int64_t twice_mean = 2 * tokens / p->batch + 1;
    return s->offsets && twice_mean < longest ? twice_mean : longest;
}

int64_t rapt_hopper_reach(const rapt_problem *p, int64_t other_tokens) {
    int64_t reach = p->window_left + p->window_right + 1;
    if (p->chunk && p->chunk < reach) reach = p->chunk;
    if (reach < 1) return 1;
    return reach < other_tokens ? reach : other_tokens;
}

int64_t rapt_hopper_blocks(const rapt_problem *p, bool keys, int block_tokens) {
    return hopper_block_count(keys ? &p->keys : &p->queries, (int)(keys ? p->len_k : p->len_q),
                              (int)p->batch, block_tokens);
}

int rapt_hopper_processors(const rapt_choice *choice, const rapt_problem *p) {
    return rapt_max(choice->target.processors - (int)p->reserved_sms, 1);
}
