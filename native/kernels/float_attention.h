// Attention that widens the cache to fp32, for the types that integer_attention.h does not take. Scores and weighted
// values are both products with 32 by 32 tiles.
#pragma once

// The `Codes` types are what a scaled tile can hold. `widen` reads a slice of a row, and `put` writes one column.
// The largest of a position's channels is scaled to `kExtent`.
template <int Bits>
struct IntegerCodes {
  static constexpr int kRowBytes = kTile * Bits / 8;
  // With few levels, clipping the largest value a little costs less than a coarser step for all.
  static constexpr float kHighest = (1 << (Bits - 1)) - 1, kExtent = Bits == 4 ? 7.5f : kHighest;

  static FW_INLINE Ints encode(Floats x) { return round_to_ints(clamp(x, -kHighest - 1, kHighest)); }

  static FW_INLINE Pair widen(const uint8_t* row, int lane) {
    const Ints first = load_bytes(row + lane);
    return {to_floats(Bits == 8 ? first : (Ints)((Words)first << 28) >> 28),
            to_floats(Bits == 8 ? load_bytes(row + lane + kHalf) : first >> 4)};
  }

  static FW_INLINE void put(uint8_t* row, int column, uint8_t code) {
    if constexpr (Bits == 8) {
      row[column] = code;
    } else {
      uint8_t& both = row[column % kHalf];
      both = column < kHalf ? (both & 0xf0) | (code & 0x0f) : (both & 0x0f) | code << 4;
    }
  }
};

struct E4M3Codes {
  static constexpr int kRowBytes = kTile;
  static constexpr float kExtent = kLargestE4M3;

  static FW_INLINE Ints encode(Floats x) { return round_to_e4m3(x); }

  static FW_INLINE Pair widen(const uint8_t* row, int lane) {
    const Halves pairs = load<Halves>(row + 2 * lane);
    return {widen_e4m3(pairs << 8), widen_e4m3(pairs)};
  }

  static FW_INLINE void put(uint8_t* row, int column, uint8_t code) { row[fp8_byte_of(column)] = code; }
};

// A view of a scaled tile. A scale belongs to a position: a lane of a key tile, a depth of a value tile.
template <class Codes, bool IsKeys>
struct ScaledColumns {
  static constexpr int kStepBytes = Codes::kRowBytes;
  const uint8_t* data;
  const float* scales;

  FW_INLINE Pair at(int depth, int lane) const {
    const auto [low, high] = Codes::widen(data + depth * kStepBytes, lane);
    if constexpr (IsKeys) return {low * load<Floats>(scales + lane), high * load<Floats>(scales + lane + kHalf)};
    else return {low * scales[depth], high * scales[depth]};
  }
};

// The reading and writing of fp16 KV tiles.
struct HalfStorage {
  static constexpr size_t kBytes = kTileBytes[int(KVType::f16)];
  static constexpr bool kRotated = false;

  template <bool IsKeys>
  static FW_INLINE F16Columns columns(const uint8_t* tile, float*) {
    return {tile};
  }

  template <bool IsKeys>
  static FW_INLINE void put(uint8_t* tile, int slot, Channels<kTile> channels) {
    uint16_t halves[kTile];
    for (int i = 0; i < channels.kVectors; ++i) {
      store_halves(halves + i * kLanes, clamp(channels.parts[i], -kLargestHalf, kLargestHalf));
    }
    for (int c = 0; c < kTile; ++c) store(tile + 2 * (IsKeys ? c * kTile + slot : slot * kTile + c), halves[c]);
  }
};

// The reading and writing of int8, int4 or fp8 KV tiles.
template <KVType Type, class Codes>
struct RotatedStorage {
  static constexpr size_t kBytes = kTileBytes[int(Type)], kScalesAt = kBytes - 2 * kTile;
  static constexpr bool kRotated = true;

  template <bool IsKeys>
  static FW_INLINE ScaledColumns<Codes, IsKeys> columns(const uint8_t* tile, float* scales) {
    FW_UNROLL for (int i = 0; i < kTile; i += kLanes) store(scales + i, load_halves(tile + kScalesAt + 2 * i));
    return {tile, scales};
  }

