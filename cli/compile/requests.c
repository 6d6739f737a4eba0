/* Requests as text. Kernels are always found by way of this text, which then goes into the pack,
 * so that a later version of Rapt can build for the same cases whatever its kernels are. */
#include "compile/compile.h"

#include "cases/support.h"
#include "core/files.h"

#include <stdlib.h>
#include <string.h>

#define HEADING "rapt-cases 1\n"
#define ARCH_LIST_BYTES 512

static const char *const scope_names[SCOPE_COUNT] = {"case", "lengths", "taken",
                                                     "kind", "guess",   "kernel"};

void request_write(FILE *lines, const request *r) {
    fprintf(lines, "%s\t%s\t%s\t%s\t", r->archs, scope_names[r->scope], r->name, r->keys);
    for (const char *at = r->settings; *at; at++) fputc(strchr("\t\n", *at) ? ' ' : *at, lines);
    fputc('\n', lines);
}

/* Calls `visit` with each line of a text. */
static rapt_status visit_requests(const char *text, rapt_status (*visit)(void *, request *),
                                  void *data) {
    RAPT_REQUIRE(!strncmp(text, HEADING, strlen(HEADING)),
                 "its list of cases is from a later version of Rapt");
    char *copy = copy_text(text + strlen(HEADING));
    rapt_status status = RAPT_OK;
    for (char *rest = copy, *line; !status && (line = strsep(&rest, "\n")) && *line;) {
        request r = {.archs = strsep(&line, "\t")};
        const char *scope = strsep(&line, "\t");
        r.name = strsep(&line, "\t");
        r.keys = strsep(&line, "\t");
        r.settings = line;
        while (line && r.scope < SCOPE_COUNT && strcmp(scope, scope_names[r.scope]) != 0) r.scope++;
        status = line && r.scope < SCOPE_COUNT
                     ? visit(data, &r)
                     : rapt_fail(RAPT_FILE_ERROR, "its list of cases is malformed");
    }
    free(copy);
    return status;
}

/* Copies the next name of a list, and returns false at the end. */
static bool next_arch(const char **at, char name[64]) {
    static const char separators[] = ",; ";
    *at += strspn(*at, separators);
    size_t length = strcspn(*at, separators);
    snprintf(name, 64, "%.*s", (int)length, *at);
    *at += length;
    return length;
}

static bool has_arch(const char *list, const char *arch) {
    for (char name[64]; next_arch(&list, name);) {
        if (!strcmp(name, arch)) return true;
    }
    return false;
}

static rapt_status add_archs(char list[ARCH_LIST_BYTES], const char *more) {
    for (char name[64]; next_arch(&more, name);) {
        rapt_build build;
        RAPT_TRY(rapt_build_parse(name, &build));
        if (!has_arch(list, build.arch)) rapt_append(list, ARCH_LIST_BYTES, ",", build.arch);
    }
    return RAPT_OK;
}

typedef struct gathering {
    FILE *lines;
    char given[ARCH_LIST_BYTES];   /* by --arch */
    char in_pack[ARCH_LIST_BYTES]; /* of the old pack in hand */
} gathering;

static rapt_status note_archs(void *data, request *r) {
    return add_archs(((gathering *)data)->in_pack, r->archs);
}

/* With --arch, an architecture keeps its own requests. One that the pack lacks takes them all. */
static rapt_status copy_request(void *data, request *r) {
    const gathering *g = data;
    char archs[ARCH_LIST_BYTES] = "", name[64];
    for (const char *at = g->given; next_arch(&at, name);) {
        bool borrows = !has_arch(g->in_pack, name) && (r->scope < SCOPE_GUESS || !*r->settings);
        if (borrows || has_arch(r->archs, name)) rapt_append(archs, sizeof archs, ",", name);
    }
    if (*g->given) r->archs = archs;
    if (*r->archs) request_write(g->lines, r);
    return RAPT_OK;
}

static rapt_status copy_requests(const rapt_pack *pack, const char *path, gathering *g) {
    const rapt_pack_entry *cases = rapt_pack_find(pack, RAPT_PACK_CASES_KEY);
    char *text;
    size_t size;
    FILE *lines = open_text(&text, &size);
    rapt_status status = RAPT_OK;
    if (cases) {
        fwrite((const char *)pack + cases->offset, 1, cases->size, lines);
    } else {
        fputs(HEADING, lines);
        status = requests_of_names(pack, lines);
    }
    fclose(lines);
    g->in_pack[0] = '\0';
    if (!status) status = visit_requests(text, note_archs, g);
    if (!status) status = visit_requests(text, copy_request, g);
    free(text);
    return status ? rapt_fail(status, "%s: %s", path, rapt_last_error()) : RAPT_OK;
}

