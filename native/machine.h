// The kernels of one instruction set, and the threads that run them.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"
#include "thread_pool.h"

namespace fleetwing {

// Those that this build has and this CPU can run, fastest first. The last is always "portable".
std::vector<std::string> instruction_sets();

struct Machine {
  Machine(const std::string& instruction_set, int threads);

  const LinearKernels& linear(Format format) const { return kernels.linear[int(format)]; }
  void pack(Format format, const float* weights, int panels, int groups, const float* input_scales, uint8_t* output);
  // Returns how many multiply-adds all the threads did together.
  double spin(Format format, int rounds);
  void stream(const uint8_t* data, size_t bytes);

  const Kernels& kernels;
  ThreadPool pool;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }

}  // namespace fleetwing
