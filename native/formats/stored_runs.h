// The formats that hold a quantized checkpoint's own codes and scales, and go through kernels/run_linear.h. They always
// take its fine product, since 8-bit activations would be too coarse to stay near the checkpoint's own results.
//
// A superblock is one group, and is [word][output] as in gguf_types.h. A source row is a `StoredRow`.
#pragma once

// 64 levels that are offset by 128, and an fp32 scale.
struct Sint8 : TypeDefaults {
  static constexpr int kWeights = kGroup, kRun = kGroup, kBytes = kGroup + 4, kMiddle = kWideMiddle;
  static constexpr bool kWide = true;

  static FW_INLINE Words codes(Superblock from, int, int step) {
    return from.words(4 * step) ^ (128 - kMiddle) * 0x01010101u;
  }
  static FW_INLINE Scaling scaling(Superblock from, int) { return {(Floats)from.words(kGroup)}; }

  static uint32_t word(const uint8_t* codes, const uint8_t* scales, int index) {
    return index < kGroup / 4 ? load<uint32_t>(codes + 4 * index) ^ 0x80808080 : load<uint32_t>(scales);
  }
};

// NVFP4: 4-bit floats, with an e4m3 scale for every 16. Each word has two steps, and the last has the four scales.
// The tensor's global scale is the row's scale.
struct NVFP4 : TypeDefaults {
  static constexpr int kWeights = kGroup, kRun = 16, kScalesAt = kGroup / 2, kBytes = kScalesAt + 4;
  static constexpr int kMiddle = MXFP4::kMiddle;
  static constexpr float kRowGain = 0.5f;                // The levels are doubled to make them whole.
  static constexpr uint32_t kRebias = (127 - 7) << 23;  // from e4m3's exponent to fp32's
  static constexpr float kLeastNormal = 1.0f / 64;

  static FW_INLINE Words codes(Superblock from, int run, int step) {
    return look_up_levels<MXFP4::kLevels, kMiddle>(from.bits<4>(8 * run + step / 2 * 4, step % 2 * 4));
  }
  // A subnormal code is first read as if it had a leading 1, which puts it halfway to the least normal one.
  static FW_INLINE Scaling scaling(Superblock from, int run) {
    const Floats normal = (Floats)(((from.words(kScalesAt) >> 8 * run & 127) << 20) + kRebias);
    return {(Floats)min((Ints)normal, (Ints)fma(normal, splat(2.0f), splat(-kLeastNormal)))};
  }

  static uint32_t word(const uint8_t* codes, const uint8_t* scales, int index) {
    if (4 * index < kScalesAt) return load<uint32_t>(codes + 8 * index) | load<uint32_t>(codes + 8 * index + 4) << 4;
    uint32_t four = 0;
    for (int run = 0; run < 4; ++run) {
      const float scale = load<float>(scales + 4 * run), normal = max(scale, (scale + kLeastNormal) / 2);
      four |= (load<uint32_t>(&normal) - kRebias) >> 20 << 8 * run;
    }
    return four;
  }
};

template <class Type>
struct StoredRunPacking {
  using Product = RunProduct<Type, Superblock>;
  static constexpr int kWords = Type::kBytes / 4;
  static constexpr bool kHasRowScales = Product::kHasRowScales;

  static size_t row_bytes(int groups) { return groups * StoredRow<Type::kRun>::kBytes + 4 * kHasRowScales; }

  static void pack(const uint8_t* rows, int groups, const float*, float*, uint8_t* panel) {
    for (int output = 0; output < kPanel; ++output, rows += row_bytes(groups)) {
      const StoredRow<Type::kRun> row(rows, 0, groups);
      uint8_t* cell = panel + 4 * output;
      for (int group = 0; group < groups; ++group) {
        for (int index = 0; index < kWords; ++index, cell += 4 * kPanel) {
          store(cell, Type::word(row.codes + group * kGroup, row.scales + group * row.kRuns * 4, index));
        }
      }
      if constexpr (kHasRowScales) store(cell, load<float>(rows + row_bytes(groups) - 4) * Type::kRowGain);
    }
  }

  static void copy_row(const uint8_t* source, int from, uint8_t* target, int to, int groups) {
    copy_cells<uint32_t>(source, from, target, to, groups * kWords + kHasRowScales);
  }

  // A band of rows may be twice as high as the fine product can take.
  static void multiply(const Matrix& given, Panels panels, const uint8_t* tiles, int first_row, int rows,
                       const Epilogue& epilogue) {
    constexpr int kMost = kMostBandRows / 2;
    static_assert(kMostBandRows % Product::kTileRows == 0);
    Matrix matrix = given;
    matrix.is_fine = true;
    for (int row = 0; row < rows; row += kMost, tiles += kMost * Product::template input_bytes<2>(matrix.groups)) {
      Product::multiply(matrix, panels, tiles, first_row + row, min(kMost, rows - row), epilogue);
    }
  }
};

template <class Type>
constexpr WeightFormat stored_run_format(const char* name) {
  using Packing = StoredRunPacking<Type>;
  WeightFormat format{.name = name,
                      .holds = name,
                      .stored_run = Type::kRun,
                      .source_row_bytes = Packing::row_bytes,
                      .panel_bytes = Packing::Product::panel_bytes,
                      .pack = Packing::pack,
                      .copy_row = Packing::copy_row,
                      .product = run_product<Type, Superblock, 2>()};
  format.product.multiply = Packing::multiply;
  format.product.cheap_rows = (format.product.cheap_rows + 1) / 2;
  format.product.spin = [](int rounds) { return spin_integers<8>(rounds) / 2; };
  return format;
}
