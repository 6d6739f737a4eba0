/* What rapt_store refuses. */
#include "rules/store.h"

#include "core/tensors.h"

/* The keys' tensors or the values', with their names. */
typedef struct half {
    const rapt_tensor *rows, *cache, *descale, *token_descale;
    const char *rows_name, *cache_name, *descale_name, *token_descale_name;
    int64_t dim;
} half;

static bool is_set(const rapt_tensor *t) {
    return t->type || t->data;
}

static rapt_status check_descale(const half *h, const rapt_tensor *t,
                                 const rapt_tensor_rule *rule) {
    if (!is_set(t)) return RAPT_OK;
    RAPT_REQUIRE(rapt_is_fp8(h->cache->type), "%s needs an fp8 %s", rule->name, h->cache_name);
    RAPT_REQUIRE(!rapt_is_fp8(h->rows->type),
                 "%s is set, but %s is already fp8, and is stored as it is", rule->name,
                 h->rows_name);
    return rapt_tensor_check(t, rule, RAPT_RUNNING);
}

static rapt_status check_half(const rapt_store_problem *p, const half *h) {
    bool narrow = rapt_is_fp8(h->cache->type);
    const rapt_tensor_rule cache = {h->cache_name,
                                    {p->page_count, p->page_size, p->heads, h->dim},
                                    RAPT_FLOAT_TYPES | RAPT_FP8_TYPES |
                                        (h->cache == &p->k_cache ? RAPT_ROW_TYPES : 0),
                                    0xf};
    const rapt_tensor_rule rows = {h->rows_name,
                                   {1, p->tokens, p->heads, h->dim},
                                   RAPT_FLOAT_TYPES | (narrow ? RAPT_TYPE_BIT(h->cache->type) : 0),
                                   0};
    const rapt_tensor_rule descale = {
        h->descale_name, {1, 1, p->heads, 1}, RAPT_TYPE_BIT(RAPT_F32), 0};
    const rapt_tensor_rule token_descale = {
        h->token_descale_name, {p->page_count, p->page_size, p->heads, 1}, descale.types, 0xf};
    RAPT_TRY(rapt_tensor_check(h->cache, &cache, RAPT_RUNNING));
    if (rapt_is_fp8_rows(h->cache->type)) {
        const char *kind = rapt_type_name(h->cache->type);
        RAPT_TRY(rapt_fp8_rows_check(cache.name, h->cache, cache.extent));
        RAPT_REQUIRE(!is_set(&p->v) && !is_set(h->descale) && !is_set(h->token_descale),
                     "k_cache is %s, which holds its own values and scales, so v and the descales "
                     "cannot be set",
                     kind);
    }
    RAPT_TRY(rapt_tensor_check(h->rows, &rows, RAPT_RUNNING));
    RAPT_TRY(check_descale(h, h->descale, &descale));
    return check_descale(h, h->token_descale, &token_descale);
}

static rapt_status check_slots(const rapt_store_problem *p) {
    RAPT_REQUIRE(!p->slots || !p->wide_slots, "slots and wide_slots cannot both be set");
    RAPT_REQUIRE(p->slots || p->wide_slots || !p->tokens, "slots or wide_slots must be set");
    RAPT_REQUIRE((uintptr_t)p->slots % sizeof *p->slots == 0 &&
                     (uintptr_t)p->wide_slots % sizeof *p->wide_slots == 0 &&
                     (uintptr_t)p->faults % sizeof *p->faults == 0,
                 "slots or faults is not aligned to its elements");
    for (int64_t token = 0; p->flags & RAPT_CHECK_INDICES && token < p->tokens; token++) {
        int64_t slot = rapt_slot_of(p, token);
        RAPT_REQUIRE(!rapt_slot_is_bad(p, slot),
                     "slots[%" PRId64 "] is %" PRId64 ", but must be -1 or one of the %" PRId64
                     " slots of k_cache",
                     token, slot, p->page_count * p->page_size);
    }
    return RAPT_OK;
}

rapt_status rapt_store_read(const rapt_store_problem *given, rapt_store_problem *p) {
    RAPT_TRY(rapt_struct_read("problem", given, offsetof(rapt_store_problem, v), p, sizeof *p));
    RAPT_TRY(rapt_device_check(p->device, p->device_index));
    RAPT_REQUIRE(!p->flags || (p->flags == RAPT_CHECK_INDICES && p->device == RAPT_CPU),
                 "flags is %#" PRIx64 ", but a store takes only RAPT_CHECK_INDICES, on the CPU",
                 p->flags);
    RAPT_IN_RANGE(tokens, 0, RAPT_MAX_LENGTH);
    RAPT_IN_RANGE(heads, 1, RAPT_MAX_LENGTH);
    RAPT_IN_RANGE(dim_k, 1, RAPT_MAX_LENGTH);
    RAPT_IN_RANGE(page_count, p->tokens > 0, INT32_MAX);
    RAPT_IN_RANGE(page_size, 1, RAPT_MAX_LENGTH);
    RAPT_REQUIRE(p->tokens * p->heads <= INT32_MAX,
                 "tokens times heads is %" PRId64 ", but must be under 2^31", p->tokens * p->heads);
    const half keys = {&p->k,   &p->k_cache, &p->k_descale, &p->k_token_descale,
                       "k",     "k_cache",   "k_descale",   "k_token_descale",
                       p->dim_k};
    const half values = {&p->v,   &p->v_cache, &p->v_descale, &p->v_token_descale,
                         "v",     "v_cache",   "v_descale",   "v_token_descale",
                         p->dim_v};
    RAPT_TRY(check_half(p, &keys));
    if (is_set(&p->v) || is_set(&p->v_cache) || is_set(&p->v_descale) ||
        is_set(&p->v_token_descale) || p->dim_v) {
        RAPT_REQUIRE(p->v.type && p->v_cache.type, "storing values needs both v and v_cache");
        RAPT_IN_RANGE(dim_v, 1, RAPT_MAX_LENGTH);
        RAPT_TRY(check_half(p, &values));
    }
    return check_slots(p);
}
