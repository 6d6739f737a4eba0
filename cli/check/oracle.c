#include "check/oracle.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define FP32_ROUNDING 0x1p-24
#define LANES 8
#define FEWEST_SAMPLES 8

typedef struct query {
    const sequence *s;
    int64_t b, index, token, head, kv_head;
    stretch seen;
    const int32_t *list; /* null if it has none */
    int64_t terms;       /* the keys that it sees, or the places in its list */
    const float *q, *qv, *d_out;
    double scale, slope;
    const row_summary *summary;
} query;

/* One score. Noise is the size of the error to be expected. */
typedef struct pair {
    const float *k, *v;
    double score, noise, derivative, gain;
    double prob, prob_noise, d_score, d_score_noise; /* backward only */
} pair;

typedef struct job {
    oracle *o;
    tensor_id id;
    const char *downloaded;
} job;

static double square(double x) {
    return x * x;
}

/* Adds the sum of the squared terms to *energy. */
static double dot(const float *a, const float *b, int64_t count, double *energy) {
    double sums[LANES] = {0}, squares[LANES] = {0}, sum = 0;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
#pragma GCC unroll 1
        for (int lane = 0; lane < LANES; lane++) {
            double term = (double)a[i + lane] * b[i + lane];
            sums[lane] += term;
            squares[lane] += term * term;
        }
    }
    for (; i < count; i++) {
        sum += (double)a[i] * b[i];
        *energy += square((double)a[i] * b[i]);
    }
    for (int lane = 0; lane < LANES; lane++) {
        sum += sums[lane];
        *energy += squares[lane];
    }
    return sum;
}

static void add_term(double *restrict sums, double *restrict variances, const float *x,
                     int64_t count, double weight, double noise) {
    for (int64_t i = 0; i < count; i++) {
        sums[i] += weight * x[i];
        variances[i] += square(noise * x[i]);
    }
}

/* The relative error of an fp32 sum. Matrix units truncate, so part of it grows linearly. */
static double sum_rounding(int64_t terms) {
    return FP32_ROUNDING * (2 + sqrt((double)terms) + (double)terms / 32);
}

static double descale(const oracle *o, tensor_id id, int64_t b, int64_t kv_head) {
    return input_value(&o->w->arrays[T_Q_DESCALE + id], b, 0, kv_head, 0, 1);
}

/* With that of the key's own token. */
static double key_descale(const oracle *o, tensor_id id, const query *q, int64_t column) {
    int64_t at[2];
    key_place(o->w, q->s, q->s->keys.start + column, at);
    const array *tokens = &o->w->arrays[T_K_TOKEN_DESCALE + id - T_K];
    return descale(o, id, q->b, q->kv_head) * input_value(tokens, at[0], at[1], q->kv_head, 0, 1);
}

static void rotate(const oracle *o, int64_t b, int64_t index, const float *x, float *rotated) {
    const attention_case *c = o->w->c;
    const sequence *s = &o->w->sequences[b];
    int64_t stored = s->keys.start + s->keys.length - s->added.length;
    int64_t row = number_at(c->rotary_positions, b, (int32_t)stored) + index;
    memcpy(rotated, x, (size_t)c->dim_qk * sizeof *x);
    for (int64_t n = 0; n < c->rotary / 2; n++) {
        int64_t i = c->rotary_interleaved ? 2 * n : n;
        int64_t j = c->rotary_interleaved ? i + 1 : n + c->rotary / 2;
        double cosine = input_value(&o->w->arrays[T_ROTARY_COS], 0, row, 0, n, 1);
        double sine = input_value(&o->w->arrays[T_ROTARY_SIN], 0, row, 0, n, 0);
        rotated[i] = (float)(x[i] * cosine - x[j] * sine);
        rotated[j] = (float)(x[i] * sine + x[j] * cosine);
    }
}

