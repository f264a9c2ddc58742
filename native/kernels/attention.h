// Attention over the paged cache. Scores and weighted values are both products with 32 by 32 tiles.
#pragma once

// A view of an integer tile. A scale belongs to a position: a lane of a key tile, a depth of a value tile.
template <int Bits, bool IsKeys>
struct IntegerColumns {
  static constexpr int kStepBytes = kTile * Bits / 8;
  const uint8_t* data;
  const float* scales;

  FW_INLINE Pair at(int depth, int lane) const {
    const uint8_t* from = data + depth * kStepBytes + lane;
    const Ints first = load_bytes(from);
    const Floats low = to_floats(Bits == 8 ? first : (Ints)((Words)first << 28) >> 28);
    const Floats high = to_floats(Bits == 8 ? load_bytes(from + kHalf) : first >> 4);
    if constexpr (IsKeys) return {low * load<Floats>(scales + lane), high * load<Floats>(scales + lane + kHalf)};
    else return {low * scales[depth], high * scales[depth]};
  }
};

// The reading and writing of fp16 KV tiles.
struct HalfTiles {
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

// The reading and writing of int8 or int4 KV tiles.
template <KVType Type, int Bits>
struct IntegerTiles {
  static constexpr size_t kBytes = kTileBytes[int(Type)], kScalesAt = kBytes - 2 * kTile;
  static constexpr bool kRotated = true;
  // With few levels, clipping the largest value a little costs less than a coarser step for all.
  static constexpr float kHighest = (1 << (Bits - 1)) - 1, kExtent = Bits == 4 ? 7.5f : kHighest;

  template <bool IsKeys>
  static FW_INLINE IntegerColumns<Bits, IsKeys> columns(const uint8_t* tile, float* scales) {
    FW_UNROLL for (int i = 0; i < kTile; i += kLanes) store(scales + i, load_halves(tile + kScalesAt + 2 * i));
    return {tile, scales};
  }

  template <bool IsKeys>
  static FW_INLINE void put(uint8_t* tile, int slot, Channels<kTile> channels) {
    channels.rotate();
    const Floats scale = round_to_half(splat(max(channels.largest_magnitude() / kExtent, 0x1p-24f)));
    uint16_t halves[kLanes];
    store_halves(halves, scale);
    store(tile + kScalesAt + 2 * slot, halves[0]);
    uint8_t levels[kTile];
    for (int i = 0; i < channels.kVectors; ++i) {
      store_bytes(levels + i * kLanes, round_to_ints(clamp(channels.parts[i] / scale, -kHighest - 1, kHighest)));
    }
    for (int c = 0; c < kTile; ++c) {
      const int depth = IsKeys ? c : slot, column = IsKeys ? slot : c;
      if constexpr (Bits == 8) {
        tile[depth * kTile + column] = levels[c];
      } else {
        uint8_t& both = tile[depth * kHalf + column % kHalf];
        both = column < kHalf ? (both & 0xf0) | (levels[c] & 0x0f) : (both & 0x0f) | levels[c] << 4;
      }
    }
  }
};

// A head's channels, padded with zeros to whole tiles.
struct HeadVector {
  float channels[kMaxHeadSize];

  FW_INLINE void pad(int size) {
    for (int c = size; c % kTile; ++c) channels[c] = 0;
  }
  FW_INLINE Channels<kTile> chunk(int index) const { return load<Channels<kTile>>(channels + index * kTile); }

