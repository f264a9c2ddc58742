// AVX2 with FMA and F16C, and with FLEETWING_AVXVNNI the dot product of Alder Lake and later.
#pragma once

#define FLEETWING_LANES 8
#include "vectors.h"

constexpr int kRegisters = 16;
constexpr bool kPairsBeatFloats = true;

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

FW_INLINE Ints look_up(Ints table, Ints indices) { return (Ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices); }

#ifdef FLEETWING_AVXVNNI

FW_INLINE Ints add_pairs(Ints sum, Ints a, Ints b) {
  return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
}

template <int Bits>
struct Dot : WideDot<1 << (Bits - 1)> {
  static FW_INLINE void add(Ints& sum, Ints weights, Ints activations) {
    sum = (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)activations);
  }
};

#else

#define FLEETWING_OVERRIDES "isa/avx2_formats.h"

FW_INLINE Ints add_pairs(Ints sum, Ints a, Ints b) {
  return launder((Ints)_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16((__m256i)a, (__m256i)b)));
}

// Two products and then their two additions, in place. Left to itself, GCC alternates them and copies each sum, which
// costs a Zen 3 up to a tenth of its speed. Sums that the assembly named directly would be kept in memory.
#define FW_ADD_BOTH(multiply, add)                                                                  \
  Ints first = low_sum, second = high_sum, product;                                                 \
  asm volatile(multiply " %3, %4, %2;" multiply " %3, %5, %3;" add " %2, %0, %0;" add " %3, %1, %1" \
               : "+x"(first), "+x"(second), "=&x"(product), "+&x"(factor)                           \
               : "x"(low), "x"(high));                                                              \
  low_sum = first, high_sum = second

// Widening every product would double the work, so many are summed in 16 bits; see NarrowSums.
template <int Bits>
struct Dot {
  static constexpr int kOffset = 1 << (Bits - 1);
  static constexpr bool kNarrow = true;
  static FW_INLINE Ints prepare(Ints stored) { return stored; }
  static FW_INLINE void add(Ints& sum, Ints weights, Ints activations) {
    sum = (Ints)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)weights, (__m256i)activations));
    sum = launder(sum);  // or the compiler reorders the additions, and runs out of registers
  }
  static FW_INLINE void add_both(Ints& low_sum, Ints& high_sum, Ints low, Ints high, Ints factor) {
    FW_ADD_BOTH("vpmaddubsw", "vpaddw");
  }
  static FW_INLINE void add_both_pairs(Ints& low_sum, Ints& high_sum, Ints low, Ints high, Ints factor) {
    FW_ADD_BOTH("vpmaddwd", "vpaddd");
  }
  // For signed weights of any size, in 32 bits. Their signs move to the activations, so that no pair saturates.
  static FW_INLINE void add_both_signed(Ints& low_sum, Ints& high_sum, Ints low, Ints high, Ints factor) {
    Ints first = low_sum, second = high_sum, product;
    asm volatile("vpsignb %4, %3, %2; vpsignb %5, %3, %3; vpmaddubsw %2, %6, %2; vpmaddubsw %3, %7, %3;"
                 "vpmaddwd %8, %2, %2; vpmaddwd %8, %3, %3; vpaddd %2, %0, %0; vpaddd %3, %1, %1"
                 : "+x"(first), "+x"(second), "=&x"(product), "+&x"(factor)
                 : "x"(low), "x"(high), "x"(_mm256_abs_epi8((__m256i)low)), "x"(_mm256_abs_epi8((__m256i)high)),
                   "x"(_mm256_set1_epi16(1)));
    low_sum = first, high_sum = second;
  }
  static FW_INLINE Ints total(Ints sum) { return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }
};

#endif
