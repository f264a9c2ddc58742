// Our own int8 and int4: weights and activations are balanced, rotated a group at a time, and rounded to integers
// with a scale for each group. docs/architecture.md gives the reasons. A group of a panel is:
//   int8  [4 channels][output][channel], offset by 128, then 32 fp16 scales
//   int4  a NibbleSection, offset by 8, then 32 fp16 scales
#pragma once

// Without a dot product instruction, a lane holds two 16-bit sums for a whole group: one over channels 0
// and 1 of every four, and one over 2 and 3. They may wrap on the way, and are exact if they end in range.
// At 4 bits they do: 32 * 8 * 127 < 2^15. At 8 bits the instruction set must limit the range of the levels.
struct NarrowSums {
  // Each lane's total over the lanes that go into the same sum.
  static FW_INLINE Floats gather(Floats x) {
    x += exchange<1>(x, kEachLane);
    return x + exchange<kLanes / 2>(x, kEachLane);
  }

  static FW_INLINE int32_t both(Floats terms) {
    const Floats sums = gather(terms);
    return int32_t(uint16_t(int32_t(sums[0])) | uint32_t(int32_t(sums[2])) << 16);
  }
};

// The limits on a group's scales where no sum can overflow: none.
struct FullRange {
  // The magnitude that an activation of 127 stands for.
  static FW_INLINE float full_scale(const Channels<kGroup>&, float largest) { return largest; }
  // The least scale that weights may have.
  static Floats least_scale(const GroupOfWeights&, int) { return Floats{}; }
};

// The product of integer weights and 8-bit activations, each with a scale for every group.
template <int Bits, class Range = FullRange>
struct IntegerProduct {
  using Product = Dot<Bits>;
  static constexpr size_t kBytes = kGroup * kPanel * Bits / 8 + 2 * kPanel;
  static constexpr int kTileRows = kRegisters == 32 ? 8 : Product::kNarrow ? 6 : 4;
  // Up to so many rows, a tile has the registers to span the panel, and reads its weights in order of address.
  static constexpr int kWideRows = kTileRows / kSlices;
  static constexpr int kShortLeadRows = Bits == 8 ? 3 / kSlices : 0;
  static constexpr int kStepBytes = kPanel * 4 * Bits / 8;
  static constexpr int kSteps = kGroup / 4;

  struct Input {
    int8_t values[kGroup];
    float scale;
    int32_t correction;
  };

  static FW_INLINE void prepare(const float* row, const Matrix& matrix, int group, Input& input) {
    auto channels = load<Channels<kGroup>>(row + group * kGroup);
    channels.scale(matrix.input_scales + group * kGroup);
    channels.rotate();
    const float largest = Range::full_scale(channels, max(1e-30f, channels.largest_magnitude()));
    const float inverse = 127 / largest;
    Ints sum{};
    FW_UNROLL for (int i = 0; i < channels.kVectors; ++i) {
      const Ints rounded = round_to_ints(channels.parts[i] * inverse);
      store_bytes(input.values + i * kLanes, rounded);
      sum += (rounded << 24) >> 24;
    }
    input.scale = largest * (1.0f / 127);
    input.correction = correction(sum);
  }

  // What a sum starts at, given each lane's total of activations.
  static FW_INLINE int32_t correction(Ints sum) {
    const Floats corrections = to_floats(sum * -Product::kOffset);
    static_assert(!Product::kNarrow || kLanes == 8);
    if constexpr (Product::kNarrow) return NarrowSums::both(corrections);
    else return int32_t(sum_lanes(corrections));
  }

  struct Stored {
    Ints low, high;
  };

  static FW_INLINE Stored read(const uint8_t* step, int lane) {
    const Ints first = load<Ints>(step + lane * 4);
    if constexpr (Bits == 8) return {first, load<Ints>(step + lane * 4 + 64)};
    else return {first & 0x0f0f0f0f, (first >> 4) & 0x0f0f0f0f};
  }