static rapt_status gather_pack(const char *path, gathering *g) {
    char *data;
    size_t size;
    RAPT_TRY(rapt_file_read(AT_FDCWD, path, RAPT_MAX_PACK_BYTES, &data, &size));
    rapt_status status = rapt_pack_check(data, size, path);
    if (!status) status = copy_requests((const rapt_pack *)data, path, g);
    free(data);
    return status;
}

static void gather_case(const options *o, attention_case c, const char *archs, FILE *lines) {
    c.passes = is_selected(o, &c, RAPT_FORWARD) * PASS_FORWARD |
               is_selected(o, &c, RAPT_BACKWARD) * PASS_BACKWARD;
    if (!c.passes) return;
    bool common = !o->files.count && (!o->changes.count || o->only.count);
    const char *own = *c.kernels ? c.kernels : rapt_variable("RAPT_KERNELS");
    attention_case plain = c;
    plain.kernels[0] = '\0';
    char *keys = case_keys_text(&plain);
    request r = {archs, o->every_length ? SCOPE_LENGTHS : SCOPE_CASE, c.name, keys, own ? own : ""};
    for (int64_t k = 0; k < larger(o->kernels.count, 1); k++) {
        if (o->kernels.count) r.settings = o->kernels.items[k];
        if (common) r.scope = strstr(r.settings, "family=") ? SCOPE_TAKEN : SCOPE_LENGTHS;
        request_write(lines, &r);
    }
    free(keys);
}

static rapt_status gather(const options *o, gathering *g) {
    char archs[ARCH_LIST_BYTES] = "";
    for (int64_t i = 0; i < o->archs.count; i++) RAPT_TRY(add_archs(g->given, o->archs.items[i]));
    for (int64_t i = 0; i < o->from.count; i++) {
        RAPT_TRY(gather_pack(o->from.items[i], g));
        RAPT_TRY(add_archs(archs, g->in_pack));
    }
    RAPT_REQUIRE(*g->given || *archs, "name the architectures, as in --arch sm_90,gfx942");
    RAPT_REQUIRE(
        o->cases.count || !(o->kernels.count || o->every_length),
        "--kernels and --every-length are for cases given beside --from, and there are none");
    for (int64_t i = 0; i < o->cases.count; i++) {
        gather_case(o, o->cases.cases[i], *g->given ? g->given : archs, g->lines);
    }
    return RAPT_OK;
}

rapt_status requests_of_options(const options *o, char **text) {
    size_t size;
    gathering g = {.lines = open_text(text, &size)};
    fputs(HEADING, g.lines);
    rapt_status status = gather(o, &g);
    fclose(g.lines);
    return status;
}

typedef struct search {
    kernel_list *list;
    rapt_build build;
    const char *arch; /* as the requests name it */
    char archs[ARCH_LIST_BYTES];
} search;

static rapt_status list_archs(void *data, request *r) {
    return add_archs(((search *)data)->archs, r->archs);
}

static rapt_status want_if_listed(void *data, request *r) {
    search *s = data;
    return has_arch(r->archs, s->arch) ? want_request(s->list, &s->build, r) : RAPT_OK;
}

static void yield_to_relative(rapt_build *build) {
    rapt_build builds[RAPT_MAX_BUILDS];
    const rapt_build *known =
        rapt_compilable_build(builds, rapt_builds_for(&build->target, builds));
    if (known == builds) return;
    fprintf(stderr, "rapt compile: the compiler does not know %s, so it gets code for %s\n",
            build->arch, known->arch);
    *build = *known;
}

rapt_status want_requests(kernel_list *list, const char *text, bool to_compile) {
    char arch[64];
    search s = {.list = list, .arch = arch};
    RAPT_TRY(visit_requests(text, list_archs, &s));
    for (const char *at = s.archs; next_arch(&at, arch);) {
        RAPT_TRY(rapt_build_parse(arch, &s.build));
        if (to_compile) yield_to_relative(&s.build);
        list->taken = list->refused = 0;
        RAPT_TRY(visit_requests(text, want_if_listed, &s));
        if (list->refused && !list->taken) return RAPT_UNSUPPORTED;
        if (list->refused)
            fprintf(stderr,
                    "rapt compile: on %s, the common cases that the family refuses are left out\n",
                    arch);
        RAPT_TRY(want_merge_and_store(list, &s.build));
    }
    return RAPT_OK;
}
