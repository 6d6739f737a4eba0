/* The keys of a case. One table serves flags, columns, the `extra` column and the help. */
#include "cases/captures.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define MAX_LIST (1 << 20)

typedef enum key_kind {
    TEXT,
    COUNT,
    REAL,
    SWITCH,
    CHOICE,
    SET,
    AXES,
    LIST,
    FUNCTION,
    CAPTURES
} key_kind;

typedef struct case_key {
    const char *name;
    key_kind kind;
    size_t offset;
    const char *const *words; /* of a choice or set: each may have other spellings after a bar */
    const char *help;
} case_key;

const char *const tensor_names[TENSOR_COUNT + 1] = {
#define RAPT_TENSOR(id, member, ...) #member,
#include "core/fields.def"
    NULL};

static const char *const types[] = {
    "",  "fp32|f32|float32", "fp16|f16|float16", "bf16|bfloat16", "e4m3|fp8", "e4m3fnuz|e4m3-fnuz",
    NULL};
static const char *const passes[] = {"fwd|forward", "bwd|backward", NULL};
static const char *const masks[] = {"none", "causal", "causal-top-left", "top-left", NULL};
static const char *const layouts[] = {"dense",   "heads-first", "padded",
                                      "strided", "unaligned",   NULL};
static const char *const switches[] = {"0|no|false|off", "1|yes|true|on", NULL};

#define AT(field) offsetof(attention_case, field)