  // Sums are [slice][row], for one slice or for all.
  template <int Steps, int Rows, int Sums, class Values>
  static FW_INLINE void add_steps(Ints (&low)[Sums], Ints (&high)[Sums], const uint8_t* weights, int lane,
                                  Prefetcher& prefetcher, Values values_of) {
    FW_UNROLL for (int step = 0; step < Steps; ++step) {
      prefetcher.advance<kStepBytes / 64>();
      FW_UNROLL for (int slice = 0; slice < Sums / Rows; ++slice) {
        const Stored stored = read(weights + step * kStepBytes, lane + slice * kLanes);
        const Ints low_weights = Product::prepare(stored.low), high_weights = Product::prepare(stored.high);
        FW_UNROLL for (int row = 0; row < Rows; ++row) {
          const Ints four = splat(load<int32_t>(values_of(row) + step * 4));
          Product::add(low[slice * Rows + row], low_weights, four);
          Product::add(high[slice * Rows + row], high_weights, four);
        }
      }
    }
  }

  template <int Rows, int Sums>
  static FW_INLINE void add_group(Pair (&sums)[Sums], const Input* inputs, const uint8_t* group, int lane,
                                  Prefetcher& prefetcher) {
    Ints low[Sums], high[Sums];
    FW_UNROLL for (int i = 0; i < Sums; ++i) low[i] = high[i] = splat(inputs[i % Rows].correction);
    add_steps<kSteps, Rows>(low, high, group, lane, prefetcher, [&](int row) { return inputs[row].values; });
    prefetcher.advance<1>();
    FW_UNROLL for (int i = 0; i < Sums; ++i) {
      const Pair scales = F16Columns{group + kSteps * kStepBytes}.at(0, lane + i / Rows * kLanes);
      const Floats scale = splat(inputs[i % Rows].scale);
      sums[i].low = fma(to_floats(Product::total(low[i])) * scales.low, scale, sums[i].low);
      sums[i].high = fma(to_floats(Product::total(high[i])) * scales.high, scale, sums[i].high);
    }
  }
};

// The rounding of weights to levels and scales, and the way back.
template <int Bits, class Range>
struct IntegerPacking {
  using Layout = IntegerProduct<Bits, Range>;
  static constexpr int kOffset = 1 << (Bits - 1);
  static constexpr size_t kScalesAt = Layout::kSteps * Layout::kStepBytes;

  static FW_INLINE Floats level(Floats steps) { return round(clamp(steps, -kOffset, kOffset - 1)); }
  static FW_INLINE Floats inverse(Floats x) { return abs(x) > 1e-30f ? 1.0f / x : Floats{}; }

  // Tries to put the largest weight at several places near the lowest level, refits the scale to the
  // levels that each gives, and keeps the one with the least squared error.
  static Floats best_scale(const GroupOfWeights& part, int output) {
    Floats extreme{}, best{}, least = splat(kInfinity);
    for (int c = 0; c < kGroup; ++c) {
      extreme = abs(part.lanes(c, output)) > abs(extreme) ? part.lanes(c, output) : extreme;
    }
    const Floats floor = Range::least_scale(part, output);
    for (float extent = kOffset - 1; extent <= kOffset + (Bits == 4 ? 2 : 0); extent += 0.25f) {
      const Floats steps = -extent * inverse(extreme);
      Floats correlation{}, energy{}, error{};
      for (int c = 0; c < kGroup; ++c) {
        const Floats chosen = level(part.lanes(c, output) * steps);
        correlation = fma(chosen, part.lanes(c, output), correlation);
        energy = fma(chosen, chosen, energy);
      }
      const Floats fitted = correlation * inverse(energy), lowest = floor * (kOffset / extent);
      const Floats scale = round_to_half(abs(fitted) < lowest ? lowest : fitted), refitted = inverse(scale);
      for (int c = 0; c < kGroup; ++c) {
        const Floats miss = fma(level(part.lanes(c, output) * refitted), scale, -part.lanes(c, output));
        error = fma(miss, miss, error);
      }
      best = error < least ? scale : best;
      least = min(error, least);
    }
    return best;
  }