/* Key or value `column` of a sequence. */
static float *key_row(const oracle *o, tensor_id id, int64_t b, int64_t column, int64_t head) {
    const sequence *s = &o->w->sequences[b];
    int64_t added = column - (s->keys.length - s->added.length), at[2];
    if (id == T_V && o->w->c->v_in_k) id = T_K;
    if (added >= 0) {
        const int64_t *n = o->w->arrays[T_K_NEW + id - T_K].natural;
        return o->added[id - T_K] + b * n[0] + (s->added.start + added) * n[1] + head * n[2];
    }
    key_place(o->w, s, s->keys.start + column, at);
    return o->w->arrays[id].values + value_index(&o->w->arrays[id], at[0], at[1], head, 0);
}

static void append_keys(oracle *o, tensor_id id) {
    const attention_case *c = o->w->c;
    const array *from = &o->w->arrays[T_K_NEW + id - T_K];
    o->added[id - T_K] = allocate(row_count(from) * from->extent[3], sizeof(float));
    for (int64_t row = 0, at[3]; row < row_count(from); row++) {
        int64_t b = o->w->added_owners[row / c->heads_kv];
        if (b < 0) continue;
        row_place(from, row, at);
        const float *x = input_row(from, at[0], at[1], at[2]);
        float *to = o->added[id - T_K] + row * from->extent[3];
        if (id == T_K) rotate(o, b, at[1] - o->w->sequences[b].added.start, x, to);
        double divisor = descale(o, id, b, at[2]);
        for (int64_t i = 0; i < from->extent[3]; i++) {
            to[i] = (float)round_to(o->w->arrays[id].type, (id == T_K ? to[i] : x[i]) / divisor);
        }
    }
}

static query query_at(const oracle *o, int64_t b, int64_t index, int64_t head) {
    const attention_case *c = o->w->c;
    const array *a = o->w->arrays;
    const sequence *s = &o->w->sequences[b];
    query q = {s,
               b,
               index,
               s->queries.start + index,
               head,
               head / (c->heads_q / c->heads_kv),
               .seen = visible_keys(c, s, index)};
    if (c->indices) q.list = o->w->words[W_KEY_INDICES].values + list_at(c, b, q.token, q.kv_head);
    q.terms = c->indices ? c->indices * block_of(c) : q.seen.length;
    q.q = input_row(&a[T_Q], b, q.token, head);
    if (a[T_QV].type) q.qv = input_row(&a[T_QV], b, q.token, head);
    if (a[T_D_OUT].type) q.d_out = input_row(&a[T_D_OUT], b, q.token, head);
    q.scale = o->scale * descale(o, T_Q, b, q.kv_head);
    q.slope = input_value(&a[T_ALIBI_SLOPES], b, 0, head, 0, 0);
    int64_t entry = c->queries.lens.count ? 0 : b;
    if (o->summaries) q.summary = &o->summaries[(entry * c->len_q + q.token) * c->heads_q + head];
    return q;
}

/* The column of a query's term; negative where its list has a gap. */
static int64_t column_of(const oracle *o, const query *q, int64_t term) {
    int64_t block = block_of(o->w->c);
    return q->list ? q->list[term / block] * block + term % block : q->seen.start + term;
}

/* How many of a query's terms are this column, masks aside. */
static int64_t times_listed(const oracle *o, const query *q, int64_t column) {
    int64_t times = !q->list, entry = column / block_of(o->w->c);
    for (int64_t n = 0; n < o->w->c->indices; n++) times += q->list[n] == entry;
    return times;
}

/* A repeated key's roundings are all alike, so they add up in full and not in quadrature. */
static double echo(const oracle *o, const query *q, int64_t term) {
    return o->w->c->any_indices ? sqrt((double)times_listed(o, q, column_of(o, q, term))) : 1;
}

/* False if the row of a query-shaped array is in no sequence. */
static bool query_of_row(const oracle *o, int64_t row, query *q) {
    const attention_case *c = o->w->c;
    int64_t b = o->w->query_owners[row / c->heads_q];
    if (b < 0) return false;
    int64_t token = row / c->heads_q % c->len_q;
    *q = query_at(o, b, token - o->w->sequences[b].queries.start, row % c->heads_q);
    return true;
}

