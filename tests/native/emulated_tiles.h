// The AMX instructions that the kernels use, after Intel's manual. Where a real one would fault, these trap.
#pragma once

#include <cstdint>
#include <cstring>

namespace {

// One thread's tile registers, and their shapes.
struct EmulatedTiles {
  uint8_t config[64] = {};
  uint8_t data[8][16][64];

  static void need(bool condition) {
    if (!condition) __builtin_trap();
  }
  int rows(int tile) const { return config[48 + tile]; }
  int row_bytes(int tile) const { return config[16 + 2 * tile] | config[17 + 2 * tile] << 8; }
  void check(int tile) const { need(config[0] == 1 && rows(tile) > 0); }

  void configure(const void* from) {
    std::memcpy(config, from, sizeof config);
    std::memset(data, 0, sizeof data);
    for (int reserved = 1; reserved < 16; ++reserved) need(config[reserved] == 0);
    for (int tile = 0; tile < 16; ++tile) {
      need(rows(tile) <= (tile < 8 ? 16 : 0) && row_bytes(tile) <= 64 && !rows(tile) == !row_bytes(tile));
    }
  }

  void load(int tile, const void* from, long stride) {
    check(tile);
    for (int row = 0; row < rows(tile); ++row) {
      std::memcpy(data[tile][row], static_cast<const char*>(from) + row * stride, row_bytes(tile));
    }
  }

  void store(int tile, void* to, long stride) const {
    check(tile);
    for (int row = 0; row < rows(tile); ++row) {
      std::memcpy(static_cast<char*>(to) + row * stride, data[tile][row], row_bytes(tile));
    }
  }

  // Signed bytes of `a` times unsigned ones of `b`.
  __attribute__((optimize("O3"))) void add_products(int sums, int a, int b) {
    check(sums), check(a), check(b);
    need(sums != a && sums != b && a != b);
    need(rows(sums) == rows(a) && row_bytes(sums) == row_bytes(b) && row_bytes(a) == 4 * rows(b));
    const int depth = row_bytes(a), columns = row_bytes(sums) / 4;
    for (int row = 0; row < rows(sums); ++row) {
      uint32_t totals[16];
      std::memcpy(totals, data[sums][row], sizeof totals);
      for (int k = 0; k < depth; ++k) {
        for (int n = 0; n < columns; ++n) totals[n] += int8_t(data[a][row][k]) * data[b][k / 4][4 * n + k % 4];
      }
      std::memcpy(data[sums][row], totals, sizeof totals);
    }
  }
};

[[maybe_unused]] thread_local EmulatedTiles emulated_tiles;

}  // namespace

#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_dpbsud
#define _tile_loadconfig emulated_tiles.configure
#define _tile_release() (emulated_tiles.config[0] = 0)
#define _tile_loadd emulated_tiles.load
#define _tile_stream_loadd emulated_tiles.load
#define _tile_stored emulated_tiles.store
#define _tile_dpbsud emulated_tiles.add_products