  static void pack_group(const GroupOfWeights& part, uint8_t* group) {
    for (int lane = 0; lane < kHalf; lane += kLanes) {
      const Pair scales{best_scale(part, lane), best_scale(part, kHalf + lane)};
      F16Columns::put(group + kScalesAt, lane, scales);
      const auto four = [&](int step, int output, Floats steps) {
        Words bytes{};
        for (int i = 0; i < 4; ++i) {
          bytes |= (Words)(round_to_ints(level(part.lanes(step * 4 + i, output) * steps)) + kOffset) << (8 * i);
        }
        return bytes;
      };
      for (int step = 0; step < Layout::kSteps; ++step) {
        const Words low = four(step, lane, inverse(scales.low)), high = four(step, kHalf + lane, inverse(scales.high));
        uint8_t* to = group + step * Layout::kStepBytes + lane * 4;
        if constexpr (Bits == 8) store(to, low), store(to + 64, high);
        else store(to, low | high << 4);
      }
    }
  }

  static void pack(const uint8_t* rows, int groups, const float* input_scales, uint8_t* panel) {
    for (int group = 0; group < groups; ++group) {
      GroupOfWeights part;
      const auto factors = reciprocals(input_scales + group * kGroup);
      for (int output = 0; output < kPanel; ++output) {
        auto channels = load<Channels<kGroup>>(rows + (output * groups + group) * kFloatRowBytes);
        channels.scale(reinterpret_cast<const float*>(&factors));
        channels.rotate();
        part.set_output(output, channels);
      }
      pack_group(part, panel + group * Layout::kBytes);
    }
  }

  static void copy_in_group(const uint8_t* source, int from, uint8_t* target, int to) {
    if constexpr (Bits == 8) copy_cells<uint32_t>(source, from, target, to, Layout::kSteps);
    else NibbleSection::copy(source, from, target, to);
    copy_cells<uint16_t>(source + kScalesAt, from, target + kScalesAt, to, 1);
  }

  static void unpack_row(const Matrix& matrix, int row, float* output) {
    const int column = row % kPanel;
    for (int group = 0; group < matrix.groups; ++group) {
      const uint8_t* from = matrix.data + (size_t(row / kPanel) * matrix.groups + group) * Layout::kBytes;
      const float scale = load_halves(from + kScalesAt + column / kLanes * kLanes * 2)[column % kLanes];
      uint8_t bytes[kGroup];
      for (int step = 0; step < Layout::kSteps; ++step) {
        const uint32_t four = load<uint32_t>(from + step * Layout::kStepBytes + column * 4 % Layout::kStepBytes);
        const uint32_t levels = Bits == 8 ? four : (four >> (column / kHalf * 4) & 0x0f0f0f0f) + 0x78787878;
        store(bytes + step * 4, levels ^ 0x80808080);
      }
      Channels<kGroup> channels;
      for (int i = 0; i < channels.kVectors; ++i) channels.parts[i] = to_floats(load_bytes(bytes + i * kLanes)) * scale;
      channels.rotate();
      channels.scale(matrix.input_scales + group * kGroup);
      store(output + group * kGroup, channels);
    }
  }

  static FW_INLINE Channels<kGroup> reciprocals(const float* values) {
    auto channels = load<Channels<kGroup>>(values);
    for (Floats& part : channels.parts) part = 1.0f / part;
    return channels;
  }
};

template <int Bits, class Range = FullRange>
constexpr WeightFormat rotated_format(const char* name) {
  using Product = IntegerProduct<Bits, Range>;
  using Packing = IntegerPacking<Bits, Range>;
  return {.name = name,
          .takes_input_scales = true,
          .source_row_bytes = per_group<kFloatRowBytes>,
          .panel_bytes = per_group<Product::kBytes>,
          .pack = Packing::pack,
          .copy_row = copy_each_group<Product::kBytes, Packing::copy_in_group>,
          .unpack_row = Packing::unpack_row,
          .product = tiled_product<Product>(spin_integers<Bits>)};
}