  template <bool IsKeys>
  static FW_INLINE void put(uint8_t* tile, int slot, Channels<kTile> channels) {
    channels.rotate();
    const Floats scale = round_to_half(splat(max(channels.largest_magnitude() / Codes::kExtent, 0x1p-24f)));
    uint16_t halves[kLanes];
    store_halves(halves, scale);
    store(tile + kScalesAt + 2 * slot, halves[0]);
    uint8_t codes[kTile];
    for (int i = 0; i < channels.kVectors; ++i) {
      store_bytes(codes + i * kLanes, Codes::encode(channels.parts[i] / scale));
    }
    for (int c = 0; c < kTile; ++c) {
      Codes::put(tile + (IsKeys ? c : slot) * Codes::kRowBytes, IsKeys ? slot : c, codes[c]);
    }
  }
};

using Int8Storage = RotatedStorage<KVType::int8, IntegerCodes<8>>;

// A wave's cosine, within 5e-5, at positions that lie `offsets` past the start of a block.
FW_INLINE Floats cosine(const Wave& wave, int block, Words offsets) {
  const uint32_t start = wave.phase + uint32_t(wave.rate * uint64_t(block * kTile) >> 32);
  const Floats turns = to_floats((Ints)(start + offsets * uint32_t(wave.rate >> 32))) * 0x1p-32f;
  Floats sum = splat(45.595549f);
  for (float term : {-82.378033f, 64.669441f, -19.730842f, 0.99995823f}) sum = fma(sum, turns * turns, splat(term));
  return sum;
}

// The cosines of some waves over one block, as a tile of keys.
struct WaveColumns {
  static constexpr int kStepBytes = 0;
  const Wave* waves;
  int block;
  const Words (*offsets)[kTile / kLanes];  // for each axis

  FW_INLINE Pair at(int depth, int lane) const {
    const Wave& wave = waves[depth];
    const Words* const own = offsets[wave.axis] + lane / kLanes;
    return {cosine(wave, block, own[0]), cosine(wave, block, own[kSlices])};
  }
};

// Gives the scores back what `store_position` took from the keys. A query's weights of the waves follow its chunks.
template <int Rows>
__attribute__((noinline)) void add_waves(const SpanArguments& span, const SpanPass& pass, float (*scores)[kSpan]) {
  alignas(64) float weights[kMostChunks][Rows][kTile];
  for (int chunk = 0; chunk * kTile < span.waves.count; ++chunk) {
    for (int row = 0; row < Rows; ++row) {
      store(weights[chunk][row], load<Channels<kTile>>(pass.rows[row].query + (span.chunks + chunk) * kTile));
    }
  }
  Prefetcher none{};
  for (int block = 0; block < pass.blocks; ++block) {
    const int shifts_at = (pass.first - span.blocks->first + block) * kTile;
    Words offsets[kAxes][kTile / kLanes];
    for (int axis = 0; axis < kAxes; ++axis) {
      for (int slot = 0; slot < kTile; slot += kLanes) {
        const Words shifts = span.shifts ? load<Words>(span.shifts[axis] + shifts_at + slot) : Words{};
        offsets[axis][slot / kLanes] = (Words)(slot + kLaneNumbers) + shifts;
      }
    }
    const auto of_row = [&](int row) { return reinterpret_cast<uint8_t*>(scores[row] + block * kTile); };
    for (int lane = 0; lane < kHalf; lane += kLanes) {
      Pair sums[Rows];
      FW_UNROLL for (int row = 0; row < Rows; ++row) sums[row] = F32Columns{of_row(row)}.at(0, lane);
      for (int first = 0; first < span.waves.count; first += kTile) {
        const WaveColumns columns{span.waves.data + first, pass.first + block, offsets};
        accumulate<kTile>(sums, weights[first / kTile][0], columns, lane, min(kTile, span.waves.count - first), none);
      }
      FW_UNROLL for (int row = 0; row < Rows; ++row) F32Columns::put(of_row(row), lane, sums[row]);
    }
  }
}

