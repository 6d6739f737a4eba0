#include "cpu/team.h"

#include "core/tangent.h"
#include "cpu/pool.h"
#include "cpu/strips.h"

#include <stdatomic.h>

/* About ten microseconds of work. */
#define WORK_PER_THREAD 1e6

/* The address sanitizer guards each buffer of the scratch as if it were allocated on its own. */
#ifdef RAPT_GUARD_SCRATCH
#include <sanitizer/asan_interface.h>
#define GUARD_BYTES 256
#define guard ASAN_POISON_MEMORY_REGION
#define unguard ASAN_UNPOISON_MEMORY_REGION
#else
#define GUARD_BYTES 0
#define guard(start, bytes) (void)0
#define unguard(start, bytes) (void)0
#endif

typedef struct arena {
    char *base; /* null when only measuring */
    size_t used;
} arena;

static void *take(arena *a, int64_t bytes) {
    void *start = a->base && bytes ? a->base + a->used : NULL;
    a->used += ((size_t)bytes + 63) & ~(size_t)63;
    if (a->base) guard(a->base + a->used, GUARD_BYTES);
    a->used += GUARD_BYTES;
    return start;
}

static float *take_floats(arena *a, bool wanted, int64_t count) {
    return take(a, wanted ? count * (int64_t)sizeof(float) : 0);
}

static rapt_matrix take_matrix(arena *a, bool wanted, int64_t rows, int words) {
    rapt_matrix m = {take_floats(a, wanted, rows * rapt_pitch_for(words)), rapt_pitch_for(words)};
    return m;
}

/* Room for a tile of keys and a block of queries, as products take them. */
static void take_operands(arena *a, rapt_worker *w, bool backward) {
    const rapt_cpu_plan *plan = w->plan;
    int pack = plan->kernels->pack;
    int64_t by_tile = plan->block_rows / plan->tile_rows * w->pitch;
    w->queries = take_floats(a, true, by_tile * plan->qk.words);
    w->keys = take_matrix(a, true, plan->tile_keys, plan->qk.words);
    w->values = take_matrix(a, backward || w->problem->qv.type || pack == 1, plan->tile_keys,
                            plan->v.words);
    if (pack == 1) {
        w->turned = backward ? w->keys : w->values;
    } else {
        w->turned =
            take_matrix(a, true, (backward ? plan->qk : plan->v).columns, plan->tile_keys / pack);
    }
    w->query_rows = take_matrix(a, backward, plan->block_rows / pack, plan->qk.columns);
    w->across = take_floats(a, backward && pack > 1, plan->tile_keys * w->pitch / pack);
}

static rapt_worker *take_twin(arena *a, const rapt_worker *w, bool backward) {
    rapt_worker made = *w;
    take_operands(a, &made, backward);
    made.scores = take_floats(a, true, w->plan->tile_keys * w->pitch);
    made.second_scores = take_floats(a, backward, w->plan->tile_keys * w->pitch);
    rapt_problem *problem = take(a, sizeof *problem);
    rapt_worker *twin = take(a, sizeof *twin);
    if (!twin) return NULL;
    *problem = rapt_twin_problem(w->problem);
    made.problem = problem;
    *twin = made;
    return twin;
}

/* What it takes depends only on what a plan binds. */
static size_t lay_out(rapt_worker *w, const rapt_problem *p, rapt_pass pass,
                      const rapt_cpu_plan *plan, char *base) {
    arena a = {base, 0};
    bool backward = rapt_is_backward(pass);
    bool second = backward || p->qv.type;
    int pack = plan->kernels->pack;
    int summed = backward ? plan->qk.columns : plan->v.columns;
    if (pass == RAPT_FORWARD_TANGENT) summed = rapt_stacked_width(plan).columns;
    int widest = rapt_max(summed, rapt_max(plan->qk.columns, plan->v.columns));
    w->problem = p;
    w->plan = plan;
    w->kernels = plan->kernels;
    w->pitch = rapt_pitch_for(plan->tile_rows);
    w->block = take(&a, sizeof *w->block);
    w->rows = take(&a, sizeof *w->rows * 3 * RAPT_CPU_MAX_ROWS);
    w->wish_list = take(&a, sizeof *w->wish_list * RAPT_MOST_WISHES);
    w->wishes = (rapt_wishes){w->wish_list, w->wish_list};
    w->addend_wish_list = take(&a, sizeof *w->wish_list * 2 * plan->tile_rows);
    w->addend_wishes = (rapt_wishes){w->addend_wish_list, w->addend_wish_list};
    w->spare = take_matrix(&a, true, rapt_max(plan->tile_rows, plan->tile_keys),
                           rapt_max(widest, plan->tile_keys))
                   .at;
    for (int i = 0; i < 2; i++) w->line[i] = take_floats(&a, true, widest + RAPT_CPU_MAX_ROWS);

    int64_t by_tile = plan->block_rows / plan->tile_rows * w->pitch;
    take_operands(&a, w, backward);
    w->seconds = take_floats(&a, second, by_tile * plan->v.words);
    w->sums = take_floats(&a, true, by_tile * summed);
    w->d_out_rows = take_matrix(&a, backward, plan->block_rows / pack, plan->v.columns);

    int64_t tile = plan->tile_keys * w->pitch;
    w->scores = take_floats(&a, true, tile);
    w->second_scores = take_floats(&a, second, tile);
    w->addend = take_floats(
        &a, p->bias.type || p->mask.type || p->block_mask.type || p->draft_mask.type, tile);
    rapt_features steps = rapt_features_of(p);
    if (p->score_mod && rapt_only_adds(p->functions->program)) steps &= ~RAPT_FEATURE(SCORE_MOD);
    w->derivative = take_floats(&a, pass != RAPT_FORWARD && RAPT_HAS_DERIVATIVE(steps), tile);
    w->bend = take_floats(&a, pass == RAPT_BACKWARD_TANGENT && RAPT_HAS_DERIVATIVE(steps), tile);
    w->given = take_floats(&a, p->d_captured, tile);
    w->registers = take(&a, rapt_register_bytes(p));
    w->kept = take_floats(&a, p->dropout != 0.0f || p->v_token_descale.type, tile);
    w->stripe = take_floats(&a, backward, rapt_stripe_floats(plan, plan->stripe_keys));
    w->bias_sums =
        take_floats(&a, p->d_bias.type, RAPT_BIAS_KEYS * rapt_pitch_for(plan->block_rows));

    w->unpacked = take_matrix(&a, rapt_is_fp8_rows(p->k.type), plan->tile_keys, plan->qk.columns);
    w->decode.queries = take_matrix(&a, !backward, RAPT_DECODE_ROWS, plan->qk.columns);
    w->decode.latents = take_matrix(&a, p->qv.type, RAPT_DECODE_ROWS, plan->v.columns);
    w->decode.out = take_matrix(&a, !backward, RAPT_DECODE_ROWS, plan->v.columns);
    w->decode.scores = take_matrix(&a, !backward, RAPT_DECODE_ROWS, RAPT_DECODE_KEYS);
    w->decode.latent_scores = take_matrix(&a, p->qv.type, RAPT_DECODE_ROWS, RAPT_DECODE_KEYS);
    w->twin = rapt_is_tangent(pass) ? take_twin(&a, w, backward) : NULL;
    return a.used;
}

