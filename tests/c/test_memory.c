/* Fails each allocation and each thread in turn. A leak shows under the address sanitizer. */
#include "harness.h"

#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <sys/mman.h>

static atomic_long requests, failing_request = -1;

static bool refused(void) {
    return requests++ == failing_request;
}

/* The linker sends the library's calls here; see CMakeLists.txt. */
/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are parts of a declaration. */
#define WRAP(result, name, parameters, arguments, failure)                                         \
    result __real_##name parameters;                                                               \
    result __wrap_##name parameters {                                                              \
        return refused() ? (failure) : __real_##name arguments;                                    \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

WRAP(void *, malloc, (size_t size), (size), NULL)
WRAP(void *, calloc, (size_t count, size_t size), (count, size), NULL)
WRAP(void *, realloc, (void *old, size_t size), (old, size), NULL)
WRAP(void *, aligned_alloc, (size_t alignment, size_t size), (alignment, size), NULL)
WRAP(int, pthread_create,
     (pthread_t * thread, const pthread_attr_t *attributes, void *(*start)(void *), void *data),
     (thread, attributes, start, data), EAGAIN)

static rapt_status (*work)(void);
static long round_number;
static bool *reached; /* shared with the child processes */

static void fail_once_then_succeed(void) {
    requests = 0;
    failing_request = round_number;
    rapt_status status = work();
    *reached = requests > failing_request;
    failing_request = -1;
    if (status != RAPT_OK) assert_fails(status, RAPT_OUT_OF_MEMORY, "no memory");
    assert_ok(work());
}

static void fail_each_request_of(rapt_status (*given)(void)) {
    work = given;
    reached =
        mmap(NULL, sizeof *reached, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    do {
        in_process(fail_once_then_succeed);
        round_number++;
    } while (*reached);
    assert_true(round_number > 1);
}

static rapt_status on_cuda(void) {
    rapt_problem p = backward_problem(RAPT_CUDA, 2, 300);
    RAPT_TRY(plan_and_run(&p, RAPT_BACKWARD));
    return merge_on(RAPT_CUDA, 0);
}

static rapt_status on_cuda_with_a_cold_cache(void) {
    char folder[32];
    snprintf(folder, sizeof folder, "cache-%ld", round_number);
    setenv("RAPT_CACHE_DIR", folder, 1);
    return on_cuda();
}

static rapt_status on_hip(void) {
    return merge_on(RAPT_HIP, 0);
}

static rapt_status on_the_cpu(void) {
    static float input[200 * 4 * 64], out[COUNT(input)];
    static char workspace[1 << 24];
    rapt_problem p = plain_problem(RAPT_CPU, 1, 200);
    p.q.data = p.k.data = p.v.data = input;
    p.out.data = out;
    for (size_t i = 0; i < COUNT(input); i++) input[i] = 1, out[i] = 0;
    rapt_plan *plan;
    RAPT_TRY(rapt_plan_create(&p, RAPT_FORWARD, &plan));
    rapt_context context = {sizeof context, workspace, sizeof workspace, .threads = 2};
    rapt_status status = rapt_run(plan, &p, &context);
    rapt_plan_destroy(plan);
    for (size_t i = 0; !status && i < COUNT(out); i++) assert_true(fabsf(out[i] - 1) <= 1e-5F);
    return status;
}

static void warm_the_cache(void) {
    assert_ok(on_cuda());
    write_pack("test.pack", (const char *[]){"sm_90", NULL}, plain_problem(RAPT_CUDA, 2, 300));
}

TEST(while_compiling_for_cuda) {
    fail_each_request_of(on_cuda_with_a_cold_cache);
}

TEST(while_compiling_for_hip) {
    stand_in.cards[0] = "gfx942";
    setenv("RAPT_CACHE_MB", "0", 1);
    fail_each_request_of(on_hip);
}

TEST(while_reading_the_cache_a_pack_and_a_tuning_file) {
    in_process(warm_the_cache);
    write_text("tuned.txt", "rapt-tuning 1\nsm_80 any any any any any any any any any any any a=1");
    setenv("RAPT_TUNING", "tuned.txt", 1);
    setenv("RAPT_PACKS", "test.pack", 1);
    fail_each_request_of(on_cuda);
}

TEST(while_running_on_the_cpu) {
    fail_each_request_of(on_the_cpu);
}

TEST(a_gpu_run_asks_for_nothing) {
    rapt_problem p = backward_problem(RAPT_CUDA, 2, 300);
    rapt_plan *plan;
    assert_ok(rapt_plan_create(&p, RAPT_BACKWARD, &plan));
    rapt_context context = context_for(plan);
    long before = requests + stand_in.compilations + stand_in.loads;
    assert_ok(rapt_run(plan, &p, &context));
    assert_int_equal(requests + stand_in.compilations + stand_in.loads, before);
    rapt_plan_destroy(plan);
}
