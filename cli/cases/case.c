/* Lists of cases, and the rules that tie one key to another. What the library itself checks, such
 * as types and head counts, is left to it. */
#include "cases/case.h"

#include "cases/support.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAX_CASES 100000
#define MAX_NUMBERS (1 << 24)

#define OPTIONAL_OUTPUTS                                                                           \
    (BIT(T_LSE) | BIT(T_STATS) | BIT(T_MAX_LOGIT) | BIT(T_PROBS) | BIT(T_DROPOUT_MASK))
#define GRADIENTS (BIT(T_D_Q) | BIT(T_D_K) | BIT(T_D_V) | BIT(T_D_BIAS) | BIT(T_D_SINKS))

typedef struct owned_numbers {
    struct owned_numbers *next;
    int64_t total; /* in this block and the ones after it */
    int32_t values[];
} owned_numbers;

int32_t *case_list_numbers(case_list *owner, int64_t count) {
    int64_t total = count + (owner->numbers ? owner->numbers->total : 0);
    owned_numbers *block = NULL;
    if (total <= MAX_NUMBERS) block = malloc(sizeof *block + (size_t)count * sizeof(int32_t));
    if (!block) {
        rapt_fail(RAPT_OUT_OF_MEMORY, "the cases' lists may hold 2^24 numbers in all");
        return NULL;
    }
    block->next = owner->numbers;
    block->total = total;
    owner->numbers = block;
    return block->values;
}

void case_list_free(case_list *list) {
    while (list->numbers) {
        owned_numbers *next = list->numbers->next;
        free(list->numbers);
        list->numbers = next;
    }
    free(list->cases);
    *list = (case_list){0};
}

/* From flags: " --len-q 5 --qv" becomes "len_q=5 qv". */
char *case_keys_text(const attention_case *c) {
    char *text;
    size_t size;
    FILE *flags = open_text(&text, &size);
    case_print_flags(flags, c);
    fclose(flags);
    char *end = text;
    bool in_name = false;
    for (const char *at = text; *at; at++) {
        if (!strncmp(at, " --", 3)) {
            if (end > text) *end++ = ' ';
            in_name = true;
            at += 2;
        } else if (in_name && (*at == ' ' || *at == '-')) {
            in_name = *at == '-';
            *end++ = in_name ? '_' : '=';
        } else if (*at != '\'') {
            *end++ = *at;
        }
    }
    *end = '\0';
    return text;
}

int32_t number_at(number_list list, int64_t index, int32_t otherwise) {
    if (!list.count) return otherwise;
    return list.values[list.count == 1 ? 0 : index];
}

static int64_t packed_tokens(const case_sequences *s, int64_t batch) {
    int64_t total = 0;
    for (int64_t b = 0; b < batch; b++) total += number_at(s->lens, b, 0);
    return total;
}

/* The longest list gives the batch. A batch of 1 beside packed sequences is the tensor's. */
static rapt_status settle_batch(attention_case *c) {
    const number_list lists[] = {c->queries.lens,      c->queries.starts,  c->queries.lengths,
                                 c->queries.positions, c->keys.lens,       c->keys.starts,
                                 c->keys.lengths,      c->keys.positions,  c->new_keys.lens,
                                 c->new_keys.lengths,  c->rotary_positions};
    if (c->batch == 1 && (c->queries.lens.count || c->keys.lens.count)) c->batch = CASE_UNSET;
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) {
        if (lists[i].count <= 1) continue;
        if (c->batch == CASE_UNSET) c->batch = lists[i].count;
        RAPT_REQUIRE(lists[i].count == c->batch,
                     "a list has %" PRId64 " numbers, but must have 1 or the batch's %" PRId64,
                     lists[i].count, c->batch);
    }
    if (c->batch == CASE_UNSET) c->batch = 1;
    RAPT_REQUIRE(c->batch <= 1 << 20, "batch is %" PRId64 ", but a case's limit is 2^20", c->batch);
    return RAPT_OK;
}

