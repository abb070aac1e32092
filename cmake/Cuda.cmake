# The CUDA module. Its runtime is static, so it needs nothing but the driver.

execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/cuda_choice.py" cmake "${JAXDENSE_CUDA}"
          "${CMAKE_CUDA_COMPILER}" "${CMAKE_CUDA_ARCHITECTURES}"
  OUTPUT_VARIABLE choice COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCH "([^\n]*)\n([^\n]*)\n([^\n]*)" choice "${choice}")
set(nvcc "${CMAKE_MATCH_1}")
set(CMAKE_CUDA_ARCHITECTURES "${CMAKE_MATCH_2}")
set(why_no_cuda "${CMAKE_MATCH_3}")
if(nvcc AND JAXDENSE_CUDA STREQUAL "AUTO")
  # It may refuse the C++ compiler. With ON, CMake's own error says more about that.
  file(WRITE "${CMAKE_BINARY_DIR}/probe.cu" "__global__ void probe() {}\n")
  set(host "$ENV{CUDAHOSTCXX}" ${CMAKE_CUDA_HOST_COMPILER})
  list(FILTER host EXCLUDE REGEX "^$")
  list(TRANSFORM host PREPEND "-ccbin=")
  execute_process(COMMAND "${nvcc}" -std=c++17 ${host} -c probe.cu RESULT_VARIABLE has_failed
                  WORKING_DIRECTORY "${CMAKE_BINARY_DIR}")
  if(has_failed)
    set(why_no_cuda "nvcc failed in the build. Install jaxdense again with pip's -v to see why")
  endif()
endif()
if(why_no_cuda AND JAXDENSE_CUDA STREQUAL "AUTO")
  message(STATUS "Building for the CPU only: ${why_no_cuda}")
  return()
elseif(why_no_cuda)
  message(FATAL_ERROR "JAXDENSE_CUDA is ON, but ${why_no_cuda}")
endif()

set(CMAKE_CUDA_COMPILER "${nvcc}")
if(nvcc MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")  # PyPI's looks in lib64, and has its libraries in lib
  set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} \"-L${CMAKE_MATCH_1}/lib\"")
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
if(CMAKE_CUDA_ARCHITECTURES MATCHES "^(all|all-major|native)$")
  string(TOUPPER "${CMAKE_CUDA_ARCHITECTURES}" group)
  string(REPLACE "-" "_" group "${group}")
  set(CMAKE_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES_${group}})
  list(FILTER CMAKE_CUDA_ARCHITECTURES EXCLUDE REGEX "^[5-7]")
endif()
list(JOIN CMAKE_CUDA_ARCHITECTURES " " built)
message(STATUS "Building the CUDA kernels for ${built}")
set_source_files_properties("${ffi_dir}/cuda/module.cc" PROPERTIES COMPILE_DEFINITIONS
                            "JAXDENSE_ARCHITECTURES=\"${built}\"")

add_jaxdense_module(_cuda "${ffi_dir}/cuda/module.cc" "${ffi_dir}/cuda/generated.cc"
                    ${cuda_sources})
target_link_libraries(_cuda PRIVATE ${CMAKE_DL_LIBS})
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
set(cuda_flags --expt-relaxed-constexpr --extended-lambda -Xfatbin=-compress-all)
# Float32 quotients and roots within two units in the last place, as XLA's are, have no branches.
list(APPEND cuda_flags --prec-div=false --prec-sqrt=false)
if(JAXDENSE_STRICT)
  list(APPEND cuda_flags --Werror=all-warnings -Xptxas=-warn-spills,-Werror)
endif()
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
