// AMX, AVX-512 and AVX-VNNI intrinsics for a CPU that has only AVX2. Add a header here when a kernel needs one.
#pragma once

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#ifdef __AVX2__
#include <simde/x86/avx512/cvt.h>
#include <simde/x86/avx512/cvts.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>

#include "emulated_tiles.h"

// SIMDe 0.7 lacks the rest. Each is its AVX2 twin, applied to both halves.
namespace {

template <class Half, class Whole>
inline Half half_of(const Whole& whole, int index) {
  Half half;
  __builtin_memcpy(&half, reinterpret_cast<const char*>(&whole) + index * sizeof half, sizeof half);
  return half;
}

template <class Whole, class Half>
inline Whole joined(Half low, Half high) {
  const Half halves[] = {low, high};
  Whole whole;
  __builtin_memcpy(&whole, halves, sizeof whole);
  return whole;
}

inline __m512 emulated_cvtph_ps(__m256i x) {
  return joined<__m512>(_mm256_cvtph_ps(half_of<__m128i>(x, 0)), _mm256_cvtph_ps(half_of<__m128i>(x, 1)));
}

template <int Rounding>
inline __m256i emulated_cvtps_ph(__m512 x) {
  const __m256 low = half_of<__m256>(x, 0), high = half_of<__m256>(x, 1);
  return joined<__m256i>(_mm256_cvtps_ph(low, Rounding), _mm256_cvtps_ph(high, Rounding));
}

inline __m512i emulated_cvtepi8_epi32(__m128i x) {
  return joined<__m512i>(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_unpackhi_epi64(x, x)));
}

inline __m256i emulated_dpwssd(__m256i sum, __m256i a, __m256i b) {
  return _mm256_add_epi32(sum, _mm256_madd_epi16(a, b));
}

template <class Function, class... Vectors>
inline __m512i on_both_halves(Function function, Vectors... vectors) {
  return joined<__m512i>(function(half_of<__m256i>(vectors, 0)...), function(half_of<__m256i>(vectors, 1)...));
}

inline __m256i emulated_shuffle_epi8(__m256i table, __m256i indices) { return _mm256_shuffle_epi8(table, indices); }

}  // namespace

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepi8_epi32
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#undef _mm512_dpwssd_epi32
#undef _mm512_shuffle_epi8
#define _mm256_dpwssd_avx_epi32 emulated_dpwssd
#define _mm512_dpwssd_epi32(...) on_both_halves(emulated_dpwssd, __VA_ARGS__)
#define _mm512_shuffle_epi8(...) on_both_halves(emulated_shuffle_epi8, __VA_ARGS__)
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtps_ph(x, rounding) emulated_cvtps_ph<rounding>(x)
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#endif
