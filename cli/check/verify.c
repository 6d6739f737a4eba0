/* Holds a run's outputs against the oracle's rows, and all of their memory against NaNs and stray
 * writes. */
#include "check/oracle.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <string.h>

/* In units of the oracle's noise. A rounding's RMS is under half of its largest value, so the first
 * is ten standard deviations, and the second twice what correct kernels give. */
#define ELEMENT_LIMIT 5.0
#define RMS_LIMIT 1.0
#define FEWEST_FOR_RMS 2048

typedef struct scan {
    const array *a;
    char *data;
    atomic_int_least64_t unwritten, first_row;
    atomic_uint_least64_t digest;
} scan;

__attribute__((format(printf, 2, 3))) static void complain(verdict *v, const char *format, ...) {
    size_t used = strlen(v->message);
    if (v->wrong && used + 3 < sizeof v->message) used += (size_t)sprintf(v->message + used, "; ");
    v->wrong = true;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(v->message + used, sizeof v->message - used, format, arguments);
    va_end(arguments);
}

static double element(const array *a, const char *data, int64_t row_start, int64_t i) {
    return read_number(a->type, data, row_start + i * a->stride[3]);
}

static void compare(const oracle *o, tensor_id id, const char *data, verdict *v) {
    const array *a = &o->w->arrays[id];
    const expectation *e = &o->expected[id];
    double rounding = a->type == RAPT_BOOL ? 0 : relative_rounding(a->type);
    double least = a->type == RAPT_BOOL ? 0.01 : fmax(least_rounding(a->type), 0x1p-120);
    double errors = 0, wanted = 0, ratios = 0, worst = 0;
    int64_t compared = 0, wrong = 0, low[4] = {INT64_MAX, INT64_MAX, INT64_MAX, INT64_MAX};
    int64_t high[4] = {0};
    char example[160] = "";
    for (int64_t sample = 0, at[4]; sample < e->count; sample++) {
        row_place(a, e->rows[sample], at);
        /* The first row is no random sample, and under a causal mask it would outweigh the rest. */
        double weight = sample || e->count == 1 || e->count == row_count(a);
        for (at[3] = 0; at[3] < a->extent[3]; at[3]++) {
            double want = e->values[sample * a->extent[3] + at[3]];
            double variance = e->variances[sample * a->extent[3] + at[3]];
            double got = element(a, data, stored_at(a, at), at[3]);
            if (isinf(variance) || isnan(got)) continue;
            if (id == T_STATS) got += element(a, data, stored_at(a, at), 1);
            double ratio = got == want ? 0 : INFINITY;
            if (isfinite(want) && isfinite(got)) {
                ratio = fabs(got - want) / (sqrt(variance + pow(rounding * want, 2)) + least);
                errors += weight * (got - want) * (got - want);
                wanted += weight * want * want;
                ratios += ratio * ratio;
            }
            compared++;
            if (ratio > worst && ratio > ELEMENT_LIMIT) {
                snprintf(example, sizeof example, "[%d,%d,%d,%d] is %.6g, not %.6g", (int)at[0],
                         (int)at[1], (int)at[2], (int)at[3], got, want);
            }
            worst = fmax(worst, ratio);
            if (ratio <= ELEMENT_LIMIT) continue;
            wrong++;
            for (int axis = 0; axis < 4; axis++) {
                low[axis] = smaller(low[axis], at[axis]);
                high[axis] = larger(high[axis], at[axis]);
            }
        }
    }
    if (compared) v->errors[id] = (float)sqrt(wanted > 0 ? errors / wanted : errors);
    double rms = compared >= FEWEST_FOR_RMS ? sqrt(ratios / (double)compared) : 0;
    v->closest = (float)fmax(v->closest, fmax(worst / ELEMENT_LIMIT, rms / RMS_LIMIT));
    if (wrong) {
        complain(v,
                 "%s%s (%" PRId64 " of %" PRId64
                 " wrong, in batch %d-%d token %d-%d head %d-%d column %d-%d)",
                 tensor_names[id], example, wrong, compared, (int)low[0], (int)high[0], (int)low[1],
                 (int)high[1], (int)low[2], (int)high[2], (int)low[3], (int)high[3]);
    } else if (rms > RMS_LIMIT) {
        complain(v, "%s has a relative RMS error of %.2e, %.1f times the limit", tensor_names[id],
                 (double)v->errors[id], rms / RMS_LIMIT);
    }
}

/* Counts a row's NaNs and sums its bits, then restores the 0xff that it was filled with. */
static int64_t scan_row(const array *a, char *row, uint32_t *sum) {
    int64_t nans = 0, step = a->stride[3];
    uint32_t infinity = a->type == RAPT_F16 ? 0x7c00 : 0x7f80;
    if (a->type == RAPT_F32) {
        for (int64_t i = 0; i < a->extent[3]; i++) {
            uint32_t *x = (uint32_t *)row + i * step;
            nans += (*x & 0x7fffffff) > 0x7f800000;
            *sum += *x * (2 * (uint32_t)i + 1);
            *x = UINT32_MAX;
        }
    } else if (a->type == RAPT_BOOL) {
        for (int64_t i = 0; i < a->extent[3]; i++) row[i * step] = (char)0xff;
    } else {
        uint32_t count = 0, bits = 0;
        for (int64_t i = 0; i < a->extent[3]; i++) {
            uint16_t *x = (uint16_t *)row + i * step;
            count += (*x & 0x7fffU) > infinity;
            bits += *x * (2 * (uint32_t)i + 1);
            *x = UINT16_MAX;
        }
        nans = count;
        *sum = bits;
    }
    return nans;
}

