// Weights into panels, and a row back out of one, which is how tied embeddings are stored once.
#pragma once

// A group of a panel as [channel][output].
struct GroupOfWeights {
  float at[kGroup][kPanel];

  FW_INLINE Floats lanes(int channel, int output) const { return load<Floats>(&at[channel][output]); }

  FW_INLINE void set_output(int output, Channels<kGroup> channels) {
    for (int c = 0; c < kGroup; ++c) at[c][output] = channels.parts[c / kLanes][c % kLanes];
  }
};

template <Format F, class Columns>
struct FloatPacking {
  static constexpr size_t kBytes = kGroupBytes[int(F)];

  static void pack(const float* weights, int groups, const float*, uint8_t* panel) {
    for (int group = 0; group < groups; ++group) {
      GroupOfWeights part;
      for (int output = 0; output < kPanel; ++output) {
        part.set_output(output, load<Channels<kGroup>>(weights + (output * groups + group) * kGroup));
      }
      for (int c = 0; c < kGroup; ++c) {
        for (int lane = 0; lane < kHalf; lane += kLanes) {
          uint8_t* step = panel + group * kBytes + c * Columns::kStepBytes;
          Columns::put(step, lane, {part.lanes(c, lane), part.lanes(c, kHalf + lane)});
        }
      }
    }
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

template <Format F, int Bits>
struct IntegerPacking {
  using Layout = IntegerProduct<F, Bits>;
  static constexpr int kOffset = 1 << (Bits - 1);
  static constexpr size_t kScalesAt = Layout::kSteps * Layout::kStepBytes;

  static FW_INLINE Floats level(Floats steps) { return round(clamp(steps, -kOffset, kOffset - 1)); }
  static FW_INLINE Floats inverse(Floats x) { return abs(x) > 1e-30f ? 1.0f / x : Floats{}; }

  // The scale below which a sum could overflow; see NarrowSums. The margins cover its rounding to fp16.
  static Floats least_scale(const GroupOfWeights& part, int output) {
    Floats squares[2] = {};
    for (int c = 0; c < kGroup; ++c) squares[c / 2 % 2] += part.lanes(c, output) * part.lanes(c, output);
    Floats length = max(squares[0], squares[1]);
    for (int lane = 0; lane < kLanes; ++lane) length[lane] = __builtin_sqrtf(length[lane]);
    return length * ((1 + 0x1p-10f) / NarrowSums::kLongest) + 0x1p-24f;
  }

  // Tries to put the largest weight at several places near the lowest level, refits the scale to the
  // levels that each gives, and keeps the one with the least squared error.
  static Floats best_scale(const GroupOfWeights& part, int output) {
    Floats extreme{}, best{}, least = splat(kInfinity);
    for (int c = 0; c < kGroup; ++c) {
      extreme = abs(part.lanes(c, output)) > abs(extreme) ? part.lanes(c, output) : extreme;
    }
    const Floats floor = Layout::kLimitsLengths ? least_scale(part, output) : Floats{};
    for (float reach = kOffset - 1; reach <= kOffset + (Bits == 4 ? 2 : 0); reach += 0.25f) {
      const Floats steps = -reach * inverse(extreme);
      Floats correlation{}, energy{}, error{};
      for (int c = 0; c < kGroup; ++c) {
        const Floats chosen = level(part.lanes(c, output) * steps);
        correlation = fma(chosen, part.lanes(c, output), correlation);
        energy = fma(chosen, chosen, energy);
      }
      const Floats fitted = correlation * inverse(energy), lowest = floor * (kOffset / reach);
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

  static void pack(const float* weights, int groups, const float* input_scales, uint8_t* panel) {
    for (int group = 0; group < groups; ++group) {
      GroupOfWeights part;
      const auto factors = reciprocals(input_scales + group * kGroup);
      for (int output = 0; output < kPanel; ++output) {
        auto channels = load<Channels<kGroup>>(weights + (output * groups + group) * kGroup);
        channels.scale(reinterpret_cast<const float*>(&factors));
        channels.rotate();
        part.set_output(output, channels);
      }
      pack_group(part, panel + group * Layout::kBytes);
    }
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
