// The layout of the KV cache.
//
// KV is stored in tiles of 32 positions by 32 channels: keys as [channel][position], so that lanes
// are positions, and values as [position][channel]. Integer tiles are rotated, pack column c + 16
// over column c at 4 bits, and end with an fp16 scale for each position. A head is a run of
// (key tile, value tile) pairs, and a block is the heads of its layers. Where waves follow three axes,
// one more pair comes after the first such layer: a position's row of values starts with its shifts.
#pragma once

#include <cstddef>

namespace fleetwing {

constexpr int kTile = 32;
enum class KVType { f16, int8, int4 };
constexpr int kKVTypes = 3;
constexpr size_t kTileBytes[kKVTypes] = {2048, 1024 + 64, 512 + 64};

}  // namespace fleetwing
