/* The text of a function, which is taken as a score_mod and as a mask_mod. What is accepted reads
 * only inside its tensors, stays within its bounds, and is printed without a word of its own. */
#include "fuzz.h"

#include "core/function/functions.h"

static const float table[3][5] = {{1, -2, 0.5f, 3, 0}, {-1e30f, 7, 1e-30f, 2, 2}, {4, 4, 9, -3, 1}};
static const int64_t groups[7] = {0, 0, 1, -5, 2, INT64_C(1) << 40, 3};

static bool contains(rapt_bounds b, uint32_t word) {
    return b.low <= (int32_t)word && (int32_t)word <= b.high;
}

static void check_box(const rapt_functions *f, rapt_output output, int query, int key) {
    const rapt_box box = {{1, 0, query, key}, {1, 1, query + 3, key + 3}};
    rapt_bounds bounds = rapt_program_over(f->program, &f->bindings, output, &box);
    for (int i = 0; i < 32; i++) {
        rapt_point at = {1, i / 16, query + i / 4 % 4, key + i % 4};
        HOLDS(contains(bounds, rapt_program_at(f->program, &f->bindings, output, at)));
    }
}

static void check(rapt_problem p) {
    if (rapt_functions_make(&p) != RAPT_OK) {
        HOLDS(!p.functions && *rapt_last_error());
        return;
    }
    const char *printed = rapt_program_of(&p)->printed;
    HOLDS(!strstr(printed, "Table") && !strstr(printed, "Local") && !strpbrk(printed, "\"'\\"));
    const int corners[] = {-2, 0, 3, 64, RAPT_MAX_LENGTH};
    for (int i = 0; i < 25; i++) {
        check_box(p.functions, RAPT_KEEPS, corners[i / 5], corners[i % 5]);
        check_box(p.functions, RAPT_FAULTS, corners[i / 5], corners[i % 5]);
    }
    rapt_functions_free(&p);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *text = strndup((const char *)data, size);
    rapt_captured tensors[2];
    rapt_tensor gradients[2] = {0};
    const rapt_number width = {"width", RAPT_I32, 3};
    rapt_problem p = {.captured = tensors, .d_captured = gradients, .numbers = &width};
    /* All that is captured must be read. */
    p.number_count = strstr(text, "width") != NULL;
    if (strstr(text, "Table")) {
        gradients[0].type = RAPT_F32;
        tensors[p.captured_count++] = (rapt_captured){"Table", table, RAPT_F32, 2, {3, 5}, {5, 1}};
    }
    if (strstr(text, "groups"))
        tensors[p.captured_count++] = (rapt_captured){"groups", groups, RAPT_I64, 1, {7}, {1}};
    p.score_mod = text;
    check(p);
    p.score_mod = NULL;
    p.mask_mod = text;
    check(p);
    free(text);
    return 0;
}
