/* Tuning tables as text. Reading forgives what editors and spreadsheets do to a file, and takes
 * from it only checked numbers and names. */
#include "gpu/tuning/columns.h"

#include "core/files.h"
#include "gpu/base/architectures.h"
#include "gpu/base/embedded.h"
#include "gpu/base/family.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SIGNATURE "rapt-tuning"
#define MAX_FILE_BYTES ((size_t)1 << 24)
#define MAX_LINE_BYTES (2 * RAPT_TUNING_LINE_BYTES)
#define ANY "any"

/* A row's cells besides its settings: the columns of a class, and the architecture. */
enum { ARCH = RAPT_TUNE_COLUMNS, CELLS };

typedef struct reader {
    rapt_tuning_table *table;
    bool versioned, started; /* until the table has started, a line may be a title */
    int order[CELLS];        /* the column of each cell */
} reader;

/* Returns the next word of a tidied line, which it cuts there; at the end, an empty one. */
static char *next_word(char **rest) {
    char *word = *rest + strspn(*rest, " ");
    *rest = word + strcspn(word, " ");
    if (**rest) *(*rest)++ = '\0';
    return word;
}

/* Lower case, no comment, and a space for every kind of separator and quote. */
static rapt_status tidy(const char *text, size_t length, char line[MAX_LINE_BYTES]) {
    size_t used = 0;
    for (size_t i = 0; i < length && text[i] != '#'; i++) {
        char c = text[i];
        RAPT_REQUIRE(c, "it has a zero byte: save the file as UTF-8 text");
        RAPT_REQUIRE(used + 1 < MAX_LINE_BYTES, "it is longer than %d bytes", MAX_LINE_BYTES - 1);
        bool no_break_space = length - i >= 2 && memcmp(text + i, "\xc2\xa0", 2) == 0;
        i += no_break_space;
        if (no_break_space || strchr("\t,;|\"", c)) c = ' ';
        if (c >= 'A' && c <= 'Z') c += 'a' - 'A';
        while (c == '=' && used && line[used - 1] == ' ') used--;
        if (c != ' ' || !used || line[used - 1] != '=') line[used++] = c;
    }
    line[used] = '\0';
    return RAPT_OK;
}

static int code_of(const char *const *words, const char *word, size_t length) {
    for (int i = 0; words[i]; i++) {
        if (strlen(words[i]) == length && memcmp(words[i], word, length) == 0) return i;
    }
    return -1;
}

static bool read_features(const char *const *words, const char *word, int32_t *bits) {
    *bits = 0;
    if (strcmp(word, "none") == 0) return true;
    for (;; word++) {
        size_t length = strcspn(word, "+");
        int code = code_of(words, word, length);
        if (code < 0) return false;
        *bits |= 1 << code;
        if (!*(word += length)) return true;
    }
}

static bool read_count(const char **at, int32_t *count) {
    size_t digits = strspn(*at, "0123456789");
    long long number = digits && digits <= 10 ? strtoll(*at, NULL, 10) : -1;
    *at += digits;
    if (strcmp(*at, ".0") == 0) *at += 2;
    *count = (int32_t)number;
    return number >= 0 && number <= INT32_MAX;
}

/* "128", "65..128" or "4097..": a dash would become a date in a spreadsheet. */
static bool read_range(const char *word, int32_t *low, int32_t *high) {
    if (!read_count(&word, low)) return false;
    *high = *word ? INT32_MAX : *low;
    if (!*word || strcmp(word, "..") == 0) return true;
    if (strncmp(word, "..", 2) != 0) return false;
    word += 2;
    return read_count(&word, high) && !*word && *low <= *high;
}

static rapt_status read_cell(int column, const char *word, rapt_tuning_entry *entry) {
    const rapt_tuning_column *c = &rapt_tuning_columns[column];
    int32_t *low = &entry->ranges[column].low, *high = &entry->ranges[column].high;
    if (strcmp(word, ANY) == 0) {
        *high = c->largest;
        return RAPT_OK;
    }
    if (!c->words) {
        RAPT_REQUIRE(read_range(word, low, high),
                     "%s is \"%.40s\", but must be any, a number, or a range as in 65..128 or 65..",
                     c->name, word);
        return RAPT_OK;
    }
    bool is_set = column == RAPT_TUNE_FEATURES;
    if (is_set ? read_features(c->words, word, low)
               : (*low = code_of(c->words, word, strlen(word))) >= 0) {
        *high = *low;
        return RAPT_OK;
    }
    char words[256] = "";
    for (int i = 0; c->words[i]; i++) rapt_append(words, sizeof words, " ", c->words[i]);
    return rapt_fail(RAPT_INVALID_ARGUMENT, "%s is \"%.40s\", but must be any%s %s", c->name, word,
                     is_set ? ", none, or a sum as in bias+dropout of:" : " or one of:", words);
}

