/* Products that take several steps along k at once, and products of fp8. Only AMD has either.
 *
 * A step is one rapt_operand: 16 numbers of 16 bits, or 32 of fp8. A tile of fp8 is read as if it
 * held half as many 16-bit numbers. The order of k is free as long as both sides share it, so the
 * operands of a wider instruction are just those of its steps, end to end.
 *
 *   RAPT_MATRIX_FP8         the type that the instructions take fp8 bytes for; 0 if there are none
 *   RAPT_HAS_WIDE_MATRIX    there are instructions for 32 k of 16 bits and 128 of fp8 */
#ifndef RAPT_PRIM_FRAGMENT_STEPS_H
#define RAPT_PRIM_FRAGMENT_STEPS_H

#include "gpu/prim/fragment.h"

#ifdef RAPT_LAYOUT_MMA
enum { RAPT_MATRIX_FP8 = 0, RAPT_HAS_WIDE_MATRIX = 0 };
#endif

enum { RAPT_MOST_STEPS = 4 };

/* The steps in the widest instruction. */
RAPT_INLINE int rapt_wide_steps(int type) {
    if (!RAPT_HAS_WIDE_MATRIX) return 1;
    return rapt_is_fp8(type) ? RAPT_MOST_STEPS : 2;
}

/* rapt_multiply for `steps` operands on each side. The type may also be RAPT_MATRIX_FP8. */
RAPT_INLINE void rapt_multiply_steps(int type, rapt_sum *sum, const rapt_operand *a,
                                     const rapt_operand *b, int steps) {
#ifndef RAPT_LAYOUT_MMA
    if (steps > 1 && steps == rapt_wide_steps(type)) {
        uint32_t rows[RAPT_MOST_STEPS * RAPT_OPERAND_WORDS];
        uint32_t columns[RAPT_MOST_STEPS * RAPT_OPERAND_WORDS];
        RAPT_EACH (w, steps * RAPT_OPERAND_WORDS) {
            rows[w] = a[w / RAPT_OPERAND_WORDS].word[w % RAPT_OPERAND_WORDS];
            columns[w] = b[w / RAPT_OPERAND_WORDS].word[w % RAPT_OPERAND_WORDS];
        }
        rapt_matrix_wide(type, sum->at[0], columns, rows);
        return;
    }
    if (rapt_is_fp8(type)) {
        RAPT_EACH (step, steps) {
            RAPT_EACH (pair, RAPT_OPERAND_WORDS / 2)
                rapt_matrix_fp8(sum->at[0], &b[step].word[2 * pair], &a[step].word[2 * pair]);
        }
        return;
    }
#endif
    RAPT_EACH (step, steps) rapt_multiply(type, sum, &a[step], &b[step]);
}

/* Two sums that lie side by side, rounded to RAPT_MATRIX_FP8; their 32 columns become k. No number
 * may pass the type's largest. */
RAPT_INLINE rapt_operand rapt_sums_as_fp8(const rapt_sum *pair) {
    rapt_operand a = {{0}};
#ifdef RAPT_LAYOUT_MMA
    (void)pair;
#else
    enum { SUM_WORDS = RAPT_LANE_COLUMNS / 4 };
    RAPT_EACH (w, 2 * SUM_WORDS)
        a.word[w] = rapt_pack_fp8(&pair[w / SUM_WORDS].at[0][w % SUM_WORDS * 4]);
#endif
    return a;
}

/* Where column c of those 32 lies in a row of the other side's tile. Runs of four stay together. */
RAPT_INLINE int rapt_fp8_place(int c) {
    return c % 16 / RAPT_COLUMN_RUN * 2 * RAPT_COLUMN_RUN + c / 16 * RAPT_COLUMN_RUN +
           c % RAPT_COLUMN_RUN;
}

#endif
