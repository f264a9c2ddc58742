// What all native work runs on.
#pragma once

#include <condition_variable>
#include <mutex>
#include <span>
#include <stdexcept>

#include "isa/dispatch.h"
#include "thread_pool.h"

namespace fleetwing {

inline std::span<const WeightFormat> weight_formats(const Kernels& kernels) {
  return {kernels.weight_formats, size_t(kernels.weight_format_count)};
}

// A lock that is handed out in the order asked for, so that a busy model cannot keep another waiting.
class Turns {
 public:
  void lock();
  void unlock();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t issued_ = 0, serving_ = 0;
};

// The kernels of one instruction set, and the threads that run them. Any number of plans may share one.
struct CPUContext {
  CPUContext(const std::string& instruction_set, int threads);

  // Refuses an entry of another instruction set's table, whose layout and rounding may differ.
  void check(const WeightFormat& format) const;
  // Packs `panels * kPanel` source rows. False if they hold NaN or infinity, as far as the format checks.
  bool pack(const WeightFormat& format, const uint8_t* rows, int panels, int groups, const float* input_scales,
            uint8_t* output);
  // These two find the peak rates of arithmetic and of memory. `spin` returns the multiply-adds of all threads.
  double spin(Spin loop, int rounds);
  void stream(const uint8_t* data, size_t bytes, ReadPattern pattern);

  const Kernels& kernels;
  const size_t cache_bytes = second_level_cache_bytes();
  ThreadPool pool;
  Turns turns;  // held by whoever uses `pool`
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }

}  // namespace fleetwing
