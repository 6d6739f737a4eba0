/* The problems, variants and packs that the tests share. */
#include "harness.h"

#include "core/validate.h"
#include "gpu/base/architectures.h"
#include "gpu/jit/pack_format.h"
#include "gpu/selection.h"
#include "gpu/side/passes.h"

#define NOWHERE ((void *)0x7e0000000000)

rapt_problem plain_problem(rapt_device device, int64_t batch, int64_t length) {
    rapt_tensor t = rapt_dense(NOWHERE, device == RAPT_CPU ? RAPT_F32 : RAPT_BF16, length, 4, 64);
    return (rapt_problem){.struct_size = sizeof(rapt_problem),
                          .device = device,
                          .flags = RAPT_CAUSAL,
                          .batch = batch,
                          .len_q = length,
                          .len_k = length,
                          .heads_q = 4,
                          .dim_qk = 64,
                          .q = t,
                          .k = t,
                          .v = t,
                          .out = t};
}

rapt_problem backward_problem(rapt_device device, int64_t batch, int64_t length) {
    rapt_problem p = plain_problem(device, batch, length);
    p.stats = rapt_dense(NOWHERE, RAPT_F32, length, 4, 2);
    p.d_out = p.d_q = p.d_k = p.d_v = p.q;
    return p;
}

rapt_context context_for(const rapt_plan *plan) {
    return (rapt_context){sizeof(rapt_context), NOWHERE,
                          .workspace_size = rapt_plan_workspace(plan)};
}

rapt_status plan_and_run(const rapt_problem *problem, rapt_pass pass) {
    return plan_and_run_on(problem, pass, NULL);
}

rapt_status plan_and_run_on(const rapt_problem *problem, rapt_pass pass, void *stream) {
    rapt_plan *plan;
    RAPT_TRY(rapt_plan_create(problem, pass, &plan));
    rapt_context context = context_for(plan);
    context.stream = stream;
    rapt_status status = rapt_run(plan, problem, &context);
    rapt_plan_destroy(plan);
    return status;
}

rapt_variant numbered_variant(int number) {
    rapt_variant variant = {.source = "gpu/side/device/merge.cu", .threads = 128};
    snprintf(variant.name, sizeof variant.name, "number_%d", number);
    rapt_define(&variant, "NUMBER", number);
    return variant;
}

rapt_status load_variant(rapt_device device, int index, const rapt_variant *variant,
                         const rapt_kernel **kernel) {
    rapt_card *card;
    rapt_visit visit;
    RAPT_TRY(rapt_card_find(device, index, &card));
    RAPT_TRY(card->driver->enter(card, NULL, &visit));
    return rapt_kernels_load(card, card->target.arch, &variant, 1, kernel);
}

rapt_status load_numbered(int number) {
    rapt_variant variant = numbered_variant(number);
    const rapt_kernel *kernel;
    return load_variant(RAPT_CUDA, 0, &variant, &kernel);
}

rapt_status merge_on(rapt_device device, int index) {
    rapt_merge_problem p = {.struct_size = sizeof p,
                            .device = device,
                            .device_index = index,
                            .parts = 2,
                            .batch = 1,
                            .len_q = 8,
                            .heads = 4,
                            .dim = 64,
                            .part_out = rapt_dense(NOWHERE, RAPT_F32, 8, 4, 64),
                            .part_lse = rapt_dense(NOWHERE, RAPT_F32, 8, 4, 1),
                            .part_out_stride = 8 * 4 * 64,
                            .part_lse_stride = 8 * 4,
                            .out = rapt_dense(NOWHERE, RAPT_F32, 8, 4, 64)};
    return rapt_merge(&p, NULL);
}

void write_pack(const char *path, const char *const *archs, rapt_problem problem) {
    enum { MOST = 32 };
    static rapt_recipe recipes[MOST];
    rapt_binary binaries[MOST] = {0};
    rapt_pack_item items[MOST] = {0};
    size_t count = 0;
    for (; *archs; archs++) {
        rapt_build build;
        rapt_problem read;
        rapt_selection selection;
        rapt_variant merge = {0};
        const rapt_variant *variants[1 + RAPT_MAX_SELECTED] = {&merge};
        assert_ok(rapt_build_parse(*archs, &build));
        build.target.processors = STAND_IN_PROCESSORS;
        problem.device = build.target.device;
        assert_ok(rapt_problem_read(&problem, RAPT_FORWARD, RAPT_PLANNING, &read));
        assert_ok(rapt_select(&build.target, &read, RAPT_FORWARD, &(rapt_settings){0}, &selection));
        rapt_merge_variant(&build.target, &merge);

        const rapt_compiler *compiler = rapt_compiler_of(problem.device);
        const char *version, *found;
        assert_ok(compiler->find(&version, &found));
        for (int i = rapt_selection_variants(&selection, variants + 1); i >= 0; i--, count++) {
            assert_true(count < MOST);
            assert_ok(rapt_recipe_make(variants[i], problem.device, build.arch, &recipes[count]));
            assert_ok(compiler->compile(&recipes[count], &binaries[count]));
            items[count] = (rapt_pack_item){recipes[count].key, &recipes[count], &binaries[count]};
        }
    }
    rapt_pack *pack;
    assert_ok(rapt_pack_build(items, count, &pack));
    write_file(path, pack, pack->size);
    free(pack);
    while (count) rapt_binary_free(&binaries[--count]);
}