size_t rapt_worker_bytes(const rapt_problem *problem, rapt_pass pass, const rapt_cpu_plan *plan) {
    rapt_worker unused;
    return lay_out(&unused, problem, pass, plan, NULL);
}

/* Tasks round to nearest and flush subnormal results to zero, whatever mode their thread is in:
 * tiny probabilities are common, and cost some processors a hundred cycles each. */
#if defined(__x86_64__)
#define TASK_MODE 0x9f80U

static uint64_t swap_float_mode(uint64_t mode) {
    unsigned before = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr((unsigned)mode);
    return before;
}
#elif defined(__aarch64__)
#define TASK_MODE 0U /* subnormals are no slower here */

static uint64_t swap_float_mode(uint64_t mode) {
    uint64_t before;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(before) : "r"(mode));
    return before;
}
#else
#define TASK_MODE 0U

static uint64_t swap_float_mode(uint64_t mode) {
    return mode;
}
#endif

int rapt_threads_worth(double work, int most) {
    return work < most * WORK_PER_THREAD ? rapt_max(1, (int)(work / WORK_PER_THREAD)) : most;
}

int rapt_threads_to_move(double elements, const rapt_context *context) {
    double work = elements * RAPT_WORK_PER_ELEMENT;
    if (rapt_threads_worth(work, 2) == 1) return 1;
    int most = rapt_cpu_processors();
    if (context->threads && context->threads < most) most = (int)context->threads;
    return rapt_threads_worth(work, most);
}

void rapt_fan_out(const rapt_context *context, int threads, void (*each)(void *data, int64_t i),
                  void *data) {
    if (threads == 1) {
        each(data, 0);
    } else {
        (context->parallel_for ? context->parallel_for : rapt_pool_for)(context->pool, threads,
                                                                        each, data);
    }
}

static int threads_for(const rapt_cpu_run *run, double work, int64_t limit) {
    int most = limit && limit < run->plan->workers ? (int)limit : run->plan->workers;
    return run->plan->all_workers ? most : rapt_threads_worth(work, most);
}

int rapt_team_shares(const rapt_cpu_run *run, double work) {
    bool fixed = run->problem->flags & RAPT_DETERMINISTIC;
    return threads_for(run, work, fixed ? 0 : run->context->threads);
}

typedef struct phase {
    const rapt_cpu_run *run;
    rapt_task task;
    const void *job;
    int64_t count;
    _Alignas(64) _Atomic int64_t next;
} phase;

static void work_through(void *data, int64_t slot) {
    phase *ph = data;
    const rapt_cpu_run *run = ph->run;
    const rapt_kernels *kernels = run->plan->kernels;
    rapt_worker worker;
    char *scratch = rapt_workspace_at(run, run->plan->scratch_at + slot * run->plan->scratch_bytes);
    lay_out(&worker, run->problem, run->pass, run->plan, scratch);
    uint64_t mode = swap_float_mode(TASK_MODE);
    if (kernels->enter) kernels->enter();
    for (int64_t i;
         (i = atomic_fetch_add_explicit(&ph->next, 1, memory_order_relaxed)) < ph->count;)
        ph->task(&worker, ph->job, i);
    if (kernels->leave) kernels->leave();
    swap_float_mode(mode);
    unguard(scratch, run->plan->scratch_bytes);
}

void rapt_team_run(const rapt_cpu_run *run, int64_t count, double work, rapt_task task,
                   const void *job) {
    if (count < 1) return;
    int threads = threads_for(run, work, run->context->threads);
    phase ph = {run, task, job, count, 0};
    rapt_fan_out(run->context, count < threads ? (int)count : threads, work_through, &ph);
}
