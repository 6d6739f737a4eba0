/* Many threads at once; meant for the thread sanitizer. */
#include "harness.h"

#include <pthread.h>

#define THREADS 8
#define ROUNDS 6
#define TOKENS 150
#define ELEMENTS (TOKENS * 4 * 64)

static pthread_barrier_t start;
static atomic_int faults, tickets;
static rapt_plan *plans[2];

static void expect(bool condition) {
    if (!condition) fprintf(stderr, "fault %d; last error: %s\n", ++faults, rapt_last_error());
}

static void run_threads(void *(*body)(void *)) {
    pthread_t threads[THREADS];
    pthread_barrier_init(&start, NULL, THREADS);
    for (int i = 0; i < THREADS; i++) assert_false(pthread_create(&threads[i], NULL, body, NULL));
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    assert_int_equal(faults, 0);
    rapt_plan_destroy(plans[RAPT_FORWARD]);
    rapt_plan_destroy(plans[RAPT_BACKWARD]);
}

static void *plan_from_cold(void *unused) {
    int own = tickets++;
    pthread_barrier_wait(&start);
    for (int round = 0; round < ROUNDS; round++) {
        rapt_problem p = backward_problem(RAPT_CUDA, 2, 64 << round);
        p.device_index = own % 2;
        expect(!rapt_pack_load("test.pack") && !plan_and_run(&p, RAPT_BACKWARD));
        expect(!merge_on(RAPT_CUDA, own % 2) && stand_in_current_card() == STAND_IN_NO_CARD);

        char words[32];
        p.batch = -1 - own;
        snprintf(words, sizeof words, "batch is %d,", -1 - own);
        expect(plan_and_run(&p, RAPT_BACKWARD) && strstr(rapt_last_error(), words));
    }
    return unused;
}

static void write_test_pack(void) {
    write_pack("test.pack", (const char *[]){"sm_90", NULL}, plain_problem(RAPT_CUDA, 2, 300));
}

TEST(first_use_of_the_gpu_from_every_thread) {
    in_process(write_test_pack);
    stand_in.cards[1] = "sm_86";
    run_threads(plan_from_cold);
    assert_int_equal(stand_in.contexts, 2);
}

static void *share_a_gpu_plan(void *unused) {
    rapt_context context = context_for(plans[RAPT_BACKWARD]);
    stand_in_stream own = {stand_in_primary_context(0)};
    context.stream = &own;
    rapt_problem p = backward_problem(RAPT_CUDA, 2, 300 - tickets++);
    pthread_barrier_wait(&start);
    for (int round = 0; round < 100; round++) {
        expect(!rapt_run(plans[RAPT_BACKWARD], &p, &context));
        expect(stand_in_last_launch()->stream == &own);
    }
    return unused;
}

TEST(threads_share_a_gpu_plan) {
    rapt_problem p = backward_problem(RAPT_CUDA, 2, 300);
    assert_ok(rapt_plan_create(&p, RAPT_BACKWARD, &plans[RAPT_BACKWARD]));
    run_threads(share_a_gpu_plan);
}

typedef struct results {
    float out[ELEMENTS], stats[TOKENS * 4 * 2], d_q[ELEMENTS], d_k[ELEMENTS], d_v[ELEMENTS];
} results;

static float input[ELEMENTS];
static results alone;

static rapt_problem cpu_problem(rapt_pass pass, results *r) {
    rapt_problem p = backward_problem(RAPT_CPU, 1, TOKENS);
    p.flags |= RAPT_DETERMINISTIC;
    p.q.data = p.k.data = p.v.data = p.d_out.data = input;
    p.out.data = r->out;
    p.stats.data = r->stats;
    p.d_q.data = r->d_q;
    p.d_k.data = r->d_k;
    p.d_v.data = r->d_v;
    if (pass == RAPT_FORWARD) p.d_out = p.d_q = p.d_k = p.d_v = (rapt_tensor){0};
    return p;
}

static void run_both_passes(results *r) {
    for (rapt_pass pass = RAPT_FORWARD; pass <= RAPT_BACKWARD; pass++) {
        rapt_problem p = cpu_problem(pass, r);
        size_t size = rapt_plan_workspace(plans[pass]);
        rapt_context context = {sizeof context, malloc(size), size, .threads = 0};
        expect(!rapt_run(plans[pass], &p, &context));
        free(context.workspace);
    }
}

static void *share_cpu_plans(void *unused) {
    pthread_barrier_wait(&start);
    for (int round = 0; round < 2; round++) {
        void *own = calloc(1, sizeof alone);
        run_both_passes(own);
        expect(memcmp(own, (const char *)&alone, sizeof alone) == 0);
        free(own);
    }
    return unused;
}

TEST(threads_share_cpu_plans_and_get_the_same_bits) {
    for (int i = 0; i < ELEMENTS; i++) input[i] = (float)(i * 37 % 101 - 50) / 64;
    for (rapt_pass pass = RAPT_FORWARD; pass <= RAPT_BACKWARD; pass++) {
        rapt_problem p = cpu_problem(pass, &alone);
        assert_ok(rapt_plan_create(&p, pass, &plans[pass]));
    }
    run_both_passes(&alone);
    assert_true(alone.d_v[0] != 0);
    run_threads(share_cpu_plans);
}
