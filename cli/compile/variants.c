/* Finds kernels by asking the families what they would choose, so a pack holds what plans want. */
#include "compile/compile.h"

#include "cases/support.h"
#include "core/function/list.h"
#include "core/validate.h"
#include "gpu/selection.h"
#include "gpu/side/passes.h"

#include <stdlib.h>
#include <string.h>

#define MOST_PROCESSORS 320
#define MOST_DECODED_QUERIES 16

typedef struct named_keys {
    const char *name, *keys;
} named_keys;

static const char *const common_types[] = {"bf16", "fp16"};
static const int common_dims[] = {64, 128, 256};
static const int common_groups[] = {1, 2, 3, 4, 8, 16, 32};
static const named_keys common_masks[] = {
    {"full", ""},
    {"causal", "causal"},
    {"window", "causal window=127"},
    {"band", "window=2047 window_right=2047"},
    {"chunk", "causal chunk=1024"},
};
static const named_keys common_layouts[] = {
    {"dense", ""},
    {"packed", "lens=1024"},
    {"padded", "lengths_k=1024 starts_k=0"},
    {"appended", "append=1"},
    {"paged16", "page=16 lengths_k=1024"},
    {"paged256", "page=256 lengths_k=1024 lens_q=1024"},
};

/* What SCOPE_KIND adds to a case without pages, and to one with them. */
static const char *const kind_layouts[2][4] = {
    {"", "lens=1024", "lengths_k=1000", "starts_k=1"},
    {"", "page=256 lengths_k=1000", "lens_q=1024 lengths_k=1000", "page=1"}};
/* A bias that is shared by the queries may be loaded in another way. */
static const char *const kind_biases[] = {"", "bias=Bx1x1xK"};
static const int kind_groups[] = {1, 3, 32};

static const int swept_batches[] = {1, 16, 256};
static const int swept_queries[] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 32768};
static const int swept_keys[] = {0 /* as many as queries */, 128, 2048, 65536};

/* Takes the next digit of a mixed-radix number, to walk through every combination. */
#define PICK(array, number) (array)[next_digit(&(number), LENGTH_OF(array))]

static int64_t next_digit(int64_t *number, int64_t radix) {
    int64_t digit = *number % radix;
    *number /= radix;
    return digit;
}

char *common_cases(void) {
    enum { ROW_BYTES = 200 };
    int64_t rows = LENGTH_OF(common_types) * LENGTH_OF(common_dims) * LENGTH_OF(common_groups) *
                   LENGTH_OF(common_masks) * LENGTH_OF(common_layouts);
    char *text = allocate(rows + 1, ROW_BYTES);
    char *end = stpcpy(text, "name\tgroup\tdtype\theads_q\theads_kv\tdim_qk\textra\n");
    for (int64_t row = 0; row < rows; row++) {
        int64_t rest = row;
        int group = PICK(common_groups, rest);
        named_keys layout = PICK(common_layouts, rest), mask = PICK(common_masks, rest);
        int dim = PICK(common_dims, rest);
        const char *type = PICK(common_types, rest);
        end +=
            snprintf(end, ROW_BYTES, "%s-d%d-%s-%s-g%d\tcommon\t%s\t%d\t4\t%d\t%s %s\n", type, dim,
                     mask.name, layout.name, group, type, 4 * group, dim, mask.keys, layout.keys);
    }
    return text;
}

static rapt_digest identity_of(const rapt_build *build, const rapt_variant *variant) {
    rapt_digest identity = {0};
    rapt_digest_add_text(&identity, build->arch);
    rapt_digest_add_text(&identity, variant->source);
    if (variant->generated) rapt_digest_add_text(&identity, variant->generated);
    for (int i = 0; i < smaller(variant->define_count, RAPT_MAX_DEFINES); i++) {
        rapt_digest_add_text(&identity, variant->defines[i].name);
        rapt_digest_add(&identity, &variant->defines[i].value, sizeof(int));
    }
    return identity;
}