/* False if the query does not see the key. */
static bool score(const oracle *o, const query *q, int64_t column, pair *p) {
    const attention_case *c = o->w->c;
    const array *a = o->w->arrays;
    int64_t token = q->s->keys.start + column;
    if (column < q->seen.start || column >= q->seen.start + q->seen.length) return false;
    if (input_value(&a[T_MASK], q->b, q->token, q->head, token, 1) == 0) return false;
    if (c->block_mask &&
        input_value(&a[T_BLOCK_MASK], q->b, q->token / (c->block_q ? c->block_q : 128), q->head,
                    token / (c->block_k ? c->block_k : 128), 1) == 0) {
        return false;
    }
    int64_t draft = column - (q->s->keys.length - q->s->queries.length);
    if (draft >= 0 && draft < c->drafts &&
        input_value(&a[T_DRAFT_MASK], q->b, q->token, 0, draft, 1) == 0) {
        return false;
    }
    const int64_t at[] = {q->b, q->head, q->seen.position, q->s->keys.position + column};
    if (!functions_keep(o, at)) return false;
    *p = (pair){key_row(o, T_K, q->b, column, q->kv_head),
                key_row(o, T_V, q->b, column, q->kv_head), .derivative = 1, .gain = 1};
    double energy = 0;
    double s = dot(q->q, p->k, c->dim_qk, &energy) * key_descale(o, T_K, q, column);
    if (q->qv) s += dot(q->qv, p->v, c->dim_v, &energy) * key_descale(o, T_V, q, column);
    s *= q->scale;
    p->noise = o->dot_rounding * (fabs(q->scale) * sqrt(energy) + fabs(s));
    if (c->softcap > 0) {
        double unit = tanh(s / c->softcap);
        s = c->softcap * unit;
        p->derivative = 1 - unit * unit;
        p->noise += 8 * FP32_ROUNDING * fabs(s);
    }
    s += input_value(&a[T_BIAS], q->b, q->token, q->head, token, 0);
    p->score = s - q->slope * fabs((double)(q->seen.position - q->s->keys.position - column));
    functions_modify(o, at, &p->score, &p->derivative, &p->noise);
    if (p->score == -INFINITY) return false;
    p->noise += 2 * FP32_ROUNDING * (2 + fabs(p->score));
    if (c->dropout > 0) {
        bool kept = dropout_keeps(c, q->b, q->head, q->s->queries.position + q->index,
                                  q->s->keys.position + column);
        p->gain = kept ? 1 / (1 - (double)(float)c->dropout) : 0;
    }
    return true;
}

static bool gradient(const oracle *o, const query *q, int64_t column, pair *p) {
    if (!score(o, q, column, p)) return false;
    const row_summary *r = q->summary;
    double energy = 0;
    double d_prob = dot(q->d_out, p->v, o->w->c->dim_v, &energy) * p->gain;
    double relative = o->prob_rounding + 2 * p->noise + 4 * FP32_ROUNDING * fabs(r->lse);
    p->prob = exp(p->score - r->lse);
    p->prob_noise = p->prob * relative + o->prob_floor;
    p->d_score = p->prob * (d_prob - r->delta);
    double d_prob_noise = o->d_prob_rounding * (p->gain * sqrt(energy) + fabs(d_prob));
    p->d_score_noise = p->prob_noise * fabs(d_prob - r->delta) +
                       p->prob * (d_prob_noise + r->delta_noise) + o->prob_floor;
    p->d_score_noise *= fmax(fabs(p->derivative), 1);
    return true;
}

static double *slot(const oracle *o, tensor_id id, int64_t sample, bool variance) {
    const expectation *e = &o->expected[id];
    if (!e->values) return NULL;
    return (variance ? e->variances : e->values) + sample * o->w->arrays[id].extent[3];
}

