/* The brief family's grids, which follow each run's sizes. */
#include "harness.h"

#include "gpu/families/brief/device/shape.h"

/* The last launch of each run adds up sums, which must lie inside the plan's workspace. */
static void assert_smaller_runs_fit(rapt_problem planned) {
    rapt_plan *plan;
    planned.kernels = "family=brief";
    assert_ok(rapt_plan_create(&planned, RAPT_BACKWARD, &plan));
    rapt_context context = context_for(plan);
    int checked = 0;
    rapt_problem p = planned;
    for (p.batch = planned.batch; p.batch; p.batch = p.batch * 2 / 3) {
        for (p.len_q = planned.len_q; p.len_q; p.len_q = p.len_q * 2 / 3) {
            for (p.len_k = planned.len_k; p.len_k; p.len_k /= 2) {
                int before = stand_in.launches;
                assert_ok(rapt_run(plan, &p, &context));
                if (stand_in.launches == before + 1) continue;
                rapt_brief_sums sums;
                memcpy(&sums, stand_in_last_launch()->argument, sizeof sums);
                assert_true((char *)rapt_brief_sums_at(&sums, sums.parts, 0, 0, 0, 0) <=
                            (char *)context.workspace + context.workspace_size);
                checked++;
            }
        }
    }
    assert_true(checked > 10);
    rapt_plan_destroy(plan);
}

TEST(a_smaller_run_keeps_its_parts_of_d_bias_in_the_workspace) {
    rapt_problem p = backward_problem(RAPT_CUDA, 300, 64);
    p.bias = p.d_bias = (rapt_tensor){p.q.data, RAPT_BF16, {0, 64, 64 * 64, 1}};
    assert_smaller_runs_fit(p);
}

TEST(a_smaller_run_keeps_its_parts_of_d_v_in_the_workspace) {
    rapt_problem p = backward_problem(RAPT_CUDA, 2, 4000);
    p.len_k = 77;
    assert_smaller_runs_fit(p);
}
