/* Makes a workload's random inputs and puts them on the device. Whatever a kernel has no business
 * reading (tokens in no sequence, gaps between rows, guards) holds NaNs. */
#include "cases/workload.h"

#include "cases/captures.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A prime, so that no mistaken stride lands on the same values. */
#define PERIOD 262139

typedef struct filling {
    const workload *w;
    tensor_id id;
    char *encoded, *stored;
} filling;

static double draw(const attention_case *c, tensor_id id, uint64_t index) {
    uint64_t stream = (uint64_t)c->seed * TENSOR_COUNT + id;
    double uniform = random_uniform(stream, 2 * index);
    if (id == T_MASK || id == T_BLOCK_MASK || id == T_DRAFT_MASK) return uniform < 0.7;
    if (id == T_ALIBI_SLOPES) return exp2(-1 - 7 * uniform);
    if (id == T_ROTARY_COS || id == T_ROTARY_SIN) return 2 * uniform - 1;
    if (id >= T_Q_DESCALE) return 0.5 + uniform;
    double normal = random_normal(stream, index);
    if (id == T_Q || id == T_K || id == T_K_NEW || id == T_QV) return normal * c->amplitude;
    return id == T_V || id == T_V_NEW ? normal + c->v_mean : normal;
}

static void draw_values(void *data, int64_t begin, int64_t end) {
    const filling *f = data;
    const array *a = &f->w->arrays[f->id];
    for (int64_t i = begin; i < end; i++) {
        a->values[i] = (float)round_to(a->type, draw(f->w->c, f->id, (uint64_t)(i % a->period)));
        write_number(a->type, f->encoded, i, a->values[i]);
    }
}

static const int32_t *owners_of(const workload *w, tensor_id id) {
    if (id == T_Q || id == T_QV || id == T_D_OUT || id == T_D_LSE) return w->query_owners;
    if (id == T_K_NEW || id == T_V_NEW) return w->added_owners;
    bool by_key = id == T_K || id == T_V || id == T_K_TOKEN_DESCALE || id == T_V_TOKEN_DESCALE;
    return by_key ? w->key_owners : NULL;
}

static void store_rows(void *data, int64_t begin, int64_t end) {
    const filling *f = data;
    const array *a = &f->w->arrays[f->id];
    const int32_t *owners = owners_of(f->w, f->id);
    int64_t size = formats[a->type].bytes, run = a->stride[3] == 1 ? a->extent[3] : 1;
    for (int64_t row = begin, at[3]; row < end; row++) {
        if (owners && owners[row / a->extent[2]] < 0) continue;
        row_place(a, row, at);
        if (f->id == T_K && f->w->c->fp8_rows) {
            store_fp8_row(f->w, f->stored, at);
            continue;
        }
        const char *from = f->encoded + value_index(a, at[0], at[1], at[2], 0) * size;
        char *to = f->stored + stored_at(a, at) * size;
        for (int64_t i = 0; i < a->extent[3]; i += run) {
            memcpy(to + i * a->stride[3] * size, from + i * size, (size_t)(run * size));
        }
    }
}

static bool is_plain(const workload *w, tensor_id id) {
    const array *a = &w->arrays[id];
    const int32_t *owners = owners_of(w, id);
    for (int64_t i = 0; owners && i < a->extent[0] * a->extent[1]; i++) {
        if (owners[i] < 0) return false;
    }
    return a->span == row_count(a) * a->extent[3] &&
           !memcmp(a->stride, a->natural, sizeof a->stride);
}

/* A plain array is sent one period long, and doubles itself on the device. */
static rapt_status load_input(workload *w, tensor_id id) {
    array *a = &w->arrays[id];
    int64_t size = formats[a->type].bytes, bytes = array_bytes(a);
    a->period = larger(smaller(row_count(a) * a->extent[3], PERIOD), 1);
    a->values = allocate(a->period + a->extent[3], sizeof(float));
    filling f = {w, id, allocate(a->period + a->extent[3], (size_t)size), NULL};
    parallel(a->period + a->extent[3], 1 << 15, draw_values, &f);
    char *to = w->memory + a->offset;
    rapt_status status;
    if (is_plain(w, id)) {
        int64_t done = smaller(a->period * size, bytes);
        for (status = device_upload(to, f.encoded, done); !status && done < bytes; done *= 2) {
            status = device_copy(to + done, to, smaller(done, bytes - done));
        }
    } else {
        f.stored = memset(allocate(bytes, 1), formats[a->type].nan_byte, (size_t)bytes);
        if (a->extent[3]) parallel(row_count(a), 1 << 12, store_rows, &f);
        status = device_upload(to, f.stored, bytes);
    }
    free(f.encoded);
    free(f.stored);
    return status;
}

