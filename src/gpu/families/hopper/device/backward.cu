/* Attention backward on Hopper: one persistent block for each multiprocessor.
 *
 * A tile is 128 keys of one KV head. It keeps dK and dV in registers while it steps through the
 * blocks of queries, of all the heads, that see it. Scores are computed transposed, so that P
 * and dS are ready to be first operands. dS also goes through shared memory, to make dQ, which is
 * added up in the workspace. Heads too wide for both sums take two launches, one for dV alone.
 *
 * Warp roles. Two consumer warpgroups each own 64 keys. In the third, the scheduler (warp 0) finds
 * tiles and loads K and V, and the loader (warp 1) loads Q and dO (backward_loaders.h). The keepers
 * (warps 2 and 3) look after dQ's sums in the workspace (backward_turns.h, backward_chores.h).
 *
 * Shared memory, which backward_layout_of lays out:
 *
 *   kv       KV_PAIRS tiles of K, and as many of V if dS is needed
 *   q, d_out STAGES steps of each
 *   ds       DS_BUFFERS steps of dS; at a tile's end they stage dK and dV
 *   bias     STAGES steps of it, with STAGED_BIAS
 *   rows     each query's exponent offset and minus delta, for at least two steps
 *   steps    a ring of words that describe steps
 *   records  a ring of records that describe tiles
 *
 * Barriers, and who ends their phases:
 *
 *   record_full    the scheduler       record_empty   every other warp that reads the record
 *   record_wanted  the loader, when the scheduler should draw its next ticket
 *   kv_full        TMA                 kv_empty       consumer warps
 *   d_out_full     TMA                 d_out_empty    consumer warps
 *   q_full         TMA                 q_empty        consumer warps; both only with SEPARATE_Q
 *   ds_full        consumer warps      ds_empty       the warps that have made the step's dQ
 *   dq_turn        a keeper            dq_added       its consumer's warps; both only with ORDERED
 *   tile_done      consumer warps, for the keepers, which count a unit's tiles
 *
 * A step's word and rows arrive with its dO, as do its Q and bias unless SEPARATE_Q. A step's dQ is
 * made during the next step, so that the consumers can drift apart and one's arithmetic runs under
 * the other's products. Without dS they take turns at the tensor cores through named barriers. */
#include "gpu/families/hopper/device/backward_outputs.h"
#include "gpu/families/hopper/device/backward_scores.h"
#include "gpu/families/hopper/device/backward_turns.h"

#define THREADS ((CONSUMERS + 1) * RAPT_GROUP_THREADS)
/* A function's derivatives cannot be made again from the scores, as the softcap's can. */
#define TIGHT (CROWDED || (SCORE_MOD && HAS_DERIVATIVE && DIM_QK + DIM_V > 192))
#define PRODUCER_REGISTERS (TIGHT ? 24 : 40)
#define CONSUMER_REGISTERS (TIGHT ? 240 : 232)

/* These options need the registers that an early dP would take. Masks do only in some steps. */
#define ALWAYS_LATE_DP (HAS_DERIVATIVE || (BIAS_TYPE && !STAGED_BIAS))
#define LATE_DP (ALWAYS_LATE_DP || MASKS)
#define DP_FIRST (NEEDS_DS && SEPARATE_Q && !LATE_DP)
#define D_OUT_FREED_EARLY (DP_FIRST && !WANTS_DV)
/* A trip to shared memory waits behind the additions to dQ. Where dQ's product is the last to run,
 * nothing would hide that, so the next step is opened before them. */
#define OPENS_EARLY (WANTS_DQ && DK_FIRST && !SEPARATE_Q)
/* With DQ_SPLIT, dQ is made a panel at a time, so that other products hide all its additions: dP
 * those of the first panel, and dK those of the second. */
#define LATE_DQ_COLUMN (DQ_SPLIT ? 64 : 0)
/* dV is DV_STEPS products of 16 queries each, and the first EARLY_STEPS run while dS is made.
 * Registers allow no more, since until then P is needed in both its forms. */
