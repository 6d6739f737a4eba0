/* The validator, and then kernel selection on whatever it lets through. Random bytes would hardly
 * ever pass, so an input is a list of changes to a valid problem. */
#include "fuzz.h"

#include "core/tensors.h"
#include "gpu/base/architectures.h"
#include "gpu/jit/recipe.h"
#include "gpu/selection.h"

#define SOMEWHERE ((void *)4096)

enum { SMALL, POWER, BELOW_POWER, NEGATIVE, TENSOR, TYPES, KINDS };

/* A change is four bytes: which 32-bit word (two), a kind, and a value. */
static void change(void *object, size_t size, const uint8_t *how) {
    size_t at = (size_t)(how[0] | how[1] << 8) % (size / 4) * 4;
    uint64_t power = (uint64_t)1 << how[3] % 64;
    uint64_t values[KINDS] = {how[3], power, power - 1, -(uint64_t)how[3], 0, how[3] % 8};
    rapt_tensor tensor = rapt_dense(SOMEWHERE, how[3] % 8, 64, 4, 64);
    int kind = how[2] % KINDS;
    size_t bytes = kind == TENSOR ? sizeof tensor : at % 8 || kind == TYPES ? 4 : 8;
    /* A caller answers for struct_size, the first field. */
    if (at < sizeof(size_t) || at + bytes > size) return;
    memcpy((char *)object + at, kind == TENSOR ? (void *)&tensor : &values[kind], bytes);
}

static void select_on(const char *arch, rapt_problem p, rapt_pass pass) {
    rapt_build build;
    rapt_selection selection;
    HOLDS(rapt_build_parse(arch, &build) == RAPT_OK);
    p.device = build.target.device;
    if (rapt_select(&build.target, &p, pass, &(rapt_settings){0}, &selection) != RAPT_OK) return;
    HOLDS(selection.workspace <= SIZE_MAX / 2);
    const rapt_variant *variants[RAPT_MAX_SELECTED];
    for (int i = rapt_selection_variants(&selection, variants); i--;) {
        rapt_recipe recipe;
        HOLDS(rapt_recipe_make(variants[i], p.device, build.arch, &recipe) == RAPT_OK);
        HOLDS(variants[i]->threads >= 32 && variants[i]->threads <= 1024);
    }
}

static void try_attention(const uint8_t *data, size_t size, rapt_pass pass, rapt_type type) {
    rapt_tensor t = rapt_dense(SOMEWHERE, type, 64, 4, 64);
    rapt_problem p, given = {sizeof given, .batch = 2, .len_q = 64, .len_k = 64, .heads_q = 4,
                             .dim_qk = 64, .q = t,     .k = t,      .v = t,      .out = t};
    if (pass == RAPT_BACKWARD) {
        given.d_out = given.d_q = given.d_k = given.d_v = t;
        given.lse = rapt_dense(SOMEWHERE, RAPT_F32, 64, 4, 1);
    }
    for (size_t i = 0; i + 4 <= size; i += 4) change(&given, sizeof given, data + i);
    /* These lead into the host's memory. function.c has its own fuzzer. */
    given.kernels = "";
#define RAPT_HOST_POINTER(member, ...) given.member = NULL;
#include "core/fields.def"
    if (rapt_problem_read(&given, pass, RAPT_RUNNING, &p) != RAPT_OK) return;
    HOLDS(rapt_problem_fits(&p, &p) == RAPT_OK);
    HOLDS(p.heads_kv > 0 && p.heads_q % p.heads_kv == 0 && p.batch * p.heads_q <= INT32_MAX);
    select_on("sm_90", p, pass);
    select_on("sm_86", p, pass);
    select_on("gfx942", p, pass);

    rapt_plan *plan;
    given.device = RAPT_CPU;
    if (rapt_plan_create(&given, pass, &plan) != RAPT_OK) return;
    HOLDS(rapt_plan_workspace(plan) <= SIZE_MAX / 2);
    rapt_plan_destroy(plan);
}

static void try_merge(const uint8_t *data, size_t size) {
    rapt_tensor t = rapt_dense(SOMEWHERE, RAPT_F32, 64, 4, 64);
    rapt_merge_problem p,
        given = {sizeof given, .parts = 2,    .batch = 2,    .len_q = 64, .heads = 4,
                 .dim = 64,    .part_out = t, .part_lse = t, .out = t};
    given.part_out_stride = given.part_lse_stride = 2 * t.stride[0];
    for (size_t i = 0; i + 4 <= size; i += 4) change(&given, sizeof given, data + i);
    if (rapt_merge_read(&given, &p) != RAPT_OK) return;
    HOLDS(p.parts * p.batch * p.len_q * p.heads * p.dim <= 2 * RAPT_MAX_ELEMENTS);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!size) return 0;
    if (data[0] % 8 == 7) {
        try_merge(data + 1, size - 1);
    } else {
        try_attention(data + 1, size - 1, data[0] % 2, RAPT_F32 + data[0] / 8 % 3);
    }
    return 0;
}
