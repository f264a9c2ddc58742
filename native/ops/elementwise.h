// The ops that take each column on its own.
#pragma once

#include "ops/op.h"

namespace fleetwing {

// Multiplies its input by the activation of another value.
class Gate final : public Op {
 public:
  Gate(OpContext& context, Buffer output, Buffer input, Buffer gates, int width, bool one_gate, Activation activation)
      : cpu_(context.cpu),
        output_(output),
        input_(input),
        gates_(gates),
        width_(ceil_div(width, kGroup) * kGroup),
        one_gate_(one_gate),
        activation_(activation) {
    require(width > 0 && output.holds(width) && input.holds(width) && gates.holds(one_gate ? 1 : width),
            "gate: wrong width");
  }

  void run(const Step& step) override {
    for_each_row(cpu_, output_.rows_in(step), [&](int row) {
      cpu_.kernels.gate(activation_, gates_.row(row), one_gate_, input_.row(row), width_, output_.row(row));
    });
  }

 private:
  CPUContext& cpu_;
  Buffer output_, input_, gates_;
  int width_;
  bool one_gate_;
  Activation activation_;
};

// Holds its input between two bounds.
class Clamp final : public Op {
 public:
  Clamp(OpContext& context, Buffer output, Buffer input, int width, float low, float high)
      : cpu_(context.cpu), output_(output), input_(input), width_(width), low_(low), high_(high) {
    require(width > 0 && output.holds(width) && input.holds(width), "clamp: wrong width");
  }

  void run(const Step& step) override {
    for_each_row(cpu_, output_.rows_in(step), [&](int row) {
      std::transform(input_.row(row), input_.row(row) + width_, output_.row(row),
                     [low = low_, high = high_](float x) { return std::min(std::max(x, low), high); });
    });
  }

 private:
  CPUContext& cpu_;
  Buffer output_, input_;
  int width_;
  float low_, high_;
};

}  // namespace fleetwing
