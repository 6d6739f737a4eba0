#include "gpu/families/brief/tiling.h"

#include "gpu/base/architectures.h"
#include "rules/sequence.h"

#include <string.h>

enum { MOST_WARPS = 16, MOST_OCCUPANCY = 16 };
enum { MOST_HELD_BLOCKS = 12 }; /* of dBias, in a warp's registers */

static int blocks_of(int64_t count) {
    return rapt_max(rapt_ceil_div((int)count, 16), 1);
}

/* The size of the fewest equal parts that are no larger than `most`. */
static int even_part(int count, int most) {
    return rapt_ceil_div(count, rapt_ceil_div(count, most));
}

static bool sums_d_bias(const rapt_brief_shape *s) {
    return s->bias_gradient == RAPT_BRIEF_SUMS_D_BIAS;
}

/* Whether the head dim suits wgmma. Backward gains nothing by it at 64. */
static bool has_groups(const rapt_target *target, const rapt_brief_shape *s) {
    return !strcmp(target->arch, "sm_90") && (s->dim == 32 || (s->dim == 64 && !s->backward));
}

static bool may_group(const rapt_target *target, const rapt_brief_shape *s) {
    return has_groups(target, s) && s->warps % 4 == 0 && (!s->backward || s->key_blocks == 4);
}

/* Fills in what follows from the warps and the key blocks. */
static void derive(const rapt_target *target, const rapt_problem *p, rapt_brief_shape *s) {
    int key_tiles = rapt_ceil_div(blocks_of(p->len_k), s->key_blocks);
    int query_tiles = rapt_ceil_div(blocks_of(p->len_q), s->warps);
    bool shared = rapt_brief_is_shared(p, &p->bias);
    s->groups =
        may_group(target, s) && s->key_blocks >= 4 && s->bias_gradient != RAPT_BRIEF_WRITES_D_BIAS;
    if (!s->backward) {
        s->keeps_keys = key_tiles == 1 && query_tiles > 1 && !shared;
        s->steps = s->key_tiles = key_tiles;
        return;
    }
    int steps = rapt_group_size(p) * query_tiles;
    bool holds = steps * s->key_blocks <= MOST_HELD_BLOCKS;
    s->key_tiles = rapt_min(key_tiles, 2);
    s->keeps_keys = steps > 1 && !(shared && holds) && !sums_d_bias(s);
    s->steps = s->keeps_keys ? 1 : rapt_min(steps, MOST_HELD_BLOCKS + 1);
}

/* A thread's registers, fitted to what the compiler needs for no spill. */
static int registers(const rapt_target *target, const rapt_problem *p, const rapt_brief_shape *s) {
    rapt_features has = rapt_features_of(p);
    int scores = 8 * s->key_blocks, rows = s->dim / 2;
    int count = (s->backward ? 56 : 52) + (rapt_needs_more_registers(target) ? 16 : 0);
    count += (s->bias_type ? 8 : 0) + (has & RAPT_HOOK_FEATURES ? 8 : 0) + (p->score_mod ? 16 : 0);
    if (!s->backward) return count + scores * (s->key_tiles > 1 ? 5 : 4) / 4 + rows + rows / 2;
    int patches = rapt_ceil_div(2 * s->key_blocks, s->warps) * rows;
    int first_half = scores * (RAPT_HAS_DERIVATIVE(has) ? 2 : 1) + rows + rows / 2;
    bool one_step = !s->keeps_keys && s->steps == 1;
    return count + (s->groups ? -8 : 8) +
           (one_step ? rapt_max(first_half, patches) : first_half + patches) +
           (sums_d_bias(s) ? s->steps * scores : 0);
}

/* The blocks that a multiprocessor holds at once. Each of its four quarters has 512 registers for
 * each lane, and a block takes 1 KiB of shared memory beside its own. */
static int occupancy(const rapt_target *target, const rapt_problem *p, const rapt_brief_shape *s) {
    int needed = (registers(target, p, s) + 7) / 8 * 8;
    if (needed > 256 || (s->backward && s->steps * s->key_blocks > MOST_HELD_BLOCKS)) return 0;
    int by_memory = (target->shared_bytes + 1024) / (rapt_brief_map_of(*s).end + 1024);
    return rapt_min(rapt_min(by_memory, 512 / needed * 4 / s->warps), MOST_OCCUPANCY);
}

/* Of 8 and 12 warps, those that leave the fewest idle. */
static int whole_groups(int queries) {
    return rapt_ceil_div(queries, 12) * 12 < rapt_ceil_div(queries, 8) * 8 ? 12 : 8;
}

