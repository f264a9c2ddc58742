# Programs that run the native code without Python, for other processors and under sanitizers.
cmake_minimum_required(VERSION 3.20)
project(fleetwing_drivers LANGUAGES CXX)

option(FLEETWING_EMULATED "Build the VNNI and AMX kernels over SIMDe and stand-ins, so that AVX2 is enough to run them" OFF)
if(FLEETWING_EMULATED)
  add_compile_definitions(FLEETWING_EMULATED)
  include_directories(.)
endif()

# Forced inlining would make up most of these builds' time, and changes no result.
add_compile_definitions(always_inline=unused SIMDE_NO_INLINE)

add_subdirectory(../../native core)

set(FLEETWING_LEFT_OUT "" CACHE STRING "Instruction sets that get no kernels, since each takes long to compile")
foreach(isa IN LISTS FLEETWING_LEFT_OUT)
  if(TARGET kernels_${isa})
    set_property(TARGET kernels_${isa} PROPERTY SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/no_kernels.cpp)
  endif()
endforeach()

foreach(program IN ITEMS driver pool_stress)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE fleetwing_core)
endforeach()
