/* Validates the tensors and numbers that functions capture. */
#include "core/function/functions.h"
#include "core/function/tokens.h"
#include "core/tensors.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

static const char *name_of(const rapt_problem *p, int64_t i) {
    return i < p->captured_count ? p->captured[i].name : p->numbers[i - p->captured_count].name;
}

static rapt_status check_names(const rapt_problem *p) {
    for (int64_t i = 0; i < p->captured_count + p->number_count; i++) {
        const char *name = name_of(p, i);
        RAPT_REQUIRE(name, "a captured tensor or number has no name");
        RAPT_REQUIRE(rapt_is_free_name(name),
                     "a captured name must be a C name of up to %d characters that the language "
                     "does not use itself, unlike \"%.80s\"",
                     RAPT_MAX_NAME_BYTES, name);
        for (int64_t j = 0; j < i; j++)
            RAPT_REQUIRE(strcmp(name, name_of(p, j)), "\"%s\" is captured twice", name);
    }
    return RAPT_OK;
}

static rapt_status check_tensor(const rapt_problem *p, const rapt_captured *t, rapt_stage stage) {
    bool has_scores = p->batch && p->len_q && p->len_k;
    RAPT_REQUIRE(t->type >= RAPT_F32 && t->type <= RAPT_I64, "\"%s\" has the unknown type %d",
                 t->name, (int)t->type);
    RAPT_REQUIRE(rapt_within(t->axes, 0, 4), "\"%s\" has %d axes, but may have 0 to 4", t->name,
                 (int)t->axes);
    double elements = 1.0, reach = 0.0;
    for (int axis = 0; axis < t->axes; axis++) {
        RAPT_REQUIRE(t->extent[axis] >= has_scores,
                     "\"%s\" has %" PRId64 " elements along axis %d, so it cannot be read", t->name,
                     t->extent[axis], axis);
        elements *= fmax((double)t->extent[axis], 1.0);
        reach += fmax((double)t->extent[axis] - 1.0, 0.0) * fabs((double)t->stride[axis]);
    }
    RAPT_REQUIRE(elements <= INT32_MAX && reach <= INT32_MAX,
                 "\"%s\" spans 2^31 elements or more, which a captured tensor may not", t->name);
    int size = rapt_captured_size(t->type);
    RAPT_REQUIRE((uintptr_t)t->data % (uintptr_t)size == 0,
                 "\"%s\" is not aligned to its %d-byte elements", t->name, size);
    RAPT_REQUIRE(t->data || !has_scores || stage == RAPT_PLANNING, "\"%s\" has no data", t->name);
    return RAPT_OK;
}

static rapt_status check_gradient(const rapt_captured *t, const rapt_tensor *gradient,
                                  rapt_stage stage) {
    RAPT_REQUIRE(gradient->type || !gradient->data, "the gradient of \"%s\" has data but no type",
                 t->name);
    if (!gradient->type) return RAPT_OK;
    RAPT_REQUIRE(rapt_is_float(t->type), "\"%s\" holds no floats, so it has no gradient", t->name);
    rapt_tensor_rule rule = {"d_captured", {1, 1, 1, 1}, RAPT_FLOAT_TYPES, 0xf};
    memcpy(rule.extent, t->extent, (size_t)t->axes * sizeof *t->extent);
    return rapt_tensor_check(gradient, &rule, stage);
}

static rapt_status check_number(const rapt_number *n) {
    RAPT_REQUIRE(n->type == RAPT_F32 || n->type == RAPT_I32,
                 "the number \"%s\" must have the type RAPT_F32 or RAPT_I32", n->name);
    RAPT_REQUIRE(n->type != RAPT_I32 || (n->value >= INT32_MIN && n->value <= INT32_MAX &&
                                         n->value == floor(n->value)),
                 "\"%s\" is %.17g, which is no int of 32 bits", n->name, n->value);
    RAPT_REQUIRE(!isfinite(n->value) || fabs(n->value) <= FLT_MAX,
                 "\"%s\" is %g, which is too large for a float", n->name, n->value);
    return RAPT_OK;
}

rapt_status rapt_captured_check(const rapt_problem *p, rapt_stage stage) {
    RAPT_REQUIRE(!p->functions, "functions is set, but it is Rapt's own: leave it null");
    RAPT_REQUIRE(!p->captured == !p->captured_count && !p->numbers == !p->number_count,
                 "captured and numbers must each be set together with its count");
    RAPT_REQUIRE(!p->d_captured || p->captured, "d_captured is set, which needs captured");
    if (!p->score_mod && !p->mask_mod) {
        RAPT_REQUIRE(!p->captured && !p->numbers,
                     "values are captured, which needs score_mod or mask_mod");
        return RAPT_OK;
    }
    RAPT_REQUIRE(!p->d_bias.type || !p->score_mod,
                 "the bias has no gradient beside score_mod; capture it and add it there");
    RAPT_TRY(check_names(p));
    for (int i = 0; i < p->captured_count; i++) {
        RAPT_TRY(check_tensor(p, &p->captured[i], stage));
        if (p->d_captured) RAPT_TRY(check_gradient(&p->captured[i], &p->d_captured[i], stage));
    }
    for (int i = 0; i < p->number_count; i++) RAPT_TRY(check_number(&p->numbers[i]));
    return RAPT_OK;
}