static void prefer(const rapt_target *target, const rapt_problem *p, rapt_brief_shape *s) {
    int keys = blocks_of(p->len_k), queries = blocks_of(p->len_q);
    if (keys <= RAPT_BRIEF_MOST_KEY_BLOCKS) {
        s->key_blocks = keys;
        s->warps = queries > 8 ? 4 : s->backward ? rapt_max(queries, keys) : queries;
    } else if (has_groups(target, s) && queries > 4) {
        s->key_blocks = s->backward ? 4 : even_part(keys, RAPT_BRIEF_MOST_KEY_BLOCKS);
        s->warps = s->backward ? whole_groups(queries) : 4;
    } else {
        s->key_blocks = even_part(keys, s->backward ? 4 : RAPT_BRIEF_MOST_KEY_BLOCKS);
        s->warps = s->backward ? rapt_max(even_part(queries, 8), 4) : even_part(queries, 12);
    }
}

/* Finds the widest tile of keys that fits, with the nearest number of warps. More warps may fit
 * where fewer do not, because they share out dK and dV. */
static void shrink(const rapt_target *target, const rapt_problem *p, rapt_brief_shape *s) {
    const int preferred = s->warps, widest = s->key_blocks;
    for (int most = s->key_blocks; most; most = s->key_blocks - 1) {
        if (most < widest) s->key_blocks = even_part(blocks_of(p->len_k), most);
        for (int turn = 1; turn < 2 * MOST_WARPS; turn++) {
            s->warps = preferred + (turn % 2 ? -(turn / 2) : turn / 2);
            if (s->warps < 1 || s->warps > rapt_max(preferred, 8)) continue;
            derive(target, p, s);
            if (occupancy(target, p, s)) return;
        }
    }
    s->warps = 1;
}

bool rapt_brief_shape_for(const rapt_target *target, const rapt_problem *p, rapt_pass pass,
                          rapt_settings *settings, rapt_brief_shape *s) {
    *s = (rapt_brief_shape){.backward = pass == RAPT_BACKWARD,
                            .dim = 16 * blocks_of(p->dim_qk > p->dim_v ? p->dim_qk : p->dim_v),
                            .bias_gradient = rapt_brief_bias_gradient(p),
                            .bias_type = (int)p->bias.type};
    if (p->mask.type)
        s->masks =
            p->mask.stride[RAPT_TOKEN_AXIS] ? RAPT_BRIEF_MASKS_SCORES : RAPT_BRIEF_MASKS_KEYS;
    prefer(target, p, s);
    shrink(target, p, s);
    s->warps = rapt_setting(settings, "warps", s->warps);
    s->key_blocks = rapt_setting(settings, "key_blocks", s->key_blocks);
    if (s->warps < 1 || s->warps > MOST_WARPS || s->key_blocks < 1 ||
        s->key_blocks > RAPT_BRIEF_MOST_KEY_BLOCKS) {
        return false;
    }
    derive(target, p, s);
    s->groups = rapt_setting(settings, "groups", s->groups);
    if (s->groups && (s->groups != 1 || !may_group(target, s))) return false;
    s->occupancy = rapt_setting(settings, "occupancy", occupancy(target, p, s));
    return s->occupancy > 0 && s->occupancy <= MOST_OCCUPANCY;
}

void rapt_brief_variant(const rapt_problem *p, const rapt_brief_shape *s, rapt_variant *v) {
    static const char *const sources[2][2] = {
        {"gpu/families/brief/device/forward.cu", "gpu/families/brief/device/forward_groups.cu"},
        {"gpu/families/brief/device/backward.cu", "gpu/families/brief/device/backward_groups.cu"}};
    rapt_variant_start(v, sources[s->backward][s->groups],
                       s->backward ? "brief_backward" : "brief_forward", 32 * s->warps);
    if (s->groups) v->suffix[0] = 'a';
    rapt_define_type(v, "TYPE", NULL, p->q.type, RAPT_ABSENT);
    rapt_name_text(v, "_d%d_%dx%d_t%d_s%d_o%d", s->dim, 16 * s->warps, 16 * s->key_blocks,
                   s->key_tiles, s->steps, s->occupancy);
    rapt_name_word(v, "groups", s->groups);
    rapt_name_word(v, "kept", s->keeps_keys);
    rapt_name_word(v, s->masks == RAPT_BRIEF_MASKS_KEYS ? "keymask" : "mask", s->masks);
#define DEFINE(field, macro) rapt_define(v, #macro, s->field);
    RAPT_BRIEF_FIELDS(DEFINE)
#undef DEFINE
    rapt_define_steps(v, p, offsetof(rapt_brief_arguments, problem));
    v->shared_bytes = rapt_brief_map_of(*s).end;
    rapt_define_option(v, "BANDED", "band",
                       rapt_features_of(p) & (RAPT_FEATURE(CAUSAL) | RAPT_FEATURE(WINDOW)));
    if (!s->backward) {
        rapt_define_option(v, "SINKS", "sinks", p->sinks.type);
        return;
    }
    rapt_define_option(v, "D_LSE", "dlse", p->d_lse.type);
    rapt_name_word(v, "summed", sums_d_bias(s));
    rapt_define_type(v, "D_BIAS_TYPE", "dbias", sums_d_bias(s) ? RAPT_ABSENT : p->d_bias.type,
                     RAPT_ABSENT);
}
