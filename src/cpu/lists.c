#include "cpu/lists.h"

/* A tile works these out from its columns' numbers, so its keys must be neighbours. */
#define NEEDS_NEIGHBOURS                                                                           \
    ((RAPT_HOOK_FEATURES & ~RAPT_FEATURE(SOFTCAP)) | RAPT_FEATURE(MASK_MOD) | RAPT_FEATURE(DROPOUT))

static int blocks_of_group(const rapt_problem *p, const rapt_cpu_plan *plan) {
    return rapt_ceil_div(rapt_group_size(p), plan->block_rows);
}

int64_t rapt_list_units(const rapt_problem *p, const rapt_cpu_plan *plan, int queries) {
    return p->heads_kv * queries * blocks_of_group(p, plan);
}

/* One KV head's blocks come together, so that the caches hold what they gather. */
void rapt_list_open(rapt_worker *w, int batch, int64_t unit) {
    const rapt_problem *p = w->problem;
    int group = rapt_group_size(p), blocks = blocks_of_group(p, w->plan);
    int queries = rapt_query_span(p, batch).length;
    int member = (int)(unit % blocks) * w->plan->block_rows;
    rapt_block_open(w, batch, (int)(unit / blocks / queries) * group, group,
                    unit / blocks % queries * group + member,
                    rapt_min(group - member, w->plan->block_rows));
}

rapt_list_walk rapt_list_start(const rapt_worker *w, rapt_interval places) {
    const rapt_block *block = w->block;
    return (rapt_list_walk){
        rapt_list_of(w->problem, block->batch, rapt_block_token(block, 0), block->kv_head), places,
        block->columns};
}

/* Moves on to a place whose key is in the band, and returns its column; RAPT_NO_KEY at the end. */
static int find_seen(const rapt_worker *w, rapt_list_walk *walk) {
    int size = (int)w->problem->key_block;
    for (int *place = &walk->places.begin; *place < walk->places.end;) {
        int column = rapt_listed_column(w->problem, walk->list, *place, w->block->keys.length);
        if (rapt_interval_has(walk->seen, column)) return column;
        *place += column == RAPT_NO_KEY ? size - *place % size : 1;
    }
    return RAPT_NO_KEY;
}

bool rapt_list_next(const rapt_worker *w, rapt_list_walk *walk) {
    const rapt_cpu_plan *plan = w->plan;
    rapt_block *block = w->block;
    int column = find_seen(w, walk);
    if (column == RAPT_NO_KEY) return false;
    block->gathered = !(plan->features & NEEDS_NEIGHBOURS);
    int most = rapt_min(plan->stripe_keys, RAPT_CPU_MAX_ROWS / plan->tile_keys * plan->tile_keys);
    rapt_interval stretch = {block->gathered ? 0 : column, block->gathered ? 0 : column};
    do {
        if (block->gathered) block->listed[stretch.end] = column;
        stretch.end++;
        walk->places.begin++;
        column = find_seen(w, walk);
    } while (block->gathered ? column != RAPT_NO_KEY && stretch.end < most
                             : column == stretch.end && column % plan->stripe_keys);
    block->columns = stretch;
    for (int lane = 0; lane < block->count; lane++) {
        block->lanes.begin[lane] = stretch.begin;
        block->lanes.end[lane] = stretch.end;
    }
    return true;
}
