// Matrix products: one outer loop over tiles, and an inner step for each kind of weight.
#pragma once

// How far ahead weights are asked for. A kernel that is faster than memory does best with a short lead, which
// leaves the stream to the hardware's prefetcher. A slower one needs a lead that covers memory's latency.
constexpr size_t kShortLead = 1024, kLongLead = 6144;

// Floating-point weights times fp32 activations.
template <Format F, class Columns>
struct FloatProduct {
  static constexpr size_t kBytes = kGroupBytes[int(F)];
  static constexpr int kTileRows = kFloatTileRows, kWideRows = 0, kShortLeadRows = 0;
  using Input = Channels<kGroup>;

  static FW_INLINE void prepare(const float* row, const Matrix&, int group, Input& input) {
    input = load<Input>(row + group * kGroup);
  }

  template <int Rows>
  static FW_INLINE void add_group(Pair (&sums)[Rows], const Input* inputs, const uint8_t* group, int lane,
                                  Prefetcher& prefetcher) {
    accumulate<kGroup>(sums, reinterpret_cast<const float*>(inputs), Columns{group}, lane, kGroup, prefetcher);
  }
};

// Without a dot product instruction, a lane holds two 16-bit sums for a whole group: one over channels 0
// and 1 of every four, and one over 2 and 3. They may wrap on the way, and are exact if they end in range.
// At 4 bits they do: 32 * 8 * 127 < 2^15. At 8 bits the scales are widened until they must.
struct NarrowSums {
  // A sum is at most the product of its factors' lengths, and 181 * 181 < 2^15. Rounding 32 values adds
  // less than 3 to a length.
  static constexpr float kLongest = 178;

  // Each lane's total over the lanes that go into the same sum.
  static FW_INLINE Floats gather(Floats x) {
    x += exchange<1>(x, kEachLane);
    return x + exchange<kLanes / 2>(x, kEachLane);
  }

  // The least magnitude that an activation of 127 may stand for.
  static FW_INLINE float full_scale(const Channels<kGroup>& channels, float largest) {
    Floats pairs{}, squares{};
    FW_UNROLL for (Floats part : channels.parts) {
      // A pair of products saturates rather than wraps, so its activations may add up to 128 at most.
      pairs = max(pairs, abs(part + exchange<1>(part, kEachLane)));
      const Floats relative = part * (1 / largest);  // so that no square overflows
      squares = fma(relative, relative, squares);
    }
    const float length = __builtin_sqrtf(max_lanes(gather(squares))) * largest;
    return max(max(largest, max_lanes(pairs)), length * (127 / kLongest));
  }

  static FW_INLINE int32_t both(Floats terms) {
    const Floats sums = gather(terms);
    return int32_t(uint16_t(int32_t(sums[0])) | uint32_t(int32_t(sums[2])) << 16);
  }
};