#define DV_STEPS (WANTS_DV ? TILE_Q / 16 : 0)
#define LATE_STEPS (DV_STEPS - EARLY_STEPS)
#define K_HELD (HELD >= 2)
#define V_HELD (HELD >= 1 && NEEDS_DS)

RAPT_INLINE void assume_tiling(void) {
    RAPT_ASSUME(DIM_QK % 16 == 0 && DIM_V % 16 == 0, "a head is whole products of 16 dims");
    RAPT_ASSUME(TILE_Q == 64 || TILE_Q == 128, "dQ has 64 rows, or 64 for each consumer");
    RAPT_ASSUME(!(HALVED_ROWS && HALVED_COLUMNS), "dQ is halved in at most one way");
    RAPT_ASSUME(SUM_DIM >= DIM_QK, "the consumers' columns of dQ cover the head");
    RAPT_ASSUME(!HALVED_COLUMNS || SHARED_PANEL || DQ_WIDTH % 64 == 0,
                "each half of dQ starts at a panel of K");
    RAPT_ASSUME(DS_BUFFERS >= 2, "a step writes dS before the previous step's has been read");
    RAPT_ASSUME(STAGES + 2 <= BACKWARD_STEP_WORDS, "a step's word lasts through the next step");
    RAPT_ASSUME(EARLY_STEPS <= DV_STEPS, "the early products are some of dV's");
    RAPT_ASSUME(!CROWDED || (NEEDS_DS && !LATE_DP), "dP in halves starts with the scores");
    RAPT_ASSUME((WANTS_DK || !DK_FIRST) && (WANTS_DQ || !ORDERED), "what it orders is wanted");
    RAPT_ASSUME(!DQ_SPLIT || (DQ_WIDTH == 128 && TILE_Q == 64 && DP_FIRST && !DK_FIRST && !ORDERED),
                "dQ's first panel borrows the registers of the scores, and takes no turn");
    RAPT_ASSUME(CONSUMERS * CONSUMER_REGISTERS + PRODUCER_REGISTERS <= 504,
                "the warpgroups share the 168 registers that each starts with");
}

/* What a consumer keeps through a tile. */
typedef struct key_tile {
    const backward_record *record;
    int consumer, number, k, v; /* the last two are offsets of the whole tiles */
    step_name step, previous;
    float dk[DIM_QK / 2], dv[DIM_V / 2];
    uint32_t k_words[DIM_QK / 4], v_words[DIM_V / 4];
} key_tile;

RAPT_INLINE void free_kv(int tile, bool values) {
    int empty = AT.kv_empty + 8 * kv_buffer(tile, values).slot;
    if (values ? V_HELD : K_HELD) {
        arrive_after_reads(empty);
    } else {
        warp_arrive(empty);
    }
}

/* Starts sum = this consumer's keys or values, times a step's queries or dO transposed. */
template <int COUNT>
RAPT_INLINE void multiply_along(float (&sum)[COUNT], int consumer, int stationary, bool held,
                                const uint32_t *words, int moving, int dim) {
    rapt_operand own =
        rapt_operand_at(stationary + consumer * HOPPER_GROUP_ROWS * RAPT_PANEL_BYTES, TILE_K);
    rapt_operand other = rapt_operand_at(moving, TILE_Q);
    rapt_products_begin();
    RAPT_UNROLL
    for (int step = 0; step < dim / 16; step++) {
        uint64_t b = rapt_descriptor(other, TILE_Q, step, false);
        if (held) {
            rapt_wgmma<TYPE, 0, 0>(sum, words + 4 * step, b, step > 0);
        } else {
            rapt_wgmma<TYPE, 0, 0>(sum, rapt_descriptor(own, TILE_K, step, false), b, step > 0);
        }
    }
    rapt_products_commit();
}

/* Starts sum += words times a step's Q or dO: `steps` products of 16 queries, from `first`. */
#define multiply_across(sum, words, moving, first, steps)                                          \
    rapt_multiply_across<TYPE>(                                                                    \
        sum, (words) + 4 * (first),                                                                \
        rapt_operand_at((moving) + 16 * RAPT_PANEL_BYTES * (first), TILE_Q), steps, true)

