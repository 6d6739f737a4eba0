/* The settings to try. No list of them is kept here: a family shows its settings, and their present
 * values, by asking for them as it chooses, and it refuses the values that it cannot take. */
#include "tune/tune.h"

#include "gpu/selection.h"

#include <stdlib.h>
#include <string.h>

#define SMALL_VALUES 8
#define TILE_STEP 16
#define MOST_GROWTH 2

void settings_text(const rapt_settings *settings, char *text, size_t size) {
    snprintf(text, size, "%s%s", *settings->family ? "family=" : "", settings->family);
    for (int i = 0; i < settings->count; i++) {
        size_t used = strlen(text);
        snprintf(text + used, size - used, "%s%s=%d", used ? "," : "", settings->numbers[i].name,
                 settings->numbers[i].value);
    }
}

static int index_in(const rapt_settings *settings, const char *name) {
    int i = 0;
    while (i < settings->count && strcmp(settings->numbers[i].name, name) != 0) i++;
    return i;
}

static rapt_settings with(rapt_settings settings, const char *name, int value) {
    int i = index_in(&settings, name);
    if (i == RAPT_MAX_SETTINGS) return settings;
    settings.count += i == settings.count;
    snprintf(settings.numbers[i].name, RAPT_SETTING_NAME, "%s", name);
    settings.numbers[i].value = value;
    return settings;
}

rapt_settings search_baseline(const search *s) {
    rapt_settings settings = {0};
    memcpy(settings.family, s->fixed.family, sizeof settings.family);
    return with(settings, "tuned", 0);
}

static uint64_t mix(uint64_t print, const void *bytes, size_t size) {
    for (size_t i = 0; i < size; i++) print = random_bits(print, ((const uint8_t *)bytes)[i]);
    return print;
}

static rapt_status describe(const search *s, const rapt_settings *settings, candidate *c,
                            rapt_settings *asked) {
    static rapt_selection selection;
    rapt_settings given = with(*settings, "tuned", 0);
    given.asked = asked;
    RAPT_TRY(rapt_select(&s->target, &s->problem, s->pass, &given, &selection));
    RAPT_TRY(rapt_settings_all_taken(&given, selection.family->name));
    *c = (candidate){*settings, mix(0, selection.main.config, sizeof selection.main.config)};
    snprintf(c->settings.family, RAPT_SETTING_NAME, "%s", selection.family->name);
    const rapt_variant *variants[RAPT_MAX_SELECTED];
    for (int i = rapt_selection_variants(&selection, variants) - 1; i >= 0; i--) {
        for (int d = 0; d < variants[i]->define_count; d++) {
            c->print = mix(c->print, &variants[i]->defines[d].value, sizeof(int));
        }
    }
    return RAPT_OK;
}

rapt_status search_describe(const search *s, const rapt_settings *settings, candidate *c) {
    return describe(s, settings, c, NULL);
}

static void offer(search *s, rapt_settings settings) {
    candidate *c = &s->candidates[s->count];
    if (s->count == MAX_CANDIDATES || search_describe(s, &settings, c)) return;
    for (int64_t i = 0; i < s->tried_count; i++) {
        if (s->tried[i] == c->print) return;
    }
    s->tried[s->tried_count++] = c->print;
    s->count++;
}

/* Switches and counts are small, tiles go by sixteens, and splits and sizes by factors. */
static void offer_near(search *s, const char *name, int value) {
    const int steps[] = {0, value / 2, 2 * value, value - 1, value + 1};
    for (int i = 0; i < (value < 2 * SMALL_VALUES ? LENGTH_OF(steps) : 3); i++) {
        offer(s, with(s->best.settings, name, steps[i]));
    }
    for (int other = 1; value <= SMALL_VALUES / 2 && other <= SMALL_VALUES;
         other += 1 + 3 * (other > 3)) {
        offer(s, with(s->best.settings, name, other));
    }
    for (int step = -MOST_GROWTH; value >= TILE_STEP && step <= MOST_GROWTH; step++) {
        offer(s, with(s->best.settings, name, value + step * TILE_STEP));
    }
}

void search_propose(search *s) {
    s->count = 1;
    s->candidates[0] = s->best;
    if (!s->tried_count) s->tried[s->tried_count++] = s->best.print;
    if (s->steps) offer(s, s->gains);
    for (int i = 0; !s->steps && !*s->fixed.family && rapt_families[i]; i++) {
        rapt_settings other = s->fixed;
        snprintf(other.family, sizeof other.family, "%s", rapt_families[i]->name);
        offer(s, other);
    }
    candidate same;
    rapt_settings asked = {0};
    describe(s, &s->best.settings, &same, &asked);
    for (int i = 0; i < asked.count; i++) {
        const char *name = asked.numbers[i].name;
        bool is_fixed = index_in(&s->fixed, name) < s->fixed.count || !strcmp(name, "tuned");
        if (!is_fixed) offer_near(s, name, asked.numbers[i].value);
    }
    s->steps++;
}

static double seconds_of(const trial *t) {
    return t->outcome == PASSED ? t->seconds : 1e9;
}

/* Lays the numbers in which `better` differs from `base` over `gains`. */
static void add_gain(rapt_settings *gains, const rapt_settings *base, const rapt_settings *better) {
    for (int i = 0; !strcmp(base->family, better->family) && i < better->count; i++) {
        int old = index_in(base, better->numbers[i].name);
        if (old < base->count && base->numbers[old].value == better->numbers[i].value) continue;
        *gains = with(*gains, better->numbers[i].name, better->numbers[i].value);
    }
}

bool search_learn(search *s, const trial *trials) {
    const rapt_settings *base = &s->candidates[0].settings;
    s->gains = *base;
    for (int i = 0; i < s->count; i++) s->failures += trials[i].outcome == FAILED;
    /* From the least gain to the greatest, so that the best value of each setting stays. */
    for (double bar = seconds_of(&trials[0]) / LEAST_GAIN;;) {
        int next = 0;
        for (int i = 1; i < s->count; i++) {
            double seconds = seconds_of(&trials[i]);
            if (seconds < bar && (!next || seconds > seconds_of(&trials[next]))) next = i;
        }
        if (!next) return s->best.print != s->candidates[0].print;
        bar = seconds_of(&trials[next]);
        s->best = s->candidates[next];
        add_gain(&s->gains, base, &s->best.settings);
    }
}