static void scan_rows(void *data, int64_t begin, int64_t end) {
    scan *s = data;
    uint64_t digest = 0;
    for (int64_t row = begin, at[3]; row < end; row++) {
        uint32_t sum = 0;
        row_place(s->a, row, at);
        int64_t nans =
            scan_row(s->a, s->data + stored_at(s->a, at) * formats[s->a->type].bytes, &sum);
        digest += random_bits(sum, (uint64_t)row);
        if (!nans) continue;
        s->unwritten += nans;
        int64_t first = s->first_row;
        while (row < first && !atomic_compare_exchange_weak(&s->first_row, &first, row)) continue;
    }
    s->digest += digest;
}

/* `from` is the distance of `bytes` from the start of the named buffer. */
static void check_untouched(const char *name, const char *bytes, int64_t from, int64_t count,
                            verdict *v) {
    for (int64_t i = 0; i < count; i++) {
        if (bytes[i] == (char)0xff) continue;
        complain(v, "a stray write lies at byte %" PRId64 " from the start of %s", from + i, name);
        return;
    }
}

static rapt_status verify_output(const oracle *o, tensor_id id, verdict *v) {
    const array *a = &o->w->arrays[id];
    int64_t bytes = array_bytes(a), at[3];
    char *data;
    RAPT_TRY(
        device_download(o->w->memory + a->offset - GUARD_BYTES, bytes + 2 * GUARD_BYTES, &data));
    data += GUARD_BYTES;
    compare(o, id, data, v);
    scan s = {a, data, 0, INT64_MAX, 0};
    parallel(row_count(a), (1 << 20) / (a->extent[3] + 16) + 1, scan_rows, &s);
    v->digest = random_bits(v->digest, s.digest);
    if (s.unwritten) {
        row_place(a, s.first_row, at);
        complain(v, "%s has %" PRId64 " of %" PRId64 " NaN or unwritten, first in row [%d,%d,%d]",
                 tensor_names[id], (int64_t)s.unwritten, row_count(a) * a->extent[3], (int)at[0],
                 (int)at[1], (int)at[2]);
    }
    int64_t gapless = a->span == row_count(a) * a->extent[3] ? bytes : 0;
    check_untouched(tensor_names[id], data - GUARD_BYTES, -GUARD_BYTES, GUARD_BYTES, v);
    check_untouched(tensor_names[id], data + gapless, gapless, bytes - gapless + GUARD_BYTES, v);
    return RAPT_OK;
}

/* The cache must hold the appended keys or values, to a rounding. */
static rapt_status verify_appended(const oracle *o, tensor_id id, verdict *v) {
    const workload *w = o->w;
    const array *cache = &w->arrays[id], *added = &w->arrays[T_K_NEW + id - T_K];
    char *data;
    RAPT_TRY(device_download(w->memory + cache->offset, array_bytes(cache), &data));
    for (int64_t row = 0, from[3], to[3]; row < row_count(added); row++) {
        int64_t b = w->added_owners[row / added->extent[2]];
        if (b < 0) continue;
        const sequence *s = &w->sequences[b];
        row_place(added, row, from);
        key_place(w, s,
                  s->keys.start + s->keys.length - (s->added.start + s->added.length - from[1]),
                  to);
        to[2] = from[2];
        for (int64_t i = 0; i < added->extent[3]; i++) {
            double want = o->added[id - T_K][row * added->extent[3] + i];
            double got = element(cache, data, stored_at(cache, to), i);
            double slack =
                relative_rounding(cache->type) * fabs(want) + least_rounding(cache->type);
            if (fabs(got - want) <= 2 * slack + 0x1p-20 * fabs(w->c->amplitude)) continue;
            complain(v, "appended %s[%d,%d,%d,%d] is %.6g, not %.6g", tensor_names[id], (int)to[0],
                     (int)to[1], (int)to[2], (int)i, got, want);
            return RAPT_OK;
        }
    }
    return RAPT_OK;
}

rapt_status verify(const oracle *o, rapt_pass pass, int64_t workspace, verdict *v) {
    const workload *w = o->w;
    *v = (verdict){0};
    for (tensor_id id = 0; id < TENSOR_COUNT; id++) v->errors[id] = NAN;
    for (tensor_id id = 0; id < TENSOR_COUNT; id++) {
        if (w->arrays[id].writes & BIT(pass)) RAPT_TRY(verify_output(o, id, v));
    }
    if (w->c->append) RAPT_TRY(verify_appended(o, T_K, v));
    if (w->c->append && !w->c->v_in_k) RAPT_TRY(verify_appended(o, T_V, v));
    char *data;
    const int64_t guards[] = {-GUARD_BYTES, workspace};
    for (int i = 0; i < 2; i++) {
        RAPT_TRY(device_download(w->memory + w->workspace_offset + guards[i], GUARD_BYTES, &data));
        check_untouched("the workspace", data, guards[i], GUARD_BYTES, v);
    }
    RAPT_TRY(device_download(w->memory + w->words[W_FAULTS].offset, 4, &data));
    uint32_t faults = *(uint32_t *)data;
    if (faults == RAPT_FAULT_READ) {
        complain(v, "a function reads outside a captured tensor, or meets an int over 32 bits");
    } else if (faults) {
        complain(v, "faults is %#x on valid indices", faults);
    }
    return RAPT_OK;
}
