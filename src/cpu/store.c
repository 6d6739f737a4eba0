/* The public store by slot. */
#include "rules/store.h"

#include "cpu/passes.h"
#include "rules/descale.h"
#include "rules/fp8_rows.h"

#include <string.h>

/* It has no workspace, so rows pass through the stack in pieces. */
#define PIECE 256

typedef struct job {
    const rapt_store_problem *problem;
    const rapt_kernels *kernels;
    int threads;
} job;

/* It skips NaNs. */
static float largest_magnitude(const job *j, const rapt_tensor *t, int token, int head, int begin,
                               int end) {
    float largest = 0.0f;
    for (int first = begin; first < end; first += PIECE) {
        int count = rapt_min(end - first, PIECE);
        float piece[PIECE];
        j->kernels->widen(piece, rapt_element(t, 0, token, head, first), t->type,
                          t->stride[RAPT_LAST_AXIS], count);
        for (int d = 0; d < count; d++) {
            if (rapt_abs(piece[d]) > largest) largest = rapt_abs(piece[d]);
        }
    }
    return largest;
}

static void store_row(const job *j, bool values, int token, int head, rapt_place place) {
    const rapt_store_problem *p = j->problem;
    const rapt_tensor *from = values ? &p->v : &p->k;
    const rapt_tensor *to = values ? &p->v_cache : &p->k_cache;
    const rapt_tensor *descale = values ? &p->v_descale : &p->k_descale;
    int dim = (int)(values ? p->dim_v : p->dim_k);
    int64_t from_step = from->stride[RAPT_LAST_AXIS], to_step = to->stride[RAPT_LAST_AXIS];
    if (from->type == to->type && from_step == 1 && to_step == 1) {
        memcpy(rapt_element(to, place.entry, place.token, head, 0),
               rapt_element(from, 0, token, head, 0), (size_t)dim * rapt_type_size(to->type));
        return;
    }
    float divisor = rapt_head_value(descale, 0, head, 1.0f);
    const rapt_tensor *token_descale = values ? &p->v_token_descale : &p->k_token_descale;
    if (token_descale->type) {
        float largest = largest_magnitude(j, from, token, head, 0, dim) / rapt_abs(divisor);
        float own = rapt_descale_for(largest, to->type);
        *(float *)rapt_element(token_descale, place.entry, place.token, head, 0) = own;
        divisor = rapt_store_divisor(divisor, own);
    }
    for (int first = 0; first < dim; first += PIECE) {
        int count = rapt_min(dim - first, PIECE);
        float piece[PIECE];
        j->kernels->widen(piece, rapt_element(from, 0, token, head, first), from->type, from_step,
                          count);
        for (int d = 0; divisor != 1.0f && d < count; d++) piece[d] /= divisor;
        j->kernels->narrow(rapt_element(to, place.entry, place.token, head, first), to->type,
                           to_step, piece, count, 1.0f);
    }
}

static void store_fp8_row(const job *j, int token, rapt_place place) {
    const rapt_store_problem *p = j->problem;
    int type = p->k_cache.type, group = RAPT_ROW_GROUP(type), narrow = RAPT_ROW_NARROW_DIM(type);
    rapt_fp8_row row = rapt_fp8_row_at(&p->k_cache, type, p->page_size, place);
    float key[RAPT_MAX_LATENT_DIM];
    rapt_read_row(j->kernels, key, &p->k, 0, token, 0, RAPT_ROW_DIM(type));
    for (int first = 0; first < narrow; first += group) {
        float largest = largest_magnitude(j, &p->k, token, 0, first, first + group);
        float scale = rapt_fp8_row_set_scale(type, row, first / group, largest, true);
        j->kernels->narrow(row.narrow + first, RAPT_E4M3, 1, key + first, group, 1.0f / scale);
    }
    j->kernels->narrow(row.wide, RAPT_BF16, 1, key + narrow, RAPT_ROW_WIDE_DIM, 1.0f);
}

static void store_share(void *data, int64_t thread) {
    const job *j = data;
    const rapt_store_problem *p = j->problem;
    int64_t end = p->tokens * (thread + 1) / j->threads;
    for (int token = (int)(p->tokens * thread / j->threads); token < end; token++) {
        rapt_place place = rapt_stored_place(p, token);
        if (place.entry < 0) continue;
        if (rapt_is_fp8_rows(p->k_cache.type)) {
            store_fp8_row(j, token, place);
            continue;
        }
        for (int head = 0; head < p->heads; head++) {
            store_row(j, false, token, head, place);
            if (p->v.type) store_row(j, true, token, head, place);
        }
    }
}

void rapt_cpu_store(const rapt_store_problem *p, const rapt_kernels *kernels,
                    const rapt_context *context) {
    double elements = (double)(p->tokens * p->heads) * (double)(p->dim_k + p->dim_v);
    job j = {p, kernels, rapt_threads_to_move(elements, context)};
    rapt_fan_out(context, j.threads, store_share, &j);
}
