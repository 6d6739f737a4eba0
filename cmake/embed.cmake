# Builds the kernel sources, the tuning tables and an optional pack into the library, as the tables
# that src/gpu/base/embedded.h declares. The assembler reads the files, which takes no time at any size.
set(generated ${PROJECT_BINARY_DIR}/generated)
set(embedded_code "#include \"gpu/base/embedded.h\"\n")
set(embedded_files "")

# Appends a table. The arguments after its name are pairs of an entry's name and its file.
function(rapt_embed table)
  set(rows "")
  while(ARGN)
    list(POP_FRONT ARGN name file)
    list(LENGTH embedded_files number)
    list(APPEND embedded_files "${file}")
    # The path is a string of the assembler's inside a string of C's.
    string(REGEX REPLACE "([\"\\\\])" "\\\\\\\\\\\\\\1" file "${file}")
    string(APPEND embedded_code "RAPT_EMBED(rapt_file_${number}, \"${file}\");\n")
    string(APPEND rows "    {\"${name}\", rapt_file_${number}, rapt_file_${number}_end},\n")
  endwhile()
  string(APPEND embedded_code "const rapt_embedded ${table}[] = {\n${rows}    {0}};\n")
  set(embedded_code "${embedded_code}" PARENT_SCOPE)
  set(embedded_files "${embedded_files}" PARENT_SCOPE)
endfunction()

set(sources rapt.h ${PROJECT_SOURCE_DIR}/include/rapt.h)
file(GLOB_RECURSE names CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src
     src/rules/*.h src/gpu/*.h src/gpu/*.cu)
list(FILTER names INCLUDE REGEX "^rules/|^gpu/prim/|/device/")
foreach(name ${names})
  string(REPLACE gpu/prim/freestanding/ "" included_as ${name})
  list(APPEND sources ${included_as} ${PROJECT_SOURCE_DIR}/src/${name})
endforeach()

set(wgmma_script ${PROJECT_SOURCE_DIR}/cmake/wgmma.cmake)
set(wgmma_header ${generated}/gpu/prim/wgmma_generated.h)
file(MAKE_DIRECTORY ${generated}/gpu/prim)
add_custom_command(OUTPUT ${wgmma_header} DEPENDS ${wgmma_script} VERBATIM
                   COMMAND ${CMAKE_COMMAND} -DOUTPUT=${wgmma_header} -P ${wgmma_script})
list(APPEND sources gpu/prim/wgmma_generated.h ${wgmma_header})
rapt_embed(rapt_embedded_sources ${sources})
list(LENGTH embedded_files count)
string(APPEND embedded_code "_Static_assert(${count} <= RAPT_MAX_SOURCES, \"too many sources\");\n")

set(tables "")
file(GLOB names CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} tuning/*.txt)
foreach(name ${names})
  list(APPEND tables ${name} ${PROJECT_SOURCE_DIR}/${name})
endforeach()
rapt_embed(rapt_embedded_tuning ${tables})

set(packs "")
if(RAPT_EMBED_PACK)
  get_filename_component(pack ${RAPT_EMBED_PACK} ABSOLUTE BASE_DIR ${PROJECT_SOURCE_DIR})
  if(EXISTS ${pack})
    file(READ ${pack} magic LIMIT 8 HEX)
  endif()
  string(HEX RAPTPACK expected_magic)
  if(NOT magic STREQUAL expected_magic)
    message(FATAL_ERROR "RAPT_EMBED_PACK is ${pack}, which is not a pack from `rapt compile`")
  endif()
  set(packs "the built-in pack" ${pack})
endif()
rapt_embed(rapt_embedded_packs ${packs})

file(GENERATE OUTPUT ${generated}/embedded.c CONTENT "${embedded_code}")
set_source_files_properties(${generated}/embedded.c PROPERTIES OBJECT_DEPENDS "${embedded_files}"
                                                               COMPILE_OPTIONS -fno-lto)
target_sources(rapt_objects PRIVATE ${generated}/embedded.c)
