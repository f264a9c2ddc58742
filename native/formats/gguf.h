// The entries for GGUF's quantized types, which gguf_types.h describes. A source row is a row of the file.
#pragma once

template <class Type>
struct GGUFPacking {
  static constexpr int kRuns = Type::kWeights / Type::kRun, kBytes = Type::kBytes * kPanel;

  static int superblocks(int groups) { return groups * kGroup / Type::kWeights; }
  static size_t row_bytes(int groups) { return size_t(superblocks(groups)) * Type::kBytes; }
  static size_t panel_bytes(int groups) { return row_bytes(groups) * kPanel; }

  static void pack(const uint8_t* rows, int groups, const float*, float*, uint8_t* panel) {
    const size_t stride = row_bytes(groups);
    for (int count = superblocks(groups); count > 0; --count, rows += Type::kBytes, panel += kBytes) {
      for (int output = 0; output < kPanel; ++output) {
        for_each_cell([&](int offset, auto size) {
          __builtin_memcpy(panel + offset * kPanel + output * size, rows + output * stride + offset, size);
        });
      }
      for (int output = 0; output < kPanel; output += kLanes) Type::rearrange(panel, output);
    }
  }

  static bool is_finite(const uint8_t* panel, int groups) {
    Ints is_bad{};
    for (int count = Type::kShortBytes == 2 ? superblocks(groups) : 0; count > 0; --count, panel += kBytes) {
      for (int output = 0; output < kPanel; output += kLanes) {
        FW_UNROLL for (int field = 0; field < 1 + Type::kShifts; ++field) {
          const auto halves = load<Halves>(Superblock{panel, output}.cell(Type::kShortsAt + 2 * field, 2));
          is_bad |= (__builtin_convertvector(halves, Ints) & 0x7c00) == 0x7c00;
        }
      }
    }
    return sum_lanes(to_floats(is_bad)) == 0;
  }

  static void copy_row(const uint8_t* source, int from, uint8_t* target, int to, int groups) {
    for (int count = superblocks(groups); count > 0; --count, source += kBytes, target += kBytes) {
      for_each_cell([&](int offset, auto size) {
        __builtin_memcpy(target + offset * kPanel + to * size, source + offset * kPanel + from * size, size);
      });
    }
  }

  static void unpack_row(const Matrix& matrix, int row, float* output) {
    const int lane = row % kLanes;
    Superblock from{matrix.data + row / kPanel * panel_bytes(matrix.groups), row % kPanel - lane};
    for (int count = superblocks(matrix.groups); count > 0; --count, from.data += kBytes) {
      FW_ROLLED for (int run = 0; run < kRuns; ++run) {
        const Scaling scaling = Type::scaling(from, run);
        uint32_t codes[Type::kRun / 4];
        FW_UNROLL for (int step = 0; step < Type::kRun / 4; ++step) {
          const Words all = Type::codes(from, run, step);
          codes[step] = all[lane] ^ (Type::kMiddle & 128) * 0x01010101u;
        }
        for (int i = 0; i < Type::kRun / 4; i += kLanes / 4, output += kLanes) {
          const Floats levels = to_floats(load_bytes(codes + i) - (Type::kMiddle & 127));
          store(output, levels * scaling.scale[lane] + scaling.shift[lane]);
        }
      }
    }
  }

 private:
  // Calls body(offset, size) for each cell of a superblock.
  template <class Body>
  static FW_INLINE void for_each_cell(const Body& body) {
    constexpr int kShortsEnd = Type::kShortsAt + Type::kShorts * Type::kShortBytes;
    constexpr std::integral_constant<int, 4> kWord;
    for (int offset = 0; offset < Type::kShortsAt; offset += 4) body(offset, kWord);
    for (int offset = Type::kShortsAt; offset < kShortsEnd; offset += Type::kShortBytes) {
      body(offset, std::integral_constant<int, Type::kShortBytes>());
    }
    for (int offset = kShortsEnd; offset < Type::kBytes; offset += 4) body(offset, kWord);
  }
};

template <class Type>
constexpr WeightFormat gguf_format(const char* name) {
  using Packing = GGUFPacking<Type>;
  return {.name = name,
          .holds = name,
          .column_multiple = Type::kWeights < kGroup ? kGroup : Type::kWeights,
          .source_row_bytes = Packing::row_bytes,
          .panel_bytes = Packing::panel_bytes,
          .pack = Packing::pack,
          .is_finite = Packing::is_finite,
          .copy_row = Packing::copy_row,
          .unpack_row = Packing::unpack_row,
          .product = run_product<Type, Superblock, 1>(),
          .fine_product = run_product<Type, Superblock, 2>()};
}
