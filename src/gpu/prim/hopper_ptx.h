/* Hopper's own instructions. Include hopper.h. The emulator has a stand-in for each of them, in
 * tests/emulator/hopper.h. */
#ifndef RAPT_PRIM_HOPPER_PTX_H
#define RAPT_PRIM_HOPPER_PTX_H

#ifndef TRAP_STUCK
#define TRAP_STUCK 0
#endif

/* Every thread of a warpgroup runs these, in one branch of a single if and else. */
#define rapt_take_registers(count) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count))
#define rapt_give_registers(count) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count))

/* True in one lane of a converged warp, the same one each time. */
RAPT_INLINE bool rapt_elect(void) {
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected;
}

/* Named barrier `id`, from 1 to 15, ends when `threads` have synced or arrived at it. */
#define rapt_named_sync(id, threads)                                                               \
    asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(threads) : "memory")
#define rapt_named_arrive(id, threads)                                                             \
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(threads) : "memory")

/* Makes this thread's ordinary writes to shared memory visible to wgmma and TMA. */
RAPT_INLINE void rapt_publish_shared(void) {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Every thread calls this, and the first `count` each set up one barrier. */
RAPT_INLINE void rapt_mbarriers_init(int first, int count, int arrivals) {
    if (rapt_thread() >= count) return;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :
                 : "r"(rapt_shared_address(first + 8 * rapt_thread())), "r"(arrivals));
}

RAPT_INLINE void rapt_mbarrier_publish(void) {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

RAPT_INLINE void rapt_arrive(int barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(rapt_shared_address(barrier))
                 : "memory");
}

/* Arrives, and holds the phase open until `bytes` have been copied in. */
RAPT_INLINE void rapt_arrive_expecting(int barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(rapt_shared_address(barrier)), "r"(bytes)
                 : "memory");
}

/* rapt_copy_async in fewer instructions, where a number's sign says whether there is a source. */
RAPT_INLINE void rapt_copy_unless_negative(int offset, const void *from, int number) {
    asm volatile("{ .reg .pred absent; setp.lt.s32 absent, %2, 0;"
                 " cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }"
                 :
                 : "r"(rapt_shared_address(offset)), "l"(from), "r"(number));
}

/* Stops the compiler from taking a sum apart, and adding its terms again at each use. */
RAPT_INLINE uint64_t rapt_pinned_address(uint64_t address) {
    asm volatile("" : "+l"(address));
    return address;
}

/* Arrives once this thread's earlier rapt_copy_async have landed. The barrier's count includes this
 * arrival. They are ordinary writes, so wgmma sees them only after a rapt_publish_shared. */
RAPT_INLINE void rapt_arrive_after_copies(int barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                 :
                 : "r"(rapt_shared_address(barrier))
                 : "memory");
}

/* Between a call with true and one with false, shared memory may be read while it is written,
 * because the kernel drops those values. Only the emulator needs to be told. */
RAPT_INLINE void rapt_drops_reads(bool) {}

RAPT_INLINE uint64_t rapt_nanoseconds(void) {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

RAPT_INLINE void rapt_pause(void) {
    asm volatile("nanosleep.u32 200;");
}

/* In test builds, ends the kernel if a wait that began at *since (0 at first) lasts seconds. */
RAPT_INLINE void rapt_trap_if_stuck(uint32_t *since) {
    if (!TRAP_STUCK) return;
    uint32_t now = (uint32_t)(rapt_nanoseconds() >> 29);
    if (!*since) *since = now;
    if (now - *since > 3) asm volatile("trap;");
}

/* Waits for the end of the phase with this parity. On a fresh barrier, parity 1 has ended. */
RAPT_INLINE void rapt_wait(int barrier, int parity) {
    if (!TRAP_STUCK) {
        asm volatile("{ .reg .pred done; again:"
                     " mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                     " @!done bra.uni again; }" ::"r"(rapt_shared_address(barrier)),
                     "r"(parity)
                     : "memory");
    }
    for (uint32_t done, since = 0; TRAP_STUCK; rapt_trap_if_stuck(&since)) {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                     " selp.u32 %0, 1, 0, p; }"
                     : "=r"(done)
                     : "r"(rapt_shared_address(barrier)), "r"(parity)
                     : "memory");
        if (done) return;
    }
}

/* Whether that phase has ended. Asked early, its latency is hidden behind other work. */
RAPT_INLINE bool rapt_peek(int barrier, int parity) {
    uint32_t done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
                 " selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(rapt_shared_address(barrier)), "r"(parity)
                 : "memory");
    return done;
}

