// The matrix product of integer weights and 8-bit activations that have one scale a row.
//
// Its sums are exact, so they may be added in any order and by any instructions. That allows two loops with the same
// results. A few rows wait for memory: they read as a `ReadPattern` says, perhaps several panels by turns. Many rows
// wait for arithmetic: they take a panel in chunks that stay in the first-level cache, unpacked once for all rows.
//
// `Levels` is how the weights are stored; see formats/levels.h. `Unit` is the hardware that multiplies. `VectorUnit`
// serves any set with a dot product, and says what a set's own unit may replace.
#pragma once

using IntegerSums = PanelSums<int32_t>;

// What a row of activations has besides its levels.
struct RowScale {
  float scale;
  int32_t correction;  // where its sums start, to make up for the offset of the weights
};

// A view of a tile of activations: [group][row] levels, and then a `RowScale` for each row.
template <class Unit, class Byte = const uint8_t>
struct InputTile {
  Byte* data;
  int rows, groups;

  FW_INLINE Byte* group(int index) const { return data + size_t(index) * Unit::padded(rows) * Unit::kInputBytes; }
  FW_INLINE Byte* scale(int row) const { return group(groups) + row * sizeof(RowScale); }
  static size_t row_bytes(int groups) { return groups * Unit::kInputBytes + sizeof(RowScale); }

  // `ProductKernels::copy_input`.
  static void copy_row(int groups, TileRow from, TileRow to) {
    constexpr int kRun = Unit::place(0, 8) == 8 ? Unit::kInputBytes : 8;
    const InputTile<Unit, uint8_t> source{from.tile, from.rows, groups}, target{to.tile, to.rows, groups};
    for (int group = 0; group < groups; ++group) {
      FW_UNROLL for (int at = 0; at < Unit::kInputBytes; at += kRun) {
        __builtin_memcpy(target.group(group) + Unit::place(to.row, at), source.group(group) + Unit::place(from.row, at),
                         kRun);
      }
    }
    store(target.scale(to.row), load<RowScale>(source.scale(from.row)));
  }
};

// Spreads the prefetching of some bytes evenly over some work, which is counted in steps times rows times slices.
// Some CPUs drop prefetches that come in a burst.
class ChunkPrefetcher {
 public:
  ChunkPrefetcher(const uint8_t* data, int bytes, int work)
      : next_(reinterpret_cast<uintptr_t>(data)), pace_((int64_t(bytes) * kUnit + work - 1) / work) {}

  FW_INLINE void advance(int work) {
    for (owed_ += work * pace_; owed_ > 0; owed_ -= 64 * kUnit, next_ += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, 2);
    }
  }

 private:
  static constexpr int kUnit = 1024;  // to a byte
  uintptr_t next_;
  int pace_, owed_ = 0;
};

// Adds some steps, of four channels each, to sums that are [slice][row][low or high]. It can keep the levels as it
// unpacked them. Given a `pattern`, it prefetches.
template <class Unit, class Levels, int Steps, bool Keeps = false, int Slices, int Rows>
FW_INLINE void add_steps(Ints (&sums)[Slices][Rows][2], const uint8_t* inputs, const uint8_t* weights, int lane,
                         const ReadPattern* pattern = nullptr, uint8_t* kept = nullptr) {
  Prefetcher prefetcher{reinterpret_cast<uintptr_t>(weights) + (pattern ? pattern->lead : 0), 64};
  FW_UNROLL for (int step = 0; step < Steps; ++step) {
    constexpr int kLines = Levels::kGroupBytes * Steps / kGroupSteps / 64;
    if (pattern && lane == 0) prefetcher.advance_share<kLines, Steps>(step, pattern->non_temporal);
    FW_UNROLL for (int slice = 0; slice < Slices; ++slice) {
      LevelPair levels = Levels::read(weights, step, lane + slice * kLanes);
      if (pattern) levels = {launder(levels.low), launder(levels.high)};
      if constexpr (Keeps) Int8Levels::write(kept, step, lane + slice * kLanes, levels);
      const Ints low = Dot<8>::prepare(levels.low), high = Dot<8>::prepare(levels.high);
      FW_UNROLL for (int row = 0; row < Rows; ++row) {
        const Ints four = splat(load<int32_t>(inputs + Unit::place(row, step * 4)));
        add_both<Dot<8>>(sums[slice][row][0], sums[slice][row][1], low, high, four);
      }
    }
  }
}

