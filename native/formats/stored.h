// The formats that hold a quantized checkpoint's own codes and scales exactly. A group of a panel is:
//   e4m3      [channel][16] byte pairs, a low output under the high one, then 32 fp32 scales times 256
//   e4m3_32   the same, with 32 scales for the first 32 channels and 32 for the others
//   uint4     a NibbleSection, then 32 words, each an fp32 scale with a zero point in its last 4 bits
//   uint4_32  the same, with 32 words for the first 32 channels and 32 for the others
// A checkpoint's fp32 scale of 4-bit levels loses those bits. That is a millionth, far below the activations' rounding.
#pragma once

// A source row of these formats: a byte of code for each column, an fp32 scale for each `Run` columns, and then a
// byte of zero point for each of those runs. In NVFP4 an fp32 global scale follows.
template <int Run>
struct StoredRow {
  static constexpr int kRuns = kGroup / Run;
  static constexpr size_t kBytes = kGroup + kRuns * (sizeof(float) + 1);  // for each group
  const uint8_t *codes, *scales, *zeros;

  StoredRow(const uint8_t* rows, int row, int groups)
      : codes(rows + row * groups * kBytes),
        scales(codes + groups * kGroup),
        zeros(scales + groups * kRuns * sizeof(float)) {}
};

// The product of 8-bit floats and fp32 activations. Widening the codes is most of the work, so the scales are applied
// once, to a run's sums.
template <int Run>
struct E4M3Product : FloatProduct<F32Columns> {
  static constexpr size_t kScalesAt = kGroup * kPanel, kBytes = kScalesAt + kGroup / Run * kPanel * sizeof(float);
  static constexpr int kTileRows = kRegisters == 32 ? kFloatTileRows : 5;  // The widening needs registers too.

  template <int Rows>
  static FW_INLINE void add_group(Pair (&sums)[Rows], const Input* inputs, const uint8_t* group, int lane,
                                  Prefetcher& prefetcher) {
    for (int run = 0; run < kGroup / Run; ++run) add_run(sums, inputs, group, run, lane, prefetcher);
  }

 private:
  template <int Rows>
  static FW_INLINE void add_run(Pair (&sums)[Rows], const Input* inputs, const uint8_t* group, int run, int lane,
                                Prefetcher& prefetcher) {
    Pair parts[Rows] = {};
    for (int line = run * Run; line < (run + 1) * Run; line += 2) {
      prefetcher.advance<1>();  // Asking for a line twice, as `accumulate` would, slows the stream.
      FW_UNROLL for (int channel = line; channel < line + 2; ++channel) {
        const Halves pairs = load<Halves>(group + channel * kPanel + lane * 2);
        const Floats low = widen_e4m3(pairs << 8), high = widen_e4m3(pairs);
        FW_UNROLL for (int row = 0; row < Rows; ++row) {
          const Floats input = splat(reinterpret_cast<const float*>(inputs + row)[channel]);
          parts[row] = {fma(input, low, parts[row].low), fma(input, high, parts[row].high)};
        }
      }
    }
    prefetcher.advance<2>();
    const Pair scales = F32Columns{group + kScalesAt}.at(run, lane);
    FW_UNROLL for (int row = 0; row < Rows; ++row) {
      sums[row] = {fma(parts[row].low, scales.low, sums[row].low), fma(parts[row].high, scales.high, sums[row].high)};
    }
  }
};

// The moves of e4m3 codes and scales into a panel.
template <int Run>
struct E4M3Packing {
  static constexpr int kRuns = kGroup / Run;
  static constexpr size_t kScalesAt = E4M3Product<Run>::kScalesAt;
  static constexpr float kGain = 256;  // The product reads a code as fp16, which makes it this much too small.

  static void pack(const uint8_t* rows, int groups, const float*, float*, uint8_t* panel) {
    for (int group = 0; group < groups; ++group, panel += E4M3Product<Run>::kBytes) {
      for (int output = 0; output < kPanel; ++output) {
        const StoredRow<Run> row(rows, output, groups);
        for (int c = 0; c < kGroup; ++c) panel[c * kPanel + interleaved(output)] = row.codes[group * kGroup + c];
        for (int run = 0; run < kRuns; ++run) {
          const float scale = load<float>(row.scales + (group * kRuns + run) * 4);
          store(panel + kScalesAt + (run * kPanel + output) * 4, scale * kGain);
        }
      }
    }
  }

  static void copy_in_group(const uint8_t* source, int from, uint8_t* target, int to) {
    copy_cells<uint8_t>(source, interleaved(from), target, interleaved(to), kGroup);
    copy_cells<uint32_t>(source + kScalesAt, from, target + kScalesAt, to, kRuns);
  }
};

template <int Run>
constexpr WeightFormat e4m3_format(const char* name) {
  using Product = E4M3Product<Run>;
  return {.name = name,
          .holds = "e4m3",
          .stored_run = Run,
          .source_row_bytes = per_group<StoredRow<Run>::kBytes>,
          .panel_bytes = per_group<Product::kBytes>,
          .pack = E4M3Packing<Run>::pack,
          .copy_row = copy_each_group<Product::kBytes, E4M3Packing<Run>::copy_in_group>,
          .product = tiled_product<Product>(spin_floats)};
}

