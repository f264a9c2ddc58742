// The entries of the table of weight formats that AMX replaces. Layouts and results are those of AVX-512.
#pragma once

// Eight tile registers of 16 rows by 64 bytes: 0 to 3 hold two by two tiles of sums, 4 and 5 a group of 32 rows of
// inputs, and 6 and 7 a group of the panel's two halves. A few rows still go through VNNI, which wastes none.
struct TileUnit : VectorUnit<TileUnit> {
  static constexpr int kTileRows = 16, kChunkRows = 32;
  static constexpr bool kAlwaysStages = true;  // A tile that is loaded from memory holds up all that follow it.
  static constexpr int kCheapRows = 32;

  // Other libraries shape the same registers, and one that is in use makes each switch of threads slower.
  struct Setup {
    FW_INLINE Setup() {
#ifdef FLEETWING_EMULATED
      _tile_loadconfig(&kShapes);
#else
      asm volatile("ldtilecfg %0" ::"m"(kShapes));  // GCC 12's intrinsic claims to read only 8 bytes of the 64.
#endif
    }
    FW_INLINE ~Setup() { _tile_release(); }
  };

  // Rows past the last hold anything, and their sums are never read.
  static constexpr int padded(int) { return kTileRows; }

  static FW_INLINE void add_chunk(IntegerSums* sums, InputTile<TileUnit> inputs, int first, int count,
                                  const uint8_t* levels, ChunkPrefetcher& prefetcher) {
    const size_t tile_bytes = kTileRows * inputs.row_bytes(inputs.groups);
    if (inputs.rows > kTileRows)
      add_tiles<true>(sums, inputs.group(first), tile_bytes, count, inputs.rows, levels, prefetcher);
    else add_tiles<false>(sums, inputs.group(first), tile_bytes, count, inputs.rows, levels, prefetcher);
  }

  static double spin(int rounds) {
    const Setup setup;
    for (int round = 0; round < rounds; round += 8) {
      _tile_dpbsud(0, 4, 6);
      _tile_dpbsud(1, 4, 7);
      _tile_dpbsud(2, 5, 6);
      _tile_dpbsud(3, 5, 7);
    }
    return double((rounds + 7) / 8) * kChunkRows * kPanel * kGroup;
  }

 private:
  struct alignas(64) Shapes {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Shapes kShapes{1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

  template <bool HasSecond>
  static __attribute__((noinline)) void add_tiles(IntegerSums* sums, const uint8_t* inputs, size_t tile_bytes,
                                                  int groups, int rows, const uint8_t* levels,
                                                  ChunkPrefetcher& shared) {
    ChunkPrefetcher prefetcher = shared;
    asm volatile("" ::: "memory");  // GCC's tile loads do not say that they read it.
    _tile_loadd(0, sums[0].at, sizeof *sums);
    _tile_loadd(1, sums[0].at + kHalf, sizeof *sums);
    if constexpr (HasSecond) {
      _tile_loadd(2, sums[kTileRows].at, sizeof *sums);
      _tile_loadd(3, sums[kTileRows].at + kHalf, sizeof *sums);
    }
    for (int group = 0; group < groups; ++group, inputs += kTileRows * kGroup, levels += Int8Levels::kGroupBytes) {
      _tile_stream_loadd(4, inputs, kGroup);  // The hint keeps inputs from pushing the levels out.
      _tile_loadd(6, levels, Int8Levels::kStepBytes);
      _tile_dpbsud(0, 4, 6);
      _tile_loadd(7, levels + 64, Int8Levels::kStepBytes);
      _tile_dpbsud(1, 4, 7);
      if constexpr (HasSecond) {
        _tile_stream_loadd(5, inputs + tile_bytes, kGroup);
        _tile_dpbsud(2, 5, 6);
        _tile_dpbsud(3, 5, 7);
      }
      prefetcher.advance(kGroupSteps * rows);
    }
    _tile_stored(0, sums[0].at, sizeof *sums);
    _tile_stored(1, sums[0].at + kHalf, sizeof *sums);
    if constexpr (HasSecond) {
      _tile_stored(2, sums[kTileRows].at, sizeof *sums);
      _tile_stored(3, sums[kTileRows].at + kHalf, sizeof *sums);
    }
    asm volatile("" ::: "memory");
    shared = prefetcher;
  }
};

constexpr auto kOverrides = rotated_formats<TileUnit>();
