// NEON with the dot product of Armv8.2: Apple silicon, Graviton 2, Jetson Orin, Raspberry Pi 5.
#pragma once

#define FLEETWING_LANES 4
#include "vectors.h"

constexpr int kRegisters = 32;
constexpr bool kPairsBeatFloats = false;

FW_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
FW_INLINE Floats load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
FW_INLINE void store_halves(void* to, Floats value) { store(to, vcvt_f16_f32(value)); }

FW_INLINE Ints load_bytes(const void* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
}

FW_INLINE void store_bytes(void* to, Ints value) {
  const int16x4_t shorts = vmovn_s32(value);
  store(to, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

FW_INLINE Ints look_up(Ints table, Ints indices) { return (Ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices); }

FW_INLINE Ints add_pairs(Ints sum, Ints a, Ints b) {
  const int16x8_t first = (int16x8_t)a, second = (int16x8_t)b;
  const int32x4_t low = vmull_s16(vget_low_s16(first), vget_low_s16(second)), high = vmull_high_s16(first, second);
  return (Ints)((Words)sum + (Words)vpaddq_s32(low, high));
}

// sdot takes signed weights. Nibbles already pass as such; bytes lose their offset by a flipped bit.
template <int Bits>
struct Dot : WideDot<Bits == 4 ? 8 : 0> {
  static FW_INLINE Ints prepare(Ints stored) { return Bits == 4 ? stored : (Ints)((Words)stored ^ 0x80808080); }
  static FW_INLINE void add(Ints& sum, Ints weights, Ints activations) {
    sum = vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)activations);
  }
};
