/* Tuning files. What is accepted holds only plain names, and reads back from its own text. */
#include "fuzz.h"

#include "gpu/tuning/tuning.h"

static bool is_plain(const char *name) {
    return !name[strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_")];
}

static void check_entry(const rapt_tuning_entry *entry) {
    HOLDS(is_plain(entry->arch) && is_plain(entry->settings.family));
    for (int i = 0; i < entry->settings.count; i++)
        HOLDS(is_plain(entry->settings.numbers[i].name));

    char text[32 + RAPT_TUNING_LINE_BYTES] = "rapt-tuning 1\n", again[RAPT_TUNING_LINE_BYTES];
    char *line = text + strlen(text);
    rapt_tuning_table table = {0};
    rapt_tuning_format(entry, line);
    HOLDS(rapt_tuning_parse(text, strlen(text), "output", &table) == RAPT_OK);
    HOLDS(table.count == 1 && rapt_tuning_get(&table, entry));
    rapt_tuning_format(table.entries, again);
    HOLDS(strcmp(line, again) == 0);
    rapt_tuning_free(&table);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    rapt_tuning_table table = {0};
    HOLDS(rapt_tuning_parse((const char *)data, size, "input", &table) == RAPT_OK || !table.count);
    for (size_t i = 0; i < table.count; i++) check_entry(&table.entries[i]);
    rapt_tuning_free(&table);
    return 0;
}
