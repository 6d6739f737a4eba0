/* Latent attention forward on Hopper: one persistent block for each multiprocessor.
 *
 * Warp roles. A tile is 64 packed query rows, whose output fills half of the registers. So the
 * first warpgroup, the scorer, holds most of Q, and makes the scores and the weights. The next two
 * are adders: one sums the values of the rows' back, and one those of their front. The last has the
 * planner (planner.h) and the copiers (copiers.h). The adders also widen fp8 rows (wideners.h).
 *
 * Shared memory (latent_layout_of) has the rings of rows, the rest of Q, and the weights that the
 * scorer hands to the adders, with a note of what to multiply their sums by.
 *
 * Barriers, and who ends their phases:
 *
 *   front_full, back_full   the copiers    front_empty, back_empty   that adder; the scorer, for Q
 *   staging_full            the copiers    staging_empty             both adders; with WIDENS
 *   handed_full             the scorer     handed_empty              both adders
 *   handed_late             the scorer, once it has started the next step's scores
 *   places_full             the planner    places_empty              the copiers and the scorer
 *   record_full             the planner    record_empty              every other warp
 *
 * The tensor cores would idle while the scorer takes exponentials. With DEFERS the front's adder
 * waits for handed_late, so that its product runs just then. */
#include "gpu/families/latent/device/arguments.h"
#include "rules/number.h"

#define SHAPE latent_forward_shape(PANELS, CACHE_TYPE != TYPE)
#define AT latent_layout_of(SHAPE)
#define FRONT_STAGES (SHAPE.front_stages)
#define HANDED_STAGES (SHAPE.handed_stages)
/* A deferred product keeps its buffers through the next step, so it needs one more of each. */
#define DEFERS (!WIDENS)
#define HELD (PANELS - SHAPE.query_panels)

#include "gpu/families/latent/device/boxes.h"
#include "gpu/families/latent/device/forward_schedule.h"
#include "gpu/families/latent/device/scores.h"
#include "gpu/families/latent/device/wideners.h"

#define THREADS (4 * RAPT_GROUP_THREADS)
#define ADDER_REGISTERS (WIDENS ? 168 : 160)
#define PRODUCER_REGISTERS 32
#define SCORER_REGISTERS (512 - 2 * ADDER_REGISTERS - PRODUCER_REGISTERS)

/* An adder's 256 columns are two products, as one must fit the registers that it starts with. */
#define SUM_COLUMNS 128

#define LIFT 0.0f
#define SLACK (MAX_LOGIT ? 0.0f : 8.0f)
#define FOLLOWS_TAILS 0
#include "gpu/persistent/device/references.h"

/* For a thread's two rows: what the sums so far are multiplied by, and then the finished ones. */
typedef struct __attribute__((aligned(16))) note {
    float factor[2], gain[2];
} note;

RAPT_INLINE note *own_note(int slot) {
    return (note *)rapt_shared(AT.notes + slot * LATENT_NOTE_BYTES) +
           (rapt_thread_anew() % RAPT_GROUP_THREADS >> 2);
}

/* What the scores still owe when softmax sees them. */
RAPT_INLINE float owed_scale(const rapt_problem *p) {
    return scale_folds(p->scale) ? p->scale : 1.0f;
}

RAPT_INLINE int64_t slot_row(const latent_forward_arguments *a, const rapt_part *part, int row) {
    return rapt_part_slot(0, rapt_block(), part->part) * a->slots.rows + row;
}

/* A whole tile's statistics are final, and a part's go to its slot of the workspace. */
RAPT_INLINE void finish_rows(const latent_forward_arguments *a, const rapt_part *part,
                             const running_rows *rows, float gain[2]) {
    bool leads = !(rapt_thread_anew() & 3);
    if (part->parts > 1 && rapt_thread_anew() == 0)
        a->slots.records[rapt_part_slot(0, rapt_block(), part->part)] = *part;
    RAPT_EACH (half, 2) {
        float sum = rapt_lanes_sum(rows->sum[half], 4),
              reference = rapt_rounded_product(rows->reference[half], owed_scale(&a->in.p));
        int row = rapt_row_anew(half);
        if (row >= part->unit.rows) continue;
        if (part->parts == 1) {
            query q = query_of(a->in.heads, &part->unit, row);
            gain[half] = finish_query(&a->in.p, &part->unit, q, reference, sum, leads);
        } else if (leads) {
            float *stats = a->slots.stats + 2 * slot_row(a, part, row);
            stats[0] = reference;
            stats[1] = sum;
        }
    }
}

/* Waits until both adders have read the slot's last weights. */
RAPT_INLINE void write_weights(const float *s, rapt_ring handed) {
    uint32_t words[SCORES / 2];
    pack_pairs(words, s, SCORES, TYPE);
    rapt_wait(AT.handed_empty + 8 * handed.slot, handed.parity ^ 1);
    write_panel(AT.handed + handed.slot * LATENT_PANEL_BYTES, own_fragment(), words);
}

