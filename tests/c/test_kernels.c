/* Recipes, and how often and when kernels are compiled. */
#include "harness.h"

#include "core/files.h"
#include "gpu/jit/compiler.h"

#include <unistd.h>

static rapt_recipe recipe_of(rapt_variant variant, const char *arch) {
    rapt_recipe recipe;
    assert_ok(rapt_recipe_make(&variant, RAPT_CUDA, arch, &recipe));
    return recipe;
}

static bool has_source(const rapt_recipe *recipe, const char *start) {
    for (int i = 0; i < recipe->source_count; i++) {
        if (strncmp(recipe->sources[i]->name, start, strlen(start)) == 0) return true;
    }
    return false;
}

TEST(a_recipe_has_only_the_sources_that_it_includes) {
    rapt_recipe recipe = recipe_of(numbered_variant(0), "sm_90");
    assert_string_equal(recipe.sources[0]->name, "gpu/side/device/merge.cu");
    assert_true(has_source(&recipe, "rapt.h") && has_source(&recipe, "stdint.h"));
    assert_false(has_source(&recipe, "gpu/families/hopper/device/") ||
                 has_source(&recipe, "gpu/families/portable/device/"));
    assert_string_equal(recipe.arch, "sm_90");

    size_t sources = 0;
    while (rapt_embedded_sources[sources].name) sources++;
    assert_true(sources <= RAPT_MAX_SOURCES);
}

TEST(a_key_covers_all_that_changes_the_code) {
    rapt_variant other_source = numbered_variant(0), renamed = numbered_variant(0);
    other_source.source = "gpu/side/device/fill.cu";
    renamed.name[0] = 'N';
    rapt_digest keys[6] = {
        recipe_of(numbered_variant(0), "sm_90").key, recipe_of(numbered_variant(1), "sm_90").key,
        recipe_of(numbered_variant(0), "sm_80").key, recipe_of(other_source, "sm_90").key};
    assert_int_equal(rapt_digest_compare(keys[0], recipe_of(renamed, "sm_90").key), 0);
    setenv("RAPT_TRAP_STUCK", "1", 1);
    keys[4] = recipe_of(numbered_variant(0), "sm_90").key;
    setenv("RAPT_LINE_INFO", "1", 1);
    keys[5] = recipe_of(numbered_variant(0), "sm_90").key;
    for (size_t i = 0; i < COUNT(keys); i++) {
        for (size_t j = 0; j < i; j++) assert_true(rapt_digest_compare(keys[i], keys[j]));
    }
    assert_ok(load_numbered(-7));
    assert_holds(stand_in.last_options, "-DTRAP_STUCK=1 --generate-line-info -DNUMBER=-7");
}

TEST(a_malformed_variant_is_an_error) {
    rapt_variant variant = numbered_variant(0);
    rapt_recipe recipe;
    for (int i = 0; i < RAPT_MAX_DEFINES; i++) rapt_define(&variant, "EXTRA", i);
    assert_fails(rapt_recipe_make(&variant, RAPT_CUDA, "sm_90", &recipe), RAPT_COMPILE_ERROR,
                 "defines, but the limit is");
    variant.source = "gpu/absent.cu";
    assert_fails(rapt_recipe_make(&variant, RAPT_CUDA, "sm_90", &recipe), RAPT_COMPILE_ERROR,
                 "is not in this build");
}

/* Each of the stand-in's compilations waits for the others to start. */
TEST(a_plans_variants_compile_side_by_side) {
    assert_ok(load_numbered(0));
    rapt_variant variants[] = {numbered_variant(1), numbered_variant(0), numbered_variant(2),
                               numbered_variant(3)};
    const rapt_variant *list[] = {variants, variants + 1, variants + 2, variants + 3};
    const rapt_kernel *kernels[COUNT(list)];
    rapt_card *card;
    stand_in.compile_quorum = 4;
    assert_ok(rapt_card_find(RAPT_CUDA, 0, &card));
    assert_ok(rapt_kernels_load(card, "sm_90", list, COUNT(list), kernels));
    assert_int_equal(stand_in.compilations, 4);
    for (size_t i = 0; i < COUNT(list); i++) assert_string_equal(kernels[i]->name, list[i]->name);
    assert_holds(logged(), "compiling number_3 for sm_90 with NVRTC 13.0");
}

TEST(a_second_card_loads_what_the_first_compiled) {
    stand_in.cards[1] = "sm_90";
    for (int i = 0; i < 4; i++) assert_ok(merge_on(RAPT_CUDA, i % 2));
    assert_int_equal(stand_in.compilations, 1);
    assert_int_equal(stand_in.loads, 2);
}

