// Attention in 16-bit integers, of which x86 multiplies twice as many at a time as of fp32.
//
// Scales are chosen so that no 32-bit sum can overflow. The sums are then exact, whatever their order.
//   scores  A query and an int16 key are each at most 32,700 long, and their product is at most that of their lengths.
//   values  An int16 level is at most 8,191, and a span's weights add up to 262,000 plus their rounding, at most 128.
// Levels of 8 bits need no such care: a span of them, each times 32,767, stays below 2^30.
#pragma once

// What the integer kernels share. `Tiles::pairs` reads, for each of some columns, two of a tile's 32 rows as one word.
template <class Tiles>
struct PairProducts {
  static constexpr float kLength = 32700, kHighestWeight = 32767;
  static constexpr float kSmallest = 1e-15f, kLargest = 5e17f;  // The squares of a head stay within fp32.
  static constexpr int kFewRows = kFloatTileRows * 2 / 3;       // More do not wait for memory.

  // A NaN stays one.
  static FW_INLINE float length_of(const float* head, int size) {
    Floats squares{};
    for (int c = 0; c < size; c += kLanes) {
      const Floats part = load<Floats>(head + c);
      squares = fma(part, part, squares);
    }
    return max(kSmallest, __builtin_sqrtf(sum_lanes(squares)));
  }

  // The levels are in the low 16 bits.
  static FW_INLINE Words rounded(const float* values, float inverse) {
    return (Words)fma(load<Floats>(values), splat(inverse), splat(kRounder));
  }

  // Rounds 32 values to 16 words, which may take their place.
  static FW_INLINE void pair_up(const float* values, float inverse, void* words) {
    FW_UNROLL for (int at = 0; at < kHalf; at += kLanes) {
      const Words low = rounded(values + at, inverse), high = rounded(values + kHalf + at, inverse);
      store(static_cast<uint8_t*>(words) + at * 4, (low & 0xffff) | high << 16);
    }
  }

  // The output is 16 words for each chunk, and then their scale.
  static FW_INLINE void round_query(const float* query, int size, float* output) {
    const float length = length_of(query, size), inverse = kLength / length;
    for (int c = 0; c < size; c += kTile, output += kHalf) pair_up(query + c, inverse, output);
    *output = length * (1 / kLength);
  }

  template <int Rows>
  static FW_INLINE void gather_queries(const SpanPass& pass, int chunks, int32_t (*words)[Rows][kHalf], float* scales) {
    FW_ROLLED for (int row = 0; row < Rows; ++row) {
      const float* query = pass.rows[row].query;
      for (int chunk = 0; chunk < chunks; ++chunk, query += kHalf)
        store(words[chunk][row], load<Channels<kHalf>>(query));
      scales[row] = *query;
    }
  }

  // Rounds each row's weights to [block][row] words.
  static FW_INLINE void round_weights(const float (*weights)[kSpan], const float* scales, int rows, int blocks,
                                      int32_t* words) {
    for (int row = 0; row < rows; ++row) {
      const float inverse = 1 / scales[row];
      for (int block = 0; block < blocks; ++block) {
        pair_up(weights[row] + block * kTile, inverse, words + (block * rows + row) * kHalf);
      }
    }
  }

  template <int Slices, int Rows>
  static FW_INLINE void add_tile(Ints (&sums)[Slices][Rows][2], const int32_t (*words)[kHalf], const uint8_t* tile,
                                 int lane, NextSpan& next, bool non_temporal) {
    constexpr int kLines = Tiles::kBytes / 64;
    Prefetcher prefetcher = next.share<kLines>(Slices);
    prefetcher.advance<kLines % kHalf>();
    _Pragma("GCC unroll 2") for (int step = 0; step < kHalf; ++step) {
      prefetcher.advance<kLines / kHalf>(Rows <= kFewRows && non_temporal);
      FW_UNROLL for (int slice = 0; slice < Slices; ++slice) {
        const int column = lane + slice * kLanes;
        const Ints low = Tiles::pairs(tile, step, column), high = Tiles::pairs(tile, step, column + kHalf);
        FW_UNROLL for (int row = 0; row < Rows; ++row) {
          add_both_pairs(sums[slice][row][0], sums[slice][row][1], low, high, splat(words[row][step]));
        }
      }
    }
  }