// The vector registers, with a dot product that sums in 32 bits. `Self` is the unit that derives from this.
template <class Self>
struct VectorUnit {
  static constexpr int kTileRows = kRegisters == 32 ? 12 : 6;  // of an `InputTile`
  static constexpr int kChunkRows = kTileRows;                 // that `add_chunk` takes: whole tiles
  static constexpr int kFewRows = kTileRows;                   // Up to so many may read several panels by turns,
  static constexpr int kBurstSteps = 4;                        // so many steps from each.
  static constexpr int kChunkGroups = kLanes == 16 ? 16 : 8;
  static constexpr bool kAlwaysStages = false;  // If set, even 8-bit levels are copied before they are multiplied.
  static constexpr int kCheapRows = kLanes == 16 ? 14 : 8;  // about as many as take as long as reading 8-bit weights
  static constexpr int kInputBytes = kGroup;                // for each row and group

  // Made before `add_chunk` is used on a thread.
  struct Setup {};

  static constexpr int padded(int rows) { return rows; }
  // Where a level lies in one group of a tile. Runs of 8 channels stay together.
  static constexpr int place(int row, int channel) { return row * Self::kInputBytes + channel; }
  // The least magnitude that the level 127 may stand for, in a row whose largest is given.
  static FW_INLINE float full_scale(const float*, int, float largest, bool /*is_input*/) { return largest; }

  // Stores one row's levels of one group, and returns each lane's share of the row's correction.
  static FW_INLINE Ints put_inputs(uint8_t* group, int row, const Ints (&levels)[kGroup / kLanes]) {
    Ints sum{};
    FW_UNROLL for (int i = 0; i < kGroup / kLanes; ++i) {
      store_bytes(group + Self::place(row, i * kLanes), levels[i]);
      sum += levels[i];
    }
    return sum * -Dot<8>::kOffset;
  }

  // Unpacks two steps to the form that `add_chunk` reads.
  template <class Levels>
  static FW_INLINE void stage(const uint8_t* weights, int step, uint8_t* target) {
    FW_UNROLL for (int i = 0; i < 2; ++i) {
      FW_UNROLL for (int lane = 0; lane < kHalf; lane += kLanes) {
        Int8Levels::write(target, i, lane, Levels::read(weights, step + i, lane));
      }
    }
  }

  // Adds `count` bursts from `first` on. `weights` points at the first.
  template <class Levels, int Slices, int Rows>
  static FW_INLINE void add_bursts(IntegerSums* sums, InputTile<Self> inputs, int first, int count,
                                   const uint8_t* weights, int lane, ReadPattern pattern) {
    constexpr int kBursts = kGroupSteps / Self::kBurstSteps, kBytes = Levels::kGroupBytes / kBursts;
    Ints tile[Slices][Rows][2];
    for_each_sum(tile, lane, [&](Ints& sum, int row, int column) { sum = load<Ints>(sums[row].at + column); });
    FW_ROLLED for (unsigned burst = first; burst < unsigned(first + count); ++burst, weights += kBytes) {
      const uint8_t* const own =
          inputs.group(burst / kBursts) + Self::place(0, burst % kBursts * Self::kBurstSteps * 4);
      add_steps<Self, Levels, Self::kBurstSteps>(tile, own, weights, lane, &pattern);
    }
    for_each_sum(tile, lane, [&](Ints sum, int row, int column) { store(sums[row].at + column, sum); });
  }

  // Adds `count` groups from `first` on, for up to kChunkRows rows that start with the tile at `inputs`.
  static FW_INLINE void add_chunk(IntegerSums* sums, InputTile<Self> inputs, int first, int count,
                                  const uint8_t* levels, ChunkPrefetcher& prefetcher) {
    with_constant<Self::kTileRows>(inputs.rows, [&]<int Rows>() {
      for (int lane = 0; lane < kHalf; lane += kLanes) {
        Self::template add_slice<Rows>(sums, inputs.group(first), count, levels, lane, prefetcher);
      }
    });
  }

