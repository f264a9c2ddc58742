// Our own int8, int5 and int4. Each row of weights or of activations is balanced, rotated as a whole, and rounded to
// integers with one scale. docs/architecture.md gives the reasons. A panel is levels as in levels.h, and then 32 fp32
// scales.
#pragma once

// The rotation of a row: a Hadamard transform within each group, and one across the groups.
//
// Across the groups it splits a run in two, adds and subtracts the halves, and goes on within each. A group that an odd
// count leaves over sits out that round. So it is orthonormal for any count, and is Hadamard's own for a power of two.
struct RowRotation {
  // `channels_at` gives the group that starts at a column.
  template <class ChannelsAt>
  static FW_INLINE void apply(float* row, int groups, const ChannelsAt& channels_at) {
    for (int c = 0; c < groups * kGroup; c += kGroup) {
      Channels<kGroup> channels = channels_at(c);
      channels.rotate();
      FW_UNROLL for (int i = 0; i < channels.kVectors; ++i) store(row + c + i * kLanes, channels.parts[i]);
    }
    across<false>(row, groups);
  }

  static void in_place(float* row, int groups) {
    apply(row, groups, [&](int c) { return load<Channels<kGroup>>(row + c); });
  }

  static FW_INLINE void undo(float* row, int groups) {
    across<true>(row, groups);
    for (int c = 0; c < groups * kGroup; c += kGroup) {
      auto channels = load<Channels<kGroup>>(row + c);
      channels.rotate();
      store(row + c, channels);
    }
  }

 private:
  template <bool Backwards>
  static void across(float* row, int groups) {
    if (groups < 2) return;
    float* const second = row + (groups + 1) / 2 * kGroup;
    if (!Backwards) mix(row, second, groups / 2);
    across<Backwards>(row, (groups + 1) / 2);
    across<Backwards>(second, groups / 2);
    if (Backwards) mix(row, second, groups / 2);
  }

  static FW_INLINE void mix(float* first, float* second, int groups) {
    constexpr float kGain = 0.70710678f;
    for (int group = 0; group < groups; ++group, first += kGroup, second += kGroup) {
      FW_UNROLL for (int c = 0; c < kGroup; c += kLanes) {
        const Floats a = load<Floats>(first + c) * kGain, b = load<Floats>(second + c);
        store(first + c, fma(b, splat(kGain), a));
        store(second + c, fma(b, splat(-kGain), a));
      }
    }
  }
};

// The largest magnitude in a row, or NaN if it has one. It is never so small that its inverse overflows.
FW_INLINE float largest_in(const float* row, int groups) {
  Ints largest[2] = {(Ints)splat(1e-30f)};  // As integers, magnitudes keep their order, and NaN is above them all.
  for (int c = 0; c < groups * kGroup; c += 2 * kLanes) {
    FW_UNROLL for (int i = 0; i < 2; ++i) largest[i] = max(largest[i], (Ints)abs(load<Floats>(row + c + i * kLanes)));
  }
  int32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits = max(bits, max(largest[0][lane], largest[1][lane]));
  return load<float>(&bits);
}

// A NaN reaches the output through its row's scale. As a level it only has to be harmless.
FW_INLINE Ints to_int8(Floats steps) { return (Ints)((Words)(steps + kRounder) << 24) >> 24; }

