// Kernels that work along one row. Rows are padded to whole groups.
#pragma once

// The mean over a row of `term`'s results, which it adds to the sums it is given.
template <class Term>
FW_INLINE float row_mean(int width, const Term& term) {
  Channels<kGroup> sums = {};
  for (int start = 0; start < width; start += kGroup) {
    FW_UNROLL for (int i = 0; i < sums.kVectors; ++i) sums.parts[i] = term(start + i * kLanes, sums.parts[i]);
  }
  Floats sum{};
  for (Floats part : sums.parts) sum += part;
  return sum_lanes(sum) / width;
}

void norm(const NormWeights& weights, const float* input, const float* residual, float* output) {
  const int width = weights.width;
  const auto at = [&](int c) { return load<Floats>(input + c); };
  float mean = 0, scale = 1;
  if (weights.kind == NormKind::layer) mean = row_mean(width, [&](int c, Floats sum) { return sum + at(c); });
  if (weights.kind != NormKind::scale) {
    const auto square = [&](int c, Floats sum) {
      const Floats x = c + kLaneNumbers < width ? at(c) - mean : Floats{};
      return fma(x, x, sum);
    };
    scale = 1 / __builtin_sqrtf(row_mean(width, square) + weights.epsilon);
  }
  for (int c = 0; c < width; c += kLanes) {
    Floats y = (at(c) - mean) * scale * load<Floats>(weights.weight + c);
    if (weights.bias) y += load<Floats>(weights.bias + c);
    if (residual) y += load<Floats>(residual + c);
    store(output + c, y);
  }
}

void gate_row(Activation activation, const float* gates, bool one_gate, const float* input, int width, float* output) {
  with_activation(activation, [&](auto activate) {
    for (int c = 0; c < width; c += kLanes) {
      store(output + c, activate(one_gate ? splat(*gates) : load<Floats>(gates + c)) * load<Floats>(input + c));
    }
  });
}

void mix_rows(const float* const* rows, const float* weights, int count, const float* residual, int width,
              float* output) {
  for (int c = 0; c < width; c += kGroup) {
    Channels<kGroup> sums = {};
    for (int row = 0; row < count; ++row) {
      FW_UNROLL for (int i = 0; i < sums.kVectors; ++i) {
        sums.parts[i] = fma(load<Floats>(rows[row] + c + i * kLanes), splat(weights[row]), sums.parts[i]);
      }
    }
    FW_UNROLL for (int i = 0; i < sums.kVectors; ++i) {
      const int at = c + i * kLanes;
      store(output + at, residual ? sums.parts[i] + load<Floats>(residual + at) : sums.parts[i]);
    }
  }
}
