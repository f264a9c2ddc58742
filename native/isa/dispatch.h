// Finds which instruction sets this CPU can run, and their kernels.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace fleetwing {

// The sets that this build has and this CPU can run, fastest first. The last is always "portable".
std::vector<std::string> instruction_sets();
const Kernels& kernels_for(const std::string& name);
// The size of a core's second-level cache, or a common one where the system does not say.
size_t second_level_cache_bytes();

}  // namespace fleetwing
