/* `rapt compile`: builds GPU kernels ahead of time, with no GPU. */
#include "compile/compile.h"

#include "cases/options.h"
#include "cases/support.h"
#include "commands.h"
#include "core/files.h"
#include "gpu/jit/pack_format.h"

#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char introduction[] =
    "usage: rapt compile --arch LIST [-o PACK] [FILE...] [options]\n"
    "       rapt compile --from OLD_PACK [-o PACK] [FILE...] [options]\n\n"
    "Builds the kernels that files of cases, or one case given by flags, need. With neither, it\n"
    "builds the common variants: fp16 and bf16, head dims 64, 128 and 256, forward, backward and\n"
    "decoding, dense, packed and paged, with every band mask and at every length. No GPU is\n"
    "needed. Load the pack with RAPT_PACKS or rapt_pack_load.\n\n"
    "  rapt compile --arch sm_80,sm_90 -o common.pack\n"
    "  rapt compile --arch gfx942 --dim 96 --causal --every-length -o model.pack\n"
    "  rapt compile --from old.pack -o new.pack\n";

typedef struct work {
    const options *o;
    kernel_list list;
    char *requests;
    atomic_int_least64_t finished, failed, flawed;
} work;

static rapt_status keep_matching(kernel_list *list, const char *pattern) {
    int64_t kept = 0;
    for (int64_t i = 0; i < list->count; i++) {
        if (fnmatch(pattern, list->kernels[i].recipe.name, 0) == 0) {
            list->kernels[kept++] = list->kernels[i];
        }
    }
    list->count = kept;
    RAPT_REQUIRE(kept, "--match is \"%.60s\", which matches no kernel (--list names them)",
                 pattern);
    return RAPT_OK;
}

static rapt_status find_kernels(work *w) {
    const options *o = w->o;
    RAPT_REQUIRE(o->output || o->dump || o->strict || o->list,
                 "name a pack with -o, or give --strict, --dump or --list");
    RAPT_REQUIRE(!o->verbose || o->list, "--verbose needs --list");
    RAPT_REQUIRE(!o->list || !(o->output || o->dump || o->strict),
                 "--list compiles nothing, so it excludes -o, --strict and --dump");
    RAPT_TRY(rapt_tuning_read_built_in(&w->list.tuning));
    const char *own_tuning = rapt_variable("RAPT_TUNING");
    if (own_tuning) RAPT_TRY(rapt_tuning_read(own_tuning, &w->list.tuning));
    RAPT_TRY(requests_of_options(o, &w->requests));
    RAPT_TRY(want_requests(&w->list, w->requests, !o->list));
    RAPT_REQUIRE(w->list.count, "there is nothing to build");
    return o->match ? keep_matching(&w->list, o->match) : RAPT_OK;
}

/* Only a pack is overwritten, so that `-o cases.tsv` loses nothing. */
static rapt_status check_output(const char *path) {
    RAPT_REQUIRE(!is_standard_output(path), "%s gets the report, so the pack needs another file",
                 path);
    FILE *old = holds_data(path) ? fopen(path, "rb") : NULL;
    if (old) {
        char magic[sizeof RAPT_PACK_MAGIC] = "";
        bool is_pack = fread(magic, 1, sizeof magic - 1, old) && !strcmp(magic, RAPT_PACK_MAGIC);
        fclose(old);
        RAPT_REQUIRE(is_pack, "%s exists and is not a pack, so it is left alone", path);
    }
    return rapt_file_check_savable(path);
}

/* What would otherwise fail only after minutes of compiling. */
static rapt_status check_means(const work *w) {
    const char *version, *path;
    for (int64_t i = 0; i < w->list.count; i++) {
        RAPT_TRY(rapt_compiler_of(w->list.kernels[i].recipe.device)->find(&version, &path));
    }
    if (w->o->output) RAPT_TRY(check_output(w->o->output));
    if (!w->o->dump) return RAPT_OK;
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/", w->o->dump);
    rapt_make_parents(folder);
    if (access(folder, W_OK | X_OK) == 0) return RAPT_OK;
    return rapt_fail(RAPT_FILE_ERROR, "cannot write the dump in %s: %s", folder, strerror(errno));
}

static rapt_status dump(const work *w, const wanted_kernel *kernel) {
    const rapt_recipe *recipe = &kernel->recipe;
    const rapt_binary *binary = &kernel->binary;
    char stem[PATH_MAX], path[PATH_MAX + 16];
    int namesakes = 0;
    for (const wanted_kernel *other = w->list.kernels; other < kernel; other++) {
        namesakes +=
            !strcmp(other->recipe.name, recipe->name) && !strcmp(other->recipe.arch, recipe->arch);
    }
    snprintf(stem, sizeof stem, "%s/%s.%s%s%.0d", w->o->dump, recipe->name, recipe->arch,
             namesakes ? "." : "", namesakes);
    for (char *at = stem + strnlen(w->o->dump, PATH_MAX - 2) + 1; (at = strchr(at, '/'));)
        *at = '_';

    const char *report = binary->report ? binary->report : "";
    char *text = allocate((int64_t)(sizeof *recipe + strlen(report) + PATH_MAX), 1);
    char *end = stpcpy(text, recipe->sources[0]->name);
    for (int i = 0; i < recipe->option_count; i++) end += sprintf(end, " %s", recipe->options[i]);
    end += sprintf(end, "\n%s", report);
    snprintf(path, sizeof path, "%s.txt", stem);
    rapt_status status = rapt_file_save(path, text, (size_t)(end - text));
    free(text);
    if (status != RAPT_OK) return status;
    snprintf(path, sizeof path, "%s.h", stem);
    if (recipe->generated)
        RAPT_TRY(rapt_file_save(path, recipe->generated, strlen(recipe->generated)));
    if (!binary->code) return RAPT_OK;
    snprintf(path, sizeof path, "%s.%s", stem, recipe->device == RAPT_CUDA ? "cubin" : "hsaco");
    return rapt_file_save(path, binary->code, binary->size);
}

