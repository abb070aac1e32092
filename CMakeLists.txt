cmake_minimum_required(VERSION 3.26)
project(jaxdense LANGUAGES CXX)

set(JAXDENSE_CUDA AUTO CACHE STRING "Build the CUDA module: ON, OFF, or AUTO for the GPUs here")
option(JAXDENSE_EMULATE_CUDA "Also build the CUDA kernels for the host, for tests" OFF)
option(JAXDENSE_STRICT "Fail on a compiler warning or a register spill" OFF)
set(JAXDENSE_XLA_INCLUDE_DIR "" CACHE PATH "XLA's FFI headers; by default the installed jaxlib's")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

if(NOT JAXDENSE_XLA_INCLUDE_DIR)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE jaxlib_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(JAXDENSE_XLA_INCLUDE_DIR "${jaxlib_dir}/include")
endif()

include(cmake/Kernels.cmake)

function(add_jaxdense_module name)
  nanobind_add_module(${name} STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE ${ARGN})
  target_link_libraries(${name} PRIVATE jaxdense_checks)
  install(TARGETS ${name} LIBRARY DESTINATION jaxdense)
endfunction()

add_jaxdense_module(_cpu ffi/cpu/module.cc)
target_link_libraries(_cpu PRIVATE jaxdense_cpu)

file(GLOB cuda_sources CONFIGURE_DEPENDS "${ffi_dir}/ops/*/*.cu")
set(why_no_cuda "the build had JAXDENSE_CUDA=OFF. Install jaxdense again without that")
if(JAXDENSE_CUDA)
  include(cmake/Cuda.cmake)
endif()
set_source_files_properties(ffi/cpu/module.cc PROPERTIES COMPILE_DEFINITIONS
                            "JAXDENSE_WHY_NO_CUDA=\"${why_no_cuda}\"")
if(TARGET _cuda OR JAXDENSE_EMULATE_CUDA)
  # The kernels of ffi/fused are compiled at run time, so their headers are part of the package.
  install(DIRECTORY "${ffi_dir}/" DESTINATION jaxdense/include FILES_MATCHING PATTERN "*.h"
          PATTERN "cpu*" EXCLUDE)
endif()
if(JAXDENSE_EMULATE_CUDA)
  add_subdirectory(tests/emulator)
endif()
include(cmake/Notices.cmake)
