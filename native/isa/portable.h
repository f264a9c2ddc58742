// Whatever the compiler's baseline offers. It runs on any little-endian CPU.
#pragma once

#define FLEETWING_LANES 4
#include "vectors.h"

constexpr int kRegisters = 16;
constexpr bool kPairsBeatFloats = true;

using LaneBytes = int8_t __attribute__((vector_size(kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

FW_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

// Finite values only. The exponent biases differ by 112; subnormals are whole multiples of 2^-24.
FW_INLINE Floats load_halves(const void* from) {
  const Words half = __builtin_convertvector(load<Halves>(from), Words), size = half & 0x7fff;
  const Floats value = size < 0x400 ? to_floats((Ints)size) * 0x1p-24f : (Floats)((size << 13) + (112 << 23));
  return (Floats)((Words)value | (half & 0x8000) << 16);
}

// Rounds to nearest even. Adding 0.5 leaves a subnormal's multiple of 2^-24 in the low bits.
FW_INLINE void store_halves(void* to, Floats value) {
  const Words size = (Words)value & 0x7fffffff;
  const Words subnormal = (Words)((Floats)size + 0.5f) - (126 << 23);
  const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words half = (size < 113 << 23 ? subnormal : normal) | ((Words)value >> 16 & 0x8000);
  store(to, __builtin_convertvector(half, Halves));
}

FW_INLINE Ints load_bytes(const void* from) { return __builtin_convertvector(load<LaneBytes>(from), Ints); }
FW_INLINE void store_bytes(void* to, Ints value) { store(to, __builtin_convertvector(value, LaneBytes)); }

[[maybe_unused]] __attribute__((noinline)) Ints look_up_bytewise(Ints table, Ints indices) {
  uint8_t entries[16], found[16];
  store(entries, table), store(found, indices);
  for (uint8_t& each : found) each = entries[each];
  return load<Ints>(found);
}

#if defined(__aarch64__)
FW_INLINE Ints look_up(Ints table, Ints indices) { return (Ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices); }
#elif defined(__x86_64__)
// The byte shuffle came just after the baseline, and is many times faster.
const bool kHasShuffle = [] {
  uint32_t eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_SSSE3;
}();

FW_INLINE Ints look_up(Ints table, Ints indices) {
  if (__builtin_expect(!kHasShuffle, 0)) return look_up_bytewise(table, indices);
  asm volatile("pshufb %1, %0" : "+x"(table) : "x"(indices));
  return table;
}
#else
FW_INLINE Ints look_up(Ints table, Ints indices) { return look_up_bytewise(table, indices); }
#endif

FW_INLINE Ints add_pairs(Ints sum, Ints a, Ints b) {
#ifdef __x86_64__
  return (Ints)_mm_add_epi32((__m128i)sum, _mm_madd_epi16((__m128i)a, (__m128i)b));
#else
  const auto lower = [](Ints pairs) { return (Ints)((Words)pairs << 16) >> 16; };
  return (Ints)((Words)sum + (Words)(lower(a) * lower(b)) + (Words)((a >> 16) * (b >> 16)));
#endif
}

// A stored weight times an activation fits 16 bits, which every baseline can multiply in vectors.
template <int Bits>
struct Dot : WideDot<1 << (Bits - 1)> {
  static FW_INLINE Ints widen_pairs(Shorts pairs) { return ((Ints)((Words)pairs << 16) >> 16) + ((Ints)pairs >> 16); }
  static FW_INLINE void add(Ints& sum, Ints weights, Ints activations) {
    const Shorts even = (Shorts)((UnsignedShorts)weights & 0xff), odd = (Shorts)((UnsignedShorts)weights >> 8);
    const Shorts even_inputs = (Shorts)((UnsignedShorts)activations << 8) >> 8, odd_inputs = (Shorts)activations >> 8;
#ifdef __x86_64__
    sum = add_pairs(add_pairs(sum, (Ints)even, (Ints)even_inputs), (Ints)odd, (Ints)odd_inputs);
#else
    sum += widen_pairs(even * even_inputs) + widen_pairs(odd * odd_inputs);
#endif
  }
};
