#include "gpu/selection.h"

#include "gpu/side/passes.h"
#include "gpu/side/prefix.h"
#include "gpu/tuning/tuning.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

const rapt_family *const rapt_families[] = {
    &rapt_latent_family,   &rapt_brief_family,     &rapt_lists_family,
    &rapt_decode_family,   &rapt_wide_family,      &rapt_hopper_family,
    &rapt_portable_family, &rapt_blackwell_family, NULL};

/* What runs the pass for a family, or null. */
static const rapt_family *runner(const rapt_family *family, rapt_pass pass) {
    return rapt_is_tangent(pass) ? family->tangents : family;
}

rapt_features rapt_family_features(const rapt_family *family, const rapt_target *target,
                                   rapt_pass pass) {
    family = runner(family, pass);
    rapt_features own = family ? family->takes(target, pass) : 0;
    return own ? own | rapt_side_takes(own, pass) : 0;
}

bool rapt_family_refuses(const rapt_family *family, const rapt_target *target,
                         const rapt_problem *problem, rapt_pass pass,
                         char reason[RAPT_REASON_BYTES]) {
    rapt_features listed = rapt_family_features(family, target, pass);
    if (!listed) {
        snprintf(reason, RAPT_REASON_BYTES, "it has no %s%s pass on %s",
                 rapt_is_backward(pass) ? "backward" : "forward",
                 rapt_is_tangent(pass) ? " tangent" : "", target->arch);
        return true;
    }
    if (rapt_list_refuses(listed, problem, reason)) return true;
    family = runner(family, pass);
    const char *refusal = family->refusal ? family->refusal(target, problem, pass) : NULL;
    if (refusal) snprintf(reason, RAPT_REASON_BYTES, "%s", refusal);
    return refusal != NULL;
}

static rapt_status check_dims(const rapt_problem *p, rapt_pass pass) {
    int widest = rapt_is_tangent(pass) ? RAPT_MAX_GPU_DIM : RAPT_MAX_LATENT_DIM;
    bool qk_fits = p->dim_qk <= widest;
    if (qk_fits && p->dim_v <= RAPT_MAX_GPU_DIM) return RAPT_OK;
    return rapt_fail(RAPT_UNSUPPORTED, "%s is %" PRId64 ", but on a GPU it must be at most %d",
                     qk_fits ? "dim_v" : "dim_qk", qk_fits ? p->dim_v : p->dim_qk,
                     qk_fits ? RAPT_MAX_GPU_DIM : widest);
}

static rapt_status named_family(const rapt_choice *choice, const rapt_problem *problem,
                                const char *name, const rapt_family **found) {
    RAPT_TRY(rapt_family_check(name));
    const rapt_family *const *family = rapt_families;
    while (strcmp((*family)->name, name) != 0) family++;
    char refusal[RAPT_REASON_BYTES];
    *found = runner(*family, choice->pass);
    if (!rapt_family_refuses(*family, &choice->target, problem, choice->pass, refusal))
        return RAPT_OK;
    return rapt_fail(RAPT_UNSUPPORTED, "kernels sets family=%s, which cannot run this on %s: %s",
                     name, choice->target.arch, refusal);
}

/* The first that can run the problem and does not defer, or else the last that can. Optional
 * families count only if the caller's settings are given. */
static rapt_status best_family(const rapt_family *const *candidates, const rapt_choice *choice,
                               const rapt_problem *problem, const rapt_settings *optional,
                               const rapt_family **found) {
    char reasons[1024] = "";
    for (const rapt_family *const *at = candidates; *at; at++) {
        const rapt_family *family = *at;
        if (family->unproven) continue;
        if (family->optional && (!optional || (optional->packed && !family->few_variants)))
            continue;
        char refusal[RAPT_REASON_BYTES];
        if (rapt_family_refuses(family, &choice->target, problem, choice->pass, refusal)) {
            rapt_append(reasons, sizeof reasons, "; ", family->name);
            rapt_append(reasons, sizeof reasons, ": ", refusal);
            continue;
        }
        *found = family = runner(family, choice->pass);
        if (!family->defers || !family->defers(&choice->target, problem, choice->pass)) break;
    }
    if (*found) return RAPT_OK;
    return rapt_fail(RAPT_UNSUPPORTED, "no kernel family can run this on %s (%s)",
                     choice->target.arch, reasons);
}

