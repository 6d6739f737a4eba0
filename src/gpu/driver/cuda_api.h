/* The little of the CUDA driver's and NVRTC's interfaces that Rapt uses, under their own names.
 * tests/c/cuda_declarations.c holds it against NVIDIA's headers. */
#ifndef RAPT_GPU_CUDA_API_H
#define RAPT_GPU_CUDA_API_H

#include <stddef.h>
#include <stdint.h>

#define RAPT_CUDA_CONSTANTS(X)                                                                     \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                                                 \
    X(CUDA_ERROR_NO_DEVICE, 100)                                                                   \
    X(CUDA_ERROR_NOT_SUPPORTED, 801)                                                               \
    X(CU_DEV_RESOURCE_TYPE_SM, 1)                                                                  \
    X(CU_DEVICE_ATTRIBUTE_WARP_SIZE, 10)                                                           \
    X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                                                \
    X(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 38)                                                       \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                                            \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                                            \
    X(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97)                                   \
    X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)                                          \
    X(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 4)                                                    \
    X(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)                                    \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                                           \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT8, 0)                                                            \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                                                           \
    X(CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 7)                                                          \
    X(CU_TENSOR_MAP_INTERLEAVE_NONE, 0)                                                            \
    X(CU_TENSOR_MAP_SWIZZLE_32B, 1)                                                                \
    X(CU_TENSOR_MAP_SWIZZLE_64B, 2)                                                                \
    X(CU_TENSOR_MAP_SWIZZLE_128B, 3)                                                               \
    X(CU_TENSOR_MAP_L2_PROMOTION_L2_64B, 1)                                                        \
    X(CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)                                                       \
    X(CU_TENSOR_MAP_L2_PROMOTION_L2_256B, 3)                                                       \
    X(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)                                                        \
    X(NVRTC_ERROR_OUT_OF_MEMORY, 1)

typedef struct rapt_cu_attribute {
    unsigned id;
    _Alignas(8) unsigned value[16];
} rapt_cu_attribute;

typedef struct rapt_cu_launch {
    unsigned grid[3], block[3], shared_bytes;
    struct CUstream_st *stream;
    rapt_cu_attribute *attributes;
    unsigned attribute_count;
} rapt_cu_launch;

typedef struct rapt_cu_resource {
    unsigned type, hidden[23], processors, rest[11];
} rapt_cu_resource;

#ifndef CUDA_VERSION
#define RAPT_CONSTANT(name, value) name = (value),
enum { RAPT_CUDA_CONSTANTS(RAPT_CONSTANT) };
#undef RAPT_CONSTANT
typedef rapt_cu_launch CUlaunchConfig;
typedef rapt_cu_resource CUdevResource;
typedef struct CUtensorMap_st CUtensorMap;
#endif

struct CUctx_st;
struct CUgreenCtx_st;
struct CUlib_st;
struct CUkern_st;
struct CUfunc_st;
struct _nvrtcProgram;

/* Their enums are passed as unsigned, which is the type that they have. */
/* clang-format off */
#define RAPT_CUDA_FUNCTIONS(X)                                                                     \
    X(unsigned, cuInit, (unsigned))                                                                \
    X(unsigned, cuDriverGetVersion, (int *))                                                       \
    X(unsigned, cuGetErrorString, (unsigned, const char **))                                       \
    X(unsigned, cuDeviceGetCount, (int *))                                                         \
    X(unsigned, cuDeviceGet, (int *, int))                                                         \
    X(unsigned, cuDeviceGetName, (char *, int, int))                                               \
    X(unsigned, cuDeviceGetAttribute, (int *, unsigned, int))                                      \
    X(unsigned, cuDeviceTotalMem_v2, (size_t *, int))                                              \
    X(unsigned, cuDevicePrimaryCtxRetain, (struct CUctx_st **, int))                               \
    X(unsigned, cuCtxGetCurrent, (struct CUctx_st **))                                             \
    X(unsigned, cuCtxSetCurrent, (struct CUctx_st *))                                              \
    X(unsigned, cuCtxGetDevice, (int *))                                                           \
    X(unsigned, cuStreamGetCtx, (struct CUstream_st *, struct CUctx_st **))                        \
    X(unsigned, cuThreadExchangeStreamCaptureMode, (unsigned *))                                   \
    X(unsigned, cuLibraryLoadData, (struct CUlib_st **, const void *, unsigned *, void **,         \
                                    unsigned, unsigned *, void **, unsigned))                      \
    X(unsigned, cuLibraryUnload, (struct CUlib_st *))                                              \
    X(unsigned, cuLibraryGetKernel, (struct CUkern_st **, struct CUlib_st *, const char *))        \
    X(unsigned, cuKernelSetAttribute, (unsigned, int, struct CUkern_st *, int))                    \
    X(unsigned, cuKernelGetFunction, (struct CUfunc_st **, struct CUkern_st *))                    \
    X(unsigned, cuLaunchKernelEx, (const CUlaunchConfig *, struct CUfunc_st *, void **, void **))  \
    X(unsigned, cuMemsetD8Async, (unsigned long long, unsigned char, size_t, struct CUstream_st *))\
    X(unsigned, cuTensorMapEncodeTiled,                                                            \
      (CUtensorMap *, unsigned, uint32_t, void *, const uint64_t *, const uint64_t *,              \
       const uint32_t *, const uint32_t *, unsigned, unsigned, unsigned, unsigned))

/* Green contexts, which hold part of a card, came with CUDA 12.4. */
#define RAPT_CUDA_GREEN_FUNCTIONS(X)                                                               \
    X(unsigned, cuStreamGetGreenCtx, (struct CUstream_st *, struct CUgreenCtx_st **))              \
    X(unsigned, cuCtxFromGreenCtx, (struct CUctx_st **, struct CUgreenCtx_st *))                   \
    X(unsigned, cuCtxGetDevResource, (struct CUctx_st *, CUdevResource *, unsigned))

#define RAPT_NVRTC_FUNCTIONS(X)                                                                    \
    X(unsigned, nvrtcVersion, (int *, int *))                                                      \
    X(unsigned, nvrtcGetNumSupportedArchs, (int *))                                                \
    X(unsigned, nvrtcGetSupportedArchs, (int *))                                                   \
    X(const char *, nvrtcGetErrorString, (unsigned))                                               \
    X(unsigned, nvrtcCreateProgram, (struct _nvrtcProgram **, const char *, const char *, int,     \
                                     const char *const *, const char *const *))                    \
    X(unsigned, nvrtcDestroyProgram, (struct _nvrtcProgram **))                                    \
    X(unsigned, nvrtcCompileProgram, (struct _nvrtcProgram *, int, const char *const *))           \
    X(unsigned, nvrtcGetProgramLogSize, (struct _nvrtcProgram *, size_t *))                        \
    X(unsigned, nvrtcGetProgramLog, (struct _nvrtcProgram *, char *))                              \
    X(unsigned, nvrtcGetCUBINSize, (struct _nvrtcProgram *, size_t *))                             \
    X(unsigned, nvrtcGetCUBIN, (struct _nvrtcProgram *, char *))
/* clang-format on */

/* The newest major version of CUDA that the driver runs, or 0 with no driver. It starts no GPU. */
int rapt_cuda_driver_major(void);

#endif
