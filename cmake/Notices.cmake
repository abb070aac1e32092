# Puts the licences of what the modules link into the wheel, from the packages that the build used.

set(notices_dir "${SKBUILD_METADATA_DIR}/licenses/third_party")

# The remaining arguments are patterns for where the package may keep its licence.
function(add_notice name)
  file(GLOB found ${ARGN})
  if(found)
    list(GET found 0 first)
    install(FILES "${first}" DESTINATION "${notices_dir}" RENAME "${name}.txt")
  elseif(JAXDENSE_STRICT)
    message(FATAL_ERROR "no licence of ${name} is among ${ARGN}")
  else()
    message(WARNING "no licence of ${name} was found: do not pass this build on without it")
  endif()
endfunction()

add_notice(nanobind "${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE*")
add_notice(xla "${JAXDENSE_XLA_INCLUDE_DIR}/../../jaxlib-*.dist-info/licenses/LICENSE*")

# nanobind's hash map has its licence only at the top of its headers.
file(READ "${nanobind_DIR}/../ext/robin_map/include/tsl/robin_map.h" header)
string(FIND "${header}" "*/" end)
string(SUBSTRING "${header}" 0 ${end} licence)
file(WRITE "${CMAKE_BINARY_DIR}/robin_map.txt" "${licence}*/\n")
add_notice(robin_map "${CMAKE_BINARY_DIR}/robin_map.txt")

if(TARGET _cuda)
  set(root "${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}")
  cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH bin)
  set(of_wheel "nvidia_cuda_runtime-*.dist-info/licenses/License.txt")
  # NVIDIA's installer, PyPI, conda, and RPM's and Debian's packages.
  add_notice(cuda_runtime "${root}/EULA.txt" "${root}/../../${of_wheel}" "${root}/*/${of_wheel}"
             "${bin}/../LICENSE" "/usr/share/licenses/cuda-cudart-*/LICENSE"
             "/usr/share/doc/*cudart*/copyright")
endif()