static rapt_status want(kernel_list *list, const rapt_build *build, const rapt_variant *variant) {
    rapt_digest identity = identity_of(build, variant);
    for (int64_t i = list->count; i--;) {
        if (!memcmp(&list->kernels[i].identity, &identity, sizeof identity)) return RAPT_OK;
    }
    if (list->count == list->capacity) {
        list->capacity = 2 * list->capacity + 64;
        list->kernels = reallocate(list->kernels, list->capacity, sizeof *list->kernels);
    }
    wanted_kernel *kernel = &list->kernels[list->count];
    RAPT_TRY(rapt_recipe_make(variant, build->target.device, build->arch, &kernel->recipe));
    kernel->binary = (rapt_binary){0};
    if (variant->generated) kernel->recipe.generated = copy_text(variant->generated);
    kernel->identity = identity;
    kernel->shared_bytes = variant->shared_bytes;
    list->count++;
    return RAPT_OK;
}

static rapt_status want_problem(kernel_list *list, const rapt_build *build,
                                const rapt_problem *problem, rapt_pass pass,
                                rapt_settings settings) {
    rapt_selection selection;
    const rapt_variant *variants[RAPT_MAX_SELECTED];
    rapt_status status = rapt_select(&build->target, problem, pass, &settings, &selection);
    if (list->passes_over && status == RAPT_UNSUPPORTED) {
        list->refused++;
        return RAPT_OK;
    }
    RAPT_TRY(status);
    list->taken += list->passes_over;
    int count = rapt_selection_variants(&selection, variants);
    RAPT_TRY(rapt_settings_all_taken(&settings, count ? variants[0]->name : "it"));
    for (int i = 0; i < count; i++) RAPT_TRY(want(list, build, variants[i]));
    return RAPT_OK;
}

/* A choice may depend on the number of processors, which differs between an architecture's cards
 * and their partitions, and so may whether the settings suit. A sweep of sizes reaches the same
 * choices without this. */
static rapt_status want_every_card(kernel_list *list, const rapt_build *build,
                                   const rapt_problem *problem, rapt_pass pass,
                                   rapt_settings settings) {
    rapt_build card = *build;
    bool suits_some = false;
    for (card.target.processors = 1; card.target.processors <= MOST_PROCESSORS;
         card.target.processors++) {
        rapt_status status = want_problem(list, &card, problem, pass, settings);
        if (status != RAPT_UNSUPPORTED) RAPT_TRY(status);
        suits_some |= status == RAPT_OK;
    }
    return suits_some ? RAPT_OK : RAPT_UNSUPPORTED;
}

static int64_t resize(rapt_sequences *sequences, int64_t batch, int64_t length) {
    if (sequences->max_length) sequences->max_length = length;
    return sequences->offsets ? batch * length : length;
}

/* Strides stay as they are: a choice depends only on their kind. */
static rapt_status want_every_size(kernel_list *list, const rapt_build *build, rapt_problem p,
                                   rapt_pass pass, rapt_settings settings, int least_queries,
                                   int most_queries) {
    int64_t sizes = LENGTH_OF(swept_batches) * LENGTH_OF(swept_queries) * LENGTH_OF(swept_keys);
    for (int64_t size = 0; size < sizes; size++) {
        int64_t rest = size;
        p.batch = PICK(swept_batches, rest);
        int queries = PICK(swept_queries, rest), keys = PICK(swept_keys, rest);
        if (queries < least_queries || queries > most_queries) continue;
        p.len_q = resize(&p.queries, p.batch, queries);
        p.len_k = resize(&p.keys, p.batch, keys ? keys : queries);
        RAPT_TRY(want_problem(list, build, &p, pass, settings));
        /* Without their longest length, many short sequences are a swarm. */
        rapt_problem padded = p;
        padded.queries.max_length = padded.keys.max_length = 0;
        if (rapt_is_swarm(&padded)) RAPT_TRY(want_problem(list, build, &padded, pass, settings));
    }
    return RAPT_OK;
}

