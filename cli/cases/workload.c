/* From a case to the shapes of its arrays, and from those to a rapt_problem. */
#include "cases/workload.h"

#include "cases/captures.h"
#include "core/fields.h"

#include <math.h>
#include <string.h>

#define ALL_AXES (AXIS_BATCH | AXIS_QUERY | AXIS_HEAD | AXIS_KEY)
#define BROADCAST (-1)
#define MAX_ELEMENTS 0x1p40
#define MAX_DECODING_QUERIES 16

/* Aligned as an allocation is, so that planning sees the alignment that a run will have. */
static _Alignas(256) char nowhere[256];

static const struct {
    size_t offset;
    rapt_axis axes[4];
    unsigned role[2]; /* by pass */
} tensors[TENSOR_COUNT] = {
#define RAPT_TENSOR(id, member, batch, token, head, last, types, forward, backward, feature)       \
    {offsetof(rapt_problem, member), {batch, token, head, last}, {forward, backward}},
#include "core/fields.def"
};

typedef struct shape {
    int64_t extent[4];
    bool heads_first;
} shape;

static int64_t either(int64_t given, int64_t otherwise) {
    return given ? given : otherwise;
}

static int64_t rotary_rows(const attention_case *c) {
    int64_t first = c->len_k;
    for (int64_t b = 0; b < c->rotary_positions.count; b++) {
        first = larger(first, c->rotary_positions.values[b]);
    }
    return first + larger(c->append, c->len_q) + 1;
}

/* The tensor varies along the axes whose bits are in `along`, and is broadcast along the others. */
static shape shape_of(const workload *w, tensor_id id, int64_t along) {
    const attention_case *c = w->c;
    int64_t entries = c->page ? w->cache_entries * w->page_columns : w->cache_entries;
    const int64_t extents[AXIS_KINDS] = {
        [ONE] = 1,
        [TWO] = 2,
        [BATCH] = c->batch,
        [QUERY_ENTRIES] = c->queries.lens.count ? BROADCAST : c->batch,
        [KEY_ENTRIES] = c->keys.lens.count ? BROADCAST : entries,
        [NEW_ENTRIES] = c->new_keys.lens.count ? BROADCAST : c->batch,
        [SCORE_ENTRIES] = c->queries.lens.count ? BROADCAST : c->batch,
        [LEN_Q] = c->len_q,
        [LEN_K] = c->len_k,
        [STORED_KEYS] = either(c->page, c->len_k),
        [LEN_NEW] = c->append,
        [HEADS_Q] = c->heads_q,
        [HEADS_KV] = c->heads_kv,
        [DIM_QK] = c->dim_qk,
        [DIM_V] = c->dim_v,
        [BLOCKS_Q] = divide_up(c->len_q, either(c->block_q, 128)),
        [BLOCKS_K] = divide_up(c->len_k, either(c->block_k, 128)),
        [DRAFTS] = c->drafts,
        [ROTARY_ROWS] = rotary_rows(c),
        [ROTARY_PAIRS] = c->rotary / 2,
    };
    const rapt_axis *axes = tensors[id].axes;
    shape s = {.heads_first = axes[3] != DIM_QK && axes[3] != DIM_V && axes[3] != ROTARY_PAIRS};
    for (int i = 0; i < 4; i++) s.extent[i] = along & BIT(i) ? extents[axes[i]] : BROADCAST;
    return s;
}

/* Returns the elements spanned. */
static double lay_out(shape s, int64_t layout, int64_t stride[4]) {
    bool heads_first = s.heads_first != (layout == LAYOUT_HEADS_FIRST);
    const int inner_first[4] = {3, heads_first ? 1 : 2, heads_first ? 2 : 1, 0};
    double step = layout == LAYOUT_STRIDED ? 2 : 1;
    bool empty = false;
    for (int i = 0; i < 4; i++) {
        int64_t extent = s.extent[inner_first[i]];
        stride[inner_first[i]] = extent == BROADCAST ? 0 : (int64_t)fmin(step, MAX_ELEMENTS);
        empty |= !extent;
        if (layout == LAYOUT_PADDED) extent = i ? extent + 1 : (extent + 31) / 16 * 16;
        step *= (double)larger(extent, 1);
    }
    return empty ? 0 : step;
}