RAPT_INLINE void multiply_dp(float (&dp)[DP_SCORES], const key_tile *tile, int d_out) {
    multiply_along(dp, tile->consumer, tile->v, V_HELD, tile->v_words, d_out, DIM_V);
}

/* Of the previous step, from one of the consumer's columns on. */
template <int COUNT>
RAPT_INLINE void multiply_dq(float (&dq)[COUNT], const key_tile *tile, int column) {
    const int panel_bytes = TILE_K * RAPT_PANEL_BYTES;
    int slot = rapt_ring_at(tile->previous.count, DS_BUFFERS).slot;
    int ds_panel = HALVED_ROWS ? tile->consumer : 0;
    int k_panel = dq_column(tile->consumer, column) / 64;
    rapt_operand ds = rapt_operand_at(AT.ds + slot * AT.ds_bytes + ds_panel * panel_bytes, TILE_K);
    rapt_operand k = rapt_operand_at(tile->k + k_panel * panel_bytes, TILE_K);
    if (SHARED_PANEL) k = rapt_operand_skipping(k, tile->consumer ? 64 : panel_bytes);
    rapt_products_begin();
    RAPT_UNROLL
    for (int step = 0; step < TILE_K / 16; step++) {
        rapt_wgmma<TYPE, 1, 1>(dq, rapt_descriptor(ds, TILE_K, step, true),
                               rapt_descriptor(k, TILE_K, step, true), step > 0);
    }
    rapt_products_commit();
}

/* Follows the wait for a dQ. */
template <int COUNT> RAPT_INLINE void free_ds(step_name step, float (&dq)[COUNT]) {
    rapt_pin(dq, COUNT);
    warp_arrive(AT.ds_empty + 8 * rapt_ring_at(step.count, DS_BUFFERS).slot);
}

/* Whether a step's buffer of dS is full, or else free to be filled. Unless it only `peeks`, it
 * waits until that is so. */
RAPT_INLINE bool await_ds(int count, bool full, bool peeks) {
    rapt_ring ring = rapt_ring_at(count, DS_BUFFERS);
    int barrier = (full ? AT.ds_full : AT.ds_empty) + 8 * ring.slot;
    if (peeks) return rapt_peek(barrier, ring.parity ^ !full);
    rapt_wait(barrier, ring.parity ^ !full);
    return true;
}

RAPT_INLINE void write_ds(const uint32_t *words, int count) {
    int slot = rapt_ring_at(count, DS_BUFFERS).slot;
    RAPT_UNROLL
    for (int step = 0; step < TILE_Q / 16; step++) {
        int offset = rapt_fragment_offset(TILE_K, HOPPER_WARP_ROWS * rapt_warp(), step);
        rapt_stmatrix(AT.ds + slot * AT.ds_bytes + offset, words + 4 * step, false);
    }
}

/* The other consumer's product may read these rows of dS, so they need a proxy fence. */
RAPT_INLINE void share_ds(int count) {
    rapt_publish_shared();
    rapt_warp_barrier();
    warp_arrive(AT.ds_full + 8 * rapt_ring_at(count, DS_BUFFERS).slot);
}

/* Waits for a step, unless it does not `exist`, and reads what its products need first. */
RAPT_INLINE void open_step(key_tile *tile, int count, bool exists) {
    rapt_ring ring = rapt_ring_at(count, STAGES);
    /* Protects dO, the rows and the step's word and, unless SEPARATE_Q, Q and the bias. */
    if (exists) rapt_wait(AT.d_out_full + 8 * ring.slot, ring.parity);
    rapt_drops_reads(!exists);
    bool huge = *(const float *)rapt_shared(rows_offset(count)) == RAPT_INFINITY;
    tile->previous = tile->step;
    tile->step = step_name{count, rapt_uniform(step_word(count)->flags | huge * STEP_HUGE),
                           step_word(count)->sum_entry};
    rapt_drops_reads(false);
}

RAPT_INLINE void pin_sums(key_tile *tile) {
    if (WANTS_DV) rapt_pin(tile->dv, DIM_V / 2);
    if (WANTS_DK) rapt_pin(tile->dk, DIM_QK / 2);
}

