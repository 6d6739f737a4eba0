include(CheckCCompilerFlag)
include(CheckSymbolExists)

# Products are fused only where the source says so: invariant mode needs one order of arithmetic.
set(arithmetic -ffp-contract=off -fno-math-errno)

add_library(rapt_cpu OBJECT append.c backend.c backward.c block.c captured_gradient.c decode.c
            families.c fill.c forward.c functions.c list_backward.c lists.c merge.c store.c
            pool.c schedule.c side_gradients.c strips.c tangent.c team.c tile.c)
target_compile_options(rapt_cpu PRIVATE ${arithmetic})
if(RAPT_SANITIZE MATCHES address)
  set_property(SOURCE team.c PROPERTY COMPILE_DEFINITIONS RAPT_GUARD_SCRATCH)
endif()
rapt_add_objects(rapt_cpu)

# Compiles the microkernels over one header, as the object library rapt_cpu_<set>.
function(rapt_cpu_kernels set header)
  add_library(rapt_cpu_${set} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernels.c
                                     ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/operations.c)
  # Either would keep these loops scalar.
  set_property(SOURCE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/operations.c
               PROPERTY COMPILE_OPTIONS -fno-math-errno -fno-trapping-math)
  target_compile_definitions(rapt_cpu_${set} PRIVATE RAPT_SET=${set} RAPT_SIMD="${header}")
  target_compile_options(rapt_cpu_${set} PRIVATE -ffp-contract=off ${ARGN})
  if(RAPT_SANITIZE)
    # Instrumenting unrolled loops would take most of the build.
    target_compile_definitions(rapt_cpu_${set} PRIVATE RAPT_QUICK_BUILD)
  endif()
endfunction()

function(add_instruction_set set)
  rapt_cpu_kernels(${set} cpu/simd/${set}.h ${ARGN})
  rapt_add_objects(rapt_cpu_${set})
  set_property(SOURCE families.c APPEND PROPERTY COMPILE_DEFINITIONS RAPT_HAS_${set})
endfunction()

add_instruction_set(generic)
check_symbol_exists(__x86_64__ "" RAPT_X86_64)
if(RAPT_X86_64)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 ${avx512})
  # Compilers that know AMX also know AVX-512 bf16.
  check_c_compiler_flag(-mamx-bf16 RAPT_COMPILER_HAS_AMX)
  if(RAPT_COMPILER_HAS_AMX)
    add_instruction_set(avx512bf16 ${avx512} -mavx512bf16)
    add_instruction_set(amx ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
  endif()
else()
  check_symbol_exists(__aarch64__ "" RAPT_AARCH64)
  if(RAPT_AARCH64)
    # GCC's first scheduling pass makes the products spill.
    add_instruction_set(neon $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
  endif()
endif()
