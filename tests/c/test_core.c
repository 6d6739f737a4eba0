/* What the entry points refuse, and what they say. */
#include "harness.h"

#include "core/fields.h"
#include "core/validate.h"
#include "rules/features.h"

#include <math.h>
#include <string.h>

static rapt_status read_problem(const rapt_problem *p, rapt_pass pass) {
    rapt_problem read;
    return rapt_problem_read(p, pass, RAPT_RUNNING, &read);
}

/* Each makes a valid problem `p`, changes it, and expects a refusal in these words. */
#define REFUSED_BY(call, make, change, words)                                                      \
    do {                                                                                           \
        rapt_problem p = make(RAPT_CUDA, 2, 16);                                                   \
        change;                                                                                    \
        assert_fails(call, RAPT_INVALID_ARGUMENT, words);                                          \
    } while (0)
#define REFUSED(change, words)                                                                     \
    REFUSED_BY(read_problem(&p, RAPT_FORWARD), plain_problem, change, words)
#define BACKWARD_REFUSED(change, words)                                                            \
    REFUSED_BY(read_problem(&p, RAPT_BACKWARD), backward_problem, change, words)
#define RUN_REFUSED(change, words) REFUSED_BY(rapt_run(plan, &p, &c), plain_problem, change, words)

static const int32_t words[4];

TEST(sizes_out_of_range_are_named) {
    REFUSED(p.batch = -1, "batch is -1, but must be from 0 to");
    REFUSED(p.len_k = RAPT_MAX_LENGTH + 1, "len_k is 268435457");
    REFUSED(p.len_q = INT64_MIN, "len_q is -9223372036854775808");
    REFUSED(p.heads_q = 0, "heads_q is 0");
    REFUSED(p.heads_kv = 3, "heads_kv is 3, which does not divide heads_q, 4");
    REFUSED(p.dim_qk = 0, "dim_qk is 0");
    REFUSED(p.batch = p.heads_q = 1 << 16, "batch times heads_q is 4294967296");
    REFUSED(p.batch = p.len_q = p.dim_v = RAPT_MAX_LENGTH, "multiply to more than 2^56");
    REFUSED(p.device = 7, "device is 7");
    REFUSED(p.device_index = -1, "device_index is -1");
    REFUSED(p.flags = 1ULL << 40, "unknown bits 0x10000000000");
}

TEST(tensors_are_checked) {
    REFUSED(p.v.data = NULL, "v.data is null");
    REFUSED(p.k.type = RAPT_F16, "k.type is fp16, but here it must be bf16, e4m3, e4m3fnuz");
    REFUSED(p.q.type = 99, "q.type is unknown (99)");
    REFUSED(p.out.data = (char *)words + 1, "not aligned to its 2-byte elements");
    REFUSED(p.out.stride[1] = 0, "out.stride[1] is 0 on an axis of 16 entries");
    REFUSED(p.q.stride[1] = INT64_MAX, "q.stride[1] is 9223372036854775807");
    REFUSED(p.bias.data = p.q.data, "bias.data is set, but bias.type is not");
    REFUSED(p.queries.offsets = words, "with offsets the sequences are packed");
}

TEST(no_option_is_ignored) {
    REFUSED(p.scale = 2, "scale is set, but flags lacks RAPT_HAS_SCALE");
    REFUSED((p.flags = RAPT_HAS_SCALE, p.scale = NAN), "must be finite");
    REFUSED(p.window_left = 3, "flags lacks RAPT_HAS_WINDOW_LEFT");
    REFUSED(p.softcap = -1, "softcap is -1");
    REFUSED(p.dropout = 1.5f, "dropout is 1.5");
    REFUSED(p.page_size = 16, "page_size is set, which needs page_table");
    REFUSED(p.k_new = p.k, "k_new.type is set, which needs v_new.type");
    REFUSED(p.keys.lengths = p.keys.length_sums = words, "cannot both be set");
    REFUSED(p.flags = RAPT_FAST_ACCUMULATE, "needs an fp8 q");
    REFUSED(p.flags = RAPT_CHECK_INDICES, "needs the CPU; on a GPU, set faults");
    REFUSED(p.t_k = p.k, "t_k is set, but only the tangent passes take it");
    REFUSED(p.d_q = p.q, "d_q is set, but only the backward pass takes it");
    BACKWARD_REFUSED(p.stats = (rapt_tensor){0}, "backward needs the stats or lse");
    BACKWARD_REFUSED(p.splits = 2, "only the forward pass takes it");
    BACKWARD_REFUSED(p.d_bias = p.q, "d_bias.type is set, which needs bias.type");
}

