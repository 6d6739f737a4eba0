#include "gpu/families/decode/tiling.h"

#include "rules/number.h"

#include <string.h>

#define KIB 1024
#define MOST_STAGES 8

/* A step's keys and values, and all that one block keeps in flight or in use. */
#define TILE_BYTES (32 * KIB)
#define RING_BYTES (96 * KIB)

rapt_status rapt_decode_setting(rapt_settings *settings, const char *name, int low, int high,
                                int *value) {
    *value = rapt_setting(settings, name, *value);
    RAPT_REQUIRE(*value >= low && *value <= high,
                 "kernels sets %s=%d, but here the decode family takes %d to %d", name, *value, low,
                 high);
    return RAPT_OK;
}

static rapt_status power_setting(rapt_settings *settings, const char *name, int low, int high,
                                 int *value) {
    RAPT_TRY(rapt_decode_setting(settings, name, low, high, value));
    RAPT_REQUIRE(!(*value & (*value - 1)), "kernels sets %s=%d, which is not a power of two", name,
                 *value);
    return RAPT_OK;
}

static int least_side_warps(const rapt_problem *p) {
    return p->dim_v > RAPT_DECODE_WARP_COLUMNS ? 2 : 1;
}

/* Every warpgroup must have keys. */
static int least_tile_k(rapt_decode_shape s) {
    return s.grouped ? 16 * s.side_warps : 16;
}

static bool has_warpgroups(const rapt_target *target, const rapt_problem *p) {
    return strcmp(target->arch, "sm_90") == 0 && !rapt_is_fp8(p->k.type);
}

static int padded(int64_t dim, int step) {
    return step * rapt_ceil_div((int)dim, step);
}

static rapt_decode_shape smallest_shape(const rapt_problem *p, int rows, bool grouped) {
    rapt_decode_shape s = {.row_warps = rows / 16,
                           .side_warps = rapt_min(4, 64 * least_side_warps(p) / rows),
                           .stages = 1,
                           .packing = 2 / rapt_type_size(p->k.type),
                           .latent = !!p->qv.type,
                           .grouped = grouped};
    s.dim_qk = padded(p->dim_qk, s.packing * rapt_decode_column_step(grouped, 1));
    s.dim_v = padded(p->dim_v, s.packing * rapt_decode_column_step(grouped, s.side_warps));
    s.tile_k = least_tile_k(s);
    return s;
}

static int bytes_of(rapt_decode_shape shape) {
    return rapt_decode_map_of(shape).bytes;
}

bool rapt_decode_fits(const rapt_target *target, const rapt_problem *p) {
    return bytes_of(smallest_shape(p, 16, false)) <= target->shared_bytes;
}

static rapt_decode_shape shape_for(const rapt_target *target, const rapt_problem *p, int rows,
                                   bool grouped) {
    rapt_decode_shape s = smallest_shape(p, rows, grouped);
    return bytes_of(s) <= target->shared_bytes ? s : smallest_shape(p, rows, false);
}

rapt_status rapt_decode_shape_for(const rapt_target *target, const rapt_problem *p, int64_t tokens,
                                  rapt_settings *settings, rapt_decode_shape *shape) {
    int grouped = has_warpgroups(target, p);
    RAPT_TRY(rapt_decode_setting(settings, "warpgroups", 0, grouped, &grouped));
    int rows = 16;
    while (rows < 64 && (rows < tokens * rapt_group_size(p) || (grouped && rows > 16)) &&
           bytes_of(smallest_shape(p, 2 * rows, false)) <= target->shared_bytes) {
        rows *= 2;
    }
    RAPT_TRY(power_setting(settings, "tile_q", 16, 64, &rows));
    *shape = shape_for(target, p, rows, grouped && rows == 64);
    int least = rapt_max(least_side_warps(p), 2 / shape->row_warps);
    int most = shape->grouped ? least : 8 / shape->row_warps;
    return power_setting(settings, "side_warps", least, most, &shape->side_warps);
}

/* NVIDIA keeps 1 KiB for itself in each block. */
static int block_budget(const rapt_target *target, int blocks) {
    int kept = target->device == RAPT_CUDA ? KIB : 0;
    return (target->shared_bytes + kept) / blocks - kept;
}

static int stages_within(rapt_decode_shape s, int budget) {
    int stage_bytes = rapt_decode_map_of(s).stage_bytes;
    int wanted = rapt_clamp(RING_BYTES / stage_bytes, 3, MOST_STAGES);
    s.stages = 0;
    return rapt_min(wanted, (budget - bytes_of(s)) / stage_bytes);
}