static rapt_status check_shared_memory(const rapt_selection *selection) {
    const rapt_target *target = &selection->main.target;
    const rapt_variant *variants[RAPT_MAX_SELECTED];
    int count = rapt_selection_variants(selection, variants);
    for (int i = 0; i < count; i++) {
        if (variants[i]->shared_bytes <= target->shared_bytes) continue;
        return rapt_fail(RAPT_UNSUPPORTED, "%s needs %d bytes of shared memory, but %s has %d",
                         variants[i]->name, variants[i]->shared_bytes, target->arch,
                         target->shared_bytes);
    }
    return RAPT_OK;
}

static rapt_status select_rest(const rapt_problem *problem, rapt_selection *s) {
    rapt_problem rest;
    if (!s->family->leaves || !s->family->leaves(&s->main, problem, NULL, &rest)) return RAPT_OK;
    const rapt_family *const *own = rapt_families;
    while (*own != s->family) own++;
    RAPT_TRY(best_family(own + 1, &s->rest, &rest, NULL, &s->rest_family));
    /* A family that is named leaves nothing in its turn. */
    rapt_settings named = {0};
    snprintf(named.family, sizeof named.family, "%s", s->rest_family->name);
    return s->rest_family->choose(&rest, &named, &s->rest);
}

/* The decode family packs any group of heads into small tiles, and Hopper's is faster on full ones.
 * A family that was named runs the prefix too. */
static rapt_status select_prefix(const rapt_problem *prefix, bool named, rapt_selection *s) {
    const rapt_family *order[] = {named ? s->family : NULL,
                                  rapt_prefix_fills_wide_tiles(prefix) ? &rapt_hopper_family : NULL,
                                  &rapt_decode_family, &rapt_portable_family};
    for (size_t i = 0; i < sizeof order / sizeof(const rapt_family *); i++) {
        char refusal[RAPT_REASON_BYTES];
        if (!order[i] ||
            rapt_family_refuses(order[i], &s->prefix.target, prefix, RAPT_FORWARD, refusal))
            continue;
        s->prefix_family = order[i];
        return order[i]->choose(prefix, &(rapt_settings){0}, &s->prefix);
    }
    return rapt_fail(RAPT_UNSUPPORTED, "no kernel family can run shared_prefix here on %s",
                     s->prefix.target.arch);
}

/* Numbers that name no family are meant for the usual ones. */
static bool takes_optional(rapt_settings *settings) {
    return !settings->fell_back && settings->count == (rapt_setting(settings, "tuned", -1) != -1);
}

static rapt_status select_with(const rapt_target *target, const rapt_problem *problem,
                               rapt_pass pass, rapt_settings *settings, rapt_selection *s) {
    memset(s, 0, sizeof *s);
    s->splits = problem->splits;
    rapt_choice *choices[] = {RAPT_CHOICES(s)};
    for (int i = 0; i < RAPT_CHOICE_COUNT; i++) {
        choices[i]->target = *target;
        choices[i]->pass = pass;
    }
    rapt_side_choose(problem, &s->side);

    rapt_problem seen = rapt_side_family_problem(&s->side, problem, NULL);
    rapt_prefix_split split;
    bool shares = rapt_prefix_may_share(&seen);
    if (shares) {
        rapt_prefix_choose(&seen, &s->prefix_passes, &split);
        seen = split.own;
    }
    RAPT_TRY(settings->family[0]
                 ? named_family(&s->main, &seen, settings->family, &s->family)
                 : best_family(rapt_families, &s->main, &seen,
                               takes_optional(settings) ? settings : NULL, &s->family));
    /* Sizes are upper bounds, so a plan with no work for the family never has any. */
    if (rapt_side_needs_family(problem)) {
        RAPT_TRY(s->family->choose(&seen, settings, &s->main));
        RAPT_TRY(select_rest(&seen, s));
        if (shares) RAPT_TRY(select_prefix(&split.prefix, settings->family[0], s));
    } else {
        for (int i = 0; i < settings->count; i++) settings->numbers[i].taken = true;
    }
    rapt_reserve(&s->workspace, s->main.workspace);
    s->rest_offset = rapt_reserve(&s->workspace, s->rest.workspace);
    s->prefix_offset = rapt_reserve(&s->workspace, s->prefix.workspace);
    s->prefix_passes_offset = rapt_reserve(&s->workspace, s->prefix_passes.workspace);
    s->side_offset = rapt_reserve(&s->workspace, s->side.workspace);
    return check_shared_memory(s);
}