/* Stats are compared by their sum, which stands first. */
static void expect_lse(const oracle *o, int64_t sample, double lse, double noise) {
    for (tensor_id id = T_LSE; id <= T_STATS; id++) {
        if (!o->expected[id].values) continue;
        *slot(o, id, sample, false) = lse;
        *slot(o, id, sample, true) = square(noise);
    }
    if (o->expected[T_STATS].values) slot(o, T_STATS, sample, true)[1] = INFINITY;
}

static void expect_scores(const oracle *o, int64_t sample, int64_t token, const pair *p,
                          double prob, double noise) {
    if (o->expected[T_PROBS].values) {
        slot(o, T_PROBS, sample, false)[token] = prob;
        slot(o, T_PROBS, sample, true)[token] = square(prob * noise);
    }
    if (o->expected[T_DROPOUT_MASK].values) {
        slot(o, T_DROPOUT_MASK, sample, false)[token] = p->gain > 0;
        slot(o, T_DROPOUT_MASK, sample, true)[token] = 0;
    }
}

static void forward_row(const oracle *o, int64_t sample, query *q, pair *pairs, float *rotated) {
    const attention_case *c = o->w->c;
    if (c->rotary) {
        rotate(o, q->b, c->rotary_fixed_query ? 0 : q->index, q->q, rotated);
        q->q = rotated;
    }
    double sink = input_value(&o->w->arrays[T_SINKS], q->b, 0, q->head, 0, -INFINITY);
    double top = -INFINITY;
    for (int64_t j = 0; j < q->terms; j++) {
        if (!score(o, q, column_of(o, q, j), &pairs[j])) pairs[j] = (pair){.score = -INFINITY};
        top = fmax(top, pairs[j].score);
    }
    double reference = fmax(top, sink), sum = exp(sink - reference), lse_noise = 0;
    for (int64_t j = 0; j < q->terms; j++) {
        sum += pairs[j].prob = exp(pairs[j].score - reference);
        lse_noise += pairs[j].prob * pairs[j].noise;
    }
    double lse = isinf(reference) ? -INFINITY : reference + log(sum);
    double summing = sum_rounding(q->terms);
    lse_noise = isinf(lse) ? 0 : lse_noise / sum + summing + 4 * FP32_ROUNDING * fabs(lse);
    expect_lse(o, sample, lse, lse_noise + o->prob_rounding / 32);

    double *out = slot(o, T_OUT, sample, false), *variances = slot(o, T_OUT, sample, true);
    double sum_variance = square(summing);
    for (int64_t j = 0; j < q->terms; j++) {
        const pair *p = &pairs[j];
        if (!p->v) continue;
        double prob = p->prob / sum, v_scale = key_descale(o, T_V, q, column_of(o, q, j));
        double noise = prob * (o->prob_rounding + p->noise + summing) + o->prob_floor / sum;
        add_term(out, variances, p->v, c->dim_v, prob * p->gain * v_scale,
                 noise * p->gain * v_scale * echo(o, q, j));
        sum_variance += square(prob * (o->prob_rounding + p->noise));
        expect_scores(o, sample, q->s->keys.start + column_of(o, q, j), p, prob,
                      p->noise + lse_noise + o->prob_rounding / 32);
    }
    double delta = -input_value(&o->w->arrays[T_D_LSE], q->b, q->token, q->head, 0, 0);
    double delta_variance = square(FP32_ROUNDING * delta);
    double out_rounding = relative_rounding(o->w->arrays[T_OUT].type) + o->d_prob_rounding;
    for (int64_t i = 0; i < c->dim_v; i++) {
        variances[i] += square(out[i]) * sum_variance;
        if (!q->d_out) continue;
        delta += q->d_out[i] * out[i];
        delta_variance += square(q->d_out[i]) * (variances[i] + square(out_rounding * out[i]));
    }
    if (o->sampled) return;
    o->summaries[o->expected[T_OUT].rows[sample]] =
        (row_summary){lse, delta, (float)sqrt(delta_variance), (float)top};
}

