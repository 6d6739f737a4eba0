#include "cpu/strips.h"

#include <string.h>

#define STRIP_SCORES 256

/* An operation has a value for each row, column or distance of a tile, and then a strip of them.
 * The extra line keeps neighbouring registers out of each other's sets of the cache. */
#define OWN_WORDS (2 * RAPT_CPU_MAX_ROWS)
#define REGISTER_WORDS (OWN_WORDS + RAPT_CPU_MAX_ROWS + 16)

/* What an operation has one value for. Those of rows are repeated to fill a strip. */
enum { TILE, ROW, COLUMN, DISTANCE, SCORE };

int64_t rapt_register_bytes(const rapt_problem *p) {
    return p->functions ? p->functions->program->count * REGISTER_WORDS * 4 : 0;
}

static uint32_t *own(const rapt_strips *s, int value) {
    return s->worker->registers + (int64_t)value * REGISTER_WORDS;
}

static bool is_narrow(const rapt_strips *s, int value) {
    return s->stage[value] == COLUMN || s->stage[value] == DISTANCE;
}

const uint32_t *rapt_strip_of(const rapt_strips *s, rapt_value value) {
    return own(s, value) + (is_narrow(s, value) ? OWN_WORDS : 0);
}

static int stage_of(unsigned depends, bool one_head) {
    depends &= ~(RAPT_ON_BATCH | (one_head ? RAPT_ON_HEAD : 0));
    if (depends == RAPT_ON_KEY) return COLUMN;
    if (depends == RAPT_ON_DISTANCE) return DISTANCE;
    return !depends ? TILE : depends & ~(RAPT_ON_HEAD | RAPT_ON_QUERY) ? SCORE : ROW;
}

static void operate(const rapt_strips *s, int value, int count) {
    const rapt_operation *op = &s->program->operations[value];
    const rapt_loops *loops = s->worker->kernels->loops;
    const uint32_t *from[3];
    for (int n = 0; n < 3; n++) {
        rapt_value operand = op->operands[n];
        from[n] = s->stage[value] == SCORE ? rapt_strip_of(s, operand) : own(s, operand);
    }
    uint32_t *to = own(s, value);
    if (op->code < RAPT_OP_CONSTANT) {
        loops->operate(op->code, to, from[0], from[1], from[2], count);
        return;
    }
    const void *data = s->worker->problem->functions->bindings.tensors[op->detail].data;
    if (op->code == RAPT_OP_LOAD) {
        loops->fetch(to, data, s->program->types[op->detail], from[0], count);
    } else {
        for (int n = 0; n < count; n++) to[n] = rapt_misfits(data, (int)from[0][n]);
    }
}

/* `corner` is the tile's first score. */
static void start(const rapt_strips *s, int value, rapt_point corner, const int counts[SCORE]) {
    const rapt_operation *op = &s->program->operations[value];
    const rapt_tile *tile = s->tile;
    uint32_t *to = own(s, value);
    int count = counts[s->stage[value]];
    if (s->stage[value] == TILE) {
        const rapt_value *from = op->operands;
        uint32_t operands[3] = {0};
        for (int n = 0; value && n < 3; n++) operands[n] = *own(s, from[n]);
        uint32_t word = rapt_operation_at(s->program, op, &s->worker->problem->functions->bindings,
                                          corner, operands);
        s->worker->kernels->loops->spread(to, &word, 1, rapt_max(count, 2));
    } else if (op->code == RAPT_OP_HEAD || op->code == RAPT_OP_QUERY) {
        const int32_t *heads = tile->lanes->head + tile->lane;
        for (int n = 0; n < tile->width; n++)
            to[n] = (uint32_t)(op->code == RAPT_OP_HEAD ? heads[n] : corner.query + s->picks[n]);
        for (int n = tile->width; n < count; n++) to[n] = to[n - tile->width];
    } else if (op->code == RAPT_OP_KEY || op->code == RAPT_OP_DISTANCE) {
        int first =
            op->code == RAPT_OP_KEY ? corner.key : corner.query - (corner.key + tile->keys - 1);
        for (int n = 0; n < count; n++) to[n] = (uint32_t)(first + n);
    } else {
        operate(s, value, count);
    }
}

static bool is_wanted(const rapt_strips *s, int value) {
    return s->program->operations[value].needed_by & s->wanted;
}

void rapt_strips_open(rapt_strips *s, const rapt_worker *w, const rapt_tile *tile, int rows,
                      const float *scores, unsigned wanted) {
    const rapt_program *f = s->program = w->problem->functions->program;
    const int32_t *own_rows = tile->lanes->row + tile->lane;
    s->worker = w;
    s->tile = tile;
    s->scores = scores;
    s->wanted = wanted;
    s->key = s->keys = 0;
    s->most_keys = rapt_clamp(STRIP_SCORES / tile->width, 1, tile->keys);
    for (int n = 0; n < tile->width; n++) s->picks[n] = own_rows[rapt_min(n, rows - 1)] - *own_rows;

    int counts[] = {0, s->most_keys * tile->width, tile->keys, tile->keys + s->picks[rows - 1]};
    counts[TILE] = rapt_max(counts[ROW], counts[DISTANCE]);
    rapt_point corner = rapt_point_of(&w->block->band, w->block->batch,
                                      tile->lanes->head[tile->lane], *own_rows, tile->column);
    for (int i = 0; i < f->count; i++) {
        const rapt_operation *op = &f->operations[i];
        s->widened[i] = false;
        if (!is_wanted(s, i)) continue;
        s->stage[i] = (uint8_t)stage_of(op->depends, rows == 1 || tile->lanes->group == 1);
        if (s->stage[i] != SCORE) start(s, i, corner, counts);
        for (int n = 0; s->stage[i] == SCORE && n < 3; n++) s->widened[op->operands[n]] = true;
    }
    for (int n = 0; n < RAPT_SCATTERS; n++) s->widened[f->outputs[n]] |= wanted >> n & 1;
    for (int n = 0; wanted >> RAPT_SCATTERS & 1 && n < f->scatter_count; n++)
        s->widened[f->scatters[n].offset] = s->widened[f->scatters[n].partial] = true;
}

bool rapt_strips_next(rapt_strips *s) {
    const rapt_tile *tile = s->tile;
    const rapt_loops *loops = s->worker->kernels->loops;
    s->key += s->keys;
    s->keys = rapt_min(s->most_keys, tile->keys - s->key);
    for (int i = 1; s->keys && i < s->program->count; i++) {
        if (!is_wanted(s, i)) continue;
        uint32_t *to = own(s, i);
        if (s->program->operations[i].code == RAPT_OP_SCORE) {
            int runs = tile->pitch == tile->width ? 1 : s->keys;
            for (int run = 0; run < runs; run++) {
                memcpy(to + run * tile->width, s->scores + (s->key + run) * tile->pitch,
                       sizeof *to * (size_t)(s->keys / runs * tile->width));
            }
        } else if (s->stage[i] == SCORE) {
            operate(s, i, s->keys * tile->width);
        } else if (s->widened[i] && s->stage[i] == COLUMN) {
            loops->spread(to + OWN_WORDS, to + s->key, s->keys, tile->width);
        } else if (s->widened[i] && s->stage[i] == DISTANCE) {
            loops->skew(to + OWN_WORDS, to + tile->keys - 1 - s->key, s->picks, s->keys,
                        tile->width);
        }
    }
    return s->keys > 0;
}
