#include "gpu/base/variant.h"

#include "core/function/functions.h"
#include "core/tensors.h"
#include "gpu/base/digest.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void rapt_variant_start(rapt_variant *v, const char *source, const char *name, int threads) {
    *v = (rapt_variant){.source = source, .threads = threads};
    rapt_name_text(v, "%s", name);
}

void rapt_name_text(rapt_variant *v, const char *format, ...) {
    size_t used = strlen(v->name);
    va_list arguments;
    va_start(arguments, format);
    v->name_length += vsnprintf(v->name + used, sizeof v->name - used, format, arguments);
    va_end(arguments);
}

void rapt_name_word(rapt_variant *v, const char *word, bool wanted) {
    if (wanted) rapt_name_text(v, "%c%s", v->name[strcspn(v->name, "_-")] == '_' ? '_' : '-', word);
}

void rapt_define(rapt_variant *v, const char *macro, int value) {
    int slot = v->define_count++;
    if (slot >= RAPT_MAX_DEFINES) return;
    v->defines[slot].name = macro;
    v->defines[slot].value = value;
}

void rapt_define_number(rapt_variant *v, const char *macro, const char *tag, int value) {
    rapt_define(v, macro, value);
    rapt_name_text(v, "%s%d", tag, value);
}

void rapt_define_option(rapt_variant *v, const char *macro, const char *word, bool on) {
    rapt_define(v, macro, on);
    rapt_name_word(v, word, on);
}

void rapt_define_type(rapt_variant *v, const char *macro, const char *label, rapt_type type,
                      rapt_type usual) {
    rapt_define(v, macro, (int)type);
    if (type == usual) return;
    rapt_name_word(v, label ? label : rapt_type_name(type), true);
    if (label) rapt_name_text(v, "-%s", rapt_type_name(type));
}

void rapt_define_functions(rapt_variant *v, const rapt_problem *p, size_t problem_at) {
    if (!p->functions) return;
    v->generated = p->functions->program->printed;
    v->problem_at = (int)problem_at;
    rapt_define(v, "FUNCTIONS_AT", v->problem_at);
    rapt_name_word(v, "fn", true);
    rapt_name_text(v, "%08x", (uint32_t)rapt_digest_of(v->generated, strlen(v->generated)).low);
}

void rapt_define_steps(rapt_variant *v, const rapt_problem *p, size_t problem_at) {
#define DEFINE(name, word, condition) rapt_define_option(v, #name, word, condition);
    RAPT_HOOK_ROWS(DEFINE)
#undef DEFINE
    rapt_define_type(v, "BIAS_TYPE", "bias", p->bias.type, RAPT_ABSENT);
    rapt_define_functions(v, p, problem_at);
}