/* A card that is newer than this library can still be tuned. */
static rapt_status read_arch(const char *word, rapt_tuning_entry *entry) {
    rapt_build build;
    bool numbered =
        strncmp(word, "sm_", 3) == 0 && strlen(word) == 6 && strspn(word + 3, "0123456789") == 3;
    if (!numbered) RAPT_TRY(rapt_build_parse(word, &build));
    snprintf(entry->arch, sizeof entry->arch, "%s", numbered ? word : build.target.arch);
    return RAPT_OK;
}

rapt_status rapt_family_check(const char *name) {
    char names[128] = "";
    for (const rapt_family *const *family = rapt_families; *family; family++) {
        if (strcmp((*family)->name, name) == 0) return RAPT_OK;
        rapt_append(names, sizeof names, ", ", (*family)->name);
    }
    return rapt_fail(RAPT_INVALID_ARGUMENT, "kernels sets family=%s, but a GPU's families are %s",
                     name, names);
}

/* Settings are told by their "=", so their column may be anywhere. */
static rapt_status read_entry(char *rest, reader *r) {
    rapt_tuning_entry entry = {0};
    char settings[MAX_LINE_BYTES] = "";
    int cells = 0;
    for (const char *word; *(word = next_word(&rest));) {
        if (strchr(word, '=')) {
            rapt_append(settings, sizeof settings, " ", word);
            continue;
        }
        RAPT_REQUIRE(cells < CELLS,
                     "\"%.40s\" is a cell too many, or a setting without its =", word);
        int column = r->order[cells++];
        RAPT_TRY(column == ARCH ? read_arch(word, &entry) : read_cell(column, word, &entry));
    }
    RAPT_REQUIRE(cells == CELLS,
                 "it has %d cells besides its settings, but needs %d: write any for "
                 "an empty one",
                 cells, CELLS);
    RAPT_TRY(rapt_settings_parse(settings, &entry.settings));
    if (*entry.settings.family) RAPT_TRY(rapt_family_check(entry.settings.family));
    RAPT_REQUIRE(!rapt_tuning_get(r->table, &entry), "an earlier line has the same class");
    return rapt_tuning_put(r->table, &entry);
}

static const char *column_name(int column) {
    return column == ARCH ? "arch" : rapt_tuning_columns[column].name;
}

static rapt_status read_heading(char *rest, reader *r) {
    bool seen[CELLS] = {0};
    int cells = 0;
    for (const char *word; *(word = next_word(&rest));) {
        if (strcmp(word, "settings") == 0) continue;
        int column = 0;
        while (column < CELLS && strcmp(word, column_name(column)) != 0) column++;
        RAPT_REQUIRE(column < CELLS, "\"%.40s\" is not a column of a tuning table", word);
        RAPT_REQUIRE(!seen[column], "the column %s comes twice", word);
        seen[column] = true;
        r->order[cells++] = column;
    }
    for (int i = 0; i < CELLS; i++)
        RAPT_REQUIRE(seen[i], "the column %s is missing", column_name(i));
    return RAPT_OK;
}

static rapt_status read_version(char *rest, reader *r) {
    next_word(&rest);
    const char *word = next_word(&rest), *end = word;
    int32_t version;
    RAPT_REQUIRE(read_count(&end, &version) && !*end && version == RAPT_TUNING_VERSION,
                 "the format is \"%.40s\", but Rapt %s reads format %d", word, rapt_version(),
                 RAPT_TUNING_VERSION);
    RAPT_REQUIRE(!*next_word(&rest), "nothing may follow the format's number");
    r->versioned = true;
    for (int i = 0; i < CELLS; i++) r->order[i] = i ? i - 1 : ARCH;
    return RAPT_OK;
}

static rapt_status read_line(char *line, reader *r) {
    line += strspn(line, " ");
    if (!*line) return RAPT_OK;
    if (strncmp(line, SIGNATURE " ", sizeof SIGNATURE) == 0) return read_version(line, r);
    bool is_heading = strstr(line, "arch") && strstr(line, "len_q");
    bool is_entry =
        strchr(line, '=') || strncmp(line, "sm_", 3) == 0 || strncmp(line, "gfx", 3) == 0;
    bool is_title = !is_heading && (r->versioned ? !is_entry && !r->started : !strchr(line, '='));
    if (is_title) return RAPT_OK;
    RAPT_REQUIRE(r->versioned, "the table must come after the line \"" SIGNATURE " %d\"",
                 RAPT_TUNING_VERSION);
    r->started = true;
    return is_heading && !is_entry ? read_heading(line, r) : read_entry(line, r);
}