TEST(a_run_must_bring_its_plan_s_functions) {
    float q[4] = {1, 2, 3, 4}, out[4], gains[2] = {1, 2};
    rapt_captured tensor = {"gains", gains, RAPT_F32, 1, {2}, {1}};
    rapt_number number = {"shift", RAPT_F32, 0.5};
    char text[] = "score * gains[kv_idx] + shift";
    rapt_problem p = {.struct_size = sizeof p,
                      .batch = 1,
                      .len_q = 2,
                      .len_k = 2,
                      .heads_q = 1,
                      .dim_qk = 2,
                      .out = rapt_dense(out, RAPT_F32, 2, 1, 2),
                      .score_mod = text,
                      .captured = &tensor,
                      .captured_count = 1,
                      .numbers = &number,
                      .number_count = 1};
    p.q = p.k = p.v = rapt_dense(q, RAPT_F32, 2, 1, 2);
    rapt_plan *plan;
    assert_int_equal(rapt_plan_create(&p, RAPT_FORWARD, &plan), RAPT_OK);
    rapt_context c = {.struct_size = sizeof c, .workspace_size = rapt_plan_workspace(plan)};
    c.workspace = malloc(c.workspace_size);
    gains[0] = gains[1] = 0;
    assert_int_equal(rapt_run(plan, &p, &c), RAPT_OK);
    assert_true(out[0] == 2 && out[3] == 3);

    text[6] = '/';
    assert_fails(rapt_run(plan, &p, &c), RAPT_INVALID_ARGUMENT, "score_mod is not the text");
    text[6] = '*';
    tensor.type = RAPT_I32;
    assert_fails(rapt_run(plan, &p, &c), RAPT_INVALID_ARGUMENT, "captured[0] differs");
    tensor.type = RAPT_F32;
    number.name = "other";
    assert_fails(rapt_run(plan, &p, &c), RAPT_INVALID_ARGUMENT, "numbers[0] differs");
    p.mask_mod = "true";
    assert_fails(rapt_run(plan, &p, &c), RAPT_INVALID_ARGUMENT, "mask_mod");
    free(c.workspace);
    rapt_plan_destroy(plan);
}

static rapt_problem paged_problem(rapt_device device, int64_t batch, int64_t length) {
    rapt_problem p = plain_problem(device, batch, length);
    p.page_table = p.keys.lengths = words;
    p.page_size = length / 2;
    p.page_table_stride = 2;
    p.page_count = 2 * batch;
    p.k_new = p.v_new = p.q;
    p.len_new = length;
    return p;
}

static rapt_status read_for_plan(const rapt_problem *p) {
    rapt_problem read;
    return rapt_problem_read(p, RAPT_FORWARD, RAPT_PLANNING, &read);
}

#define PLAN_REFUSED(change, words) REFUSED_BY(read_for_plan(&p), paged_problem, change, words)
#define TAKEN_BY(call, change)                                                                     \
    do {                                                                                           \
        rapt_problem p = paged_problem(RAPT_CUDA, 2, 16);                                          \
        change;                                                                                    \
        assert_ok(call);                                                                           \
    } while (0)
#define PLANNED(change) TAKEN_BY(read_for_plan(&p), change)
#define RUN(change) TAKEN_BY(read_problem(&p, RAPT_FORWARD), change)

