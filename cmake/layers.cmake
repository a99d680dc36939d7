add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${ROLLMESH_DEVELOP}>:-Werror>)

# add_layer(<folder> [USES <layer>...]): builds a library from the folder's sources.
# tests/python/project/test_layers.py reads the add_layer calls, and checks every include against their USES.
function(add_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" USES)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/cpu/simd/")
  add_library(rollmesh_${name} STATIC ${sources})
  target_include_directories(rollmesh_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  list(TRANSFORM layer_USES PREPEND rollmesh_)
  target_link_libraries(rollmesh_${name} PUBLIC ${layer_USES})
endfunction()

# add_variant(<name> <lanes> <has bfloat16 pairs> [<flag>...]): compiles the SIMD kernels for one instruction set.
function(add_variant name lanes pairs)
  set(target rollmesh_simd_${name})
  if(NOT ROLLMESH_SANITIZE)
    set(speed -O3)
  endif()
  add_library(${target} OBJECT ${PROJECT_SOURCE_DIR}/src/kernels/cpu/simd/variant.cpp)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${target} PRIVATE ROLLMESH_VARIANT=${name} ROLLMESH_VARIANT_NAME="${name}"
                                               ROLLMESH_LANES=${lanes} ROLLMESH_PAIRS=${pairs})
  target_compile_options(${target} PRIVATE ${speed} -ffp-contract=off -fno-math-errno ${ARGN})
endfunction()

# add_engine_program(<name> <source>...): builds a test or benchmark that uses tensors.
function(add_engine_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE rollmesh_kernels)
  target_precompile_headers(${name} REUSE_FROM rollmesh_kernels)
  # The precompiled header is built with -fPIC, so it does not match the -fPIE that an executable would get.
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  target_compile_options(${name} PRIVATE -fPIC)
endfunction()
