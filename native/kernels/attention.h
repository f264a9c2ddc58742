// The parts of attention that every KV type shares: passes over a span, masks, the softmax and its merging.
//
// A KV type supplies the rest, as `Tiles`: see float_attention.h and integer_attention.h.
#pragma once

constexpr int kMostChunks = kMaxHeadSize / kTile;

// A head's channels, padded with zeros to whole tiles.
struct HeadVector {
  float channels[kMaxHeadSize];

  FW_INLINE void pad(int size) {
    for (int c = size; c % kTile; ++c) channels[c] = 0;
  }
  FW_INLINE Channels<kTile> chunk(int index) const { return load<Channels<kTile>>(channels + index * kTile); }

  FW_INLINE void set(const float* from, int size) {
    __builtin_memcpy(channels, from, size * sizeof(float));
    pad(size);
  }

  FW_INLINE void set_with_rope(const float* __restrict from, const float* __restrict cos_sin, int size, float scale) {
    const int half = size / 2;
    for (int c = 0; c < half; ++c) {
      channels[c] = (from[c] * cos_sin[c] - from[half + c] * cos_sin[half + c]) * scale;
      channels[half + c] = (from[half + c] * cos_sin[c] + from[c] * cos_sin[half + c]) * scale;
    }
    pad(size);
  }
};

// The prefetching of the next span. Blocks lie far apart, so the hardware cannot guess the next. They are fetched in
// order of address, evenly over the reading of this span, and never faster.
class NextSpan {
 public:
  NextSpan(const SpanArguments& span, size_t tile_bytes, int passes)
      : blocks_(*span.next), head_bytes_(span.chunks * 2 * tile_bytes) {
    const size_t slices = max(1, span.blocks->count * passes * kSlices);
    slice_bytes_ = min(tile_bytes / kSlices, (tile_bytes + tile_bytes / 8) * blocks_.count / slices);
  }

  // For some slices of one tile. It is to be advanced `Lines` times.
  template <int Lines = kTile>
  FW_INLINE Prefetcher share(int slices = 1) {
    if (block_ == blocks_.count) return {reinterpret_cast<uintptr_t>(this), 0};
    const size_t bytes = slices * slice_bytes_;
    const Prefetcher prefetcher{reinterpret_cast<uintptr_t>(blocks_.tiles[block_]) + offset_, bytes / Lines};
    if ((offset_ += bytes) >= head_bytes_) offset_ = 0, ++block_;
    return prefetcher;
  }

 private:
  const SpanBlocks& blocks_;
  const size_t head_bytes_;
  size_t slice_bytes_, offset_ = 0;
  int block_ = 0;
};

// The rows that go over a span together, and the blocks that any of them sees.
struct SpanPass {
  const QueryRow* rows;
  const uint8_t* const* tiles;
  int first, blocks;
  int end;  // Later positions hold whatever was there before.
};

// Adds the bias to one row's scores, hides the positions that it does not see, and returns the top score.
FW_INLINE float finish_scores(float* scores, const SpanPass& pass, const QueryRow& row) {
  const int first = pass.first * kTile, count = pass.blocks * kTile, begin = row.begin - first, end = row.end - first;
  for (int start = 0; row.bias.middle && start < count; start += kTile) {
    const ScoreBias& bias = row.bias;
    const float* gains = bias.middle + max(-bias.radius - kTile, min(first + start - bias.position, bias.radius));
    FW_UNROLL for (int at = 0; at < kTile; at += kLanes) {
      store(scores + start + at, load<Floats>(scores + start + at) + load<Floats>(gains + at));
    }
  }
  for (int at = 0; at < min(begin, count); at += kLanes) {
    store(scores + at, at + kLaneNumbers < begin ? splat(-kInfinity) : load<Floats>(scores + at));
  }
  for (int at = max(end, 0) / kLanes * kLanes; at < count; at += kLanes) {
    store(scores + at, at + kLaneNumbers < end ? load<Floats>(scores + at) : splat(-kInfinity));
  }
  Floats tops[2] = {splat(-kInfinity), splat(-kInfinity)};
  for (int start = 0; start < count; start += kTile) {
    FW_UNROLL for (int i = 0; i < kTile / kLanes; ++i) {
      tops[i % 2] = max(tops[i % 2], load<Floats>(scores + start + i * kLanes));
    }
  }
  return max_lanes(max(tops[0], tops[1]));
}

