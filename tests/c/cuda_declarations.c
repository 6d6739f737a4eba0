/* Compiles only if src/gpu/driver/cuda_api.h agrees with NVIDIA's headers. */
#include <cuda.h>
#include <nvrtc.h>

#include "declarations.h"
#include "gpu/driver/cuda_api.h"

RAPT_CUDA_CONSTANTS(SAME_CONSTANT)
RAPT_CUDA_FUNCTIONS(SAME_FUNCTION)
RAPT_CUDA_GREEN_FUNCTIONS(SAME_FUNCTION)
RAPT_NVRTC_FUNCTIONS(SAME_FUNCTION)

/* Rapt writes these as zero. */
_Static_assert(!CUDA_SUCCESS && !NVRTC_SUCCESS && !CU_TENSOR_MAP_SWIZZLE_NONE &&
                   !CU_TENSOR_MAP_L2_PROMOTION_NONE,
               "zeros");
_Static_assert(sizeof(CUtensorMap) == 128, "CUtensorMap");

_Static_assert(sizeof(rapt_cu_launch) == sizeof(CUlaunchConfig), "CUlaunchConfig");
SAME_PLACE(rapt_cu_launch, grid[0], CUlaunchConfig, gridDimX);
SAME_PLACE(rapt_cu_launch, grid[2], CUlaunchConfig, gridDimZ);
SAME_PLACE(rapt_cu_launch, block[0], CUlaunchConfig, blockDimX);
SAME_PLACE(rapt_cu_launch, block[2], CUlaunchConfig, blockDimZ);
SAME_PLACE(rapt_cu_launch, shared_bytes, CUlaunchConfig, sharedMemBytes);
/* NOLINTBEGIN(bugprone-sizeof-expression): the fields are pointers. */
SAME_PLACE(rapt_cu_launch, stream, CUlaunchConfig, hStream);
SAME_PLACE(rapt_cu_launch, attributes, CUlaunchConfig, attrs);
/* NOLINTEND(bugprone-sizeof-expression) */
SAME_PLACE(rapt_cu_launch, attribute_count, CUlaunchConfig, numAttrs);

_Static_assert(sizeof(rapt_cu_attribute) == sizeof(CUlaunchAttribute), "CUlaunchAttribute");
SAME_PLACE(rapt_cu_attribute, id, CUlaunchAttribute, id);
SAME_PLACE(rapt_cu_attribute, value[0], CUlaunchAttribute, value.clusterDim.x);
SAME_PLACE(rapt_cu_attribute, value[2], CUlaunchAttribute, value.clusterDim.z);
SAME_PLACE(rapt_cu_attribute, value[0], CUlaunchAttribute,
           value.programmaticStreamSerializationAllowed);

_Static_assert(sizeof(rapt_cu_resource) == sizeof(CUdevResource), "CUdevResource");
SAME_PLACE(rapt_cu_resource, processors, CUdevResource, sm.smCount);

int main(void) {
    return 0;
}
