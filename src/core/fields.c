/* The rules that each row of fields.def states by itself. */
#include "core/fields.h"

#include "core/tensors.h"
#include "rules/features.h"

#include <inttypes.h>

_Static_assert(RAPT_FEATURE_NUMBER_NONE < 64, "NONE needs a bit too");

/* The name of the field that turns a feature on. */
static const char *switch_of(rapt_features feature) {
#define ROW(name, own)                                                                             \
    if (feature == RAPT_FEATURE(own)) return name;
#define RAPT_TENSOR(id, member, b, t, h, l, types, forward, backward, own) ROW(#member, own)
#define RAPT_ARRAY(member, keyword, words, forward, backward, plan, own) ROW(#member, own)
#define RAPT_REAL(member, flag, plan, own) ROW(#member, own)
#define RAPT_INTEGER(member, keyword, least, most, plan, own) ROW(#member, own)
#define RAPT_FLAG(flag, keyword, own) ROW(#flag, own)
#define RAPT_DERIVED_FLAG RAPT_FLAG
#include "core/fields.def"
#undef ROW
    return "";
}

/* For a field that is set. `off` has the features that the problem lacks. */
RAPT_INLINE rapt_status check_use(const char *name, rapt_pass pass, unsigned forward,
                                  unsigned backward, rapt_features feature, rapt_features off) {
    RAPT_REQUIRE(rapt_is_backward(pass) ? backward : forward,
                 "%s is set, but only the %s pass takes it", name,
                 forward ? "forward" : "backward");
    RAPT_REQUIRE(rapt_is_tangent(pass) || !(forward & TANGENT),
                 "%s is set, but only the tangent passes take it", name);
    RAPT_REQUIRE(feature == RAPT_FEATURE(NONE) || !(feature & off), "%s is set, which needs %s",
                 name, switch_of(feature));
    return RAPT_OK;
}

RAPT_INLINE rapt_status check_alignment(const char *name, const void *array, size_t size) {
    RAPT_REQUIRE((uintptr_t)array % size == 0,
                 "%s is %p, which is not aligned to its %zu-byte elements", name, array, size);
    return RAPT_OK;
}

/* Every call comes through here, so the rows become straight code and not a table to walk. */
/* NOLINTNEXTLINE(readability-function-size) */
rapt_status rapt_fields_check(const rapt_problem *p, rapt_pass pass) {
    rapt_features off = ~rapt_features_of(p);
    uint64_t unknown = p->flags;
#define USE(name, is_set, forward, backward, feature)                                              \
    if (is_set) RAPT_TRY(check_use(name, pass, forward, backward, RAPT_FEATURE(feature), off));
#define RAPT_TENSOR(id, member, b, t, h, l, types, forward, backward, feature)                     \
    USE(#member, p->member.type, forward, backward, feature)
#define RAPT_ARRAY(member, keyword, words, forward, backward, plan, feature)                       \
    USE(#member, p->member, forward, backward, feature)                                            \
    if (p->member) RAPT_TRY(check_alignment(#member, p->member, sizeof *p->member));
#define RAPT_HOST_POINTER(member, forward, backward, feature)                                      \
    USE(#member, p->member, forward, backward, feature)
#define RAPT_REAL(member, flag, plan, feature) USE(#member, p->member != 0.0f, READ, READ, feature)
#define RAPT_INTEGER(member, keyword, least, most, plan, feature)                                  \
    RAPT_IN_RANGE(member, least, most);                                                            \
    USE(#member, p->member, READ, READ, feature)
#define RAPT_FLAG(flag, keyword, feature)                                                          \
    USE(#flag, p->flags &(flag), READ, READ, feature)                                              \
    unknown &= ~(uint64_t)(flag);
#define RAPT_DERIVED_INTEGER RAPT_INTEGER
#define RAPT_DERIVED_FLAG RAPT_FLAG
#include "core/fields.def"
#undef USE
    RAPT_REQUIRE(!unknown, "flags has the unknown bits %#" PRIx64, unknown);
    return RAPT_OK;
}

RAPT_INLINE rapt_status check_fit(const char *name, int rule, int64_t value, int64_t planned) {
    RAPT_REQUIRE(rule != SAME || value == planned, "%s is %" PRId64 ", but the plan's is %" PRId64,
                 name, value, planned);
    RAPT_REQUIRE(rule != AT_MOST || value <= planned,
                 "%s is %" PRId64 ", but the plan was made for at most %" PRId64, name, value,
                 planned);
    bool bound = rule == SAME_USE || (rule == IF_PLANNED && value);
    RAPT_REQUIRE(!bound || !value == !planned, "%s is %s, but the plan was made with%s it", name,
                 value ? "set" : "not set", planned ? "" : "out");
    return RAPT_OK;
}

rapt_status rapt_problem_fits(const rapt_problem *planned, const rapt_problem *p) {
#define FITS(member, rule)                                                                         \
    RAPT_TRY(check_fit(#member, rule, (int64_t)p->member, (int64_t)planned->member));
    FITS(device, SAME)
    FITS(device_index, SAME)
    FITS(flags, SAME)
#define RAPT_TENSOR(id, member, ...)                                                               \
    RAPT_REQUIRE(p->member.type == planned->member.type, "%s.type is %s, but the plan's is %s",    \
                 #member, rapt_type_name(p->member.type), rapt_type_name(planned->member.type));
#define RAPT_ARRAY(member, keyword, words, forward, backward, plan, feature) FITS(member, plan)
#define RAPT_REAL(member, flag, plan, feature)                                                     \
    RAPT_TRY(check_fit(#member, plan, p->member != 0.0f, planned->member != 0.0f));
#define RAPT_HOST_POINTER(member, ...) FITS(member, SAME_USE)
#define RAPT_INTEGER(member, keyword, least, most, plan, feature) FITS(member, plan)
#define RAPT_DERIVED_INTEGER RAPT_INTEGER
#include "core/fields.def"
#undef FITS
    return RAPT_OK;
}
