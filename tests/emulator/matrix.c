/* The matrix instructions, D = A B + C. These tables follow the vendors' descriptions of the
 * registers and share nothing with src/gpu/prim, so a wrong layout there cannot cancel out. */
#include "emulator/matrix.h"
#include "emulator/grid.h"

#include <math.h>
#include <string.h>

enum { SIDE = 16 };

emu_matrix_unit emu_unit;

emu_matrix_unit emu_unit_of(const char *arch) {
    bool cdna3 = strcmp(arch, "gfx942") == 0, cdna4 = strcmp(arch, "gfx950") == 0;
    return (emu_matrix_unit){.has_fp8 = cdna3 || cdna4 || strncmp(arch, "gfx12", 5) == 0,
                             .fnuz = cdna3,
                             .wide = cdna4,
                             .flushes = strcmp(arch, "gfx90a") == 0};
}

typedef struct product_request {
    emu_request request; /* its number is the layout */
    emu_number type;
    float *sum;
    const uint32_t *a, *b;
    int count; /* for emu_multiply_runs */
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

/* The value of each pattern of bits. */
static float halves[1 << 16], brains[1 << 16], flushed_halves[1 << 16], flushed_brains[1 << 16];
static float ocp[1 << 8], fnuz[1 << 8];

static float small_float(uint32_t bits, int exponent_bits, int mantissa_bits, int bias) {
    int exponent = (int)(bits >> mantissa_bits) & ((1 << exponent_bits) - 1);
    int mantissa = (int)bits & ((1 << mantissa_bits) - 1);
    float size = ldexpf((float)(exponent ? (1 << mantissa_bits) + mantissa : mantissa),
                        (exponent ? exponent : 1) - bias - mantissa_bits);
    return bits >> (exponent_bits + mantissa_bits) ? -size : size;
}

__attribute__((constructor)) static void fill_values(void) {
    for (uint32_t bits = 0; bits < 1 << 16; bits++) {
        halves[bits] = small_float(bits, 5, 10, 15);
        if ((bits & 0x7c00) == 0x7c00) halves[bits] *= bits & 1023 ? NAN : INFINITY;
        uint32_t wide = bits << 16;
        memcpy(&brains[bits], &wide, sizeof wide);
        flushed_halves[bits] = bits & 0x7c00 ? halves[bits] : 0.0f;
        flushed_brains[bits] = bits & 0x7f80 ? brains[bits] : 0.0f;
    }
    for (uint32_t bits = 0; bits < 1 << 8; bits++) {
        ocp[bits] = (bits & 0x7f) == 0x7f ? NAN : small_float(bits, 4, 3, 7);
        fnuz[bits] = bits == 0x80 ? NAN : small_float(bits, 4, 3, 8);
    }
}

static const float *values_of(emu_number type) {
    if (type == EMU_HALF) return emu_unit.flushes ? flushed_halves : halves;
    if (type == EMU_BRAIN) return emu_unit.flushes ? flushed_brains : brains;
    return type == EMU_OCP ? ocp : fnuz;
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

typedef double row __attribute__((vector_size(SIDE * sizeof(double))));

static inline __attribute__((always_inline)) void add_to_sums(emu_layout instruction, int lanes,
                                                              const row *d) {
    int columns = instruction == EMU_MMA ? SIDE / 2 : SIDE;
    for (int l = 0; l < lanes; l++) {
        for (int e = 0; e < SIDE * columns / lanes; e++) {
            place at = in_c(instruction, l, e);
            double sum = request_of(l)->sum[e] + d[at.row][at.column];
            request_of(l)->sum[e] = instruction == EMU_MMA ? cut_short(sum) : (float)sum;
        }
    }
}

static inline __attribute__((always_inline)) void multiply(emu_layout instruction, int lanes,
                                                           int a_count, int b_count) {
    const float *value = values_of(request_of(0)->type);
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
    add_to_sums(instruction, lanes, d);
}

static bool answer(emu_request *first) {
    switch (first->number) {
    case EMU_MMA:
        multiply(EMU_MMA, 32, 8, 4);
        break;
    case EMU_MFMA:
        multiply(EMU_MFMA, 64, 4, 4);
        break;
    case EMU_WMMA11:
        for (int l = 0; l < SIDE; l++) {
            if (memcmp(request_of(l)->a, request_of(l + SIDE)->a, 2 * SIDE) != 0 ||
                memcmp(request_of(l)->b, request_of(l + SIDE)->b, 2 * SIDE) != 0)
                emu_fail("the halves of a wave give different operands to a gfx11 product");
        }
        multiply(EMU_WMMA11, 32, 16, 16);
        break;
    default:
        multiply(EMU_WMMA12, 32, 8, 8);
    }
    return true;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the answer writes the sum. */
void emu_multiply(emu_layout layout, bool bf16, float *sum, const uint32_t *a, const uint32_t *b) {
    static const emu_instruction instruction = {.name = "a matrix product", .answer = answer};
    product_request r = {{.instruction = &instruction, .number = (int)layout},
                         bf16 ? EMU_BRAIN : EMU_HALF,
                         sum,
                         a,
                         b,
                         0};
    emu_meet(&r.request);
}

static float number_at(emu_number type, const uint32_t *words, int e) {
    if (type == EMU_HALF || type == EMU_BRAIN) return element(values_of(type), words, e);
    if (type != EMU_SINGLE) return values_of(type)[words[e / 4] >> 8 * (e % 4) & 0xff];
    float x;
    memcpy(&x, words + e, sizeof x);
    return x;
}

/* Lane l has row l % 16 of A and that column of B, and each 16 lanes have the next k. */
static bool answer_runs(emu_request *first) {
    int lanes = first->number == EMU_MFMA ? 64 : 32;
    emu_number type = request_of(0)->type;
    row d[SIDE] = {{0}};
    for (int k = 0; k < lanes / SIDE * request_of(0)->count; k++) {
        int lane = k / request_of(0)->count * SIDE, e = k % request_of(0)->count;
        row b = {0};
        for (int j = 0; j < SIDE; j++) b[j] = number_at(type, request_of(lane + j)->b, e);
        for (int i = 0; i < SIDE; i++)
            d[i] += (double)number_at(type, request_of(lane + i)->a, e) * b;
    }
    add_to_sums((emu_layout)first->number, lanes, d);
    return true;
}

static bool has_instruction(emu_layout layout, emu_number type, int count) {
    if (type == EMU_SINGLE) return layout == EMU_MFMA && count == 1;
    if (type == EMU_HALF || type == EMU_BRAIN) return emu_unit.wide && count == 8;
    return emu_unit.has_fp8 && emu_unit.fnuz == (type == EMU_FNUZ) &&
           (count == 8 || (emu_unit.wide && count == 32));
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the answer writes the sum. */
void emu_multiply_runs(emu_layout layout, emu_number type, int count, float *sum, const void *a,
                       const void *b) {
    static const emu_instruction instruction = {.name = "a matrix product", .answer = answer_runs};
    if (!has_instruction(layout, type, count)) emu_fail("this card has no such matrix product");
    product_request r = {
        {.instruction = &instruction, .number = (int)layout}, type, sum, a, b, count};
    emu_meet(&r.request);
}
