// GGUF's quantized types. Each stores a row as superblocks of `kWeights` weights in `kBytes` bytes, and is described
// here by where a superblock keeps its codes and scales. A weight is `scale * (code - kMiddle) + shift`, with a scale
// and a shift for each run of `kRun` channels. kernels/run_linear.h multiplies them all.
//
// A panel holds the file's own bytes, transposed: each cell of a superblock, which is a 32-bit word or a short field,
// lies beside that of the other 31 outputs. In every type, the four bytes of a word belong to four consecutive
// channels, so a vector of words is a step for the dot product as soon as it is masked.
#pragma once

// One superblock of a panel, as the outputs from `output` on see it. Offsets are those within a file's superblock.
struct Superblock {
  const uint8_t* data;
  int output;

  FW_INLINE const uint8_t* cell(int offset, int size) const { return data + offset * kPanel + output * size; }
  FW_INLINE Words words(int offset) const { return load<Words>(cell(offset, 4)); }
  FW_INLINE Floats halves(int offset) const { return load_halves(cell(offset, 2)); }
  // `Bits` bits of each byte, from bit `from` on.
  template <int Bits>
  FW_INLINE Words bits(int offset, int from) const {
    return words(offset) >> from & ((1u << Bits) - 1) * 0x01010101;
  }
  // The byte of a word array that has this index, in the lowest place. Those above it are left there.
  FW_INLINE Words byte(int offset, int index) const { return words(offset + index / 4 * 4) >> index % 4 * 8; }
};

// What all types have unless they say otherwise. The short fields are `kShorts` cells of `kShortBytes` at `kShortsAt`.
struct TypeDefaults {
  static constexpr int kWeights = 32, kRun = 32, kShortsAt = 0, kShorts = 1, kShortBytes = 2;
  static constexpr bool kShifts = false;
  static constexpr bool kWide = false;  // Its codes fill a byte.
  static constexpr float kRowGain = 0;  // Unless it is 0, a panel ends with a scale for each output, times this.
  // Changes a transposed superblock's bits to a form that is quicker to read.
  static FW_INLINE void rearrange(uint8_t*, int) {}
};

FW_INLINE Scaling with_minimum(Floats scale, Floats minimum, int middle) {
  return {scale, fma(scale, splat(float(middle)), minimum)};
}

FW_INLINE Floats field(Words words, uint32_t mask, int offset = 0) { return to_floats((Ints)(words & mask) - offset); }

// Sixteen bytes with channels 0 to 15 in their low nibbles, and 16 to 31 in their high ones.
FW_INLINE Words split_nibbles(Superblock from, int offset, int step) {
  return from.bits<4>(offset + step % 4 * 4, step / 4 * 4);
}

template <const auto& Levels, int Middle>
FW_INLINE Words look_up_levels(Words indices) {
  static constexpr auto kTable = byte_table([](int i) { return Levels[i] + Middle; });
  return (Words)look_up(load<Ints>(&kTable), (Ints)indices);
}

// Q4_0, Q4_1, Q5_0 and Q5_1: an fp16 scale, perhaps an fp16 minimum, perhaps a word of fifth bits, and the nibbles.
template <int Bits, bool HasMinimum>
struct PlainType : TypeDefaults {
  static constexpr int kShorts = 1 + HasMinimum, kFifthsAt = 2 * kShorts, kNibblesAt = kFifthsAt + 4 * (Bits - 4);
  static constexpr int kBytes = kNibblesAt + 16, kMiddle = 1 << (Bits - 1);
  static constexpr bool kShifts = HasMinimum;

  static FW_INLINE Words codes(Superblock from, int, int step) {
    const Words low = split_nibbles(from, kNibblesAt, step);
    if constexpr (Bits == 4) return low;
    const Words fifths = from.words(kFifthsAt);
    return low | ((step < 4 ? fifths << (4 - step) : fifths >> (step - 4)) & 0x10101010);
  }
  static FW_INLINE Scaling scaling(Superblock from, int) {
    return HasMinimum ? with_minimum(from.halves(0), from.halves(2), kMiddle) : Scaling{from.halves(0)};
  }
  // The fifth bit of channel 4 * step + i moves to bit `step` of byte i.
  static FW_INLINE void rearrange(uint8_t* superblock, int output) {
    if constexpr (Bits == 4) return;
    const Words stored = Superblock{superblock, output}.words(kFifthsAt);
    Words moved{};
    FW_UNROLL for (int step = 0; step < 8; ++step) moved |= ((stored >> 4 * step & 15) * 0x204081 & 0x01010101) << step;
    store(superblock + kFifthsAt * kPanel + output * 4, moved);
  }
};

struct Q8_0 : TypeDefaults {
  static constexpr int kBytes = 34, kMiddle = kWideMiddle;
  static constexpr bool kWide = true;

  static FW_INLINE Words codes(Superblock from, int, int step) { return from.words(2 + 4 * step); }
  static FW_INLINE Scaling scaling(Superblock from, int) { return {from.halves(0)}; }
  static FW_INLINE void rearrange(uint8_t* superblock, int output) {
    for (int step = 0; step < 8; ++step) {
      const Words offset = codes({superblock, output}, 0, step) ^ kMiddle * 0x01010101u;
      store(superblock + (2 + 4 * step) * kPanel + output * 4, offset);
    }
  }
};

