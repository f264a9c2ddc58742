// The loops of a matrix product over tiles, panels and groups, which any format with a fixed size of group can use.
//
// The format supplies the inner step, as a `Product`:
//   kBytes          the size of one group of a panel
//   Input           one row's activations for one group, which `prepare` makes from fp32
//   add_group       adds one group's terms to a tile of sums
//   kTileRows       the most rows in a tile
//   kWideRows       up to so many rows, a tile spans the whole panel
//   kShortLeadRows  up to so many rows, the product is faster than memory
#pragma once

// How far ahead weights are asked for. A kernel that is faster than memory does best with a short lead, which
// leaves the stream to the hardware's prefetcher. A slower one needs a lead that covers memory's latency.
constexpr size_t kShortLead = 1024, kLongLead = 6144;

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

template <class Product>
size_t prepared_row_bytes(int groups) {
  return groups * sizeof(typename Product::Input);
}

template <class Product>
constexpr ProductKernels tiled_product(double (*spin)(int)) {
  return {Product::kTileRows, prepared_row_bytes<Product>, prepare_tile<Product>, multiply_panel<Product>, spin};
}