RAPT_INLINE int rapt_load_acquire(const int *at) {
    int value;
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
    return value;
}

/* From L2, where other blocks' writes are. */
RAPT_INLINE rapt_bytes16 rapt_load_fresh16(const rapt_bytes16 *at) {
    uint4 x = __ldcg((const uint4 *)at);
    return rapt_bytes16{{x.x, x.y, x.z, x.w}};
}

/* Brings a line of the cache into L2. */
RAPT_INLINE void rapt_prefetch(const void *at) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}

RAPT_INLINE void rapt_increment_release(int *at) {
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(at) : "memory");
}

#define RAPT_CORNER(c)                                                                             \
    "r"((c).at[0]), "r"((c).at[1]), "r"((c).at[2]), "r"((c).at[3]), "r"((c).at[4])

RAPT_INLINE void rapt_prefetch_map(const void *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

RAPT_INLINE void rapt_box_prefetch(const void *map, rapt_corner corner) {
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];"
                 :
                 : "l"(map), RAPT_CORNER(corner));
}

RAPT_INLINE void rapt_box_load(int to, const void *map, rapt_corner corner, int barrier,
                               uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;"
                 :
                 : "r"(rapt_shared_address(to)), "l"(map), RAPT_CORNER(corner),
                   "r"(rapt_shared_address(barrier)), "l"(policy)
                 : "memory");
}

RAPT_INLINE void rapt_box_store(const void *map, rapt_corner corner, int from) {
    asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group"
                 " [%0, {%1, %2, %3, %4, %5}], [%6];"
                 :
                 : "l"(map), RAPT_CORNER(corner), "r"(rapt_shared_address(from))
                 : "memory");
}

/* The addresses and the size are multiples of 16 bytes. */
RAPT_INLINE void rapt_bulk_load(int to, const void *from, int bytes, int barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];"
                 :
                 : "r"(rapt_shared_address(to)), "l"(from), "r"(bytes),
                   "r"(rapt_shared_address(barrier))
                 : "memory");
}

RAPT_INLINE void rapt_bulk_load_kept(int to, const void *from, int bytes, int barrier,
                                     uint64_t policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;"
                 :
                 : "r"(rapt_shared_address(to)), "l"(from), "r"(bytes),
                   "r"(rapt_shared_address(barrier)), "l"(policy)
                 : "memory");
}

RAPT_INLINE void rapt_stores_commit(void) {
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/* Waits until this thread's committed stores have read shared memory. */
RAPT_INLINE void rapt_stores_wait_read(void) {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/* Comes before products whose registers other instructions have touched. */
RAPT_INLINE void rapt_products_begin(void) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

RAPT_INLINE void rapt_products_commit(void) {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits until at most `pending` of the newest committed groups are unfinished. */
#define rapt_products_wait(pending)                                                                \
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory")

/* Stops the compiler from moving uses of these registers across a begin or a wait. */
RAPT_INLINE void rapt_pin(float *x, int count) {
    RAPT_UNROLL
    for (int i = 0; i < count; i++) asm volatile("" : "+f"(x[i])::"memory");
}

RAPT_INLINE void rapt_pin_words(uint32_t *x, int count) {
    RAPT_UNROLL
    for (int i = 0; i < count; i++) asm volatile("" : "+r"(x[i])::"memory");
}

/* The counterpart of rapt_ldmatrix. */
RAPT_INLINE void rapt_stmatrix(int offset, const uint32_t word[4], bool transposed) {
    if (transposed) {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                     :
                     : "r"(rapt_shared_address(offset)), "r"(word[0]), "r"(word[1]), "r"(word[2]),
                       "r"(word[3])
                     : "memory");
    } else {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     :
                     : "r"(rapt_shared_address(offset)), "r"(word[0]), "r"(word[1]), "r"(word[2]),
                       "r"(word[3])
                     : "memory");
    }
}

/* Byte n of the result is the byte of {high, low} that nibble n names, or its sign if over 7. */
RAPT_INLINE uint32_t rapt_permute(uint32_t low, uint32_t high, uint32_t nibbles) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(nibbles));
    return result;
}

/* Unlike rapt_abs, this is folded into the instruction that uses it. */
#define rapt_magnitude fabsf

/* Its relative error is under 2^-11. */
RAPT_INLINE float rapt_quick_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

RAPT_INLINE uint32_t rapt_pack_e4m3(float first, float second, float third, float fourth) {
    uint32_t word;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(first), "f"(second), "f"(third), "f"(fourth));
    return word;
}

#endif
