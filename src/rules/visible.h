/* Whether a query sees a key, by every rule but mask_mod. It serves the search for bad reads, which
 * asks about few scores. */
#ifndef RAPT_RULES_VISIBLE_H
#define RAPT_RULES_VISIBLE_H

#include "rules/captured.h"
#include "rules/lists.h"
#include "rules/score.h"

RAPT_INLINE bool rapt_is_visible(const rapt_problem *p, const rapt_band *band, rapt_span queries,
                                 rapt_span keys, rapt_point at) {
    int row = at.query - band->shift - band->origin, column = at.key - band->origin;
    int token = queries.start + row;
    return rapt_interval_has(rapt_band_row(band, row), column) &&
           rapt_masks_keep(p, at.batch, at.head, token, keys.start + column) &&
           rapt_draft_keeps(p, rapt_draft_columns(p, band->rows, band->columns), at.batch, token,
                            column) &&
           rapt_is_listed(p, at.batch, token, at.head, column);
}

#endif
