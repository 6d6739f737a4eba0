/* The build compiles this file once for each instruction set, and the compiler vectorises it. */
#include "cpu/operations.h"

#include "rules/captured.h"
#include "rules/operations.h"

#include <string.h>

#define LOOP(name, kind, value)                                                                    \
    case RAPT_OP_##name:                                                                           \
        for (int n = 0; n < count; n++) to[n] = rapt_op_##name(a[n], b[n], c[n]);                  \
        break;

static void operate(int code, uint32_t *restrict to, const uint32_t *a, const uint32_t *b,
                    const uint32_t *c, int count) {
    switch (code) { RAPT_OPERATIONS(LOOP) }
}

RAPT_INLINE void fetch_as(uint32_t *restrict to, const void *data, int type,
                          const uint32_t *offsets, int count) {
    for (int n = 0; n < count; n++) to[n] = rapt_fetch(data, type, (int)offsets[n]);
}

static void fetch(uint32_t *to, const void *data, int type, const uint32_t *offsets, int count) {
    if (type == RAPT_F32 || type == RAPT_I32) {
        fetch_as(to, data, RAPT_I32, offsets, count);
    } else if (type == RAPT_BF16) {
        fetch_as(to, data, RAPT_BF16, offsets, count);
    } else {
        fetch_as(to, data, type, offsets, count);
    }
}

static void spread(uint32_t *restrict to, const uint32_t *from, int rows, int width) {
    if (width == 1) {
        memcpy(to, from, sizeof *to * (size_t)rows);
        return;
    }
    for (int row = 0; row < rows; row++, to += width) {
        for (int n = 0; n < width; n++) to[n] = from[row];
    }
}

static void skew(uint32_t *restrict to, const uint32_t *from, const int32_t *picks, int rows,
                 int width) {
    /* The picks rise by at most 1, so these ends tell whether each does. */
    bool in_order = picks[width - 1] == width - 1;
    for (int row = 0; row < rows; row++, to += width, from--) {
        if (in_order) {
            for (int n = 0; n < width; n++) to[n] = from[n];
        } else {
            for (int n = 0; n < width; n++) to[n] = from[picks[n]];
        }
    }
}

static void replace(float *restrict scores, const uint32_t *changed, const uint32_t *kept,
                    int count) {
    for (int n = 0; changed && n < count; n++) {
        float score = rapt_bits_float(changed[n]);
        scores[n] = scores[n] == -RAPT_INFINITY ? -RAPT_INFINITY : score;
    }
    for (int n = 0; kept && n < count; n++) {
        float score = scores[n];
        scores[n] = kept[n] ? score : -RAPT_INFINITY;
    }
}

const rapt_loops RAPT_LOOPS(RAPT_SET) = {operate, fetch, spread, skew, replace};
