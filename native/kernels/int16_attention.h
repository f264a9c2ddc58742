// Attention in 16-bit integers, of which x86 multiplies twice as many at a time as of fp32.
//
// Scales are chosen so that no 32-bit sum can overflow. The sums are then exact, whatever their order.
//   scores  A query and a key are each at most 32,700 long, and their product is at most that of their lengths.
//   values  A level is at most 8,191, and a span's weights add up to 262,000 plus their rounding, at most 128.
#pragma once

// The kernels of the int16 KV type.
struct Int16Tiles {
  static constexpr size_t kBytes = kTileBytes[int(KVType::int16)], kScalesAt = kBytes - 2 * kTile;
  static constexpr bool kRotated = false;
  static constexpr Spin spin = spin_pairs;

  static void store_position(uint8_t* tiles, int slot, const float* key, const float* value, const float* cos_sin,
                             int size, Waves, int, const int32_t*) {
    HeadVector keys, values;
    keys.set_with_rope(key, cos_sin, size, 1);
    values.set(value, size);
    Floats largest = splat(kSmallest);
    for (int c = 0; c < size; c += kLanes) {
      store(keys.channels + c, clamp(load<Floats>(keys.channels + c), -kLargest, kLargest));
      store(values.channels + c, clamp(load<Floats>(values.channels + c), -kLargest, kLargest));
      largest = max(largest, abs(load<Floats>(values.channels + c)));
    }
    const Scale key_scale(length_of(keys, size) / kLength), value_scale(max_lanes(largest) / kHighestValue);
    const uint32_t own_half = slot < kHalf ? 0xffff : 0xffff0000;
    for (int c = 0; c < size; c += kTile, tiles += 2 * kBytes) {
      int32_t words[kHalf];
      pair_up(keys.channels + c, key_scale.inverse, words);
      FW_UNROLL for (int step = 0; step < kHalf; ++step) store(tiles + step * kStepBytes + slot * 4, words[step]);
      FW_UNROLL for (int at = 0; at < kTile; at += kLanes) {
        uint8_t* const both = tiles + kBytes + slot % kHalf * kStepBytes + at * 4;
        const Words levels = rounded(values.channels + c + at, value_scale.inverse) << (slot < kHalf ? 0 : 16);
        store(both, (load<Words>(both) & ~own_half) | (levels & own_half));
      }
      store(tiles + kScalesAt + 2 * slot, key_scale.bits);
      store(tiles + kBytes + kScalesAt + 2 * slot, value_scale.bits);
    }
  }

  // The output is 16 words for each chunk, and then their scale. Scores come out as powers of two.
  static void prepare_query(const float* query, const float* cos_sin, int size, float scale, Waves, float* output) {
    HeadVector with_rope;
    with_rope.set_with_rope(query, cos_sin, size, kLog2E * scale);
    const float length = length_of(with_rope, size), inverse = kLength / length;
    for (int c = 0; c < size; c += kTile, output += kHalf) pair_up(with_rope.channels + c, inverse, output);
    *output = length * (1 / kLength);
  }

  template <int Rows>
  static __attribute__((noinline)) void attend(const SpanArguments& span, const SpanPass& pass, NextSpan& next,
                                               Partial* partials) {
    constexpr int kAtOnce = slices_at_once(Rows);
    const bool non_temporal = Rows <= 8 && span.non_temporal;  // More rows do not wait for memory.
    static_assert(kSpanBlocks <= kMostChunks);
    alignas(64) int32_t words[kMostChunks][Rows][kHalf];  // the queries by chunk, and later the weights by block
    alignas(64) float scores[Rows][kSpan], value_scales[kSpan], row_scales[Rows];
    FW_ROLLED for (int row = 0; row < Rows; ++row) {
      const float* query = pass.rows[row].query;
      for (int chunk = 0; chunk < span.chunks; ++chunk, query += kHalf)
        store(words[chunk][row], load<Channels<kHalf>>(query));
      row_scales[row] = *query;
    }

    for (int block = 0; block < pass.blocks; ++block) {
      FW_ROLLED for (int lane = 0; lane < kHalf; lane += kAtOnce * kLanes) {
        Ints sums[kAtOnce][Rows][2] = {};
        for (int chunk = 0; chunk < span.chunks; ++chunk) {
          add_tile(sums, words[chunk], pass.tiles[block] + chunk * 2 * kBytes, lane, next.share<kLines>(kAtOnce),
                   non_temporal);
        }
        for_each_sum(sums, lane, [&](Ints sum, int row, int slot) {
          store(scores[row] + block * kTile + slot,
                to_floats(sum) * scales_of(pass.tiles[block], slot) * row_scales[row]);
        });
      }
      // An unused position's scale may be anything, but times a weight of 0 it must give 0.
      FW_UNROLL for (int slot = 0; slot < kTile; slot += kLanes) {
        store(value_scales + block * kTile + slot, clamp(scales_of(pass.tiles[block] + kBytes, slot), 0, kLargest));
      }
    }

    to_weights(pass, Rows, scores, value_scales, partials, row_scales, words[0][0]);

    for (int chunk = 0; chunk < span.chunks; ++chunk) {
      FW_ROLLED for (int lane = 0; lane < kHalf; lane += kAtOnce * kLanes) {
        Ints sums[kAtOnce][Rows][2] = {};
        for (int block = 0; block < pass.blocks; ++block) {
          add_tile(sums, words[block], pass.tiles[block] + (chunk * 2 + 1) * kBytes, lane, next.share<kLines>(kAtOnce),
                   non_temporal);
        }
        for_each_sum(sums, lane, [&](Ints sum, int row, int channel) {
          store(partials[row].values + chunk * kTile + channel, to_floats(sum) * row_scales[row]);
        });
      }
    }
  }

