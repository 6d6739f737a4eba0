/* Reads a table of cases as editors and spreadsheets save it: UTF-8 or UTF-16, any line ending,
 * tabs, commas, semicolons, bars or spaces between fields, quotes, titles, comments, blank rows. */
#include "cases/case.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define MAX_FILE_BYTES (16 << 20)
#define MAX_FIELDS 128

typedef struct row {
    int count;
    char *fields[MAX_FIELDS];
} row;

typedef struct table {
    char separator; /* 0 until the header is found */
    row header;
    char *header_text;
} table;

static size_t put_utf8(char *out, uint32_t code) {
    if (code < 0x80) {
        *out = (char)code;
        return 1;
    }
    size_t length = code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    for (size_t i = length - 1; i; i--, code >>= 6) out[i] = (char)(0x80 | (code & 0x3f));
    out[0] = (char)(0xf00U >> length | code);
    return length;
}

static size_t from_utf16(const uint8_t *bytes, size_t size, char *out) {
    int high = bytes[0] == 0xff;
    size_t length = 0;
    uint32_t previous = 0;
    for (size_t i = 0; i + 1 < size; i += 2) {
        uint32_t unit = (uint32_t)bytes[i + high] << 8 | bytes[i + 1 - high];
        if (unit >> 10 == 0x37 && previous >> 10 == 0x36) {
            length += put_utf8(out + length, 0x10000 + ((previous & 0x3ff) << 10 | (unit & 0x3ff)));
        } else if (unit >> 10 != 0x36) {
            length += put_utf8(out + length, unit);
        }
        previous = unit;
    }
    return length;
}

/* A copy in UTF-8 with \n for every line ending, spaces for no-break spaces, and no marks. */
static char *plain_text(const char *text, size_t size, size_t *length) {
    char *out = calloc(2 * size + 4, 1);
    if (!out) return NULL;
    if (size >= 2 && (!memcmp(text, "\xff\xfe", 2) || !memcmp(text, "\xfe\xff", 2))) {
        size = from_utf16((const uint8_t *)text, size, out);
    } else if (size) {
        memcpy(out, text, size);
    }
    *length = 0;
    for (size_t i = 0; i < size; i++) {
        if (!strncmp(out + i, "\xef\xbb\xbf", 3)) {
            i += 2;
        } else if (!strncmp(out + i, "\xc2\xa0", 2)) {
            out[(*length)++] = ' ';
            i++;
        } else if (out[i] != '\r') {
            out[(*length)++] = out[i];
        } else if (out[i + 1] != '\n') {
            out[(*length)++] = '\n';
        }
    }
    out[*length] = '\0';
    return out;
}

static bool is_padding(char c, char separator) {
    return c == ' ' || (c == '\t' && separator != '\t');
}

static bool ends_field(char c, char separator) {
    return !c || c == separator || (separator == ' ' && c == '\t');
}

/* Cuts a line into trimmed, unquoted fields in place. Trailing empty ones are dropped. */
static rapt_status split(char *at, char separator, row *r) {
    r->count = 0;
    for (int index = 0; *at; index++) {
        while (is_padding(*at, separator)) at++;
        char *field = at, *end = at;
        bool quoted = *at == '"';
        for (at += quoted; quoted ? *at != '\0' : !ends_field(*at, separator); at++) {
            if (quoted && *at == '"' && at[1] != '"') {
                quoted = false;
            } else {
                at += quoted && *at == '"';
                *end++ = *at;
            }
        }
        if (quoted) return rapt_fail(RAPT_INVALID_ARGUMENT, "a quote is not closed");
        if (*at) at++;
        while (end > field && (end[-1] == ' ' || end[-1] == '\t')) end--;
        *end = '\0';
        if (index < MAX_FIELDS) r->fields[index] = field + strspn(field, " ");
        if (end > field) r->count = index + 1;
        if (r->count > MAX_FIELDS) {
            return rapt_fail(RAPT_INVALID_ARGUMENT, "there are more than %d fields", MAX_FIELDS);
        }
    }
    return RAPT_OK;
}

static int known_keys(const row *r) {
    int known = 0;
    bool is_switch;
    for (int i = 0; i < r->count; i++) known += case_has_key(r->fields[i], &is_switch);
    return known;
}

/* The header is the first line made mostly of keys, two or more. Lines before it are titles. */
static rapt_status look_for_header(table *t, const char *line) {
    for (const char *separator = "\t,;| "; *separator; separator++) {
        free(t->header_text);
        t->header_text = strdup(line);
        if (!t->header_text) return rapt_fail(RAPT_OUT_OF_MEMORY, "no memory for the header");
        if (split(t->header_text, *separator, &t->header)) continue;
        int known = known_keys(&t->header);
        if (known < 2 || 2 * known <= t->header.count) continue;
        t->separator = *separator;
        break;
    }
    for (int i = 0; t->separator && i < t->header.count; i++) {
        const char *name = t->header.fields[i];
        bool is_switch;
        if (!*name || case_is_remark(name)) continue;
        if (!case_has_key(name, &is_switch)) {
            return rapt_fail(RAPT_INVALID_ARGUMENT,
                             "column \"%.60s\" is no key (rapt check --help lists them); start its "
                             "name with # to have it ignored",
                             name);
        }
        for (int j = 0; j < i; j++) {
            if (case_same_key(name, t->header.fields[j])) {
                return rapt_fail(RAPT_INVALID_ARGUMENT, "there are two columns named %s", name);
            }
        }
    }
    return RAPT_OK;
}