  FW_INLINE void set_with_rope(const float* __restrict from, const float* __restrict cos_sin, int size, float scale) {
    const int half = size / 2;
    for (int c = 0; c < half; ++c) {
      channels[c] = (from[c] * cos_sin[c] - from[half + c] * cos_sin[half + c]) * scale;
      channels[half + c] = (from[half + c] * cos_sin[c] + from[c] * cos_sin[half + c]) * scale;
    }
    pad(size);
  }
};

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

template <class Tiles>
void store_position(uint8_t* tiles, int slot, const float* key, const float* value, const float* cos_sin, int size,
                    Waves waves, int position, const int32_t* shifts) {
  HeadVector keys, values;
  keys.set_with_rope(key, cos_sin, size, 1);
  for (const Wave* wave = waves.data; wave < waves.data + waves.count; ++wave) {
    const uint32_t offset = uint32_t(position % kTile) + shifts[wave->axis];
    keys.channels[wave->channel] -= wave->amplitude * cosine(*wave, position / kTile, offset + Words{})[0];
  }
  __builtin_memcpy(values.channels, value, size * sizeof(float));
  values.pad(size);
  for (int chunk = 0; chunk * kTile < size; ++chunk, tiles += 2 * Tiles::kBytes) {
    Tiles::template put<true>(tiles, slot, keys.chunk(chunk));
    Tiles::template put<false>(tiles + Tiles::kBytes, slot, values.chunk(chunk));
  }
}

// Queries carry the softmax's scale, and scores come out as powers of two.
template <class Tiles>
void prepare_query(const float* query, const float* cos_sin, int size, float scale, Waves waves, float* output,
                   size_t chunk_stride) {
  HeadVector with_rope;
  with_rope.set_with_rope(query, cos_sin, size, kLog2E * scale);
  for (int chunk = 0; chunk * kTile < size; ++chunk, output += chunk_stride) {
    Channels<kTile> channels = with_rope.chunk(chunk);
    if (Tiles::kRotated) channels.rotate();
    store(output, channels);
  }
  for (int i = 0; i < waves.count; ++i) {
    output[i / kTile * chunk_stride + i % kTile] = with_rope.channels[waves.data[i].channel] * waves.data[i].amplitude;
  }
}

// Gives the scores back what store_position took from the keys.
template <int Rows>
__attribute__((noinline)) void add_waves(const SpanArguments& span, float (*scores)[Rows][kTile]) {
  Prefetcher none{};
  for (int block = 0; block < span.blocks->count; ++block) {
    Words offsets[kAxes][kTile / kLanes];
    for (int axis = 0; axis < kAxes; ++axis) {
      for (int slot = 0; slot < kTile; slot += kLanes) {
        const Words shifts = span.shifts ? load<Words>(span.shifts[axis] + block * kTile + slot) : Words{};
        offsets[axis][slot / kLanes] = (Words)(slot + kLaneNumbers) + shifts;
      }
    }
    for (int lane = 0; lane < kHalf; lane += kLanes) {
      Pair sums[Rows];
      FW_UNROLL for (int row = 0; row < Rows; ++row) {
        sums[row] = F32Columns{reinterpret_cast<const uint8_t*>(scores[block][row])}.at(0, lane);
      }
      for (int first = 0; first < span.waves.count; first += kTile) {
        const float* const weights = span.queries + (span.chunks + first / kTile) * span.chunk_stride;
        const WaveColumns columns{span.waves.data + first, span.blocks->first + block, offsets};
        accumulate<kTile>(sums, weights, columns, lane, min(kTile, span.waves.count - first), none);
      }
      FW_UNROLL for (int row = 0; row < Rows; ++row) {
        F32Columns::put(reinterpret_cast<uint8_t*>(scores[block][row]), lane, sums[row]);
      }
    }
  }
}

FW_INLINE void add_bias(float* scores, int block_stride, int first_block, int blocks, const ScoreBias& bias) {
  for (int block = 0; block < blocks; ++block) {
    const int distance = (first_block + block) * kTile - bias.position;
    const float* gains = bias.middle + max(-bias.radius - kTile, min(distance, bias.radius));
    FW_UNROLL for (int slot = 0; slot < kTile; slot += kLanes) {
      float* at = scores + block * block_stride + slot;
      store(at, load<Floats>(at) + load<Floats>(gains + slot));
    }
  }
}

// Turns one row's scores into weights in place. Positions it does not see get exactly 0, so the
// sums are the same whichever blocks the other rows of its tile brought in.
FW_INLINE void softmax_weights(float* scores, int block_stride, int first_block, int blocks, int begin, int end,
                               Partial& partial) {
  Floats tops = splat(-kInfinity), weights{};
  for (int block = 0; block < blocks; ++block) {
    const int start = (first_block + block) * kTile;
    const bool whole = begin <= start && start + kTile <= end;
    FW_UNROLL for (int slot = 0; slot < kTile; slot += kLanes) {
      float* at = scores + block * block_stride + slot;
      const Ints positions = start + slot + kLaneNumbers;
      if (!whole) store(at, (Words)(positions - begin) < uint32_t(end - begin) ? load<Floats>(at) : splat(-kInfinity));
      tops = max(tops, load<Floats>(at));
    }
  }
  partial.top = max_lanes(tops);
  const float top = begin < end ? partial.top : 0;
  for (int block = 0; block < blocks; ++block) {
    FW_UNROLL for (int slot = 0; slot < kTile; slot += kLanes) {
      float* at = scores + block * block_stride + slot;
      const Floats weight = exp2(load<Floats>(at) - top);
      store(at, weight);
      weights += weight;
    }
  }
  partial.weight = sum_lanes(weights);
}

// The prefetching of the next span. Blocks lie far apart, so the hardware cannot guess the next. For each tile that
// is read, one of the next span is fetched, in order of address.
template <class Tiles>
class NextSpan {
 public:
  explicit NextSpan(const SpanArguments& span) : blocks_(*span.next), head_bytes_(span.chunks * 2 * Tiles::kBytes) {}