/* Waits for a step's dV and dK, and frees its Q and dO. */
RAPT_INLINE void close_step(key_tile *tile, int slot, uint32_t *p_words, uint32_t *ds_words) {
    rapt_products_wait(0);
    pin_sums(tile);
    if (WANTS_DV) rapt_pin_words(p_words, SCORES / 2);
    if (WANTS_DK) rapt_pin_words(ds_words, SCORES / 2);
    if (!D_OUT_FREED_EARLY) warp_arrive(AT.d_out_empty + 8 * slot);
    if (SEPARATE_Q) warp_arrive(AT.q_empty);
}

/* The second half of a step: the products that P and dS feed, and the previous step's dQ. Trips to
 * shared memory are slow while the tensor cores read it, so each is made while they have work. */
RAPT_INLINE void add_gradients(const backward_arguments *a, key_tile *tile, uint32_t *p_words,
                               uint32_t *ds_words, bool makes_dq, bool last) {
    int count = tile->step.count;
    int slot = rapt_ring_at(count, STAGES).slot;
    float dq[(DQ_WIDTH - LATE_DQ_COLUMN) / 2];

    /* Start the products: the previous step's dQ = dS K, the rest of dV, and dK. */
    if (makes_dq && !DK_FIRST) multiply_dq(dq, tile, LATE_DQ_COLUMN);
    if (LATE_STEPS)
        multiply_across(tile->dv, p_words, AT.d_out + slot * AT.d_out_bytes, EARLY_STEPS,
                        LATE_STEPS);
    if (WANTS_DK) multiply_across(tile->dk, ds_words, AT.q + slot * AT.q_bytes, 0, TILE_Q / 16);
    if (WANTS_DQ) share_ds(count);

    /* Add the previous step's dQ to its sums. Its wait leaves dV and dK running. */
    const step_name previous = tile->previous;
    if (DK_FIRST) close_step(tile, slot, p_words, ds_words);
    if (makes_dq && DK_FIRST) multiply_dq(dq, tile, 0);
    if (OPENS_EARLY) open_step(tile, count + 1, !last);
    if (makes_dq) {
        await_dq_turn(previous, tile->consumer);
        rapt_products_wait(DK_FIRST ? 0 : (LATE_STEPS > 0) + WANTS_DK);
        free_ds(previous, dq);
        emit_dq(a, tile->record, previous, dq, tile->consumer, LATE_DQ_COLUMN);
    }

    /* Free this step and open the next. With one stage, the next cannot load until then. */
    if (SEPARATE_Q && !DK_FIRST) close_step(tile, slot, p_words, ds_words);
    if (!OPENS_EARLY) open_step(tile, count + 1, !last);
    if (!SEPARATE_Q && !DK_FIRST) close_step(tile, slot, p_words, ds_words);
}

/* Starts dP, and adds the first panel of the previous step's dQ to its sums. Only a plain step has
 * them overlap, since ptxas cannot follow a product in flight past a branch. */
RAPT_INLINE void multiply_dp_and_dq(const backward_arguments *a, key_tile *tile, bool plain,
                                    float (&dp)[DP_SCORES], float (&dq)[SCORES]) {
    if (plain || !(tile->step.flags & STEP_FIRST)) {
        await_ds(tile->previous.count, true, false);
        multiply_dq(dq, tile, 0);
        if (plain) multiply_dp(dp, tile, AT.d_out);
        if (plain) rapt_products_wait(1);
        if (!plain) rapt_products_wait(0);
        rapt_pin(dq, SCORES);
        emit_run(a, tile->record, tile->previous, dq_run{dq, tile->consumer, 0, LATE_DQ_COLUMN});
    }
    if (!plain) multiply_dp(dp, tile, AT.d_out);
}

/* A consumer's warp is alone on its scheduler, so every branch is a stall. Most steps have no flag
 * that matters to it, and run a copy of this that is compiled as `plain`. */
