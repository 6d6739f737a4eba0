/* The steps from a product q.k to a score, in the one order that every family takes them: scale,
 * qv, softcap, bias, ALiBi, score_mod. Masks come last. Most tiles need none, so a family applies
 * them itself to what the hook returns.
 *
 * Include this after the arithmetic that it is to use. On a GPU that is prim/device.h, and a score
 * is a float. The CPU defines RAPT_HOOK_VECTORS and its own rapt_real, which holds many scores;
 * it interprets score_mod afterwards, a strip at a time. */
#ifndef RAPT_RULES_HOOK_H
#define RAPT_RULES_HOOK_H

#include "rules/score.h"

/* With RAPT_HOOK_THRIFTY the hook spends the fewest instructions. It fuses each multiplication
 * with the next step, or leaves it to the caller: see rapt_hook_scale. */
#ifndef RAPT_HOOK_THRIFTY
#define RAPT_HOOK_THRIFTY 0
#endif

#ifndef RAPT_HOOK_VECTORS
#include "rules/function.h"

/* The steps that a variant was compiled with, qv aside. See rapt_define_steps. */
#define RAPT_ROW_DEFINED(name, word, condition)                                                    \
    | (rapt_features)((name) != 0) << RAPT_FEATURE_NUMBER_##name
#define RAPT_DEFINED_STEPS ((BIAS_TYPE ? RAPT_FEATURE(BIAS) : 0)RAPT_HOOK_ROWS(RAPT_ROW_DEFINED))

/* Whether their derivative may differ from 1. */
#define RAPT_DEFINES_DERIVATIVE                                                                    \
    RAPT_HAS_DERIVATIVE(RAPT_DEFINED_STEPS & ~(RAPT_ONLY_ADDS ? RAPT_FEATURE(SCORE_MOD) : 0))

/* x times a derivative, which a function may make NaN where the probability is 0. */
RAPT_INLINE float rapt_chained(float x, float probability, float derivative) {
    return !RAPT_ONLY_ADDS && probability == 0.0f ? 0.0f : x * derivative;
}

typedef float rapt_real;
typedef int rapt_index;
#define rapt_real_of(number) ((float)(number))
#define rapt_real_of_index(index) ((float)(index))
#define rapt_real_abs rapt_abs
#define rapt_real_fma rapt_fma
#define rapt_real_product rapt_rounded_product

/* Of an fp32 tensor with a value for each head. */
RAPT_INLINE float rapt_real_of_head(const rapt_tensor *t, int batch, int head) {
    return ((const float *)t->data)[rapt_row_offset(t, batch, 0, head)];
}

/* Returns cap times *squashed, which gets tanh(x * rate). */
RAPT_INLINE float rapt_real_cap(float x, float cap, float rate, float *squashed) {
    *squashed = RAPT_HOOK_TANH(x * rate);
    return rapt_rounded_product(*squashed, cap);
}
#endif

/* One of the band's rows as a lane holds it, and what the steps work out once for it. */
typedef struct rapt_hook_row {
    rapt_index lead; /* the row's number less the lane's inset */
    rapt_real slope;
    float cap, cap_rate;
    rapt_index head, number, inset;
} rapt_hook_row;

/* `derivative` is that of the score by the scaled product. dBias takes it to be 1 from the bias on.
 * `bend` is the second derivative over the first, and leaves score_mod out. */
typedef struct rapt_score {
    rapt_real value, derivative, bend;
} rapt_score;

/* Only these steps know of a multiplication that is owed. Any other is given the whole score. */
RAPT_INLINE bool rapt_hook_fuses(rapt_features features) {
    const rapt_features fusing = RAPT_FEATURE(SOFTCAP) | RAPT_FEATURE(BIAS) | RAPT_FEATURE(ALIBI);
    return RAPT_HOOK_THRIFTY && !(features & RAPT_STEP_FEATURES & ~fusing);
}

/* Whether a multiplication is the last step, and so is left to the caller's exponential. */
RAPT_INLINE bool rapt_hook_defers(rapt_features features) {
    return RAPT_HOOK_THRIFTY && !(features & RAPT_STEP_FEATURES & ~RAPT_FEATURE(SOFTCAP));
}