  // Given narrower levels, it leaves them unpacked in `staged`.
  template <int Rows, class Levels = Int8Levels>
  static __attribute__((noinline)) void add_slice(IntegerSums* sums, const uint8_t* inputs, int groups,
                                                  const uint8_t* levels, int lane, ChunkPrefetcher& shared,
                                                  uint8_t* staged = nullptr) {
    constexpr bool kKeeps = !std::is_same_v<Levels, Int8Levels>;
    ChunkPrefetcher prefetcher = shared;
    Ints tile[1][Rows][2];
    for_each_sum(tile, lane, [&](Ints& sum, int row, int column) { sum = load<Ints>(sums[row].at + column); });
    for (int group = 0; group < groups; ++group, inputs += Rows * kGroup) {
      FW_ROLLED for (int step = 0; step < kGroupSteps; step += 4, levels += Levels::kGroupBytes / 4) {
        prefetcher.advance(4 * Rows);
        add_steps<Self, Levels, 4, kKeeps>(tile, inputs + step * 4, levels, lane, nullptr, staged);
        if (kKeeps) staged += 4 * Int8Levels::kStepBytes;
      }
    }
    for_each_sum(tile, lane, [&](Ints sum, int row, int column) { store(sums[row].at + column, sum); });
    shared = prefetcher;
  }

  static double spin(int rounds) { return spin_integers<8>(rounds); }
};

struct DotUnit : VectorUnit<DotUnit> {};

// The two loops. A panel is its groups of levels, and then an fp32 scale for each output.
template <class Levels, class Unit>
struct IntegerProduct {
  using Tile = InputTile<Unit>;

  static size_t panel_bytes(int groups) { return groups * Levels::kGroupBytes + kPanel * sizeof(float); }

  static void multiply(const Matrix& matrix, Panels panels, const uint8_t* tiles, int first_row, int rows,
                       const Epilogue& epilogue) {
    if (rows > Unit::kFewRows) {
      multiply_many(matrix, panels, tiles, first_row, rows, epilogue);
    } else {
      with_constant<Unit::kFewRows>(
          rows, [&]<int Rows>() { multiply_few<Rows>(matrix, panels, tiles, first_row, epilogue); });
    }
  }

 private:
  static FW_INLINE int panel_at(Panels panels, int index) { return panels.first + index * panels.stride; }
  static FW_INLINE const uint8_t* start_of(const Matrix& matrix, int panel) {
    return matrix.data + panel * panel_bytes(matrix.groups);
  }

  static FW_INLINE void start_sums(IntegerSums* sums, Tile tile) {
    for_each_vector<kPanel>(tile.rows, [&](int row, int column) {
      store(sums[row].at + column, splat(load<RowScale>(tile.scale(row)).correction));
    });
  }

  static FW_INLINE void finish_sums(const IntegerSums* sums, Tile tile, const Matrix& matrix, int panel, int first_row,
                                    const Epilogue& epilogue) {
    const uint8_t* const scales = start_of(matrix, panel) + matrix.groups * Levels::kGroupBytes;
    PanelSums<float> scaled[Unit::kTileRows];
    for_each_vector<kPanel>(tile.rows, [&](int row, int column) {
      const Floats sum = to_floats(load<Ints>(sums[row].at + column)) * load<Floats>(scales + column * 4);
      store(scaled[row].at + column, sum * load<RowScale>(tile.scale(row)).scale);
    });
    write_outputs(scaled, epilogue, first_row, tile.rows, panel);
  }

  template <int Rows>
  static __attribute__((noinline)) void multiply_few(const Matrix& matrix, Panels panels, const uint8_t* inputs,
                                                     int first_row, const Epilogue& epilogue) {
    constexpr int kBurstBytes = Levels::kGroupBytes * Unit::kBurstSteps / kGroupSteps;
    constexpr int kAtOnce = slices_at_once(Rows);
    const Tile tile{inputs, Rows, matrix.groups};
    const size_t stride = panels.stride * panel_bytes(matrix.groups);
    IntegerSums sums[kMostPanels][Rows];
    for (int i = 0; i < panels.count; ++i) {
      prefetch_outputs(epilogue, first_row, Rows, panel_at(panels, i));
      start_sums(sums[i], tile);
    }
    const int bursts = tile.groups * (kGroupSteps / Unit::kBurstSteps);
    const int turn = panels.count > 1 ? 1 : 8192 / kBurstBytes;  // Every slice finds so much in the first-level cache.
    for (int burst = 0; burst < bursts; burst += turn) {
      const uint8_t* weights = start_of(matrix, panels.first) + burst * kBurstBytes;
      for (int i = 0; i < panels.count; ++i, weights += stride) {
        FW_ROLLED for (int lane = 0; lane < kHalf; lane += kAtOnce * kLanes) {
          Unit::template add_bursts<Levels, kAtOnce, Rows>(sums[i], tile, burst, min(turn, bursts - burst), weights,
                                                           lane, panels.pattern);
        }
      }
    }
    for (int i = 0; i < panels.count; ++i) finish_sums(sums[i], tile, matrix, panel_at(panels, i), first_row, epilogue);
  }

