#include "cpu/block.h"

#include "cpu/passes.h"
#include "rules/descale.h"
#include "rules/fp8_rows.h"

#include <string.h>

static void open_dropout(const rapt_problem *p, rapt_block *block, int group) {
    rapt_lanes *lanes = &block->lanes;
    for (int i = 0; i < rapt_round_up(block->count, RAPT_CPU_GRANULE); i++) {
        if (i >= group && lanes->head[i] == lanes->head[i - group]) {
            for (int n = 0; n < 4; n++) lanes->stream[n][i] = lanes->stream[n][i - group];
            continue;
        }
        rapt_dropout dropout = rapt_dropout_of(p, block->batch, lanes->head[i]);
        for (int n = 0; n < 4; n++) lanes->stream[n][i] = dropout.stream.word[n];
        block->dropout_threshold = dropout.threshold;
    }
}

void rapt_block_open(rapt_worker *w, int batch, int head, int group, int64_t first, int count) {
    const rapt_problem *p = w->problem;
    rapt_block *block = w->block;
    rapt_lanes *lanes = &block->lanes;
    block->batch = batch;
    block->kv_head = head / rapt_group_size(p);
    block->count = count;
    block->staged = 0;
    block->gathered = false;
    lanes->group = group;
    rapt_forget_wishes(w);
    block->entry = rapt_cache_entry(p, batch);
    block->queries = rapt_query_span(p, batch);
    block->keys = rapt_key_span(p, batch);
    const rapt_band band = block->band = rapt_band_of(p, block->queries, block->keys);

    int row = (int)(first / group);
    int member = (int)(first % group);
    for (int i = 0; i < count; i++) {
        rapt_interval seen = rapt_band_row(&band, row);
        lanes->begin[i] = seen.begin;
        lanes->end[i] = seen.end;
        lanes->row[i] = row;
        lanes->head[i] = head + member;
        if (++member < group) continue;
        member = 0;
        if (++row < band.rows) continue;
        row = 0;
        head += group;
    }
    int padded = rapt_round_up(count, RAPT_CPU_GRANULE);
    for (int i = count; i < padded; i++) {
        lanes->begin[i] = lanes->end[i] = lanes->row[i] = 0;
        lanes->head[i] = lanes->head[0];
    }
    for (int i = 0; i < padded; i++) {
        lanes->reference[i] = -RAPT_INFINITY;
        lanes->sum[i] = 0.0f;
    }
    block->columns.begin = lanes->begin[0];
    block->columns.end = lanes->end[count - 1];
    if (p->dropout != 0.0f) open_dropout(p, block, group);
}

void rapt_block_query(rapt_worker *w, int lane, float *to) {
    const rapt_problem *p = w->problem;
    const rapt_block *block = w->block;
    rapt_read_row(w->kernels, to, &p->q, block->batch, rapt_block_token(block, lane),
                  block->lanes.head[lane], (int)p->dim_qk);
    if (!p->rotary_cos.type) return;
    int index = p->flags & RAPT_ROTARY_FIXED_QUERY ? 0 : block->lanes.row[lane];
    rapt_cpu_rotate(w, to, block->batch, index);
}

static void stage_rotated(rapt_worker *w, rapt_matrix to, int first_lane, int count) {
    const void *row = w->line[0];
    rapt_rows one = {&row, 1, (int)w->problem->dim_qk, RAPT_F32, 1};
    for (int i = 0; i < count; i++) {
        if (first_lane + i < w->block->count) {
            rapt_block_query(w, first_lane + i, w->line[0]);
        } else {
            row = NULL;
        }
        w->kernels->stage(rapt_matrix_at(to, i, 0), &one);
    }
}

static void find_rows(rapt_worker *w, int tile, const rapt_tensor *t) {
    const rapt_block *block = w->block;
    const int32_t *rows = block->lanes.row + tile * w->plan->tile_rows;
    const int32_t *heads = block->lanes.head + tile * w->plan->tile_rows;
    const char *first = rapt_element(t, block->batch, block->queries.start, 0, 0);
    int64_t row_bytes = t->stride[RAPT_TOKEN_AXIS] * rapt_type_size(t->type);
    int64_t head_bytes = t->stride[RAPT_HEAD_AXIS] * rapt_type_size(t->type);
    const void **found = w->rows;
    int count = rapt_tile_rows(w, tile);
    for (int i = 0; i < count; i++) found[i] = first + rows[i] * row_bytes + heads[i] * head_bytes;
}

