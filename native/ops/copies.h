// The ops that only move rows.
#pragma once

#include <cstring>

#include "ops/op.h"

namespace fleetwing {

// Writes an encoder's output over some rows, or adds it to them.
class Overlay final : public Op {
 public:
  Overlay(OpContext&, Buffer output, Buffer input, int start, int width, bool adds)
      : output_(output), input_(input), start_(start), width_(width), adds_(adds) {
    require(start >= 0 && width > 0 && output.holds(width) && output.stride == input.stride, "overlay: wrong width");
  }

  void run(const Step& step) override {
    if (output_.data != input_.data) std::copy_n(input_.data, step.tokens() * input_.stride, output_.data);
    require(step.overlay_rows.empty() || size_t(start_) + width_ <= step.overlay_width, "the overlay is too narrow");
    for (size_t index = 0; int row : step.overlay_rows) {
      const float* given = step.overlay + index++ * step.overlay_width + start_;
      float* output = output_.row(row);
      for (int c = 0; c < width_; ++c) output[c] = adds_ ? output[c] + given[c] : given[c];
    }
  }

 private:
  Buffer output_, input_;
  int start_, width_;
  bool adds_;
};

// Lays each run of consecutive rows side by side.
class Fold final : public Op {
 public:
  Fold(OpContext&, Buffer output, Buffer input, int width)
      : output_(output), input_(input), width_(width), run_(output.fold / input.fold) {
    require(width > 0 && run_ > 0 && input.holds(width) && output.holds(width * run_), "fold: wrong width");
  }

  void run(const Step& step) override {
    for (int row = 0; row < output_.rows_in(step) * run_; ++row) {
      std::copy_n(input_.row(row), width_, output_.row(row / run_) + row % run_ * width_);
    }
  }

 private:
  Buffer output_, input_;
  int width_, run_;
};

// Lays two values side by side.
class Join final : public Op {
 public:
  Join(OpContext&, Buffer output, Buffer left, int left_width, Buffer right, int right_width)
      : output_(output), left_(left), right_(right), left_width_(left_width), right_width_(right_width) {
    require(left_width > 0 && right_width > 0 && left.holds(left_width) && right.holds(right_width) &&
                output.holds(left_width + right_width),
            "join: wrong width");
  }

  void run(const Step& step) override {
    for (int row = 0; row < output_.rows_in(step); ++row) {
      std::copy_n(right_.row(row), right_width_, std::copy_n(left_.row(row), left_width_, output_.row(row)));
    }
  }

 private:
  Buffer output_, left_, right_;
  int left_width_, right_width_;
};

// Keeps a run of columns.
class Slice final : public Op {
 public:
  Slice(OpContext&, Buffer output, Buffer input, int start, int width)
      : output_(output), input_(input), start_(start), width_(width) {
    require(start >= 0 && width > 0 && input.holds(start + width) && output.holds(width), "slice: wrong width");
  }

  void run(const Step& step) override {
    for (int row = 0; row < output_.rows_in(step); ++row) {
      std::memmove(output_.row(row), input_.row(row) + start_, width_ * sizeof(float));
    }
  }

 private:
  Buffer output_, input_;
  int start_, width_;
};

// Keeps the rows whose logits the step needs.
class SelectRows final : public Op {
 public:
  SelectRows(OpContext&, Buffer output, Buffer input) : output_(output), input_(input) {
    require(output.stride == input.stride, "select: wrong width");
  }

  void run(const Step& step) override {
    size_t row = 0;
    for (int from : step.selected_rows) std::copy_n(input_.row(from), input_.stride, output_.row(row++));
  }

 private:
  Buffer output_, input_;
};

}  // namespace fleetwing
