// The ways in which our integer formats store their levels. A step is four channels of a panel:
//   8 bits  [output][channel], offset by 128
//   4 bits  [16][channel] codes, a low output's under the high one's. A code is an index into the 16 rising levels
//   5 bits  the same, with an index into the 16 levels from 0 up. After every four steps come [16][channel] bytes
//           of signs, whose bit 2 * step + half is set for a negative level
// Below 8 bits, each level m from 0 up has the negative twin -m - 1, which differs from it in every bit. Rotated
// weights are normally distributed, so the levels are the whole numbers that come closest to Lloyd and Max's for that
// curve.
#pragma once

constexpr int kGroupSteps = kGroup / 4;

// One slice of a step as bytes that are offset by 128, whatever was stored.
struct LevelPair {
  Ints low, high;
};

// In each of these, `read` takes a run of whole fours of steps. `get` and `put` take one output's codes of one step.
struct Int8Levels {
  static constexpr int kStepBytes = 4 * kPanel, kGroupBytes = kGroupSteps * kStepBytes, kCodes = 256;

  static int level_of(int code) { return int8_t(code); }
  static FW_INLINE LevelPair read(const uint8_t* steps, int step, int lane) {
    const uint8_t* const from = steps + step * kStepBytes + lane * 4;
    return {load<Ints>(from), load<Ints>(from + 64)};
  }
  static FW_INLINE void write(uint8_t* steps, int step, int lane, LevelPair levels) {
    store(steps + step * kStepBytes + lane * 4, levels.low);
    store(steps + step * kStepBytes + lane * 4 + 64, levels.high);
  }
  static FW_INLINE uint32_t get(const uint8_t* panel, int step, int output) {
    return load<uint32_t>(panel + step * kStepBytes + output * 4) ^ 0x80808080;
  }
  static FW_INLINE void put(uint8_t* panel, int step, int output, uint32_t codes) {
    store(panel + step * kStepBytes + output * 4, codes ^ 0x80808080);
  }
};

// Sixteen bytes, once for each 128 bits of a vector.
template <class Entry>
constexpr auto byte_table(Entry entry) {
  std::array<uint8_t, 4 * kLanes> table{};
  for (int i = 0; i < 4 * kLanes; ++i) table[i] = uint8_t(entry(i % 16));
  return table;
}

FW_INLINE LevelPair look_up_nibbles(const std::array<uint8_t, 4 * kLanes>& table, const uint8_t* from) {
  const Ints both = load<Ints>(from), entries = load<Ints>(&table);
  return {look_up(entries, both & 0x0f0f0f0f), look_up(entries, (Ints)((Words)both >> 4) & 0x0f0f0f0f)};
}

struct Int4Levels {
  static constexpr int kGroupBytes = NibbleSection::kBytes, kCodes = 16;
  static constexpr int kUpperHalf[] = {1, 4, 7, 10, 14, 18, 23, 31};
  static constexpr float kDeviation = 11.45f;  // of the normal distribution that they fit best
  static constexpr auto kTable =
      byte_table([](int i) { return i < 8 ? 127 - kUpperHalf[7 - i] : 128 + kUpperHalf[i - 8]; });

  static int level_of(int code) { return kTable[code] - 128; }
  static FW_INLINE LevelPair read(const uint8_t* steps, int step, int lane) {
    return look_up_nibbles(kTable, steps + step * 64 + lane * 4);
  }
  static FW_INLINE Ints code(Ints index, Ints is_negative) { return is_negative ? 7 - index : 8 + index; }
  static constexpr auto get = NibbleSection::get;
  static constexpr auto put = NibbleSection::put;
};

struct Int5Levels {
  static constexpr int kSignsAt = 4 * 64, kQuadBytes = kSignsAt + 64, kGroupBytes = 4 * kQuadBytes, kCodes = 32;
  static constexpr int kUpperHalf[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 13, 15, 18, 22};
  static constexpr float kDeviation = 6.85f;
  static constexpr auto kTable = byte_table([](int i) { return 128 + kUpperHalf[i]; });

  static int level_of(int code) { return code < 16 ? kUpperHalf[code] : ~kUpperHalf[code - 16]; }
  static FW_INLINE LevelPair read(const uint8_t* steps, int step, int lane) {
    const uint8_t* const quad = steps + step / 4 * kQuadBytes + lane * 4;
    const LevelPair upper = look_up_nibbles(kTable, quad + step % 4 * 64);
    // Shifting the sign into place takes no register for a mask.
    const auto with_sign = [&](Ints levels, int half) {
      return levels ^ (Ints)((SignedBytes)(load<Words>(quad + kSignsAt) << (7 - bit(step, half))) < 0);
    };
    return {with_sign(upper.low, 0), with_sign(upper.high, 1)};
  }
  // Its fifth bit is set for a negative level.
  static FW_INLINE Ints code(Ints index, Ints is_negative) { return is_negative ? index + 16 : index; }
  static uint32_t get(const uint8_t* panel, int step, int output) {
    const uint8_t* const quad = panel + step / 4 * kQuadBytes;
    const uint32_t signs = load<uint32_t>(quad + kSignsAt + output % kHalf * 4) >> bit(step, output / kHalf);
    return NibbleSection::get(quad, step % 4, output) | (signs & 0x01010101) << 4;
  }
  static void put(uint8_t* panel, int step, int output, uint32_t codes) {
    uint8_t *const quad = panel + step / 4 * kQuadBytes, *const signs = quad + kSignsAt + output % kHalf * 4;
    const int shift = bit(step, output / kHalf);
    NibbleSection::put(quad, step % 4, output, codes & 0x0f0f0f0f);
    store(signs, (load<uint32_t>(signs) & ~(0x01010101u << shift)) | (codes >> 4 & 0x01010101) << shift);
  }

 private:
  static constexpr int bit(int step, int half) { return step % 4 * 2 + half; }
};
