#include "isa/dispatch.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

#if __has_include(<unistd.h>)
#include <unistd.h>
#endif
#if defined(__x86_64__)
#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace fleetwing {

// clang-format off
namespace amx { extern const Kernels kKernels; }
namespace avx512vnni { extern const Kernels kKernels; }
namespace avxvnni { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace i8mm { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace portable { extern const Kernels kKernels; }
// clang-format on

namespace {

// A built table of kernels, and its name.
struct InstructionSet {
  const char* name;
  const Kernels& kernels;
};

#if defined(__x86_64__)

bool has_bits(uint32_t word, std::initializer_list<int> bits) {
  return std::ranges::all_of(bits, [&](int bit) { return word >> bit & 1; });
}

// The answer to one CPUID query.
struct Leaf {
  uint32_t eax = 0, ebx = 0, ecx = 0, edx = 0;
  Leaf(int leaf, int subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

// Linux lets a process use tiles only once it has asked. An old kernel or a sandbox may refuse.
bool is_allowed_tiles() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return true;
#endif
}

void add_vector_sets(std::vector<InstructionSet>& sets) {
  if (!has_bits(Leaf(1, 0).ecx, {/*FMA*/ 12, /*OSXSAVE*/ 27, /*AVX*/ 28, /*F16C*/ 29})) return;
  uint32_t saved, unused;  // which registers the operating system saves
  asm("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  const Leaf features(7, 0);
  if (!has_bits(saved, {1, 2}) || !has_bits(features.ebx, {/*AVX2*/ 5})) return;
#ifdef FLEETWING_EMULATED
  const bool avx512 = true, vnni = true;
  const bool tiles = !std::getenv("ASK_FOR_TILES") || is_allowed_tiles();
#else
  const bool avx512 = has_bits(saved, {5, 6, 7}) && has_bits(features.ecx, {/*VNNI*/ 11}) &&
                      has_bits(features.ebx, {/*F*/ 16, /*DQ*/ 17, /*BW*/ 30, /*VL*/ 31});
  const bool vnni = features.eax >= 1 && has_bits(Leaf(7, 1).eax, {/*AVX-VNNI*/ 4});
  const bool tiles =
      avx512 && has_bits(saved, {17, 18}) && has_bits(features.edx, {/*TILE*/ 24, /*INT8*/ 25}) && is_allowed_tiles();
#endif
  if (tiles) sets.push_back({"amx", amx::kKernels});
  if (avx512) sets.push_back({"avx512vnni", avx512vnni::kKernels});
  if (vnni) sets.push_back({"avxvnni", avxvnni::kKernels});
  sets.push_back({"avx2", avx2::kKernels});
}

#elif defined(__aarch64__) && defined(__linux__)

void add_vector_sets(std::vector<InstructionSet>& sets) {
  constexpr unsigned long kI8MM = 1 << 13;  // Older headers lack HWCAP2_I8MM.
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return;
  if (getauxval(AT_HWCAP2) & kI8MM) sets.push_back({"i8mm", i8mm::kKernels});
  sets.push_back({"neon", neon::kKernels});
}

#elif defined(__aarch64__) && defined(__APPLE__)

void add_vector_sets(std::vector<InstructionSet>& sets) {
  int has_i8mm = 0;
  size_t size = sizeof has_i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0);
  if (has_i8mm) sets.push_back({"i8mm", i8mm::kKernels});
  sets.push_back({"neon", neon::kKernels});
}

#else

void add_vector_sets(std::vector<InstructionSet>&) {}

#endif

std::vector<InstructionSet> usable_sets() {
  std::vector<InstructionSet> sets;
  add_vector_sets(sets);
  sets.push_back({"portable", portable::kKernels});
  return sets;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : usable_sets()) names.push_back(set.name);
  return names;
}

const Kernels& kernels_for(const std::string& name) {
  for (const InstructionSet& set : usable_sets()) {
    if (name == set.name) return set.kernels;
  }
  throw std::invalid_argument("this CPU cannot run " + name);
}

size_t second_level_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  // Efficiency cores report a larger one, which four of them share.
  if (const long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return std::min(bytes, 2L << 20);
#endif
  return 512 << 10;
}

}  // namespace fleetwing
