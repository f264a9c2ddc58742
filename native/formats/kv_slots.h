// Copies of some positions' keys and values within the layout of kv_tiles.h, bit for bit.
#pragma once

#include <cstdint>
#include <cstring>

#include "formats/kv_tiles.h"

namespace fleetwing {

// One position of a block.
struct KVSlot {
  uint8_t* tiles;  // the first of a run of (key tile, value tile) pairs
  int index;       // the position within them
};

// The sizes of the parts of a tile.
struct TileShape {
  size_t bytes, scale_bytes, rows, row_bytes;

  explicit TileShape(KVType type)
      : bytes(kTileBytes[int(type)]),
        scale_bytes(type == KVType::f16 ? 0 : 2 * kTile),
        rows(type == KVType::int16 ? kTile / 2 : kTile),
        row_bytes((bytes - scale_bytes) / rows) {}
};

// The row of the first value tile that holds a position.
inline uint8_t* value_row(KVType type, KVSlot slot) {
  const TileShape tile(type);
  return slot.tiles + tile.bytes + slot.index % tile.rows * tile.row_bytes;
}

inline void copy_slot(KVType type, size_t pairs, KVSlot from, KVSlot to) {
  const TileShape tile(type);
  for (size_t pair = 0; pair < pairs; ++pair, from.tiles += 2 * tile.bytes, to.tiles += 2 * tile.bytes) {
    for (size_t row = 0; row < tile.rows; ++row) {
      const uint8_t* source = from.tiles + row * tile.row_bytes;
      uint8_t* target = to.tiles + row * tile.row_bytes;
      if (type == KVType::int16) {
        std::memmove(target + 4 * to.index, source + 4 * from.index, 4);
      } else if (type == KVType::f16) {
        std::memmove(target + 2 * to.index, source + 2 * from.index, 2);
      } else if (type == KVType::int8) {
        target[to.index] = source[from.index];
      } else if (type == KVType::fp8) {
        target[fp8_byte_of(to.index)] = source[fp8_byte_of(from.index)];
      } else {
        const int level = source[from.index % 16] >> (from.index / 16 * 4) & 0x0f, shift = to.index / 16 * 4;
        target[to.index % 16] = (target[to.index % 16] & (0xf0 >> shift)) | level << shift;
      }
    }
    uint8_t *const source = value_row(type, from), *const target = value_row(type, to);
    if (type != KVType::int16) std::memmove(target, source, tile.row_bytes);
    for (int c = 0; type == KVType::int16 && c < kTile; ++c) {
      std::memmove(target + 4 * c + to.index / 16 * 2, source + 4 * c + from.index / 16 * 2, 2);
    }
    for (size_t end = tile.bytes; tile.scale_bytes && end <= 2 * tile.bytes; end += tile.bytes) {
      const size_t scales = end - tile.scale_bytes;
      std::memmove(to.tiles + scales + 2 * to.index, from.tiles + scales + 2 * from.index, 2);
    }
  }
}

// Copies the first `count` positions of a run of tile pairs, and leaves the target's others as they are.
inline void copy_first_slots(KVType type, size_t pairs, const uint8_t* from, uint8_t* to, int count) {
  constexpr size_t kMostBytes = 2 * kTileBytes[int(KVType::int16)];
  const size_t bytes = 2 * kTileBytes[int(type)];
  uint8_t ones[kMostBytes], mask[kMostBytes] = {};  // those positions' bits in one pair
  std::memset(ones, 0xff, bytes);
  for (int slot = 0; slot < count; ++slot) copy_slot(type, 1, {ones, slot}, {mask, slot});
  for (size_t pair = 0; pair < pairs; ++pair, from += bytes, to += bytes) {
    for (size_t at = 0; at < bytes; ++at) to[at] ^= (to[at] ^ from[at]) & mask[at];
  }
}

}  // namespace fleetwing
