# Programs that run the native code without Python, for other processors and under sanitizers.
cmake_minimum_required(VERSION 3.20)
project(fleetwing_drivers LANGUAGES CXX)

option(FLEETWING_EMULATED "Build the VNNI and AMX kernels over SIMDe and stand-ins, so that AVX2 is enough to run them" OFF)
if(FLEETWING_EMULATED)
  add_compile_definitions(FLEETWING_EMULATED)
  include_directories(.)
endif()

add_subdirectory(../../native core)

foreach(program IN ITEMS driver pool_stress)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE fleetwing_core)
endforeach()