// `ProductKernels::prepare`.
template <class Unit>
void prepare_rotated(const Matrix& matrix, Rows source, int first_row, int rows, float* rotated, uint8_t* target) {
  const InputTile<Unit, uint8_t> tile{target, rows, matrix.groups};
  const float* const factors = matrix.input_scales;
  for (int row = 0; row < rows; ++row) {
    const float* const values = source.data + (first_row + row) * source.stride;
    RowRotation::apply(rotated, tile.groups, [&](int c) {
      Channels<kGroup> channels;
      FW_UNROLL for (int i = 0; i < channels.kVectors; ++i) channels.parts[i] = load<Floats>(values + c + i * kLanes);
      channels.scale(factors + c);
      return channels;
    });
    const float full = Unit::full_scale(rotated, tile.groups, largest_in(rotated, tile.groups), true);
    const float inverse = 127 / full;
    Ints corrections{};
    for (int group = 0; group < tile.groups; ++group) {
      Ints levels[kGroup / kLanes];
      FW_UNROLL for (int i = 0; i < kGroup / kLanes; ++i) {
        levels[i] = to_int8(load<Floats>(rotated + group * kGroup + i * kLanes) * inverse);
      }
      corrections += Unit::put_inputs(tile.group(group), row, levels);
    }
    RowScale scale{full * (1.0f / 127), 0};
    for (int lane = 0; lane < kLanes; ++lane) scale.correction += corrections[lane];
    store(tile.scale(row), scale);
  }
}

// The rounding of rotated weights to the nearest of a table's levels.
template <class Levels>
struct TableRounding {
  struct Nearest {
    Floats level;
    Ints code;
  };

  static FW_INLINE Nearest nearest(Floats steps) {
    const Ints is_negative = steps < -0.5f;
    const Floats folded = is_negative ? -1.0f - steps : steps;
    Floats level = splat(float(Levels::kUpperHalf[0]));
    Ints index{};
    constexpr int kCount = std::size(Levels::kUpperHalf);
    FW_UNROLL for (int i = 1; i < kCount; ++i) {
      const Ints reaches = folded > 0.5f * (Levels::kUpperHalf[i - 1] + Levels::kUpperHalf[i]);
      level += (Floats)(reaches & (Ints)splat(float(Levels::kUpperHalf[i] - Levels::kUpperHalf[i - 1])));
      index -= reaches;
    }
    return {is_negative ? -1.0f - level : level, Levels::code(index, is_negative)};
  }

  // Starts from the scale that suits a normal distribution, and refits it to the levels that it gives.
  static float best_scale(const float* row, int groups, float largest) {
    constexpr int kFits = 2;
    const auto share = [&](int c) { return load<Floats>(row + c) * (1 / largest); };  // so that no square overflows
    const float square = row_mean(groups * kGroup, [&](int c, Floats sum) { return fma(share(c), share(c), sum); });
    if (square == 0) return 0;
    float scale = __builtin_sqrtf(square) / Levels::kDeviation;
    for (int fit = 0; fit < kFits; ++fit) {
      Floats correlation{}, energy{};
      for (int c = 0; c < groups * kGroup; c += kLanes) {
        const Floats level = nearest(share(c) * (1 / scale)).level;
        correlation = fma(level, share(c), correlation);
        energy = fma(level, level, energy);
      }
      scale = sum_lanes(correlation) / sum_lanes(energy);
    }
    return scale * largest;
  }
};

// The rounding of weights to levels and scales, and the way back.
template <class Levels, class Unit>
struct RotatedPacking {
  static constexpr bool kIsInt8 = std::is_same_v<Levels, Int8Levels>;

  static size_t scale_at(int groups, int output) { return groups * Levels::kGroupBytes + output * sizeof(float); }

  static void pack(const uint8_t* rows, int groups, const float* input_scales, float* rotated, uint8_t* panel) {
    for (int output = 0; output < kPanel; ++output, rows += groups * kFloatRowBytes) {
      RowRotation::apply(rotated, groups, [&](int c) {
        auto channels = load<Channels<kGroup>>(rows + c * sizeof(float));
        for (int i = 0; i < channels.kVectors; ++i) channels.parts[i] /= load<Floats>(input_scales + c + i * kLanes);
        return channels;
      });
      const float scale = scale_for(rotated, groups), inverse = scale == 0 ? 0 : 1 / scale;
      store(panel + scale_at(groups, output), scale);
      for (int c = 0; c < groups * kGroup; c += kLanes) {
        uint32_t codes[kLanes / 4];
        store_bytes(codes, code_for(load<Floats>(rotated + c) * inverse));
        for (int i = 0; i < kLanes / 4; ++i) Levels::put(panel, c / 4 + i, output, codes[i]);
      }
    }
  }

