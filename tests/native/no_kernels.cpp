// An empty table, in place of the kernels of an instruction set that a build's tests never choose.
#include "kernels/kernels.h"

namespace fleetwing::FLEETWING_ISA {
extern constexpr Kernels kKernels = {};
}
