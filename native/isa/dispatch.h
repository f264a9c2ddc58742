// Finds which instruction sets this CPU can run, and their kernels.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace fleetwing {

// The sets that this build has and this CPU can run, fastest first. The last is always "portable".
std::vector<std::string> instruction_sets();
const Kernels& kernels_for(const std::string& name);

}  // namespace fleetwing
