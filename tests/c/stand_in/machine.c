#include "machine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

stand_in_state stand_in = {.cards = {"sm_90"}, .driver_major = 13};

static stand_in_context primaries[STAND_IN_CARDS] = {{.card = 0}, {.card = 1}, {.card = 2}};
static _Thread_local stand_in_context *current;
static _Thread_local stand_in_launch last_launch;

const stand_in_launch *stand_in_last_launch(void) {
    return &last_launch;
}

int stand_in_current_card(void) {
    return current ? current->card : STAND_IN_NO_CARD;
}

void stand_in_set_current_card(int card) {
    current = card == STAND_IN_NO_CARD ? NULL : &primaries[card];
}

stand_in_context *stand_in_current_context(void) {
    return current;
}

void stand_in_set_current_context(stand_in_context *context) {
    current = context;
}

stand_in_context *stand_in_primary_context(int card) {
    return &primaries[card];
}

void broken_rule(const char *call, const char *rule) {
    fprintf(stderr, "stand-in driver: %s needs %s\n", call, rule);
    abort();
}

bool is_failing(const char *call) {
    return stand_in.failing_call && strcmp(stand_in.failing_call, call) == 0;
}

int card_count(void) {
    int count = 0;
    while (stand_in.cards[count]) count++;
    return count;
}

const char *card_name(int card) {
    INSIST(card >= 0 && card < card_count());
    return stand_in.cards[card];
}

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

int card_shared_bytes(int card) {
    const char *name = card_name(card);
    if (starts_with(name, "gfx")) return starts_with(name, "gfx950") ? 163840 : 65536;
    if (starts_with(name, "sm_80")) return 166912;
    return starts_with(name, "sm_90") || starts_with(name, "sm_10") ? 232448 : 101376;
}

static bool can_run(const char *card, const char *arch) {
    if (strstr(arch, "-generic")) return strncmp(card, arch, strlen("gfx11")) == 0;
    if (starts_with(arch, "gfx")) return starts_with(card, arch);
    char *suffix;
    long built = strtol(arch + strlen("sm_"), &suffix, 10);
    long own = strtol(card + strlen("sm_"), NULL, 10);
    return *suffix || built == 87 || own == 87 ? built == own
                                               : built / 10 == own / 10 && built <= own;
}

module *module_load(const void *code) {
    module *m = calloc(1, sizeof *m);
    INSIST(m && code);
    m->card = stand_in_current_card();
    read_code(code, m);
    INSIST(can_run(card_name(m->card), m->arch));
    stand_in.loads++;
    return m;
}

void module_unload(module *m) {
    INSIST(m->card == stand_in_current_card());
    stand_in.unloads++;
    free(m);
}

void record_launch(const module *m, stand_in_launch launch, const void *argument, size_t size) {
    INSIST(m->card == stand_in_current_card());
    INSIST(launch.blocks >= 1 && launch.blocks <= INT32_MAX);
    INSIST(launch.threads >= 32 && launch.threads <= 1024 && launch.threads % 32 == 0);
    INSIST(!m->threads || launch.threads == m->threads);
    INSIST(launch.shared_bytes <= m->allowed_shared_bytes);
    /* A driver copies the whole argument, so a sanitizer sees one that is too short. */
    static _Thread_local volatile char copy[4096];
    INSIST(argument && size && size <= sizeof copy);
    for (size_t i = 0; i < size; i++) copy[i] = ((const char *)argument)[i];

    launch.card = m->card;
    launch.context = current;
    memcpy(launch.arch, m->arch, sizeof launch.arch);
    memcpy(launch.argument, argument,
           size < sizeof launch.argument ? size : sizeof launch.argument);
    last_launch = launch;
    stand_in.launches++;
}
