/* What NVRTC declares by itself, so that clang-tidy can read the kernels as C++. */
#define __CUDACC__ 1
#define __CUDA_ARCH__ 900
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __maxnreg__(count)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __forceinline__ inline __attribute__((always_inline, unused))
#define __noinline__ __attribute__((noinline, unused))

struct uint2 {
    unsigned x, y;
};
struct uint4 {
    unsigned x, y, z, w;
};
struct float2 {
    float x, y;
};
struct float4 {
    float x, y, z, w;
};
extern const uint4 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads(), __syncwarp(), __threadfence(), __threadfence_block(), __trap();
void __nanosleep(unsigned);
int __syncthreads_or(int), __syncthreads_and(int), __any_sync(unsigned, int),
    __all_sync(unsigned, int);
int __ffs(int), __popc(unsigned), __clz(int), __float_as_int(float);
unsigned __ballot_sync(unsigned, int), __float_as_uint(float), __umulhi(unsigned, unsigned);
unsigned __funnelshift_lc(unsigned, unsigned, unsigned), __byte_perm(unsigned, unsigned, unsigned);
float __int_as_float(int), __uint_as_float(unsigned), __fmaf_rn(float, float, float);
float __fmul_rn(float, float), __fadd_rd(float, float), __fadd_rn(float, float),
    __fdividef(float, float);
float fmaxf(float, float), fminf(float, float), fabsf(float), fmaf(float, float, float);
unsigned long __cvta_generic_to_shared(const void *);

template <class T> T min(T, T);
template <class T> T max(T, T);
template <class T> T __ldcg(const T *);
template <class T> T __ldg(const T *);
template <class T> T __shfl_sync(unsigned, T, int);
template <class T> T __shfl_xor_sync(unsigned, T, int);
template <class T> T __shfl_up_sync(unsigned, T, int);
template <class T, class U> T atomicAdd(T *, U);
template <class T, class U> T atomicMax(T *, U);
template <class T, class U> T atomicMin(T *, U);
template <class T, class U> T atomicOr(T *, U);
template <class T, class U> T atomicExch(T *, U);
template <class T, class U, class V> T atomicCAS(T *, U, V);