static const case_key keys[] = {
    {"name", TEXT, AT(name), NULL, "what reports call the case"},
    {"group", TEXT, AT(group), NULL, "a name for a set of cases"},
    {"passes", SET, AT(passes), passes, "fwd, bwd or fwd/bwd (default: all that apply)"},
    {"dtype", CHOICE, AT(dtype), types, "of q: fp32, fp16, bf16 (default), e4m3 or e4m3fnuz"},
    {"batch", COUNT, AT(batch), NULL, "sequences (default 1)"},
    {"heads_q", COUNT, AT(heads_q), NULL, "query heads (default 8); also --heads"},
    {"heads_kv", COUNT, AT(heads_kv), NULL, "key and value heads (default: heads_q)"},
    {"len_q", COUNT, AT(len_q), NULL, "queries (default 1024); also --len; 4k means 4096"},
    {"len_k", COUNT, AT(len_k), NULL, "keys, or a cache's capacity (default: len_q)"},
    {"dim_qk", COUNT, AT(dim_qk), NULL, "head dim of q and k (default 64); also --dim"},
    {"dim_v", COUNT, AT(dim_v), NULL, "head dim of v (default: dim_qk)"},
    {"mask", CHOICE, AT(mask), masks, "none, causal, causal-top-left or top-left; also --causal"},
    {"kernels", TEXT, AT(kernels), NULL, "kernel settings; in extra, they take the rest of it"},
    {"window", COUNT, AT(window), NULL, "keys seen to the left"},
    {"window_right", COUNT, AT(window_right), NULL, "keys seen to the right"},
    {"chunk", COUNT, AT(chunk), NULL, "attend within chunks of this many positions"},
    {"scale", REAL, AT(scale), NULL, "softmax scale"},
    {"softcap", REAL, AT(softcap), NULL, "cap on the scores"},
    {"lens_q", LIST, AT(queries.lens), NULL, "packed queries, as 37/500x63; lens sets both sides"},
    {"lens_k", LIST, AT(keys.lens), NULL, "packed keys"},
    {"lengths_q", LIST, AT(queries.lengths), NULL, "queries that count in each sequence"},
    {"lengths_k", LIST, AT(keys.lengths), NULL, "keys that count in each sequence"},
    {"length_sums", SWITCH, AT(length_sums), switches, "pass those lengths as running sums"},
    {"starts_q", LIST, AT(queries.starts), NULL, "left padding of the queries"},
    {"starts_k", LIST, AT(keys.starts), NULL, "left padding of the keys"},
    {"position_q", COUNT, AT(queries.position), NULL, "position of the first query"},
    {"position_k", COUNT, AT(keys.position), NULL, "position of the first key"},
    {"positions_q", LIST, AT(queries.positions), NULL, "each sequence's addition to position_q"},
    {"positions_k", LIST, AT(keys.positions), NULL, "each sequence's addition to position_k"},
    {"max_length_q", COUNT, AT(queries.max_length), NULL, "the hint (default: the true maximum)"},
    {"max_length_k", COUNT, AT(keys.max_length), NULL, "the same for keys"},
    {"bias", AXES, AT(bias), NULL, "its shape: BxHxQxK with 1 for each broadcast axis"},
    {"bias_type", CHOICE, AT(bias_type), types, "(default: dtype)"},
    {"bool_mask", AXES, AT(bool_mask), NULL, "a random boolean mask of this shape"},
    {"block_mask", AXES, AT(block_mask), NULL, "a random block mask of this shape"},
    {"block_q", COUNT, AT(block_q), NULL, "its block's height (default 128)"},
    {"block_k", COUNT, AT(block_k), NULL, "its block's width (default 128)"},
    {"drafts", COUNT, AT(drafts), NULL, "a random draft_mask of this width"},
    {"indices", COUNT, AT(indices), NULL, "each query lists this many of the keys that it sees"},
    {"key_block", COUNT, AT(key_block), NULL, "the keys that one index stands for (default 1)"},
    {"shared_indices", SWITCH, AT(shared_indices), switches, "one list for all KV heads"},
    {"any_indices", SWITCH, AT(any_indices), switches, "lists with hidden keys, repeats and gaps"},
    {"score_mod", FUNCTION, AT(score_mod), NULL,
     "a score function; in extra, write \\x20 for a space"},
    {"mask_mod", FUNCTION, AT(mask_mod), NULL, "a mask function"},
    {"captured", CAPTURES, AT(captured), NULL, "what they read, as table:bf16:16x4095/width=128"},
    {"alibi", AXES, AT(alibi), NULL, "slopes: H or BxH"},
    {"sinks", AXES, AT(sinks), NULL, "sink logits: H or BxH"},
    {"sinks_type", CHOICE, AT(sinks_type), types, "(default fp32)"},
    {"dropout", REAL, AT(dropout), NULL, "probability"},
    {"dropout_pointers", SWITCH, AT(dropout_pointers), switches, "seed and offset in memory"},
    {"first_batch", COUNT, AT(first_batch), NULL, "of a shard, for dropout"},
    {"first_head", COUNT, AT(first_head), NULL, "of a shard, for dropout"},
    {"outputs", SET, AT(outputs), tensor_names, "of lse, stats, max_logit, probs, dropout_mask"},
    {"grads", SET, AT(grads), tensor_names, "of d_q, d_k, d_v, d_bias, d_sinks (default: all)"},
    {"d_lse", SWITCH, AT(d_lse), switches, "give the LSE a gradient"},
    {"kv_type", CHOICE, AT(kv_type), types, "(default: dtype)"},
    {"out_type", CHOICE, AT(out_type), types, "(default: dtype, or bf16 from fp8)"},
    {"d_out_type", CHOICE, AT(d_out_type), types, "(default: dtype)"},
    {"grad_type", CHOICE, AT(grad_type), types, "(default: each input's)"},
    {"descale", AXES, AT(descale), NULL, "factors for each fp8 tensor: 1, H or BxH"},
    {"token_descale", SWITCH, AT(token_descale), switches, "a factor for each cached fp8 token"},
    {"fp8_rows", COUNT, AT(fp8_rows), NULL, "DeepSeek's cache rows of 656 or 584 bytes"},
    {"page", COUNT, AT(page), NULL, "page size of a paged cache, with pages shuffled"},
    {"shared_prefix", COUNT, AT(shared_prefix), NULL, "first keys that lie in the same pages"},
    {"cache_index", SWITCH, AT(cache_index), switches, "shuffle the cache's entries"},
    {"append", COUNT, AT(append), NULL, "new keys to append"},
    {"lens_new", LIST, AT(new_keys.lens), NULL, "packed new keys"},
    {"lengths_new", LIST, AT(new_keys.lengths), NULL, "new keys that count in each sequence"},
    {"rotary", COUNT, AT(rotary), NULL, "dims to rotate"},
    {"rotary_interleaved", SWITCH, AT(rotary_interleaved), switches, "rotate adjacent pairs"},
    {"rotary_fixed_query", SWITCH, AT(rotary_fixed_query), switches, "one angle for all queries"},
    {"rotary_positions", LIST, AT(rotary_positions), NULL, "each sequence's first table row"},
    {"qv", SWITCH, AT(qv), switches, "latent attention with a separate qv"},
    {"v_in_k", SWITCH, AT(v_in_k), switches, "v is a view of k's first dim_v columns"},
    {"splits", COUNT, AT(splits), NULL, "parts to split the keys into"},
    {"reserved_sms", COUNT, AT(reserved_sms), NULL, "multiprocessors to leave free"},
    {"deterministic", SWITCH, AT(deterministic), switches, "repeatable backward"},
    {"invariant", SWITCH, AT(invariant), switches, "bits that do not depend on batching"},
    {"any_layout", SWITCH, AT(any_layout), switches, "plan for any strides"},
    {"fast_accumulate", SWITCH, AT(fast_accumulate), switches, "fp8 sums in the tensor cores"},
    {"tangents", SWITCH, AT(tangents), switches, "compile only: the passes' tangents as well"},
    {"layout", CHOICE, AT(layout), layouts, "dense, heads-first, padded, strided or unaligned"},
    {"layout_of", SET, AT(layout_of), tensor_names,
     "tensors that have it, as q/d_v (default: all)"},
    {"amplitude", REAL, AT(amplitude), NULL, "standard deviation of q and k (default 1)"},
    {"v_mean", REAL, AT(v_mean), NULL, "mean of v"},
    {"input_seed", COUNT, AT(seed), NULL, "of the random inputs and of dropout"},
};

