cmake_minimum_required(VERSION 3.20)
project(fleetwing LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(native)
file(GLOB bindings CONFIGURE_DEPENDS native/bindings/*.cpp)
nanobind_add_module(_native native/module.cpp ${bindings})
target_link_libraries(_native PRIVATE fleetwing_core)

# Cached weights and KV blocks are keyed by this, so that other arithmetic never reads them.
file(GLOB_RECURSE sources native/*.h native/*.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(source IN LISTS sources)
  file(SHA256 ${source} digest)
  string(SHA256 build "${build}${digest}")
endforeach()
set_property(SOURCE native/module.cpp PROPERTY COMPILE_DEFINITIONS FLEETWING_BUILD="${SKBUILD_PROJECT_VERSION} ${build}")

install(TARGETS _native LIBRARY DESTINATION fleetwing/backends/cpu)