/* Adds nothing if `along` is 0. */
static void add(workload *w, tensor_id id, int64_t type, int64_t along) {
    if (!along) return;
    array *a = &w->arrays[id];
    int64_t layout = !w->c->layout_of || w->c->layout_of & BIT(id) ? w->c->layout : LAYOUT_DENSE;
    *a = (array){.type = (rapt_type)type};
    for (rapt_pass pass = RAPT_FORWARD; pass <= RAPT_BACKWARD; pass++) {
        if (tensors[id].role[pass] & READ) a->reads |= BIT(pass);
        if (tensors[id].role[pass] & WRITTEN) a->writes |= BIT(pass);
    }
    shape s = shape_of(w, id, along);
    for (int i = 0; i < 4; i++) a->extent[i] = s.extent[i] == BROADCAST ? 1 : s.extent[i];
    lay_out(s, LAYOUT_DENSE, a->natural);
    a->lead = layout == LAYOUT_UNALIGNED;
    a->span = a->lead + (int64_t)fmin(lay_out(s, layout, a->stride), MAX_ELEMENTS);
}

/* Its values are e4m3 numbers, and its strides count the bytes that hold them. */
static void add_fp8_rows(workload *w) {
    array *a = &w->arrays[T_K];
    int64_t bytes = w->c->fp8_rows, page = divide_up(a->extent[1] * bytes, 16) * 16;
    memcpy(a->stride, (int64_t[]){a->natural[0] ? page : 0, bytes, bytes, 1}, sizeof a->stride);
    a->type = RAPT_E4M3;
    a->lead = 0;
    a->span = (int64_t)fmin((double)a->extent[0] * (double)page, MAX_ELEMENTS);
}

static int64_t whole_if(bool given) {
    return given ? ALL_AXES : 0;
}

static void add_arrays(workload *w) {
    const attention_case *c = w->c;
    int64_t plain_type = c->dtype >= RAPT_E4M3 ? RAPT_BF16 : c->dtype;
    bool backward = c->passes & PASS_BACKWARD;
    int64_t grads = backward ? either(c->grads, -1) : 0;
    for (tensor_id id = T_Q; id <= T_V; id++) {
        int64_t type = id == T_Q ? c->dtype : either(c->kv_type, c->dtype);
        add(w, id, type, ALL_AXES);
        add(w, T_D_Q + id, either(c->grad_type, c->dtype), whole_if(grads & BIT(T_D_Q + id)));
        add(w, T_Q_DESCALE + id, RAPT_F32, type >= RAPT_E4M3 ? c->descale : 0);
    }
    if (c->fp8_rows) add_fp8_rows(w);
    add(w, T_OUT, either(c->out_type, plain_type), ALL_AXES);
    bool lse = c->outputs & BIT(T_LSE);
    add(w, T_LSE, RAPT_F32, whole_if(lse));
    add(w, T_STATS, RAPT_F32, whole_if(c->outputs & BIT(T_STATS) || (backward && !lse)));
    add(w, T_MAX_LOGIT, RAPT_F32, c->outputs & BIT(T_MAX_LOGIT) ? AXIS_BATCH | AXIS_HEAD : 0);
    add(w, T_PROBS, RAPT_F32, whole_if(c->outputs & BIT(T_PROBS)));
    add(w, T_DROPOUT_MASK, RAPT_BOOL, whole_if(c->outputs & BIT(T_DROPOUT_MASK)));
    add(w, T_D_OUT, either(c->d_out_type, c->dtype), whole_if(backward));
    add(w, T_D_LSE, RAPT_F32, whole_if(backward && c->d_lse));

    int64_t bias_type = either(c->bias_type, plain_type);
    int64_t sinks_type = either(c->sinks_type, RAPT_F32);
    add(w, T_BIAS, bias_type, c->bias);
    add(w, T_D_BIAS, either(c->grad_type, bias_type),
        grads & BIT(T_D_BIAS) && (c->grads || !(c->score_mod.count || c->indices)) ? c->bias : 0);
    add(w, T_SINKS, sinks_type, c->sinks);
    add(w, T_D_SINKS, either(c->grad_type, sinks_type), grads & BIT(T_D_SINKS) ? c->sinks : 0);
    add(w, T_ALIBI_SLOPES, RAPT_F32, c->alibi);
    add(w, T_MASK, RAPT_BOOL, c->bool_mask);
    add(w, T_BLOCK_MASK, RAPT_BOOL, c->block_mask);
    add(w, T_DRAFT_MASK, RAPT_BOOL, c->drafts ? ALL_AXES & ~AXIS_HEAD : 0);
    add(w, T_QV, c->dtype, whole_if(c->qv));

    add(w, T_K_TOKEN_DESCALE, RAPT_F32, whole_if(c->token_descale));
    add(w, T_V_TOKEN_DESCALE, RAPT_F32, whole_if(c->token_descale));
    add(w, T_K_NEW, c->dtype, whole_if(c->append));
    add(w, T_V_NEW, c->dtype, whole_if(c->append));
    for (tensor_id id = T_ROTARY_COS; c->rotary && id <= T_ROTARY_SIN; id++) {
        add(w, id, c->dtype >= RAPT_E4M3 ? RAPT_F32 : c->dtype, AXIS_QUERY | AXIS_KEY);
    }
}