TEST(a_forgotten_field_is_refused) {
    PLAN_REFUSED(p.page_table_stride = 0, "set it, or RAPT_SHARED_PAGE_TABLE");
    PLAN_REFUSED((p.page_table_stride = 0, p.batch = 1, p.cache_index = words, p.cache_entries = 2),
                 "page_table_stride is 0");
    PLAN_REFUSED(p.flags = RAPT_SHARED_PAGE_TABLE, "a page_table_stride of 0");
    PLAN_REFUSED(p.len_new = 0, "len_new is 0, so k_new would never be appended");
    PLAN_REFUSED(
        (p.len_new = p.k_new.stride[0] = p.v_new.stride[0] = 0, p.new_keys.offsets = words),
        "len_new is 0");
    PLAN_REFUSED(p.len_k = 0, "len_k is 0, so no page would ever be read");
    PLAN_REFUSED(p.len_k = p.page_table_stride = 0, "no room for k_new");
    REFUSED(p.k = p.v = rapt_dense(p.k.data, RAPT_BF16, 16, 2, 64), "heads_kv is 0, which means");
    REFUSED(p.k = ((rapt_tensor){p.k.data, RAPT_BF16, {2048, 64, 1024, 1}}), "heads_kv is 0");
    REFUSED(p.v = rapt_dense(p.v.data, RAPT_BF16, 16, 4, 32), "dim_v is 0, which means");
}

TEST(a_zero_that_can_be_meant_is_taken) {
    PLANNED((p.page_table_stride = 0, p.batch = 1));
    PLANNED((p.page_table_stride = 0, p.flags = RAPT_SHARED_PAGE_TABLE));
    PLANNED((p.len_new = 0, p.k_new = p.v_new = rapt_dense(NULL, RAPT_BF16, 0, 4, 64)));
    PLANNED(p.len_q = p.len_k = p.len_new = 0);
    RUN(p.len_new = 0);
    RUN(p.len_k = 0);
    RUN((p.k_new.type = p.v_new.type = 0, p.k_new.data = p.v_new.data = NULL, p.len_new = 0,
         p.k.stride[2] = p.v.stride[2] = 0));
}

TEST(merging_needs_the_strides_between_parts) {
    rapt_tensor t = rapt_dense((void *)words, RAPT_F32, 1, 1, 1);
    rapt_merge_problem read, m = {sizeof m, .parts = 1,    .batch = 1,    .len_q = 1, .heads = 1,
                                  .dim = 1, .part_out = t, .part_lse = t, .out = t};
    assert_ok(rapt_merge_read(&m, &read));
    m.parts = 2;
    assert_fails(rapt_merge_read(&m, &read), RAPT_INVALID_ARGUMENT, "part_out_stride is 0");
    m.part_out_stride = 1;
    assert_fails(rapt_merge_read(&m, &read), RAPT_INVALID_ARGUMENT, "part_lse_stride is 0");
    m.len_q = 0;
    assert_ok(rapt_merge_read(&m, &read));
}

#define STORE_REFUSED(change, message)                                                             \
    do {                                                                                           \
        rapt_store_problem p = valid;                                                              \
        change;                                                                                    \
        assert_fails(rapt_store(&p, NULL), RAPT_INVALID_ARGUMENT, message);                        \
    } while (0)

TEST(a_store_needs_every_size) {
    float rows[2] = {1, 2}, cache[4] = {0};
    const rapt_store_problem valid = {.struct_size = sizeof valid,
                                      .tokens = 2,
                                      .heads = 1,
                                      .dim_k = 1,
                                      .page_count = 2,
                                      .page_size = 2,
                                      .slots = (const int32_t[]){-1, 3},
                                      .k = rapt_dense(rows, RAPT_F32, 2, 1, 1),
                                      .k_cache = rapt_dense(cache, RAPT_F32, 2, 1, 1)};
    STORE_REFUSED(p.page_count = 0, "page_count is 0");
    STORE_REFUSED(p.page_size = 0, "page_size is 0");
    STORE_REFUSED(p.slots = NULL, "slots or wide_slots must be set");
    STORE_REFUSED(p.wide_slots = (const int64_t[2]){0}, "cannot both be set");
    STORE_REFUSED(p.v = p.k, "needs both v and v_cache");
    STORE_REFUSED((p.v = p.k, p.v_cache = p.k_cache), "dim_v is 0");
    STORE_REFUSED(p.flags = RAPT_CAUSAL, "takes only RAPT_CHECK_INDICES");
    STORE_REFUSED((p.flags = RAPT_CHECK_INDICES, p.page_count = 1), "slots[1] is 3");
    assert_true(cache[3] == 0);
    assert_ok(rapt_store(&valid, NULL));
    assert_true(cache[0] == 0 && cache[1] == 0 && cache[2] == 0 && cache[3] == 2);
}

