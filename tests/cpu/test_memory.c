/* What a run may read and write, and that where data lies changes no bit. */
#include "fixture.h"

#include <sys/mman.h>

enum { D = 32 };

CPU_TEST(memory_garbage_past_the_lengths_is_never_used) {
    EACH (decoding, 2) {
        rapt_problem clean = new_problem(2, 3, 128, 2, 2, D);
        clean.keys.lengths = NUMBERS(1, 65);
        clean.queries.lengths = NUMBERS(3, 2);
        rapt_problem p = twin_of(&clean);
        (decoding ? run_inference : run_both)(&clean);
        EACH (b, 2) {
            int used = p.keys.lengths[b];
            set_elements(p.k, (b * 128 + used) * 2 * D, (128 - used) * 2 * D, NAN);
            set_elements(p.v, (b * 128 + used) * 2 * D, (128 - used) * 2 * D, NAN);
        }
        set_elements(p.q, 5 * 2 * D, 2 * D, NAN);
        (decoding ? run_inference : run_both)(&p);
        EXPECT(same_results(&p, &clean));
        EACH (i, 2 * 3 * 2 * D) EXPECT(isfinite(element(p.out, i)));
    }
}

CPU_TEST(memory_tokens_in_no_sequence_get_zeros) {
    rapt_problem p = new_problem(1, 16, 16, 1, 1, D);
    p.batch = 2;
    p.queries.offsets = NUMBERS(2, 2, 12);
    p.keys.offsets = NUMBERS(0, 7, 12);
    run_both(&p);
    EACH (i, 16 * D) {
        int token = i / D;
        bool query = token >= 2 && token < 12;
        bool key = token >= 7 && token < 12;
        EXPECT(query ? isfinite(element(p.d_q, i)) : !element(p.out, i) && !element(p.d_q, i));
        EXPECT(query ? isfinite(element(p.lse, token)) : element(p.lse, token) == -INFINITY);
        EXPECT(key ? element(p.d_v, i) > 0 : !element(p.d_k, i) && !element(p.d_v, i));
    }
}

CPU_TEST(memory_nothing_to_do) {
    EACH (empty, 3) {
        rapt_problem p =
            new_problem(empty == 0 ? 0 : 2, empty == 1 ? 0 : 3, empty == 2 ? 0 : 4, 1, 1, D);
        p.bias = (rapt_tensor){memset(dirty(4), 0, 4), RAPT_F32, {0}};
        p.d_bias = (rapt_tensor){dirty(4), RAPT_F32, {0}};
        p.sinks = (rapt_tensor){&(float){-INFINITY}, RAPT_F32, {0}};
        p.d_sinks = (rapt_tensor){dirty(4), RAPT_F32, {0}};
        run_both(&p);
        EACH (i, p.batch * p.len_q * D) EXPECT(!element(p.out, i) && !element(p.d_q, i));
        EACH (i, p.batch * p.len_q) EXPECT(element(p.lse, i) == -INFINITY);
        EACH (i, p.batch * p.len_k * D) EXPECT(!element(p.d_k, i) && !element(p.d_v, i));
        EXPECT(!element(p.d_bias, 0) && !element(p.d_sinks, 0));
    }
}

/* A tile that is computed multiplies V by 0, so a NaN there shows whether it was skipped. */
CPU_TEST(memory_hidden_tiles_are_skipped) {
    EACH (variant, 4) {
        rapt_problem p = new_problem(1, variant % 2 ? 70 : 2, 1536, 1, 1, D);
        p.splits = 1;
        uint8_t *keeps = memset(dirty(1536), 1, 1536);
        rapt_tensor mask = {keeps, RAPT_BOOL, {0, 0, 0, 1}};
        if (variant / 2) {
            memset(keeps + 512, 0, 512);
            p.mask = mask;
        } else {
            keeps[1] = 0;
            p.block_mask = mask;
            p.block_q = p.block_k = 512;
        }
        set_elements(p.v, 512 * D, 512 * D, NAN);
        (variant % 2 ? run_both : run_inference)(&p);
        EACH (i, p.len_q * D) EXPECT(isfinite(element(p.out, i)));
        EACH (i, variant % 2 ? p.len_q * D : 0) EXPECT(isfinite(element(p.d_q, i)));
    }
}

CPU_TEST(memory_offsets_past_2_to_the_31) {
    const int64_t stride = INT64_C(1) << 30;
    const size_t bytes = (2 * stride + D) * sizeof(float);
    char *far = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    EXPECT(far != MAP_FAILED);
    rapt_problem compact = new_problem(1, 3, 3, 1, 1, D);
    compact.d_out = random_tensor(tested_type, 1, 3, 1, D);
    compact.bias = random_tensor(tested_type, 1, 3, 1, D);
    run_both(&compact);
    size_t size = rapt_type_size(tested_type);
    EACH (moved, 9) {
        rapt_problem p = twin_of(&compact);
        rapt_tensor *tensors[] = {&p.q,   &p.k,   &p.v,   &p.d_out, &p.bias,
                                  &p.out, &p.d_q, &p.d_k, &p.d_v};
        rapt_tensor near = *tensors[moved];
        EACH (row, 3)
            memcpy(far + row * stride * size, (char *)near.data + row * size * D, D * size);
        *tensors[moved] = (rapt_tensor){far, tested_type, {0, stride, 0, 1}};
        run_both(&p);
        EACH (row, 3)
            memcpy((char *)near.data + row * size * D, far + row * stride * size, D * size);
        *tensors[moved] = near;
        EXPECT(same_results(&p, &compact));
    }
    munmap(far, bytes);
}