RAPT_INLINE void take_step(const backward_arguments *a, key_tile *tile, bool plain) {
    int count = tile->step.count;
    int flags = plain ? 0 : tile->step.flags;
    rapt_ring ring = rapt_ring_at(count, STAGES);
    int d_out = AT.d_out + ring.slot * AT.d_out_bytes;
    step_place at = {tile->record, tile->consumer, count, flags};
    float s[SCORES], dp[DP_SCORES], derivatives[SCORES];
    uint32_t p_words[SCORES / 2], ds_words[SCORES / 2], kept[TILE_Q / 16];
    const function_bits asked = ask_about_step(a, at);

    /* Start the scores K Q', and dP = V dO' if registers allow. q_full protects Q and the bias. */
    const bool dp_late = NEEDS_DS && (plain ? ALWAYS_LATE_DP : LATE_DP);
    const bool dp_second = NEEDS_DS && !DP_FIRST && !dp_late;
    if (!NEEDS_DS) rapt_take_turn(tile->consumer);
    if (DQ_SPLIT) multiply_dp_and_dq(a, tile, plain, dp, s);
    if (DP_FIRST && !DQ_SPLIT) multiply_dp(dp, tile, d_out);
    if (SEPARATE_Q) rapt_wait(AT.q_full, ring.parity);
    multiply_along(s, tile->consumer, tile->k, K_HELD, tile->k_words, AT.q + ring.slot * AT.q_bytes,
                   DIM_QK);
    if (!NEEDS_DS) rapt_pass_turn(tile->consumer, CONSUMERS);
    if (dp_second) multiply_dp(dp, tile, d_out);
    if (DROPOUT) draw_step_dropout(a, at, kept);

    /* Wait for the scores, and turn them into P. An earlier dP has then read all of dO. */
    if (dp_second) rapt_products_wait(1);
    if (!dp_second) rapt_products_wait(0);
    rapt_pin(s, SCORES);
    if (D_OUT_FREED_EARLY) warp_arrive(AT.d_out_empty + 8 * ring.slot);
    shape_scores(a, at, s, derivatives);
    find_probabilities(a, at, s, &asked);

    /* Ask early about the buffers of dS, so that the waits below are seldom needed. */
    bool makes_dq = takes_dq(tile->consumer, count - 1) && !(flags & STEP_FIRST);
    bool clear = plain && WANTS_DQ &&
                 await_ds(count, false, true) & (DQ_SPLIT || await_ds(count - 1, true, true));

    /* With dP in halves, wait for the first and turn it into dS. */
    if (CROWDED) {
        rapt_products_wait(0);
        find_ds(a, at, ds_words, s, dp, kept, 0);
    }

    /* Pack P, and start what is left of dP and the early part of dV = P dO. With a derivative, all
     * of P is packed now, so that `s` can take it on. */
    const int packed_early = HAS_DERIVATIVE ? DV_STEPS : EARLY_STEPS;
    pack_probabilities(p_words, s, kept, 0, packed_early);
    RAPT_UNROLL
    for (int i = 0; HAS_DERIVATIVE && i < SCORES; i++)
        s[i] = rapt_chained(s[i], s[i], derivatives[i]);
    if (CROWDED) multiply_dp(dp, tile, d_out + TILE_Q / 2 * RAPT_PANEL_BYTES);
    if (dp_late) multiply_dp(dp, tile, d_out);
    if (EARLY_STEPS) multiply_across(tile->dv, p_words, d_out, 0, EARLY_STEPS);

    /* Wait for dP, which is the last to read V, and make dS = P (dP - delta). */
    if (NEEDS_DS) {
        rapt_products_wait(EARLY_STEPS ? 1 : 0);
        if (!V_HELD && flags & STEP_LAST) free_kv(tile->number, true);
        find_ds(a, at, ds_words, s, dp, kept, SCORES - DP_SCORES);
    }
    pack_probabilities(p_words, s, kept, packed_early, DV_STEPS);

    /* Write dS for dQ. The waits are for the last tile's dK and dV to leave this buffer, for an
     * earlier dQ to have read it, and for both consumers' rows of the previous step's dS. */
    if (WANTS_DQ) {
        if (flags & STEP_FIRST) reclaim_staging();
        if (__builtin_expect(!clear, !plain)) {
            await_ds(count, false, false);
            if (makes_dq && !DQ_SPLIT) await_ds(count - 1, true, false);
        }
        write_ds(ds_words, count);
    }

    /* Add to dV, dK and dQ. Two copies, so that dQ's registers are plainly free in one. */
    if (makes_dq) {
        add_gradients(a, tile, p_words, ds_words, true, flags & STEP_LAST);
    } else {
        add_gradients(a, tile, p_words, ds_words, false, flags & STEP_LAST);
    }
}