// The product of 4-bit levels, with a scale and a zero point for every `Run` channels, and 16-bit activations.
//
// The levels cannot be rotated, so 8-bit activations would be too coarse. Each activation is two 8-bit
// digits instead, which go through the integer dot product like two rows and share the unpacked weights.
// `NarrowSums` end in range, since 32 * 8 * 127 < 2^15.
template <int Run>
struct TwoDigitProduct {
  static constexpr int kTileRows = kRegisters == 32 ? 4 : Dot<4>::kNarrow ? 3 : 2;
  static constexpr int kRuns = kGroup / Run;
  static constexpr size_t kBytes = NibbleSection::kBytes + kRuns * kPanel * 4;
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
      auto channels = load<Channels<Run>>(values + run * Run);
      if (matrix.input_scales) channels.scale(matrix.input_scales + group * kGroup + run * Run);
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
      input.runs[run] = {{correction_for<Dot<4>::kOffset>(sums[0]), correction_for<Dot<4>::kOffset>(sums[1])},
                         largest * (1 / (127 * kBase)),
                         sum_lanes(sums[0] * kBase + sums[1])};
    }
  }

  template <int Rows>
  static FW_INLINE void add_group(Pair (&sums)[Rows], const Input* inputs, const uint8_t* group, int lane,
                                  Prefetcher& prefetcher) {
    FW_UNROLL for (int run = 0; run < kRuns; ++run) {
      Ints low[2 * Rows], high[2 * Rows];
      FW_UNROLL for (int i = 0; i < 2 * Rows; ++i) low[i] = high[i] = splat(inputs[i / 2].runs[run].corrections[i % 2]);
      FW_UNROLL for (int step = run * Run / 4; step < (run + 1) * Run / 4; ++step) {
        prefetcher.advance<1>();
        const Ints both = load<Ints>(group + step * 64 + lane * 4);
        const Ints low_levels = both & 0x0f0f0f0f, high_levels = (both >> 4) & 0x0f0f0f0f;
        FW_UNROLL for (int i = 0; i < 2 * Rows; ++i) {
          const Ints four = splat(load<int32_t>(inputs[i / 2].digits[i % 2] + step * 4));
          add_both<Dot<4>>(low[i], high[i], low_levels, high_levels, four);
        }
      }
      prefetcher.advance<2>();
      const uint8_t* words = group + NibbleSection::kBytes + (run * kPanel + lane) * 4;
      const Scaling low_scaling(words), high_scaling(words + kHalf * 4);
      FW_UNROLL for (int row = 0; row < Rows; ++row) {
        const Floats step = splat(inputs[row].runs[run].step), sum = splat(inputs[row].runs[run].sum);
        sums[row].low = fma(low_scaling.apply(low[2 * row], low[2 * row + 1], sum), step, sums[row].low);
        sums[row].high = fma(high_scaling.apply(high[2 * row], high[2 * row + 1], sum), step, sums[row].high);
      }
    }
  }

  // The scales and zero points of some outputs, for one run.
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

// The moves of 4-bit levels, scales and zero points into a panel.
template <int Run>
struct Uint4Packing {
  static constexpr int kRuns = kGroup / Run;
  static constexpr size_t kWordsAt = NibbleSection::kBytes;

  static void pack(const uint8_t* rows, int groups, const float*, float*, uint8_t* panel) {
    for (int group = 0; group < groups; ++group, panel += TwoDigitProduct<Run>::kBytes) {
      for (int output = 0; output < kPanel; ++output) {
        const StoredRow<Run> row(rows, output, groups);
        for (int step = 0; step < NibbleSection::kSteps; ++step) {
          NibbleSection::put(panel, step, output, load<uint32_t>(row.codes + group * kGroup + step * 4));
        }
        for (int run = 0, index = group * kRuns; run < kRuns; ++run, ++index) {
          store(panel + kWordsAt + (run * kPanel + output) * 4,
                (load<uint32_t>(row.scales + index * 4) & ~15u) | row.zeros[index]);
        }
      }
    }
  }

  static void copy_in_group(const uint8_t* source, int from, uint8_t* target, int to) {
    NibbleSection::copy(source, from, target, to);
    copy_cells<uint32_t>(source + kWordsAt, from, target + kWordsAt, to, kRuns);
  }
};

inline double spin_two_digits(int rounds) { return spin_integers<4>(rounds) / 2; }

template <int Run>
constexpr WeightFormat uint4_format(const char* name) {
  using Product = TwoDigitProduct<Run>;
  return {.name = name,
          .holds = "uint4",
          .stored_run = Run,
          .takes_input_order = true,
          .source_row_bytes = per_group<StoredRow<Run>::kBytes>,
          .panel_bytes = per_group<Product::kBytes>,
          .pack = Uint4Packing<Run>::pack,
          .copy_row = copy_each_group<Product::kBytes, Uint4Packing<Run>::copy_in_group>,
          .product = tiled_product<Product>(spin_two_digits)};
}