static int64_t place_bytes(workload *w, int64_t bytes) {
    int64_t offset = w->bytes + GUARD_BYTES;
    w->bytes = divide_up(offset + bytes, GUARD_BYTES) * GUARD_BYTES + GUARD_BYTES;
    return offset;
}

static void add_words(workload *w, int id, bool given, int64_t count) {
    if (given) w->words[id] = (words){count, place_bytes(w, 4 * count), NULL};
}

rapt_status workload_describe(const attention_case *c, device_name device, workload *w) {
    *w = (workload){.c = c, .device = device, .memory = NULL};
    w->cache_entries = c->batch + (c->cache_index ? 2 : 0);
    w->page_columns = c->page ? divide_up(c->len_k, c->page) : 0;
    add_arrays(w);
    for (tensor_id id = 0; id < TENSOR_COUNT; id++) {
        array *a = &w->arrays[id];
        RAPT_REQUIRE((double)a->span < MAX_ELEMENTS, "%s has over 2^40 elements", tensor_names[id]);
        if (id == T_V && c->v_in_k) {
            *a = w->arrays[T_K];
            a->extent[3] = c->dim_v;
        } else if (a->type) {
            a->offset = place_bytes(w, array_bytes(a));
        }
        if (id == T_V) w->cache_bytes = w->bytes - w->arrays[T_K].offset;
    }
    const case_sequences *sides[] = {&c->queries, &c->keys, &c->new_keys};
    for (int side = 0; side < 3; side++) {
        const case_sequences *s = sides[side];
        int first = side * WORDS_PER_SIDE;
        bool summed = c->length_sums && side < (c->append ? 1 : 2);
        add_words(w, first + W_OFFSETS, s->lens.count, c->batch + 1);
        add_words(w, first + W_STARTS, s->starts.count, c->batch);
        add_words(w, first + (summed ? W_LENGTH_SUMS : W_LENGTHS), s->lengths.count,
                  c->batch + summed);
        add_words(w, first + W_POSITIONS, s->positions.count, c->batch);
    }
    add_words(w, W_PAGE_TABLE, c->page, w->cache_entries * w->page_columns);
    add_words(w, W_CACHE_INDEX, c->cache_index, c->batch);
    add_words(w, W_ROTARY_POSITIONS, c->rotary_positions.count, c->batch);
    add_words(w, W_DROPOUT, c->dropout_pointers, 4);
    add_words(w, W_FAULTS, true, 1);
    int64_t entries = c->queries.lens.count ? 1 : c->batch;
    double indices = (double)(entries * c->len_q) * (double)list_heads(c) * (double)c->indices;
    RAPT_REQUIRE(indices < MAX_ELEMENTS, "key_indices has over 2^40 elements");
    add_words(w, W_KEY_INDICES, c->indices, (int64_t)indices);
    for (int i = 0; i < captures_of(c)->tensor_count; i++)
        add_words(w, W_CAPTURED + i, true,
                  divide_up(captured_bytes(&captures_of(c)->tensors[i]), 4));
    return RAPT_OK;
}

