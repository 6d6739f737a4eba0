/* RAPT_CHECK_INDICES: finds every value that rules/sequence.h would clamp and that could reach a
 * result or the cache. An entry that no query sees and no append writes may hold anything. */
#include "core/validate.h"

#include "core/function/functions.h"
#include "rules/lists.h"
#include "rules/score.h"

#include <inttypes.h>

#define BAD_LENGTH "a length, start or position is out of range: "
#define BAD_PAGE "a page number or cache index is out of range: "

static rapt_status check_side(const char *side, const rapt_sequences *s, int tokens, int b) {
    int room = tokens;
    if (s->offsets) {
        int start = s->offsets[b], end = s->offsets[b + 1];
        RAPT_REQUIRE(rapt_within(start, 0, tokens) && rapt_within(end, start, tokens),
                     "offsets decrease or leave the tensor: %s.offsets puts sequence %d at tokens "
                     "%d to %d, of %d",
                     side, b, start, end, tokens);
        room = end - start;
    }
    if (s->starts) {
        RAPT_REQUIRE(rapt_within(s->starts[b], 0, room),
                     BAD_LENGTH "%s.starts[%d] is %d, but sequence %d has room for %d tokens", side,
                     b, s->starts[b], b, room);
        room -= s->starts[b];
    }
    RAPT_REQUIRE(!s->lengths || rapt_within(s->lengths[b], 0, room),
                 BAD_LENGTH "%s.lengths[%d] is %d, but sequence %d has room for %d tokens", side, b,
                 s->lengths[b], b, room);
    int64_t summed = s->length_sums ? (int64_t)s->length_sums[b + 1] - s->length_sums[b] : 0;
    RAPT_REQUIRE(rapt_within(summed, 0, room),
                 BAD_LENGTH "%s.length_sums gives sequence %d a length of %" PRId64
                            ", but it has room for %d tokens",
                 side, b, summed, room);
    RAPT_REQUIRE(!s->positions || rapt_within(s->position + s->positions[b], 0, RAPT_MAX_LENGTH),
                 BAD_LENGTH "%s.positions[%d] is %d, which starts sequence %d outside 0 to 2^28",
                 side, b, s->positions[b], b);
    return RAPT_OK;
}

static rapt_status check_append(const rapt_problem *p, int b) {
    RAPT_TRY(check_side("new_keys", &p->new_keys, (int)p->len_new, b));
    rapt_span old = rapt_old_key_span(p, b);
    int added = rapt_sequence(p, &p->new_keys, (int)p->len_new, b).length;
    int room = rapt_slot(p, &p->keys, (int)p->len_k, b).length;
    RAPT_REQUIRE(added <= room - old.length,
                 BAD_LENGTH "keys.lengths[%d] is %d and k_new adds %d, but sequence %d has room "
                            "for %d tokens",
                 b, old.length, added, b, room);
    if (!p->rotary_cos.type) return RAPT_OK;

    int queries = rapt_query_span(p, b).length;
    int rows = rapt_max(added, p->flags & RAPT_ROTARY_FIXED_QUERY ? queries > 0 : queries);
    int64_t first = p->rotary_positions ? p->rotary_positions[b] : old.start + old.length;
    RAPT_REQUIRE(!rows || rapt_within(first, 0, p->rotary_rows - rows),
                 "a position is past the rotary tables: %s[%d] gives sequence %d the rows %" PRId64
                 " to %" PRId64 ", but rotary_cos has %" PRId64,
                 p->rotary_positions ? "rotary_positions" : "keys.lengths", b, b, first,
                 first + rows - 1, p->rotary_rows);
    return RAPT_OK;
}