// Integer weights times 8-bit activations, each with a scale for every group.
template <Format F, int Bits>
struct IntegerProduct {
  using Product = Dot<Bits>;
  static constexpr size_t kBytes = kGroupBytes[int(F)];
  static constexpr int kTileRows = kRegisters == 32 ? 8 : Product::kNarrow ? 6 : 4;
  // Up to so many rows, a tile has the registers to span the panel, and reads its weights in order of address.
  static constexpr int kWideRows = kTileRows / kSlices;
  static constexpr int kShortLeadRows = Bits == 8 ? 3 / kSlices : 0;
  static constexpr bool kLimitsLengths = Product::kNarrow && Bits == 8;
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
    float largest = max(1e-30f, channels.largest_magnitude());
    if constexpr (kLimitsLengths) largest = NarrowSums::full_scale(channels, largest);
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

// A tile of inputs is [group][row], so that the inner loop reads it front to back.
template <class Product>
void prepare_tile(const Matrix& matrix, Rows source, int first_row, int rows, uint8_t* tile) {
  auto* inputs = reinterpret_cast<typename Product::Input*>(tile);
  for (int row = 0; row < rows; ++row) {
    const float* values = source.data + (first_row + row) * source.stride;
    for (int group = 0; group < matrix.groups; ++group) {
      Product::prepare(values, matrix, group, inputs[group * rows + row]);
    }
  }
}

FW_INLINE void write_output(Pair sum, const Epilogue& to, size_t row, int panel, int lane) {
  const int column = panel * kPanel + lane;
  if (to.bias) sum = {sum.low + load<Floats>(to.bias + column), sum.high + load<Floats>(to.bias + column + kHalf)};
  if (to.adapters && to.adapters[row]) {
    sum = add_low_rank(sum, *to.adapters[row], to.reduced.data + row * to.reduced.stride, panel, lane);
  }
  float* output = to.output.data + row * to.output.stride;
  if (to.gated) return store(output + panel * kHalf + lane, activate(to.activation, sum.low) * sum.high);
  if (to.activation != Activation::none) sum = {activate(to.activation, sum.low), activate(to.activation, sum.high)};
  if (to.residual.data) {
    const float* residual = to.residual.data + row * to.residual.stride + column;
    sum = {sum.low + load<Floats>(residual), sum.high + load<Floats>(residual + kHalf)};
  }
  store(output + column, sum.low);
  store(output + column + kHalf, sum.high);
}

// One copy serves every tile shape.
__attribute__((noinline)) void write_outputs(const Floats (*sums)[2], const Epilogue& to, int first_row, int rows,
                                             int panel, int lane) {
  for (int row = 0; row < rows; ++row) write_output({sums[row][0], sums[row][1]}, to, first_row + row, panel, lane);
}

// Another core may hold these lines. They arrive while the sums are worked out.
FW_INLINE void prefetch_outputs(const Epilogue& to, int first_row, int rows, int panel) {
  for (int row = first_row; row < first_row + rows; ++row) {
    const float* output = to.output.data + row * to.output.stride + panel * (to.gated ? kHalf : kPanel);
    __builtin_prefetch(output, 1);
    if (!to.gated) __builtin_prefetch(output + kHalf, 1);
  }
}

// How often a tile of so many rows goes over a panel, each time for other slices.
template <class Product>
constexpr int passes_of(int rows) {
  return rows == 0 ? 0 : rows <= Product::kWideRows ? 1 : kSlices;
}

template <class Product, int Rows>
__attribute__((noinline)) void multiply_tile(const Matrix& matrix, int panel, const typename Product::Input* inputs,
                                             int first_row, int lane, const Epilogue& epilogue, Prefetcher& shared) {
  constexpr int kSums = Rows * kSlices / passes_of<Product>(Rows);
  Prefetcher prefetcher = shared;
  const uint8_t* weights = matrix.data + size_t(panel) * matrix.groups * Product::kBytes;
  Pair sums[kSums] = {};
  for (int group = 0; group < matrix.groups; ++group) {
    Product::template add_group<Rows>(sums, inputs + group * Rows, weights + group * Product::kBytes, lane, prefetcher);
  }
  Floats finished[kSums][2];  // Passing `sums` itself would keep them out of registers all along.
  FW_UNROLL for (int i = 0; i < kSums; ++i) finished[i][0] = sums[i].low, finished[i][1] = sums[i].high;
  for (int i = 0; i < kSums; i += Rows, lane += kLanes) {
    write_outputs(finished + i, epilogue, first_row, Rows, panel, lane);
  }
  shared = prefetcher;
}

template <class Product>
void multiply_panel(const Matrix& matrix, int panel, const uint8_t* tiles, int first_row, int rows,
                    const Epilogue& epilogue) {
  constexpr int kTileRows = Product::kTileRows;
  // Only the first pass over a panel waits for memory, so the next panel is fetched evenly during all of them.
  const size_t passes = rows / kTileRows * passes_of<Product>(kTileRows) + passes_of<Product>(rows % kTileRows);
  const size_t bytes = matrix.groups * Product::kBytes;
  const size_t lead = rows <= Product::kShortLeadRows ? kShortLead : kLongLead;
  const uintptr_t end = reinterpret_cast<uintptr_t>(matrix.data) + (panel + 1) * bytes;
  Prefetcher prefetcher{end - bytes / passes + lead, (64 + passes - 1) / passes};
  for (int done = 0; done < rows; done += kTileRows) {
    const auto* inputs = reinterpret_cast<const typename Product::Input*>(tiles) + size_t(done) * matrix.groups;
    with_constant<kTileRows>(min(rows - done, kTileRows), [&]<int Rows>() {
      prefetch_outputs(epilogue, first_row + done, Rows, panel);
      for (int pass = 0; pass < passes_of<Product>(Rows); ++pass) {
        multiply_tile<Product, Rows>(matrix, panel, inputs, first_row + done, pass * kLanes, epilogue, prefetcher);
      }
    });
  }
}
