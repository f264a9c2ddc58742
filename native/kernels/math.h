// Lane arithmetic that every instruction set shares.
#pragma once

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504f;
constexpr float kLargestHalf = 65504.0f;

template <class T>
FW_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FW_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

FW_INLINE Floats abs(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }
FW_INLINE Floats clamp(Floats x, float low, float high) { return min(max(x, splat(low)), splat(high)); }

// Adding 1.5 * 2^23 leaves a small number's nearest integer in the low bits.
constexpr float kRounder = 12582912.0f;
FW_INLINE Floats round(Floats x) { return (x + kRounder) - kRounder; }
FW_INLINE Ints round_to_ints(Floats x) { return (Ints)((Words)(x + kRounder) - (Words)splat(kRounder)); }

// The value that survives being stored as fp16.
FW_INLINE Floats round_to_half(Floats x) {
  uint16_t halves[kLanes];
  store_halves(halves, clamp(x, -kLargestHalf, kLargestHalf));
  return load_halves(halves);
}

// An e4m3 code with a zero put in after its sign is the fp16 of 1/256 of its value, so these two work in that unit.
constexpr float kLargestE4M3 = 448.0f / 256;

// Widens the code in the upper byte of each pair. Subnormals stay subnormal in fp16 alone, where the conversion takes
// them at full speed.
FW_INLINE Floats widen_e4m3(Halves pairs) {
  using SignedHalves = int16_t __attribute__((vector_size(2 * kLanes)));
  const Halves halves = (Halves)((SignedHalves)pairs >> 1) & 0xbf80;
  return load_halves(&halves);
}

// Codes as signed bytes. It rounds to nearest even, and saturates. Adding 64 leaves a subnormal's multiple of 2^-17 in
// the low bits.
FW_INLINE Ints round_to_e4m3(Floats x) {
  const Ints bits = (Ints)clamp(x, -kLargestE4M3, kLargestE4M3), size = bits & 0x7fffffff;
  const Ints subnormal = (Ints)((Floats)size + 64.0f) - (133 << 23);
  const Ints normal = (size - (112 << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
  return (size < 113 << 23 ? subnormal : normal) | (bits >> 31 & -128);
}

template <int... Lane>
constexpr Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();
constexpr Ints kLaneNumbers = lane_numbers(kEachLane);

// Exchanges each lane with the one whose number differs in the bit `Distance`.
template <int Distance, int... Lane>
FW_INLINE Floats exchange(Floats x, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(x, Ints{(Lane ^ Distance)...});
#endif
}

template <int Distance = kLanes / 2>
FW_INLINE float sum_lanes(Floats x) {
  if constexpr (Distance == 0) return x[0];
  else return sum_lanes<Distance / 2>(x + exchange<Distance>(x, kEachLane));
}

template <int Distance = kLanes / 2>
FW_INLINE float max_lanes(Floats x) {
  if constexpr (Distance == 0) return x[0];
  else return max_lanes<Distance / 2>(max(x, exchange<Distance>(x, kEachLane)));
}

// 2^x within 2e-7, for x up to 127. Exactly 1 at 0, and exactly 0 below -100, which keeps masked
// positions out of sums and subnormals, which are slow, out of products.
// It takes several vectors a stage at a time, since one alone is a chain of instructions that all wait.
template <int Count>
FW_INLINE void exp2(Floats (&x)[Count]) {
  Floats shifted[Count], fraction[Count], power[Count];
  FW_UNROLL for (int i = 0; i < Count; ++i) {
    shifted[i] = x[i] + kRounder;
    fraction[i] = x[i] - (shifted[i] - kRounder);
    power[i] = splat(1.3264722e-3f);
  }
  for (float term : {9.6715129e-3f, 5.5507336e-2f, 2.4022242e-1f, 6.9314698e-1f, 1.0f}) {
    FW_UNROLL for (int i = 0; i < Count; ++i) power[i] = fma(power[i], fraction[i], splat(term));
    if constexpr (Count > 1) FW_UNROLL for (Floats& each : power) each = launder(each);
  }
  FW_UNROLL for (int i = 0; i < Count; ++i) {
    x[i] = x[i] < -100.0f ? Floats{} : power[i] * (Floats)(((Words)shifted[i] + 127) << 23);
  }
}

FW_INLINE Floats exp2(Floats x) {
  Floats one[] = {x};
  exp2(one);
  return one[0];
}

// x times the sigmoid of `by`.
FW_INLINE Floats gate(Floats x, Floats by) { return x / (1.0f + exp2(min(splat(100.0f), by * -kLog2E))); }

// Abramowitz and Stegun's formula 7.1.26 gives the normal distribution's tail within 1e-7.
FW_INLINE Floats gelu(Floats x) {
  const Floats t = 1.0f / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1.0f));
  Floats sum = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) sum = fma(sum, t, splat(term));
  const Floats tail = 0.5f * sum * t * exp2(x * x * (-0.5f * kLog2E));
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// Calls `body` with the function, so that the choice is made once for a whole loop.
template <class Body>
FW_INLINE void with_activation(Activation activation, const Body& body) {
  switch (activation) {
    case Activation::none:
      return body([](Floats x) { return x; });
    case Activation::silu:
      return body([](Floats x) { return gate(x, x); });
    case Activation::gelu:
      return body([](Floats x) { return gelu(x); });
    // (1 + tanh(u)) / 2 is the sigmoid of 2u, and 1.5957691 is 2 * sqrt(2 / pi).
    case Activation::gelu_tanh:
      return body([](Floats x) { return gate(x, x * fma(x * x, splat(0.044715f * 1.5957691f), splat(1.5957691f))); });
    case Activation::quick_gelu:
      return body([](Floats x) { return gate(x, x * 1.702f); });
    case Activation::relu:
      return body([](Floats x) { return max(Floats{}, x); });
    case Activation::relu2:
      return body([](Floats x) { return max(Floats{}, x) * max(Floats{}, x); });
    case Activation::sigmoid:
      return body([](Floats x) { return gate(splat(1.0f), x); });
  }
}

