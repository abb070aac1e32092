# The parts that need no Python: the ops' checks, and the CPU kernels for each instruction set.

set(ffi_dir "${CMAKE_CURRENT_LIST_DIR}/../ffi")
cmake_path(NORMAL_PATH ffi_dir)

set(JAXDENSE_SANITIZE "" CACHE STRING "Sanitizers for the host code, as for -fsanitize")

add_library(jaxdense_flags INTERFACE)
target_include_directories(jaxdense_flags INTERFACE "${ffi_dir}")
set(host_flags -Wall -Wextra -Wno-psabi -Wno-missing-field-initializers)
if(JAXDENSE_STRICT)
  list(APPEND host_flags -Werror)
endif()
set(kernel_optimization -O2)
if(JAXDENSE_SANITIZE)
  set(kernel_optimization -Og)  # the checks make the optimiser take minutes
  list(APPEND host_flags -fsanitize=${JAXDENSE_SANITIZE} -fno-sanitize-recover=all -g1)
  target_link_options(jaxdense_flags INTERFACE -fsanitize=${JAXDENSE_SANITIZE})
endif()
target_compile_options(jaxdense_flags INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${host_flags}>")

file(GLOB check_sources CONFIGURE_DEPENDS "${ffi_dir}/common/*.cc" "${ffi_dir}/ops/*/op.cc")
add_library(jaxdense_checks STATIC ${check_sources})
target_link_libraries(jaxdense_checks PUBLIC jaxdense_flags)
target_include_directories(jaxdense_checks SYSTEM PUBLIC "${JAXDENSE_XLA_INCLUDE_DIR}")

find_package(Threads REQUIRED)
add_library(jaxdense_cpu STATIC "${ffi_dir}/cpu/dispatch.cc" "${ffi_dir}/cpu/memory.cc"
                                "${ffi_dir}/cpu/threads.cc")
target_link_libraries(jaxdense_cpu PUBLIC jaxdense_flags Threads::Threads)

file(GLOB kernel_sources CONFIGURE_DEPENDS "${ffi_dir}/ops/*/cpu*.cc")
foreach(name activate product tile)
  list(APPEND kernel_sources "${ffi_dir}/cpu/${name}.cc")
endforeach()

# Compiles the kernels into the namespace `isa`. The remaining arguments are compiler flags.
function(add_instruction_set isa vector_bytes registers)
  add_library(jaxdense_${isa} OBJECT ${kernel_sources})
  target_link_libraries(jaxdense_${isa} PRIVATE jaxdense_flags)
  target_compile_definitions(
    jaxdense_${isa} PRIVATE JAXDENSE_CPU_KERNEL JAXDENSE_TARGET=${isa}
                            JAXDENSE_VECTOR_BYTES=${vector_bytes} JAXDENSE_REGISTERS=${registers})
  # Fused multiply-adds are wanted; nothing else may be reordered. GCC 12 takes the undefined
  # vectors inside its own AVX-512 intrinsics for mistakes.
  target_compile_options(
    jaxdense_${isa} PRIVATE ${kernel_optimization} -ffp-contract=fast -fno-math-errno ${ARGN}
                            "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-uninitialized>")
  target_sources(jaxdense_cpu PRIVATE $<TARGET_OBJECTS:jaxdense_${isa}>)
endfunction()

add_instruction_set(baseline 16 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(JAXDENSE_AVX2_SHAPE 32 16 CACHE STRING "Bytes and registers; a test tries AVX-512's here")
  add_instruction_set(avx2 ${JAXDENSE_AVX2_SHAPE} -mavx2 -mfma -mf16c)
  option(JAXDENSE_THIS_CPU "Leave out AVX-512 if this machine lacks it, which saves time" OFF)
  if(JAXDENSE_THIS_CPU)
    file(STRINGS /proc/cpuinfo has_avx512 REGEX avx512f LIMIT_COUNT 1)
  endif()
  if(has_avx512 OR NOT JAXDENSE_THIS_CPU)
    add_instruction_set(avx512 64 32 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
    target_compile_definitions(jaxdense_cpu PRIVATE JAXDENSE_HAS_AVX512)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon 16 32)
endif()
