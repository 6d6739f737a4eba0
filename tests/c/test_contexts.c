/* Which CUDA context the work runs in, against the stand-in driver. */
#include "harness.h"

static stand_in_context green = {.card = 0, .processors = 4}, own = {.card = 0},
                        elsewhere = {.card = 1};

/* Returns the last launch of a forward pass on card 0, which is called with `current` current. */
static stand_in_launch launched(stand_in_context *current, void *stream) {
    rapt_problem p = plain_problem(RAPT_CUDA, 16, 2048);
    stand_in.cards[1] = "sm_80";
    stand_in_set_current_context(current);
    assert_ok(plan_and_run_on(&p, RAPT_FORWARD, stream));
    assert_ptr_equal(stand_in_current_context(), current);
    assert_ptr_equal(stand_in_last_launch()->stream, stream);
    return *stand_in_last_launch();
}

TEST(a_default_stream_is_the_current_contexts) {
    /* The null, legacy and per-thread streams. */
    for (uintptr_t stream = 0; stream <= 2; stream++) {
        assert_ptr_equal(launched(&green, (void *)stream).context, &green);
        assert_ptr_equal(launched(&own, (void *)stream).context, &own);
    }
    assert_ok(merge_on(RAPT_CUDA, 0));
    assert_ptr_equal(stand_in_last_launch()->context, &own);
    /* A primary context would cost this caller memory for nothing. */
    assert_int_equal(stand_in.contexts, 0);
}

TEST(the_primary_context_serves_where_the_card_has_none_current) {
    assert_ptr_equal(launched(NULL, NULL).context, stand_in_primary_context(0));
    assert_ptr_equal(launched(&elsewhere, NULL).context, stand_in_primary_context(0));
}

TEST(a_stream_brings_its_own_context) {
    stand_in_context *contexts[] = {&green, &own, stand_in_primary_context(0), &elsewhere, NULL};
    for (stand_in.driver_major = 13; stand_in.driver_major >= 12; stand_in.driver_major--) {
        for (size_t owner = 0; contexts[owner] != &elsewhere; owner++) {
            stand_in_stream stream = {contexts[owner]};
            for (size_t current = 0; current < COUNT(contexts); current++) {
                assert_ptr_equal(launched(contexts[current], &stream).context, contexts[owner]);
            }
        }
    }
}

TEST(kernels_are_loaded_once_for_all_contexts) {
    launched(NULL, NULL);
    int loads = stand_in.loads;
    launched(&green, NULL);
    assert_int_equal(stand_in.loads, loads);
}

TEST(a_stream_of_another_device_is_refused) {
    rapt_problem p = plain_problem(RAPT_CUDA, 1, 256);
    stand_in_stream stream = {&elsewhere};
    stand_in.cards[1] = "sm_90";
    stand_in_set_current_context(&green);
    assert_fails(plan_and_run_on(&p, RAPT_FORWARD, &stream), RAPT_INVALID_ARGUMENT,
                 "device_index is 0, but the stream belongs to another device");
    assert_ptr_equal(stand_in_current_context(), &green);
    assert_int_equal(stand_in.launches, 0);
}

TEST(a_persistent_kernel_fits_a_green_context) {
    assert_int_equal(launched(&own, NULL).blocks, STAND_IN_PROCESSORS);
    assert_int_equal(launched(&green, NULL).blocks, green.processors);
    assert_int_equal(launched(&own, &(stand_in_stream){&green}).blocks, green.processors);

    rapt_problem p = plain_problem(RAPT_CUDA, 16, 2048);
    p.reserved_sms = 1;
    stand_in_set_current_context(&green);
    assert_ok(plan_and_run(&p, RAPT_FORWARD));
    assert_int_equal(stand_in_last_launch()->blocks, green.processors - 1);
}
