// The entries of the table of weight formats that i8mm replaces. Layouts and results are those of NEON.
#pragma once

// `smmla` multiplies two rows by two outputs over eight channels, so inputs and staged levels both lie in such pairs.
struct MatrixUnit : VectorUnit<MatrixUnit> {
  static constexpr int kFewRows = 8;  // Up to here, staging would cost what it saves.
  static constexpr bool kAlwaysStages = true;
  static constexpr int kCheapRows = 12;

  static constexpr int padded(int rows) { return rows + rows % 2; }
  static constexpr int place(int row, int channel) {
    return row / 2 * 2 * kGroup + channel / 8 * 16 + row % 2 * 8 + channel % 8;
  }

  // Two steps become [slice][low or high][4 outputs][8 channels], signed.
  template <class Levels>
  static FW_INLINE void stage(const uint8_t* weights, int step, uint8_t* target) {
    FW_UNROLL for (int lane = 0; lane < kHalf; lane += kLanes, target += 64) {
      const LevelPair first = Levels::read(weights, step, lane), second = Levels::read(weights, step + 1, lane);
      store(target, Dot<8>::prepare(vzip1q_s32(first.low, second.low)));
      store(target + 16, Dot<8>::prepare(vzip2q_s32(first.low, second.low)));
      store(target + 32, Dot<8>::prepare(vzip1q_s32(first.high, second.high)));
      store(target + 48, Dot<8>::prepare(vzip2q_s32(first.high, second.high)));
    }
  }

  template <int Rows>
  static __attribute__((noinline)) void add_slice(IntegerSums* sums, const uint8_t* inputs, int groups,
                                                  const uint8_t* levels, int lane, ChunkPrefetcher& shared) {
    constexpr int kPairs = padded(Rows) / 2;
    ChunkPrefetcher prefetcher = shared;
    Ints tile[kPairs][4] = {};  // each is [2 rows][2 outputs]
    levels += lane / kLanes * 64;
    for (int group = 0; group < groups; ++group, inputs += padded(Rows) * kGroup) {
      prefetcher.advance(kGroupSteps * Rows);
      FW_ROLLED for (int channel = 0; channel < kGroup; channel += 8, levels += 2 * Int8Levels::kStepBytes) {
        int8x16_t outputs[4];
        FW_UNROLL for (int i = 0; i < 4; ++i) outputs[i] = load<int8x16_t>(levels + 16 * i);
        FW_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
          const auto rows = launder(load<int8x16_t>(inputs + place(2 * pair, channel)));
          FW_UNROLL for (int i = 0; i < 4; ++i) tile[pair][i] = vmmlaq_s32(tile[pair][i], rows, outputs[i]);
        }
      }
    }
    FW_UNROLL for (int row = 0; row < Rows; ++row) {
      FW_UNROLL for (int half = 0; half < 2; ++half) {
        const auto first = (int64x2_t)tile[row / 2][2 * half], second = (int64x2_t)tile[row / 2][2 * half + 1];
        int32_t* const kept = sums[row].at + half * kHalf + lane;
        store(kept, load<Ints>(kept) + (Ints)(row % 2 ? vzip2q_s64(first, second) : vzip1q_s64(first, second)));
      }
    }
    shared = prefetcher;
  }

  static double spin(int rounds) {
    Ints sums[2 * kChains] = {};
    const auto operand = (int8x16_t)launder(Ints{});
    for (int round = 0; round < rounds; ++round) {
      FW_UNROLL for (Ints& sum : sums) sum = launder(vmmlaq_s32(sum, operand, operand));
    }
    return double(rounds) * std::size(sums) * 32;
  }
};

constexpr auto kOverrides = rotated_formats<MatrixUnit>();