/* What the hook's scores have yet to be multiplied by. */
RAPT_INLINE float rapt_hook_scale(const rapt_problem *p, rapt_features features, float scale) {
    if (!rapt_hook_defers(features)) return 1.0f;
    return features & RAPT_FEATURE(SOFTCAP) ? p->softcap : scale;
}

/* The lane's first score of the row lies `inset` columns into each tile. */
RAPT_INLINE rapt_hook_row rapt_hook_row_of(const rapt_scoring *how, rapt_index head, rapt_index row,
                                           rapt_index inset) {
    const rapt_problem *p = how->problem;
    rapt_hook_row made = {row - inset, rapt_real_of(0.0f), p->softcap, 0.0f, head, row, inset};
    if (how->features & RAPT_FEATURE(SOFTCAP)) {
        made.cap_rate = rapt_hook_fuses(how->features) ? rapt_divide(how->scale, p->softcap)
                                                       : 1.0f / p->softcap;
    }
    if (how->features & RAPT_FEATURE(ALIBI))
        made.slope = rapt_real_of_head(&p->alibi_slopes, how->batch, head);
    return made;
}

/* The query's position less the key's. */
RAPT_INLINE rapt_real rapt_hook_distance(const rapt_scoring *how, rapt_index lead, int column,
                                         int offset) {
    rapt_index first = how->transposed ? column - lead - how->shift : lead + how->shift - column;
    int back = how->transposed ? -offset : offset;
    return RAPT_HOOK_THRIFTY ? rapt_real_of_index(first) - (float)back
                             : rapt_real_of_index(first - back);
}

/* The score `offset` columns past a lane's first, in the tile that starts at `column`.
 * `latent` is the product qv.v; it and `bias` count only with their features. */
RAPT_INLINE rapt_score rapt_hook(const rapt_scoring *how, const rapt_hook_row *row, int column,
                                 int offset, rapt_real product, rapt_real latent, rapt_real bias) {
    const rapt_features has = how->features;
    /* When it fuses, the value has yet to be multiplied by `owed` until the bias is added. */
    const bool fuses = rapt_hook_fuses(has);
    rapt_real owed = rapt_real_of(how->scale);
    rapt_score s = {fuses ? product : rapt_real_product(product, owed), rapt_real_of(1.0f),
                    rapt_real_of(0.0f)};

    if (has & RAPT_FEATURE(QV))
        s.value = rapt_real_fma(latent, rapt_real_of(how->latent_scale), s.value);

    if (has & RAPT_FEATURE(SOFTCAP)) {
        rapt_real squashed;
        rapt_real capped = rapt_real_cap(s.value, row->cap, row->cap_rate, &squashed);
        s.value = fuses ? squashed : capped;
        s.derivative = rapt_real_fma(-squashed, squashed, rapt_real_of(1.0f));
        s.bend = squashed * rapt_divide(-2.0f, row->cap);
        owed = rapt_real_of(row->cap);
    }
    if (rapt_hook_defers(has)) return s;

    if (has & RAPT_FEATURE(BIAS)) {
        s.value = fuses ? rapt_real_fma(s.value, owed, bias) : s.value + bias;
    } else if (fuses) {
        s.value = rapt_real_product(s.value, owed);
    }

    if (has & RAPT_FEATURE(ALIBI)) {
        rapt_real distance = rapt_hook_distance(how, row->lead, column, offset);
        s.value = rapt_real_fma(-row->slope, rapt_real_abs(distance), s.value);
    }

#ifndef RAPT_HOOK_VECTORS
    if (has & RAPT_FEATURE(SCORE_MOD)) {
        rapt_point at = {how->batch, row->head, row->number + how->shift + how->origin,
                         column + row->inset + how->origin + offset};
        rapt_modified made =
            rapt_modify(how->problem, rapt_point_turned(at, how->transposed), s.value,
                        rapt_hook_distance(how, row->lead, column, offset));
        s.value = has & RAPT_FEATURE(BIAS) && bias == -RAPT_INFINITY ? bias : made.value;
        s.derivative *= made.derivative;
    }
#endif
    return s;
}

#endif