CPU_TEST(memory_bad_indices_are_reported) {
    const uint32_t wanted[] = {RAPT_FAULT_PAGE,
                               RAPT_FAULT_PAGE,
                               RAPT_FAULT_LENGTH,
                               RAPT_FAULT_LENGTH,
                               RAPT_FAULT_OFFSET,
                               RAPT_FAULT_ROTARY,
                               0};
    EACH (variant, 14) {
        int fault = variant / 2;
        rapt_problem p = new_problem(2, 2, 16, 1, 1, D);
        uint32_t faults = 0;
        p.faults = &faults;
        p.len_k = 32;
        p.page_size = 16;
        p.page_count = p.page_table_stride = p.cache_entries = 2;
        p.page_table =
            fault == 0 ? NUMBERS(1, INT32_MAX, -5, 0) : NUMBERS(1, 0, 0, fault == 2 ? 1 : -1);
        p.cache_index = NUMBERS(fault == 1 ? 2 : 0, 1);
        p.keys.lengths = NUMBERS(fault == 3 ? -1 : 20, fault == 2 ? INT32_MAX : 9);
        if (fault == 4) p.queries.offsets = NUMBERS(0, 9, 1);
        p.len_new = 1;
        p.k_new = p.v_new = random_tensor(tested_type, 2, 1, 1, D);
        p.rotary_cos = p.rotary_sin = random_tensor(RAPT_F32, 1, 40, 1, 4);
        p.rotary_rows = 40;
        p.rotary_dim = 8;
        p.rotary_positions = NUMBERS(0, fault == 5 ? INT32_MAX : 3);
        (variant % 2 ? run_forward : run_inference)(&p);
        EXPECT(faults == wanted[fault]);
        EACH (i, (fault == 4 ? 2 : 4) * D) EXPECT(isfinite(element(p.out, i)));
    }
}

CPU_TEST(memory_appending_keeps_subnormals) {
    rapt_problem p = new_problem(1, 1, 2, 1, 1, D + 1);
    p.keys.lengths = NUMBERS(1);
    p.len_new = 1;
    p.k_new = p.v_new = new_tensor(tested_type, 1, 1, 1, D + 1);
    set_elements(p.k_new, 0, D + 1, 0x1p-130f);
    run_inference(&p);
    EXPECT(same_bits(p.k, D + 1, p.k_new, 0, D + 1) && same_bits(p.v, D + 1, p.v_new, 0, D + 1));
}

/* The last `count` of the first `end` tokens, as one sequence among two, through pages of 16. */
static void expect_invariant_piece(const rapt_problem *whole, int end, int count, int threads) {
    const int64_t row = whole->heads_q * D;
    rapt_problem p = twin_of(whole);
    p.batch = 2;
    p.queries.offsets = NUMBERS(0, end - count, end);
    p.keys.lengths = NUMBERS(7, end);
    p.page_size = 16;
    p.page_count = whole->len_k / 16;
    p.k.stride[0] = p.v.stride[0] = 16 * D;
    int32_t *table = dirty(sizeof *table * p.page_count);
    EACH (i, (end + 15) / 16) table[i] = i;
    p.page_table = table;
    p.flags |= RAPT_SHARED_PAGE_TABLE;
    p.stats = (rapt_tensor){0};
    run_with(&p, RAPT_FORWARD, (rapt_context){.threads = threads});
    EXPECT(same_bits(p.out, (end - count) * row, whole->out, (end - count) * row, count * row));
    EXPECT(same_bits(p.lse, (end - 1) * p.heads_q, whole->lse, (end - 1) * p.heads_q, p.heads_q));
}

CPU_TEST(memory_invariant_rows_have_the_same_bits_however_they_are_batched) {
    EACH (with_options, 2) {
        rapt_problem whole = new_problem(1, 304, 304, 2, 1, D);
        whole.flags = RAPT_CAUSAL | RAPT_INVARIANT;
        if (with_options) {
            whole.flags |= RAPT_HAS_WINDOW_LEFT;
            whole.window_left = 90;
            whole.softcap = 5.0f;
        }
        run_forward(&whole);
        const int pieces[][2] = {{1, 1}, {33, 1}, {130, 3}, {257, 1}, {300, 1}, {304, 101}};
        EACH (i, 6) expect_invariant_piece(&whole, pieces[i][0], pieces[i][1], 1 + i % 3);
    }
}

static double workspace_of(int batch, int tokens, rapt_pass pass) {
    rapt_problem p = new_problem(1, 1, 1, 8, 2, 128);
    p.batch = batch;
    p.len_q = p.len_k = tokens;
    p.queries.offsets = p.keys.offsets = NUMBERS(0);
    rapt_plan *plan = plan_for(&p, pass);
    size_t bytes = rapt_plan_workspace(plan);
    rapt_plan_destroy(plan);
    return (double)bytes;
}

CPU_TEST(memory_workspace_grows_with_the_tokens_alone) {
    EXPECT(workspace_of(1, 160000, RAPT_FORWARD) == workspace_of(1, 16000, RAPT_FORWARD));
    double growth = workspace_of(1, 160000, RAPT_BACKWARD) - workspace_of(1, 16000, RAPT_BACKWARD);
    EXPECT(growth <= 144000.0 * 8 * 128 * sizeof(float));
    EACH (pass, 2) EXPECT(workspace_of(4097, 8192, pass) < workspace_of(1, 8192, pass) + 4097 * 80);
}
