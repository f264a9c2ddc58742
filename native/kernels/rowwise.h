// Kernels that work along one row. Rows are padded to whole groups.
#pragma once

void norm(const float* input, const float* weight, int width, float epsilon, float* output) {
  Channels<kGroup> squares = {};
  for (int start = 0; start < width; start += kGroup) {
    FW_UNROLL for (int i = 0; i < squares.kVectors; ++i) {
      const Floats x = load<Floats>(input + start + i * kLanes);
      squares.parts[i] = fma(x, x, squares.parts[i]);
    }
  }
  Floats sum{};
  for (Floats part : squares.parts) sum += part;
  const float scale = 1 / __builtin_sqrtf(sum_lanes(sum) / width + epsilon);
  for (int c = 0; c < width; c += kLanes) store(output + c, load<Floats>(input + c) * scale * load<Floats>(weight + c));
}

FW_INLINE Floats load_logits(const float* logits, int start, int count) {
  const Floats values = load<Floats>(logits + start);
  if (start + kLanes <= count) return values;
  return start + kLaneNumbers < count ? values : splat(-__FLT_MAX__);
}

bool group_maxima(const float* logits, int count, float* maxima) {
  Floats poison{};  // x - x is 0 unless x is NaN or infinite
  for (int start = 0; start < count; start += kGroup) {
    Floats tops = splat(-kInfinity), zeros{};
    FW_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      const Floats values = load_logits(logits, start + i, count);
      tops = max(tops, values);
      zeros += values - values;
    }
    poison += zeros;
    *maxima++ = max_lanes(tops);
  }
  return sum_lanes(poison) == 0;
}

void exp_sums(const float* logits, int count, float top, float scale, float* weights, float* sums) {
  for (int start = 0; start < count; start += kGroup) {
    Floats sum{};
    FW_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      const Floats weight = exp2((load_logits(logits, start + i, count) - top) * (scale * kLog2E));
      if (weights) store(weights + start + i, weight);
      sum += weight;
    }
    *sums++ = sum_lanes(sum);
  }
}

void sums_from(const float* logits, const float* weights, const float* maxima, int groups, float lowest, float* sums) {
  for (int group = 0; group < groups; ++group) {
    sums[group] = 0;
    if (maxima[group] < lowest) continue;
    Floats sum{};
    FW_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      const int at = group * kGroup + i;
      sum += load<Floats>(logits + at) >= lowest ? load<Floats>(weights + at) : Floats{};
    }
    sums[group] = sum_lanes(sum);
  }
}
