// RMS norm, layer norm and the plain scale.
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

}  // namespace fleetwing