static void forward_rows(void *data, int64_t begin, int64_t end) {
    const oracle *o = ((job *)data)->o;
    pair *pairs =
        allocate(larger(o->w->c->len_k, o->w->c->indices * block_of(o->w->c)), sizeof *pairs);
    float *rotated = allocate(o->w->c->dim_qk, sizeof *rotated);
    for (int64_t sample = begin; sample < end; sample++) {
        double *unseen = slot(o, T_DROPOUT_MASK, sample, true);
        for (int64_t j = 0; unseen && j < o->w->c->len_k; j++) unseen[j] = INFINITY;
        query q;
        if (query_of_row(o, o->expected[T_OUT].rows[sample], &q)) {
            forward_row(o, sample, &q, pairs, rotated);
        } else {
            expect_lse(o, sample, -INFINITY, 0);
        }
    }
    free(pairs);
    free(rotated);
}

/* A row of d_q. */
static void query_gradient(const oracle *o, int64_t row, double *sums, double *variances) {
    query q;
    pair p;
    if (!query_of_row(o, row, &q)) return;
    double summing = sum_rounding(q.terms);
    for (int64_t j = 0; j < q.terms; j++) {
        if (!gradient(o, &q, column_of(o, &q, j), &p)) continue;
        add_term(sums, variances, p.k, o->w->c->dim_qk, p.d_score * p.derivative * q.scale,
                 (p.d_score_noise + summing * fabs(p.d_score)) * q.scale * echo(o, &q, j));
    }
}

/* A row of d_k and of d_v; either may be absent. */
static void key_gradients(const oracle *o, int64_t sample, int64_t row) {
    const attention_case *c = o->w->c;
    int64_t b = o->w->key_owners[row / c->heads_kv], group = c->heads_q / c->heads_kv;
    if (b < 0) return;
    const sequence *s = &o->w->sequences[b];
    int64_t column = row / c->heads_kv % c->len_k - s->keys.start;
    double summing = sum_rounding(s->queries.length * group);
    for (int64_t i = 0, times = 0; i < s->queries.length * group; i++) {
        query q = query_at(o, b, i / group, row % c->heads_kv * group + i % group);
        pair p;
        if (i % group == 0) times = times_listed(o, &q, column);
        if (!times || !gradient(o, &q, column, &p)) continue;
        q.scale *= (double)times;
        p.gain *= (double)times;
        if (o->expected[T_D_K].values) {
            add_term(slot(o, T_D_K, sample, false), slot(o, T_D_K, sample, true), q.q, c->dim_qk,
                     p.d_score * p.derivative * q.scale,
                     (p.d_score_noise + summing * fabs(p.d_score)) * q.scale);
        }
        if (o->expected[T_D_V].values) {
            add_term(slot(o, T_D_V, sample, false), slot(o, T_D_V, sample, true), q.d_out, c->dim_v,
                     p.prob * p.gain,
                     (p.prob_noise + p.prob * (summing + o->d_prob_rounding)) * p.gain);
        }
    }
}

static void add_query(const oracle *o, tensor_id id, const query *q, double *sums,
                      double *variances) {
    const row_summary *r = q->summary;
    if (id == T_MAX_LOGIT) {
        if (r->top <= *sums) return;
        *sums = r->top;
        *variances = square((o->dot_rounding + 4 * FP32_ROUNDING) * 4 * (1 + fabs(*sums)));
    } else if (id == T_D_SINKS) {
        double prob = exp(input_value(&o->w->arrays[T_SINKS], q->b, 0, q->head, 0, 0) - r->lse);
        double relative = o->prob_rounding + o->dot_rounding * 4 * (1 + fabs(r->lse));
        *sums -= prob * r->delta;
        *variances += square(prob * (r->delta_noise + relative * fabs(r->delta)));
    }
    /* Where d_bias is summed over keys, the error in delta is the same in every term. */
    int64_t step = o->w->arrays[id].natural[3];
    pair p;
    if (id == T_D_BIAS && !step) *variances += square(r->delta_noise);
    for (int64_t term = 0; id == T_D_BIAS && term < q->terms; term++) {
        int64_t j = column_of(o, q, term);
        if (!gradient(o, q, j, &p)) continue;
        sums[(q->s->keys.start + j) * step] += p.d_score;
        variances[(q->s->keys.start + j) * step] += square(p.d_score_noise);
    }
}

