/* Attention forward on Blackwell: one persistent block for each multiprocessor. A tile is 256
 * queries in two halves, each with its own reference, sum and output, which share K and V. While
 * the tensor cores work for one half, the other makes its weights.
 *
 * Warp roles. Warpgroups 0 and 1 are the softmax of a half each (forward_softmax.h), and warpgroup
 * 2 corrects and writes the output (forward_correction.h). In the last, one thread of the issuer
 * starts every product, and three warps schedule and load (forward_loaders.h).
 *
 * Tensor memory holds each half's scores, which its weights overwrite, and its sums of weighted
 * values. Shared memory (blackwell_forward_layout_of) holds each half's Q, a ring of K and one of
 * V, the staged output, and a factor and a gain for each row.
 *
 * Barriers. TMA completes those of Q, K and V that say "full", and a commit those that say "empty".
 * Each half's step then goes round:
 *
 *   SCORES_FULL         issuer to softmax
 *   FACTORS_FULL        softmax to correction
 *   EARLY_WEIGHTS_FULL  both to the issuer: most weights are there, and the sums may be added to
 *   WEIGHTS_FULL        softmax to the issuer
 *
 * At a tile's end the correction gets the sums by OUT_FULL, and their gains by GAINS_FULL. */
#include "gpu/families/blackwell/device/forward_correction.h"
#include "gpu/families/blackwell/device/forward_loaders.h"
#include "gpu/families/blackwell/device/forward_softmax.h"

/* A thread of each of the four warpgroups: 512 in all. */
#define SOFTMAX_REGISTERS 200
#define CORRECTION_REGISTERS 64
#define OTHER_REGISTERS 48

/* What the issuer remembers of a half's last step. */
typedef struct issued_half {
    int owes_values, first, last; /* of the half's tile */
    int step_parity, tile_parity;
} issued_half;

RAPT_INLINE void multiply_scores(issued_half *h, uint32_t tmem, int half, int k_slot) {
    if (h->first) rapt_wait(Q_FULL + 8 * half, h->tile_parity);
    h->tile_parity ^= h->first;
    if (!rapt_elect()) return;
    /* This overwrites weights that the product before may not have read yet, but the tensor cores
     * take one thread's products in order. */
    rapt_tmem_multiply(TYPE, tmem + scores_column(half), TILE, {AT.q + half * AT.qk_bytes, false},
                       {AT.k + k_slot * AT.qk_bytes, false}, DIM_QK, false);
    rapt_tmem_commit(SCORES_FULL + 8 * half);
    if (h->last) rapt_tmem_commit(Q_EMPTY + 8 * half);
}

RAPT_INLINE void multiply_values(issued_half *h, uint32_t tmem, int half, int v_slot) {
    const rapt_tmem_tile v = {AT.v + v_slot * AT.v_bytes, true};
    const uint32_t sums = tmem + out_column(half), weights = tmem + scores_column(half);
    take_over_tmem(EARLY_WEIGHTS_FULL + 8 * half, h->step_parity);
    if (rapt_elect())
        rapt_tmem_multiply_held(TYPE, sums, DIM_V, weights, v, 0, EARLY_KEYS, !h->first);
    take_over_tmem(WEIGHTS_FULL + 8 * half, h->step_parity);
    h->step_parity ^= 1;
    if (!rapt_elect()) return;
    rapt_tmem_multiply_held(TYPE, sums, DIM_V, weights + EARLY_KEYS * ELEMENT_BYTES / 4, v,
                            EARLY_KEYS, TILE, true);
    if (h->last) rapt_tmem_commit(OUT_FULL + 8 * half);
}

/* One flat loop over the steps of all tiles. For each half in turn, a pass starts the last step's
 * weighted values and then the new step's scores, so a tile's end overlaps the next one's start. */
