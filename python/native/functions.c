/* Turns what users' functions capture into the problem's arrays. `captured_names` has a word for
 * each tensor, in the order of captured_0 and so on, and then name=value for each number. */
#include "fields.h"

static bool bind_captured_tensor(rapt_captured *t, const array *a) {
    if (a->axes > 4) return fail(PyExc_ValueError, "the captured \"%s\" has over 4 axes", t->name);
    if (a->element == ELEMENT_OTHER) {
        array named = *a;
        named.name = t->name;
        return array_fail_element(&named, "a float of up to 32 bits, int32, int64 or bool");
    }
    t->type = a->element == ELEMENT_I32   ? RAPT_I32
              : a->element == ELEMENT_I64 ? RAPT_I64
                                          : (rapt_type)a->element;
    t->data = a->data;
    t->axes = a->axes;
    memcpy(t->extent, a->shape, sizeof t->extent);
    memcpy(t->stride, a->stride, sizeof t->stride);
    return true;
}

static bool bind_gradient(const rapt_captured *t, const array *a, rapt_tensor *gradient) {
    layout l = {t->axes, .axis = {0, 1, 2, 3}};
    memcpy(l.size, t->extent, sizeof t->extent);
    return array_bind(a, &l, gradient, gradient->stride);
}

/* An int is written with digits alone. */
static bool bind_number(rapt_number *n, char *word) {
    char *value = strchr(word, '=');
    *value++ = '\0';
    bool is_int = value[strspn(value, "-0123456789")] == '\0';
    *n =
        (rapt_number){word, is_int ? RAPT_I32 : RAPT_F32, PyOS_string_to_double(value, NULL, NULL)};
    return !PyErr_Occurred();
}

bool functions_bind(const char *names, const array *const tensors[RAPT_MAX_CAPTURED],
                    const array *const gradients[RAPT_MAX_CAPTURED], captures *c, rapt_problem *p) {
    if (strlen(names) >= sizeof c->names) return fail(PyExc_ValueError, "captured is too long");
    char *rest = strcpy(c->names, names);
    memset(c->gradients, 0, sizeof c->gradients);
    for (char *word; (word = strtok_r(rest, " ", &rest));) {
        if (strchr(word, '=')) {
            if (p->number_count == RAPT_MAX_NUMBERS)
                return fail(PyExc_ValueError, "over %d numbers are captured", RAPT_MAX_NUMBERS);
            p->numbers = c->numbers;
            if (!bind_number(&c->numbers[p->number_count++], word)) return false;
            continue;
        }
        int64_t i = p->captured_count++;
        if (i == RAPT_MAX_CAPTURED || !tensors[i])
            return fail(PyExc_ValueError, "no tensor is given for the captured \"%s\"", word);
        p->captured = c->tensors;
        c->tensors[i] = (rapt_captured){.name = word};
        if (!bind_captured_tensor(&c->tensors[i], tensors[i])) return false;
        if (!gradients[i]) continue;
        p->d_captured = c->gradients;
        if (!bind_gradient(&c->tensors[i], gradients[i], &c->gradients[i])) return false;
    }
    for (int64_t i = p->captured_count; i < RAPT_MAX_CAPTURED; i++) {
        if (tensors[i] || gradients[i])
            return fail(PyExc_ValueError, "captured_%d has no name", (int)i);
    }
    return true;
}

void functions_describe(const rapt_problem *p, FILE *to) {
    const char *texts[] = {p->score_mod, p->mask_mod};
    for (int i = 0; i < 2; i++) {
        if (texts[i]) fprintf(to, " %d:%zu:%s", i, strlen(texts[i]), texts[i]);
    }
    for (int i = 0; i < p->captured_count; i++) {
        const rapt_captured *t = &p->captured[i];
        int gradient = p->d_captured ? (int)p->d_captured[i].type : 0;
        fprintf(to, " %s:%d:%d:%d", t->name, (int)t->type, (int)t->axes, gradient);
        for (int axis = 0; gradient && axis < t->axes; axis++)
            fprintf(to, ":%lld", (long long)t->extent[axis]);
    }
    for (int i = 0; i < p->number_count; i++)
        fprintf(to, " %s=%d", p->numbers[i].name, (int)p->numbers[i].type);
}