/* A row of an output that gathers every query along its broadcast axes. */
static void reduced_row(const oracle *o, tensor_id id, int64_t row, double *sums,
                        double *variances) {
    const attention_case *c = o->w->c;
    const array *a = &o->w->arrays[id];
    int64_t first[3], end[3] = {c->batch, c->len_q, c->heads_q};
    row_place(a, row, first);
    for (int axis = 0; axis < 3; axis++) {
        if (a->natural[axis]) end[axis] = first[axis] + 1;
    }
    if (id == T_MAX_LOGIT) *sums = -INFINITY;
    for (int64_t b = first[0]; b < end[0]; b++) {
        stretch tokens = o->w->sequences[b].queries;
        int64_t last = smaller(end[1], tokens.start + tokens.length) - 1;
        for (int64_t token = larger(first[1], tokens.start); token <= last; token++) {
            for (int64_t head = first[2]; head < end[2]; head++) {
                query q = query_at(o, b, token - tokens.start, head);
                add_query(o, id, &q, sums, variances);
            }
        }
    }
}

static void other_rows(void *data, int64_t begin, int64_t end) {
    const oracle *o = ((job *)data)->o;
    tensor_id id = ((job *)data)->id;
    for (int64_t sample = begin; sample < end; sample++) {
        int64_t row = o->expected[id].rows[sample];
        double *sums = slot(o, id, sample, false), *variances = slot(o, id, sample, true);
        if (id == T_D_Q) {
            query_gradient(o, row, sums, variances);
        } else if (id == T_D_K || id == T_D_V) {
            key_gradients(o, sample, row);
        } else {
            reduced_row(o, id, row, sums, variances);
        }
    }
}

/* Reads the rows' summaries out of forward's results: first the LSE, then out. */
static void summarise(void *data, int64_t begin, int64_t end) {
    const job *j = data;
    const array *a = &j->o->w->arrays[j->id];
    for (int64_t row = begin, at[3]; row < end; row++) {
        row_summary *r = &j->o->summaries[row];
        row_place(a, row, at);
        int64_t first = stored_at(a, at);
        const float *d_out = input_row(&j->o->w->arrays[T_D_OUT], at[0], at[1], at[2]);
        double sum = 0, energy = 0;
        for (int64_t i = 0; i < a->extent[3]; i++) {
            double x = read_number(a->type, j->downloaded, first + i * a->stride[3]);
            sum += j->id == T_OUT ? x *= d_out[i] : x;
            energy += x * x;
        }
        if (j->id != T_OUT) {
            r->lse = sum;
            continue;
        }
        r->delta = sum - input_value(&j->o->w->arrays[T_D_LSE], at[0], at[1], at[2], 0, 0);
        r->delta_noise = (float)((relative_rounding(a->type) + j->o->d_prob_rounding) *
                                 (sqrt(energy) + fabs(r->delta)));
    }
}

/* One row from each equal stretch of an output, and always its first and last. */
static void choose_rows(oracle *o, tensor_id id, double wanted) {
    const array *a = &o->w->arrays[id];
    expectation *e = &o->expected[id];
    if (!a->type) return;
    int64_t rows = row_count(a);
    e->count = (int64_t)fmin((double)rows, wanted);
    e->rows = allocate(e->count, sizeof *e->rows);
    e->values = allocate(e->count * a->extent[3], sizeof(double));
    e->variances = allocate(e->count * a->extent[3], sizeof(double));
    for (int64_t i = 1; i < e->count; i++) {
        double place = (double)i + random_uniform((uint64_t)o->w->c->seed, (uint64_t)i);
        int64_t row = (int64_t)(place * ((double)rows / (double)e->count));
        e->rows[i] = e->count == rows ? i : i + 1 == e->count ? rows - 1 : row;
    }
}

