/* Fragments for mma.sync: a 16x16 sum is two m16n8k16 sums side by side. Include fragment.h. */
#ifndef RAPT_PRIM_FRAGMENT_NVIDIA_H
#define RAPT_PRIM_FRAGMENT_NVIDIA_H

RAPT_INLINE int rapt_lane_row(void) {
    return rapt_lane() >> 2;
}

RAPT_INLINE int rapt_lane_column(void) {
    return 2 * (rapt_lane() & 3);
}

RAPT_INLINE int rapt_row_step(int r) {
    return 8 * r;
}

RAPT_INLINE int rapt_column_step(int c) {
    return 8 * (c >> 1) + (c & 1);
}

/* The four 8x8 quarters of a 16x16 block, going down first or else to the right first. */
RAPT_INLINE rapt_operand rapt_load_quarters(rapt_tile tile, int row, int column, bool down_first,
                                            bool transposed) {
    int lane = rapt_lane();
    int near_row = down_first ? lane & 15 : (lane & 7) | (lane >> 1 & 8);
    int near_column = down_first ? lane >> 1 & 8 : lane & 8;
    rapt_operand operand;
    rapt_ldmatrix(operand.word, rapt_tile_near(tile, row, column, near_row, near_column),
                  transposed);
    return operand;
}

RAPT_INLINE rapt_operand rapt_load_a(rapt_tile tile, int row, int k) {
    return rapt_load_quarters(tile, row, k, true, false);
}

RAPT_INLINE rapt_operand rapt_load_b(rapt_tile tile, int column, int k) {
    return rapt_load_quarters(tile, column, k, false, false);
}

RAPT_INLINE rapt_operand rapt_load_a_across(rapt_tile tile, int row, int k) {
    return rapt_load_quarters(tile, k, row, false, true);
}

RAPT_INLINE rapt_operand rapt_load_b_across(rapt_tile tile, int column, int k) {
    return rapt_load_quarters(tile, k, column, true, true);
}

RAPT_INLINE rapt_operand rapt_sum_as_a(int type, const rapt_sum *sum) {
    rapt_operand a;
    RAPT_EACH (w, 4)
        a.word[w] = rapt_pack(type, sum->at[w & 1][w & 2], sum->at[w & 1][(w & 2) + 1]);
    return a;
}

/* A left operand lies as a sum does: half c % 2 of this word is its element at[r][c]. */
RAPT_INLINE uint32_t rapt_a_word(const rapt_operand *a, int r, int c) {
    return a->word[r + (c & 2)];
}

RAPT_INLINE void rapt_multiply(int type, rapt_sum *sum, const rapt_operand *a,
                               const rapt_operand *b) {
    rapt_mma_m16n8k16(type, sum->at[0], sum->at[1], a->word, b->word);
    rapt_mma_m16n8k16(type, sum->at[0] + 2, sum->at[1] + 2, a->word, b->word + 2);
}

#endif
