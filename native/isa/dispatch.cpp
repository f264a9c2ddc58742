#include "isa/dispatch.h"

#include <algorithm>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace fleetwing {

// clang-format off
namespace avx512vnni { extern const Kernels kKernels; }
namespace avxvnni { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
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

void add_vector_sets(std::vector<InstructionSet>& sets) {
  if (!has_bits(Leaf(1, 0).ecx, {/*FMA*/ 12, /*OSXSAVE*/ 27, /*AVX*/ 28, /*F16C*/ 29})) return;
  uint32_t saved, unused;  // which registers the operating system saves
  asm("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  const Leaf features(7, 0);
  if (!has_bits(saved, {1, 2}) || !has_bits(features.ebx, {/*AVX2*/ 5})) return;
#ifdef FLEETWING_EMULATED
  const bool avx512 = true, vnni = true;
#else
  const bool avx512 = has_bits(saved, {5, 6, 7}) && has_bits(features.ecx, {/*VNNI*/ 11}) &&
                      has_bits(features.ebx, {/*F*/ 16, /*DQ*/ 17, /*BW*/ 30, /*VL*/ 31});
  const bool vnni = features.eax >= 1 && has_bits(Leaf(7, 1).eax, {/*AVX-VNNI*/ 4});
#endif
  if (avx512) sets.push_back({"avx512vnni", avx512vnni::kKernels});
  if (vnni) sets.push_back({"avxvnni", avxvnni::kKernels});
  sets.push_back({"avx2", avx2::kKernels});
}

#elif defined(__aarch64__) && defined(__linux__)

void add_vector_sets(std::vector<InstructionSet>& sets) {
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back({"neon", neon::kKernels});
}

#elif defined(__aarch64__) && defined(__APPLE__)

void add_vector_sets(std::vector<InstructionSet>& sets) { sets.push_back({"neon", neon::kKernels}); }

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

}  // namespace fleetwing