static void work_out(oracle *o, tensor_id id, range_task task) {
    int64_t count = o->expected[id].count;
    parallel(count, count / (4 * core_count()) + 1, task, &(job){o, id, NULL});
}

/* The multiply-adds of forward, with a charge for each row. */
static double whole_effort(const workload *w) {
    const attention_case *c = w->c;
    double width = (double)(c->dim_qk + c->dim_v);
    double rows = (double)(row_count(&w->arrays[T_Q]) +
                           (c->passes & PASS_BACKWARD ? row_count(&w->arrays[T_K]) : 0));
    return case_flops(c, RAPT_FORWARD) / 2 * (1 + 64 / width) + rows * width * 16;
}

void oracle_start(oracle *o, const workload *w, double effort) {
    const attention_case *c = w->c;
    rapt_type type = w->arrays[T_Q].type;
    *o = (oracle){.w = w, .effort = effort, .sampled = whole_effort(w) > effort};
    o->scale = isnan(c->scale) ? 1 / sqrt((double)(c->dim_qk + (c->qv ? c->dim_v : 0))) : c->scale;
    o->prob_rounding = relative_rounding(type);
    o->prob_floor = fmax(least_rounding(type), 0x1p-120) / (type >= RAPT_E4M3 ? 4 : 1);
    o->dot_rounding = type >= RAPT_E4M3 ? 0x1p-11 : sum_rounding(c->dim_qk);
    /* Rotated queries are rounded again, and a rotated key may round the other way. */
    if (c->rotary)
        o->dot_rounding += relative_rounding(type) + relative_rounding(w->arrays[T_K].type) / 8;
    o->d_prob_rounding = sum_rounding(c->dim_v);
    if (c->d_out_type && c->d_out_type != type) o->d_prob_rounding += relative_rounding(type);
}

rapt_status oracle_prepare(oracle *o, rapt_pass pass) {
    if (o->ready[pass]) return RAPT_OK;
    RAPT_TRY(oracle_functions_start(o));
    const array *a = o->w->arrays;
    double share = o->sampled ? o->effort / whole_effort(o->w) : 1;
    for (tensor_id id = 0; id < TENSOR_COUNT; id++) {
        if (!(a[id].writes & BIT(pass)) || (id == T_MAX_LOGIT && o->sampled)) continue;
        double wanted = id == T_D_SINKS ? INFINITY : share * (double)row_count(&a[id]);
        choose_rows(o, id, fmax(wanted, id == T_D_BIAS ? share > 0.02 : FEWEST_SAMPLES));
    }
    if (!o->summaries && (!o->sampled || pass == RAPT_BACKWARD)) {
        o->summaries = allocate(row_count(&a[T_OUT]), sizeof *o->summaries);
    }
    if (pass == RAPT_FORWARD) {
        for (tensor_id id = T_K; o->w->c->append && id <= T_V; id++) append_keys(o, id);
        work_out(o, T_OUT, forward_rows);
        work_out(o, T_MAX_LOGIT, other_rows);
    } else {
        const tensor_id sources[] = {a[T_STATS].type ? T_STATS : T_LSE, T_OUT};
        for (int i = 0; o->sampled && i < 2; i++) {
            const array *from = &a[sources[i]];
            char *copy;
            RAPT_TRY(device_download(o->w->memory + from->offset, array_bytes(from), &copy));
            parallel(row_count(from), 1 << 13, summarise, &(job){o, sources[i], copy});
        }
        const tensor_id outputs[] = {T_D_Q, a[T_D_K].type ? T_D_K : T_D_V, T_D_BIAS, T_D_SINKS};
        for (int i = 0; i < LENGTH_OF(outputs); i++) work_out(o, outputs[i], other_rows);
    }
    o->ready[pass] = true;
    return RAPT_OK;
}

void oracle_free(oracle *o) {
    for (expectation *e = o->expected; e < o->expected + TENSOR_COUNT; e++) {
        free(e->rows);
        free(e->values);
        free(e->variances);
    }
    oracle_functions_free(o);
    free(o->summaries);
    free(o->added[0]);
    free(o->added[1]);
}