  static void copy_row(const uint8_t* source, int from, uint8_t* target, int to, int groups) {
    for (int step = 0; step < groups * kGroupSteps; ++step)
      Levels::put(target, step, to, Levels::get(source, step, from));
    store(target + scale_at(groups, to), load<float>(source + scale_at(groups, from)));
  }

  static float read_codes(const uint8_t* panel, int groups, int output, uint8_t* codes) {
    for (int step = 0; step < groups * kGroupSteps; ++step) store(codes + 4 * step, Levels::get(panel, step, output));
    return load<float>(panel + scale_at(groups, output));
  }

  static constexpr Quantizer kQuantizer{RowRotation::in_place, read_codes, Levels::kCodes, Levels::level_of};

  static void unpack_row(const Matrix& matrix, int row, float* output) {
    const int groups = matrix.groups;
    const uint8_t* const panel = matrix.data + row / kPanel * IntegerProduct<Levels, Unit>::panel_bytes(groups);
    const float scale = load<float>(panel + scale_at(groups, row % kPanel));
    for (int c = 0; c < groups * kGroup; c += kLanes) {
      uint32_t codes[kLanes / 4];
      for (int i = 0; i < kLanes / 4; ++i) codes[i] = Levels::get(panel, c / 4 + i, row % kPanel);
      store(output + c, to_floats(load_bytes(codes)) * scale);
    }
    RowRotation::undo(output, groups);
    for (int c = 0; c < groups * kGroup; c += kLanes) {
      store(output + c, load<Floats>(output + c) * load<Floats>(matrix.input_scales + c));
    }
  }

 private:
  static float scale_for(const float* row, int groups) {
    const float largest = largest_in(row, groups);
    if constexpr (kIsInt8) return Unit::full_scale(row, groups, largest, false) / 127;
    else return TableRounding<Levels>::best_scale(row, groups, largest);
  }

  static FW_INLINE Ints code_for(Floats steps) {
    if constexpr (kIsInt8) return to_int8(steps);
    else return TableRounding<Levels>::nearest(steps).code;
  }
};

template <class Levels, class Unit>
constexpr WeightFormat rotated_format(const char* name) {
  using Product = IntegerProduct<Levels, Unit>;
  using Packing = RotatedPacking<Levels, Unit>;
  WeightFormat format{.name = name,
                      .quantizer = &Packing::kQuantizer,
                      .source_row_bytes = per_group<kFloatRowBytes>,
                      .panel_bytes = Product::panel_bytes,
                      .pack = Packing::pack,
                      .copy_row = Packing::copy_row,
                      .product = {.tile_rows = Unit::kTileRows,
                                  .few_rows = Unit::kFewRows,
                                  .cheap_rows = Unit::kCheapRows * Levels::kGroupBytes / Int8Levels::kGroupBytes,
                                  .prepared_row_bytes = InputTile<Unit>::row_bytes,
                                  .prepare = prepare_rotated<Unit>,
                                  .copy_input = InputTile<Unit>::copy_row,
                                  .multiply = Product::multiply,
                                  .spin = Unit::spin}};
  if constexpr (Packing::kIsInt8) format.unpack_row = Packing::unpack_row;
  return format;
}

// The three entries, for the units that multiply 8-bit weights and narrower ones.
template <class Unit, class NarrowerUnit = Unit>
constexpr std::array<WeightFormat, 3> rotated_formats() {
  return {rotated_format<Int8Levels, Unit>("int8"), rotated_format<Int5Levels, NarrowerUnit>("int5"),
          rotated_format<Int4Levels, NarrowerUnit>("int4")};
}
