/* The matrix instructions, D = A B + C. These tables follow the vendors' descriptions of the
 * registers and share nothing with src/gpu/prim, so a wrong layout there cannot cancel out. */
#include "emulator/grid.h"

#include <math.h>
#include <string.h>

enum { SIDE = 16 };

typedef struct product_request {
    emu_request request; /* its number is the layout */
    bool bf16;
    float *sum;
    const uint32_t *a, *b;
} product_request;

static inline const product_request *request_of(int lane) {
    return (const product_request *)emu_now.warp->requests[lane];
}

typedef struct place {
    int row, column;
} place;

/* Element e of lane l lies at (row, k) in A, (k, column) in B and (row, column) in C. */
static inline place in_a(emu_layout instruction, int l, int e) {
    switch (instruction) {
    case EMU_MMA:
        return (place){l / 4 + 8 * (e / 2 % 2), 2 * (l % 4) + e % 2 + 8 * (e / 4)};
    case EMU_MFMA:
        return (place){l % 16, 4 * (l / 16) + e};
    case EMU_WMMA11:
        return (place){l % 16, e};
    default:
        return (place){l % 16, 8 * (e / 4) + 4 * (l / 16) + e % 4};
    }
}

static inline place in_b(emu_layout instruction, int l, int e) {
    if (instruction == EMU_MMA) return (place){2 * (l % 4) + e % 2 + 8 * (e / 2), l / 4};
    place mirrored = in_a(instruction, l, e);
    return (place){mirrored.column, mirrored.row};
}

static inline place in_c(emu_layout instruction, int l, int e) {
    switch (instruction) {
    case EMU_MMA:
        return (place){l / 4 + 8 * (e / 2), 2 * (l % 4) + e % 2};
    case EMU_MFMA:
        return (place){4 * (l / 16) + e, l % 16};
    case EMU_WMMA11:
        return (place){2 * e + l / 16, l % 16};
    default:
        return (place){8 * (l / 16) + e, l % 16};
    }
}

static float values[2][1 << 16]; /* of each fp16 and each bf16 */

__attribute__((constructor)) static void fill_values(void) {
    for (uint32_t bits = 0; bits < 1 << 16; bits++) {
        int exponent = bits >> 10 & 31;
        int mantissa = bits & 1023;
        float size = exponent ? ldexpf(1024 + mantissa, exponent - 25) : ldexpf(mantissa, -24);
        if (exponent == 31) size = mantissa ? NAN : INFINITY;
        values[0][bits] = bits >> 15 ? -size : size;
        uint32_t wide = bits << 16;
        memcpy(&values[1][bits], &wide, sizeof wide);
    }
}

static inline float element(const float *value, const uint32_t *words, int e) {
    return value[words[e / 2] >> 16 * (e % 2) & 0xffff];
}

/* NVIDIA's tensor cores cut their sums short instead of rounding, so errors pile up one way. */
static inline float cut_short(double x) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    bits &= ~0ULL << 29;
    memcpy(&x, &bits, sizeof x);
    return (float)x;
}

static inline __attribute__((always_inline)) void multiply(emu_layout instruction, int lanes,
                                                           int a_count, int b_count, int c_count) {
    typedef double row __attribute__((vector_size(SIDE * sizeof(double))));
    const float *value = values[request_of(0)->bf16];
    double a[SIDE][SIDE];
    row b[SIDE] = {{0}};
    row d[SIDE] = {{0}};
    for (int l = 0; l < (instruction == EMU_WMMA11 ? SIDE : lanes); l++) {
        for (int e = 0; e < a_count; e++) {
            place at = in_a(instruction, l, e);
            a[at.row][at.column] = element(value, request_of(l)->a, e);
        }
        for (int e = 0; e < b_count; e++) {
            place at = in_b(instruction, l, e);
            b[at.row][at.column] = element(value, request_of(l)->b, e);
        }
    }
    for (int i = 0; i < SIDE; i++) {
        for (int k = 0; k < SIDE; k++) d[i] += a[i][k] * b[k];
    }
    for (int l = 0; l < lanes; l++) {
        for (int e = 0; e < c_count; e++) {
            place at = in_c(instruction, l, e);
            double sum = request_of(l)->sum[e] + d[at.row][at.column];
            request_of(l)->sum[e] = instruction == EMU_MMA ? cut_short(sum) : (float)sum;
        }
    }
}

static bool answer(emu_request *first) {
    switch (first->number) {
    case EMU_MMA:
        multiply(EMU_MMA, 32, 8, 4, 4);
        break;
    case EMU_MFMA:
        multiply(EMU_MFMA, 64, 4, 4, 4);
        break;
    case EMU_WMMA11:
        for (int l = 0; l < SIDE; l++) {
            if (memcmp(request_of(l)->a, request_of(l + SIDE)->a, 2 * SIDE) != 0 ||
                memcmp(request_of(l)->b, request_of(l + SIDE)->b, 2 * SIDE) != 0)
                emu_fail("the halves of a wave give different operands to a gfx11 product");
        }
        multiply(EMU_WMMA11, 32, 16, 16, 8);
        break;
    default:
        multiply(EMU_WMMA12, 32, 8, 8, 8);
    }
    return true;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the answer writes the sum. */
void emu_multiply(emu_layout layout, bool bf16, float *sum, const uint32_t *a, const uint32_t *b) {
    static const emu_instruction instruction = {.name = "a matrix product", .answer = answer};
    product_request r = {{.instruction = &instruction, .number = (int)layout}, bf16, sum, a, b};
    emu_meet(&r.request);
}
