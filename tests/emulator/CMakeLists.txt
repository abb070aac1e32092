# The CUDA sources, compiled as C++ against the emulator's headers.
set(emulated_sources)
foreach(source ${cuda_sources})
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME op)
  cmake_path(GET source STEM stem)
  # A source has one language in a project, so the emulator compiles a file that includes it.
  file(CONFIGURE OUTPUT "${op}_${stem}.cc" CONTENT "#include \"${source}\"\n")
  list(APPEND emulated_sources "${CMAKE_CURRENT_BINARY_DIR}/${op}_${stem}.cc")
endforeach()

add_jaxdense_module(_cuda_emulated module.cc generated.cc scheduler.cc ${emulated_sources})
target_include_directories(_cuda_emulated BEFORE PRIVATE include)
target_link_libraries(_cuda_emulated PRIVATE ${CMAKE_DL_LIBS})
# For compiling generated kernels.
target_compile_definitions(
  _cuda_emulated PRIVATE JAXDENSE_COMPILER="${CMAKE_CXX_COMPILER}"
                         JAXDENSE_EMULATOR_HEADERS="${CMAKE_CURRENT_SOURCE_DIR}/include")
target_compile_options(_cuda_emulated PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas)
