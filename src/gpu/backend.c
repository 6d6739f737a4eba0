/* The GPU back end: a plan selects kernels and loads them, and a run launches them. */
#include "core/function/functions.h"
#include "core/validate.h"
#include "gpu/base/architectures.h"
#include "gpu/jit/kernels.h"
#include "gpu/jit/packs.h"
#include "gpu/selection.h"
#include "gpu/side/passes.h"
#include "gpu/side/prefix.h"
#include "gpu/side/tile_map.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct gpu_plan {
    rapt_card *card;
    rapt_selection selection;
} gpu_plan;

static rapt_status open_card(rapt_device device, int index, rapt_card **card) {
    RAPT_TRY(rapt_card_find(device, index, card));
    RAPT_TRY(rapt_target_check(&(*card)->target));
    return rapt_packs_prepare();
}

static bool all_in_packs(const rapt_card *card, const rapt_build *build,
                         const rapt_variant *const *variants, int count) {
    for (int i = 0; i < count; i++) {
        rapt_recipe recipe;
        if (rapt_recipe_make(variants[i], build->target.device, build->arch, &recipe) != RAPT_OK ||
            !rapt_packs_have(recipe.key, card->driver_major)) {
            return false;
        }
    }
    return true;
}

/* Takes the first build whose kernels are all in the packs, or else the one to compile. */
static rapt_status select_build(const rapt_plan *plan, rapt_settings *settings, gpu_plan *state,
                                rapt_build *chosen) {
    rapt_build builds[RAPT_MAX_BUILDS];
    int build_count = rapt_builds_for(&state->card->target, builds);
    rapt_selection *selection = &state->selection;
    for (int i = 0; build_count > 1 && i < build_count; i++) {
        rapt_settings tried = *settings;
        if (rapt_select(&builds[i].target, &plan->problem, plan->pass, &tried, selection)) continue;
        const rapt_variant *variants[RAPT_MAX_SELECTED];
        if (all_in_packs(state->card, &builds[i], variants,
                         rapt_selection_variants(selection, variants))) {
            *settings = tried;
            *chosen = builds[i];
            return RAPT_OK;
        }
    }
    *chosen = *rapt_compilable_build(builds, build_count);
    return rapt_select(&chosen->target, &plan->problem, plan->pass, settings, selection);
}

static rapt_status load_on(rapt_card *card, const char *arch, const rapt_variant *const *variants,
                           int count, const rapt_kernel **kernels) {
    rapt_visit visit;
    RAPT_TRY(card->driver->enter(card, NULL, &visit));
    rapt_status status = rapt_kernels_load(card, arch, variants, count, kernels);
    card->driver->leave(&visit);
    return status;
}

/* Returns the kernels that are left. */
static const rapt_kernel **fill_slots(rapt_choice *choice, const rapt_kernel **kernels) {
    for (int i = 0; i < RAPT_MAX_KERNELS; i++) {
        if (choice->variants[i].source) choice->kernels[i] = *kernels++;
    }
    return kernels;
}

static rapt_status fill_plan(rapt_plan *plan, rapt_settings *settings, gpu_plan *state) {
    rapt_selection *selection = &state->selection;
    rapt_build build;
    RAPT_TRY(open_card(plan->problem.device, plan->problem.device_index, &state->card));
    RAPT_TRY(select_build(plan, settings, state, &build));
    rapt_selection_names(selection, plan->kernels, sizeof plan->kernels);
    /* Core checks this too, but a mistyped setting should not cost a compilation. */
    RAPT_TRY(rapt_settings_all_taken(settings, plan->kernels));

    const rapt_variant *variants[RAPT_MAX_SELECTED];
    const rapt_kernel *kernels[RAPT_MAX_SELECTED];
    int count = rapt_selection_variants(selection, variants);
    RAPT_TRY(load_on(state->card, build.arch, variants, count, kernels));
    rapt_choice *choices[] = {RAPT_CHOICES(selection)};
    const rapt_kernel **left = kernels;
    for (int i = 0; i < RAPT_CHOICE_COUNT; i++) left = fill_slots(choices[i], left);
    plan->workspace = selection->workspace;
    plan->mask_memo = rapt_tile_map_memo(&selection->main, &plan->problem);
    return RAPT_OK;
}

