/* Finds the sequences that really share the prefix, and takes it off their keys. There is a block
 * for each sequence. Any other keeps all its keys, so a wrong shared_prefix changes no result. */
#include "gpu/side/device/prefix.h"
#include "gpu/side/device/side.h"
#include "rules/band.h"

/* Where the sequence's row of the table begins, or -1. The family reports a bad index. */
RAPT_INLINE int first_entry(const rapt_problem *p, int b) {
    int row = p->cache_index ? p->cache_index[b] : b;
    if (p->cache_index && (row < 0 || row >= p->cache_entries)) return -1;
    return row * (int)p->page_table_stride;
}

/* Whether every query of the sequence sees its first `count` keys. */
RAPT_INLINE bool sees_all(const rapt_problem *p, rapt_span queries, rapt_span keys, int count) {
    rapt_band band = rapt_band_of(p, queries, keys);
    bool drafted = p->draft_mask.type && keys.length - queries.length < count;
    return queries.length && !drafted && rapt_band_row(&band, 0).end >= count;
}

RAPT_INLINE bool factor_differs(const rapt_tensor *t, int b, int head) {
    return rapt_head_value(t, b, head, 1.0f) != rapt_head_value(t, 0, head, 1.0f);
}

/* Over this thread's share of the pages and heads. A bad page is left for the family to report. */
RAPT_INLINE bool differs(const rapt_problem *p, int b, int first, int own, int pages) {
    bool found = false;
    for (int i = rapt_thread(); i < pages; i += RAPT_SIDE_THREADS) {
        int page = p->page_table[own + i];
        found |= (page != p->page_table[first + i]) | !rapt_page_exists(p, page);
    }
    for (int head = rapt_thread(); head < p->heads_kv; head += RAPT_SIDE_THREADS) {
        found |= factor_differs(&p->q_descale, b, head) || factor_differs(&p->k_descale, b, head) ||
                 factor_differs(&p->v_descale, b, head);
    }
    return found;
}

RAPT_INLINE void split(const rapt_prefix_arguments *a) {
    const rapt_problem *p = &a->problem;
    rapt_await_previous();
    rapt_release_next();
    int b = rapt_block(), page_size = (int)p->page_size;
    int first = first_entry(p, 0), own = first_entry(p, b);
    rapt_span queries = rapt_query_span(p, b), keys = rapt_key_span(p, b);
    int pages = rapt_min(a->pages, rapt_key_span(p, 0).length / page_size);
    if (first < 0) pages = 0;
    if (b == 0 && rapt_thread() < a->part_count) {
        int begin = rapt_min(rapt_thread() * a->part_pages, pages);
        a->parts.entries[rapt_thread()] = rapt_max(first, 0) + begin;
        a->parts.lengths[rapt_thread()] = rapt_min(a->part_pages, pages - begin) * page_size;
    }
    bool able = pages && own >= 0 && sees_all(p, queries, keys, pages * page_size);
    bool objects = !able || differs(p, b, first, own, pages);
    bool shares = rapt_block_sum(objects ? 1.0f : 0.0f) == 0.0f;
    if (rapt_thread()) return;
    a->shares[b] = shares;
    a->own.entries[b] = own + (shares ? pages : 0);
    a->own.lengths[b] = keys.length - (shares ? pages * page_size : 0);
}

RAPT_KERNEL(split, rapt_prefix_arguments, RAPT_SIDE_THREADS, 1)