static stretch stretch_of(const case_sequences *s, int64_t tokens, int64_t b) {
    int64_t slot = 0;
    if (s->lens.count == 1) slot = b * s->lens.values[0];
    for (int64_t i = 0; s->lens.count > 1 && i < b; i++) slot += s->lens.values[i];
    int32_t skipped = number_at(s->starts, b, 0);
    int32_t room = number_at(s->lens, b, (int32_t)tokens) - skipped;
    return (stretch){slot + skipped, number_at(s->lengths, b, room),
                     s->position + number_at(s->positions, b, 0)};
}

sequence sequence_of(const attention_case *c, int64_t b) {
    sequence s = {stretch_of(&c->queries, c->len_q, b), stretch_of(&c->keys, c->len_k, b),
                  stretch_of(&c->new_keys, c->append, b), c->cache_index ? c->batch - b : b};
    s.keys.length += s.added.length;
    return s;
}

static int64_t cached_end(sequence s) {
    return s.keys.start + s.keys.length - s.added.length;
}

int64_t shared_pages(const attention_case *c, const sequence *s) {
    if (!c->shared_prefix) return 0;
    int64_t held = smaller(cached_end(*s), cached_end(sequence_of(c, 0)));
    return smaller(c->shared_prefix, held) / c->page;
}

stretch visible_keys(const attention_case *c, const sequence *s, int64_t row) {
    bool top_left = c->mask == MASK_TOP_LEFT || c->mask == MASK_CAUSAL_TOP_LEFT;
    int64_t p = s->queries.position + row + (top_left ? 0 : s->keys.length - s->queries.length);
    int64_t first = s->keys.position, last = first + s->keys.length - 1;
    if (c->mask == MASK_CAUSAL || c->mask == MASK_CAUSAL_TOP_LEFT) last = smaller(last, p);
    if (c->window != CASE_UNSET) first = larger(first, p - c->window);
    if (c->window_right != CASE_UNSET) last = smaller(last, p + c->window_right);
    if (c->chunk) {
        int64_t chunk_first = (int64_t)floor((double)p / (double)c->chunk) * c->chunk;
        first = larger(first, chunk_first);
        last = smaller(last, chunk_first + c->chunk - 1);
    }
    return (stretch){first - s->keys.position, larger(last - first + 1, 0), p};
}

static int64_t longest(const attention_case *c, const case_sequences *s, int64_t tokens) {
    int64_t most = 0;
    for (int64_t b = 0; b < c->batch; b++) {
        most = larger(most, number_at(s->lengths, b, number_at(s->lens, b, (int32_t)tokens)));
    }
    return most;
}

bool is_decoding(const attention_case *c, rapt_pass pass) {
    int64_t queries = longest(c, &c->queries, c->len_q);
    return pass == RAPT_FORWARD && queries <= MAX_DECODING_QUERIES && c->len_k >= 8 * queries;
}

/* How many of `keys` the lists of this many queries can hold. */
static int64_t listed(const attention_case *c, int64_t queries, int64_t keys) {
    double places = (double)queries * (double)c->indices * (double)block_of(c);
    return c->indices ? (int64_t)fmin(places, (double)keys) : keys;
}

