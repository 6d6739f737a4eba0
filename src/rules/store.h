/* Where the store by slot puts a token. */
#ifndef RAPT_RULES_STORE_H
#define RAPT_RULES_STORE_H

#include "rules/number.h"
#include "rules/sequence.h"

/* The slot of a token that is not to be stored, such as a graph's padding. */
#define RAPT_NO_SLOT (-1)

RAPT_INLINE int64_t rapt_slot_of(const rapt_store_problem *p, int64_t token) {
    return p->slots ? p->slots[token] : p->wide_slots[token];
}

RAPT_INLINE bool rapt_slot_is_bad(const rapt_store_problem *p, int64_t slot) {
    return slot < RAPT_NO_SLOT || slot >= p->page_count * p->page_size;
}

/* `entry` is -1 if the token is skipped. A bad slot is skipped too, and reported. */
RAPT_INLINE rapt_place rapt_stored_place(const rapt_store_problem *p, int64_t token) {
    int64_t slot = rapt_slot_of(p, token);
    rapt_place place = {-1, 0};
    if (rapt_slot_is_bad(p, slot)) {
        if (p->faults) rapt_atomic_or(p->faults, RAPT_FAULT_PAGE);
    } else if (slot != RAPT_NO_SLOT) {
        place.entry = (int)(slot / p->page_size);
        place.token = (int)(slot - place.entry * p->page_size);
    }
    return place;
}

#endif
