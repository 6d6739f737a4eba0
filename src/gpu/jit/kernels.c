#include "gpu/jit/kernels.h"

#include "gpu/jit/cache.h"
#include "gpu/jit/packs.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define BUCKETS 256

/* Compilers recurse deeply, and a caller's thread may have little stack. */
#define COMPILER_STACK_BYTES ((size_t)32 << 20)

static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static rapt_kernel *table[BUCKETS];

/* One variant on its way to being loaded. */
typedef struct job {
    rapt_recipe recipe;
    rapt_kernel wanted;
    const rapt_kernel *loaded;
    rapt_binary found; /* points into a pack, or into `binary` */
    rapt_binary binary;

    pthread_t thread;
    bool compiling, threaded;
    rapt_status status;
    char error[RAPT_MESSAGE_BYTES];
} job;

/* Returns the kernel like `wanted`; if there is none, `addition` becomes it. */
static const rapt_kernel *find_or_add(const rapt_kernel *wanted, rapt_kernel *addition) {
    rapt_kernel **bucket = &table[wanted->key.low % BUCKETS];
    pthread_mutex_lock(&table_lock);
    rapt_kernel *kernel = *bucket;
    while (kernel &&
           (kernel->card != wanted->card || rapt_digest_compare(kernel->key, wanted->key) != 0 ||
            kernel->threads != wanted->threads || kernel->shared_bytes != wanted->shared_bytes)) {
        kernel = kernel->next;
    }
    if (!kernel && addition) {
        addition->next = *bucket;
        kernel = *bucket = addition;
    }
    pthread_mutex_unlock(&table_lock);
    return kernel;
}

static rapt_status look_in_memory(const rapt_card *card, const char *arch,
                                  const rapt_variant *variant, job *j) {
    RAPT_TRY(rapt_recipe_make(variant, card->target.device, arch, &j->recipe));
    j->wanted = (rapt_kernel){.card = card,
                              .threads = variant->threads,
                              .shared_bytes = variant->shared_bytes,
                              .has_functions = variant->generated != NULL,
                              .problem_at = variant->problem_at,
                              .key = j->recipe.key};
    snprintf(j->wanted.name, sizeof j->wanted.name, "%s", variant->name);
    j->loaded = find_or_add(&j->wanted, NULL);
    return j->loaded ? RAPT_OK : rapt_packs_code(j->recipe.key, card->driver_major, &j->found);
}

static void *compile(void *data) {
    job *j = data;
    j->status = rapt_compiler_of(j->recipe.device)->compile(&j->recipe, &j->binary);
    if (j->status != RAPT_OK) snprintf(j->error, sizeof j->error, "%s", rapt_last_error());
    return NULL;
}

static void start_compiling(job *j) {
    pthread_attr_t attributes;
    j->compiling = true;
    if (pthread_attr_init(&attributes) == 0) {
        pthread_attr_setstacksize(&attributes, COMPILER_STACK_BYTES);
        j->threaded = pthread_create(&j->thread, &attributes, compile, j) == 0;
        pthread_attr_destroy(&attributes);
    }
    if (!j->threaded) compile(j);
}

static bool lacks_code(const job *j) {
    return !j->loaded && !j->found.code;
}

static rapt_status no_compiler(rapt_status status, const rapt_recipe *recipe) {
    char remark[RAPT_REMARK_BYTES];
    rapt_packs_explain_miss(recipe->key, remark);
    return rapt_fail(status, "no pack has %s for %s, and %s%s%s", recipe->name, recipe->arch,
                     rapt_last_error(), remark[0] ? ". " : "", remark);
}

/* Two threads that want one cold variant both compile it, as two processes do. Waiting on a lock
 * instead could deadlock with a log function that takes a lock of its own, as Python's does. */
static rapt_status read_or_compile(job *jobs, job *end) {
    while (jobs < end && !lacks_code(jobs)) jobs++;
    if (jobs == end) return RAPT_OK;
    const char *compiler, *path;
    rapt_status status = rapt_compiler_of(jobs->recipe.device)->find(&compiler, &path);
    if (status != RAPT_OK) return no_compiler(status, &jobs->recipe);
    rapt_cache cache;
    RAPT_TRY(rapt_cache_open(&cache, true));

    for (job *j = jobs; j < end; j++) {
        if (!lacks_code(j) || rapt_cache_read(&cache, &j->recipe, compiler, &j->binary)) continue;
        rapt_log_event("compiling %s for %s with %s", j->recipe.name, j->recipe.arch, compiler);
        start_compiling(j);
    }
    const job *failed = NULL;
    for (job *j = jobs; j < end; j++) {
        if (j->threaded) pthread_join(j->thread, NULL);
        if (j->status != RAPT_OK) {
            if (!failed) failed = j;
        } else if (lacks_code(j)) {
            if (j->compiling) rapt_cache_write(&cache, &j->recipe, compiler, &j->binary);
            j->found = j->binary;
        }
    }
    rapt_cache_close(&cache);
    return failed ? rapt_fail(failed->status, "%s", failed->error) : RAPT_OK;
}

static void log_if_slowed(const job *j) {
    if (!j->found.slowed) return;
    rapt_log_event(RAPT_WARNING "the assembler serialised the matrix products of %s for %s, so it "
                                "is slower than it should be; another version of NVRTC may not",
                   j->recipe.name, j->recipe.arch);
}

static rapt_status load(job *j) {
    const rapt_driver *driver = j->wanted.card->driver;
    rapt_kernel *kernel = malloc(sizeof *kernel);
    if (!kernel) return rapt_fail(RAPT_OUT_OF_MEMORY, "no memory to load %s", j->wanted.name);
    *kernel = j->wanted;
    rapt_status status = driver->load(kernel, j->found.code, j->found.size);
    if (status == RAPT_OK) {
        j->loaded = find_or_add(kernel, kernel);
        if (j->loaded == kernel) {
            log_if_slowed(j);
            return RAPT_OK;
        }
        driver->unload(kernel);
    }
    free(kernel);
    return status;
}

rapt_status rapt_kernels_load(const rapt_card *card, const char *arch,
                              const rapt_variant *const *variants, int count,
                              const rapt_kernel **kernels) {
    if (!count) return RAPT_OK;
    job *jobs = calloc((size_t)count, sizeof *jobs);
    if (!jobs) return rapt_fail(RAPT_OUT_OF_MEMORY, "no memory to look for kernels");
    rapt_status status = RAPT_OK;
    for (int i = 0; i < count && !status; i++) {
        status = look_in_memory(card, arch, variants[i], &jobs[i]);
    }
    if (!status) status = read_or_compile(jobs, jobs + count);
    for (int i = 0; i < count; i++) {
        if (!status && !jobs[i].loaded) status = load(&jobs[i]);
        kernels[i] = jobs[i].loaded;
        rapt_binary_free(&jobs[i].binary);
    }
    free(jobs);
    return status;
}