  // For one slice of one tile.
  FW_INLINE Prefetcher share() {
    constexpr size_t kShare = Tiles::kBytes / kSlices;
    if (block_ == blocks_.count) return {reinterpret_cast<uintptr_t>(this), 0};
    const Prefetcher prefetcher{reinterpret_cast<uintptr_t>(blocks_.tiles[block_]) + offset_, kShare / kTile};
    if ((offset_ += kShare) == head_bytes_) offset_ = 0, ++block_;
    return prefetcher;
  }

 private:
  const SpanBlocks& blocks_;
  const size_t head_bytes_;
  size_t offset_ = 0;
  int block_ = 0;
};

template <class Tiles, int Rows>
__attribute__((noinline)) void attend_rows(const SpanArguments& span, int end, Partial* partials) {
  const int first = span.blocks->first, blocks = span.blocks->count;
  const auto keys = [&](int block, int chunk) { return span.blocks->tiles[block] + chunk * 2 * Tiles::kBytes; };
  alignas(64) float scores[kSpan / kTile][Rows][kTile], scales[kTile];
  NextSpan<Tiles> next(span);

  for (int block = 0; block < blocks; ++block) {
    for (int lane = 0; lane < kHalf; lane += kLanes) {
      Pair sums[Rows] = {};
      for (int chunk = 0; chunk < span.chunks; ++chunk) {
        Prefetcher prefetcher = next.share();
        const auto columns = Tiles::template columns<true>(keys(block, chunk), scales);
        accumulate<kTile>(sums, span.queries + chunk * span.chunk_stride, columns, lane, kTile, prefetcher);
      }
      FW_UNROLL for (int row = 0; row < Rows; ++row) {
        F32Columns::put(reinterpret_cast<uint8_t*>(scores[block][row]), lane, sums[row]);
      }
    }
  }

  if (Tiles::kRotated && span.waves.count) add_waves<Rows>(span, scores);
  for (int row = 0; row < Rows; ++row) {
    float* const own = &scores[0][0][0] + row * kTile;
    if (span.biases) add_bias(own, Rows * kTile, first, blocks, span.biases[row]);
    softmax_weights(own, Rows * kTile, first, blocks, span.begins[row], span.ends[row], partials[row]);
  }

  for (int chunk = 0; chunk < span.chunks; ++chunk) {
    for (int lane = 0; lane < kHalf; lane += kLanes) {
      Pair sums[Rows] = {};
      for (int block = 0; block < blocks; ++block) {
        Prefetcher prefetcher = next.share();
        const auto columns = Tiles::template columns<false>(keys(block, chunk) + Tiles::kBytes, scales);
        const int slots = min(kTile, end - (first + block) * kTile);
        accumulate<kTile>(sums, scores[block][0], columns, lane, slots, prefetcher);
        // A block that is not full still owes the next span its whole share.
        for (int slot = slots; slot < kTile; ++slot) prefetcher.advance<1>();
      }
      FW_UNROLL for (int row = 0; row < Rows; ++row) {
        F32Columns::put(reinterpret_cast<uint8_t*>(partials[row].values + chunk * kTile), lane, sums[row]);
      }
    }
  }
}

template <class Tiles>
void attend(const SpanArguments& span, Partial* partials) {
  int end = 0;
  for (int row = 0; row < span.rows; ++row) {
    partials[row].weight = 0;
    if (span.begins[row] < span.ends[row]) end = max(end, span.ends[row]);
  }
  if (end == 0) return;
  with_constant<kFloatTileRows>(span.rows, [&]<int Rows>() { attend_rows<Tiles, Rows>(span, end, partials); });
}

// A weight of 0 marks a partial that saw nothing. Skipping those keeps the result exact.
void merge(Partial& total, const Partial& next, int chunks) {
  if (next.weight == 0) return;
  if (total.weight == 0) {
    __builtin_memcpy(total.values, next.values, chunks * kTile * sizeof(float));
    total.top = next.top;
    total.weight = next.weight;
    return;
  }
  const float top = max(total.top, next.top);
  const Floats kept = exp2(splat(total.top - top)), added = exp2(splat(next.top - top));
  for (int c = 0; c < chunks * kTile; c += kLanes) {
    store(total.values + c, fma(load<Floats>(next.values + c), added, load<Floats>(total.values + c) * kept));
  }
  total.top = top;
  total.weight = total.weight * kept[0] + next.weight * added[0];
}

template <class Tiles>
void finish(const Partial& total, int size, float* output) {
  for (int start = 0; start < size; start += kTile) {
    auto channels = load<Channels<kTile>>(total.values + start);
    if (Tiles::kRotated) channels.rotate();
    for (Floats& part : channels.parts) part *= 1 / total.weight;
    if (start + kTile <= size) store(output + start, channels);
    else __builtin_memcpy(output + start, &channels, (size - start) * sizeof(float));
  }
}
