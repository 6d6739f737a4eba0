/* Stands in for prim/tcgen05_ptx.h. */
#ifndef RAPT_EMULATOR_TCGEN05_H
#define RAPT_EMULATOR_TCGEN05_H

#define rapt_tmem_allocate emu_tmem_allocate
#define rapt_tmem_allocates_no_more emu_tmem_relinquish
#define rapt_tmem_free emu_tmem_free
#define rapt_tmem_fence_before emu_tmem_fence_before
#define rapt_tmem_fence_after emu_tmem_fence_after
#define rapt_tmem_load32(x, address) emu_tmem_load(x, 32, address)
#define rapt_tmem_store8(address, words) emu_tmem_store(address, words, 8)
#define rapt_tmem_store16(address, words) emu_tmem_store(address, words, 16)
#define rapt_tmem_await_loads(x, count) emu_tmem_wait(false)
#define rapt_tmem_await_stores() emu_tmem_wait(true)
#define rapt_tmem_mma(fp8, ...) emu_tmem_mma(fp8, false, __VA_ARGS__)
#define rapt_tmem_mma_held(fp8, ...) emu_tmem_mma(fp8, true, __VA_ARGS__)
#define rapt_tmem_commit emu_tmem_commit

RAPT_INLINE rapt_pair rapt_pair_sum(rapt_pair a, rapt_pair b) {
    return rapt_pair{a.x + b.x, a.y + b.y};
}

RAPT_INLINE rapt_pair rapt_pair_product(rapt_pair a, rapt_pair b) {
    return rapt_pair{a.x * b.x, a.y * b.y};
}

RAPT_INLINE rapt_pair rapt_pair_fma(rapt_pair a, rapt_pair b, rapt_pair c) {
    return rapt_pair{__builtin_fmaf(a.x, b.x, c.x), __builtin_fmaf(a.y, b.y, c.y)};
}

RAPT_INLINE float rapt_at_least(float x, float low) {
    return x < low ? low : x;
}

#endif
