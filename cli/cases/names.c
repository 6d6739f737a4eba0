/* Default names, which tell cases apart. */
#include "cases/case.h"
#include "cases/support.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct namesake {
    attention_case *c;
    char *keys;
} namesake;

static int compare_names(const void *a, const void *b) {
    return strcmp(((const namesake *)a)->c->name, ((const namesake *)b)->c->name);
}

/* `key` runs for `length` bytes, and `keys` are separated by spaces. */
static bool has_key(const char *keys, const char *key, size_t length) {
    for (; *keys; keys += strspn(keys, " ")) {
        size_t size = strcspn(keys, " ");
        if (size == length && !memcmp(keys, key, length)) return true;
        keys += size;
    }
    return false;
}

static bool all_have(const namesake *run, int64_t count, const char *key, size_t length) {
    while (count && has_key(run[count - 1].keys, key, length)) count--;
    return !count;
}

/* Adds the keys that the others do not all share, or a number if those do not fit. */
static void add_differences(const namesake *run, int64_t count, const namesake *own,
                            int64_t number) {
    char *name = own->c->name;
    size_t stem = strlen(name), used = stem;
    for (const char *key = own->keys; *key && used < CASE_TEXT; key += strspn(key, " ")) {
        size_t length = strcspn(key, " ");
        if (!all_have(run, count, key, length)) {
            used += (size_t)snprintf(name + used, CASE_TEXT - used, "+%.*s", (int)length, key);
        }
        key += length;
    }
    if (used == stem) snprintf(name + stem, CASE_TEXT - stem, "+plain");
    if (used >= CASE_TEXT) snprintf(name + stem, CASE_TEXT - stem, "+%" PRId64, number);
    /* A comma would end a pattern of --only. */
    for (char *comma = name; (comma = strchr(comma, ','));) *comma = '+';
}

void case_list_tell_apart(case_list *list) {
    namesake *unnamed = allocate(list->count, sizeof *unnamed);
    int64_t count = 0;
    for (attention_case *c = list->cases; c < list->cases + list->count; c++) {
        if (c->unnamed) unnamed[count++] = (namesake){c, case_keys_text(c)};
    }
    qsort(unnamed, (size_t)count, sizeof *unnamed, compare_names);
    for (namesake *run = unnamed, *end = run; run < unnamed + count; run = end) {
        bool differ = false;
        for (; end < unnamed + count && !compare_names(run, end); end++) {
            differ |= strcmp(run->keys, end->keys) != 0;
        }
        for (namesake *own = run; differ && own < end; own++) {
            add_differences(run, end - run, own, own->c - list->cases + 1);
        }
    }
    while (count) free(unnamed[--count].keys);
    free(unnamed);
}
