#include "cases/captures.h"

#include "cases/support.h"
#include "rules/captured.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* The case_list owns memory as numbers. */
static void *own_bytes(case_list *owner, size_t bytes, number_list *list) {
    int64_t count = divide_up((int64_t)bytes, sizeof(int32_t));
    int32_t *memory = case_list_numbers(owner, count);
    if (memory) *list = (number_list){count, memset(memory, 0, bytes)};
    return memory;
}

rapt_status case_read_function(case_list *owner, const char *value, number_list *text) {
    char *to = own_bytes(owner, strlen(value) + 1, text);
    if (!to) return RAPT_OUT_OF_MEMORY;
    for (const char *at = value; *at; to++) {
        bool escaped = !strncmp(at, "\\x", 2) && strspn(at + 2, "0123456789abcdefABCDEF") >= 2;
        *to = escaped ? (char)strtol((char[]){at[2], at[3], 0}, NULL, 16) : *at;
        RAPT_REQUIRE(*to, "a function cannot hold \\x00");
        at += escaped ? 4 : 1;
    }
    return RAPT_OK;
}

void case_print_function(FILE *file, const char *text) {
    fputc('\'', file);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        fprintf(file, isgraph(*at) && !strchr("\\'\",;", *at) ? "%c" : "\\x%02x", *at);
    fputc('\'', file);
}

static bool read_number_of(char *item, rapt_number *n) {
    char *end;
    n->name = strsep(&item, "=");
    n->type = item[strspn(item, "-0123456789")] ? RAPT_F32 : RAPT_I32;
    n->value = strtod(item, &end);
    return *item && !*end;
}

static bool read_shape(char *shape, rapt_captured *t) {
    for (char *size; shape && *shape && (size = strsep(&shape, "x")); t->axes++) {
        char *end;
        long long extent = strtoll(size, &end, 10);
        if (t->axes == 4 || extent < 1 || extent > INT32_MAX) return false;
        t->extent[t->axes] = extent * (*end == 'k' ? 1024 : 1);
        if (end[*end == 'k']) return false;
    }
    int64_t elements = 1;
    for (int axis = t->axes; axis--;) {
        t->stride[axis] = elements;
        if (t->extent[axis] > INT32_MAX / elements) return false;
        elements *= t->extent[axis];
    }
    return true;
}

static bool read_tensor(char *item, rapt_captured *t, rapt_tensor *gradient) {
    static const char *const types[] = {
        [RAPT_F32] = "fp32",  [RAPT_F16] = "fp16", [RAPT_BF16] = "bf16",
        [RAPT_BOOL] = "bool", [RAPT_I32] = "i32",  [RAPT_I64] = "i64"};
    t->name = strsep(&item, ":");
    const char *type = strsep(&item, ":");
    for (int i = 0; type && i < LENGTH_OF(types); i++) {
        if (types[i] && !strcmp(type, types[i])) t->type = (rapt_type)i;
    }
    if (!t->type || !read_shape(strsep(&item, ":"), t)) return false;
    if (!item) return true;
    gradient->type = t->type;
    memcpy(gradient->stride, t->stride, sizeof t->stride);
    return !strcmp(item, "grad");
}

rapt_status case_read_captures(case_list *owner, const char *value, number_list *captures) {
    case_captures *c = own_bytes(owner, sizeof *c, captures);
    if (!c) return RAPT_OUT_OF_MEMORY;
    bool valid = strlen(value) < sizeof c->text;
    for (const char *at = value; *at; at++)
        valid &= isalnum((unsigned char)*at) || strchr("_:/=.+-", *at);
    if (valid) strcpy(c->names, strcpy(c->text, value));
    for (char *rest = c->names, *item; valid && (item = strsep(&rest, "/"));) {
        if (strchr(item, '=')) {
            valid = c->number_count < RAPT_MAX_NUMBERS &&
                    read_number_of(item, &c->numbers[c->number_count++]);
            continue;
        }
        int i = c->tensor_count++;
        valid = i < RAPT_MAX_CAPTURED && read_tensor(item, &c->tensors[i], &c->gradients[i]);
        c->learns |= valid && c->gradients[i].type;
    }
    RAPT_REQUIRE(
        valid,
        "captured is \"%.60s\", but must be as in table:bf16:16x4095/docs:i32:4k/width=128, "
        "with at most %d tensors and %d numbers",
        value, RAPT_MAX_CAPTURED, RAPT_MAX_NUMBERS);
    return RAPT_OK;
}

const case_captures *captures_of(const attention_case *c) {
    static const case_captures none;
    return c->captured.count ? (const void *)c->captured.values : &none;
}

void case_add_functions(const attention_case *c, rapt_pass pass, rapt_problem *p) {
    const case_captures *own = captures_of(c);
    p->score_mod = (const char *)c->score_mod.values;
    p->mask_mod = (const char *)c->mask_mod.values;
    p->captured = own->tensor_count ? own->tensors : NULL;
    p->captured_count = own->tensor_count;
    p->numbers = own->number_count ? own->numbers : NULL;
    p->number_count = own->number_count;
    p->d_captured = own->learns && pass == RAPT_BACKWARD ? own->gradients : NULL;
}

int64_t captured_elements(const rapt_captured *t) {
    return t->axes ? t->extent[0] * t->stride[0] : 1;
}

int64_t captured_bytes(const rapt_captured *t) {
    return captured_elements(t) * rapt_captured_size(t->type);
}

double captured_value(const attention_case *c, int tensor, int64_t element) {
    const rapt_captured *t = &captures_of(c)->tensors[tensor];
    int64_t width = t->axes ? t->extent[t->axes - 1] : 1, step = element % width * 8 / width;
    if (t->type >= RAPT_I32) return (double)step;
    uint64_t stream = ~((uint64_t)c->seed * RAPT_MAX_CAPTURED + (uint64_t)tensor);
    if (t->type == RAPT_BOOL) return random_uniform(stream, (uint64_t)element) < 0.7;
    return round_to(t->type, random_normal(stream, (uint64_t)element));
}

void captured_fill(const attention_case *c, int tensor, void *data) {
    const rapt_captured *t = &captures_of(c)->tensors[tensor];
    for (int64_t i = 0; i < captured_elements(t); i++) {
        double value = captured_value(c, tensor, i);
        if (t->type == RAPT_I64) ((int64_t *)data)[i] = (int64_t)value;
        if (t->type == RAPT_I32) ((int32_t *)data)[i] = (int32_t)value;
        if (t->type < RAPT_I32) write_number(t->type, data, i, value);
    }
}