static int64_t corner(const rapt_tuning_entry *entry, int column, int64_t high) {
    int64_t low = larger(entry->ranges[column].low, 1);
    int64_t count = high ? smaller(entry->ranges[column].high, larger(low, 4096)) : low;
    return smaller(count, RAPT_MAX_LENGTH);
}

/* An entry's class may lie between the swept sizes, so its corners are visited too. */
static rapt_status want_tuned_sizes(kernel_list *list, const rapt_build *build, rapt_problem p,
                                    rapt_pass pass, rapt_settings settings) {
    const rapt_tuning_table *table = &list->tuning;
    rapt_tuning_entry own = rapt_tuning_class(build->target.arch, &p, pass);
    p.heads_q /= p.heads_kv;
    p.heads_kv = 1;
    for (size_t i = 0; i < table->count; i++) {
        const rapt_tuning_entry *entry = &table->entries[i];
        bool applies = true;
        for (int c = 0; c <= RAPT_TUNE_GROUP; c++) {
            applies &= entry->ranges[c].low <= own.ranges[c].high &&
                       entry->ranges[c].high >= own.ranges[c].low;
        }
        for (int sides = 0; applies && sides < 8; sides++) {
            p.batch = divide_up(corner(entry, RAPT_TUNE_HEADS, sides & 1), p.heads_q);
            p.len_q = resize(&p.queries, p.batch, corner(entry, RAPT_TUNE_LEN_Q, sides & 2));
            p.len_k = resize(&p.keys, p.batch, corner(entry, RAPT_TUNE_LEN_K, sides & 4));
            if (larger(p.len_q, p.len_k) > RAPT_MAX_LENGTH) continue;
            RAPT_TRY(want_problem(list, build, &p, pass, settings));
        }
    }
    return RAPT_OK;
}

static bool is_kind(const request *r) {
    return r->scope == SCOPE_KIND || r->scope == SCOPE_GUESS;
}

static rapt_status want_scope(kernel_list *list, const rapt_build *build, const request *r,
                              rapt_problem problem, rapt_pass pass, bool decodes) {
    rapt_settings settings;
    RAPT_TRY(rapt_settings_parse(r->settings, &settings));
    if (r->scope == SCOPE_CASE) return want_every_card(list, build, &problem, pass, settings);
    if (!is_kind(r)) RAPT_TRY(want_problem(list, build, &problem, pass, settings));
    if (r->scope == SCOPE_KERNEL) return RAPT_OK;

    settings.packed = true;
    /* A kind of prefill brings no kernels for decoding, nor the other way round. */
    bool one_side = is_kind(r) && pass == RAPT_FORWARD && (decodes || !*r->settings);
    RAPT_TRY(want_every_size(list, build, problem, pass, settings,
                             one_side && !decodes ? MOST_DECODED_QUERIES + 1 : 0,
                             one_side && decodes ? MOST_DECODED_QUERIES : INT32_MAX));
    if ((one_side && decodes) || rapt_is_tangent(pass)) return RAPT_OK;
    return want_tuned_sizes(list, build, problem, pass, settings);
}

/* Gives each tensor a tangent that lies as it does. The bias and the sinks become constants. */
static void add_tangents(rapt_problem *p) {
    p->d_bias = p->d_sinks = (rapt_tensor){0};
    p->t_q = p->q;
    p->t_k = p->k;
    p->t_v = p->v;
    p->t_out = p->out;
    p->t_lse = p->lse.type ? p->lse : p->stats;
}