double case_flops(const attention_case *c, rapt_pass pass) {
    double pairs = 0;
    for (int64_t b = 0; b < c->batch; b++) {
        sequence s = sequence_of(c, b);
        for (int64_t i = 0; i < s.queries.length; i++)
            pairs += (double)listed(c, 1, visible_keys(c, &s, i).length);
    }
    int64_t width = pass == RAPT_FORWARD ? c->dim_qk + c->dim_v * (c->qv ? 2 : 1)
                                         : 3 * c->dim_qk + 2 * c->dim_v;
    return 2 * pairs * (double)c->heads_q * (double)width;
}

double case_cache_bytes(const attention_case *c) {
    double keys = 0;
    int64_t most_shared = 0;
    for (int64_t b = 0; b < c->batch; b++) {
        sequence s = sequence_of(c, b);
        if (!s.queries.length) continue;
        stretch first = visible_keys(c, &s, 0), last = visible_keys(c, &s, s.queries.length - 1);
        int64_t seen =
            listed(c, s.queries.length, larger(last.start + last.length - first.start, 0));
        int64_t shared = shared_pages(c, &s) * c->page - s.keys.start - first.start;
        shared = smaller(larger(shared, 0), seen);
        keys += (double)(seen - shared);
        most_shared = larger(most_shared, shared);
    }
    keys += (double)most_shared;
    if (c->fp8_rows) return keys * (double)c->fp8_rows;
    return keys * (double)c->heads_kv * (double)(c->dim_qk + (c->v_in_k ? 0 : c->dim_v)) *
           formats[either(c->kv_type, c->dtype)].bytes;
}

uint64_t dropout_seed_of(const attention_case *c) {
    return c->dropout > 0 ? random_bits((uint64_t)c->seed, 0) : 0;
}

static void *address(const workload *w, int64_t offset) {
    if (!offset) return NULL;
    return w->memory ? w->memory + offset : nowhere + offset % (int64_t)sizeof nowhere;
}

static void *words_at(const workload *w, int id) {
    return address(w, w->words[id].offset);
}

static rapt_sequences sequences_of(const workload *w, int side, const case_sequences *s,
                                   int64_t tokens) {
    int first = side * WORDS_PER_SIDE;
    bool hinted = side < 2 && (s->lens.count || s->lengths.count);
    int64_t most = hinted ? longest(w->c, s, tokens) + (side ? w->c->append : 0) : 0;
    return (rapt_sequences){.offsets = words_at(w, first + W_OFFSETS),
                            .starts = words_at(w, first + W_STARTS),
                            .lengths = words_at(w, first + W_LENGTHS),
                            .length_sums = words_at(w, first + W_LENGTH_SUMS),
                            .positions = words_at(w, first + W_POSITIONS),
                            .position = s->position,
                            .max_length = either(s->max_length, most)};
}

static uint64_t flags_of(const attention_case *c) {
    const uint64_t masks[] = {[MASK_CAUSAL] = RAPT_CAUSAL,
                              [MASK_CAUSAL_TOP_LEFT] = RAPT_CAUSAL | RAPT_TOP_LEFT,
                              [MASK_TOP_LEFT] = RAPT_TOP_LEFT};
    return masks[c->mask] | (isnan(c->scale) ? 0 : RAPT_HAS_SCALE) |
           (c->window == CASE_UNSET ? 0 : RAPT_HAS_WINDOW_LEFT) |
           (c->window_right == CASE_UNSET ? 0 : RAPT_HAS_WINDOW_RIGHT) |
           (c->deterministic ? RAPT_DETERMINISTIC : 0) | (c->invariant ? RAPT_INVARIANT : 0) |
           (c->any_layout ? RAPT_ANY_LAYOUT : 0) | (c->fast_accumulate ? RAPT_FAST_ACCUMULATE : 0) |
           (c->rotary_interleaved ? RAPT_ROTARY_INTERLEAVED : 0) |
           (c->rotary_fixed_query ? RAPT_ROTARY_FIXED_QUERY : 0);
}