static rapt_status read_lines(const char *at, const char *end, const char *origin,
                              rapt_tuning_table *table) {
    reader r = {.table = table};
    if (end - at >= 3 && memcmp(at, "\xef\xbb\xbf", 3) == 0) at += 3;
    for (int number = 1; at < end; number++) {
        const char *start = at;
        while (at < end && *at != '\n' && *at != '\r') at++;
        char line[MAX_LINE_BYTES];
        rapt_status status = tidy(start, (size_t)(at - start), line);
        if (status == RAPT_OK) status = read_line(line, &r);
        if (status != RAPT_OK) {
            return rapt_fail(status == RAPT_OUT_OF_MEMORY ? status : RAPT_FILE_ERROR,
                             "%s, line %d: %s", origin, number, rapt_last_error());
        }
        at += end - at >= 2 && memcmp(at, "\r\n", 2) == 0 ? 2 : at < end;
    }
    if (r.versioned) return RAPT_OK;
    return rapt_fail(RAPT_FILE_ERROR, "%s is not a tuning file: it lacks the line \"%s %d\"",
                     origin, SIGNATURE, RAPT_TUNING_VERSION);
}

rapt_status rapt_tuning_parse(const char *text, size_t size, const char *origin,
                              rapt_tuning_table *table) {
    rapt_tuning_table read = {0};
    rapt_status status = read_lines(text, text + size, origin, &read);
    size_t total = table->count;
    for (size_t i = 0; i < read.count; i++) total += !rapt_tuning_get(table, &read.entries[i]);
    if (status == RAPT_OK) status = rapt_tuning_reserve(table, total);
    for (size_t i = 0; i < read.count && !status; i++) {
        status = rapt_tuning_put(table, &read.entries[i]);
    }
    rapt_tuning_free(&read);
    return status;
}

rapt_status rapt_tuning_read(const char *path, rapt_tuning_table *table) {
    char *text;
    size_t size;
    RAPT_TRY(rapt_file_read(AT_FDCWD, path, MAX_FILE_BYTES, &text, &size));
    rapt_status status = rapt_tuning_parse(text, size, path, table);
    free(text);
    return status;
}

rapt_status rapt_tuning_read_built_in(rapt_tuning_table *table) {
    for (const rapt_embedded *file = rapt_embedded_tuning; file->name; file++) {
        RAPT_TRY(rapt_tuning_parse(file->start, strlen(file->start), file->name, table));
    }
    return RAPT_OK;
}

__attribute__((format(printf, 2, 3))) static void print(char *line, const char *format, ...) {
    size_t used = strlen(line);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + used, RAPT_TUNING_LINE_BYTES - used, format, arguments);
    va_end(arguments);
}

static void print_cell(char *line, int column, int32_t low, int32_t high) {
    const rapt_tuning_column *c = &rapt_tuning_columns[column];
    if (low == 0 && high == c->largest) {
        print(line, "\t" ANY);
    } else if (!c->words) {
        print(line, "\t%d%s", low, low < high ? ".." : "");
        if (low < high && high < INT32_MAX) print(line, "%d", high);
    } else if (column != RAPT_TUNE_FEATURES || !low) {
        print(line, "\t%s", column == RAPT_TUNE_FEATURES ? "none" : c->words[low]);
    } else {
        for (int bit = 0; low >> bit; bit++) {
            if (low >> bit & 1) print(line, "%c%s", low % (1 << bit) ? '+' : '\t', c->words[bit]);
        }
    }
}

void rapt_tuning_format(const rapt_tuning_entry *entry, char line[RAPT_TUNING_LINE_BYTES]) {
    line[0] = '\0';
    if (!entry) {
        print(line, "arch");
        for (int i = 0; i < RAPT_TUNE_COLUMNS; i++)
            print(line, "\t%s", rapt_tuning_columns[i].name);
        print(line, "\tsettings");
        return;
    }
    print(line, "%s", entry->arch);
    for (int i = 0; i < RAPT_TUNE_COLUMNS; i++) {
        print_cell(line, i, entry->ranges[i].low, entry->ranges[i].high);
    }
    const rapt_settings *settings = &entry->settings;
    if (settings->family[0]) print(line, "\tfamily=%s", settings->family);
    for (int i = 0; i < settings->count; i++) {
        print(line, "%c%s=%d", i || settings->family[0] ? ' ' : '\t', settings->numbers[i].name,
              settings->numbers[i].value);
    }
}

rapt_status rapt_tuning_write(const char *path, const rapt_tuning_table *table) {
    char *text = malloc((table->count + 2) * RAPT_TUNING_LINE_BYTES);
    if (!text) return rapt_fail(RAPT_OUT_OF_MEMORY, "no memory to write %s", path);
    size_t size = (size_t)sprintf(text, SIGNATURE " %d\n", RAPT_TUNING_VERSION);
    for (size_t row = 0; row <= table->count; row++) {
        rapt_tuning_format(row ? &table->entries[row - 1] : NULL, text + size);
        size += strlen(text + size);
        text[size++] = '\n';
    }
    rapt_status status = rapt_file_save(path, text, size);
    free(text);
    return status;
}