/* Blank rows, a Markdown table's rule, and the header again. */
static bool holds_no_case(const table *t, const row *r) {
    bool rule = true, header = r->count == t->header.count;
    for (int i = 0; i < r->count; i++) {
        rule &= !r->fields[i][strspn(r->fields[i], "-:")];
        header = header && !strcmp(r->fields[i], t->header.fields[i]);
    }
    return rule || header;
}

/* A row that the changes do not suit is kept as it was, if it is left out anyway. */
static rapt_status add_changed(case_list *list, const attention_case *c,
                               const char *const *changes) {
    attention_case changed = *c;
    for (; changes && *changes; changes += 2) {
        RAPT_TRY(case_set(list, &changed, changes[0], changes[1]));
    }
    rapt_status status = case_list_add(list, &changed);
    if (!status || !list->is_left_out) return status;
    char message[RAPT_MESSAGE_BYTES];
    rapt_message_save(message);
    if (!case_list_add(list, c) && list->is_left_out(list->chooser, &list->cases[list->count - 1]))
        return RAPT_OK;
    return rapt_fail(status, "%s", message);
}

static rapt_status read_row(const table *t, char *line, const char *const *changes,
                            case_list *list) {
    row r;
    bool cut_short = !strchr(line, t->separator) && t->separator != ' ';
    RAPT_TRY(split(line, t->separator, &r));
    if (holds_no_case(t, &r)) return RAPT_OK;
    if (r.count > t->header.count) {
        return rapt_fail(RAPT_INVALID_ARGUMENT,
                         "there are %d fields under %d columns; quote a field that holds the "
                         "separator, or write passes as fwd/bwd",
                         r.count, t->header.count);
    }
    attention_case c;
    case_init(&c);
    for (int i = 0; i < t->header.count; i++) {
        const char *key = t->header.fields[i];
        const char *value = i < r.count ? r.fields[i] : "";
        if (case_is_remark(key) || (!*key && !*value)) continue;
        if (!*key) return rapt_fail(RAPT_INVALID_ARGUMENT, "\"%.60s\" has no column name", value);
        if (!*value && (cut_short || case_needs_key(key))) {
            return rapt_fail(RAPT_INVALID_ARGUMENT,
                             "%s is missing; write - for its default, or start a comment with #",
                             key);
        }
        RAPT_TRY(case_set(list, &c, key, value));
    }
    return add_changed(list, &c, changes);
}

rapt_status case_parse_text(const char *text, size_t size, const char *origin,
                            const char *const *changes, case_list *list) {
    if (size > MAX_FILE_BYTES) return rapt_fail(RAPT_FILE_ERROR, "%s is over 16 MiB", origin);
    size_t length;
    char *plain = plain_text(text, size, &length);
    if (!plain) return rapt_fail(RAPT_OUT_OF_MEMORY, "no memory to read %s", origin);
    if (strlen(plain) != length) {
        free(plain);
        return rapt_fail(RAPT_FILE_ERROR, "%s is not text; save it as CSV or TSV", origin);
    }
    table t = {0};
    int64_t first = list->count;
    rapt_status status = RAPT_OK;
    int number = 0;
    for (char *line = plain, *next; line && !status; line = next) {
        next = strchr(line, '\n');
        if (next) *next++ = '\0';
        number++;
        if (line[strspn(line, " \t\"")] == '#' || !strncmp(line, "```", 3)) continue;
        status = t.separator ? read_row(&t, line, changes, list) : look_for_header(&t, line);
    }
    free(t.header_text);
    free(plain);
    if (status) {
        char cause[512];
        snprintf(cause, sizeof cause, "%s", rapt_last_error());
        list->count = first;
        return rapt_fail(status, "%s, line %d: %s", origin, number, cause);
    }
    if (list->count > first) return RAPT_OK;
    return rapt_fail(RAPT_FILE_ERROR, "%s has %s", origin,
                     t.separator ? "no cases under its header"
                                 : "no header line that names its columns, such as: batch len_q");
}

rapt_status case_read_file(const char *path, const char *const *changes, case_list *list) {
    FILE *file = strcmp(path, "-") ? fopen(path, "rb") : stdin;
    if (!file) return rapt_fail(RAPT_FILE_ERROR, "cannot open %s: %s", path, strerror(errno));
    char *text = malloc(MAX_FILE_BYTES + 1);
    size_t size = text ? fread(text, 1, MAX_FILE_BYTES + 1, file) : 0;
    rapt_status status = !text || ferror(file) ? rapt_fail(RAPT_FILE_ERROR, "cannot read %s: %s",
                                                           path, strerror(errno))
                                               : case_parse_text(text, size, path, changes, list);
    free(text);
    if (file != stdin) fclose(file);
    return status;
}