static rapt_status create_plan(rapt_plan *plan, rapt_settings *settings) {
    gpu_plan *state = plan->state = calloc(1, sizeof *state);
    if (!state) return rapt_fail(RAPT_OUT_OF_MEMORY, "no memory for a plan");
    char message[RAPT_MESSAGE_BYTES];
    rapt_message_save(message);
    rapt_status status = fill_plan(plan, settings, state);
    if (status == RAPT_NO_COMPILER && rapt_selection_is_optional(&state->selection, settings)) {
        rapt_log_event("no pack holds %s, so slower kernels are used", plan->kernels);
        settings->fell_back = true;
        status = fill_plan(plan, settings, state);
    }
    if (status != RAPT_OK) free(state);
    return rapt_message_restore(message, status);
}

/* Kernels stay loaded: a captured graph may still launch them. */
static void destroy_plan(rapt_plan *plan) {
    free(plan->state);
}

static rapt_status check_layout(const rapt_family *family, const rapt_choice *choice,
                                const rapt_problem *problem) {
    const char *misfit = family->misfit ? family->misfit(choice, problem) : NULL;
    RAPT_REQUIRE(
        !misfit,
        "the plan's %s kernels cannot take this layout: %s; plan with this layout, or with "
        "RAPT_ANY_LAYOUT",
        family->name, misfit);
    return RAPT_OK;
}

static void *space_at(const rapt_selection *s, const rapt_context *context, size_t offset) {
    return s->workspace ? (char *)context->workspace + offset : NULL;
}

/* Whether this run reads a shared prefix once. If so, `split` has its sub-problems. */
static bool shares_prefix(const rapt_selection *s, const rapt_problem *problem,
                          const rapt_context *context, rapt_prefix_split *split) {
    const rapt_family *family = s->prefix_family;
    return family &&
           rapt_prefix_cut(&s->prefix_passes, problem, family == &rapt_hopper_family,
                           space_at(s, context, s->prefix_passes_offset), split) &&
           !(family->misfit && family->misfit(&s->prefix, &split->prefix));
}

static rapt_status run_prefix(const rapt_selection *s, rapt_prefix_split *split,
                              const rapt_context *context, int64_t reserved_sms) {
    split->prefix.reserved_sms = reserved_sms;
    RAPT_TRY(rapt_prefix_before(&s->prefix_passes, split, context->stream));
    return s->prefix_family->run(&s->prefix, &split->prefix, space_at(s, context, s->prefix_offset),
                                 context->stream);
}

static rapt_status run(const rapt_plan *plan, const rapt_problem *problem,
                       const rapt_context *context) {
    const gpu_plan *state = plan->state;
    const rapt_selection *s = &state->selection;
    size_t memo = problem->mask_memo ? rapt_tile_map_memo(&s->main, problem) : 0;
    RAPT_REQUIRE((size_t)problem->mask_memo_size >= memo,
                 "mask_memo_size is %zu, but these masks need %zu bytes",
                 (size_t)problem->mask_memo_size, memo);
    void *main_space = space_at(s, context, 0), *side_space = space_at(s, context, s->side_offset);
    if (problem->d_captured) rapt_side_bind_sums(&s->side, side_space, problem->functions);
    rapt_problem seen = rapt_side_family_problem(&s->side, problem, side_space), rest;
    seen.splits = s->splits;
    bool has_main = rapt_side_needs_family(problem);
    rapt_prefix_split split;
    bool shares = shares_prefix(s, &seen, context, &split);
    if (shares) seen = split.own;
    bool has_rest =
        has_main && s->rest_family && s->family->leaves(&s->main, &seen, main_space, &rest);
    rest.mask_memo = NULL; /* its map leaves out the sequences that the first family took */
    if (has_main) RAPT_TRY(check_layout(s->family, &s->main, &seen));
    if (has_rest) RAPT_TRY(check_layout(s->rest_family, &s->rest, &rest));

    rapt_visit visit;
    void *stream = context->stream;
    RAPT_TRY(state->card->driver->enter(state->card, stream, &visit));
    /* Persistent kernels launch a block for each multiprocessor that the context has. */
    rest.reserved_sms = seen.reserved_sms += visit.withheld_processors;
    bool fills = has_main && s->family->fills && s->family->fills(&s->main, &seen);
    rapt_status status = rapt_side_before(&s->side, problem, fills, side_space, stream);
    if (!status && shares) status = run_prefix(s, &split, context, seen.reserved_sms);
    if (!status && has_main) status = s->family->run(&s->main, &seen, main_space, stream);
    if (!status && has_rest) {
        status = s->rest_family->run(&s->rest, &rest, space_at(s, context, s->rest_offset), stream);
    }
    if (!status && shares) status = rapt_prefix_after(&s->prefix_passes, &split, stream);
    if (!status) status = rapt_side_after(&s->side, problem, side_space, stream);
    state->card->driver->leave(&visit);
    return status;
}