#define KEY_COUNT (sizeof keys / sizeof *keys)

void case_init(attention_case *c) {
    *c = (attention_case){.dtype = RAPT_BF16,
                          .batch = CASE_UNSET,
                          .heads_q = 8,
                          .len_q = CASE_UNSET,
                          .len_k = CASE_UNSET,
                          .dim_qk = 64,
                          .window = CASE_UNSET,
                          .window_right = CASE_UNSET,
                          .scale = NAN,
                          .amplitude = 1};
}

static int folded(char c) {
    return c == '-' || c == ' ' ? '_' : tolower((unsigned char)c);
}

/* Whether text[0..length) is one of the spellings, whatever its case and its kind of dash. */
static bool spells(const char *spellings, const char *text, size_t length) {
    while (*spellings) {
        size_t size = strcspn(spellings, "|");
        size_t same = 0;
        while (same < size && same < length && folded(spellings[same]) == folded(text[same]))
            same++;
        if (same == size && same == length) return true;
        spellings += size + (spellings[size] == '|');
    }
    return false;
}

static bool is_word(const char *spellings, const char *text) {
    return spells(spellings, text, strlen(text));
}

static const case_key *find_key(const char *name) {
    if (is_word("heads", name)) name = "heads_q";
    if (is_word("len", name)) name = "len_q";
    if (is_word("dim", name)) name = "dim_qk";
    for (size_t i = 0; i < KEY_COUNT; i++) {
        if (is_word(keys[i].name, name)) return &keys[i];
    }
    return NULL;
}

bool case_has_key(const char *key, bool *is_switch) {
    const case_key *found = find_key(key);
    *is_switch = (found && found->kind == SWITCH) || is_word("causal", key);
    return found || is_word("causal|lens|extra", key);
}

