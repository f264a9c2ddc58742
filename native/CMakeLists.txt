# Everything but the Python bindings, so that tests can also build it for other processors.
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "Fleetwing's kernels use vector types that need GCC 11+ or Clang 15+ (on Windows, clang).")
endif()

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

# A compiler that fused a multiply and an add in one tile shape but not in another would break "same answer".
add_compile_options(-ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra -Wno-psabi)
# GCC 12 may write a loop's addresses as offsets from null. It then takes the loop for unreachable, and drops its calls.
add_compile_options(-fno-delete-null-pointer-checks)
# GCC 12 reports its own intrinsics headers.
add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")

file(GLOB ops CONFIGURE_DEPENDS ops/*.cpp)
add_library(fleetwing_core STATIC ${ops} isa/dispatch.cpp cpu_context.cpp plan.cpp sampler.cpp thread_pool.cpp)
target_compile_features(fleetwing_core PUBLIC cxx_std_20)
target_include_directories(fleetwing_core PUBLIC .)
target_link_libraries(fleetwing_core PUBLIC Threads::Threads)

function(add_kernels isa header)
  add_library(kernels_${isa} OBJECT kernels/table.cpp)
  target_compile_features(kernels_${isa} PRIVATE cxx_std_20)
  target_compile_definitions(kernels_${isa} PRIVATE FLEETWING_ISA=${isa} FLEETWING_ISA_HEADER="isa/${header}")
  target_include_directories(kernels_${isa} PRIVATE .)
  target_compile_options(kernels_${isa} PRIVATE ${ARGN})
  target_sources(fleetwing_core PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

add_kernels(portable portable.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  if(NOT FLEETWING_EMULATED)
    set(avxvnni -mavxvnni)
    set(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512vnni)
    set(amx -mamx-tile -mamx-int8)
  endif()
  add_kernels(avx2 avx2.h ${avx2})
  add_kernels(avxvnni avx2.h ${avx2} ${avxvnni} -DFLEETWING_AVXVNNI)
  add_kernels(avx512vnni avx512.h ${avx2} ${avx512})
  add_kernels(amx amx.h ${avx2} ${avx512} ${amx})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon neon.h -march=armv8.2-a+dotprod)
  add_kernels(i8mm i8mm.h -march=armv8.2-a+dotprod+i8mm)
endif()
