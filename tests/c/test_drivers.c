/* The CUDA and HIP host sides, against the stand-in drivers. */
#include "harness.h"

#include <limits.h>
#include <sys/stat.h>

static rapt_device vendor;

/* Runs a test once for each vendor, with two cards. */
#define VENDOR_TEST(name)                                                                          \
    static void name(void);                                                                        \
    TEST(name##_on_cuda) {                                                                         \
        use_cards(RAPT_CUDA, "sm_90", "sm_80");                                                    \
        name();                                                                                    \
    }                                                                                              \
    TEST(name##_on_hip) {                                                                          \
        use_cards(RAPT_HIP, "gfx942:sramecc+:xnack-", "gfx1100");                                  \
        name();                                                                                    \
    }                                                                                              \
    static void name(void)

#define EITHER(cuda, hip) (vendor == RAPT_CUDA ? (cuda) : (hip))

static void use_cards(rapt_device device, const char *first, const char *second) {
    vendor = device;
    stand_in.cards[0] = first;
    stand_in.cards[1] = second;
}

VENDOR_TEST(describing_makes_no_context) {
    int32_t count;
    rapt_device_info info = {.struct_size = sizeof info};
    assert_ok(rapt_device_count(vendor, &count));
    assert_int_equal(count, 2);
    assert_ok(rapt_device_describe(vendor, 0, &info));
    assert_string_equal(info.name, "Stand-in 0");
    assert_string_equal(info.arch, EITHER("sm_90", "gfx942"));
    assert_holds(info.families, EITHER("hopper,portable", "portable"));
    assert_holds(info.compiler, EITHER("NVRTC 13.0", "clang version 22"));
    assert_true(info.processors == STAND_IN_PROCESSORS &&
                info.memory_bytes == STAND_IN_MEMORY_BYTES);

    rapt_card *card;
    assert_ok(rapt_card_find(vendor, 0, &card));
    assert_int_equal(card->target.shared_bytes, EITHER(232448, 65536));
    assert_int_equal(card->target.lanes, EITHER(32, 64));
    assert_int_equal(card->target.l2_bytes, STAND_IN_L2_BYTES);
    assert_int_equal(stand_in.contexts, 0);
    assert_fails(rapt_device_describe(vendor, 2, &info), RAPT_NO_DEVICE, "there are 2");
}

VENDOR_TEST(a_missing_driver_is_named) {
    setenv(EITHER("RAPT_CUDA_DRIVER", "RAPT_HIP_RUNTIME"), "./absent.so", 1);
    assert_fails(merge_on(vendor, 0), RAPT_NO_DEVICE, "was found (./absent.so");
}

VENDOR_TEST(an_old_driver_is_named) {
    setenv(EITHER("RAPT_CUDA_DRIVER", "RAPT_HIP_RUNTIME"), "libm.so.6", 1);
    assert_fails(merge_on(vendor, 0), RAPT_NO_DEVICE,
                 EITHER("CUDA 12 or later", "ROCm 6 or later"));
}

VENDOR_TEST(no_card_and_an_old_card_are_named) {
    stand_in.cards[0] = NULL;
    assert_fails(merge_on(vendor, 0), RAPT_NO_DEVICE, "device is detected");
    stand_in.cards[0] = EITHER("sm_75", "gfx1030");
    assert_fails(merge_on(vendor, 0), RAPT_UNSUPPORTED, "but Rapt needs");
}

VENDOR_TEST(a_missing_compiler_is_named) {
    setenv("RAPT_NVRTC", "libm.so.6", 1);
    setenv("STAND_IN_CLANG_VERSION", "19", 1);
    assert_fails(merge_on(vendor, 0), RAPT_NO_COMPILER, "no pack has merge for");
    assert_holds(rapt_last_error(), EITHER("RAPT_NVRTC is libm.so.6", "is not clang 20 or later"));
}

VENDOR_TEST(a_compile_error_is_quoted_and_not_kept) {
    stand_in.failing_call = "nvrtcCompileProgram";
    stand_in.failure = 6;
    setenv("STAND_IN_REPORT", "warning: unused\nkernel.cu(1): error: planted", 1);
    setenv("STAND_IN_CLANG_ERROR", "planted", 1);
    assert_fails(merge_on(vendor, 0), RAPT_COMPILE_ERROR, ":\nkernel.cu");
    assert_holds(rapt_last_error(), "error: planted");
    assert_int_equal(find_files(CACHE "/*", NULL), 0);
    stand_in.failing_call = NULL;
    unsetenv("STAND_IN_CLANG_ERROR");
    assert_ok(merge_on(vendor, 0));
}

VENDOR_TEST(the_current_card_is_left_unchanged) {
    rapt_problem p = backward_problem(vendor, 2, 300);
    for (int current = EITHER(STAND_IN_NO_CARD, 0); current < 2; current++) {
        for (p.device_index = 0; p.device_index < 2; p.device_index++) {
            stand_in_set_current_card(current);
            assert_ok(plan_and_run(&p, RAPT_BACKWARD));
            assert_int_equal(stand_in_last_launch()->card, p.device_index);
            assert_ok(merge_on(vendor, 1 - p.device_index));
            assert_int_equal(stand_in_last_launch()->card, 1 - p.device_index);
            assert_int_equal(stand_in_current_card(), current);
        }
    }
}

VENDOR_TEST(work_goes_on_the_given_stream) {
    rapt_problem p = backward_problem(vendor, 2, 300);
    stand_in_stream stream = {stand_in_primary_context(0)};
    assert_ok(plan_and_run_on(&p, RAPT_BACKWARD, &stream));
    assert_ptr_equal(stand_in_last_launch()->stream, &stream);
}

