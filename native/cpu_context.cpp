#include "cpu_context.h"

#include <algorithm>
#include <atomic>

namespace fleetwing {

void Turns::lock() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this, ticket = issued_++] { return serving_ == ticket; });
}

void Turns::unlock() {
  std::lock_guard lock(mutex_);
  ++serving_;
  changed_.notify_all();
}

CPUContext::CPUContext(const std::string& instruction_set, int threads)
    : kernels(kernels_for(instruction_set)), pool(std::max(threads, 1)) {}

void CPUContext::check(const WeightFormat& format) const {
  require(std::ranges::any_of(weight_formats(kernels), [&](const WeightFormat& own) { return &own == &format; }),
          "the weight format is another instruction set's");
}

bool CPUContext::pack(const WeightFormat& format, const uint8_t* rows, int panels, int groups,
                      const float* input_scales, uint8_t* output) {
  check(format);
  std::vector<float> scratch(size_t(pool.size()) * groups * kGroup);
  std::atomic<bool> is_finite = true;
  std::lock_guard turn(turns);
  pool.for_each(panels, [&](size_t panel, size_t thread) {
    uint8_t* const packed = output + panel * format.panel_bytes(groups);
    format.pack(rows + panel * kPanel * format.source_row_bytes(groups), groups, input_scales,
                &scratch[thread * groups * kGroup], packed);
    if (format.is_finite && !format.is_finite(packed, groups)) is_finite = false;
  });
  return is_finite;
}

double CPUContext::spin(Spin loop, int rounds) {
  std::vector<double> done(16 * pool.size());
  std::lock_guard turn(turns);
  pool.for_each(int(done.size()), [&](int task, int) { done[task] = loop(rounds); });
  return done[0] * double(done.size());
}

void CPUContext::stream(const uint8_t* data, size_t bytes, ReadPattern pattern) {
  constexpr size_t kPiece = 4 << 20;
  std::lock_guard turn(turns);
  pool.for_each(int((bytes + kPiece - 1) / kPiece), [&](size_t piece, int) {
    kernels.stream(data + piece * kPiece, std::min(kPiece, bytes - piece * kPiece), pattern);
  });
}

}  // namespace fleetwing
