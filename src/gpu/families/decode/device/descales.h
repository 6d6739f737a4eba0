/* The factors for each cached token, with TOKEN_DESCALES. Each lane fetches those of a few of its
 * warp's keys a step before they are used, and their page numbers a step before that. */
#ifndef RAPT_KERNELS_DECODE_DESCALES_H
#define RAPT_KERNELS_DECODE_DESCALES_H

#include "gpu/families/decode/device/schedule.h"
#include "rules/descale.h"

#define LANE_KEYS (TOKEN_DESCALES ? rapt_ceil_div(16 * OWN_KEYS, RAPT_LANES) : 0)
enum { MOST_LANE_KEYS = 16 * MOST_KEYS / 32 };

typedef struct descale_fetch {
    int entry;
    int page[MOST_LANE_KEYS];
    float k[MOST_LANE_KEYS], v[MOST_LANE_KEYS];
} descale_fetch;

/* At each of a lane's scores in a row. */
typedef struct descales {
    float k[MOST_KEYS * RAPT_LANE_COLUMNS], v[MOST_KEYS * RAPT_LANE_COLUMNS];
} descales;

/* The lane's key n of the tile at column `first`. Past the segment's end it takes the last key. */
RAPT_INLINE int fetched_token(const segment *s, int first, int n) {
    int column = first + own_key(0) + n * RAPT_LANES + rapt_lane();
    return s->first_key + rapt_min(column, s->columns.end - 1);
}

RAPT_INLINE void fetch_descale_pages(const rapt_decode_arguments *a, const segment *s, int first,
                                     descale_fetch *f) {
    const rapt_problem *p = &a->problem;
    RAPT_EACH (n, LANE_KEYS) {
        int column = rapt_quotient(fetched_token(s, first, n), a->page_size);
        bool paged = p->page_table && f->entry >= 0;
        f->page[n] = paged ? p->page_table[f->entry * p->page_table_stride + column] : f->entry;
    }
}

RAPT_INLINE void fetch_descales(const rapt_decode_arguments *a, const segment *s, int first,
                                descale_fetch *f) {
    const rapt_problem *p = &a->problem;
    RAPT_EACH (n, LANE_KEYS) {
        rapt_place place = {f->page[n], fetched_token(s, first, n)};
        if (p->page_table) {
            place.entry = rapt_checked_page(p, place.entry);
            place.token = rapt_remainder(place.token, a->page_size);
        }
        f->k[n] = rapt_token_descale(&p->k_token_descale, place, s->record.unit.kv_head);
        f->v[n] = rapt_token_descale(&p->v_token_descale, place, s->record.unit.kv_head);
    }
    fetch_descale_pages(a, s, first + TILE_K, f);
}

/* The segment must have a key. */
RAPT_INLINE void start_descales(const rapt_decode_arguments *a, const segment *s,
                                descale_fetch *f) {
    if (!TOKEN_DESCALES) return;
    f->entry = rapt_cache_entry(&a->problem, s->record.unit.b);
    fetch_descale_pages(a, s, s->columns.begin, f);
    fetch_descales(a, s, s->columns.begin, f);
}

RAPT_INLINE void read_descales(const descale_fetch *f, descales *to) {
    RAPT_EACH (i, TOKEN_DESCALES ? OWN_KEYS * RAPT_LANE_COLUMNS : 0) {
        int fragment_key = 16 * (i / RAPT_LANE_COLUMNS);
        int lane = fragment_key % RAPT_LANES + rapt_column(i % RAPT_LANE_COLUMNS);
        to->k[i] = rapt_shuffle_float(f->k[fragment_key / RAPT_LANES], lane);
        to->v[i] = rapt_shuffle_float(f->v[fragment_key / RAPT_LANES], lane);
    }
}

#endif
