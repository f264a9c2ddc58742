// The floating-point inner loop, shared by unquantized weights, attention scores and attention values.
//
// Everything is 32 columns wide. A register tile is some rows by a slice of those columns: one vector
// from the low 16, and the same lanes of the high 16. Each output adds its terms in order of depth
// whatever the tile's shape, which is why a row's result never depends on its neighbours.
#pragma once

constexpr int kHalf = 16;
constexpr int kSlices = kHalf / kLanes;
constexpr int kFloatTileRows = kRegisters == 32 ? 12 : 6;

// One slice of the 32 columns.
struct Pair {
  Floats low, high;
};

// Calls body(sum, row, column) for each vector of a register tile that is [slice][row][low or high].
template <int Slices, int Rows, class Body>
FW_INLINE void for_each_sum(Ints (&tile)[Slices][Rows][2], int lane, const Body& body) {
  FW_UNROLL for (int slice = 0; slice < Slices; ++slice) {
    FW_UNROLL for (int half = 0; half < 2; ++half) {
      FW_UNROLL for (int row = 0; row < Rows; ++row)
          body(tile[slice][row][half], row, half * kHalf + slice * kLanes + lane);
    }
  }
}

// `Product::add`, for a row's low and high sums. A set with narrow sums orders those instructions itself.
template <class Product>
FW_INLINE void add_both(Ints& low_sum, Ints& high_sum, Ints low, Ints high, Ints four) {
  if constexpr (Product::kNarrow) Product::add_both(low_sum, high_sum, low, high, four);
  else Product::add(low_sum, low, four), Product::add(high_sum, high, four);
}

// The same for `add_pairs`.
template <class Product = Dot<8>>
FW_INLINE void add_both_pairs(Ints& low_sum, Ints& high_sum, Ints low, Ints high, Ints pair) {
  if constexpr (Product::kNarrow) Product::add_both_pairs(low_sum, high_sum, low, high, pair);
  else low_sum = add_pairs(low_sum, low, pair), high_sum = add_pairs(high_sum, high, pair);
}

// How many slices such a tile takes at once. A few rows leave registers for whole cache lines.
constexpr int slices_at_once(int rows) { return rows * kSlices <= kRegisters * 3 / 8 ? kSlices : 1; }

// A prefetch pointer. It walks ahead of the reader at a steady pace, so that memory stays busy while sums are computed.
struct Prefetcher {
  uintptr_t next;  // not a pointer, since it may run past the end of the data
  size_t stride;

  template <int Lines>
  FW_INLINE void advance(bool non_temporal = false) {
    if (non_temporal) fetch<Lines, 0>();
    else fetch<Lines, 2>();
  }

  // One step's share of so many lines. A few at a time are read up to 20% faster than a burst, of which some CPUs
  // drop a part. The caller must `launder` what each step reads, or the compiler moves them all to the front.
  template <int Lines, int Steps>
  FW_INLINE void advance_share(int step, bool non_temporal) {
    asm volatile("" : "+r"(next));
    if (step < Lines % Steps) advance<Lines / Steps + 1>(non_temporal);
    else advance<Lines / Steps>(non_temporal);
  }

 private:
  template <int Lines, int Locality>
  FW_INLINE void fetch() {
    FW_UNROLL for (int line = 0; line < Lines; ++line, next += stride) {
      __builtin_prefetch(reinterpret_cast<const void*>(next), 0, Locality);
    }
  }
};

// Prefetches for one who is about to read so many bytes.
template <int Bytes>
FW_INLINE void prefetch_ahead(const uint8_t* from, ReadPattern pattern) {
  Prefetcher{reinterpret_cast<uintptr_t>(from) + pattern.lead, 64}.advance<Bytes / 64>(pattern.non_temporal);
}

// The `Columns` types are views of [depth][32 columns] in some type. `at` reads a slice as fp32, and `put` writes one.
struct F32Columns {
  static constexpr int kStepBytes = 128;
  const uint8_t* data;
  FW_INLINE Pair at(int depth, int lane) const {
    const uint8_t* from = data + depth * kStepBytes + lane * 4;
    return {load<Floats>(from), load<Floats>(from + 64)};
  }
  static FW_INLINE void put(uint8_t* step, int lane, Pair value) {
    store(step + lane * 4, value.low);
    store(step + lane * 4 + 64, value.high);
  }
};

struct F16Columns {
  static constexpr int kStepBytes = 64;
  const uint8_t* data;
  FW_INLINE Pair at(int depth, int lane) const {
    const uint8_t* from = data + depth * kStepBytes + lane * 2;
    return {load_halves(from), load_halves(from + 32)};
  }
  static FW_INLINE void put(uint8_t* step, int lane, Pair value) {
    store_halves(step + lane * 2, value.low);
    store_halves(step + lane * 2 + 32, value.high);
  }
};

struct BF16Columns {
  static constexpr int kStepBytes = 64;
  const uint8_t* data;
  FW_INLINE Pair at(int depth, int lane) const {
    const Words both = load<Words>(data + depth * kStepBytes + lane * 4);
    return {(Floats)(both << 16), (Floats)(both & 0xffff0000)};
  }
  // The values came from bf16, so dropping their low bits loses nothing.
  static FW_INLINE void put(uint8_t* step, int lane, Pair value) {
    store(step + lane * 4, (Words)value.low >> 16 | ((Words)value.high & 0xffff0000));
  }
};

// sums[row] += inputs[row * Stride + d] * columns.at(d), for each d below `depth`.
template <int Stride, int Rows, class Columns>
FW_INLINE void accumulate(Pair (&sums)[Rows], const float* inputs, Columns columns, int lane, int depth,
                          Prefetcher& prefetcher) {
  _Pragma("GCC unroll 2") for (int d = 0; d < depth; ++d) {
    prefetcher.advance<(Columns::kStepBytes + 63) / 64>();
    const Pair column = columns.at(d, lane);
    FW_UNROLL for (int row = 0; row < Rows; ++row) {
      const Floats input = splat(inputs[row * Stride + d]);
      sums[row].low = fma(input, column.low, sums[row].low);
      sums[row].high = fma(input, column.high, sums[row].high);
    }
  }
}