bool case_same_key(const char *a, const char *b) {
    const case_key *key = find_key(is_word("causal", a) ? "mask" : a);
    return key ? key == find_key(is_word("causal", b) ? "mask" : b) : spells(a, b, strlen(b));
}

bool case_is_remark(const char *column) {
    return *column == '#' || is_word("note|notes|comment|comments|remark|remarks", column);
}

bool case_needs_key(const char *key) {
    const case_key *found = find_key(key);
    return found && is_word("dtype|batch|heads_q|len_q|len_k|dim_qk|mask", found->name);
}

static rapt_status refuse(const case_key *key, const char *value, const char *rule) {
    return rapt_fail(RAPT_INVALID_ARGUMENT, "%s is \"%.60s\", but must be %s", key->name, value,
                     rule);
}

/* Reads 4096, 4096.0, 4k or, if `grouped`, 4,096. Returns null if there is no such number. */
static const char *read_count(const char *text, bool grouped, int64_t *count) {
    if (!isdigit((unsigned char)*text)) return NULL;
    *count = 0;
    for (; isdigit((unsigned char)*text); text++) {
        *count = *count * 10 + (*text - '0');
        if (*count > INT32_MAX) return NULL;
        if (grouped && text[1] == ',' && strspn(text + 2, "0123456789") == 3) {
            *count = *count * 10 + (text[2] - '0');
            text += 2;
        }
    }
    /* 1.000 may be a thousand. */
    size_t zeros = *text == '.' ? strspn(text + 1, "0") : 0;
    if (zeros == 1 || zeros == 2) text += 1 + zeros;
    if (folded(*text) == 'k') {
        *count *= 1024;
        text++;
    }
    return *count <= INT32_MAX ? text : NULL;
}

/* Takes a decimal comma, but not in 1,000, where it may mark thousands. */
static rapt_status read_real(const case_key *key, const char *value, double *real) {
    char text[64], *end;
    bool whole = snprintf(text, sizeof text, "%s", value) < (int)sizeof text;
    char *comma = strchr(text, ',');
    if (comma && (strlen(comma) != 4 || strtol(text, NULL, 10) == 0)) *comma = '.';
    *real = strtod(text, &end);
    if (whole && !*end && fabs(*real) < 1e38) return RAPT_OK;
    return refuse(key, value, "a finite number, such as 0.25");
}

static rapt_status read_words(const case_key *key, const char *value, int64_t *result) {
    *result = 0;
    for (const char *at = value; *at; at += strspn(at, "/,;+ ")) {
        size_t length = key->kind == SET ? strcspn(at, "/,;+ ") : strlen(at);
        int index = 0;
        while (key->words[index] && !spells(key->words[index], at, length)) index++;
        if (!key->words[index]) {
            char rule[400] = "from:";
            for (const char *const *word = key->words; *word; word++) {
                size_t used = strlen(rule);
                if (!**word) continue;
                snprintf(rule + used, sizeof rule - used, " %.*s", (int)strcspn(*word, "|"), *word);
            }
            return refuse(key, value, rule);
        }
        *result |= key->kind == SET ? BIT(index) : index;
        at += length;
    }
    return RAPT_OK;
}

static const struct {
    char letter;
    int axis;
} axis_letters[] = {{'B', AXIS_BATCH}, {'H', AXIS_HEAD}, {'Q', AXIS_QUERY}, {'K', AXIS_KEY}};

static bool is_per_head(const case_key *key) {
    return key->offset == AT(alibi) || key->offset == AT(sinks) || key->offset == AT(descale);
}