void key_place(const workload *w, const sequence *s, int64_t token, int64_t place[2]) {
    const attention_case *c = w->c;
    place[0] = c->keys.lens.count ? 0 : s->entry;
    place[1] = token;
    if (!c->page) return;
    place[0] = w->words[W_PAGE_TABLE].values[s->entry * w->page_columns + token / c->page];
    place[1] = token % c->page;
}

static void fill_side(workload *w, int side, const case_sequences *s) {
    const number_list lists[WORDS_PER_SIDE] = {s->lens, s->starts, s->lengths, s->lengths,
                                               s->positions};
    for (int kind = 0; kind < WORDS_PER_SIDE; kind++) {
        int32_t *values = w->words[side * WORDS_PER_SIDE + kind].values;
        for (int64_t b = 0; values && b < w->c->batch; b++) {
            int32_t number = number_at(lists[kind], b, 0);
            if (kind == W_OFFSETS || kind == W_LENGTH_SUMS) {
                values[b + 1] = (int32_t)((int64_t)values[b] + number);
            } else {
                values[b] = number;
            }
        }
    }
}

static void fill_words(workload *w) {
    const attention_case *c = w->c;
    for (words *list = w->words; list < w->words + WORD_ARRAYS; list++) {
        if (list->offset) list->values = allocate(list->count, sizeof(int32_t));
    }
    fill_side(w, 0, &c->queries);
    fill_side(w, 1, &c->keys);
    fill_side(w, 2, &c->new_keys);
    int32_t *pages = w->words[W_PAGE_TABLE].values;
    for (int64_t i = 0; i < w->words[W_PAGE_TABLE].count; i++) {
        uint64_t other = random_bits((uint64_t)c->seed, (uint64_t)i) % (uint64_t)(i + 1);
        pages[i] = pages[other];
        pages[other] = (int32_t)i;
    }
    for (int64_t b = 0; b < c->batch; b++) {
        const sequence *s = &w->sequences[b];
        if (c->cache_index) w->words[W_CACHE_INDEX].values[b] = (int32_t)s->entry;
        if (c->rotary_positions.count) {
            w->words[W_ROTARY_POSITIONS].values[b] = number_at(c->rotary_positions, b, 0);
        }
        for (int64_t i = shared_pages(c, s); i--;)
            pages[s->entry * w->page_columns + i] =
                pages[w->sequences->entry * w->page_columns + i];
        int64_t used = c->page ? divide_up(s->keys.start + s->keys.length, c->page) : 0;
        for (int64_t i = used; i < w->page_columns; i++) pages[s->entry * w->page_columns + i] = -1;
    }
    for (int i = 0; i < captures_of(c)->tensor_count; i++) {
        captured_fill(c, i, w->words[W_CAPTURED + i].values);
        w->captured[i] = captures_of(c)->tensors[i];
        w->captured[i].data = w->memory + w->words[W_CAPTURED + i].offset;
    }
    if (c->indices) fill_lists(w);
    const uint64_t dropout[] = {dropout_seed_of(c), DROPOUT_OFFSET};
    if (c->dropout_pointers) memcpy(w->words[W_DROPOUT].values, dropout, sizeof dropout);
}

static int32_t *no_owners(const array *a) {
    int64_t count = a->extent[0] * a->extent[1];
    return memset(allocate(count, sizeof(int32_t)), 0xff, (size_t)count * sizeof(int32_t));
}

static void own(int32_t *owners, const array *a, stretch tokens, int64_t b) {
    int64_t first = (a->natural[0] ? b * a->extent[1] : 0) + tokens.start;
    for (int64_t i = 0; i < tokens.length; i++) owners[first + i] = (int32_t)b;
}

