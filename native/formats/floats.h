// Floating-point weights as the checkpoint has them, times fp32 activations. A group of a panel is:
//   f32, f16  [channel][output]
//   bf16      [channel][16] words, each a low output under the high one
// The `Columns` types of kernels/tile.h read and write one channel.
#pragma once

// The product, which is the inner loop of kernels/tile.h.
template <class Columns>
struct FloatProduct {
  static constexpr size_t kBytes = kGroup * Columns::kStepBytes;
  static constexpr int kTileRows = kFloatTileRows;
  using Input = Channels<kGroup>;

  static FW_INLINE void prepare(const float* row, const Matrix& matrix, int group, Input& input) {
    input = load<Input>(row + group * kGroup);
    if (matrix.input_scales) input.scale(matrix.input_scales + group * kGroup);
  }

  template <int Rows>
  static FW_INLINE void add_group(Pair (&sums)[Rows], const Input* inputs, const uint8_t* group, int lane,
                                  Prefetcher& prefetcher) {
    accumulate<kGroup>(sums, reinterpret_cast<const float*>(inputs), Columns{group}, lane, kGroup, prefetcher);
  }
};

// The transposition of rows into a panel, and the way back.
template <class Columns>
struct FloatPacking {
  static constexpr size_t kBytes = kGroup * Columns::kStepBytes;

  static void pack(const uint8_t* rows, int groups, const float*, float*, uint8_t* panel) {
    for (int group = 0; group < groups; ++group) {
      GroupOfWeights part;
      for (int output = 0; output < kPanel; ++output) {
        part.set_output(output, load<Channels<kGroup>>(rows + (output * groups + group) * kFloatRowBytes));
      }
      for (int c = 0; c < kGroup; ++c) {
        for (int lane = 0; lane < kHalf; lane += kLanes) {
          uint8_t* step = panel + group * kBytes + c * Columns::kStepBytes;
          Columns::put(step, lane, {part.lanes(c, lane), part.lanes(c, kHalf + lane)});
        }
      }
    }
  }

  static void copy_in_group(const uint8_t* source, int from, uint8_t* target, int to) {
    if (std::is_same_v<Columns, BF16Columns>) from = interleaved(from), to = interleaved(to);
    copy_cells<std::conditional_t<Columns::kStepBytes == 4 * kPanel, uint32_t, uint16_t>>(source, from, target, to,
                                                                                          kGroup);
  }

  static void unpack_row(const Matrix& matrix, int row, float* output) {
    const Columns columns{matrix.data + size_t(row / kPanel) * matrix.groups * kBytes};
    for (int c = 0; c < matrix.groups * kGroup; ++c) {
      const Pair pair = columns.at(c, row % kHalf / kLanes * kLanes);
      const Floats half = row % kPanel < kHalf ? pair.low : pair.high;  // GCC's sanitizer miscompiles a temporary
      output[c] = half[row % kLanes];
    }
  }
};

template <class Columns>
constexpr WeightFormat float_format(const char* name, const char* dtype) {
  using Product = FloatProduct<Columns>;
  using Packing = FloatPacking<Columns>;
  return {.name = name,
          .holds = dtype,
          .source_row_bytes = per_group<kFloatRowBytes>,
          .panel_bytes = per_group<Product::kBytes>,
          .pack = Packing::pack,
          .copy_row = copy_each_group<Product::kBytes, Packing::copy_in_group>,
          .unpack_row = Packing::unpack_row,
          .product = tiled_product<Product>(spin_floats)};
}