static rapt_status want_pass(kernel_list *list, const rapt_build *build, const request *r,
                             const attention_case *c, rapt_pass pass, bool decodes) {
    rapt_problem given, problem;
    RAPT_TRY(case_problem(c, build->target.device,
                          rapt_is_backward(pass) ? RAPT_BACKWARD : RAPT_FORWARD, &given));
    if (rapt_is_tangent(pass)) add_tangents(&given);
    RAPT_TRY(rapt_problem_read(&given, pass, RAPT_PLANNING, &problem));
    RAPT_TRY(rapt_functions_make(&problem));
    rapt_status status = want_scope(list, build, r, problem, pass, decodes);
    rapt_functions_free(&problem);
    return status;
}

static rapt_status want_case(kernel_list *list, const rapt_build *build, const request *r,
                             const char *more_keys) {
    case_list cases = {0};
    attention_case c;
    case_init(&c);
    rapt_status status = case_set(&cases, &c, "extra", r->keys);
    bool decodes = c.len_q == 1;
    if (!status) status = case_set(&cases, &c, "extra", more_keys);
    if (!status) status = case_list_add(&cases, &c);
    for (rapt_pass pass = RAPT_FORWARD; !status && pass <= RAPT_BACKWARD; pass++) {
        if (!(cases.cases->passes & BIT(pass))) continue;
        status = want_pass(list, build, r, cases.cases, pass, decodes);
        if (!status && cases.cases->tangents) {
            rapt_pass tangent = pass == RAPT_FORWARD ? RAPT_FORWARD_TANGENT : RAPT_BACKWARD_TANGENT;
            status = want_pass(list, build, r, cases.cases, tangent, decodes);
        }
        if (status) {
            rapt_fail(status, "%s (%s): %s", r->name, pass == RAPT_FORWARD ? "forward" : "backward",
                      rapt_last_error());
        }
    }
    case_list_free(&cases);
    return status;
}

/* Some of the combinations may be refused, such as packed keys with pages. */
static rapt_status want_kind(kernel_list *list, const rapt_build *build, const request *r) {
    const char *const *layouts = kind_layouts[strstr(r->keys, "page=") != NULL];
    int64_t count = LENGTH_OF(kind_groups) * LENGTH_OF(common_masks) * LENGTH_OF(*kind_layouts);
    if (strstr(r->keys, "bias=")) count *= LENGTH_OF(kind_biases);
    rapt_status outcome = RAPT_UNSUPPORTED;
    for (int64_t number = 0; number < count; number++) {
        char keys[200];
        int64_t rest = number;
        int group = PICK(kind_groups, rest);
        const char *mask = PICK(common_masks, rest).keys;
        const char *layout = layouts[next_digit(&rest, LENGTH_OF(*kind_layouts))];
        snprintf(keys, sizeof keys, "heads_kv=4 heads_q=%d %s %s %s", 4 * group, mask, layout,
                 kind_biases[rest]);
        rapt_status status = want_case(list, build, r, keys);
        if (outcome != RAPT_OK) outcome = status;
    }
    return outcome;
}

rapt_status want_request(kernel_list *list, const rapt_build *build, const request *r) {
    list->passes_over = r->scope == SCOPE_TAKEN;
    rapt_status status = is_kind(r) ? want_kind(list, build, r) : want_case(list, build, r, "");
    return r->scope >= SCOPE_GUESS ? RAPT_OK : status;
}

rapt_status want_merge_and_store(kernel_list *list, const rapt_build *build) {
    rapt_variant merge = {0}, store = {0};
    rapt_merge_variant(&build->target, &merge);
    rapt_store_variant(&build->target, &store);
    RAPT_TRY(want(list, build, &merge));
    return want(list, build, &store);
}

void kernel_list_free(kernel_list *list) {
    for (int64_t i = 0; i < list->count; i++) {
        rapt_binary_free(&list->kernels[i].binary);
        free((char *)list->kernels[i].recipe.generated);
    }
    free(list->kernels);
    rapt_tuning_free(&list->tuning);
    *list = (kernel_list){0};
}
