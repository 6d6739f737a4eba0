# The emulator, and `emulate`, which runs a command against it. See docs/emulator.md.
set(machine barriers.c copies.c fiber.c global.c grid.c lanes.c matrix.c mbarriers.c operand.c
            shared.c tcgen05.c tmem.c wgmma.c)
add_library(rapt_emulator MODULE ${machine} compiler.c driver.c idle.c module.c nvrtc.c
                                 tensor_map.c tma.c)
target_include_directories(rapt_emulator PRIVATE ..)
target_link_libraries(rapt_emulator PRIVATE rapt_options Threads::Threads m ${CMAKE_DL_LIBS})
set_target_properties(rapt_emulator PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/emulate INPUT emulate.in
     FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)

# It runs only on the machine that builds it.
include(CheckCCompilerFlag)
check_c_compiler_flag(-march=native emulator_takes_native)
if(emulator_takes_native)
  set(native -march=native)
endif()
target_compile_options(rapt_emulator PRIVATE -O3 ${native} -ffp-contract=fast)

target_link_options(rapt_emulator PRIVATE LINKER:-Bsymbolic-functions)

# How it compiles a kernel. Forced inlining would take ten times as long.
set(command ${CMAKE_C_COMPILER} -O1 -fPIC ${native} -ffp-contract=off -fno-strict-aliasing
            -fno-math-errno -fvisibility=hidden -Dalways_inline=unused -DRAPT_EMULATED
            -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/tests)
set(plain -xc -std=gnu11 -g1)
set(watched -xc++ -std=gnu++17 -w -Wno-narrowing -fno-exceptions -DEMU_WATCHED -fsanitize=thread
            -nodefaultlibs)
if(CMAKE_C_COMPILER_ID STREQUAL Clang)
  list(APPEND watched -fno-sanitize-thread-func-entry-exit)
else()
  list(APPEND watched --param=tsan-instrument-func-entry-exit=0)
endif()
if(RAPT_SANITIZE)
  # Optimising checked code takes longer than running it.
  list(APPEND plain -O0 -fsanitize=${RAPT_SANITIZE} -fno-sanitize-recover=all)
  # The checks belong in the kernels and their copies: in the machine they would be most of the time.
  set_source_files_properties(${machine} PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
endif()
# As in a real driver, its entry points carry no types for clang to hold callers to.
if(RAPT_SANITIZE AND CMAKE_C_COMPILER_ID STREQUAL Clang)
  target_compile_options(rapt_emulator PRIVATE -fno-sanitize=function)
endif()
if(RAPT_SANITIZE MATCHES address)
  target_compile_definitions(rapt_emulator PRIVATE EMU_ASAN)
endif()
foreach(words command plain watched)
  list(JOIN ${words} "\",\"" ${words})
endforeach()
set_property(SOURCE compiler.c PROPERTY COMPILE_DEFINITIONS EMU_COMMAND="${command}"
             EMU_PLAIN_OPTIONS="${plain}" EMU_WATCHED_OPTIONS="${watched}"
             EMU_ROOT="${PROJECT_SOURCE_DIR}" EMU_CACHE="${PROJECT_BINARY_DIR}/emulated-kernels"
             EMU_LIBRARY="$<TARGET_FILE:rapt_emulator>")

if(NOT RAPT_CLI)
  return()
endif()
set(program rapt_cli)
set(faults barrier wait)
if(RAPT_SANITIZE MATCHES address)
  set(program rapt_fenced)
  list(APPEND faults over-read)
  add_executable(rapt_fenced fence.c $<TARGET_OBJECTS:rapt_cli>)
  add_dependencies(rapt_fenced rapt_cli)
  target_include_directories(rapt_fenced PRIVATE ${PROJECT_SOURCE_DIR}/cli)
  target_link_libraries(rapt_fenced PRIVATE rapt_options rapt_static)
  target_link_options(rapt_fenced PRIVATE LINKER:--wrap=workload_run)
endif()

function(rapt_emulated_test name)
  add_test(NAME emulator_${name} COMMAND ${PROJECT_BINARY_DIR}/emulate ${ARGN})
  set_tests_properties(emulator_${name} PROPERTIES LABELS emulator)
endfunction()

# One card of each register layout runs every case.
set(cards sm_80 gfx942 gfx1100 gfx1201)
set(devices cuda:0 hip:0 hip:1 hip:2)
set(check $<TARGET_FILE:${program}> check ${CMAKE_CURRENT_SOURCE_DIR}/cases.tsv
          ${CMAKE_CURRENT_SOURCE_DIR}/decode.tsv --every-row)
foreach(card device IN ZIP_LISTS cards devices)
  rapt_emulated_test(${card} ${check} --device ${device})
endforeach()
# These differ only in their shared memory, and so in the tilings of wide heads, or in an instruction.
rapt_emulated_test(sm_86 ${check} --device cuda:1 --only dims)
rapt_emulated_test(sm_90 ${check} --device cuda:2 --only dims)
rapt_emulated_test(gfx950 ${check} --device hip:3 --only dims,fp8)
rapt_emulated_test(gfx90a ${check} --device hip:4 --only d128,decode-paged)
rapt_emulated_test(brief $<TARGET_FILE:${program}> check ${CMAKE_CURRENT_SOURCE_DIR}/brief.tsv
                   --every-row --device cuda:0)
# The Python tests run lists of keys on the other two layouts.
set(lists $<TARGET_FILE:${program}> check ${PROJECT_SOURCE_DIR}/tests/lists.tsv --every-row)
rapt_emulated_test(lists_gfx1100 ${lists} --device hip:1 --only tokens,odd-blocks,fp32,pages)
rapt_emulated_test(lists_gfx1201 ${lists} --device hip:2 --only packed,long-search,strided,fp8)
rapt_emulated_test(lists_sm_86 ${lists} --device cuda:1 --only latent-dense,latent-qv,rows584)
foreach(fault ${faults})
  rapt_emulated_test(planted_${fault} ${CMAKE_CURRENT_SOURCE_DIR}/planted.sh ${fault}
                     $<TARGET_FILE:${program}>)
endforeach()