TEST(a_stream_of_new_lengths_compiles_a_bounded_set) {
    stand_in.cards[1] = "sm_80";
    for (int64_t length = 1; length < 200000; length += 1 + length / 50) {
        for (int card = 0; card < 2; card++) {
            rapt_problem forward = plain_problem(RAPT_CUDA, 1 + length % 9, length);
            rapt_problem backward = backward_problem(RAPT_CUDA, 1 + length % 9, length);
            forward.device_index = backward.device_index = card;
            assert_ok(plan_and_run(&forward, RAPT_FORWARD));
            assert_ok(plan_and_run(&backward, RAPT_BACKWARD));
            forward.len_q = 1;
            assert_ok(plan_and_run(&forward, RAPT_FORWARD));
        }
    }
    assert_in_range(stand_in.compilations, 4, 64);
    assert_int_equal(stand_in.loads, stand_in.compilations);
}

/* The variable that names a folder, and where NVRTC lies in it. */
static const char *const *place;

static void finds_nvrtc(void) {
    char path[256];
    snprintf(path, sizeof path, "%s/%s", place[0], place[1]);
    rapt_make_parents(path);
    assert_int_equal(symlink(STAND_IN_LIBRARY, path), 0);
    setenv(place[0], place[0], 1);
    stand_in.driver_major = strstr(path, ".so.12") ? 12 : 13;
    assert_ok(load_numbered(0));
    assert_int_equal(stand_in.compilations, 1);
}

TEST(nvrtc_is_found_where_packages_and_toolkits_put_it) {
    const char *const places[][2] = {
        {"VIRTUAL_ENV", "lib/python3.12/site-packages/nvidia/cu13/lib/libnvrtc.so.13"},
        {"CONDA_PREFIX", "lib/python3.10/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"},
        {"CUDA_HOME", "lib64/libnvrtc.so.13"},
        {"CUDA_PATH", "lib/libnvrtc.so.12"},
    };
    unsetenv("RAPT_NVRTC");
    setenv("RAPT_CACHE_MB", "0", 1);
    for (size_t i = 0; i < COUNT(places); i++) unsetenv(places[i][0]);
    for (size_t i = 0; i < COUNT(places); i++) {
        place = places[i];
        in_process(finds_nvrtc);
    }
}

TEST(reports_are_read) {
    rapt_usage usage = rapt_nvrtc.usage(
        "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are "
        "serialized\n    24 bytes stack frame, 16 bytes spill stores, 20 bytes spill loads\n"
        "ptxas info    : Used 168 registers, used 1 barriers\n");
    assert_true(usage.registers == 168 && usage.spilled_bytes == 16 && usage.stack_bytes == 24);
    usage =
        rapt_amd_compiler.usage("remark:     TotalSGPRs: 106\nremark:     VGPRs: 256\nremark:     "
                                "AGPRs: 8\nremark:     ScratchSize [bytes/lane]: 20\nremark:     "
                                "SGPRs Spill: 9\nremark:     VGPRs Spill: 4\n");
    assert_true(usage.registers == 264 && usage.spilled_bytes == 16 && usage.stack_bytes == 20);
}

/* The stand-in holds each launch against the block and argument sizes in the real binary. */
static void run_real_code(rapt_device device, const char *card) {
    const char *version, *path;
    unsetenv("RAPT_NVRTC");
    unsetenv("RAPT_CLANG");
    if (rapt_compiler_of(device)->find(&version, &path)) skip_because(rapt_last_error());
    stand_in.cards[0] = card;
    rapt_problem forward = plain_problem(device, 2, 300),
                 backward = backward_problem(device, 2, 300);
    assert_ok(plan_and_run(&forward, RAPT_FORWARD));
    assert_ok(plan_and_run(&backward, RAPT_BACKWARD));
    forward.len_q = 1;
    forward.splits = 2;
    assert_ok(plan_and_run(&forward, RAPT_FORWARD));
    assert_ok(merge_on(device, 0));
    assert_true(stand_in.launches >= 4 && stand_in.compilations == 0);
}

TEST(real_code_fits_its_launches_on_hopper) {
    run_real_code(RAPT_CUDA, "sm_90");
}

TEST(real_code_fits_its_launches_on_instinct) {
    run_real_code(RAPT_HIP, "gfx942:sramecc+:xnack-");
}
