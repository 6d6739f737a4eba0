/* Lists of keys: which column of its sequence each place in a query's list stands for.
 *
 * An entry of key_indices stands for key_block places in a row. A key that is listed twice has two
 * places, and so counts twice. Every other mask still applies to the column. */
#ifndef RAPT_RULES_LISTS_H
#define RAPT_RULES_LISTS_H

#include "rules/sequence.h"

#define RAPT_NO_KEY (-1)

RAPT_INLINE int rapt_list_places(const rapt_problem *p) {
    return (int)p->index_count * (int)p->key_block;
}

/* `query_token` counts along q's token axis. */
RAPT_INLINE const int32_t *rapt_list_of(const rapt_problem *p, int batch, int query_token,
                                        int kv_head) {
    return (const int32_t *)p->key_indices.data +
           rapt_row_offset(&p->key_indices, batch, query_token, kv_head);
}

RAPT_INLINE int rapt_list_entry(const rapt_problem *p, const int32_t *list, int n) {
    return list[n * p->key_indices.stride[RAPT_LAST_AXIS]];
}

/* `columns` is the length of the sequence's key span. A block may run past its end. */
RAPT_INLINE bool rapt_entry_is_bad(const rapt_problem *p, int entry, int columns) {
    return entry < RAPT_NO_KEY || entry * p->key_block >= columns;
}

/* The first column of an entry's block, or RAPT_NO_KEY. A bad entry is reported. */
RAPT_INLINE int rapt_entry_column(const rapt_problem *p, int entry, int columns) {
    if (entry == RAPT_NO_KEY) return RAPT_NO_KEY;
    if (!rapt_entry_is_bad(p, entry, columns)) return entry * (int)p->key_block;
    rapt_report(p, RAPT_FAULT_INDEX);
    return RAPT_NO_KEY;
}

/* The column at a place, or RAPT_NO_KEY. A place may lie past the end of the list. The key's token
 * is the span's start plus the column, and rapt_key_place finds its page. */
RAPT_INLINE int rapt_listed_column(const rapt_problem *p, const int32_t *list, int place,
                                   int columns) {
    if (place >= rapt_list_places(p)) return RAPT_NO_KEY;
    int block = (int)p->key_block;
    int n = block == 1 ? place : place / block;
    int first = rapt_entry_column(p, rapt_list_entry(p, list, n), columns);
    int column = first + place - n * block;
    return first == RAPT_NO_KEY || column >= columns ? RAPT_NO_KEY : column;
}

/* True without lists. `head` is the query's. It may read the whole list. */
RAPT_INLINE bool rapt_is_listed(const rapt_problem *p, int batch, int query_token, int head,
                                int column) {
    if (!p->key_indices.type) return true;
    const int32_t *list = rapt_list_of(p, batch, query_token, head / rapt_group_size(p));
    for (int n = 0; n < p->index_count; n++) {
        if (rapt_list_entry(p, list, n) == column / (int)p->key_block) return true;
    }
    return false;
}

#endif
