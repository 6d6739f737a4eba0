/* The little of the HIP runtime's interface that Rapt uses, under its own names.
 * tests/c/hip_declarations.c holds it against AMD's headers. */
#ifndef RAPT_GPU_HIP_API_H
#define RAPT_GPU_HIP_API_H

#include <stddef.h>
#include <stdint.h>

#define RAPT_HIP_CONSTANTS(X)                                                                      \
    X(hipErrorOutOfMemory, 2)                                                                      \
    X(hipDeviceAttributeL2CacheSize, 19)                                                           \
    X(hipDeviceAttributeMultiprocessorCount, 63)                                                   \
    X(hipDeviceAttributeMaxSharedMemoryPerBlock, 74)                                               \
    X(hipDeviceAttributeWarpSize, 87)

/* The markers in a launch's `extra` list. */
#define RAPT_HIP_BUFFER_POINTER ((void *)1)
#define RAPT_HIP_BUFFER_SIZE ((void *)2)
#define RAPT_HIP_END ((void *)3)

/* The layout that hipGetDevicePropertiesR0600 has kept since ROCm 6. Only it names the
 * architecture. */
typedef struct rapt_hip_properties {
    char name[256];
    char identifiers[32];
    size_t memory_bytes;
    char before_arch[864];
    char arch[256];
    char after_arch[56];
} rapt_hip_properties;

#ifndef HIP_VERSION
#define RAPT_CONSTANT(name, value) name = (value),
enum { RAPT_HIP_CONSTANTS(RAPT_CONSTANT) };
#undef RAPT_CONSTANT
typedef rapt_hip_properties hipDeviceProp_t;
#endif

struct ihipModule_t;
struct ihipModuleSymbol_t;
struct ihipStream_t;

/* clang-format off */
#define RAPT_HIP_FUNCTIONS(X)                                                                      \
    X(const char *, hipGetErrorString, (unsigned))                                                 \
    X(unsigned, hipGetDeviceCount, (int *))                                                        \
    X(unsigned, hipGetDevicePropertiesR0600, (hipDeviceProp_t *, int))                             \
    X(unsigned, hipDeviceGetAttribute, (int *, unsigned, int))                                     \
    X(unsigned, hipGetDevice, (int *))                                                             \
    X(unsigned, hipSetDevice, (int))                                                               \
    X(unsigned, hipModuleLoadData, (struct ihipModule_t **, const void *))                         \
    X(unsigned, hipModuleUnload, (struct ihipModule_t *))                                          \
    X(unsigned, hipModuleGetFunction,                                                              \
      (struct ihipModuleSymbol_t **, struct ihipModule_t *, const char *))                         \
    X(unsigned, hipModuleLaunchKernel,                                                             \
      (struct ihipModuleSymbol_t *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,    \
       unsigned, struct ihipStream_t *, void **, void **))                                         \
    X(unsigned, hipMemsetAsync, (void *, int, size_t, struct ihipStream_t *))
/* clang-format on */

#endif