RAPT_INLINE void issue_products(void) {
    const uint32_t tmem = column_address(0);
    issued_half halves[HALVES] = {};
    rapt_ring k = {0, 0}, v = {0, 0};
    int started = false;
    for (int tile = 0, more = true; more; free_record(tile++)) {
        const tile_record *record = await_record(tile);
        more = is_tile(record);
        rapt_interval steps = uniform_interval(record->steps), own[HALVES];
        RAPT_EACH (half, HALVES) own[half] = uniform_interval(record->halves[half]);
        RAPT_NO_UNROLL
        for (int step = steps.end - 1; step >= steps.begin; step--, started = true) {
            if (started) rapt_wait(V_FULL + 8 * v.slot, v.parity);
            RAPT_EACH (half, HALVES) {
                issued_half *h = &halves[half];
                if (h->owes_values) multiply_values(h, tmem, half, v.slot);
                if (half == 0 && more) rapt_wait(K_FULL + 8 * k.slot, k.parity);
                if (half == 1 && started) commit_products(V_EMPTY + 8 * v.slot);
                h->owes_values = rapt_interval_has(own[half], step);
                h->first = step == own[half].end - 1;
                h->last = step == own[half].begin;
                if (h->owes_values) multiply_scores(h, tmem, half, k.slot);
            }
            if (more) commit_products(K_EMPTY + 8 * k.slot);
            if (started) rapt_ring_advance(&v, V_STAGES);
            rapt_ring_advance(&k, K_STAGES);
        }
    }
}

RAPT_INLINE void set_up(const blackwell_forward_arguments *a) {
    RAPT_ASSUME(BARRIERS_END <= BLACKWELL_CONTROL_BYTES, "the barriers end before the tiles start");
    RAPT_ASSUME(DIM_QK % 32 == 0 && DIM_V % 64 == 0 && (TYPE != RAPT_E4M3 || DIM_V == 128),
                "a product sums 32 bytes at a time, and takes whole panels of V");
    RAPT_ASSUME(HALVES * (TILE + DIM_V) <= RAPT_TMEM_COLUMNS, "both halves fit tensor memory");
    RAPT_ASSUME(K_STAGES <= BLACKWELL_MOST_STAGES && V_STAGES <= BLACKWELL_MOST_STAGES,
                "each stage has its barriers");
    RAPT_ASSUME(!STAGED_OUT || OUT_TYPE != RAPT_F32, "a staged output has 16 bits");
    rapt_mbarriers_init(K_FULL, K_STAGES, 1);
    rapt_mbarriers_init(K_EMPTY, K_STAGES, 1);
    rapt_mbarriers_init(V_FULL, V_STAGES, 1);
    rapt_mbarriers_init(V_EMPTY, V_STAGES, 1);
    rapt_mbarriers_init(Q_FULL, HALVES, 1);
    rapt_mbarriers_init(Q_EMPTY, HALVES, 1);
    rapt_mbarriers_init(SCORES_FULL, HALVES, 1);
    rapt_mbarriers_init(FACTORS_FULL, HALVES, GROUP_WARPS);
    rapt_mbarriers_init(EARLY_WEIGHTS_FULL, HALVES, 2 * GROUP_WARPS);
    rapt_mbarriers_init(WEIGHTS_FULL, HALVES, GROUP_WARPS);
    rapt_mbarriers_init(OUT_FULL, HALVES, 1);
    rapt_mbarriers_init(GAINS_FULL, HALVES, GROUP_WARPS);
    rapt_mbarriers_init(GAINS_EMPTY, HALVES, GROUP_WARPS);
    if (rapt_thread() == LOADER * RAPT_LANES) {
        rapt_prefetch_map(&a->q);
        rapt_prefetch_map(&a->k);
        rapt_prefetch_map(&a->v);
    }
    start_block(BLACKWELL_THREADS / RAPT_LANES - 1);
}

RAPT_INLINE void forward(const blackwell_forward_arguments *a) {
    set_up(a);
    int warp = rapt_uniform(rapt_warp());
    if (warp >= ISSUER) {
        rapt_give_registers(OTHER_REGISTERS);
        if (warp == ISSUER) {
            issue_products();
            free_tmem();
        } else if (warp == SCHEDULER) {
            schedule_tiles(a);
        } else if (warp == LOADER) {
            load_tiles(a, false);
        } else {
            load_tiles(a, true);
        }
    } else if (warp >= SUMS_WARP) {
        rapt_give_registers(CORRECTION_REGISTERS);
        correct_tiles(a);
        leave_tmem();
    } else {
        rapt_take_registers(SOFTMAX_REGISTERS);
        weigh_tiles(a, warp / GROUP_WARPS);
        leave_tmem();
    }
}

RAPT_KERNEL(forward, blackwell_forward_arguments, BLACKWELL_THREADS, 1)