RAPT_INLINE void take_steps(const backward_arguments *a, key_tile *tile) {
    int unusual = STEP_FIRST | STEP_LAST | STEP_HUGE | STEP_EDGE << tile->consumer;
    open_step(tile, tile->step.count, true);
    for (;;) {
        take_step(a, tile, false);
        if (tile->previous.flags & STEP_LAST) break;
        while (!(tile->step.flags & unusual)) take_step(a, tile, true);
    }
}

RAPT_INLINE void emit_last_dq(const backward_arguments *a, const key_tile *tile, float *dq) {
    await_dq_turn(tile->previous, tile->consumer);
    emit_dq(a, tile->record, tile->previous, dq, tile->consumer, 0);
}

/* Where registers allow, the last step's dQ is added last: the fences of dK and dV and the chores'
 * loads would wait for it. */
RAPT_INLINE void finish_tile(const backward_arguments *a, key_tile *tile, bool has_steps) {
    const bool dq_waits = !CROWDED && !(ORDERED && DIM_QK > 128);
    bool makes_dq = has_steps && takes_dq(tile->consumer, tile->previous.count);
    float dq[DQ_WIDTH / 2] = {};
    if (WANTS_DQ && dq_waits) rapt_pin(dq, DQ_WIDTH / 2);

    /* Make the last step's dQ, once both consumers have written its dS. That is K's last use. */
    if (makes_dq) {
        await_ds(tile->previous.count, true, false);
        multiply_dq(dq, tile, 0);
        rapt_products_wait(0);
        free_ds(tile->previous, dq);
    }
    free_kv(tile->number, false);
    if (makes_dq && !dq_waits) emit_last_dq(a, tile, dq);

    /* dK and dV are staged in the buffers of dS, so every dQ must have read those. */
    for (int n = 0; WANTS_DQ && n < DS_BUFFERS; n++) await_ds(tile->step.count + n, false, false);
    float dv_factor = DROPOUT ? rapt_dropout_gain(&a->p) : 1.0f;
    if (WANTS_DV) emit_key_gradient(a, tile->record, true, tile->dv, DIM_V, dv_factor);
    if (WANTS_DK) emit_key_gradient(a, tile->record, false, tile->dk, DIM_QK, a->p.scale);
    const bool dq_last = DQ_WIDTH == 64 && !HELD;
    if (makes_dq && dq_waits && !dq_last) emit_last_dq(a, tile, dq);
    if (TIDIES && a->w.lag) convert_pieces(a, &tile->record->chores);
    if (makes_dq && dq_waits && dq_last) emit_last_dq(a, tile, dq);
}

/* Waits for a tile's K or V, and returns its offset. If `held`, it goes to `words` too. */
RAPT_INLINE int await_kv(int number, bool values, bool held, uint32_t *words, int dim) {
    rapt_ring ring = kv_buffer(number, values);
    int offset = AT.kv + ring.slot * AT.kv_bytes;
    rapt_wait(AT.kv_full + 8 * ring.slot, ring.parity);
    if (held) {
        read_fragments(words, offset, TILE_K, HOPPER_WARP_ROWS * rapt_warp(), dim / 16);
        rapt_pin_words(words, dim / 4);
    }
    return offset;
}