typedef void variant_maker(const rapt_target *target, rapt_variant *variant);

/* For a call that has no plan: the card keeps its one kernel in `kept`. */
static rapt_status load_kept(rapt_card *card, variant_maker *make,
                             _Atomic(const rapt_kernel *) *kept) {
    rapt_build builds[RAPT_MAX_BUILDS];
    int build_count = rapt_builds_for(&card->target, builds);
    for (int i = 0;; i++) {
        const rapt_build *build =
            i < build_count ? &builds[i] : rapt_compilable_build(builds, build_count);
        rapt_variant variant = {0};
        const rapt_variant *variants[] = {&variant};
        make(&build->target, &variant);
        if (i < build_count && !all_in_packs(card, build, variants, 1)) continue;
        const rapt_kernel *kernel;
        RAPT_TRY(load_on(card, build->arch, variants, 1, &kernel));
        *kept = kernel;
        return RAPT_OK;
    }
}

static rapt_status enter_with(rapt_card *card, variant_maker *make,
                              _Atomic(const rapt_kernel *) *kept, void *stream, rapt_visit *visit) {
    if (!*kept) {
        char message[RAPT_MESSAGE_BYTES];
        rapt_message_save(message);
        RAPT_TRY(rapt_message_restore(message, load_kept(card, make, kept)));
    }
    return card->driver->enter(card, stream, visit);
}

static rapt_status merge(const rapt_merge_problem *problem, const rapt_context *context) {
    rapt_card *card;
    rapt_visit visit;
    RAPT_TRY(open_card(problem->device, problem->device_index, &card));
    RAPT_TRY(enter_with(card, rapt_merge_variant, &card->merge_kernel, context->stream, &visit));
    rapt_status status = rapt_merge_launch(card->merge_kernel, problem, context->stream);
    card->driver->leave(&visit);
    return status;
}

static rapt_status store(const rapt_store_problem *problem, const rapt_context *context) {
    rapt_card *card;
    rapt_visit visit;
    RAPT_TRY(open_card(problem->device, problem->device_index, &card));
    RAPT_TRY(enter_with(card, rapt_store_variant, &card->store_kernel, context->stream, &visit));
    rapt_status status = rapt_store_launch(card->store_kernel, problem, context->stream);
    card->driver->leave(&visit);
    return status;
}

static rapt_status count_devices(rapt_device device, int32_t *count) {
    return rapt_driver_of(device)->count(count);
}

/* Those that take the plainest problem there is: one bf16 query. */
static void list_families(const rapt_target *target, char *names, size_t size) {
    const rapt_tensor tensor = rapt_dense(NULL, RAPT_BF16, 128, 1, 128);
    const rapt_problem given = {.struct_size = sizeof given,
                                .device = target->device,
                                .batch = 1,
                                .len_q = 1,
                                .len_k = 128,
                                .heads_q = 1,
                                .dim_qk = 128,
                                .q = tensor,
                                .k = tensor,
                                .v = tensor,
                                .out = tensor};
    rapt_problem plain;
    if (rapt_target_check(target) ||
        rapt_problem_read(&given, RAPT_FORWARD, RAPT_PLANNING, &plain)) {
        return;
    }
    for (const rapt_family *const *family = rapt_families; *family; family++) {
        char reason[RAPT_REASON_BYTES];
        if (!rapt_family_refuses(*family, target, &plain, RAPT_FORWARD, reason)) {
            rapt_append(names, size, ",", (*family)->name);
        }
    }
}

static rapt_status describe(rapt_device device, int32_t index, rapt_device_info *info) {
    rapt_card *card;
    RAPT_TRY(rapt_card_find(device, index, &card));
    snprintf(info->name, sizeof info->name, "%s", card->name);
    snprintf(info->arch, sizeof info->arch, "%s", card->target.arch);
    info->processors = card->target.processors;
    info->memory_bytes = card->memory_bytes;
    char message[RAPT_MESSAGE_BYTES];
    rapt_message_save(message);
    list_families(&card->target, info->families, sizeof info->families);
    const char *version, *path;
    if (rapt_compiler_of(device)->find(&version, &path) == RAPT_OK) {
        snprintf(info->compiler, sizeof info->compiler, "%s at %s", version, path);
    } else {
        snprintf(info->compiler, sizeof info->compiler, "none: %s", rapt_last_error());
    }
    return rapt_message_restore(message, RAPT_OK);
}

const rapt_backend rapt_gpu_backend = {create_plan, destroy_plan,  run,     merge,
                                       store,       count_devices, describe};
