// Matrix products: one outer loop over tiles, and an inner step for each kind of weight.
#pragma once

constexpr size_t kPrefetchDistance = 2048;

// Unquantized weights times fp32 activations.
template <Format F, class Columns>
struct FloatProduct {
  static constexpr size_t kBytes = kGroupBytes[int(F)];
  static constexpr int kTileRows = kFloatTileRows;
  using Input = Channels<kGroup>;

  static FW_INLINE void prepare(const float* values, const Matrix&, int, Input& input) {
    input = load<Input>(values);
  }

  template <int Rows>
  static FW_INLINE void add_group(Pair (&sums)[Rows], const Input* inputs, const uint8_t* group, int lane,
                                  Prefetcher& prefetcher) {
    accumulate<kGroup>(sums, reinterpret_cast<const float*>(inputs), Columns{group}, lane, kGroup, prefetcher);
  }
};

// Integer weights times 8-bit activations, each with a scale for every group.
template <Format F, int Bits>
struct IntegerProduct {
  using Product = Dot<Bits>;
  static constexpr size_t kBytes = kGroupBytes[int(F)];
  static constexpr int kTileRows = kRegisters == 32 ? 8 : 4;
  static constexpr int kStepBytes = kPanel * 4 * Bits / 8;
  static constexpr int kSteps = kGroup / 4;
  static constexpr int kStepsToSettle = 8;

  struct Input {
    int8_t values[kGroup];
    float scale;
    int32_t correction;
  };

  static FW_INLINE void prepare(const float* values, const Matrix& matrix, int group, Input& input) {
    auto channels = load<Channels<kGroup>>(values);
    channels.scale(matrix.input_scales + group * kGroup);
    channels.rotate();
    const float largest = max(1e-30f, channels.largest_magnitude()), inverse = 127 / largest;
    Ints sum{};
    FW_UNROLL for (int i = 0; i < channels.kVectors; ++i) {
      const Ints rounded = round_to_ints(channels.parts[i] * inverse);
      store_bytes(input.values + i * kLanes, rounded);
      sum += (rounded << 24) >> 24;
    }
    input.scale = largest * (1.0f / 127);
    input.correction = -Product::kOffset * int32_t(sum_lanes(to_floats(sum)));
  }

  struct Stored {
    Ints low, high;
  };

  static FW_INLINE Stored read(const uint8_t* step, int lane) {
    const Ints first = load<Ints>(step + lane * 4);
    if constexpr (Bits == 8) return {first, load<Ints>(step + lane * 4 + 64)};
    else return {first & 0x0f0f0f0f, (first >> 4) & 0x0f0f0f0f};
  }

  template <int Rows>
  static FW_INLINE void add_group(Pair (&sums)[Rows], const Input* inputs, const uint8_t* group, int lane,
                                  Prefetcher& prefetcher) {
    typename Product::Sum low[Rows], high[Rows];
    FW_UNROLL for (int row = 0; row < Rows; ++row) low[row] = high[row] = Product::start(inputs[row].correction);
    FW_UNROLL for (int step = 0; step < kSteps; ++step) {
      prefetcher.advance<kStepBytes / 64>();
      const Stored stored = read(group + step * kStepBytes, lane);
      const auto low_weights = Product::prepare(stored.low), high_weights = Product::prepare(stored.high);
      FW_UNROLL for (int row = 0; row < Rows; ++row) {
        const Ints four = splat(load<int32_t>(inputs[row].values + step * 4));
        Product::add(low[row], low_weights, four);
        Product::add(high[row], high_weights, four);
        if ((step + 1) % kStepsToSettle == 0) Product::settle(low[row]), Product::settle(high[row]);
      }
    }
    prefetcher.advance<1>();
    const Pair scales = F16Columns{group + kSteps * kStepBytes}.at(0, lane);
    FW_UNROLL for (int row = 0; row < Rows; ++row) {
      const Floats scale = splat(inputs[row].scale);
      sums[row].low = fma(to_floats(Product::total(low[row])) * scales.low, scale, sums[row].low);
      sums[row].high = fma(to_floats(Product::total(high[row])) * scales.high, scale, sums[row].high);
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
      Product::prepare(values + group * kGroup, matrix, group, inputs[group * rows + row]);
    }
  }
}

__attribute__((noinline)) void write_output(Pair sum, const Epilogue& to, size_t row, int panel, int lane) {
  const int column = panel * kPanel + lane;
  if (to.bias) sum = {sum.low + load<Floats>(to.bias + column), sum.high + load<Floats>(to.bias + column + kHalf)};
  if (to.adapters && to.adapters[row]) {
    sum = add_low_rank(sum, *to.adapters[row], to.reduced.data + row * to.reduced.stride, panel, lane);
  }
  float* output = to.output.data + row * to.output.stride;
  if (to.gated) return store(output + panel * kHalf + lane, silu(sum.low) * sum.high);
  if (to.residual.data) {
    const float* residual = to.residual.data + row * to.residual.stride + column;
    sum = {sum.low + load<Floats>(residual), sum.high + load<Floats>(residual + kHalf)};
  }
  store(output + column, sum.low);
  store(output + column + kHalf, sum.high);
}

template <class Product, int Rows>
__attribute__((noinline)) void multiply_tile(const Matrix& matrix, int panel, const typename Product::Input* inputs,
                                             int first_row, int lane, const Epilogue& epilogue, Prefetcher& shared) {
  Prefetcher prefetcher = shared;
  const uint8_t* weights = matrix.data + size_t(panel) * matrix.groups * Product::kBytes;
  Pair sums[Rows] = {};
  for (int group = 0; group < matrix.groups; ++group) {
    Product::add_group(sums, inputs + group * Rows, weights + group * Product::kBytes, lane, prefetcher);
  }
  FW_UNROLL for (int row = 0; row < Rows; ++row) write_output(sums[row], epilogue, first_row + row, panel, lane);
  shared = prefetcher;
}

template <class Product>
void multiply_panel(const Matrix& matrix, int panel, const uint8_t* tiles, int first_row, int rows,
                    const Epilogue& epilogue) {
  // Only the first pass over a panel waits for memory, so the next panel is fetched evenly during all of them.
  const size_t passes = size_t(kSlices) * ((rows + Product::kTileRows - 1) / Product::kTileRows);
  const size_t bytes = matrix.groups * Product::kBytes;
  const uintptr_t end = reinterpret_cast<uintptr_t>(matrix.data) + (panel + 1) * bytes;
  Prefetcher prefetcher{end - bytes / passes + kPrefetchDistance, (64 + passes - 1) / passes};
  for (int done = 0; done < rows; done += Product::kTileRows) {
    const auto* inputs = reinterpret_cast<const typename Product::Input*>(tiles) + size_t(done) * matrix.groups;
    with_constant<Product::kTileRows>(min(rows - done, Product::kTileRows), [&]<int Rows>() {
      for (int lane = 0; lane < kHalf; lane += kLanes) {
        multiply_tile<Product, Rows>(matrix, panel, inputs, first_row + done, lane, epilogue, prefetcher);
      }
    });
  }
}