/* Shapes are aligned at their last axis, as in NumPy. */
static rapt_status read_axes(const case_key *key, const char *value, int64_t *axes) {
    int rank = is_per_head(key) ? 2 : 4;
    size_t length = strlen(value);
    bool valid = length % 2 == 1 && length < 2 * (size_t)rank;
    *axes = AXES_GIVEN;
    for (size_t i = 0; valid && i < length; i += 2) {
        size_t axis = (size_t)rank - (length + 1 - i) / 2;
        bool varies = toupper((unsigned char)value[i]) == axis_letters[axis].letter;
        valid = (varies || value[i] == '1') && (i + 1 == length || folded(value[i + 1]) == 'x');
        if (varies) *axes |= axis_letters[axis].axis;
    }
    if (valid) return RAPT_OK;
    return refuse(key, value, rank == 2 ? "1, H, Bx1 or BxH" : "BxHxQxK, with 1 for any letter");
}

/* Counts the list's numbers, and stores them if there is room given. Returns -1 on bad text. */
static int64_t scan_list(const char *text, int32_t *values) {
    int64_t total = 0;
    for (;; text++) {
        int64_t value, repeats = 1;
        text = read_count(text, false, &value);
        if (text && folded(*text) == 'x') text = read_count(text + 1, false, &repeats);
        if (!text || !repeats || total + repeats > MAX_LIST) return -1;
        for (int64_t i = 0; values && i < repeats; i++) values[total + i] = (int32_t)value;
        total += repeats;
        if (*text != '/') return *text ? -1 : total;
    }
}

static rapt_status read_list(case_list *owner, const case_key *key, const char *value,
                             number_list *list) {
    int64_t count = scan_list(value, NULL);
    if (count < 0) return refuse(key, value, "at most 2^20 whole numbers, as in 37/500x63");
    int32_t *values = case_list_numbers(owner, count);
    if (!values) return RAPT_OUT_OF_MEMORY;
    scan_list(value, values);
    *list = (number_list){count, values};
    return RAPT_OK;
}

static rapt_status read_text(const case_key *key, const char *value, char *field) {
    if (strlen(value) >= CASE_TEXT) return refuse(key, value, "under 200 bytes long");
    for (const char *at = value; *at; at++) {
        if (iscntrl((unsigned char)*at)) return refuse(key, "...", "free of control characters");
    }
    snprintf(field, CASE_TEXT, "%s", value);
    return RAPT_OK;
}

static rapt_status set_extra(case_list *owner, attention_case *c, const char *extra) {
    char *copy = strdup(extra);
    if (!copy) return rapt_fail(RAPT_OUT_OF_MEMORY, "no memory for the extra column");
    rapt_status status = RAPT_OK;
    char *at = copy + strspn(copy, " ,;");
    while (*at && !status) {
        char *name = at;
        char *name_end = at + strcspn(at, " ,;=");
        at = name_end + strspn(name_end, " ");
        const char *value = NULL;
        if (*at == '=') {
            at += 1 + strspn(at + 1, " ");
            value = at;
            at += spells("kernels", name, (size_t)(name_end - name)) ? strlen(at)
                                                                     : strcspn(at, " ,;");
            if (*at) *at++ = '\0';
        }
        at += strspn(at, " ,;");
        *name_end = '\0';
        bool is_switch;
        if (!case_has_key(name, &is_switch) || is_word("extra", name)) {
            status = rapt_fail(
                RAPT_INVALID_ARGUMENT,
                "extra has \"%.60s\", which is no key (rapt check --help lists them)", name);
        } else if (value ? !*value : !is_switch) {
            status = rapt_fail(RAPT_INVALID_ARGUMENT, "extra has %s, which needs =VALUE", name);
        } else {
            status = case_set(owner, c, name, value ? value : "1");
        }
    }
    free(copy);
    return status;
}