/* A field with no row would escape validation and Python's plan keys. */
TEST(the_table_has_a_row_for_every_field) {
    rapt_problem p = {0};
#define FILL(member) memset(&p.member, 1, sizeof(__typeof__(p.member)))
#define RAPT_TENSOR(id, member, ...) FILL(member);
#define RAPT_ARRAY(member, ...) FILL(member);
#define RAPT_REAL RAPT_ARRAY
#define RAPT_INTEGER RAPT_ARRAY
#define RAPT_DERIVED_INTEGER RAPT_ARRAY
#define RAPT_HOST_POINTER RAPT_ARRAY
#include "core/fields.def"
    memset(&p, 1, offsetof(rapt_problem, batch));
    FILL(new_keys);
    FILL(kernels);
    FILL(functions);
    size_t unlisted = 0;
    for (size_t at = 0; at < sizeof p; at++) unlisted += !((const char *)&p)[at];
    assert_int_equal(unlisted, sizeof(float)); /* the padding after `dropout` */
}

/* Set alone, a field turns its feature on or is refused for want of it. */
static void assert_not_ignored(const rapt_problem *p, rapt_features feature) {
    if (rapt_features_of(p) & feature || feature == RAPT_FEATURE(NONE)) return;
    assert_fails(rapt_fields_check(p, RAPT_FORWARD), RAPT_INVALID_ARGUMENT, "is set, which needs");
    assert_true(strlen(strstr(rapt_last_error(), "needs")) > strlen("needs "));
}

TEST(a_row_names_its_feature) {
    rapt_problem p;
#define ALONE(change, feature)                                                                     \
    p = plain_problem(RAPT_CPU, 1, 8);                                                             \
    change;                                                                                        \
    assert_not_ignored(&p, RAPT_FEATURE(feature));
#define RAPT_TENSOR(id, member, b, t, h, l, types, forward, backward, feature)                     \
    ALONE(p.member = p.q, feature)
#define RAPT_ARRAY(member, keyword, count, forward, backward, plan, feature)                       \
    ALONE(p.member = p.q.data, feature)
#define RAPT_REAL(member, flag, plan, feature) ALONE(p.member = 0.5f, feature)
#define RAPT_INTEGER(member, keyword, least, most, plan, feature) ALONE(p.member = 2, feature)
#define RAPT_FLAG(flag, keyword, feature) ALONE(p.flags = (flag), feature)
#define RAPT_DERIVED_INTEGER RAPT_INTEGER
#define RAPT_DERIVED_FLAG RAPT_FLAG
#include "core/fields.def"
}

TEST(a_memo_needs_a_buffer_and_a_mask) {
    REFUSED(p.mask_memo_size = 4, "mask_memo_size is set, which needs mask_memo");
    REFUSED(p.mask_memo = p.q.data, "mask_memo is set, which needs mask, block_mask or mask_mod");
}

TEST(defaults_are_filled_in) {
    rapt_problem given = plain_problem(RAPT_CPU, 1, 8), p;
    given.flags |= RAPT_HAS_WINDOW_LEFT | RAPT_HAS_WINDOW_RIGHT;
    given.window_left = given.window_right = INT64_MAX;
    assert_ok(rapt_problem_read(&given, RAPT_FORWARD, RAPT_PLANNING, &p));
    assert_true(p.heads_kv == 4 && p.dim_v == 64 && p.scale == 0.125f);
    assert_true(p.window_left == 1 << 30 && p.window_right == 0);
}

TEST(a_later_struct_is_taken_only_with_a_zero_tail) {
    struct {
        rapt_problem known;
        int64_t unknown[2];
    } later = {plain_problem(RAPT_CPU, 1, 8), {0}};
    later.known.struct_size = sizeof later;
    assert_ok(read_problem(&later.known, RAPT_FORWARD));
    later.unknown[1] = 1;
    assert_fails(read_problem(&later.known, RAPT_FORWARD), RAPT_INVALID_ARGUMENT, "later version");
    REFUSED(p.struct_size = 0, "problem.struct_size is 0");
    REFUSED(p.struct_size = SIZE_MAX - 7, "must be the size of the struct");
}