 private:
  static constexpr int kStepBytes = 4 * kTile, kLines = kBytes / 64;
  static constexpr float kLength = 32700, kHighestValue = 8191, kHighestWeight = 32767, kAllWeights = 262000;
  static constexpr float kSmallest = 1e-15f, kLargest = 5e17f;  // The squares of a head stay within fp32.

  // A bf16 scale, rounded up so that no level is too high.
  struct Scale {
    uint16_t bits;
    float inverse;

    FW_INLINE explicit Scale(float least) : bits((load<uint32_t>(&least) + 0xffff) >> 16) {
      const uint32_t wide = uint32_t(bits) << 16;
      inverse = 1 / load<float>(&wide);
    }
  };

  static FW_INLINE Floats scales_of(const uint8_t* tile, int slot) {
    return (Floats)(__builtin_convertvector(load<Halves>(tile + kScalesAt + 2 * slot), Words) << 16);
  }

  // A NaN stays one.
  static FW_INLINE float length_of(const HeadVector& head, int size) {
    Floats squares{};
    for (int c = 0; c < size; c += kLanes) {
      const Floats part = load<Floats>(head.channels + c);
      squares = fma(part, part, squares);
    }
    return max(kSmallest, __builtin_sqrtf(sum_lanes(squares)));
  }

  // The levels are in the low 16 bits.
  static FW_INLINE Words rounded(const float* values, float inverse) {
    return (Words)fma(load<Floats>(values), splat(inverse), splat(kRounder));
  }

  // Rounds 32 values to 16 words.
  static FW_INLINE void pair_up(const float* values, float inverse, void* words) {
    FW_UNROLL for (int at = 0; at < kHalf; at += kLanes) {
      const Words low = rounded(values + at, inverse), high = rounded(values + kHalf + at, inverse);
      store(static_cast<uint8_t*>(words) + at * 4, (low & 0xffff) | high << 16);
    }
  }

  // Turns scores into [block][row] words of weights, which carry the values' scales, and gives each row's own scale.
  // Each stage ends in a reduction, so it goes over all the rows while those finish.
  static __attribute__((noinline)) void to_weights(const SpanPass& pass, int rows, float (*scores)[kSpan],
                                                   const float* value_scales, Partial* partials, float* scales,
                                                   int32_t* words) {
    const int blocks = pass.blocks;
    for (int row = 0; row < rows; ++row) partials[row].top = finish_scores(scores[row], pass, pass.rows[row]);
    for (int row = 0; row < rows; ++row) {
      Floats largest = splat(1e-30f), sum{};
      partials[row].weight = softmax_weights(scores[row], blocks, partials[row].top, [&](int at, Floats weight) {
        weight *= load<Floats>(value_scales + at);
        store(scores[row] + at, weight);
        largest = max(largest, weight);
        sum += weight;
      });
      scales[row] = max(max_lanes(largest) * (1 / kHighestWeight), sum_lanes(sum) * (1 / kAllWeights));
    }
    for (int row = 0; row < rows; ++row) {
      const float inverse = 1 / scales[row];
      for (int block = 0; block < blocks; ++block) {
        pair_up(scores[row] + block * kTile, inverse, words + (block * rows + row) * kHalf);
      }
    }
  }

  template <int Slices, int Rows>
  static FW_INLINE void add_tile(Ints (&sums)[Slices][Rows][2], const int32_t (*words)[kHalf], const uint8_t* tile,
                                 int lane, Prefetcher prefetcher, bool non_temporal) {
    prefetcher.advance<1>();
    _Pragma("GCC unroll 2") for (int step = 0; step < kHalf; ++step) {
      prefetcher.advance<2>(non_temporal);
      FW_UNROLL for (int slice = 0; slice < Slices; ++slice) {
        const uint8_t* const from = tile + step * kStepBytes + (lane + slice * kLanes) * 4;
        const Ints low = load<Ints>(from), high = load<Ints>(from + 64);
        FW_UNROLL for (int row = 0; row < Rows; ++row) {
          const Ints pair = splat(words[row][step]);
          sums[slice][row][0] = add_pairs(sums[slice][row][0], low, pair);
          sums[slice][row][1] = add_pairs(sums[slice][row][1], high, pair);
        }
      }
    }
  }
};