rapt_status case_set(case_list *owner, attention_case *c, const char *key, const char *value) {
    if (!*value || !strcmp(value, "-")) return RAPT_OK;
    if (is_word("extra", key)) return set_extra(owner, c, value);
    if (is_word("lens", key)) {
        RAPT_TRY(case_set(owner, c, "lens_q", value));
        c->keys.lens = c->queries.lens;
        return RAPT_OK;
    }
    if (is_word("causal", key)) {
        static const case_key causal = {"causal", SWITCH, AT(mask), switches, ""};
        return read_words(&causal, value, &c->mask);
    }
    const case_key *k = find_key(key);
    if (!k) return rapt_fail(RAPT_INVALID_ARGUMENT, "\"%.60s\" is not a key of a case", key);
    void *field = (char *)c + k->offset;
    switch (k->kind) {
    case TEXT:
        return read_text(k, value, field);
    case COUNT: {
        const char *end = read_count(value, true, field);
        return end && !*end ? RAPT_OK : refuse(k, value, "a whole number from 0 to 2^31 - 1");
    }
    case REAL:
        return read_real(k, value, field);
    case AXES:
        return read_axes(k, value, field);
    case LIST:
        return read_list(owner, k, value, field);
    case FUNCTION:
        return case_read_function(owner, value, field);
    case CAPTURES:
        return case_read_captures(owner, value, field);
    default:
        return read_words(k, value, field);
    }
}

static void print_words(FILE *file, const case_key *key, int64_t value) {
    const char *separator = "";
    for (int i = 0; key->words[i]; i++) {
        if (key->kind == SET ? !(value & BIT(i)) : value != i) continue;
        fprintf(file, "%s%.*s", separator, (int)strcspn(key->words[i], "|"), key->words[i]);
        separator = "/";
    }
}

static void print_list(FILE *file, number_list list) {
    for (int64_t i = 0, run; i < list.count; i += run) {
        for (run = 1; i + run < list.count && list.values[i + run] == list.values[i];) run++;
        fprintf(file, "%s%d", i ? "/" : "", list.values[i]);
        if (run > 1) fprintf(file, "x%" PRId64, run);
    }
}

static void print_value(FILE *file, const case_key *key, const void *field) {
    switch (key->kind) {
    case TEXT:
        fputc('\'', file);
        for (const char *at = field; *at; at++) {
            if (*at == '\'') fputs("'\\'", file);
            fputc(*at, file);
        }
        fputc('\'', file);
        break;
    case COUNT:
        fprintf(file, "%" PRId64, *(const int64_t *)field);
        break;
    case REAL:
        fprintf(file, "%.9g", *(const double *)field);
        break;
    case AXES:
        for (int axis = 0; axis < (is_per_head(key) ? 2 : 4); axis++) {
            bool varies = *(const int64_t *)field & axis_letters[axis].axis;
            fprintf(file, "%s%c", axis ? "x" : "", varies ? axis_letters[axis].letter : '1');
        }
        break;
    case LIST:
        print_list(file, *(const number_list *)field);
        break;
    case FUNCTION:
        case_print_function(file, (const char *)((const number_list *)field)->values);
        break;
    case CAPTURES:
        fputs(((const case_captures *)(const void *)((const number_list *)field)->values)->text,
              file);
        break;
    default:
        print_words(file, key, *(const int64_t *)field);
    }
}

void case_print_flags(FILE *file, const attention_case *c) {
    attention_case defaults;
    case_init(&defaults);
    for (size_t i = 0; i < KEY_COUNT; i++) {
        const case_key *key = &keys[i];
        const char *field = (const char *)c + key->offset;
        if (key->offset == AT(name) || key->offset == AT(group)) continue;
        /* Every other kind starts with eight bytes that tell whether it is set. */
        bool unset =
            key->kind == TEXT ? !*field : !memcmp(field, (char *)&defaults + key->offset, 8);
        if (unset && !case_needs_key(key->name)) continue;
        fputs(" --", file);
        for (const char *at = key->name; *at; at++) fputc(*at == '_' ? '-' : *at, file);
        if (key->kind == SWITCH) continue;
        fputc(' ', file);
        print_value(file, key, field);
    }
}

void case_print_keys(FILE *file) {
    for (size_t i = 0; i < KEY_COUNT; i++)
        fprintf(file, "  %-19s %s\n", keys[i].name, keys[i].help);
}