rapt_problem workload_problem(const workload *w, rapt_pass pass, int64_t copy) {
    const attention_case *c = w->c;
    const uint64_t *dropout_words = words_at(w, W_DROPOUT);
    rapt_problem p = {
        .struct_size = sizeof p,
        .device = w->device.kind,
        .device_index = w->device.index,
        .flags = flags_of(c),
        .batch = c->batch,
        .len_q = c->len_q,
        .len_k = c->len_k,
        .heads_q = c->heads_q,
        .heads_kv = c->heads_kv,
        .dim_qk = c->dim_qk,
        .dim_v = c->dim_v,
        .scale = isnan(c->scale) ? 0 : (float)c->scale,
        .softcap = (float)c->softcap,
        .window_left = larger(c->window, 0),
        .window_right = larger(c->window_right, 0),
        .chunk = c->chunk,
        .queries = sequences_of(w, 0, &c->queries, c->len_q),
        .keys = sequences_of(w, 1, &c->keys, c->len_k),
        .new_keys = sequences_of(w, 2, &c->new_keys, c->append),
        .block_q = c->block_mask ? either(c->block_q, 128) : 0,
        .block_k = c->block_mask ? either(c->block_k, 128) : 0,
        .draft_width = c->drafts,
        .index_count = c->indices,
        .key_block = c->key_block,
        .dropout = (float)c->dropout,
        .dropout_seed = dropout_words ? 0 : dropout_seed_of(c),
        .dropout_offset = dropout_words || c->dropout == 0 ? 0 : DROPOUT_OFFSET,
        .dropout_seed_at = dropout_words,
        .dropout_offset_at = dropout_words ? dropout_words + 1 : NULL,
        .first_batch = c->first_batch,
        .first_head = c->first_head,
        .page_table = words_at(w, W_PAGE_TABLE),
        .page_table_stride = w->page_columns,
        .page_size = c->page,
        .page_count = w->cache_entries * w->page_columns,
        .cache_index = words_at(w, W_CACHE_INDEX),
        .cache_entries = c->cache_index ? w->cache_entries : 0,
        .shared_prefix = c->shared_prefix,
        .len_new = c->append,
        .rotary_rows = w->arrays[T_ROTARY_COS].extent[1],
        .rotary_dim = c->rotary,
        .rotary_positions = words_at(w, W_ROTARY_POSITIONS),
        .splits = pass == RAPT_FORWARD ? c->splits : 0,
        .reserved_sms = c->reserved_sms,
        .faults = words_at(w, W_FAULTS),
        .kernels = c->kernels[0] ? c->kernels : NULL,
    };
    case_add_functions(c, pass, &p);
    if (p.captured && w->memory) p.captured = w->captured;
    for (tensor_id id = 0; id < TENSOR_COUNT; id++) {
        const array *a = &w->arrays[id];
        if (!((a->reads | a->writes) & BIT(pass))) continue;
        int64_t offset = a->offset + a->lead * formats[a->type].bytes;
        if (copy && (id == T_K || id == T_V)) {
            offset += w->bytes + (copy - 1) * w->cache_bytes - w->arrays[T_K].offset;
        }
        *(rapt_tensor *)((char *)&p + tensors[id].offset) = (rapt_tensor){
            address(w, offset), a->type, {a->stride[0], a->stride[1], a->stride[2], a->stride[3]}};
    }
    if (c->fp8_rows) p.k.type = p.v.type = c->fp8_rows == 656 ? RAPT_ROWS_656 : RAPT_ROWS_584;
    if (c->indices) {
        p.key_indices =
            (rapt_tensor){words_at(w, W_KEY_INDICES),
                          RAPT_I32,
                          {list_at(c, 1, 0, 0), list_at(c, 0, 1, 0), list_at(c, 0, 0, 1), 1}};
    }
    return p;
}

rapt_status case_problem(const attention_case *c, rapt_device device, rapt_pass pass,
                         rapt_problem *problem) {
    workload w;
    RAPT_TRY(workload_describe(c, (device_name){device, 0, true}, &w));
    *problem = workload_problem(&w, pass, 0);
    return RAPT_OK;
}