RAPT_INLINE void score_tiles(const latent_forward_arguments *a) {
    const rapt_problem *p = &a->in.p;
    ring_pair rings = {{0, 0}, {0, 0}};
    uint32_t queries[PANELS * PANEL_WORDS];
    for (int tile = 0, count = 0, steps; (steps = await_record(tile)); tile++) {
        /* The barriers keep AT.queries from the warpgroup's products while it is written. */
        rapt_named_sync(1, RAPT_GROUP_THREADS);
        take_rows(rings, PANELS, HELD, queries);
        free_rows(&rings);
        rapt_named_sync(1, RAPT_GROUP_THREADS);

        running_rows rows;
        start_rows(&rows);
        bool landed = false;
        RAPT_NO_UNROLL
        for (int n = 0; n < steps; n++, count++) {
            /* 1. Make the scores, and let the last step's deferred product follow them. */
            float s[SCORES];
            await_keys(rings, true, landed);
            bool unusual = step_word(count)->edge | !scale_folds(p->scale);
            multiply_keys(s, rings, PANELS, HELD, queries);
            if (DEFERS && n > 0)
                warp_arrive(AT.handed_late + 8 * rapt_ring_at(count - 1, HANDED_STAGES).slot);
            advance_rings(&rings);
            rapt_products_wait(0);
            rapt_pin(s, SCORES);

            /* 2. Turn them into weights. */
            note made = {{1.0f, 1.0f}, {1.0f, 1.0f}};
            if (__builtin_expect(unusual, 0)) {
                if (!scale_folds(p->scale)) {
                    RAPT_EACH (i, SCORES) s[i] = rapt_rounded_product(s[i], p->scale);
                }
                hide_scores(&a->in, record_of(tile), *step_word(count), s);
            }
            landed = has_landed(rings, true);
            if (__builtin_expect(may_exceed(&rows, s, SCORES), 0))
                move_references(&rows, s, SCORES, owed_scale(p), 0, made.factor);
            exponentiate(&rows, s, SCORES, owed_scale(p));

            /* 3. Hand them to the adders. */
            rapt_ring handed = rapt_ring_at(count, HANDED_STAGES);
            write_weights(s, handed);
            bool last = n + 1 == steps;
            if (__builtin_expect(last, 0)) finish_rows(a, &record_of(tile)->part, &rows, made.gain);
            if (!(rapt_lane() & 3)) *own_note(handed.slot) = made;
            rapt_warp_barrier();
            warp_arrive(AT.handed_full + 8 * handed.slot);
            if (DEFERS && last) warp_arrive(AT.handed_late + 8 * handed.slot);
            free_places(count);
        }
        free_record(tile);
    }
}

typedef float column_sums[2][SUM_COLUMNS / 2];

RAPT_INLINE void multiply_values(column_sums &sums, int weights, int values) {
    const int panels = SUM_COLUMNS / 64;
    rapt_operand a = rapt_operand_at(weights, LATENT_ROWS);
    rapt_products_begin();
    RAPT_EACH (n, 2) {
        rapt_operand b = rapt_operand_at(values + n * panels * LATENT_PANEL_BYTES, LATENT_ROWS);
        RAPT_EACH (step, PANEL_STEPS) {
            rapt_wgmma<TYPE, 0, 1>(sums[n], rapt_descriptor(a, LATENT_ROWS, step, false),
                                   rapt_descriptor(b, LATENT_ROWS, step, true), true);
        }
    }
    rapt_products_commit();
}

RAPT_INLINE void store_sums(const latent_forward_arguments *a, const rapt_part *part, bool front,
                            column_sums &sums) {
    const rapt_tensor *out = &a->in.p.out;
    RAPT_EACH (half, 2) {
        int row = rapt_row_anew(half);
        int width = row < part->unit.rows ? SUM_COLUMNS : 0;
        query q = query_of(a->in.heads, &part->unit, row);
        bool whole = rapt_uniform(part->parts) == 1;
        int64_t at = whole ? rapt_row_offset(out, part->unit.b, q.token, q.head)
                           : slot_row(a, part, row) * LATENT_DIM;
        at += front * 2 * SUM_COLUMNS;
        if (whole && out->type != RAPT_F32) {
            RAPT_EACH (n, 2)
                store_row(sums[n], SUM_COLUMNS, half, TYPE, out->data, at + n * SUM_COLUMNS, width);
        } else {
            void *to = whole ? out->data : a->slots.sums;
            RAPT_EACH (n, 2)
                store_row(sums[n], SUM_COLUMNS, half, RAPT_F32, to, at + n * SUM_COLUMNS, width);
        }
    }
}

