/* A case: one attention problem as a person describes it, by flags or by a row of a file.
 *
 * Functions that fail leave their reason in rapt_last_error(). */
#ifndef RAPT_CLI_CASE_H
#define RAPT_CLI_CASE_H

#include "core/error.h"

#include <stdbool.h>
#include <stdio.h>

#define CASE_TEXT 200
#define CASE_UNSET (-1)

enum { PASS_FORWARD = 1 << RAPT_FORWARD, PASS_BACKWARD = 1 << RAPT_BACKWARD };
enum { MASK_NONE, MASK_CAUSAL, MASK_CAUSAL_TOP_LEFT, MASK_TOP_LEFT };
enum { LAYOUT_DENSE, LAYOUT_HEADS_FIRST, LAYOUT_PADDED, LAYOUT_STRIDED, LAYOUT_UNALIGNED };

/* The axes along which an optional tensor varies; it is broadcast along the others. */
enum { AXIS_BATCH = 1, AXIS_QUERY = 2, AXIS_HEAD = 4, AXIS_KEY = 8, AXES_GIVEN = 16 };

/* The tensors of rapt_problem. Sets of them are bit masks. */
typedef enum tensor_id {
#define RAPT_TENSOR(id, ...) T_##id,
#include "core/fields.def"
    TENSOR_COUNT
} tensor_id;

#define BIT(n) (INT64_C(1) << (n))

extern const char *const tensor_names[TENSOR_COUNT + 1];

/* One number for each sequence, or one for all. The case_list owns the values. */
typedef struct number_list {
    int64_t count;
    const int32_t *values;
} number_list;

/* Mirrors rapt_sequences; `lens` are the slots of a packed axis. */
typedef struct case_sequences {
    number_list lens, starts, lengths, positions;
    int64_t position, max_length;
} case_sequences;

/* Each field is a key of the table in case_keys.c, which says what it means. Zero is "off". */
typedef struct attention_case {
    char name[CASE_TEXT], group[CASE_TEXT], kernels[CASE_TEXT];
    int64_t passes, dtype, batch, heads_q, heads_kv, len_q, len_k, dim_qk, dim_v, mask;
    int64_t window, window_right, chunk; /* a window side may be CASE_UNSET */
    double scale, softcap, dropout;      /* a scale of NaN is the default */
    case_sequences queries, keys, new_keys;
    int64_t length_sums;
    number_list score_mod, mask_mod, captured; /* two texts and a case_captures: see captures.h */
    int64_t bias, bias_type, bool_mask, block_mask, block_q, block_k, drafts, alibi, sinks,
        sinks_type;
    int64_t dropout_pointers, first_batch, first_head;
    int64_t outputs, grads, d_lse, kv_type, out_type, d_out_type, grad_type, descale;
    int64_t token_descale, shared_prefix;
    int64_t indices, key_block, shared_indices, any_indices, fp8_rows;
    int64_t page, cache_index, append, rotary, rotary_interleaved, rotary_fixed_query;
    number_list rotary_positions;
    int64_t qv, v_in_k, splits, reserved_sms;
    int64_t deterministic, invariant, any_layout, fast_accumulate, tangents;
    int64_t layout, layout_of, seed;
    double amplitude, v_mean;
    bool unnamed; /* not a key: the name is a default one */
} attention_case;

/* Starts zeroed. */
typedef struct case_list {
    attention_case *cases;
    int64_t count, capacity;
    struct owned_numbers *numbers;
    /* Optional: whether a row of a table will not be used, so that flags need not suit it. */
    bool (*is_left_out)(const void *chooser, const attention_case *c);
    const void *chooser;
} case_list;

/* case_keys.c: one key at a time. */
void case_init(attention_case *c);
bool case_has_key(const char *key, bool *is_switch);
bool case_same_key(const char *a, const char *b);
/* Whether a column is for people only. */
bool case_is_remark(const char *column);
/* Whether an empty cell under this key is more likely a slip than a wish for the default. */
bool case_needs_key(const char *key);
rapt_status case_set(case_list *owner, attention_case *c, const char *key, const char *value);
/* The flags that give this case again, quoted for a shell. */
void case_print_flags(FILE *file, const attention_case *c);
void case_print_keys(FILE *file);

/* case.c: whole cases. Adding one fills in its defaults and checks that its keys agree. */
rapt_status case_list_add(case_list *list, const attention_case *c);
void case_list_free(case_list *list);
int32_t *case_list_numbers(case_list *owner, int64_t count);
/* Its keys as in an `extra` column, without its name and group. The caller frees the text. */
char *case_keys_text(const attention_case *c);
int32_t number_at(number_list list, int64_t index, int32_t otherwise);

/* names.c: where different cases have one default name, adds what differs after a plus sign. */
void case_list_tell_apart(case_list *list);

/* case_file.c: appends the rows of a table. `changes` is null, or key and value pairs ending in
 * null that are laid over every row. `origin` names the text in messages. */
rapt_status case_parse_text(const char *text, size_t size, const char *origin,
                            const char *const *changes, case_list *list);
rapt_status case_read_file(const char *path, const char *const *changes, case_list *list);

/* workload.c: the case as a problem to plan. Its pointers lead nowhere, and its `kernels` is the
 * case's own. Planning backward is meant only when c->passes has PASS_BACKWARD. */
rapt_status case_problem(const attention_case *c, rapt_device device, rapt_pass pass,
                         rapt_problem *problem);

#endif