// Calls keep(index, weight) for each vector of one row's scores, and returns the sum of the weights. Hidden positions
// get exactly 0, so sums are the same whichever blocks the other rows of the pass brought in.
template <class Keep>
FW_INLINE float softmax_weights(const float* scores, int blocks, float top, const Keep& keep) {
  const Floats base = splat(top == -kInfinity ? 0 : top);
  Floats sum{};
  const auto take = [&]<int Count>(int start) __attribute__((always_inline)) {
    Floats weights[Count];
    FW_UNROLL for (int i = 0; i < Count; ++i) weights[i] = load<Floats>(scores + start + i * kLanes) - base;
    exp2(weights);
    FW_UNROLL for (int i = 0; i < Count; ++i) keep(start + i * kLanes, weights[i]), sum += weights[i];
  };
  int start = 0;
  for (; start + 4 * kLanes <= blocks * kTile; start += 4 * kLanes) take.template operator()<4>(start);
  if (kLanes == 16 && blocks % 2) take.template operator()<2>(start);
  return sum_lanes(sum);
}

// Turns each row's scores into weights, in place.
__attribute__((noinline)) void to_softmax(const SpanPass& pass, int rows, float (*scores)[kSpan], Partial* partials) {
  for (int row = 0; row < rows; ++row) partials[row].top = finish_scores(scores[row], pass, pass.rows[row]);
  for (int row = 0; row < rows; ++row) {
    const auto keep = [&](int at, Floats weight) { store(scores[row] + at, weight); };
    partials[row].weight = softmax_weights(scores[row], pass.blocks, partials[row].top, keep);
  }
}

// Skipping a partial that saw nothing keeps the result exact.
void merge(Partial& total, const Partial& next, int chunks) {
  if (next.weight == 0) return;
  if (total.weight == 0) {
    for (int c = 0; c < chunks * kTile; c += kTile) store(total.values + c, load<Channels<kTile>>(next.values + c));
    total.top = next.top;
    total.weight = next.weight;
    return;
  }
  const Floats rise = splat(next.top - total.top), shrunk = exp2(-abs(rise));
  const Floats kept = rise > 0.0f ? shrunk : splat(1.0f), added = rise > 0.0f ? splat(1.0f) : shrunk;
  for (int c = 0; c < chunks * kTile; c += kLanes) {
    store(total.values + c, fma(load<Floats>(next.values + c), added, load<Floats>(total.values + c) * kept));
  }
  total.top = max(total.top, next.top);
  total.weight = total.weight * kept[0] + next.weight * added[0];
}

template <class Tiles>
void attend(const SpanArguments& span) {
  const SpanBlocks& blocks = *span.blocks;
  const int start = blocks.first * kTile, stop = start + blocks.count * kTile;
  int passes = (span.row_count + kFloatTileRows - 1) / kFloatTileRows;
  NextSpan next(span, Tiles::kBytes, passes);
  for (int done = 0, count; passes > 0; done += count, --passes) {
    count = (span.row_count - done) / passes;
    const QueryRow* const rows = span.rows + done;
    int begin = stop, end = start;
    for (const QueryRow* row = rows; row < rows + count; ++row) {
      const int own_begin = max(row->begin, start), own_end = min(row->end, stop);
      if (own_begin < own_end) begin = min(begin, own_begin), end = max(end, own_end);
    }
    if (begin >= end) continue;
    const int first = begin / kTile;
    const SpanPass pass{rows, blocks.tiles + (first - blocks.first), first, (end - 1) / kTile - first + 1, end};
    alignas(64) Partial partials[kFloatTileRows];
    with_constant<kFloatTileRows>(count, [&]<int Rows>() { Tiles::template attend<Rows>(span, pass, next, partials); });
    for (int row = 0; row < count; ++row) merge(*rows[row].total, partials[row], span.chunks);
  }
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

template <class Tiles>
constexpr AttentionKernels kAttention = {Tiles::store_position, Tiles::prepare_query, attend<Tiles>, merge,
                                         finish<Tiles>,         Tiles::spin};
