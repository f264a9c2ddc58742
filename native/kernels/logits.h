// The sampler's passes over a row of logits, which is padded to whole groups.
#pragma once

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

void totals_from(const float* logits, const float* weights, const float* maxima, int groups, const float* limits,
                 double* totals) {
  constexpr int kRun = 16;  // groups; no float adds up more than a few hundred terms
  for (int limit = 0; limit < kLimits; ++limit) totals[limit] = 0;
  for (int first = 0; first < groups; first += kRun) {
    Floats sums[kLimits] = {};
    for (int group = first; group < min(first + kRun, groups); ++group) {
      if (maxima[group] < limits[0]) continue;
      for (int at = group * kGroup; at < (group + 1) * kGroup; at += kLanes) {
        const Floats logit = load<Floats>(logits + at), weight = load<Floats>(weights + at);
        FW_UNROLL for (int i = 0; i < kLimits; ++i) sums[i] = logit >= limits[i] ? sums[i] + weight : sums[i];
      }
    }
    FW_UNROLL for (int limit = 0; limit < kLimits; ++limit) totals[limit] += sum_lanes(sums[limit]);
  }
}

template <int Distance = kLanes / 2>
FW_INLINE uint32_t or_lanes(Ints x) {
  if constexpr (Distance == 0) return x[0];
  else return or_lanes<Distance / 2>(x | (Ints)exchange<Distance>((Floats)x, kEachLane));
}

FW_INLINE Ints lane_bits(int first) { return (Ints)((Words)splat(1) << (Words)(kLaneNumbers + first)); }

uint64_t within(const float* group, float lowest, float beyond) {
  uint64_t found = 0;
  FW_UNROLL for (int word = 0; word < kGroup; word += 32) {
    Ints bits{};
    FW_UNROLL for (int i = 0; i < 32; i += kLanes) {
      const Floats logits = load<Floats>(group + word + i);
      bits |= (logits >= lowest ? logits : splat(kInfinity)) < beyond ? lane_bits(i) : Ints{};
    }
    found |= uint64_t(or_lanes(bits)) << word;
  }
  return found;
}

void mask(const int32_t* words, int count, float forbidden, float* logits) {
  for (int word = 0; word < count; ++word, logits += 32) {
    FW_UNROLL for (int i = 0; i < 32; i += kLanes) {
      const Ints bits = splat(words[word]) & lane_bits(i);
      store(logits + i, bits != 0 ? load<Floats>(logits + i) : splat(forbidden));
    }
  }
}
