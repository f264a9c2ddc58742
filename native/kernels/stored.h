// Products with the levels that a quantized checkpoint stores. Python packs them, since that only moves bytes.
#pragma once

// 8-bit floats times fp32 activations. Widening the codes is most of the work, so the scales are applied
// once, to a group's sums.
struct E4M3Product : FloatProduct<Format::e4m3, void> {
  static constexpr int kTileRows = kRegisters == 32 ? kFloatTileRows : 5;  // The widening needs registers too.
  using Codes = uint16_t __attribute__((vector_size(2 * kLanes)));
  using SignedCodes = int16_t __attribute__((vector_size(2 * kLanes)));

  // A code with a zero put in after its sign is the fp16 of 1/256 of its value. Subnormals stay subnormal
  // in fp16 alone, where the conversion takes them at full speed.
  static FW_INLINE Floats upper_bytes(Codes pairs) {
    const Codes halves = (Codes)((SignedCodes)pairs >> 1) & 0xbf80;
    return load_halves(&halves);
  }

  template <int Rows>
  static FW_INLINE void add_group(Pair (&sums)[Rows], const Input* inputs, const uint8_t* group, int lane,
                                  Prefetcher& prefetcher) {
    Pair parts[Rows] = {};
    for (int line = 0; line < kGroup; line += 2) {
      prefetcher.advance<1>();  // Asking for a line twice, as `accumulate` would, slows the stream.
      FW_UNROLL for (int channel = line; channel < line + 2; ++channel) {
        const Codes pairs = load<Codes>(group + channel * kPanel + lane * 2);
        const Floats low = upper_bytes(pairs << 8), high = upper_bytes(pairs);
        FW_UNROLL for (int row = 0; row < Rows; ++row) {
          const Floats input = splat(reinterpret_cast<const float*>(inputs + row)[channel]);
          parts[row] = {fma(input, low, parts[row].low), fma(input, high, parts[row].high)};
        }
      }
    }
    prefetcher.advance<2>();
    const Pair scales = F32Columns{group + kGroup * kPanel}.at(0, lane);
    FW_UNROLL for (int row = 0; row < Rows; ++row) {
      sums[row] = {fma(parts[row].low, scales.low, sums[row].low), fma(parts[row].high, scales.high, sums[row].high)};
    }
  }
};

// 4-bit levels, with a scale and a zero point for every `Run` channels, times 16-bit activations.
//
// The levels cannot be rotated, so 8-bit activations would be too coarse. Each activation is two 8-bit
// digits instead, which go through the integer dot product like two rows and share the unpacked weights.
template <Format F, int Run>
struct TwoDigitProduct {
  using Nibbles = IntegerProduct<Format::int4, 4>;
  static constexpr size_t kBytes = kGroupBytes[int(F)];
  static constexpr int kTileRows = Nibbles::kTileRows / 2, kWideRows = 0, kShortLeadRows = 0;
  static constexpr int kRuns = kGroup / Run;
  static constexpr float kBase = 254;  // so that neither digit is ever -128

  struct Input {
    int8_t digits[2][kGroup];
    struct {
      int32_t corrections[2];
      float step, sum;  // the sum is in steps
    } runs[kRuns];
  };

  static FW_INLINE void prepare(const float* row, const Matrix& matrix, int group, Input& input) {
    const float* values = row + group * kGroup;
    float gathered[kGroup];
    if (matrix.input_order) {
      for (int c = 0; c < kGroup; ++c) gathered[c] = row[matrix.input_order[group * kGroup + c]];
      values = gathered;
    }
    for (int run = 0; run < kRuns; ++run) {
      const auto channels = load<Channels<Run>>(values + run * Run);
      const float largest = max(1e-30f, channels.largest_magnitude()), inverse = 127 / largest;
      Floats sums[2] = {};
      FW_UNROLL for (int i = 0; i < channels.kVectors; ++i) {
        const Floats exact = channels.parts[i] * inverse;
        const Floats digits[2] = {round(exact), round((exact - round(exact)) * kBase)};
        FW_UNROLL for (int digit = 0; digit < 2; ++digit) {
          store_bytes(input.digits[digit] + run * Run + i * kLanes, round_to_ints(digits[digit]));
          sums[digit] += digits[digit];
        }
      }
      input.runs[run] = {{Nibbles::correction(to_levels(sums[0])), Nibbles::correction(to_levels(sums[1]))},
                         largest * (1 / (127 * kBase)),
                         sum_lanes(sums[0] * kBase + sums[1])};
    }
  }

  // A NaN reaches the output through the run's sum. As an integer it only has to be harmless.
  static FW_INLINE Ints to_levels(Floats sums) { return round_to_ints(sums) << 16 >> 16; }

  template <int Rows>
  static FW_INLINE void add_group(Pair (&sums)[Rows], const Input* inputs, const uint8_t* group, int lane,
                                  Prefetcher& prefetcher) {
    FW_UNROLL for (int run = 0; run < kRuns; ++run) {
      Ints low[2 * Rows], high[2 * Rows];
      FW_UNROLL for (int i = 0; i < 2 * Rows; ++i) low[i] = high[i] = splat(inputs[i / 2].runs[run].corrections[i % 2]);
      Nibbles::add_steps<Run / 4, 2 * Rows>(low, high, group + run * Run / 4 * Nibbles::kStepBytes, lane, prefetcher,
                                            [&](int i) { return inputs[i / 2].digits[i % 2] + run * Run; });
      prefetcher.advance<2>();
      const uint8_t* words = group + Nibbles::kSteps * Nibbles::kStepBytes + (run * kPanel + lane) * 4;
      const Scaling low_scaling(words), high_scaling(words + kHalf * 4);
      FW_UNROLL for (int row = 0; row < Rows; ++row) {
        const Floats step = splat(inputs[row].runs[run].step), sum = splat(inputs[row].runs[run].sum);
        sums[row].low = fma(low_scaling.apply(low[2 * row], low[2 * row + 1], sum), step, sums[row].low);
        sums[row].high = fma(high_scaling.apply(high[2 * row], high[2 * row + 1], sum), step, sums[row].high);
      }
    }
  }

  struct Scaling {
    Floats scale, shift;  // The dot product takes 8 for the zero point, and `shift` makes up the difference.

    FW_INLINE explicit Scaling(const uint8_t* words)
        : scale((Floats)(load<Ints>(words) & ~15)), shift(to_floats(8 - (load<Ints>(words) & 15))) {}

    // Joining the digits is exact: 64 * 8 * 127 * 255 < 2^24.
    FW_INLINE Floats apply(Ints first, Ints second, Floats sum) const {
      const Floats joined = fma(to_floats(Dot<4>::total(first)), splat(kBase), to_floats(Dot<4>::total(second)));
      return fma(shift, sum, joined) * scale;
    }
  };
};
