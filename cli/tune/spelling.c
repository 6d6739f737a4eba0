/* Finds mistyped settings in a table. A family shows which it has by taking them as it chooses. */
#include "tune/tune.h"

#include "core/validate.h"
#include "gpu/base/architectures.h"
#include "gpu/selection.h"

#include <string.h>

/* Between them, on its own card, these make each family ask for every setting that it has. */
static const char *const probes[] = {"len_q=1 len_k=4096 passes=fwd", "dtype=e4m3 dim=128",
                                     "dim=64 bias=1xHxQxK", "dim=256"};

static bool takes(const rapt_family *family, const char *probe, rapt_pass pass,
                  rapt_settings settings) {
    static rapt_selection selection;
    case_list list = {0};
    attention_case c;
    rapt_build build;
    rapt_problem given, problem;
    const char *arch = family == &rapt_blackwell_family ? "sm_100" : "sm_90";
    case_init(&c);
    snprintf(settings.family, sizeof settings.family, "%s", family->name);
    if (!case_set(&list, &c, "extra", probe) && !case_list_add(&list, &c) &&
        list.cases->passes & BIT(pass) && !rapt_build_parse(arch, &build) &&
        !case_problem(list.cases, RAPT_CUDA, pass, &given) &&
        !rapt_problem_read(&given, pass, RAPT_PLANNING, &problem)) {
        rapt_select(&build.target, &problem, pass, &settings, &selection);
    }
    case_list_free(&list);
    return settings.numbers[0].taken;
}

static bool is_known(const rapt_tuning_entry *entry, int number) {
    rapt_settings one = {.count = 1, .numbers = {entry->settings.numbers[number]}};
    const char *named = entry->settings.family;
    for (const rapt_family *const *family = rapt_families; *family; family++) {
        for (int i = 0; i < 2 * LENGTH_OF(probes); i++) {
            if (*named && strcmp(named, (*family)->name) != 0) break;
            if (takes(*family, probes[i / 2], (rapt_pass)(i % 2), one)) return true;
        }
    }
    return false;
}

rapt_status tuning_read_checked(const char *path, rapt_tuning_table *table) {
    RAPT_TRY(rapt_tuning_read(path, table));
    for (const rapt_tuning_entry *e = table->entries; e < table->entries + table->count; e++) {
        for (int i = 0; i < e->settings.count; i++) {
            const char *name = e->settings.numbers[i].name;
            RAPT_REQUIRE(!strcmp(name, "tuned") || is_known(e, i),
                         "%s sets %s for %s, which is no setting of %s", path, name, e->arch,
                         *e->settings.family ? e->settings.family : "any family");
        }
    }
    return RAPT_OK;
}
