cmake_minimum_required(VERSION 3.20)
project(fleetwing LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(native)
file(GLOB bindings CONFIGURE_DEPENDS native/bindings/*.cpp)
# From Python 3.12, one build serves every later version. Under 3.11 nanobind ignores this.
nanobind_add_module(_native STABLE_ABI native/module.cpp ${bindings})
target_link_libraries(_native PRIVATE fleetwing_core)

# A wheel carries a private C++ library, since the system's may be older than the compiler's. libgcc stays
# shared: glibc unwinds a thread that exits with that one, and a second copy would abort.
option(FLEETWING_STATIC_LIBSTDCXX "Link libstdc++ into the module" OFF)
if(FLEETWING_STATIC_LIBSTDCXX)
  target_link_options(_native PRIVATE -static-libstdc++ -shared-libgcc LINKER:--exclude-libs,ALL)
endif()

# Cached weights and KV blocks are keyed by this, so that other arithmetic never reads them.
file(GLOB_RECURSE sources native/*.h native/*.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(source IN LISTS sources)
  file(SHA256 ${source} digest)
  string(SHA256 build "${build}${digest}")
endforeach()
set_property(SOURCE native/module.cpp PROPERTY COMPILE_DEFINITIONS FLEETWING_BUILD="${SKBUILD_PROJECT_VERSION} ${build}")

install(TARGETS _native LIBRARY DESTINATION fleetwing/backends/cpu)
