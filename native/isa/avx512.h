// AVX-512 with VNNI: Ice Lake and later Xeons, Zen 4 and later.
#pragma once

#define FLEETWING_LANES 16
#include "vectors.h"

constexpr int kRegisters = 32;
constexpr bool kPairsBeatFloats = true;

FW_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
FW_INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
FW_INLINE void store_halves(void* to, Floats value) { store(to, _mm512_cvtps_ph(value, 0)); }
FW_INLINE Ints load_bytes(const void* from) { return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from)); }
FW_INLINE void store_bytes(void* to, Ints value) { store(to, _mm512_cvtsepi32_epi8((__m512i)value)); }
FW_INLINE Ints look_up(Ints table, Ints indices) { return (Ints)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices); }
FW_INLINE Ints add_pairs(Ints sum, Ints a, Ints b) {
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

template <int Bits>
struct Dot : WideDot<1 << (Bits - 1)> {
  static FW_INLINE void add(Ints& sum, Ints weights, Ints activations) {
    sum = (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)activations);
  }
};
