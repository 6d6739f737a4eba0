#include "gpu/families/wide/pieces.h"

#include "gpu/persistent/planning.h"

int rapt_wide_tiles_of(int64_t tokens) {
    return rapt_ceil_div((int)tokens, WIDE_TILE);
}

bool rapt_wide_has_one_band(const rapt_problem *p) {
    return !(rapt_features_of(p) &
             (RAPT_FEATURE(STARTS) | RAPT_FEATURE(LENGTHS) | RAPT_FEATURE(POSITIONS)));
}

wide_piece rapt_wide_whole(const rapt_problem *p) {
    return (wide_piece){.units = (int)(p->batch * p->heads_kv),
                        .rows = rapt_wide_tiles_of(p->len_q) * rapt_group_size(p),
                        .columns = rapt_wide_tiles_of(p->len_k)};
}

/* The columns that the tiles of queries from `first` to `end` meet, if there is one band. */
static rapt_interval columns_met(const rapt_problem *p, int first, int end) {
    rapt_band band = rapt_band_of(p, rapt_query_span(p, 0), rapt_key_span(p, 0));
    return rapt_band_tiles(&band, first * WIDE_TILE, (end - first) * WIDE_TILE, WIDE_TILE);
}

/* The tiles in a row of a pair of units: see wide_kept_entry. */
static int paired_pitch(const rapt_problem *p) {
    int count = rapt_wide_tiles_of(p->len_q), pitch = rapt_wide_tiles_of(p->len_k);
    if (!rapt_wide_has_one_band(p)) return 2 * pitch;
    for (int low = 0, high = count - 1; low <= high; low++, high--) {
        pitch =
            rapt_max(pitch, columns_met(p, low, low + 1).end + columns_met(p, high, high + 1).end);
    }
    return pitch;
}

/* The size of the fewest equal shares of `count` that are no larger than `most`. */
static int even_share(int count, int most) {
    return rapt_ceil_div(count, rapt_ceil_div(count, most));
}

wide_piece rapt_wide_largest_piece(const rapt_problem *p, wide_cut cut) {
    wide_piece piece = rapt_wide_whole(p);
    int room = cut.tiles / piece.rows;
    if (room < piece.columns) {
        piece.rows = rapt_min(piece.rows, cut.rows);
        piece.columns = rapt_min(piece.columns, cut.columns);
    } else if (piece.units > 1 && (piece.pitch = paired_pitch(p)) <= room) {
        int pairs = even_share(rapt_ceil_div(piece.units, 2), room / piece.pitch);
        piece.units = rapt_min(piece.units, 2 * pairs);
        return piece;
    }
    piece.units = 1;
    piece.pitch = piece.columns;
    return piece;
}

/* Parts of a unit are near to square, since each one moves the sums along both of its sides. */
wide_cut rapt_wide_cut(const rapt_problem *p, int most_tiles) {
    const wide_piece whole = rapt_wide_whole(p);
    wide_cut cut = {.tiles = most_tiles};
    int side = 1;
    while ((side + 1) * (side + 1) <= most_tiles) side++;
    cut.columns = even_share(whole.columns, rapt_max(side, most_tiles / whole.rows));
    cut.rows = even_share(whole.rows, most_tiles / cut.columns);
    wide_piece largest = rapt_wide_largest_piece(p, cut);
    cut.tiles = rapt_ceil_div(largest.units, 2) * largest.rows * largest.pitch;
    return cut;
}

/* Whether the host can tell that a piece has no work. The first along a line may have zeros to
 * write. */
static bool is_idle(const rapt_problem *p, const wide_piece *piece) {
    if (!piece->first_row || !piece->first_column || !rapt_wide_has_one_band(p)) return false;
    int group = rapt_group_size(p);
    rapt_interval met = columns_met(p, piece->first_row / group,
                                    rapt_ceil_div(piece->first_row + piece->rows, group));
    return !rapt_interval_meets(met, piece->first_column, piece->columns);
}

/* Takes the next share of an axis. False if it went back to the first. */
static bool advance(int *first, int *count, int share, int total) {
    *first = total - *first > share ? *first + share : 0;
    *count = rapt_min(share, total - *first);
    return *first != 0;
}

bool rapt_wide_next_piece(const rapt_problem *p, wide_piece largest, wide_piece *piece) {
    const wide_piece whole = rapt_wide_whole(p);
    while (advance(&piece->first_column, &piece->columns, largest.columns, whole.columns) ||
           advance(&piece->first_row, &piece->rows, largest.rows, whole.rows) ||
           advance(&piece->first_unit, &piece->units, largest.units, whole.units)) {
        if (!is_idle(p, piece)) return true;
    }
    return false;
}
