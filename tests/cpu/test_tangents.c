/* The tangent passes, against central differences of the plain passes in fp32. */
#include "fixture.h"

#include <stdio.h>

enum { BATCH = 2, QUERIES = 75, KEYS = 150, HEADS = 4, KV_HEADS = 2, D = 24 };
enum { ROWS = BATCH * QUERIES * HEADS, KEY_ROWS = BATCH * KEYS * KV_HEADS };

#define STEP 0x1p-6f

/* x + step * tangent, in fp32. */
static rapt_tensor moved(rapt_tensor x, rapt_tensor tangent, float step, int tokens, int heads) {
    rapt_tensor sum = new_tensor(RAPT_F32, BATCH, tokens, heads, D);
    EACH (i, BATCH * tokens * heads * D)
        set_elements(sum, i, 1, element(x, i) + step * element(tangent, i));
    return sum;
}

static rapt_problem results_at(const rapt_problem *p, float step) {
    const rapt_type type = tested_type;
    tested_type = RAPT_F32;
    rapt_problem plain = twin_of(p);
    tested_type = type;
    plain.q = moved(p->q, p->t_q, step, QUERIES, HEADS);
    plain.k = moved(p->k, p->t_k, step, KEYS, KV_HEADS);
    plain.v = moved(p->v, p->t_v, step, KEYS, KV_HEADS);
    plain.d_out = moved(p->d_out, p->d_out, 0.0f, QUERIES, HEADS);
    plain.t_q = plain.t_k = plain.t_v = plain.t_out = plain.t_lse = (rapt_tensor){0};
    run_both(&plain);
    return plain;
}

/* In the root mean square. In fp32 the error is that of the differences. */
static bool is_slope(rapt_tensor tangent, rapt_tensor ahead, rapt_tensor behind, int count) {
    double error = 0.0, size = 0.0;
    EACH (i, count) {
        double slope = (element(ahead, i) - element(behind, i)) / (2.0 * STEP);
        error += pow(element(tangent, i) - slope, 2.0);
        size += slope * slope;
    }
    return sqrt(error / size) < (tested_type == RAPT_F32 ? 0x1p-10 : 0x1p-7);
}

CPU_TEST(numbers_tangents_are_the_slopes_of_the_plain_passes) {
    EACH (capped, 2) {
        rapt_problem p = new_problem(BATCH, QUERIES, KEYS, HEADS, KV_HEADS, D);
        char settings[128];
        /* Several stripes and tiles of keys, whose sums the threads share. */
        snprintf(settings, sizeof settings, "%s,tile_k=32,stripe=64", p.kernels);
        p.kernels = settings;
        p.flags = RAPT_CAUSAL;
        p.softcap = capped ? 2.0f : 0.0f;
        p.d_out = random_tensor(tested_type, BATCH, QUERIES, HEADS, D);
        p.t_q = random_tensor(tested_type, BATCH, QUERIES, HEADS, D);
        p.t_k = random_tensor(tested_type, BATCH, KEYS, KV_HEADS, D);
        p.t_v = random_tensor(tested_type, BATCH, KEYS, KV_HEADS, D);
        p.t_out = new_tensor(tested_type, BATCH, QUERIES, HEADS, D);
        p.t_lse = new_tensor(RAPT_F32, BATCH, QUERIES, HEADS, 1);
        run_with(&p, RAPT_FORWARD_TANGENT, (rapt_context){0});
        run_with(&p, RAPT_BACKWARD_TANGENT, (rapt_context){0});

        rapt_problem ahead = results_at(&p, STEP), behind = results_at(&p, -STEP);
        EXPECT(is_slope(p.t_out, ahead.out, behind.out, ROWS * D));
        EXPECT(is_slope(p.t_lse, ahead.lse, behind.lse, ROWS));
        EXPECT(is_slope(p.d_q, ahead.d_q, behind.d_q, ROWS * D));
        EXPECT(is_slope(p.d_k, ahead.d_k, behind.d_k, KEY_ROWS * D));
        EXPECT(is_slope(p.d_v, ahead.d_v, behind.d_v, KEY_ROWS * D));
    }
}
