#include "core/settings.h"

#include "core/error.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#define SEPARATORS ", \t\r\n"

static bool copy_name(const char *text, size_t length, char name[RAPT_SETTING_NAME]) {
    if (length == 0 || length >= RAPT_SETTING_NAME) return false;
    for (size_t i = 0; i < length; i++) {
        int c = text[i] >= 'A' && text[i] <= 'Z' ? text[i] - 'A' + 'a' : text[i];
        if (!(c >= 'a' && c <= 'z') && !(c >= '0' && c <= '9') && c != '_') return false;
        name[i] = (char)c;
    }
    name[length] = '\0';
    return true;
}

static int index_of(const rapt_settings *settings, const char *name) {
    for (int i = 0; i < settings->count; i++) {
        if (strcmp(settings->numbers[i].name, name) == 0) return i;
    }
    return -1;
}

static rapt_status parse_one(const char *item, size_t length, rapt_settings *settings) {
    int shown = length < 80 ? (int)length : 80;
    const char *equals = memchr(item, '=', length);
    char name[RAPT_SETTING_NAME] = "";
    RAPT_REQUIRE(equals && copy_name(item, (size_t)(equals - item), name),
                 "kernels has \"%.*s\", but a setting is name=value, as in family=portable", shown,
                 item);
    const char *value = equals + 1;
    size_t value_length = (size_t)(item + length - value);
    bool is_family = strcmp(name, "family") == 0;
    RAPT_REQUIRE(is_family ? !settings->family[0] : index_of(settings, name) < 0,
                 "kernels sets \"%s\" twice", name);
    if (is_family) {
        RAPT_REQUIRE(copy_name(value, value_length, settings->family),
                     "kernels has \"%.*s\", but a family's name is 1 to %d letters and digits",
                     shown, item, RAPT_SETTING_NAME - 1);
        return RAPT_OK;
    }

    char *end;
    long long number = strtoll(value, &end, 10);
    RAPT_REQUIRE(value_length && end == value + value_length && number >= INT_MIN &&
                     number <= INT_MAX,
                 "kernels has \"%.*s\", but %s takes a 32-bit whole number", shown, item, name);
    RAPT_REQUIRE(settings->count < RAPT_MAX_SETTINGS, "kernels has more than %d settings",
                 RAPT_MAX_SETTINGS);
    memcpy(settings->numbers[settings->count].name, name, sizeof name);
    settings->numbers[settings->count++].value = (int)number;
    return RAPT_OK;
}

rapt_status rapt_settings_parse(const char *text, rapt_settings *settings) {
    memset(settings, 0, sizeof *settings);
    while (text && *(text += strspn(text, SEPARATORS))) {
        size_t length = strcspn(text, SEPARATORS);
        RAPT_TRY(parse_one(text, length, settings));
        text += length;
    }
    return RAPT_OK;
}

int rapt_setting(rapt_settings *settings, const char *name, int otherwise) {
    int i = index_of(settings, name);
    int value = i < 0 ? otherwise : settings->numbers[i].value;
    if (i >= 0) settings->numbers[i].taken = true;
    rapt_settings *asked = settings->asked;
    if (asked && asked->count < RAPT_MAX_SETTINGS && index_of(asked, name) < 0 &&
        copy_name(name, strlen(name), asked->numbers[asked->count].name)) {
        asked->numbers[asked->count++].value = value;
    }
    return value;
}

rapt_status rapt_settings_all_taken(const rapt_settings *settings, const char *kernels) {
    for (int i = 0; i < settings->count; i++) {
        RAPT_REQUIRE(settings->numbers[i].taken, "kernels sets %s=%d, but %s has no such setting",
                     settings->numbers[i].name, settings->numbers[i].value, kernels);
    }
    return RAPT_OK;
}

const char *rapt_variable(const char *name) {
    const char *value = secure_getenv(name);
    return value && *value ? value : NULL;
}
