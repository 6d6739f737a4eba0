/* The layouts follow the PTX manual and share nothing with src/gpu/prim, so a wrong one there
 * cannot cancel out. */
#include "emulator/operand.h"

#include <math.h>
#include <string.h>

typedef float floats __attribute__((vector_size(32), aligned(4)));
typedef int32_t integers __attribute__((vector_size(32), aligned(4)));
typedef uint32_t words __attribute__((vector_size(32), aligned(4)));
typedef uint16_t halves __attribute__((vector_size(16), aligned(1)));

static float e4m3_values[256];

__attribute__((constructor)) static void fill_values(void) {
    for (int bits = 0; bits < 256; bits++) {
        int exponent = bits >> 3 & 15;
        float size = exponent ? ldexpf(8 + bits % 8, exponent - 10) : ldexpf(bits % 8, -9);
        e4m3_values[bits] = bits % 128 == 127 ? NAN : bits >> 7 ? -size : size;
    }
}

static inline void widen(float *to, const void *from, emu_element element) {
    if (element == EMU_E4M3) {
        for (int i = 0; i < 16; i++) to[i] = e4m3_values[((const uint8_t *)from)[i]];
        return;
    }
    halves narrow;
    memcpy(&narrow, from, sizeof narrow);
    words bits = __builtin_convertvector(narrow, words);
    if (element == EMU_F16) {
        words size = bits & 0x7fff;
        words small = (words)(size < 0x400);
        words normal = ((size << 13) + (112U << 23)) | ((words)(size >= 0x7c00) & 0x7f800000);
        words subnormal = (words)(__builtin_convertvector((integers)size, floats) * 0x1p-24F);
        bits = bits >> 15 << 31 | (small & subnormal) | (~small & normal);
    } else {
        bits <<= 16;
    }
    memcpy(to, &bits, sizeof bits);
}

void emu_widen(float *to, const void *from, emu_element element) {
    widen(to, from, element);
}

/* Where the 16 bytes that start at element (i, k) lie. The index that runs along a row of
 * the tile is in bytes. */
static inline int offset_along_k(emu_tile t, int i, int k) {
    return t.start + i / 8 * t.stride + i % 8 * t.swizzle +
           (t.swizzle > 16 ? k : k / 16 * t.leading);
}

static inline int offset_along_i(emu_tile t, int byte, int k) {
    if (t.swizzle == 16) return t.start + byte / 16 * t.stride + k / 8 * t.leading + k % 8 * 16;
    return t.start + (byte >> __builtin_ctz(t.swizzle)) * t.leading + (byte & (t.swizzle - 1)) +
           k / 8 * t.stride + k % 8 * t.swizzle;
}

static inline __attribute__((always_inline)) void read_operand(emu_operand *to, emu_tile t,
                                                               emu_element element, int first,
                                                               int count, emu_event event) {
    int rows = t.transposed ? emu_depth(element) : count;
    int size = EMU_DEPTH_BYTES / emu_depth(element);
    int chunks = t.transposed ? count * size / 16 : EMU_DEPTH_BYTES / 16;
    const char *shared = emu.shared;
    float *at = to->at;
    for (int row = 0, line = -1; row < rows; row++) {
        for (int chunk = 0; chunk < chunks; chunk++, at += emu_depth(element) / 2) {
            int offset = t.transposed ? offset_along_i(t, first * size + 16 * chunk, row)
                                      : offset_along_k(t, first + row, 16 * chunk);
            if (offset >> 7 != line) {
                line = offset >> 7;
                if ((line + 1) * EMU_LINE_BYTES > emu.shared_bytes)
                    emu_check_shared("an operand", line * EMU_LINE_BYTES, EMU_LINE_BYTES, 1);
                emu_async_read(event, line);
            }
            widen(at, shared + emu_swizzled(offset, t.swizzle), element);
        }
    }
    to->step = t.transposed ? 1 : emu_depth(element);
    to->down = t.transposed ? count : 1;
}

void emu_read_operand(emu_operand *to, emu_tile tile, emu_element element, int first, int count,
                      emu_event event) {
    if (element == EMU_BF16) read_operand(to, tile, EMU_BF16, first, count, event);
    if (element == EMU_F16) read_operand(to, tile, EMU_F16, first, count, event);
    if (element == EMU_E4M3) read_operand(to, tile, EMU_E4M3, first, count, event);
}

void emu_strips_of(emu_strip *a, const emu_operand *rows, emu_element element) {
    for (int k = 0; k < emu_depth(element); k++) {
        for (int i = 0; i < EMU_STRIP_ROWS; i++)
            ((float *)&a[k])[i] = rows->at[i * rows->step + k * rows->down];
    }
}

/* Four columns at a time keep the multipliers busy. */
static inline void add_wide(emu_strip *sum, int columns, const emu_strip *a, const emu_operand *b,
                            int depth) {
    for (int n = 0; n < columns; n += 4) {
        emu_strip d[4] = {{0}};
        const float *x = b->at + n * b->step;
        for (int k = 0; k < depth; k++, x += b->down) {
            for (int i = 0; i < 4; i++) d[i] += a[k] * x[i * b->step];
        }
        for (int i = 0; i < 4; i++) sum[n + i] += d[i];
    }
}

void emu_add_wide_product(emu_strip *sum, int columns, const emu_strip *a, const emu_operand *b,
                          emu_element element) {
    if (element == EMU_E4M3) add_wide(sum, columns, a, b, EMU_DEPTH_BYTES);
    if (element != EMU_E4M3) add_wide(sum, columns, a, b, EMU_DEPTH_BYTES / 2);
}

static inline floats power_below(words size) {
    return (floats)(size & 0x7f800000);
}

/* An fp8 product lines its terms and the old sum up with the largest of them, and cuts each off
 * 13 bits below that. It cuts the new sum off in the same way. */
static void add_short(floats *sum, const floats *a, const float *b) {
    floats exact = *sum;
    integers largest = (integers)*sum & 0x7fffffff;
    for (int k = 0; k < EMU_DEPTH_BYTES; k++) {
        floats term = a[2 * k] * b[k];
        integers size = (integers)term & 0x7fffffff;
        for (int i = 0; i < 8; i++) largest[i] = size[i] > largest[i] ? size[i] : largest[i];
        exact += term;
    }
    integers usual = (largest > 0x10000000) & (largest < 0x7f800000);
    /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): a vector has no padding. */
    if (!memcmp(&usual, &(integers){0}, sizeof usual)) {
        *sum = exact;
        return;
    }
    floats grain = power_below((words)((largest & usual) | (0x3f800000 & ~usual))) * 0x1p-13F;
    floats scale = (floats)((integers)(1.0F / grain) & usual);
    integers total = __builtin_convertvector((floats)((integers)*sum & usual) * scale, integers);
    for (int k = 0; k < EMU_DEPTH_BYTES; k++) {
        floats term = (floats)((integers)(a[2 * k] * b[k]) & usual);
        total += __builtin_convertvector(term * scale, integers);
    }
    integers cut = (integers)(__builtin_convertvector(total, floats) * grain) & ~0x3ff;
    *sum = (floats)((cut & usual) | ((integers)exact & ~usual));
}

void emu_add_product(emu_strip *sum, int columns, const emu_strip *a, const emu_operand *b,
                     emu_element element) {
    if (element != EMU_E4M3) {
        emu_add_wide_product(sum, columns, a, b, element);
        return;
    }
    for (int n = 0; n < 2 * columns; n++)
        add_short((floats *)sum + n, (const floats *)a + n % 2, b->at + n / 2 * b->step);
}
