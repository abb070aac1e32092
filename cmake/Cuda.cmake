# The CUDA module. Its runtime is static, so it needs nothing but the driver.

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # for the test of the compiler; see below
  set(chooses_architectures TRUE)
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(WARNING "nvcc ${CMAKE_CUDA_COMPILER_VERSION} is older than 12: building for the CPU only")
  return()
endif()
# Machine code for Ampere, Ada, Hopper and Blackwell, and PTX for the driver of anything newer.
if(chooses_architectures AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
endif()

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
