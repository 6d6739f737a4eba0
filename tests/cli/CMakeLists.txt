# The program's checker against planted faults, and the C examples. tests/python/test_cli.py covers
# the command line.
if(NOT RAPT_CLI)
  return()
endif()

add_executable(rapt_planted planted.c $<TARGET_OBJECTS:rapt_cli>)
target_link_libraries(rapt_planted PRIVATE rapt_options rapt_static)
target_link_options(rapt_planted PRIVATE LINKER:--wrap=rapt_run)
add_dependencies(rapt_planted rapt_cli)

function(rapt_plant name fault expected)
  add_test(NAME cli_${name} COMMAND rapt_planted ${ARGN} --device cpu --heads 2 --dim 32)
  set_tests_properties(cli_${name} PROPERTIES ENVIRONMENT PLANT=${fault}
                       PASS_REGULAR_EXPRESSION "${expected}")
endfunction()

set(fp32 check --dtype fp32 --len 40)
set(two_forwards --passes fwd --kernels family=generic --kernels family=generic)
rapt_plant(one_element element "bwd  FAILED  d_k.0,17,1,5. is .*1 of 2560 wrong" ${fp32})
rapt_plant(write_past_end past "stray write lies at byte 10240 from the start of d_q" ${fp32})
rapt_plant(write_in_gap gap "stray write .* of d_v" ${fp32} --layout padded)
rapt_plant(write_past_workspace workspace "stray write .* of the workspace" ${fp32})
rapt_plant(unwritten_row skipped "d_q has 64 of 2560 NaN or unwritten, first in row .0,39,0."
           ${fp32})
rapt_plant(one_key_of_600 short "fwd  FAILED  out.*1 passed, 1 failed" check --len 600
           ${two_forwards})
rapt_plant(scale_off_by_1_percent scale "fwd  FAILED  out.*1 passed, 1 failed" check --len 200
           --scale 0.2 ${two_forwards})
rapt_plant(changed_bit bit "different bits" ${fp32} --deterministic)
rapt_plant(wrong_is_not_timed short "FAILED.*1 passed, 1 failed" bench --len 40 --quick
           ${two_forwards})
rapt_plant(goes_on_after_crash crash "crashed: Killed.*2 passed, 1 failed" ${fp32} ${two_forwards}
           --kernels family=generic)
rapt_plant(goes_on_after_hang hang "no end in 3 s.*2 passed, 1 failed" ${fp32} ${two_forwards}
           --kernels family=generic --timeout 3)

add_executable(rapt_made_up_card made_up_card.c $<TARGET_OBJECTS:rapt_cli>)
target_include_directories(rapt_made_up_card PRIVATE ${PROJECT_SOURCE_DIR}/cli)
target_link_libraries(rapt_made_up_card PRIVATE rapt_options rapt_static)
target_link_options(rapt_made_up_card PRIVATE LINKER:--wrap=trials_run)
add_dependencies(rapt_made_up_card rapt_cli)
add_test(NAME cli_tune COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/tune.sh $<TARGET_FILE:rapt_made_up_card>)

add_executable(example_cpu ${PROJECT_SOURCE_DIR}/examples/attention_cpu.c)
target_link_libraries(example_cpu PRIVATE rapt_options rapt)
add_test(NAME example_cpu COMMAND example_cpu)
# The mean of 0 to 255, and the 256th harmonic number.
set_tests_properties(example_cpu PROPERTIES PASS_REGULAR_EXPRESSION "output 127.50, .* 6.12")

add_executable(example_decode ${PROJECT_SOURCE_DIR}/examples/decode_paged.c)
target_link_libraries(example_decode PRIVATE rapt_options rapt)
add_test(NAME example_decode COMMAND example_decode)
# The means of 0 to 44, to 72 and to 55.
set_tests_properties(example_decode PROPERTIES PASS_REGULAR_EXPRESSION
                                               "output 22.00.*output 36.00.*output 27.50")

find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  add_executable(example_cuda ${PROJECT_SOURCE_DIR}/examples/attention_cuda.c)
  target_link_libraries(example_cuda PRIVATE rapt_options rapt CUDA::cudart)
  add_test(NAME example_cuda COMMAND example_cuda)
  set_tests_properties(example_cuda PROPERTIES PASS_REGULAR_EXPRESSION "output 127.50"
                       ENVIRONMENT ASAN_OPTIONS=protect_shadow_gap=0:detect_leaks=0
                       SKIP_REGULAR_EXPRESSION "driver version is insufficient|no CUDA-capable")
endif()
