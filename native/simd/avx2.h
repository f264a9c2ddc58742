// AVX2 with FMA and F16C, and with FLEETWING_AVXVNNI the dot product of Alder Lake and later.
#pragma once

#define FLEETWING_LANES 8
#include "vectors.h"

constexpr int kRegisters = 16;

FW_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FW_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
FW_INLINE void store_halves(void* to, Floats value) { store(to, _mm256_cvtps_ph(value, 0)); }

FW_INLINE Ints load_bytes(const void* from) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
}

FW_INLINE void store_bytes(void* to, Ints value) {
  const __m256i wide = (__m256i)value;
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  store<int64_t>(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

#ifdef FLEETWING_AVXVNNI

template <int Bits>
struct Dot : WideDot<1 << (Bits - 1)> {
  static FW_INLINE void add(Ints& sum, Ints weights, Ints activations) {
    sum = (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)activations);
  }
};

#else

FW_INLINE Ints widen_pairs(__m256i shorts) { return (Ints)_mm256_madd_epi16(shorts, _mm256_set1_epi16(1)); }

template <int Bits>
struct Dot;

// Two offset weights times two activations can pass 32767, where maddubs saturates. Magnitudes cannot
// (2 * 128 * 127), so the weight's sign moves to the activation, which is never -128.
template <>
struct Dot<8> : WideDot<0> {
  struct Weights {
    __m256i sign, magnitude;
  };
  static FW_INLINE Weights prepare(Ints stored) {
    const __m256i weights = (__m256i)((Words)stored ^ 0x80808080);
    return {weights, _mm256_abs_epi8(weights)};
  }
  static FW_INLINE void add(Ints& sum, Weights weights, Ints activations) {
    sum += widen_pairs(_mm256_maddubs_epi16(weights.magnitude, _mm256_sign_epi8((__m256i)activations, weights.sign)));
  }
};

// Eight steps of at most 2 * 15 * 127 fit 16 bits, so sums are widened only when they settle.
template <>
struct Dot<4> : WideDot<8> {
  struct Sum {
    Ints wide;
    __m256i narrow;
  };
  static FW_INLINE Sum start(int32_t correction) { return {splat(correction), _mm256_setzero_si256()}; }
  static FW_INLINE void add(Sum& sum, Ints weights, Ints activations) {
    sum.narrow = _mm256_add_epi16(sum.narrow, _mm256_maddubs_epi16((__m256i)weights, (__m256i)activations));
  }
  static FW_INLINE void settle(Sum& sum) { sum = {sum.wide + widen_pairs(sum.narrow), _mm256_setzero_si256()}; }
  static FW_INLINE Ints total(Sum sum) { return sum.wide; }
};

#endif
