# The CPU kernels without Python, for sanitizers and for other processors.
cmake_minimum_required(VERSION 3.26)
project(jaxdense_replay LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

include(../../cmake/Kernels.cmake)
add_executable(replay replay.cc)
target_link_libraries(replay PRIVATE jaxdense_checks jaxdense_cpu)