void rapt_stage_rows(rapt_worker *w, int tile, const rapt_tensor *t, const rapt_width *width,
                     float *turned, rapt_matrix across) {
    const rapt_kernels *k = w->kernels;
    int first = tile * w->plan->tile_rows;
    rapt_rows rows = {w->rows, rapt_tile_width(w, tile), width->dim, t->type,
                      t->stride[RAPT_LAST_AXIS]};
    find_rows(w, tile, t);
    for (int i = rapt_tile_rows(w, tile); i < rows.count; i++) w->rows[i] = NULL;

    rapt_matrix staged = {w->spare, rapt_pitch_for(width->words)};
    if (across.at) k->stage_across(rapt_matrix_at(across, first / k->pack, 0), &rows);
    if (across.at && k->pack == 1) {
        staged = rapt_matrix_at(across, first, 0);
    } else if (t == &w->problem->q && w->problem->rotary_cos.type) {
        stage_rotated(w, staged, first, rows.count);
    } else {
        k->stage(staged, &rows);
    }
    k->transpose(rapt_by_tile(w, turned, width->words, tile), staged, rows.count, width->words);
}

rapt_matrix rapt_stage_spare(rapt_worker *w, int tile, const rapt_tensor *t,
                             const rapt_width *width) {
    rapt_rows rows = {w->rows, rapt_tile_rows(w, tile), width->dim, t->type,
                      t->stride[RAPT_LAST_AXIS]};
    rapt_matrix staged = {w->spare, rapt_pitch_for(width->words)};
    find_rows(w, tile, t);
    w->kernels->stage(staged, &rows);
    return staged;
}

void rapt_clear_sums(rapt_worker *w, const rapt_width *width, int tile) {
    rapt_matrix sums = rapt_by_tile(w, w->sums, width->columns, tile);
    memset(sums.at, 0, sizeof(float) * width->columns * sums.pitch);
}

rapt_matrix rapt_block_sums(rapt_worker *w, const rapt_width *width, int tile) {
    rapt_matrix rows = {w->spare, rapt_pitch_for(width->columns)};
    if (!(w->block->staged >> tile & 1)) rapt_clear_sums(w, width, tile);
    w->kernels->transpose(rows, rapt_by_tile(w, w->sums, width->columns, tile), width->columns,
                          rapt_tile_rows(w, tile));
    return rows;
}

rapt_key_tile rapt_key_tile_at(const rapt_worker *w, rapt_interval columns, int column) {
    int start = column - column % w->plan->tile_keys;
    rapt_key_tile keys = {0};
    keys.columns = rapt_overlap(columns, (rapt_interval){start, start + w->plan->tile_keys});
    int step = w->kernels->lanes * w->kernels->pack;
    keys.first = keys.columns.begin - keys.columns.begin % step;
    keys.count = rapt_round_up(keys.columns.end - keys.first, step);
    return keys;
}

static rapt_place place_of(const rapt_worker *w, int column) {
    const rapt_block *block = w->block;
    return rapt_key_place(w->problem, block->entry,
                          block->keys.start + rapt_block_key(block, column));
}

void rapt_find_keys(const rapt_worker *w, const rapt_tensor *t, const rapt_key_tile *keys,
                    const void **rows) {
    const rapt_problem *p = w->problem;
    const rapt_block *block = w->block;
    int64_t step = t->stride[RAPT_TOKEN_AXIS] * rapt_type_size(t->type);
    int column = keys->first;
    for (; column < keys->columns.begin; column++) *rows++ = NULL;
    while (column < keys->columns.end) {
        rapt_place place = place_of(w, column);
        int run = block->gathered ? 1 : keys->columns.end - column;
        if (p->page_table) run = rapt_min(run, (int)p->page_size - place.token);
        const char *row =
            place.entry < 0 ? NULL : rapt_element(t, place.entry, place.token, block->kv_head, 0);
        for (int i = 0; i < run; i++) *rows++ = row ? row + i * step : NULL;
        column += run;
    }
    for (; column < keys->first + keys->count; column++) *rows++ = NULL;
}

void rapt_find_descales(const rapt_worker *w, const rapt_tensor *t, int kv_head,
                        rapt_interval columns, float *to) {
    for (int column = columns.begin; column < columns.end; column++)
        *to++ = rapt_token_descale(t, place_of(w, column), kv_head);
}

/* As rapt_find_keys, for DeepSeek's rows. It points at copies in fp32, which serve k and v. */
static void unpack_keys(const rapt_worker *w, const rapt_key_tile *keys) {
    const rapt_problem *p = w->problem;
    int type = p->k.type, narrow = RAPT_ROW_NARROW_DIM(type), group = RAPT_ROW_GROUP(type);
    for (int i = 0; i < keys->count; i++) {
        rapt_place place = {-1, 0};
        if (rapt_interval_has(keys->columns, keys->first + i)) place = place_of(w, keys->first + i);
        float *to = rapt_matrix_at(w->unpacked, i, 0).at;
        w->rows[i] = place.entry < 0 ? NULL : to;
        if (place.entry < 0) continue;
        rapt_fp8_row row = rapt_fp8_row_at(&p->k, type, p->page_size, place);
        w->kernels->widen(w->line[0], row.narrow, RAPT_E4M3, 1, narrow);
        for (int first = 0; first < narrow; first += group) {
            w->kernels->narrow(to + first, RAPT_F32, 1, w->line[0] + first, group,
                               rapt_fp8_row_scale(type, row, first / group));
        }
        w->kernels->widen(to + narrow, row.wide, RAPT_BF16, 1, RAPT_ROW_WIDE_DIM);
    }
}