TEST(null_arguments_are_refused) {
    rapt_problem p = plain_problem(RAPT_CPU, 1, 8);
    rapt_plan *plan = (rapt_plan *)&p;
    assert_fails(rapt_plan_create(NULL, RAPT_FORWARD, &plan), RAPT_INVALID_ARGUMENT, "problem is");
    assert_null(plan);
    assert_fails(rapt_plan_create(&p, RAPT_FORWARD, NULL), RAPT_INVALID_ARGUMENT, "plan is null");
    assert_fails(rapt_plan_create(&p, 4, &plan), RAPT_INVALID_ARGUMENT, "pass is 4");
    assert_fails(rapt_run(NULL, &p, NULL), RAPT_INVALID_ARGUMENT, "plan is null");
    assert_fails(rapt_merge(NULL, NULL), RAPT_INVALID_ARGUMENT, "problem is null");
    assert_fails(rapt_pack_load(NULL), RAPT_INVALID_ARGUMENT, "path is null");
    assert_fails(rapt_device_count(RAPT_CPU, NULL), RAPT_INVALID_ARGUMENT, "count is null");
    assert_fails(rapt_device_describe(RAPT_CPU, 0, NULL), RAPT_INVALID_ARGUMENT, "info is null");
    assert_int_equal(rapt_plan_workspace(NULL), 0);
    assert_int_equal(rapt_plan_mask_memo(NULL), 0);
    assert_string_equal(rapt_plan_kernels(NULL), "");
    rapt_plan_destroy(NULL);
}

TEST(a_success_leaves_the_last_failures_message) {
    rapt_problem p = plain_problem(RAPT_CUDA, 1, 8);
    rapt_device_info info = {.struct_size = sizeof info};
    write_text("tuned.txt", "rapt-tuning 1\nsm_90 any any any any any any any any any any any x=1");
    setenv("RAPT_TUNING", "tuned.txt", 1);
    setenv("RAPT_CLANG", "./absent", 1);
    assert_fails(rapt_pack_load(NULL), RAPT_INVALID_ARGUMENT, "path is null");
    assert_ok(plan_and_run(&p, RAPT_FORWARD));
    assert_ok(rapt_device_describe(RAPT_HIP, 0, &info));
    assert_holds(info.compiler, "none: RAPT_CLANG is ./absent");
    assert_string_equal(rapt_last_error(), "path is null");
}

TEST(a_run_must_fit_its_plan_or_launches_nothing) {
    rapt_problem planned = plain_problem(RAPT_CUDA, 2, 16);
    rapt_plan *plan;
    assert_ok(rapt_plan_create(&planned, RAPT_FORWARD, &plan));
    rapt_context c = context_for(plan);
    RUN_REFUSED(p.len_k = 17, "len_k is 17, but the plan was made for at most 16");
    RUN_REFUSED(p.heads_kv = 2, "heads_kv is 2, but the plan's is 4");
    RUN_REFUSED(p.device_index = 1, "device_index is 1, but the plan's is 0");
    RUN_REFUSED(p.softcap = 30, "softcap is set, but the plan was made without it");
    RUN_REFUSED(p.out.type = RAPT_F32, "out.type is fp32, but the plan's is bf16");
    RUN_REFUSED(p.k.stride[3] = 2, "plan with this layout, or with RAPT_ANY_LAYOUT");
    assert_int_equal(stand_in.launches, 0);

    planned.batch = 1;
    planned.len_q = 3;
    assert_ok(rapt_run(plan, &planned, &c));
    assert_true(stand_in.launches > 0);
    rapt_plan_destroy(plan);
}