  // One chunk of each row's weighted values.
  template <int Rows>
  static FW_INLINE void add_values(const SpanArguments& span, const SpanPass& pass, int chunk,
                                   const int32_t (*weights)[Rows][kHalf], const float* scales, NextSpan& next,
                                   Partial* partials) {
    constexpr int kAtOnce = slices_at_once(Rows);
    FW_ROLLED for (int lane = 0; lane < kHalf; lane += kAtOnce * kLanes) {
      Ints sums[kAtOnce][Rows][2] = {};
      for (int block = 0; block < pass.blocks; ++block) {
        const uint8_t* const values = pass.tiles[block] + (chunk * 2 + 1) * Tiles::kBytes;
        add_tile(sums, weights[block], values, lane, next, span.non_temporal);
      }
      for_each_sum(sums, lane, [&](Ints sum, int row, int channel) {
        store(partials[row].values + chunk * kTile + channel, to_floats(sum) * scales[row]);
      });
    }
  }
};

// The kernels of the int16 KV type.
struct Int16Tiles : PairProducts<Int16Tiles> {
  static constexpr size_t kBytes = kTileBytes[int(KVType::int16)], kScalesAt = kBytes - 2 * kTile;
  static constexpr bool kRotated = false;
  static constexpr Spin spin = spin_pairs;

  static FW_INLINE Ints pairs(const uint8_t* tile, int step, int column) {
    return load<Ints>(tile + step * kStepBytes + column * 4);
  }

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
    const Scale key_scale(length_of(keys.channels, size) / kLength), value_scale(max_lanes(largest) / kHighestValue);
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

  // Scores come out as powers of two.
  static void prepare_query(const float* query, const float* cos_sin, int size, float scale, Waves, float* output) {
    HeadVector with_rope;
    with_rope.set_with_rope(query, cos_sin, size, kLog2E * scale);
    round_query(with_rope.channels, size, output);
  }