static void stage_tensor(rapt_worker *w, const rapt_key_tile *keys, const rapt_tensor *t,
                         const rapt_width *width, rapt_matrix by_key, bool turn) {
    const rapt_kernels *k = w->kernels;
    if (!by_key.at && !turn) return;
    if (!w->unpacked.at) rapt_find_keys(w, t, keys, w->rows);
    rapt_rows rows = {w->rows, keys->count, width->dim, w->unpacked.at ? RAPT_F32 : t->type,
                      t->stride[RAPT_LAST_AXIS]};
    if (by_key.at) k->stage(by_key, &rows);
    if (!turn || k->pack == 1) return;
    rapt_matrix across = {w->spare, rapt_pitch_for(width->columns)};
    k->stage_across(across, &rows);
    k->transpose(w->turned, across, keys->count / k->pack, width->columns);
}

void rapt_stage_keys(rapt_worker *w, rapt_key_tile *keys, const rapt_tensor *turned) {
    const rapt_problem *p = w->problem;
    if (keys->staged) return;
    if (w->unpacked.at) unpack_keys(w, keys);
    stage_tensor(w, keys, &p->k, &w->plan->qk, w->keys, turned == &p->k);
    stage_tensor(w, keys, &p->v, &w->plan->v, w->values, turned == &p->v);
    keys->staged = true;
}

/* Lists `length` elements from `first` on of the worker's first `count` row pointers, and returns
 * the end of the list. A long row needs only its start fetched. */
static rapt_wish *list_wishes(const rapt_worker *w, rapt_wish *end, const rapt_tensor *t, int count,
                              int first, int length) {
    if (t->stride[RAPT_LAST_AXIS] != 1) return end;
    int64_t size = rapt_type_size(t->type);
    int64_t bytes = rapt_min(length, 256) * size;
    for (int i = 0; i < count; i++) {
        if (!w->rows[i]) continue;
        const char *at = (const char *)w->rows[i] + first * size;
        *end++ = (rapt_wish){at, bytes + (int64_t)((uintptr_t)at % 64)};
    }
    return end;
}

static void wish_for(rapt_worker *w, const rapt_tensor *t, int count, int dim) {
    count = rapt_min(count, (int)(w->wish_list + RAPT_MOST_WISHES - w->wishes.end));
    w->wishes.end = list_wishes(w, w->wishes.end, t, count, 0, dim);
}

void rapt_wish_rows(rapt_worker *w, int tile, const rapt_tensor *t, int dim) {
    if (!t->type) return;
    find_rows(w, tile, t);
    wish_for(w, t, rapt_tile_rows(w, tile), dim);
}

void rapt_wish_keys(rapt_worker *w, const rapt_key_tile *keys, const rapt_tensor *t, int dim) {
    if (!t->type) return;
    rapt_find_keys(w, t, keys, w->rows);
    wish_for(w, t, keys->count, dim);
}

void rapt_wish_floats(rapt_worker *w, const float *first, int64_t count) {
    const int64_t piece = 128;
    for (int64_t i = 0; i < count && w->wishes.end < w->wish_list + RAPT_MOST_WISHES; i += piece)
        *w->wishes.end++ = (rapt_wish){(const char *)(first + i), piece * (int64_t)sizeof(float)};
}

void rapt_wish_addend(rapt_worker *w, int tile, rapt_interval columns) {
    const rapt_tensor *tensors[] = {&w->problem->bias, &w->problem->mask};
    rapt_wish *end = w->addend_wish_list;
    for (int i = 0; i < 2 && columns.begin < columns.end; i++) {
        if (!tensors[i]->type || !tensors[i]->stride[RAPT_TOKEN_AXIS]) continue;
        find_rows(w, tile, tensors[i]);
        end = list_wishes(w, end, tensors[i], rapt_tile_rows(w, tile),
                          w->block->keys.start + columns.begin, columns.end - columns.begin);
    }
    w->addend_wishes = (rapt_wishes){w->addend_wish_list, end};
}

void rapt_wish_ahead(rapt_worker *w, rapt_interval columns, int column) {
    if (column == columns.end) return;
    rapt_key_tile keys = rapt_key_tile_at(w, columns, column);
    rapt_wish_keys(w, &keys, &w->problem->k, w->plan->qk.dim);
    rapt_wish_keys(w, &keys, &w->problem->v, w->plan->v.dim);
}

void rapt_wish_results(rapt_worker *w, rapt_interval columns, const rapt_key_tile *keys, int next,
                       const rapt_tensor *result, int dim) {
    for (int tile = 0; tile < rapt_block_tiles(w); tile++) {
        int end = w->block->lanes.end[tile * w->plan->tile_rows + rapt_tile_rows(w, tile) - 1];
        if (rapt_min(end, columns.end) > next) break;
        if (end > keys->columns.begin) rapt_wish_rows(w, tile, result, dim);
    }
}
