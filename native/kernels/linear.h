// The matrix product of any format that sums in floating point, a group at a time.
//
// The format supplies the inner step, as a `Product`:
//   kBytes          the size of one group of a panel
//   Input           one row's activations for one group, which `prepare` makes from fp32
//   add_group       adds one group's terms to a tile of sums
//   kTileRows       the most rows in a tile
#pragma once

// How far ahead weights are asked for, which must cover memory's latency.
constexpr size_t kLead = 6144;

// A tile of inputs is [group][row], so that the inner loop reads it front to back.
template <class Product>
void prepare_tile(const Matrix& matrix, Rows source, int first_row, int rows, float*, uint8_t* tile) {
  auto* inputs = reinterpret_cast<typename Product::Input*>(tile);
  for (int row = 0; row < rows; ++row) {
    const float* values = source.data + (first_row + row) * source.stride;
    for (int group = 0; group < matrix.groups; ++group) {
      Product::prepare(values, matrix, group, inputs[group * rows + row]);
    }
  }
}

// `ProductKernels::copy_input`, for a tile that is [part][row] and has so many parts in a group.
template <class Part, int Parts = 1>
void copy_parts(int groups, TileRow from, TileRow to) {
  for (int part = 0; part < groups * Parts; ++part) {
    __builtin_memcpy(to.tile + (part * to.rows + to.row) * sizeof(Part),
                     from.tile + (part * from.rows + from.row) * sizeof(Part), sizeof(Part));
  }
}

template <class Product, int Rows>
__attribute__((noinline)) void multiply_slice(const Matrix& matrix, int panel, const typename Product::Input* inputs,
                                              int lane, PanelSums<float>* finished, Prefetcher& shared) {
  Prefetcher prefetcher = shared;
  const uint8_t* weights = matrix.data + size_t(panel) * matrix.groups * Product::kBytes;
  Pair sums[Rows] = {};
  for (int group = 0; group < matrix.groups; ++group) {
    Product::template add_group<Rows>(sums, inputs + group * Rows, weights + group * Product::kBytes, lane, prefetcher);
  }
  FW_UNROLL for (int row = 0; row < Rows; ++row)
      F32Columns::put(reinterpret_cast<uint8_t*>(finished + row), lane, sums[row]);
  shared = prefetcher;
}

template <class Product>
void multiply_panel(const Matrix& matrix, Panels panels, const uint8_t* tiles, int first_row, int rows,
                    const Epilogue& epilogue) {
  constexpr int kTileRows = Product::kTileRows;
  // Only the first pass over a panel waits for memory, so the next panel is fetched evenly during all of them.
  const size_t passes = (rows + kTileRows - 1) / kTileRows * kSlices, bytes = matrix.groups * Product::kBytes;
  const int panel = panels.first;
  const uintptr_t end = reinterpret_cast<uintptr_t>(matrix.data) + (panel + 1) * bytes;
  Prefetcher prefetcher{end - bytes / passes + kLead, (64 + passes - 1) / passes};
  PanelSums<float> sums[kTileRows];
  for (int done = 0; done < rows; done += kTileRows) {
    const auto* inputs = reinterpret_cast<const typename Product::Input*>(tiles) + size_t(done) * matrix.groups;
    with_constant<kTileRows>(min(rows - done, kTileRows), [&]<int Rows>() {
      prefetch_outputs(epilogue, first_row + done, Rows, panel);
      for (int lane = 0; lane < kHalf; lane += kLanes) {
        multiply_slice<Product, Rows>(matrix, panel, inputs, lane, sums, prefetcher);
      }
      write_outputs(sums, epilogue, first_row + done, Rows, panel);
    });
  }
}

template <class Product>
size_t prepared_row_bytes(int groups) {
  return groups * sizeof(typename Product::Input);
}

template <class Product>
constexpr ProductKernels tiled_product(Spin spin) {
  return {.tile_rows = Product::kTileRows,
          .prepared_row_bytes = prepared_row_bytes<Product>,
          .prepare = prepare_tile<Product>,
          .copy_input = copy_parts<typename Product::Input>,
          .multiply = multiply_panel<Product>,
          .spin = spin};
}