  template <int Rows>
  static __attribute__((noinline)) void attend(const SpanArguments& span, const SpanPass& pass, NextSpan& next,
                                               Partial* partials) {
    constexpr int kAtOnce = slices_at_once(Rows);
    static_assert(kSpanBlocks <= kMostChunks);
    alignas(64) int32_t words[kMostChunks][Rows][kHalf];  // the queries by chunk, and later the weights by block
    alignas(64) float scores[Rows][kSpan], value_scales[kSpan], row_scales[Rows];
    gather_queries(pass, span.chunks, words, row_scales);

    for (int block = 0; block < pass.blocks; ++block) {
      FW_ROLLED for (int lane = 0; lane < kHalf; lane += kAtOnce * kLanes) {
        Ints sums[kAtOnce][Rows][2] = {};
        for (int chunk = 0; chunk < span.chunks; ++chunk) {
          add_tile(sums, words[chunk], pass.tiles[block] + chunk * 2 * kBytes, lane, next, span.non_temporal);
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

    to_weights<Rows <= kFewRows>(pass, Rows, scores, value_scales, partials, row_scales, words[0][0], next);
    for (int chunk = 0; chunk < span.chunks; ++chunk) add_values(span, pass, chunk, words, row_scales, next, partials);
  }

 private:
  static constexpr int kStepBytes = 4 * kTile;
  static constexpr float kHighestValue = 8191, kAllWeights = 262000;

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

  // Turns scores into words of weights, which carry the values' scales, and gives each row's own scale.
  // Each stage ends in a reduction, so it goes over all the rows while those finish. A few rows keep memory busy
  // meanwhile, each with a tile of the next span.
  template <bool Prefetches>
  static __attribute__((noinline)) void to_weights(const SpanPass& pass, int rows, float (*scores)[kSpan],
                                                   const float* value_scales, Partial* partials, float* scales,
                                                   int32_t* words, NextSpan& next) {
    const int blocks = pass.blocks;
    for (int row = 0; row < rows; ++row) partials[row].top = finish_scores(scores[row], pass, pass.rows[row]);
    for (int row = 0; row < rows; ++row) {
      Floats largest = splat(1e-30f), sum{};
      Prefetcher prefetcher = Prefetches ? next.share<3 * kSpan / kHalf>(kSlices) : Prefetcher{};
      partials[row].weight = softmax_weights(scores[row], blocks, partials[row].top, [&](int at, Floats weight) {
        if (Prefetches && at % kHalf == 0) prefetcher.advance<3>();
        weight *= load<Floats>(value_scales + at);
        store(scores[row] + at, weight);
        largest = max(largest, weight);
        sum += weight;
      });
      scales[row] = max(max_lanes(largest) * (1 / kHighestWeight), sum_lanes(sum) * (1 / kAllWeights));
    }
    round_weights(scores, scales, rows, blocks, words);
  }
};

// The kernels of the int8 KV type where pairs beat floats. It stores what `FloatTiles` does, with a scale for each
// chunk, so each chunk has its own sums of scores and its own rounding of the weights.
struct Int8Tiles : FloatTiles<Int8Storage>, PairProducts<Int8Tiles> {
  static constexpr Spin spin = spin_pairs;

  static FW_INLINE Ints pairs(const uint8_t* tile, int step, int column) {
    const uint8_t* const low = tile + step * kTile + column;
    return (Ints)(((Words)load_bytes(low) & 0xffff) | (Words)load_bytes(low + kHalf * kTile) << 16);
  }

  // The weights of the waves stay where `FloatTiles` puts them.
  static void prepare_query(const float* query, const float* cos_sin, int size, float scale, Waves waves,
                            float* output) {
    FloatTiles::prepare_query(query, cos_sin, size, scale, waves, output);
    round_query(output, (size + kTile - 1) / kTile * kTile, output);
  }

  template <int Rows>
  static __attribute__((noinline)) void attend(const SpanArguments& span, const SpanPass& pass, NextSpan& next,
                                               Partial* partials) {
    constexpr int kAtOnce = slices_at_once(Rows);
    alignas(64) int32_t words[kMostChunks][Rows][kHalf];  // the queries by chunk, and later the weights by block
    alignas(64) float scores[Rows][kSpan], row_scales[Rows];
    gather_queries(pass, span.chunks, words, row_scales);

    for (int block = 0; block < pass.blocks; ++block) {
      for (int chunk = 0; chunk < span.chunks; ++chunk) {
        const uint8_t* const keys = pass.tiles[block] + chunk * 2 * kBytes;
        FW_ROLLED for (int lane = 0; lane < kHalf; lane += kAtOnce * kLanes) {
          Ints sums[kAtOnce][Rows][2] = {};
          add_tile(sums, words[chunk], keys, lane, next, span.non_temporal);
          for_each_sum(sums, lane, [&](Ints sum, int row, int slot) {
            float* const own = scores[row] + block * kTile + slot;
            const Floats so_far = chunk ? load<Floats>(own) : Floats{};
            store(own, fma(to_floats(sum), scales_of(keys, slot) * row_scales[row], so_far));
          });
        }
      }
    }

    if (span.waves.count) add_waves<Rows>(span, pass, scores);
    to_softmax(pass, Rows, scores, partials);
    for (int chunk = 0; chunk < span.chunks; ++chunk) {
      to_weights(pass, chunk, Rows, scores, row_scales, words[0][0]);
      add_values(span, pass, chunk, words, row_scales, next, partials);
    }
  }

 private:
  static FW_INLINE Floats scales_of(const uint8_t* tile, int slot) { return load_halves(tile + kScalesAt + 2 * slot); }

  // Makes words of the weights times one chunk's scales of values, and gives each row's own scale.
  static __attribute__((noinline)) void to_weights(const SpanPass& pass, int chunk, int rows,
                                                   const float (*weights)[kSpan], float* scales, int32_t* words) {
    alignas(64) float value_scales[kSpan], scaled[kFloatTileRows][kSpan];
    const int count = pass.blocks * kTile;
    for (int at = 0; at < count; at += kLanes) {
      const uint8_t* const values = pass.tiles[at / kTile] + (chunk * 2 + 1) * kBytes;
      store(value_scales + at, clamp(scales_of(values, at % kTile), 0, kLargest));  // as in `Int16Tiles`
    }
    for (int row = 0; row < rows; ++row) {
      Floats largest[2] = {splat(1e-30f), splat(1e-30f)};
      for (int at = 0; at < count; at += 2 * kLanes) {
        FW_UNROLL for (int i = 0; i < 2; ++i) {
          const int own = at + i * kLanes;
          const Floats weight = load<Floats>(weights[row] + own) * load<Floats>(value_scales + own);
          store(scaled[row] + own, weight);
          largest[i] = max(largest[i], weight);
        }
      }
      scales[row] = max_lanes(max(largest[0], largest[1])) * (1 / kHighestWeight);
    }
    round_weights(scaled, scales, rows, pass.blocks, words);
  }
};
