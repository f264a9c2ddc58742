// The entries of the table of weight formats that plain AVX2 replaces.
#pragma once

// The limits on a group's scales that keep 8-bit products within NarrowSums.
struct NarrowRange {
  // A sum is at most the product of its factors' lengths, and 181 * 181 < 2^15. Rounding 32 values adds
  // less than 3 to a length.
  static constexpr float kLongest = 178;

  // The least magnitude that an activation of 127 may stand for.
  static FW_INLINE float full_scale(const Channels<kGroup>& channels, float largest) {
    Floats pairs{}, squares{};
    FW_UNROLL for (Floats part : channels.parts) {
      // A pair of products saturates rather than wraps, so its activations may add up to 128 at most.
      pairs = max(pairs, abs(part + exchange<1>(part, kEachLane)));
      const Floats relative = part * (1 / largest);  // so that no square overflows
      squares = fma(relative, relative, squares);
    }
    const float length = __builtin_sqrtf(max_lanes(NarrowSums::gather(squares))) * largest;
    return max(max(largest, max_lanes(pairs)), length * (127 / kLongest));
  }

  // The scale below which a sum could overflow. The margins cover its rounding to fp16.
  static Floats least_scale(const GroupOfWeights& part, int output) {
    Floats squares[2] = {};
    for (int c = 0; c < kGroup; ++c) squares[c / 2 % 2] += part.lanes(c, output) * part.lanes(c, output);
    Floats length = max(squares[0], squares[1]);
    for (int lane = 0; lane < kLanes; ++lane) length[lane] = __builtin_sqrtf(length[lane]);
    return length * ((1 + 0x1p-10f) / kLongest) + 0x1p-24f;
  }
};

constexpr WeightFormat kOverrides[] = {rotated_format<8, NarrowRange>("int8")};