/* An entry gives way to the caller's own numbers. Invariant mode takes none: entries depend on
 * batch and lengths, and a tiling decides the order of a row's sums. No class has functions. */
static bool may_be_tuned(const rapt_problem *problem, rapt_settings *settings) {
    int tuned = rapt_setting(settings, "tuned", -1);
    return tuned && settings->count == (tuned != -1) && !(problem->flags & RAPT_INVARIANT) &&
           !problem->functions;
}

/* A class is wide, so its settings may not suit every problem in it, or a relative's card. */
static bool select_tuned(const rapt_target *target, const rapt_problem *problem, rapt_pass pass,
                         const rapt_tuning_entry *entry, const char *family, rapt_selection *s) {
    rapt_settings settings = entry->settings;
    if (family[0] && !settings.family[0]) memcpy(settings.family, family, sizeof settings.family);
    if (family[0] && strcmp(family, settings.family) != 0) return false;
    for (int i = 0; i < settings.count; i++) settings.numbers[i].taken = false;
    rapt_setting(&settings, "tuned", 0);
    if (select_with(target, problem, pass, &settings, s) == RAPT_OK &&
        rapt_settings_all_taken(&settings, s->family->name) == RAPT_OK) {
        return true;
    }
    rapt_log_event("a tuning entry for %s was not used: %s", entry->arch, rapt_last_error());
    return false;
}

static rapt_status select_best(const rapt_target *target, const rapt_problem *problem,
                               rapt_pass pass, rapt_settings *settings, rapt_selection *s) {
    const rapt_tuning_entry *entry = NULL;
    if (!rapt_is_tangent(pass) && may_be_tuned(problem, settings))
        RAPT_TRY(rapt_tuning_find(target, problem, pass, &entry));
    if (entry && select_tuned(target, problem, pass, entry, settings->family, s)) return RAPT_OK;
    return select_with(target, problem, pass, settings, s);
}

rapt_status rapt_select(const rapt_target *target, const rapt_problem *problem, rapt_pass pass,
                        rapt_settings *settings, rapt_selection *s) {
    RAPT_TRY(check_dims(problem, pass));
    const rapt_settings untaken = *settings;
    RAPT_TRY(select_best(target, problem, pass, settings, s));
    /* In invariant mode the parts decide a row's bits, so they cannot depend on the batch. */
    if (problem->splits <= 1 || s->main.workspace <= RAPT_MAX_SPLIT_BYTES ||
        problem->flags & RAPT_INVARIANT) {
        return RAPT_OK;
    }
    rapt_log_event("splits=%" PRId64 " would need %zu MiB of workspace, so Rapt chooses the parts",
                   problem->splits, s->main.workspace >> 20);
    rapt_problem unsplit = *problem;
    unsplit.splits = 0;
    *settings = untaken;
    return select_best(target, &unsplit, pass, settings, s);
}

bool rapt_selection_is_optional(const rapt_selection *selection, const rapt_settings *settings) {
    return selection->family && selection->family->optional && !settings->family[0];
}

int rapt_selection_variants(const rapt_selection *selection,
                            const rapt_variant *variants[RAPT_MAX_SELECTED]) {
    const rapt_choice *choices[] = {RAPT_CHOICES(selection)};
    int count = 0;
    for (int i = 0; i < RAPT_MAX_SELECTED; i++) {
        const rapt_variant *variant =
            &choices[i / RAPT_MAX_KERNELS]->variants[i % RAPT_MAX_KERNELS];
        if (variant->source) variants[count++] = variant;
    }
    return count;
}

void rapt_selection_names(const rapt_selection *selection, char *names, size_t size) {
    const rapt_variant *variants[RAPT_MAX_SELECTED];
    int count = rapt_selection_variants(selection, variants);
    names[0] = '\0';
    for (int i = 0; i < count; i++) rapt_append(names, size, " ", variants[i]->name);
}
