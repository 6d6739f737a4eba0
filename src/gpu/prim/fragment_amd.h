/* Fragments for MFMA and WMMA. Include fragment.h.
 *
 * The instruction gets b as its first operand and so computes the transposed sum. That leaves each
 * lane with one row, laid out as the next product wants its operand. The order of k is free as long
 * as a and b share it, so a lane always takes neighbouring k. */
#ifndef RAPT_PRIM_FRAGMENT_AMD_H
#define RAPT_PRIM_FRAGMENT_AMD_H

RAPT_INLINE int rapt_lane_row(void) {
    return rapt_lane() & 15;
}

RAPT_INLINE int rapt_lane_column(void) {
    return RAPT_COLUMN_RUN * (rapt_lane() >> 4);
}

RAPT_INLINE int rapt_row_step(int r) {
    return r;
}

RAPT_INLINE int rapt_column_step(int c) {
    return RAPT_COLUMN_RUN == 1 ? 2 * c : c;
}

/* On gfx11 both halves of a wave hold all sixteen k. */
RAPT_INLINE int rapt_lane_k(void) {
    return RAPT_OPERAND_WORDS == 8 ? 0 : rapt_lane_column();
}

RAPT_INLINE rapt_operand rapt_load_a(rapt_tile tile, int row, int k) {
    enum { WORDS = RAPT_OPERAND_WORDS < 4 ? RAPT_OPERAND_WORDS : 4 };
    rapt_operand operand;
    RAPT_EACH (piece, RAPT_OPERAND_WORDS / WORDS) {
        const void *from =
            rapt_shared(rapt_tile_near(tile, row, k + 8 * piece, rapt_lane_row(), rapt_lane_k()));
        __builtin_memcpy(&operand.word[(size_t)WORDS * piece],
                         __builtin_assume_aligned(from, sizeof(uint32_t[WORDS])),
                         sizeof(uint32_t[WORDS]));
    }
    return operand;
}

RAPT_INLINE rapt_operand rapt_load_a_across(rapt_tile tile, int row, int k) {
    rapt_operand operand = {{0}};
    RAPT_EACH (e, 2 * RAPT_OPERAND_WORDS) {
        const uint16_t *from = (const uint16_t *)rapt_shared(
            rapt_tile_near(tile, k + (e & 8), row, rapt_lane_k() + (e & 7), rapt_lane_row()));
        operand.word[e / 2] |= (uint32_t)*from << 16 * (e % 2);
    }
    return operand;
}

RAPT_INLINE rapt_operand rapt_load_b(rapt_tile tile, int column, int k) {
    return rapt_load_a(tile, column, k);
}

RAPT_INLINE rapt_operand rapt_load_b_across(rapt_tile tile, int column, int k) {
    return rapt_load_a_across(tile, column, k);
}

RAPT_INLINE rapt_operand rapt_sum_as_a(int type, const rapt_sum *sum) {
    rapt_operand a;
    RAPT_UNROLL
    for (int c = 0; c < RAPT_LANE_COLUMNS; c += 2) {
        uint32_t own = rapt_pack(type, sum->at[0][c], sum->at[0][c + 1]);
#ifdef RAPT_LAYOUT_WMMA11
        /* The lower half of the wave has the even columns, and the upper half the odd ones. */
        uint32_t other = rapt_shuffle_xor(own, 16);
        uint32_t even = rapt_lane() < 16 ? own : other;
        uint32_t odd = rapt_lane() < 16 ? other : own;
        a.word[c] = (even & 0xffff) | odd << 16;
        a.word[c + 1] = even >> 16 | (odd & 0xffff0000U);
#else
        a.word[c / 2] = own;
#endif
    }
    return a;
}

/* A flush would lose every fp16 number under 6.1e-5: faint weights, and most of a small gradient.
 * In fp32 they are all normal. bf16's subnormals are as small as fp32's, and do not matter. */
RAPT_INLINE void rapt_multiply(int type, rapt_sum *sum, const rapt_operand *a,
                               const rapt_operand *b) {
    if (!RAPT_MATRIX_FLUSHES || type != RAPT_F16) {
        rapt_matrix_16x16x16(type, sum->at[0], b->word, a->word);
        return;
    }
    RAPT_EACH (e, 2 * RAPT_OPERAND_WORDS) {
        rapt_matrix_fp32(sum->at[0], rapt_unpack(type, b->word[e / 2], e % 2),
                         rapt_unpack(type, a->word[e / 2], e % 2));
    }
}

#endif
