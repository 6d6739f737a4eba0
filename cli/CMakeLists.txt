# The program links the static library: it uses internal calls, and runs from any folder.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_executable(rapt_cli ${sources})
target_include_directories(rapt_cli PRIVATE .)
set_target_properties(rapt_cli PROPERTIES OUTPUT_NAME rapt)
target_link_libraries(rapt_cli PRIVATE rapt_options rapt_static Threads::Threads m ${CMAKE_DL_LIBS})

# The tables of `rapt tune blackwell`, as C strings.
foreach(name blackwell_checks blackwell_timings)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS tune/${name}.tsv)
  file(READ tune/${name}.tsv text)
  string(REPLACE "\n" "\\n\"\n\"" text "${text}")
  file(CONFIGURE OUTPUT ${name}.inc CONTENT "\"@text@\"\n" @ONLY)
endforeach()
target_include_directories(rapt_cli PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

# A wheel holds the program, and the cases of `python -m rapt.bench`.
if(SKBUILD)
  install(TARGETS rapt_cli RUNTIME DESTINATION rapt/bin COMPONENT python)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/bench/ DESTINATION rapt/bench/cases COMPONENT python
          FILES_MATCHING PATTERN *.tsv)
endif()
