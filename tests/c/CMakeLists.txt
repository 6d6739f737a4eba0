# The host's tests. None needs a GPU. The label `threads` is for the thread sanitizer.

file(GLOB stand_in_sources CONFIGURE_DEPENDS stand_in/*.c)
add_library(rapt_stand_in SHARED ${stand_in_sources})
target_link_libraries(rapt_stand_in PRIVATE rapt_options Threads::Threads)

file(GLOB suites CONFIGURE_DEPENDS test_*.c)
if(NOT RAPT_CLI)
  list(FILTER suites EXCLUDE REGEX test_compile)
endif()
add_executable(rapt_host_tests harness.c fixtures.c ${suites})
target_compile_definitions(rapt_host_tests PRIVATE STAND_IN_LIBRARY="$<TARGET_FILE:rapt_stand_in>"
                           STAND_IN_CLANG="${CMAKE_CURRENT_SOURCE_DIR}/stand_in/clang")
target_link_libraries(rapt_host_tests PRIVATE rapt_options rapt_static rapt_stand_in)
if(RAPT_CLI)
  target_compile_definitions(rapt_host_tests PRIVATE RAPT_PROGRAM="$<TARGET_FILE:rapt_cli>")
  add_dependencies(rapt_host_tests rapt_cli)
endif()
# GCC's sanitizers are shared libraries, and the linker refuses to wrap their calls in hidden symbols.
set_target_properties(rapt_host_tests PROPERTIES C_VISIBILITY_PRESET default)
foreach(function malloc calloc realloc aligned_alloc pthread_create)
  target_link_options(rapt_host_tests PRIVATE LINKER:--wrap=${function})
endforeach()
foreach(suite ${suites})
  string(REGEX REPLACE ".*/test_(.*)\\.c" "\\1" suite ${suite})
  add_test(NAME host_${suite} COMMAND rapt_host_tests ${suite}/*)
endforeach()
set_tests_properties(host_threads PROPERTIES LABELS threads)

# A toolkit has the vendors' headers, and so have the Python packages of PyTorch and Triton.
file(GLOB packages $ENV{VIRTUAL_ENV}/lib/python3*/site-packages
     ${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages)
find_path(RAPT_CUDA_HEADERS nvrtc.h PATHS ${packages} $ENV{CUDA_HOME} /usr/local/cuda
          PATH_SUFFIXES nvidia/cu13/include include)
find_path(RAPT_HIP_HEADERS hip/hip_deprecated.h PATHS ${packages} $ENV{ROCM_PATH} /opt/rocm
          PATH_SUFFIXES triton/backends/amd/include include)
foreach(vendor cuda hip)
  string(TOUPPER RAPT_${vendor}_HEADERS headers)
  if(${headers})
    add_executable(rapt_${vendor}_declarations ${vendor}_declarations.c)
    target_include_directories(rapt_${vendor}_declarations SYSTEM PRIVATE ${${headers}})
    target_link_libraries(rapt_${vendor}_declarations PRIVATE rapt_options)
    add_test(NAME host_${vendor}_declarations COMMAND rapt_${vendor}_declarations)
  else()
    add_test(NAME host_${vendor}_declarations
             COMMAND ${CMAKE_COMMAND} -E echo "skipped: set ${headers} to the vendor's headers")
    set_tests_properties(host_${vendor}_declarations PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
  endif()
endforeach()

add_executable(rapt_older_program older_program.c)
target_link_libraries(rapt_older_program PRIVATE rapt_options rapt m)
add_test(NAME host_older_program COMMAND rapt_older_program)

function(rapt_add_script name)
  string(REGEX REPLACE "(.+)" "-fsanitize=\\1" flags "${RAPT_SANITIZE}")
  add_test(NAME host_${name}
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/${name}.sh ${PROJECT_BINARY_DIR} ${ARGN})
  set_property(TEST host_${name} PROPERTY ENVIRONMENT CC=${CMAKE_C_COMPILER} CFLAGS=${flags})
endfunction()
if(RAPT_INSTALL)
  rapt_add_script(install)
endif()
if(RAPT_CLI)
  rapt_add_script(embed $<TARGET_FILE:rapt_stand_in>)
endif()
