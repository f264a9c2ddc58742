// The entries of the table of weight formats that plain AVX2 replaces.
#pragma once

// Vector registers without a dot product. A burst of `Steps` steps is summed as `NarrowSums`, and scales are widened
// until none of those can overflow.
template <int Steps>
struct NarrowUnit : VectorUnit<NarrowUnit<Steps>> {
  static constexpr int kBurstSteps = Steps, kBursts = kGroupSteps / Steps, kBurstVectors = 4 * Steps / kLanes;
  static constexpr int kInputBytes = kGroup + 4 * kBursts;  // the levels, and then where each burst's sums start
  // A sum is at most the product of its factors' lengths, and 181 * 181 < 2^15. Rounding 32 values adds less than 3
  // to a length. Levels of 4 or 5 bits are at most 32 in size, so 32 of them are never too long.
  static constexpr float kLongest = 178;

  static FW_INLINE float full_scale(const float* row, int groups, float largest, bool is_input) {
    Floats pairs{}, longest{};
    for (int start = 0; start < groups * kGroup; start += 4 * Steps) {
      Floats squares{};
      FW_UNROLL for (int i = 0; i < kBurstVectors; ++i) {
        const Floats share = load<Floats>(row + start + i * kLanes) * (1 / largest);  // so that no square overflows
        // A pair of products saturates rather than wraps, so its activations may add up to 128 at most.
        if (is_input) pairs = max(pairs, abs(share + exchange<1>(share, kEachLane)));
        squares = fma(share, share, squares);
      }
      longest = max(longest, NarrowSums::gather(squares));
    }
    return largest * max(max(1.0f, max_lanes(pairs)), __builtin_sqrtf(max_lanes(longest)) * (127 / kLongest));
  }

  static FW_INLINE Ints put_inputs(uint8_t* group, int row, const Ints (&levels)[kGroup / kLanes]) {
    uint8_t* const own = group + row * kInputBytes;
    FW_UNROLL for (int burst = 0; burst < kBursts; ++burst) {
      Ints sums{};
      FW_UNROLL for (int i = burst * kBurstVectors; i < (burst + 1) * kBurstVectors; i += 4) {
        const __m256i* const four = reinterpret_cast<const __m256i*>(levels + i);
        const __m256i mixed =
            _mm256_packs_epi16(_mm256_packs_epi32(four[0], four[1]), _mm256_packs_epi32(four[2], four[3]));
        store(own + i * kLanes, _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
        sums += levels[i] + levels[i + 1] + levels[i + 2] + levels[i + 3];
      }
      store(own + kGroup + 4 * burst, NarrowSums::both(to_floats(sums * -Dot<8>::kOffset)));
    }
    return Ints{};
  }

  template <class Levels, int Slices, int Rows>
  static FW_INLINE void add_burst(IntegerSums* sums, const uint8_t* inputs, int burst, const uint8_t* weights, int lane,
                                  const ReadPattern* pattern = nullptr) {
    Ints tile[Slices][Rows][2];
    for_each_sum(tile, lane, [&](Ints& sum, int row, int) {
      sum = splat(load<int32_t>(inputs + row * kInputBytes + kGroup + 4 * burst));
    });
    FW_UNROLL for (int step = 0; step < Steps; step += 4, weights += Levels::kGroupBytes / 4) {
      if (pattern) prefetch_ahead<Levels::kGroupBytes / 4>(weights, *pattern);
      add_steps<NarrowUnit, Levels, 4>(tile, inputs + (burst * Steps + step) * 4, weights, lane);
    }
    for_each_sum(tile, lane, [&](Ints sum, int row, int column) {
      store(sums[row].at + column, load<Ints>(sums[row].at + column) + Dot<8>::total(sum));
    });
  }

  template <class Levels, int Slices, int Rows>
  static FW_INLINE void add_bursts(IntegerSums* sums, InputTile<NarrowUnit> inputs, int first, int count,
                                   const uint8_t* weights, int lane, ReadPattern pattern) {
    constexpr int kBytes = Levels::kGroupBytes / kBursts;
    FW_ROLLED for (unsigned burst = first; burst < unsigned(first + count); ++burst, weights += kBytes) {
      add_burst<Levels, Slices, Rows>(sums, inputs.group(burst / kBursts), burst % kBursts, weights, lane,
                                      lane ? nullptr : &pattern);
    }
  }

  template <int Rows>
  static __attribute__((noinline)) void add_slice(IntegerSums* sums, const uint8_t* inputs, int groups,
                                                  const uint8_t* levels, int lane, ChunkPrefetcher& shared) {
    ChunkPrefetcher prefetcher = shared;
    for (int group = 0; group < groups; ++group, inputs += Rows * kInputBytes) {
      FW_ROLLED for (int burst = 0; burst < kBursts; ++burst, levels += Steps * Int8Levels::kStepBytes) {
        prefetcher.advance(Steps * Rows);
        add_burst<Int8Levels, 1, Rows>(sums, inputs, burst, levels, lane);
      }
    }
    shared = prefetcher;
  }
};

// Shorter bursts allow finer scales, which only 8-bit weights can use.
constexpr auto kOverrides = rotated_formats<NarrowUnit<8>, NarrowUnit<16>>();
