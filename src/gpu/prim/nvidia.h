/* NVIDIA's instructions, from sm_80 on. Include prim/device.h, which describes them. */
#ifndef RAPT_PRIM_NVIDIA_H
#define RAPT_PRIM_NVIDIA_H

#define RAPT_LAYOUT_MMA
#define RAPT_LANES 32
#define RAPT_UNROLL _Pragma("unroll")
#define RAPT_UNROLL_BY_4 _Pragma("unroll 4")
#define RAPT_NO_UNROLL _Pragma("unroll 1")
#define RAPT_ASSUME(condition, why) static_assert(condition, why)

#define RAPT_ENTRY(function, type, threads, blocks)                                                \
    extern "C" __global__ void __launch_bounds__(threads, blocks)                                  \
        rapt_kernel(const __grid_constant__ type argument) {                                       \
        function(&argument);                                                                       \
    }

extern __shared__ __align__(1024) char rapt_shared_memory[];

RAPT_INLINE int rapt_thread(void) {
    return threadIdx.x;
}

RAPT_INLINE uint32_t rapt_thread_anew(void) {
    uint32_t thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

RAPT_INLINE int rapt_block(void) {
    return blockIdx.x;
}

RAPT_INLINE int rapt_block_count(void) {
    return gridDim.x;
}

RAPT_INLINE void *rapt_shared(int offset) {
    return rapt_shared_memory + offset;
}

/* The same place as PTX names it. */
RAPT_INLINE uint32_t rapt_shared_address(int offset) {
    return (uint32_t)__cvta_generic_to_shared(rapt_shared_memory) + offset;
}

RAPT_INLINE void rapt_barrier(void) {
    __syncthreads();
}

RAPT_INLINE void rapt_warp_barrier(void) {
    __syncwarp();
}

RAPT_INLINE uint32_t rapt_shuffle(uint32_t x, int lane) {
    return __shfl_sync(~0U, x, lane);
}

RAPT_INLINE uint32_t rapt_shuffle_xor(uint32_t x, int mask) {
    return __shfl_xor_sync(~0U, x, mask);
}

RAPT_INLINE int rapt_uniform(int x) {
    return __shfl_sync(~0U, x, 0);
}

RAPT_INLINE uint64_t rapt_ballot(bool vote) {
    return __ballot_sync(~0U, vote);
}

RAPT_INLINE bool rapt_any(bool vote) {
    return __any_sync(~0U, vote);
}

RAPT_INLINE void rapt_atomic_add(float *at, float x) {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(at), "f"(x));
}

RAPT_INLINE void rapt_atomic_add_double(double *at, double x) {
    asm volatile("red.global.add.f64 [%0], %1;" ::"l"(at), "d"(x));
}

#if __CUDA_ARCH__ >= 900
#define RAPT_HAS_WIDE_ATOMICS
#endif

/* `at` is aligned to 16 bytes. */
RAPT_INLINE void rapt_atomic_add4(float *at, const float x[4]) {
#ifdef RAPT_HAS_WIDE_ATOMICS
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(at), "f"(x[0]), "f"(x[1]),
                 "f"(x[2]), "f"(x[3]));
#else
    for (int i = 0; i < 4; i++) rapt_atomic_add(at + i, x[i]);
#endif
}

/* Returns the count before the addition. */
RAPT_INLINE uint32_t rapt_atomic_count(uint32_t *at, uint32_t step) {
    return atomicAdd(at, step);
}

RAPT_INLINE void rapt_atomic_max_int(int32_t *at, int32_t x) {
    atomicMax(at, x);
}

RAPT_INLINE void rapt_atomic_min_uint(uint32_t *at, uint32_t x) {
    atomicMin(at, x);
}

RAPT_INLINE void rapt_fence(void) {
    __threadfence();
}

RAPT_INLINE float rapt_load_fresh(const float *at) {
    return __ldcg(at);
}

RAPT_INLINE void rapt_await_previous(void) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

RAPT_INLINE void rapt_release_next(void) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

RAPT_INLINE uint32_t rapt_pack(int type, float low, float high) {
    uint32_t pair;
    if (type == RAPT_F16) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
}

RAPT_INLINE float rapt_unpack(int type, uint32_t pair, int half) {
    if (type == RAPT_BF16) return rapt_bits_float(half ? pair & 0xffff0000U : pair << 16);
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((uint16_t)(pair >> 16 * half)));
    return x;
}

#if __CUDA_ARCH__ >= 890
#define RAPT_HAS_E4M3
RAPT_INLINE uint32_t rapt_e4m3_to_f16(uint32_t pair) {
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((uint16_t)pair));
    return halves;
}
#endif

RAPT_INLINE float rapt_maximum(float a, float b) {
    return fmaxf(a, b);
}

RAPT_INLINE float rapt_fma(float a, float b, float c) {
    return __fmaf_rn(a, b, c);
}

RAPT_INLINE float rapt_rounded_product(float a, float b) {
    return __fmul_rn(a, b);
}

/* Writes zeros, and reads nothing, unless `present`. Both ends are aligned to 16 bytes. */
RAPT_INLINE void rapt_copy_async(int offset, const void *from, bool present) {
    asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
                 " cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }"
                 :
                 : "r"(rapt_shared_address(offset)), "l"(from), "r"((uint32_t)present));
}

RAPT_INLINE void rapt_copy_commit(void) {
    asm volatile("cp.async.commit_group;");
}

/* Waits until at most `pending` of this thread's committed groups are unfinished. */
#define rapt_copy_wait(pending) asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory")

/* Four 8x8 matrices: lane l gives the offset of row l % 8 of matrix l / 8. */
RAPT_INLINE void rapt_ldmatrix(uint32_t word[4], int offset, bool transposed) {
    if (transposed) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                     : "r"(rapt_shared_address(offset)));
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                     : "r"(rapt_shared_address(offset)));
    }
}

/* `upper` is the lane's pair in rows 0 to 7 of the sum, and `lower` in rows 8 to 15. */
RAPT_INLINE void rapt_mma_m16n8k16(int type, float upper[2], float lower[2], const uint32_t a[4],
                                   const uint32_t b[2]) {
    if (type == RAPT_F16) {
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    } else {
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    }
}

#endif