static void find_owners(workload *w) {
    w->query_owners = no_owners(&w->arrays[T_Q]);
    w->key_owners = no_owners(&w->arrays[T_K]);
    w->added_owners = no_owners(&w->arrays[T_K_NEW]);
    for (int64_t b = 0; b < w->c->batch; b++) {
        const sequence *s = &w->sequences[b];
        own(w->query_owners, &w->arrays[T_Q], s->queries, b);
        own(w->added_owners, &w->arrays[T_K_NEW], s->added, b);
        for (int64_t j = 0, at[2]; j < s->keys.length - s->added.length; j++) {
            key_place(w, s, s->keys.start + j, at);
            w->key_owners[at[0] * w->arrays[T_K].extent[1] + at[1]] = (int32_t)b;
        }
    }
}

rapt_status workload_load(workload *w, int64_t cache_copies, int64_t workspace) {
    const attention_case *c = w->c;
    RAPT_REQUIRE(!captures_of(c)->learns, "captured has :grad, which only rapt compile takes");
    w->cache_copies = cache_copies;
    w->workspace_offset = w->bytes + (cache_copies - 1) * w->cache_bytes + GUARD_BYTES;
    RAPT_TRY(device_reserve(w->workspace_offset + workspace + GUARD_BYTES, &w->memory));
    RAPT_TRY(device_fill(w->memory, 0xff, w->bytes));
    w->sequences = allocate(c->batch, sizeof(sequence));
    for (int64_t b = 0; b < c->batch; b++) w->sequences[b] = sequence_of(c, b);
    fill_words(w);
    find_owners(w);
    for (const words *list = w->words; list < w->words + WORD_ARRAYS; list++) {
        RAPT_TRY(device_upload(w->memory + list->offset, list->values, 4 * list->count));
    }
    for (tensor_id id = 0; id < TENSOR_COUNT; id++) {
        array *a = &w->arrays[id];
        if (id == T_V && c->v_in_k) {
            a->values = w->arrays[T_K].values;
            a->period = w->arrays[T_K].period;
        } else if (a->type && !a->writes) {
            RAPT_TRY(load_input(w, id));
        }
    }
    for (int64_t copy = 1; copy < cache_copies; copy++) {
        RAPT_TRY(device_copy(w->memory + w->bytes + (copy - 1) * w->cache_bytes,
                             w->memory + w->arrays[T_K].offset, w->cache_bytes));
    }
    return RAPT_OK;
}

rapt_status workload_soil(const workload *w, rapt_pass pass, int64_t workspace) {
    for (const array *a = w->arrays; a < w->arrays + TENSOR_COUNT; a++) {
        if (!(a->writes & BIT(pass))) continue;
        RAPT_TRY(device_fill(w->memory + a->offset - GUARD_BYTES, 0xff,
                             array_bytes(a) + 2 * GUARD_BYTES));
    }
    if (w->c->append) {
        RAPT_TRY(
            device_copy(w->memory + w->arrays[T_K].offset, w->memory + w->bytes, w->cache_bytes));
    }
    RAPT_TRY(device_fill(w->memory + w->words[W_FAULTS].offset, 0, 4));
    return device_fill(w->memory + w->workspace_offset - GUARD_BYTES, 0xff,
                       workspace + 2 * GUARD_BYTES);
}

rapt_status workload_run(const workload *w, const rapt_plan *plan, rapt_pass pass, int64_t copy,
                         int64_t threads) {
    rapt_problem problem = workload_problem(w, pass, copy);
    rapt_context context = {.struct_size = sizeof context,
                            .workspace = w->memory + w->workspace_offset,
                            .workspace_size = rapt_plan_workspace(plan),
                            .stream = device_stream(),
                            .threads = threads};
    return rapt_run(plan, &problem, &context);
}

void workload_free(workload *w) {
    for (tensor_id id = 0; id < TENSOR_COUNT; id++) {
        if (id != T_V || !w->c->v_in_k) free(w->arrays[id].values);
    }
    for (int id = 0; id < WORD_ARRAYS; id++) free(w->words[id].values);
    free(w->sequences);
    free(w->query_owners);
    free(w->key_owners);
    free(w->added_owners);
}