// Q4_K and Q5_K: two fp16 factors, 12 bytes with a 6-bit scale and minimum for each run, perhaps 32 bytes of fifth
// bits, and then 32 bytes for each two runs.
template <int Bits>
struct KType : TypeDefaults {
  static constexpr int kWeights = 256, kShorts = 2, kNibblesAt = 16 + 32 * (Bits - 4), kBytes = kNibblesAt + 128;
  static constexpr int kMiddle = 1 << (Bits - 1);
  static constexpr bool kShifts = true;

  static FW_INLINE Words codes(Superblock from, int run, int step) {
    const Words low = from.bits<4>(kNibblesAt + run / 2 * 32 + 4 * step, run % 2 * 4);
    return Bits == 4 ? low : low | from.bits<1>(16 + 4 * step, run) << 4;
  }
  static FW_INLINE Scaling scaling(Superblock from, int run) {
    Words scale = from.byte(4, run % 4), minimum = from.byte(8, run % 4);
    if (run >= 4) {
      const Words low = from.byte(12, run % 4);
      scale = (scale >> 2 & 48) | (low & 15), minimum = (minimum >> 2 & 48) | (low >> 4 & 15);
    }
    return with_minimum(from.halves(0) * field(scale, 63), -from.halves(2) * field(minimum, 63), kMiddle);
  }
};

// The K types with runs of 16. Two bits of each code lie in 32 bytes for each 128 channels.
template <int Bytes>
struct ShortRunType : TypeDefaults {
  static constexpr int kWeights = 256, kRun = 16, kBytes = Bytes, kShortsAt = Bytes - 2;

  static FW_INLINE int place(int run, int step) { return run % 2 * 16 + 4 * step; }  // among 32 channels
  static FW_INLINE Words crumbs(Superblock from, int offset, int run, int step) {
    return from.bits<2>(offset + run / 8 * 32 + place(run, step), run % 8 / 2 * 2);
  }
};

struct Q6_K : ShortRunType<210> {
  static constexpr int kMiddle = 32;

  static FW_INLINE Words codes(Superblock from, int run, int step) {
    const Words low = from.bits<4>(run / 8 * 64 + run % 4 * 16 + 4 * step, run % 8 / 4 * 4);
    return low | crumbs(from, 128, run, step) << 4;
  }
  static FW_INLINE Scaling scaling(Superblock from, int run) {
    return {from.halves(kShortsAt) * to_floats((Ints)(from.byte(192, run) << 24) >> 24)};
  }
};

struct Q3_K : ShortRunType<110> {
  static constexpr int kMiddle = 4;

  static FW_INLINE Words codes(Superblock from, int run, int step) {
    return crumbs(from, 32, run, step) | from.bits<1>(place(run, step), run / 2) << 2;
  }
  static FW_INLINE Scaling scaling(Superblock from, int run) {
    const Words low = from.byte(96, run % 8) >> run / 8 * 4 & 15, high = from.byte(104, run % 4) >> run / 4 * 2;
    return {from.halves(kShortsAt) * field(low | high << 4, 63, 32)};
  }
};

struct Q2_K : ShortRunType<84> {
  static constexpr int kShortsAt = 80, kShorts = 2, kMiddle = 2;
  static constexpr bool kShifts = true;

  static FW_INLINE Words codes(Superblock from, int run, int step) { return crumbs(from, 16, run, step); }
  static FW_INLINE Scaling scaling(Superblock from, int run) {
    const Words both = from.byte(0, run);
    return with_minimum(from.halves(80) * field(both, 15), -from.halves(82) * field(both >> 4, 15), kMiddle);
  }
};

// The types whose nibbles are indices into a table of levels.
struct IQ4_NL : TypeDefaults {
  static constexpr int kBytes = 18, kMiddle = kWideMiddle;
  static constexpr bool kWide = true;
  static constexpr int kLevels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

  static FW_INLINE Words codes(Superblock from, int, int step) {
    return look_up_levels<kLevels, kMiddle>(split_nibbles(from, 2, step));
  }
  static FW_INLINE Scaling scaling(Superblock from, int) { return {from.halves(0)}; }
};

struct IQ4_XS : IQ4_NL {
  static constexpr int kWeights = 256, kBytes = 136, kShorts = 2;

  static FW_INLINE Words codes(Superblock from, int run, int step) {
    return look_up_levels<kLevels, kMiddle>(split_nibbles(from, 8 + 16 * run, step));
  }
  static FW_INLINE Scaling scaling(Superblock from, int run) {
    const Words high = __builtin_convertvector(load<Halves>(from.cell(2, 2)), Words) >> 2 * run;
    return {from.halves(0) * field((from.words(4) >> 4 * run & 15) | high << 4, 63, 32)};
  }
};

// 4-bit floats, doubled to make them whole, under a power of two. Scales below 2^-126 count as 0.
struct MXFP4 : TypeDefaults {
  static constexpr int kBytes = 17, kShortBytes = 1, kMiddle = 16;
  static constexpr int kLevels[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

  static FW_INLINE Words codes(Superblock from, int, int step) {
    return look_up_levels<kLevels, kMiddle>(split_nibbles(from, 1, step));
  }
  static FW_INLINE Scaling scaling(Superblock from, int) {
    return {(Floats)(max((load_bytes(from.cell(0, 1)) & 255) - 1, Ints{}) << 23)};
  }
};