static rapt_status check_sequences(const case_sequences *s, const char *side, int64_t batch,
                                   int64_t tokens) {
    RAPT_REQUIRE(tokens <= RAPT_MAX_LENGTH, "len_%s is %" PRId64 ", but the limit is 2^28", side,
                 tokens);
    int64_t packed = packed_tokens(s, batch);
    RAPT_REQUIRE(packed <= tokens,
                 "lens_%s add up to %" PRId64 ", more than the %" PRId64 " tokens", side, packed,
                 tokens);
    for (int64_t b = 0; b < batch; b++) {
        int64_t slot = number_at(s->lens, b, (int32_t)tokens);
        int64_t used = (int64_t)number_at(s->starts, b, 0) + number_at(s->lengths, b, 0);
        RAPT_REQUIRE(used <= slot,
                     "starts_%s and lengths_%s give sequence %" PRId64 " %" PRId64
                     " tokens, but it has room for %" PRId64,
                     side, side, b, used, slot);
        RAPT_REQUIRE(s->position + number_at(s->positions, b, 0) <= RAPT_MAX_LENGTH,
                     "position_%s and positions_%s pass the limit of 2^28", side, side);
    }
    return RAPT_OK;
}

/* Without lengths_k, the new keys exactly fill the cache. */
static rapt_status settle_append(case_list *owner, attention_case *c) {
    int32_t *filled = NULL;
    if (!c->keys.lengths.count) {
        filled = case_list_numbers(owner, c->batch + 1);
        if (!filled) return RAPT_OUT_OF_MEMORY;
    }
    for (int64_t b = 0; b < c->batch; b++) {
        int64_t room = number_at(c->keys.lens, b, (int32_t)c->len_k) -
                       number_at(c->keys.starts, b, 0) - number_at(c->keys.lengths, b, 0);
        int32_t added = number_at(c->new_keys.lens, b, (int32_t)c->append);
        added = number_at(c->new_keys.lengths, b, added);
        RAPT_REQUIRE(added <= room,
                     "sequence %" PRId64 " appends %d keys, but has room for %" PRId64, b, added,
                     room);
        if (filled) filled[b] = (int32_t)(room - added);
    }
    if (filled && c->batch) c->keys.lengths = (number_list){c->batch, filled};
    return RAPT_OK;
}

/* A key that only qualifies another must not be ignored in silence. */
static rapt_status check_qualifiers(const attention_case *c, bool has_fp8) {
    const struct {
        bool given, qualified;
        const char *rule;
    } rules[] = {
        {c->bias_type || c->grads & BIT(T_D_BIAS), c->bias, "bias_type and d_bias need bias"},
        {c->sinks_type || c->grads & BIT(T_D_SINKS), c->sinks, "sinks_type and d_sinks need sinks"},
        {c->block_q || c->block_k, c->block_mask, "block_q and block_k need block_mask"},
        {c->dropout_pointers, c->dropout > 0, "dropout_pointers needs dropout"},
        {c->length_sums, c->queries.lengths.count || c->keys.lengths.count,
         "length_sums needs lengths_q or lengths_k"},
        {c->new_keys.lengths.count, c->append, "lengths_new needs append"},
        {c->rotary_interleaved || c->rotary_fixed_query || c->rotary_positions.count, c->rotary,
         "rotary_interleaved, rotary_fixed_query and rotary_positions need rotary"},
        {c->descale, has_fp8, "descale needs an fp8 dtype or kv_type"},
        {c->token_descale, has_fp8, "token_descale needs an fp8 dtype or kv_type"},
        {c->shared_prefix, c->page, "shared_prefix needs page"},
        {c->key_block || c->shared_indices || c->any_indices, c->indices,
         "key_block, shared_indices and any_indices need indices"},
        {c->fp8_rows,
         c->heads_kv == 1 && c->dim_v == 512 && !c->kv_type &&
             ((c->fp8_rows == 656 && c->dim_qk == 576) || (c->fp8_rows == 584 && c->dim_qk == 512)),
         "fp8_rows must be 656 with dim_qk 576, or 584 with 512; it needs dim_v 512, heads_kv 1 "
         "and no kv_type"},
        {c->layout_of, c->layout, "layout_of needs layout"},
        {c->v_in_k, c->dim_v <= c->dim_qk, "v_in_k needs dim_v to be at most dim_qk"},
        {c->v_in_k, c->v_mean == 0, "v_in_k leaves v no mean of its own"},
        {c->page, !c->keys.lens.count, "page excludes lens_k: use lens_q and lengths_k"},
        {c->outputs, !(c->outputs & ~OPTIONAL_OUTPUTS),
         "outputs must be from: lse stats max_logit probs dropout_mask"},
        {c->grads, !(c->grads & ~GRADIENTS), "grads must be from: d_q d_k d_v d_bias d_sinks"},
    };
    for (size_t i = 0; i < sizeof rules / sizeof *rules; i++) {
        RAPT_REQUIRE(!rules[i].given || rules[i].qualified, "%s", rules[i].rule);
    }
    return RAPT_OK;
}