RAPT_INLINE void consume(const backward_arguments *a, int consumer) {
    key_tile tile;
    tile.consumer = consumer;
    tile.step = step_name{0, 0, 0};
    /* Without dS to set them apart, the consumers would fall into step. */
    if (!NEEDS_DS && consumer == 1) rapt_pass_turn(consumer, CONSUMERS);
    for (tile.number = 0; (tile.record = await_record(tile.number)); tile.number++) {
        /* Clear the sums while K and V load. */
        bool has_steps = rapt_uniform(tile.record->candidates);
        RAPT_UNROLL
        for (int i = 0; i < DIM_QK / 2; i++) tile.dk[i] = 0.0f;
        RAPT_UNROLL
        for (int i = 0; i < DIM_V / 2; i++) tile.dv[i] = 0.0f;
        pin_sums(&tile);
        tile.k = await_kv(tile.number, false, K_HELD, tile.k_words, DIM_QK);
        if (NEEDS_DS) tile.v = await_kv(tile.number, true, V_HELD, tile.v_words, DIM_V);
        if (NEEDS_DS && (V_HELD || !has_steps)) free_kv(tile.number, true);

        /* Step through the queries, write dK and dV, and report that the tile has ended. */
        if (has_steps) take_steps(a, &tile);
        finish_tile(a, &tile, has_steps);
        free_record(tile.number);
        if (TIDIES)
            warp_arrive(AT.tile_done + 8 * rapt_ring_at(tile.number, BACKWARD_RECORDS).slot);
    }

    /* Balance the named barriers, and keep shared memory until the last stores have read it. */
    if (!NEEDS_DS && consumer == 0) rapt_take_turn(consumer);
    reclaim_staging();
}

RAPT_INLINE void set_up(const backward_arguments *a) {
    const int warps = 4 * CONSUMERS;
    int n = rapt_thread();
    rapt_mbarriers_init(AT.kv_full, 2 * KV_PAIRS, 1);
    rapt_mbarriers_init(AT.kv_empty, 2 * KV_PAIRS, warps);
    rapt_mbarriers_init(AT.q_full, 1, 1);
    rapt_mbarriers_init(AT.q_empty, 1, warps);
    rapt_mbarriers_init(AT.d_out_full, STAGES, 1);
    rapt_mbarriers_init(AT.d_out_empty, STAGES, warps);
    rapt_mbarriers_init(AT.ds_full, DS_BUFFERS, warps);
    rapt_mbarriers_init(AT.ds_empty, DS_BUFFERS, HALVED_DQ ? warps : 4);
    rapt_mbarriers_init(AT.dq_turn, CONSUMERS, 1);
    rapt_mbarriers_init(AT.dq_added, CONSUMERS, 4);
    rapt_mbarriers_init(AT.tile_done, BACKWARD_RECORDS, warps);
    rapt_mbarriers_init(AT.record_full, BACKWARD_RECORDS, 1);
    rapt_mbarriers_init(AT.record_empty, BACKWARD_RECORDS, warps + 1 + WANTS_DQ * CONSUMERS);
    rapt_mbarriers_init(AT.record_wanted, 1, 1);
    if (n == RAPT_LANES) {
        rapt_prefetch_map(&a->k);
        rapt_prefetch_map(&a->v);
        rapt_prefetch_map(&a->q);
        rapt_prefetch_map(&a->d_out);
    }
    rapt_mbarrier_publish();
    rapt_barrier();
}

RAPT_INLINE void backward(const backward_arguments *a) {
    assume_tiling();
    set_up(a);
    /* The launch for dV alone runs beside the previous one, which has waited for their inputs. */
    if (!BESIDE) rapt_await_previous();
    rapt_release_next();
    int warp = rapt_uniform(rapt_warp());
    if (warp >= 4 * CONSUMERS) {
        rapt_give_registers(PRODUCER_REGISTERS);
        int role = warp - 4 * CONSUMERS;
        if (role == 0) {
            schedule_tiles(a);
        } else if (role == 1) {
            load_queries(a);
        } else if (ORDERED) {
            keep_turns(a, role - 2);
        } else if (TIDIES) {
            watch_tiles(a, role - 2);
        }
    } else {
        rapt_take_registers(CONSUMER_REGISTERS);
        consume(a, warp / 4);
        /* The next launch waits only for this one, which must therefore outlast its neighbour. */
        if (BESIDE) rapt_await_previous();
    }
}

RAPT_KERNEL(backward, backward_arguments, THREADS, 1)
