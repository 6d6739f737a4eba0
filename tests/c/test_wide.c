/* The wide family's pieces, which follow each run's sizes. */
#include "harness.h"

#include "gpu/families/wide/device/arguments.h"

/* A run's last launch has its last piece. Each part of the workspace must end before the next. */
static void assert_last_piece_fits(const rapt_context *context, int planned_tiles) {
    wide_products_arguments a;
    memcpy(&a, stand_in_last_launch()->argument, sizeof a);
    wide_piece piece = a.work.piece;
    const int64_t line = (int64_t)WIDE_TILE * 2 * WIDE_STEP;
    const float *end = (const float *)((char *)context->workspace + context->workspace_size);
    assert_true(piece.units * piece.rows * piece.columns <= planned_tiles);
    if (piece.first_column) assert_true(a.sums[WIDE_D_Q] + piece.rows * line <= a.sums[WIDE_D_K]);
    if (!piece.first_row) return;
    int columns = piece.first_column + piece.columns;
    assert_true(a.sums[WIDE_D_K] + columns * line <= a.sums[WIDE_D_V]);
    assert_true(a.sums[WIDE_D_V] + columns * line <= end);
}

TEST(a_smaller_run_keeps_its_pieces_in_the_workspace) {
    for (int planned_length = 300; planned_length < 2000; planned_length += 400) {
        rapt_problem planned = backward_problem(RAPT_CUDA, 3, planned_length), p;
        planned.kernels = "family=wide,piece_tiles=20,panels=2";
        rapt_plan *plan;
        assert_ok(rapt_plan_create(&planned, RAPT_BACKWARD, &plan));
        rapt_context context = context_for(plan);
        for (p = planned; p.len_q; p.len_q = p.len_q * 2 / 3) {
            for (p.len_k = planned.len_k; p.len_k; p.len_k = p.len_k * 2 / 3) {
                assert_ok(rapt_run(plan, &p, &context));
                assert_last_piece_fits(&context, 20);
            }
        }
        rapt_plan_destroy(plan);
    }
}