RAPT_INLINE void add_tiles(const latent_forward_arguments *a, bool front) {
    const int stages = front ? FRONT_STAGES : LATENT_BACK_STAGES;
    column_sums sums;
    for (int tile = 0, count = 0, slot = -1, steps; (steps = await_record(tile)); tile++) {
        RAPT_EACH (i, SUM_COLUMNS) sums[i & 1][i / 2] = 0.0f;
        if (++slot == stages) slot = 0; /* which the queries take */
        if (WIDENS) arrive_as_widener(front, await_slot(front, tile + count));
        if (WIDENS) widen_keys(front, tile, count);
        RAPT_NO_UNROLL
        for (int left = steps; left > 0; left--, count++) {
            if (++slot == stages) slot = 0;
            if (WIDENS && left > 1) widen_keys(front, tile, count + 1);
            rapt_ring handed = rapt_ring_at(count, HANDED_STAGES);
            /* The weights are written, and the scorer has seen the values arrive. It has no time
             * for the fence that its writes need. */
            rapt_wait(AT.handed_full + 8 * handed.slot, handed.parity);
            rapt_publish_shared();
            const note *given = own_note(handed.slot);
            const float factor[2] = {given->factor[0], given->factor[1]};
            if (__builtin_expect(rapt_any((factor[0] != 1.0f) | (factor[1] != 1.0f)), 0)) {
                RAPT_EACH (n, 2) scale_rows(sums[n], SUM_COLUMNS / 2, factor);
            }
            RAPT_EACH (n, 2) rapt_pin(sums[n], SUM_COLUMNS / 2);
            if (DEFERS && front) rapt_wait(AT.handed_late + 8 * handed.slot, handed.parity);
            multiply_values(sums, AT.handed + handed.slot * LATENT_PANEL_BYTES,
                            front ? AT.front + slot * AT.front_bytes
                                  : AT.back + slot * AT.back_bytes);
            rapt_products_wait(0);
            RAPT_EACH (n, 2) rapt_pin(sums[n], SUM_COLUMNS / 2);
            warp_arrive((front ? AT.front_empty : AT.back_empty) + 8 * slot);
            if (left > 1) warp_arrive(AT.handed_empty + 8 * handed.slot);
        }
        int last = rapt_ring_at(count - 1, HANDED_STAGES).slot;
        const float gain[2] = {own_note(last)->gain[0], own_note(last)->gain[1]};
        RAPT_EACH (n, 2) scale_rows(sums[n], SUM_COLUMNS / 2, gain);
        rapt_warp_barrier();
        warp_arrive(AT.handed_empty + 8 * last);
        store_sums(a, &record_of(tile)->part, front, sums);
        free_record(tile);
    }
}

RAPT_INLINE void copy_tiles(const latent_forward_arguments *a, int copier) {
    const latent_inputs *in = &a->in;
    ring_pair rings = {{0, 0}, {0, 0}};
    for (int tile = 0, count = 0, steps; (steps = await_record(tile)); tile++) {
        copy_queries(in, &in->queries, true, &record_of(tile)->part.unit, copier, &rings);
        free_record(tile);
        RAPT_NO_UNROLL
        for (int end = count + steps; count < end; count++) {
            if (BOXES) load_boxes(a, copier, count, &rings);
            if (GATHERS) copy_keys(in, copier, count, &rings);
            if (WIDENS) stage_keys(in, copier, count, &rings);
        }
    }
    end_copies();
}

RAPT_INLINE void forward(const latent_forward_arguments *a) {
    set_up_planner(LATENT_COPIERS + 4, THREADS / RAPT_LANES);
    set_up_rings(4);
    rapt_mbarriers_init(AT.handed_full, HANDED_STAGES, 4);
    rapt_mbarriers_init(AT.handed_late, HANDED_STAGES, 4);
    rapt_mbarriers_init(AT.handed_empty, HANDED_STAGES, 8);
    rapt_mbarriers_init(AT.staging_full, WIDENS, LATENT_COPIERS * RAPT_LANES);
    rapt_mbarriers_init(AT.staging_empty, WIDENS, 8);
    rapt_mbarrier_publish();
    /* Until now, the previous kernel may have been writing the inputs or reading the slots. */
    rapt_await_previous();
    rapt_release_next();
    if (rapt_thread() < 2) a->slots.records[2 * rapt_block() + rapt_thread()].parts = 0;
    cursor start = find_stretch(a, THREADS);

    int warp = rapt_uniform(rapt_warp());
    cursor *kept = (cursor *)rapt_shared(AT.cursor);
    if (warp == 12) *kept = start;
    if (warp >= 12) {
        rapt_give_registers(PRODUCER_REGISTERS);
        if (warp == 12) {
            plan_tiles(a, kept);
        } else {
            copy_tiles(a, warp - 13);
        }
    } else if (warp >= 4) {
        rapt_take_registers(ADDER_REGISTERS);
        add_tiles(a, warp >= 8);
    } else {
        rapt_take_registers(SCORER_REGISTERS);
        score_tiles(a);
    }
}

RAPT_KERNEL(forward, latent_forward_arguments, THREADS, 1)
