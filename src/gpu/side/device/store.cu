/* The public store by slot. RAPT_STORE_ROW_THREADS threads move one row, a piece each at a time.
 * A token's rows come together: its keys' heads, then its values'. */
#include "gpu/side/device/piece.h"
#include "rules/descale.h"
#include "rules/fp8_rows.h"
#include "rules/store.h"

#define ROW_STEP (RAPT_STORE_ROW_THREADS * RAPT_PIECE)

/* Of the row whose threads start at the elements `own`. It skips NaNs. */
RAPT_INLINE float largest_magnitude(const rapt_tensor *t, int64_t row, int own, int dim) {
    float largest = 0.0f;
    for (int first = own; first < dim; first += ROW_STEP) {
        rapt_piece piece = rapt_load_piece(rapt_piece_at(t, t->type, row, first, dim));
        RAPT_EACH (i, RAPT_PIECE) largest = rapt_maximum(largest, rapt_abs(piece.at[i]));
    }
    return rapt_lanes_max(largest, RAPT_STORE_ROW_THREADS);
}

/* One store of 8 bytes, where rapt_store_piece would make eight. */
RAPT_INLINE void store_piece(rapt_piece_place to, rapt_piece piece) {
    if (!rapt_is_fp8(to.type) || to.step != 1 || to.count != RAPT_PIECE ||
        (uint64_t)to.address % RAPT_PIECE) {
        rapt_store_piece(to, piece);
        return;
    }
    rapt_bytes8 bytes = {{0, 0}};
    RAPT_EACH (i, RAPT_PIECE) {
        uint32_t byte = to.type == RAPT_E4M3 ? rapt_encode(RAPT_E4M3, piece.at[i])
                                             : rapt_encode(RAPT_E4M3_FNUZ, piece.at[i]);
        bytes.word[i / 4] |= byte << 8 * (i % 4);
    }
    *(rapt_bytes8 *)to.address = bytes;
}

/* A skipped token's threads stay, since every lane must take part in a shuffle. */
RAPT_INLINE void store_fp8_row(const rapt_store_problem *p, int token, rapt_place place) {
    int type = p->k_cache.type, narrow = RAPT_ROW_NARROW_DIM(type);
    int own = rapt_thread() % RAPT_STORE_ROW_THREADS * RAPT_PIECE;
    int64_t from = rapt_row_offset(&p->k, 0, token, 0);
    rapt_fp8_row row = rapt_fp8_row_at(&p->k_cache, type, p->page_size, place);
    for (int group = 0; group < narrow / RAPT_ROW_GROUP(type); group++) {
        int first = group * RAPT_ROW_GROUP(type) + own;
        int end = place.entry < 0 ? 0 : (group + 1) * RAPT_ROW_GROUP(type);
        float largest = largest_magnitude(&p->k, from, first, end);
        float scale = rapt_fp8_row_set_scale(type, row, group, largest, end && !own);
        for (; first < end; first += ROW_STEP) {
            rapt_piece piece = rapt_load_piece(rapt_piece_at(&p->k, p->k.type, from, first, end));
            rapt_piece_place to = {(char *)row.narrow + first, 1, RAPT_E4M3, RAPT_PIECE};
            store_piece(to, rapt_piece_times(piece, 1.0f / scale));
        }
    }
    for (int d = own; place.entry >= 0 && d < RAPT_ROW_WIDE_DIM; d += ROW_STEP) {
        rapt_piece_place wide =
            rapt_piece_at(&p->k, p->k.type, from, narrow + d, RAPT_ROW_DIM(type));
        *(rapt_bytes16 *)(row.wide + d) = rapt_pack_piece(RAPT_BF16, rapt_load_piece(wide));
    }
}

RAPT_INLINE void store(const rapt_store_problem *p) {
    rapt_await_previous();
    rapt_release_next();
    uint32_t row = (uint32_t)rapt_block() * (RAPT_SIDE_THREADS / RAPT_STORE_ROW_THREADS) +
                   (uint32_t)rapt_thread() / RAPT_STORE_ROW_THREADS;
    uint32_t heads = (uint32_t)p->heads, token_rows = p->v.type ? 2 * heads : heads;
    int64_t token = row / token_rows;
    bool values = row % token_rows >= heads;
    int head = (int)(row % heads);
    rapt_place place = {-1, 0};
    if (token < p->tokens) place = rapt_stored_place(p, token);
    if (rapt_is_fp8_rows(p->k_cache.type)) {
        store_fp8_row(p, (int)token, place);
        return;
    }

    const rapt_tensor *from = values ? &p->v : &p->k;
    const rapt_tensor *to = values ? &p->v_cache : &p->k_cache;
    const rapt_tensor *descale = values ? &p->v_descale : &p->k_descale;
    const rapt_tensor *token_descale = values ? &p->v_token_descale : &p->k_token_descale;
    /* A skipped token's threads stay, since every lane must take part in a shuffle. */
    int dim = place.entry < 0 ? 0 : (int)(values ? p->dim_v : p->dim_k);
    int64_t from_row = rapt_row_offset(from, 0, (int)token, head);
    int64_t to_row = rapt_row_offset(to, place.entry, place.token, head);
    float divisor = rapt_head_value(descale, 0, head, 1.0f);
    int own = rapt_thread() % RAPT_STORE_ROW_THREADS * RAPT_PIECE;
    if (p->k_token_descale.type || p->v_token_descale.type) {
        float largest = largest_magnitude(from, from_row, own, dim) / rapt_abs(divisor);
        if (token_descale->type && dim) {
            float factor = rapt_descale_for(largest, to->type);
            int64_t at = rapt_row_offset(token_descale, place.entry, place.token, head);
            if (!own) ((float *)token_descale->data)[at] = factor;
            divisor = rapt_store_divisor(divisor, factor);
        }
    }
    for (int first = own; first < dim; first += ROW_STEP) {
        rapt_piece piece = rapt_load_piece(rapt_piece_at(from, from->type, from_row, first, dim));
        if (divisor != 1.0f) {
            RAPT_EACH (i, RAPT_PIECE) piece.at[i] /= divisor;
        }
        store_piece(rapt_piece_at(to, to->type, to_row, first, dim), piece);
    }
}

RAPT_KERNEL(store, rapt_store_problem, RAPT_SIDE_THREADS, 1)