template <int Distance = 1>
FW_INLINE Floats butterflies(Floats x) {
  if constexpr (Distance == kLanes) {
    return x;
  } else {
    const Floats signs = (kLaneNumbers & Distance) != 0 ? splat(-1.0f) : splat(1.0f);
    return butterflies<Distance * 2>(fma(x, signs, exchange<Distance>(x, kEachLane)));
  }
}

// Without a dot product instruction, a lane holds two 16-bit sums: one over channels 0 and 1 of every four, and one
// over 2 and 3. They may wrap on the way, and are exact if they end in range.
struct NarrowSums {
  // Each lane's total over the lanes that go into the same sum.
  static FW_INLINE Floats gather(Floats x) {
    x += exchange<1>(x, kEachLane);
    return x + exchange<kLanes / 2>(x, kEachLane);
  }

  static FW_INLINE int32_t both(Floats terms) {
    const Floats sums = gather(terms);
    return int32_t(uint16_t(int32_t(sums[0])) | uint32_t(int32_t(sums[2])) << 16);
  }
};

// Where a sum starts that multiplies codes which are `Offset` too high, given each lane's total of activation levels.
// A NaN must reach the output in another way. As an integer it only has to be harmless.
template <int Offset>
FW_INLINE int32_t correction_for(Floats totals) {
  const Floats corrections = to_floats((round_to_ints(totals) << 16 >> 16) * -Offset);
  static_assert(!Dot<4>::kNarrow || kLanes == 8);
  if constexpr (Dot<4>::kNarrow) return NarrowSums::both(corrections);
  else return int32_t(sum_lanes(corrections));
}

// A run of channels held in registers.
template <int Width>
struct Channels {
  static constexpr int kVectors = Width / kLanes;
  Floats parts[kVectors];

  FW_INLINE void scale(const float* factors) {
    FW_UNROLL for (int i = 0; i < kVectors; ++i) parts[i] *= load<Floats>(factors + i * kLanes);
  }

  // The orthonormal Hadamard transform, which is its own inverse. It spreads an outlier over all the
  // channels, so that one scale serves them well, and it leaves dot products as they were.
  FW_INLINE void rotate() {
    FW_UNROLL for (Floats& part : parts) part = butterflies(part * (1 / __builtin_sqrtf(Width)));
    FW_UNROLL for (int distance = 1; distance < kVectors; distance *= 2) {
      FW_UNROLL for (int i = 0; i < kVectors; ++i) {
        if (i & distance) continue;
        const Floats a = parts[i], b = parts[i + distance];
        parts[i] = a + b;
        parts[i + distance] = a - b;
      }
    }
  }

  FW_INLINE float largest_magnitude() const {
    Floats largest = abs(parts[0]);
    FW_UNROLL for (int i = 1; i < kVectors; ++i) largest = max(largest, abs(parts[i]));
    return max_lanes(largest);
  }
};

// Calls `body.template operator()<count>()`, for a count from 1 to Most that is known only at run time.
template <int Most, class Body>
FW_INLINE void with_constant(int count, Body&& body) {
  if (count == Most) body.template operator()<Most>();
  else if constexpr (Most > 1) with_constant<Most - 1>(count, body);
}
