/* Where a sequence's tokens lie. Every index from device memory is clamped here, and reported. */
#ifndef RAPT_RULES_SEQUENCE_H
#define RAPT_RULES_SEQUENCE_H

#include "rules/base.h"

/* Tokens start to start + length of the token axis; the first one is at `position`. */
typedef struct rapt_span {
    int start, length, position;
} rapt_span;

/* A cached key: its index along the batch and token axes of k and v. `entry` is -1 if bad. */
typedef struct rapt_place {
    int entry, token;
} rapt_place;

RAPT_INLINE void rapt_report(const rapt_problem *p, uint32_t fault) {
    if (p->faults) rapt_atomic_or(p->faults, fault);
}

RAPT_INLINE int rapt_checked(const rapt_problem *p, int64_t value, int low, int high,
                             uint32_t fault) {
    if (value >= low && value <= high) return (int)value;
    rapt_report(p, fault);
    return value < low ? low : high;
}

RAPT_INLINE bool rapt_is_ragged(const rapt_sequences *s) {
    return s->offsets || s->starts || s->lengths || s->length_sums;
}

/* The only sequence that can hold a token, or -1 if there are none. */
RAPT_INLINE int rapt_sequence_near(const rapt_problem *p, const rapt_sequences *s, int entry,
                                   int token) {
    if (!s->offsets) return entry;
    int low = 0;
    int high = (int)p->batch - 1;
    while (low < high) {
        int middle = low + (high - low + 1) / 2;
        if (s->offsets[middle] <= token) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    return high;
}

/* Whether there are so many packed sequences that most are tiny or empty, while some may be long.
 * Programs of fixed shapes pad their offsets so. */
RAPT_INLINE bool rapt_is_swarm(const rapt_problem *p) {
    bool all_short = p->queries.max_length && p->queries.max_length <= 128;
    return p->queries.offsets && p->keys.offsets && p->batch > 64 && 16 * p->batch > p->len_q &&
           16 * p->batch > p->len_k && p->len_q > 128 && !all_short;
}

/* The number of sequences to choose kernels for. In a swarm the long ones would be the work. */
RAPT_INLINE int64_t rapt_likely_batch(const rapt_problem *p) {
    int64_t length = p->queries.max_length ? p->queries.max_length / 2 : 1024;
    return rapt_is_swarm(p) ? p->len_q / length + 1 : p->batch;
}

/* All the room that sequence b has, after its left padding. */
RAPT_INLINE rapt_span rapt_slot(const rapt_problem *p, const rapt_sequences *s, int tokens, int b) {
    int start = 0;
    int end = tokens;
    if (s->offsets) {
        start = rapt_checked(p, s->offsets[b], 0, tokens, RAPT_FAULT_OFFSET);
        end = rapt_checked(p, s->offsets[b + 1], start, tokens, RAPT_FAULT_OFFSET);
    }
    if (s->starts) start += rapt_checked(p, s->starts[b], 0, end - start, RAPT_FAULT_LENGTH);
    rapt_span slot = {start, end - start, (int)s->position};
    if (s->positions) {
        slot.position =
            rapt_checked(p, s->position + s->positions[b], 0, RAPT_MAX_LENGTH, RAPT_FAULT_LENGTH);
    }
    return slot;
}

RAPT_INLINE rapt_span rapt_sequence(const rapt_problem *p, const rapt_sequences *s, int tokens,
                                    int b) {
    rapt_span span = rapt_slot(p, s, tokens, b);
    if (s->lengths || s->length_sums) {
        int64_t length =
            s->lengths ? s->lengths[b] : (int64_t)s->length_sums[b + 1] - s->length_sums[b];
        span.length = rapt_checked(p, length, 0, span.length, RAPT_FAULT_LENGTH);
    }
    return span;
}

RAPT_INLINE rapt_span rapt_query_span(const rapt_problem *p, int b) {
    return rapt_sequence(p, &p->queries, (int)p->len_q, b);
}

/* The keys that the cache held before this call. */
RAPT_INLINE rapt_span rapt_old_key_span(const rapt_problem *p, int b) {
    return rapt_sequence(p, &p->keys, (int)p->len_k, b);
}

/* The tokens of k_new and v_new to append: as many as fit. */
RAPT_INLINE rapt_span rapt_new_key_span(const rapt_problem *p, int b) {
    int room = rapt_slot(p, &p->keys, (int)p->len_k, b).length - rapt_old_key_span(p, b).length;
    rapt_span span = rapt_sequence(p, &p->new_keys, (int)p->len_new, b);
    span.length = rapt_checked(p, span.length, 0, room, RAPT_FAULT_LENGTH);
    return span;
}

/* The keys to attend to, appended ones included. */
RAPT_INLINE rapt_span rapt_key_span(const rapt_problem *p, int b) {
    rapt_span span = rapt_old_key_span(p, b);
    if (p->k_new.type) span.length += rapt_new_key_span(p, b).length;
    return span;
}

/* Sequence b's entry of a dense cache or its row of the page table; -1 if out of range. */
RAPT_INLINE int rapt_cache_entry(const rapt_problem *p, int b) {
    if (!p->cache_index) return b;
    int entry = p->cache_index[b];
    if (entry >= 0 && entry < p->cache_entries) return entry;
    rapt_report(p, RAPT_FAULT_PAGE);
    return -1;
}

RAPT_INLINE bool rapt_page_exists(const rapt_problem *p, int page) {
    return page >= 0 && page < p->page_count;
}

/* A number read from the page table; -1 if out of range. */
RAPT_INLINE int rapt_checked_page(const rapt_problem *p, int page) {
    if (rapt_page_exists(p, page)) return page;
    rapt_report(p, RAPT_FAULT_PAGE);
    return -1;
}

/* The page behind a column of the page table; -1 if out of range. */
RAPT_INLINE int rapt_page(const rapt_problem *p, int entry, int column) {
    if (entry < 0) return -1;
    return rapt_checked_page(p, p->page_table[entry * p->page_table_stride + column]);
}

/* `token` must lie inside the sequence's key span: unused table entries may hold anything. */
RAPT_INLINE rapt_place rapt_key_place(const rapt_problem *p, int entry, int token) {
    rapt_place place = {entry, token};
    if (p->page_table) {
        place.entry = rapt_page(p, entry, token / (int)p->page_size);
        place.token = token % (int)p->page_size;
    }
    return place;
}

RAPT_INLINE int rapt_group_size(const rapt_problem *p) {
    return (int)p->heads_q / (int)p->heads_kv;
}

#endif
