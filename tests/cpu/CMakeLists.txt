# The CPU back end's tests. The label `threads` is for the thread sanitizer.
add_library(rapt_cpu_suites OBJECT fixture.c test_memory.c test_numbers.c test_tangents.c
            test_threads.c)
target_link_libraries(rapt_cpu_suites PUBLIC rapt_options rapt_static Threads::Threads m)
target_compile_options(rapt_cpu_suites PRIVATE -O1)

add_executable(rapt_cpu_tests)
target_link_libraries(rapt_cpu_tests PRIVATE rapt_cpu_suites)
foreach(suite numbers memory threads settings)
  add_test(NAME cpu_${suite} COMMAND rapt_cpu_tests ${suite})
endforeach()
set_tests_properties(cpu_threads PROPERTIES LABELS threads)

add_executable(rapt_cpu_mixes mixes.c)
target_link_libraries(rapt_cpu_mixes PRIVATE rapt_options)
function(add_mixes name count program)
  add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_mixes.sh ${count}
           $<TARGET_FILE:rapt_cpu_mixes> $<TARGET_FILE:${program}> ${CMAKE_CROSSCOMPILING_EMULATOR})
endfunction()

if(CMAKE_CROSSCOMPILING)
  add_mixes(cpu_mixes 15 rapt_cli)
  return()
endif()
add_test(NAME cpu_fork COMMAND rapt_cpu_tests fork)

# The AMX kernels over a model of the tiles.
rapt_cpu_kernels(amx_model amx_model.h -O1 -Wno-psabi)
target_sources(rapt_cpu_amx_model PRIVATE model_families.c)
target_include_directories(rapt_cpu_amx_model PRIVATE .)
target_link_libraries(rapt_cpu_amx_model PUBLIC rapt_options)
add_executable(rapt_amx_model_tests)
target_link_libraries(rapt_amx_model_tests PRIVATE rapt_cpu_amx_model rapt_cpu_suites)
add_test(NAME cpu_amx_model COMMAND rapt_amx_model_tests)

if(RAPT_CLI)
  add_mixes(cpu_mixes 60 rapt_cli)
  add_test(NAME cpu_lists COMMAND rapt_cli check ${PROJECT_SOURCE_DIR}/tests/lists.tsv --every-row)
  get_target_property(libraries rapt_cli LINK_LIBRARIES)
  add_executable(rapt_amx_model $<TARGET_OBJECTS:rapt_cli>)
  target_link_libraries(rapt_amx_model PRIVATE rapt_cpu_amx_model ${libraries})
  add_mixes(cpu_amx_model_mixes 80 rapt_amx_model)
endif()

if(RAPT_X86_64)
  add_test(NAME cpu_aarch64 COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_aarch64.sh
           ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR}/aarch64)
  set_tests_properties(cpu_aarch64 PROPERTIES SKIP_RETURN_CODE 77 LABELS cross)
endif()
