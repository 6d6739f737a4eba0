/* Compiles only if src/gpu/driver/hip_api.h agrees with AMD's headers. */
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#include "declarations.h"
#include "gpu/driver/hip_api.h"

RAPT_HIP_CONSTANTS(SAME_CONSTANT)
RAPT_HIP_FUNCTIONS(SAME_FUNCTION)

_Static_assert(!hipSuccess, "hipSuccess");

_Static_assert(sizeof(rapt_hip_properties) == sizeof(hipDeviceProp_t), "hipDeviceProp_t");
SAME_PLACE(rapt_hip_properties, name, hipDeviceProp_t, name);
SAME_PLACE(rapt_hip_properties, memory_bytes, hipDeviceProp_t, totalGlobalMem);
SAME_PLACE(rapt_hip_properties, arch, hipDeviceProp_t, gcnArchName);

/* Pointers cannot be compared at compile time. */
int main(void) {
    /* NOLINTBEGIN(misc-redundant-expression): the two sides come from different headers. */
    return RAPT_HIP_BUFFER_POINTER != HIP_LAUNCH_PARAM_BUFFER_POINTER ||
           RAPT_HIP_BUFFER_SIZE != HIP_LAUNCH_PARAM_BUFFER_SIZE ||
           RAPT_HIP_END != HIP_LAUNCH_PARAM_END;
    /* NOLINTEND(misc-redundant-expression) */
}