static int threads_of(const rapt_target *target, rapt_decode_shape s) {
    return s.row_warps * s.side_warps * target->lanes;
}

static int widest_tile(const rapt_target *target, rapt_decode_shape s) {
    if (target->device != RAPT_CUDA) return 32;
    if (s.grouped) return 64;
    int key_bytes = 2 * (s.dim_qk + (s.v_in_k ? 0 : s.dim_v)) / s.packing;
    int most = rapt_min(threads_of(target, s), s.side_warps > 1 ? RAPT_DECODE_MOST_TILE_K : 64);
    int keys = 32;
    while (keys < most && 2 * keys * key_bytes <= TILE_BYTES) keys *= 2;
    return keys;
}

/* Two blocks hide each other's pauses between units. AMD's copies are not asynchronous, so there
 * the second block also takes the place of more stages. */
static void fit(const rapt_target *target, rapt_decode_tiling *t) {
    rapt_decode_shape *s = &t->shape;
    bool pipelined = target->device == RAPT_CUDA;
    int most_blocks = pipelined && s->row_warps * s->side_warps > 4 ? 1 : 2;
    for (s->tile_k = widest_tile(target, *s); s->tile_k >= least_tile_k(*s); s->tile_k /= 2) {
        for (t->blocks = most_blocks; t->blocks; t->blocks--) {
            int stages = stages_within(*s, block_budget(target, t->blocks));
            if (stages < 1 + pipelined) continue;
            s->stages = pipelined ? stages : 1;
            return;
        }
    }
    s->tile_k = least_tile_k(*s);
    t->blocks = 1;
}

rapt_status rapt_decode_tile(const rapt_target *target, rapt_settings *settings,
                             rapt_decode_tiling *t) {
    rapt_decode_shape *s = &t->shape;
    fit(target, t);
    int most = rapt_min(threads_of(target, *s), RAPT_DECODE_MOST_TILE_K);
    RAPT_TRY(power_setting(settings, "tile_k", least_tile_k(*s), most, &s->tile_k));
    RAPT_TRY(rapt_decode_setting(settings, "stages", 1, MOST_STAGES, &s->stages));
    return rapt_decode_setting(settings, "blocks", 1, 4, &t->blocks);
}

bool rapt_decode_is_light(const rapt_problem *p, const rapt_decode_tiling *t) {
    const rapt_decode_shape *s = &t->shape;
    bool reads_extras = p->mask.type || p->block_mask.type || p->bias.type;
    return s->row_warps == 1 && s->packing == 1 && s->tile_k >= 64 && s->stages >= 3 &&
           !reads_extras;
}

void rapt_decode_variant(const rapt_target *target, const rapt_problem *p,
                         const rapt_decode_tiling *t, rapt_variant *v) {
    const rapt_decode_shape *s = &t->shape;
    const char *source = s->grouped ? "gpu/families/decode/device/attend_hopper.cu"
                                    : "gpu/families/decode/device/attend.cu";
    rapt_variant_start(v, source, "decode", threads_of(target, *s));
    if (s->grouped) v->suffix[0] = 'a';
    v->shared_bytes = bytes_of(*s);
    rapt_define_type(v, "Q_TYPE", NULL, p->q.type, RAPT_ABSENT);
    rapt_define_type(v, "KV_TYPE", NULL, p->k.type, p->q.type);
    rapt_define_type(v, "OUT_TYPE", "to", p->out.type, p->q.type);
    rapt_define_number(v, "DIM_QK", "-d", s->dim_qk);
    rapt_define_number(v, "DIM_V", "x", s->dim_v);
    rapt_define(v, "ROW_WARPS", s->row_warps);
    rapt_name_text(v, "-%d", 16 * s->row_warps);
    rapt_define_number(v, "TILE_K", "x", s->tile_k);
    rapt_define_number(v, "SIDE_WARPS", s->grouped ? "-g" : "-w", s->side_warps);
    rapt_define_number(v, "STAGES", "s", s->stages);
    rapt_define_number(v, "BLOCKS", "b", t->blocks);
    rapt_define_option(v, "V_IN_K", "vink", s->v_in_k);
    rapt_define_option(v, "TOKEN_DESCALES", "tokens", p->k_token_descale.type);
    rapt_define_option(v, "LATENT", "qv", s->latent);
    rapt_define_steps(v, p, offsetof(rapt_decode_arguments, problem));
    rapt_define_option(v, "MASK", "mask", p->mask.type);
    rapt_define_option(v, "BLOCK_MASK", "blocks", p->block_mask.type);
    rapt_define_option(v, "DRAFT_MASK", "drafts", p->draft_mask.type);
}