static rapt_status check_lists(const rapt_problem *p, int b) {
    rapt_span queries = rapt_query_span(p, b);
    int columns = rapt_key_span(p, b).length;
    int lists = p->key_indices.stride[RAPT_HEAD_AXIS] ? (int)p->heads_kv : 1;
    for (int row = 0; row < queries.length; row++) {
        for (int head = 0; head < lists; head++) {
            const int32_t *list = rapt_list_of(p, b, queries.start + row, head);
            for (int n = 0; n < p->index_count; n++) {
                int entry = rapt_list_entry(p, list, n);
                RAPT_REQUIRE(
                    !rapt_entry_is_bad(p, entry, columns),
                    "key_indices has %d for query %d of sequence %d, but an entry must be -1 "
                    "or one of its %d %s",
                    entry, row, b, rapt_ceil_div(columns, (int)p->key_block),
                    p->key_block > 1 ? "blocks" : "keys");
            }
        }
    }
    return RAPT_OK;
}

/* Whether any query sees one of these columns. It is slow, but only a bad entry is asked about. */
static bool is_seen(const rapt_problem *p, int b, int first, int end) {
    rapt_span queries = rapt_query_span(p, b), keys = rapt_key_span(p, b);
    rapt_band band = rapt_band_of(p, queries, keys);
    for (int row = 0; row < queries.length; row++) {
        rapt_interval seen = rapt_band_row(&band, row);
        for (int column = rapt_max(first, seen.begin); column < rapt_min(end, seen.end); column++) {
            for (int head = 0; head < p->heads_q; head++) {
                if (rapt_is_listed(p, b, queries.start + row, head, column) &&
                    rapt_masks_keep(p, b, head, queries.start + row, keys.start + column) &&
                    rapt_mask_mod_keeps(p, rapt_point_of(&band, b, head, row, column)))
                    return true;
            }
        }
    }
    return false;
}

static rapt_status check_cache(const rapt_problem *p, int b) {
    rapt_span queries = rapt_query_span(p, b), keys = rapt_key_span(p, b);
    int old = rapt_old_key_span(p, b).length;
    int entry = p->cache_index ? p->cache_index[b] : b;
    if (p->cache_index && !rapt_within(entry, 0, p->cache_entries - 1)) {
        RAPT_REQUIRE(
            keys.length == old && !is_seen(p, b, 0, old),
            BAD_PAGE "cache_index[%d] is %d, but sequence %d needs one of the %" PRId64 " %s", b,
            entry, b, p->cache_entries, p->page_table ? "rows of page_table" : "entries of k");
        return RAPT_OK;
    }
    if (!p->page_table) return RAPT_OK;

    rapt_band band = rapt_band_of(p, queries, keys);
    int size = (int)p->page_size;
    int first = rapt_min(rapt_band_any(&band, 0, queries.length).begin, old);
    rapt_interval tokens = {keys.start + first, keys.start + keys.length};
    rapt_interval pages = rapt_tiles_touching(tokens, size);
    for (int column = pages.begin; column < pages.end; column++) {
        int page = p->page_table[entry * p->page_table_stride + column];
        if (rapt_within(page, 0, p->page_count - 1)) continue;
        int begin = column * size - keys.start;
        bool written = keys.length > old && begin + size > old;
        RAPT_REQUIRE(!written && !is_seen(p, b, begin, begin + size),
                     BAD_PAGE "page_table[%d][%d] is %d, but sequence %d needs one of the %" PRId64
                              " pages of k there",
                     entry, column, page, b, p->page_count);
    }
    return RAPT_OK;
}

rapt_status rapt_indices_check(const rapt_problem *p) {
    for (int b = 0; b < p->batch; b++) {
        RAPT_TRY(check_side("queries", &p->queries, (int)p->len_q, b));
        RAPT_TRY(check_side("keys", &p->keys, (int)p->len_k, b));
        if (p->k_new.type) RAPT_TRY(check_append(p, b));
        if (p->key_indices.type) RAPT_TRY(check_lists(p, b));
        if (p->page_table || p->cache_index) RAPT_TRY(check_cache(p, b));
    }
    return RAPT_OK;
}