TEST(one_plan_runs_every_shared_prefix) {
    rapt_problem p = plain_problem(RAPT_CUDA, 4, 16);
    p.page_table = words;
    p.page_size = 16;
    p.page_table_stride = p.page_count = 64;
    p.len_k = 1024;
    rapt_plan *plain, *plan;
    assert_ok(rapt_plan_create(&p, RAPT_FORWARD, &plain));
    p.shared_prefix = 1;
    assert_ok(rapt_plan_create(&p, RAPT_FORWARD, &plan));
    rapt_context c = context_for(plan);
    assert_fails(rapt_run(plain, &p, &c), RAPT_INVALID_ARGUMENT,
                 "shared_prefix is set, but the plan was made without it");

    /* Less than a page shares nothing. Sharing adds the split, the prefix and the merge. */
    p.shared_prefix = 0;
    assert_ok(rapt_run(plan, &p, &c));
    int unshared = (int)stand_in.launches;
    const int64_t lengths[] = {15, 16, 1000, RAPT_MAX_LENGTH};
    for (int i = 0; i < 4; i++) {
        p.shared_prefix = lengths[i];
        stand_in.launches = 0;
        assert_ok(rapt_run(plan, &p, &c));
        assert_int_equal(stand_in.launches, unshared + (i ? 3 : 0));
    }
    rapt_plan_destroy(plain);
    rapt_plan_destroy(plan);
}

TEST(a_short_workspace_is_refused) {
    rapt_problem p = backward_problem(RAPT_CUDA, 2, 256);
    rapt_plan *plan;
    assert_ok(rapt_plan_create(&p, RAPT_BACKWARD, &plan));
    rapt_context c = context_for(plan);
    c.workspace_size--;
    assert_fails(rapt_run(plan, &p, &c), RAPT_INVALID_ARGUMENT, "but the plan needs");
    assert_fails(rapt_run(plan, &p, NULL), RAPT_INVALID_ARGUMENT, "workspace_size is 0");
    c.workspace_size++;
    c.workspace = NULL;
    assert_fails(rapt_run(plan, &p, &c), RAPT_INVALID_ARGUMENT, "workspace is null");
    assert_int_equal(stand_in.launches + stand_in.cleared_bytes, 0);
    rapt_plan_destroy(plan);
}

TEST(settings_are_names_and_numbers) {
    rapt_settings s;
    assert_ok(rapt_settings_parse(" Family=Portable, TILE_K=64\tshift=-3,", &s));
    assert_string_equal(s.family, "portable");
    assert_int_equal(rapt_setting(&s, "tile_k", 0), 64);
    assert_int_equal(rapt_setting(&s, "stages", 5), 5);
    assert_fails(rapt_settings_all_taken(&s, "it"), RAPT_INVALID_ARGUMENT, "sets shift=-3");
    const char *const wrong[][2] = {
        {"tile_k", "a setting is name=value"},     {"a=1 a=2", "sets \"a\" twice"},
        {"a=4294967296", "32-bit whole number"},   {"a=1;b=2", "32-bit whole number"},
        {"-include=1", "a setting is name=value"}, {"family=a/b", "letters and digits"}};
    for (size_t i = 0; i < COUNT(wrong); i++) {
        assert_fails(rapt_settings_parse(wrong[i][0], &s), RAPT_INVALID_ARGUMENT, wrong[i][1]);
    }
}

TEST(wrong_settings_and_dims_cost_no_compilation) {
    rapt_problem p = plain_problem(RAPT_CUDA, 1, 256);
    stand_in.cards[0] = "sm_80";
    setenv("RAPT_KERNELS", "no_such_thing=1", 1);
    assert_fails(plan_and_run(&p, RAPT_FORWARD), RAPT_INVALID_ARGUMENT, "has no such setting");
    p.kernels = "family=avx2";
    assert_fails(plan_and_run(&p, RAPT_FORWARD), RAPT_INVALID_ARGUMENT, "decode, wide, hopper");
    p.kernels = "family=hopper";
    assert_fails(plan_and_run(&p, RAPT_FORWARD), RAPT_UNSUPPORTED, "cannot run this on sm_80");
    p.dim_v = RAPT_MAX_GPU_DIM + 1;
    assert_fails(plan_and_run(&p, RAPT_FORWARD), RAPT_UNSUPPORTED, "dim_v is 513");
    assert_int_equal(stand_in.compilations, 0);
}
