// Rotary position embeddings.
#pragma once

#include <algorithm>
#include <cmath>

#include "ops/op.h"

namespace fleetwing {

// Each row's cosines and sines, worked out once a step for all the layers that share them.
class Rotary {
 public:
  // One rotated pair of channels.
  struct Channel {
    double frequency;
    int axis;
    bool operator==(const Channel&) const = default;
  };

  Rotary(std::vector<Channel> channels, int max_rows, int last_in_window)
      : channels_(std::move(channels)),
        max_rows_(max_rows),
        last_in_window_(last_in_window),
        table_((max_rows + size_t(1)) * 2 * channels_.size()) {
    for (Channel channel : channels_) require(channel.axis >= 0 && channel.axis < kAxes, "there is no such axis");
    for (int row = turns_ ? max_rows : 0; row <= max_rows; ++row) fill(row, last_in_window, nullptr);
  }

  bool matches(const std::vector<Channel>& channels, int last_in_window) const {
    return channels == channels_ && last_in_window == last_in_window_;
  }
  bool has_axes() const { return std::ranges::any_of(channels_, &Channel::axis); }
  void update(const Step& step, ThreadPool& pool) {
    if (!turns_) return;
    pool.for_each(step.tokens(), [&](int row, int) {
      fill(row, step.positions[row], step.shifts.empty() ? nullptr : &step.shifts[row * kAxes]);
    });
  }
  const float* cos_sin(int row) const { return &table_[row * 2 * channels_.size()]; }
  // Sinks are scored as if the window had never moved, so no distance exceeds those seen in training.
  const float* cos_sin_for_sinks(int row, int position) const {
    return cos_sin(position < last_in_window_ ? row : max_rows_);
  }

 private:
  // In double precision, since a chat with a window can run to positions that a float cannot tell apart.
  void fill(int row, double position, const int32_t* shifts) {
    const size_t half = channels_.size();
    for (size_t c = 0; c < half; ++c) {
      const double angle = (position + (shifts ? shifts[channels_[c].axis] : 0)) * channels_[c].frequency;
      table_[row * 2 * half + c] = float(std::cos(angle));
      table_[row * 2 * half + half + c] = float(std::sin(angle));
    }
  }

  std::vector<Channel> channels_;
  bool turns_ = std::ranges::any_of(channels_, [](Channel channel) { return channel.frequency != 0; });
  int max_rows_, last_in_window_;
  std::vector<float> table_;
};

}  // namespace fleetwing