static rapt_status settle(case_list *owner, attention_case *c) {
    RAPT_TRY(settle_batch(c));
    if (c->len_q == CASE_UNSET) {
        c->len_q = c->queries.lens.count ? packed_tokens(&c->queries, c->batch) : 1024;
    }
    if (c->len_k == CASE_UNSET) {
        c->len_k = c->keys.lens.count ? packed_tokens(&c->keys, c->batch) : c->len_q;
    }
    if (!c->append) c->append = packed_tokens(&c->new_keys, c->batch);
    if (!c->heads_kv) c->heads_kv = c->heads_q;
    if (!c->dim_v) c->dim_v = c->dim_qk;
    if (c->fp8_rows) c->v_in_k = true;
    RAPT_REQUIRE(c->heads_q && c->dim_qk, "heads_q and dim_qk must be at least 1");
    RAPT_TRY(check_sequences(&c->queries, "q", c->batch, c->len_q));
    RAPT_TRY(check_sequences(&c->keys, "k", c->batch, c->len_k));
    RAPT_TRY(check_sequences(&c->new_keys, "new", c->batch, c->append));
    if (c->append) RAPT_TRY(settle_append(owner, c));

    bool has_fp8 = c->dtype >= RAPT_E4M3 || c->kv_type >= RAPT_E4M3;
    RAPT_TRY(check_qualifiers(c, has_fp8));
    bool forward_only = has_fp8 || c->page || c->cache_index || c->append || c->rotary || c->qv ||
                        c->drafts || c->fp8_rows;
    if (!c->passes) c->passes = forward_only ? PASS_FORWARD : PASS_FORWARD | PASS_BACKWARD;
    c->unnamed = !c->name[0];
    if (c->unnamed) {
        snprintf(c->name, sizeof c->name, "b%d-h%d-%dx%d-d%d%s", (int)c->batch, (int)c->heads_q,
                 (int)c->len_q, (int)c->len_k, (int)c->dim_qk,
                 c->mask == MASK_CAUSAL || c->mask == MASK_CAUSAL_TOP_LEFT ? "-causal" : "");
    }
    return RAPT_OK;
}

rapt_status case_list_add(case_list *list, const attention_case *c) {
    attention_case settled = *c;
    RAPT_TRY(settle(list, &settled));
    RAPT_REQUIRE(list->count < MAX_CASES, "there are more than %d cases", MAX_CASES);
    if (list->count == list->capacity) {
        int64_t capacity = list->capacity ? 2 * list->capacity : 16;
        attention_case *cases = realloc(list->cases, (size_t)capacity * sizeof *cases);
        if (!cases) return rapt_fail(RAPT_OUT_OF_MEMORY, "no memory for the cases");
        list->cases = cases;
        list->capacity = capacity;
    }
    list->cases[list->count++] = settled;
    return RAPT_OK;
}
