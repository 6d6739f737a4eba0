/* Blackwell's own instructions. Include tcgen05.h. The emulator has a stand-in for each of them, in
 * tests/emulator/tcgen05.h. */
#ifndef RAPT_PRIM_TCGEN05_PTX_H
#define RAPT_PRIM_TCGEN05_PTX_H

/* One whole warp takes the block's columns, and their address is written at `slot`. */
RAPT_INLINE void rapt_tmem_allocate(int slot, int columns) {
    asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;"
                 :
                 : "r"(rapt_shared_address(slot)), "r"(columns)
                 : "memory");
}

RAPT_INLINE void rapt_tmem_allocates_no_more(void) {
    asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::: "memory");
}

RAPT_INLINE void rapt_tmem_free(uint32_t address, int columns) {
    asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;"
                 :
                 : "r"(address), "r"(columns)
                 : "memory");
}

/* A barrier orders accesses to tensor memory only with these before and after it. */
RAPT_INLINE void rapt_tmem_fence_before(void) {
    asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

RAPT_INLINE void rapt_tmem_fence_after(void) {
    asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

#define RAPT_EIGHT(constraint, x)                                                                  \
    constraint((x)[0]), constraint((x)[1]), constraint((x)[2]), constraint((x)[3]),                \
        constraint((x)[4]), constraint((x)[5]), constraint((x)[6]), constraint((x)[7])

/* A whole warp runs the loads, the stores and their waits, with one address. */
RAPT_INLINE void rapt_tmem_load32(float *x, uint32_t address) {
    asm volatile("tcgen05.ld.sync.aligned.32x32b.x32.b32 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9,"
                 " %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25,"
                 " %26, %27, %28, %29, %30, %31}, [%32];"
                 : RAPT_EIGHT("=f", x), RAPT_EIGHT("=f", x + 8), RAPT_EIGHT("=f", x + 16),
                   RAPT_EIGHT("=f", x + 24)
                 : "r"(address)
                 : "memory");
}

RAPT_INLINE void rapt_tmem_store8(uint32_t address, const uint32_t *words) {
    asm volatile("tcgen05.st.sync.aligned.32x32b.x8.b32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8};"
                 :
                 : "r"(address), RAPT_EIGHT("r", words)
                 : "memory");
}

RAPT_INLINE void rapt_tmem_store16(uint32_t address, const uint32_t *words) {
    asm volatile("tcgen05.st.sync.aligned.32x32b.x16.b32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8, %9,"
                 " %10, %11, %12, %13, %14, %15, %16};"
                 :
                 : "r"(address), RAPT_EIGHT("r", words), RAPT_EIGHT("r", words + 8)
                 : "memory");
}

/* x holds all that the loads fill. */
RAPT_INLINE void rapt_tmem_await_loads(float *x, int count) {
    asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
    rapt_pin(x, count);
}

RAPT_INLINE void rapt_tmem_await_stores(void) {
    asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory");
}

#define RAPT_TMEM_MMA(kind, a_text, a_operand)                                                     \
    asm volatile("{ .reg .pred add; setp.ne.u32 add, %4, 0;"                                       \
                 " tcgen05.mma.cta_group::1.kind::" kind " [%0], " a_text ", %2, %3, add; }"       \
                 :                                                                                 \
                 : "r"(sum), a_operand, "l"(b), "r"(instruction), "r"((uint32_t)add)               \
                 : "memory")

/* Each thread that reaches one of these starts a product. */
RAPT_INLINE void rapt_tmem_mma(bool fp8, uint32_t sum, uint64_t a, uint64_t b, uint32_t instruction,
                               bool add) {
    if (fp8) RAPT_TMEM_MMA("f8f6f4", "%1", "l"(a));
    if (!fp8) RAPT_TMEM_MMA("f16", "%1", "l"(a));
}

RAPT_INLINE void rapt_tmem_mma_held(bool fp8, uint32_t sum, uint32_t a, uint64_t b,
                                    uint32_t instruction, bool add) {
    if (fp8) RAPT_TMEM_MMA("f8f6f4", "[%1]", "r"(a));
    if (!fp8) RAPT_TMEM_MMA("f16", "[%1]", "r"(a));
}

/* Arrives once, when all of this thread's products so far have finished. */
RAPT_INLINE void rapt_tmem_commit(int barrier) {
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
                 :
                 : "r"(rapt_shared_address(barrier))
                 : "memory");
}

#define RAPT_PAIRWISE(text, ...)                                                                   \
    rapt_pair made;                                                                                \
    asm("{ .reg .b64 a, b, c; mov.b64 a, {%2, %3}; mov.b64 b, {%4, %5}; " text                     \
        " mov.b64 {%0, %1}, c; }"                                                                  \
        : "=f"(made.x), "=f"(made.y)                                                               \
        : __VA_ARGS__);                                                                            \
    return made

RAPT_INLINE rapt_pair rapt_pair_sum(rapt_pair a, rapt_pair b) {
    RAPT_PAIRWISE("add.rn.f32x2 c, a, b;", "f"(a.x), "f"(a.y), "f"(b.x), "f"(b.y));
}

RAPT_INLINE rapt_pair rapt_pair_product(rapt_pair a, rapt_pair b) {
    RAPT_PAIRWISE("mul.rn.f32x2 c, a, b;", "f"(a.x), "f"(a.y), "f"(b.x), "f"(b.y));
}

RAPT_INLINE rapt_pair rapt_pair_fma(rapt_pair a, rapt_pair b, rapt_pair c) {
    RAPT_PAIRWISE("mov.b64 c, {%6, %7}; fma.rn.f32x2 c, a, b, c;", "f"(a.x), "f"(a.y), "f"(b.x),
                  "f"(b.y), "f"(c.x), "f"(c.y));
}

/* Unlike rapt_maximum, it keeps a NaN. */
RAPT_INLINE float rapt_at_least(float x, float low) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(low));
    return x;
}

#endif
