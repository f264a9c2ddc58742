// Vector types of FLEETWING_LANES lanes. Arithmetic and comparisons come from the compiler, so an
// instruction set adds only what the compiler cannot spell. It is included inside that set's namespace.
#pragma once

#define FW_INLINE inline __attribute__((always_inline))
#define FW_UNROLL _Pragma("GCC unroll 32")
#define FW_ROLLED _Pragma("GCC unroll 1")

constexpr int kLanes = FLEETWING_LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using SignedBytes = int8_t __attribute__((vector_size(4 * kLanes)));

template <class T>
FW_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
FW_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Subtracting zero is the one way to broadcast that is exact for -0, so it compiles to nothing more.
FW_INLINE Floats splat(float value) { return value - Floats{}; }
FW_INLINE Ints splat(int32_t value) { return value - Ints{}; }
FW_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

// Makes the compiler keep a vector, and forget what it holds.
template <class Vector>
FW_INLINE Vector launder(Vector value) {
#if defined(FLEETWING_EMULATED) || !(defined(__x86_64__) || defined(__aarch64__))
  asm volatile("" : "+m"(value));
#elif defined(__x86_64__)
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+w"(value));
#endif
  return value;
}

// Each set defines these:
//   look_up(table, indices)  for each byte, the one that it names among the 16 that the table repeats
//   add_pairs(sum, a, b)     `sum`, plus in each lane the products of the two 16-bit halves of `a` and of `b`. It wraps
//   kPairsBeatFloats         whether that is faster than widening fp16 and two `fma`
//
// Each also defines Dot<8> and Dot<4>, which sum the products of four stored weights in each lane
// with four broadcast activations. Where the instruction multiplies weights as stored, `kOffset` says
// by how much they are too high, and the caller starts the sum at the correction.
// This is all that a set with a native dot product needs to add `add` to.
template <int Offset>
struct WideDot {
  static constexpr int kOffset = Offset;
  static constexpr bool kNarrow = false;
  static FW_INLINE Ints prepare(Ints stored) { return stored; }
  static FW_INLINE Ints total(Ints sum) { return sum; }
};