VENDOR_TEST(a_launch_carries_its_arguments) {
    rapt_variant variant = numbered_variant(0);
    variant.shared_bytes = 60000;
    const rapt_kernel *kernel;
    assert_ok(load_variant(vendor, 0, &variant, &kernel));
    int argument = 0x12345678;
    rapt_launch launch = {70000, EITHER(2, 0), true, &argument, sizeof argument};
    stand_in_stream stream = {stand_in_primary_context(0)};
    assert_ok(rapt_gpu_launch(kernel, &launch, &stream));
    const stand_in_launch *seen = stand_in_last_launch();
    assert_true(seen->blocks == 70000 && seen->threads == 128 && seen->shared_bytes == 60000);
    assert_true(seen->cluster == EITHER(2U, 0U) && seen->overlapped == (vendor == RAPT_CUDA));
    assert_ptr_equal(seen->stream, &stream);
    assert_memory_equal(seen->argument, &argument, sizeof argument);

    launch.blocks = 0;
    assert_ok(rapt_gpu_launch(kernel, &launch, NULL));
    launch.blocks = EITHER(1LL << 31, 1LL << 25);
    assert_fails(rapt_gpu_launch(kernel, &launch, NULL), RAPT_UNSUPPORTED, "but a grid");
    assert_int_equal(stand_in.launches, 1);
    assert_ok(rapt_gpu_zero(vendor, &argument, 3, NULL));
    assert_int_equal(stand_in.cleared_bytes, 3);

    /* The second card has no overlapped launches. */
    assert_ok(load_variant(vendor, 1, &variant, &kernel));
    launch = (rapt_launch){1, 0, true, &argument, sizeof argument};
    assert_ok(rapt_gpu_launch(kernel, &launch, NULL));
    assert_false(seen->overlapped);
}

/* In the order of their first use, since a call that has succeeded may not be made again. */
VENDOR_TEST(any_call_may_fail_and_be_tried_again) {
    static const char *const cuda[] = {"cuDeviceGetCount",
                                       "cuDeviceGet",
                                       "cuDeviceGetAttribute",
                                       "cuDeviceGetName",
                                       "cuDeviceTotalMem_v2",
                                       "cuCtxGetCurrent",
                                       "cuCtxGetDevice",
                                       "cuDevicePrimaryCtxRetain",
                                       "cuCtxSetCurrent",
                                       "cuLibraryLoadData",
                                       "cuLibraryGetKernel",
                                       "cuKernelSetAttribute",
                                       "cuKernelGetFunction",
                                       "cuLaunchKernelEx",
                                       NULL};
    static const char *const hip[] = {"hipGetDevicePropertiesR0600",
                                      "hipDeviceGetAttribute",
                                      "hipGetDevice",
                                      "hipSetDevice",
                                      "hipModuleLoadData",
                                      "hipModuleGetFunction",
                                      "hipModuleLaunchKernel",
                                      NULL};
    stand_in_set_current_card(0);
    for (const char *const *call = EITHER(cuda, hip); *call; call++) {
        stand_in.failing_call = *call;
        stand_in.failure = 999;
        assert_fails(merge_on(vendor, 1), RAPT_DEVICE_ERROR, "planted fault (999)");
        stand_in.failure = 2;
        assert_fails(merge_on(vendor, 1), RAPT_OUT_OF_MEMORY, "could not");
        assert_int_equal(stand_in_current_card(), 0);
    }
    stand_in.failing_call = NULL;
    assert_ok(merge_on(vendor, 1));
    assert_int_equal(stand_in.loads - stand_in.unloads, 1);
}

TEST(tensor_maps_are_translated) {
    assert_ok(load_numbered(0));
    _Alignas(64) union {
        stand_in_map given;
        char bytes[128];
    } map;
    rapt_tensor_map_shape shape = {&map,         2,   3,  {64, 1000, 5}, {0, 128, 1 << 20},
                                   {64, 128, 1}, 128, 256};
    assert_ok(rapt_tensor_map_encode(&shape, &map));
    const stand_in_map *m = &map.given;
    assert_true(m->type == 1 && m->rank == 3 && m->swizzle == 3 && m->promotion == 3);
    assert_true(m->extent[1] == 1000 && m->box[1] == 128 && m->base == &map);
    assert_true(m->stride[0] == 128 && m->stride[1] == 1 << 20);

    shape = (rapt_tensor_map_shape){&map, 4, 2, {16, 9}, {0, 64}, {16, 8}, 64, 0};
    assert_ok(rapt_tensor_map_encode(&shape, &map));
    assert_true(m->type == 7 && m->swizzle == 2 && m->promotion == 0);
    shape.stride_bytes[1] = 72;
    assert_fails(rapt_tensor_map_encode(&shape, &map), RAPT_DEVICE_ERROR, "(9, 72, 8)");
}

TEST(compiling_for_amd_leaves_no_files) {
    char folder[512];
    use_cards(RAPT_HIP, "gfx90a", NULL);
    assert_int_equal(mkdir("a b; c", 0700), 0);
    setenv("TMPDIR", realpath("a b; c", (char[PATH_MAX]){0}), 1);
    snprintf(folder, sizeof folder, "%s/*", getenv("TMPDIR"));
    assert_ok(merge_on(RAPT_HIP, 0));
    assert_string_equal(stand_in_last_launch()->arch, "gfx90a");
    assert_int_equal(find_files(folder, NULL), 0);
}
