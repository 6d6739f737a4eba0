# libFuzzer targets. ctest gives each a short run from a fixed seed; to search for longer, run
# build/fuzz_NAME with a folder for its corpus.
if(NOT RAPT_FUZZ)
  return()
endif()
if(NOT CMAKE_C_COMPILER_ID STREQUAL Clang OR NOT RAPT_SANITIZE MATCHES address OR NOT RAPT_CLI)
  message(FATAL_ERROR "RAPT_FUZZ needs clang, RAPT_CLI and RAPT_SANITIZE=address,undefined")
endif()
target_compile_options(rapt_objects PRIVATE -fsanitize=fuzzer-no-link)

function(rapt_add_fuzzer name runs bytes)
  add_executable(fuzz_${name} ${name}.c ${ARGN})
  target_compile_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  target_link_libraries(fuzz_${name} PRIVATE rapt_options rapt_static)
  file(GLOB seeds seeds/${name})
  list(TRANSFORM seeds PREPEND -seed_inputs=)
  add_test(NAME fuzz_${name} COMMAND fuzz_${name} -seed=1 -runs=${runs} -max_len=${bytes}
           -timeout=60 -verbosity=0 ${seeds})
  set_tests_properties(fuzz_${name} PROPERTIES LABELS fuzz)
endfunction()

rapt_add_fuzzer(problem 20000 65)
rapt_add_fuzzer(pack 30000 1024)
rapt_add_fuzzer(tuning 30000 1024)
set(cli ${PROJECT_SOURCE_DIR}/cli)
file(GLOB case_sources CONFIGURE_DEPENDS ${cli}/cases/*.c)
rapt_add_fuzzer(cases 10000 1024 ${case_sources})
target_include_directories(fuzz_cases PRIVATE ${cli})
