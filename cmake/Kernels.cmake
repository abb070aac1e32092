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

# Each set's bytes in a vector, its registers, and its compiler flags.
set(JAXDENSE_AVX2_SHAPE 32 16 CACHE STRING "Bytes and registers; a test tries AVX-512's here")
set(baseline_shape 16 16)
set(neon_shape 16 32)
set(avx2_shape ${JAXDENSE_AVX2_SHAPE} -mavx2 -mfma -mf16c)
set(avx512_shape 64 32 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)

set(JAXDENSE_CPU_SETS all CACHE STRING
    "The instruction sets to build: all, those that are usable here, or the fastest of those")
if(NOT JAXDENSE_CPU_SETS MATCHES "^(all|usable|fastest)$")
  message(FATAL_ERROR "JAXDENSE_CPU_SETS is '${JAXDENSE_CPU_SETS}', expected all, usable or fastest.")
endif()

set(sets baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND sets avx2 avx512)
  if(NOT JAXDENSE_CPU_SETS STREQUAL all)
    file(STRINGS /proc/cpuinfo features REGEX "^flags" LIMIT_COUNT 1)
    foreach(isa avx2 avx512)
      list(SUBLIST ${isa}_shape 2 -1 flags)
      foreach(flag ${flags})
        string(REGEX REPLACE "^-m" " " feature ${flag})
        if(NOT "${features} " MATCHES "${feature} ")
          list(REMOVE_ITEM sets ${isa})
        endif()
      endforeach()
    endforeach()
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND sets neon)
endif()
if(JAXDENSE_CPU_SETS STREQUAL fastest)
  list(GET sets -1 sets)
endif()

set(entries "")
foreach(isa ${sets})
  add_instruction_set(${isa} ${${isa}_shape})
  string(APPEND entries " X(${isa})")
endforeach()
file(CONFIGURE OUTPUT generated/instruction_sets.h
     CONTENT "#define JAXDENSE_INSTRUCTION_SETS(X)${entries}\n")
target_include_directories(jaxdense_cpu PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/generated")
