// RMS norm, layer norm, the plain scale, and the gated norm of a recurrent layer.
#pragma once

#include "ops/op.h"

namespace fleetwing {

inline NormWeights norm_weights(std::span<const float> weight, std::span<const float> bias, int width, float epsilon,
                                NormKind kind) {
  const size_t padded = ceil_div(width, kGroup) * kGroup;
  require(weight.size() >= padded, "a vector is too short");
  return {weight.data(), optional_vector(bias, padded), width, epsilon, kind};
}

// Normalizes each row, and adds a bias and a residual if it has them.
class Norm final : public Op {
 public:
  Norm(OpContext& context, Buffer output, Buffer input, std::span<const float> weight, std::span<const float> bias,
       std::optional<Buffer> residual, int width, float epsilon, NormKind kind)
      : cpu_(context.cpu),
        output_(output),
        input_(input),
        weights_(norm_weights(weight, bias, width, epsilon, kind)),
        residual_(residual) {
    require(width > 0 && output.holds(width) && input.holds(width) && (!residual || residual->holds(width)),
            "norm: wrong width");
  }

  void run(const Step& step) override {
    for_each_row(cpu_, output_.rows_in(step), [&](int row) {
      cpu_.kernels.norm(weights_, input_.row(row), residual_ ? residual_->row(row) : nullptr, output_.row(row));
    });
  }

 private:
  CPUContext& cpu_;
  Buffer output_, input_;
  NormWeights weights_;
  std::optional<Buffer> residual_;
};

// Normalizes each group of columns, and multiplies by the SiLU of a gate.
class GatedNorm final : public Op {
 public:
  GatedNorm(OpContext& context, Buffer output, Buffer input, Buffer gates, int start, std::span<const float> weight,
            int width, int group, float epsilon, bool gates_first)
      : cpu_(context.cpu),
        output_(output),
        input_(input),
        gates_(gates),
        weights_(norm_weights(weight, {}, width, epsilon, NormKind::rms)),
        start_(start),
        group_(group),
        gates_first_(gates_first) {
    require(width > 0 && group > 0 && group % kStrip == 0 && width % group == 0 && output.holds(width) &&
                input.holds(width) && start >= 0 && gates.holds(start + width),
            "gated norm: wrong width");
  }

  void run(const Step& step) override {
    for_each_row(cpu_, output_.rows_in(step), [&](int row) {
      for (int c = 0; c < weights_.width; c += group_) {
        const NormWeights own{weights_.weight + c, nullptr, group_, weights_.epsilon, weights_.kind};
        cpu_.kernels.gated_norm(own, gates_first_, input_.row(row) + c, gates_.row(row) + start_ + c,
                                output_.row(row) + c);
      }
    });
  }

 private:
  CPUContext& cpu_;
  Buffer output_, input_, gates_;
  NormWeights weights_;
  int start_, group_;
  bool gates_first_;
};

}  // namespace fleetwing