static void print_row(work *w, const wanted_kernel *kernel, double seconds) {
    const rapt_recipe *recipe = &kernel->recipe;
    rapt_usage usage = rapt_compiler_of(recipe->device)->usage(kernel->binary.report);
    bool slowed = kernel->binary.slowed;
    /* A report that cannot be read must not pass for a clean one. */
    w->flawed += usage.spilled_bytes || slowed || !usage.registers;
    printf("%4" PRId64 "/%-4" PRId64 " %-8s %9d %7d %6d %7d %8zu %7.1f  %s%s%s\n",
           (int64_t)++w->finished, w->list.count, recipe->arch, usage.registers,
           usage.spilled_bytes, usage.stack_bytes, kernel->shared_bytes, kernel->binary.size,
           seconds, recipe->name, usage.spilled_bytes ? "  SPILLS" : "", slowed ? "  SLOWED" : "");
    const char *warning = slowed ? strstr(kernel->binary.report, RAPT_PTXAS_SLOWED) : NULL;
    if (warning) printf("          %.*s\n", (int)strcspn(warning, "\n"), warning);
    fflush(stdout);
}

/* After a failure no more are started: one fault would be reported for every variant. */
static void compile_range(void *data, int64_t begin, int64_t end) {
    work *w = data;
    for (wanted_kernel *k = w->list.kernels + begin; k < w->list.kernels + end && !w->failed; k++) {
        double start = seconds_now();
        rapt_status status = rapt_compiler_of(k->recipe.device)->compile(&k->recipe, &k->binary);
        if (w->o->dump && dump(w, k) != RAPT_OK) status = RAPT_FILE_ERROR;
        flockfile(stdout);
        if (status == RAPT_OK) {
            print_row(w, k, seconds_now() - start);
        } else if (!w->failed++) {
            fprintf(stderr, "rapt compile: %s\n", rapt_last_error());
        }
        funlockfile(stdout);
    }
}

static rapt_status write_pack(const kernel_list *list, char *requests, const char *path) {
    static const rapt_recipe label = {.name = "the list of cases"};
    const rapt_binary cases = {.code = requests, .size = strlen(requests)};
    rapt_pack_item *items = allocate(list->count + 1, sizeof *items);
    items[list->count] = (rapt_pack_item){RAPT_PACK_CASES_KEY, &label, &cases};
    for (int64_t i = 0; i < list->count; i++) {
        const wanted_kernel *kernel = &list->kernels[i];
        items[i] = (rapt_pack_item){kernel->recipe.key, &kernel->recipe, &kernel->binary};
    }
    rapt_pack *pack = NULL;
    rapt_status status = rapt_pack_build(items, (size_t)list->count + 1, &pack);
    if (status == RAPT_OK) status = rapt_file_save(path, pack, pack->size);
    if (status == RAPT_OK) {
        printf("wrote %s: %" PRId64 " kernels, %.1f MB\n", path, list->count, pack->size * 1e-6);
    }
    free(pack);
    free(items);
    return status;
}

static rapt_status compile_all(work *w) {
    const options *o = w->o;
    if (o->list) {
        for (const wanted_kernel *k = w->list.kernels; k < w->list.kernels + w->list.count; k++) {
            printf("%-8s %s", k->recipe.arch, k->recipe.name);
            if (o->verbose) printf(" %s", k->recipe.sources[0]->name);
            for (int i = 0; o->verbose && i < k->recipe.option_count; i++) {
                printf(" %s", k->recipe.options[i]);
            }
            putchar('\n');
        }
        return RAPT_OK;
    }
    RAPT_TRY(check_means(w));
    puts("          arch     registers spilled  stack  shared    bytes seconds  kernel");
    parallel_on(o->jobs ? o->jobs : core_count(), w->list.count, 1, compile_range, w);
    if (w->failed) return rapt_fail(RAPT_COMPILE_ERROR, "stopped, with no pack written");
    if (o->strict && w->flawed) {
        return rapt_fail(RAPT_COMPILE_ERROR,
                         "%" PRId64 " of %" PRId64 " kernels spill registers, are slowed by the "
                         "assembler or have no report, which --strict forbids",
                         (int64_t)w->flawed, w->list.count);
    }
    return o->output ? write_pack(&w->list, w->requests, o->output) : RAPT_OK;
}

int compile_command(int argc, char **argv) {
    options o;
    work w = {.o = &o};
    char *common = common_cases();
    int result = EXIT_SUCCESS;
    if (options_read(argc, argv, FOR_COMPILE, common, &o) || (!o.help && find_kernels(&w))) {
        result = EXIT_USAGE;
    } else if (o.help) {
        options_print_help(FOR_COMPILE, introduction);
    } else if (compile_all(&w) != RAPT_OK) {
        result = EXIT_FAILURE;
    }
    if (result != EXIT_SUCCESS) fprintf(stderr, "rapt compile: %s\n", rapt_last_error());
    kernel_list_free(&w.list);
    free(w.requests);
    options_free(&o);
    free(common);
    return result;
}
