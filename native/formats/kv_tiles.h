// The layout of the KV cache.
//
// KV is stored in tiles of 32 positions by 32 channels: keys as [channel][position], so that lanes are positions, and
// values as [position][channel]. All but fp16 tiles end with a scale for each position.
//   int16       Row r + 16 lies over row r, in 16 rows of words. A bf16 scale covers the whole head.
//   int8, int4  They are rotated, and an fp16 scale covers the tile. At 4 bits, column c + 16 lies over column c.
//   fp8         As int8, with e4m3 codes and 256 times the true scale. Column c + 16 lies over column c, in byte pairs.
// A head is a run of (key tile, value tile) pairs, and a block is the heads of its layers. Where waves follow three
// axes, one more pair comes after the first such layer: a position's row of values starts with its shifts.
#pragma once

#include <cstddef>

namespace fleetwing {

constexpr int kTile = 32;
enum class KVType { f16, int16, int8, int4, fp8 };
constexpr int kKVTypes = 5;
constexpr size_t kTileBytes[kKVTypes] = {2048, 2048 + 64, 1024 + 64, 512 + 64, 1024 + 64};

// The byte of a column in a row of an fp8 tile.
constexpr int fp8_byte_of(int column) { return column % 16 * 2 + column / 16; }

}  // namespace fleetwing