// The kernels of a KV type whose `Storage` can be read as fp32.
template <class Storage>
struct FloatTiles : Storage {
  using Storage::kBytes;
  static constexpr Spin spin = spin_floats;

  static void store_position(uint8_t* tiles, int slot, const float* key, const float* value, const float* cos_sin,
                             int size, Waves waves, int position, const int32_t* shifts) {
    HeadVector keys, values;
    keys.set_with_rope(key, cos_sin, size, 1);
    for (const Wave* wave = waves.data; wave < waves.data + waves.count; ++wave) {
      const uint32_t offset = uint32_t(position % kTile) + shifts[wave->axis];
      keys.channels[wave->channel] -= wave->amplitude * cosine(*wave, position / kTile, offset + Words{})[0];
    }
    values.set(value, size);
    for (int chunk = 0; chunk * kTile < size; ++chunk, tiles += 2 * kBytes) {
      Storage::template put<true>(tiles, slot, keys.chunk(chunk));
      Storage::template put<false>(tiles + kBytes, slot, values.chunk(chunk));
    }
  }

  // Queries carry the softmax's scale, and scores come out as powers of two.
  static void prepare_query(const float* query, const float* cos_sin, int size, float scale, Waves waves,
                            float* output) {
    HeadVector with_rope;
    with_rope.set_with_rope(query, cos_sin, size, kLog2E * scale);
    for (int chunk = 0; chunk * kTile < size; ++chunk, output += kTile) {
      Channels<kTile> channels = with_rope.chunk(chunk);
      if (Storage::kRotated) channels.rotate();
      store(output, channels);
    }
    for (int i = 0; i < waves.count; ++i)
      output[i] = with_rope.channels[waves.data[i].channel] * waves.data[i].amplitude;
  }

  template <int Rows>
  static __attribute__((noinline)) void attend(const SpanArguments& span, const SpanPass& pass, NextSpan& next,
                                               Partial* partials) {
    const auto keys = [&](int block, int chunk) { return pass.tiles[block] + chunk * 2 * kBytes; };
    alignas(64) float queries[kMostChunks][Rows][kTile], scores[Rows][kSpan], scales[kTile];
    for (int chunk = 0; chunk < span.chunks; ++chunk) {
      for (int row = 0; row < Rows; ++row) {
        store(queries[chunk][row], load<Channels<kTile>>(pass.rows[row].query + chunk * kTile));
      }
    }

    for (int block = 0; block < pass.blocks; ++block) {
      for (int lane = 0; lane < kHalf; lane += kLanes) {
        Pair sums[Rows] = {};
        for (int chunk = 0; chunk < span.chunks; ++chunk) {
          Prefetcher prefetcher = next.share();
          const auto columns = Storage::template columns<true>(keys(block, chunk), scales);
          accumulate<kTile>(sums, queries[chunk][0], columns, lane, kTile, prefetcher);
        }
        FW_UNROLL for (int row = 0; row < Rows; ++row) {
          F32Columns::put(reinterpret_cast<uint8_t*>(scores[row] + block * kTile), lane, sums[row]);
        }
      }
    }

    if (Storage::kRotated && span.waves.count) add_waves<Rows>(span, pass, scores);
    to_softmax(pass, Rows, scores, partials);

    for (int chunk = 0; chunk < span.chunks; ++chunk) {
      for (int lane = 0; lane < kHalf; lane += kLanes) {
        Pair sums[Rows] = {};
        for (int block = 0; block < pass.blocks; ++block) {
          Prefetcher prefetcher = next.share();
          const auto columns = Storage::template columns<false>(keys(block, chunk) + kBytes, scales);
          const int slots = min(kTile, pass.end - (pass.first + block) * kTile);
          accumulate<kSpan>(sums, scores[0] + block * kTile, columns, lane, slots, prefetcher);
          // A block that is not full still owes the next span its whole share.
          for (int slot = slots; slot < kTile; ++slot) prefetcher.advance<1>();
        }
        FW_UNROLL for (int row = 0; row < Rows; ++row) {
          F32Columns::put(reinterpret_cast<uint8_t*>(partials[row].values + chunk * kTile), lane, sums[row]);
        }
      }
    }
  }
};