  // `pattern` is for weights that are not yet in a cache. Its places are the four quarters of the chunk.
  static __attribute__((noinline)) void stage(const uint8_t* weights, int groups, const ReadPattern* pattern,
                                              uint8_t* levels) {
    constexpr int kQuadBytes = Levels::kGroupBytes / 4;
    const int run = pattern && pattern->places > 1 ? groups : 1;
    for (int at = 0; at < run; ++at) {
      for (int quad = at; quad < 4 * groups; quad += run) {
        if (pattern) prefetch_ahead<kQuadBytes>(weights + quad * kQuadBytes, *pattern);
        FW_UNROLL for (int step = 0; step < 4; step += 2) {
          uint8_t* const target = levels + (quad * 4 + step) * Int8Levels::kStepBytes;
          Unit::template stage<Levels>(weights + quad * kQuadBytes, step, target);
        }
      }
    }
  }

  static void multiply_many(const Matrix& matrix, Panels panels, const uint8_t* tiles, int first_row, int rows,
                            const Epilogue& epilogue) {
    constexpr bool kStages = Unit::kAlwaysStages || !std::is_same_v<Levels, Int8Levels>;
    // With registers to spare, the first tile of rows stages the levels on its way, and the rest need not wait.
    constexpr bool kFuses = kStages && !Unit::kAlwaysStages && kRegisters == 32;
    alignas(64) uint8_t staged[kStages ? Unit::kChunkGroups * Int8Levels::kGroupBytes : 1];
    IntegerSums all_sums[kMostBandRows + Unit::kChunkRows];
    [[maybe_unused]] const typename Unit::Setup setup;
    const int panel = panels.first, groups = matrix.groups,
              chunks = (groups + Unit::kChunkGroups - 1) / Unit::kChunkGroups;
    // A matrix unit is done with so few rows too soon to prefetch meanwhile, so staging does the reading.
    const bool is_hurried = Unit::kAlwaysStages && rows <= Unit::kCheapRows;
    const auto tile_at = [&](int row, int most) {
      return Tile{tiles + row * Tile::row_bytes(groups), min(rows - row, most), groups};
    };

    for (int chunk = 0, first = 0, count; chunk < chunks; ++chunk, first += count) {
      count = (groups - first) / (chunks - chunk);
      const bool is_last = first + count == groups;
      const uint8_t* const weights = start_of(matrix, panel) + first * Levels::kGroupBytes;
      if (kStages && !kFuses) stage(weights, count, is_hurried ? &panels.pattern : nullptr, staged);
      // The next chunk, perhaps of the next panel, may be one group longer.
      const int ahead = is_hurried ? 0 : (count + 1) * Levels::kGroupBytes;
      ChunkPrefetcher prefetcher(weights + count * Levels::kGroupBytes, ahead, count * kGroupSteps * rows * kSlices);
      for (int row = 0; row < rows; row += Unit::kChunkRows) {
        const Tile inputs = tile_at(row, Unit::kChunkRows);
        IntegerSums* const sums = all_sums + (chunks > 1 ? row : 0);
        for (int part = 0; first == 0 && part < inputs.rows; part += Unit::kTileRows) {
          start_sums(sums + part, tile_at(row + part, Unit::kTileRows));
        }
        if (is_last) prefetch_outputs(epilogue, first_row + row, inputs.rows, panel);
        if constexpr (kFuses) {
          for (int lane = 0; row == 0 && lane < kHalf; lane += kLanes) {
            Unit::template add_slice<Unit::kTileRows, Levels>(sums, inputs.group(first), count, weights, lane,
                                                              prefetcher, staged);
          }
        }
        if (!kFuses || row > 0) Unit::add_chunk(sums, inputs, first, count, kStages ? staged : weights, prefetcher);
        for (int part = 0; is_last && part < inputs.rows; part += Unit::kTileRows) {
          finish_sums(sums + part, tile_at(row + part, Unit::kTileRows), matrix, panel, first_row + row + part,
                      epilogue);
        }
      }
    }
  }
};
