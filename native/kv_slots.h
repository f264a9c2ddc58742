// Moves one position's keys and values within the tile layout of kernels.h, bit for bit.
#pragma once

#include <cstring>

#include "kernels.h"

namespace fleetwing {

struct KVSlot {
  uint8_t* tiles;  // the first of a run of (key tile, value tile) pairs
  int index;       // the position within them
};

// A position's row in the first value tile.
inline uint8_t* value_row(KVType type, KVSlot slot) {
  const size_t tile = kTileBytes[int(type)];
  return slot.tiles + tile + slot.index * (tile / kTile / 16 * 16);  // Scales come after all the rows.
}

inline void copy_slot(KVType type, size_t pairs, KVSlot from, KVSlot to) {
  const size_t tile = kTileBytes[int(type)], scales = type == KVType::f16 ? 0 : 2 * kTile;
  const size_t line = (tile - scales) / kTile;
  for (size_t pair = 0; pair < pairs; ++pair, from.tiles += 2 * tile, to.tiles += 2 * tile) {
    for (size_t at = 0; at < kTile * line; at += line) {
      const uint8_t* source = from.tiles + at;
      uint8_t* target = to.tiles + at;
      if (type == KVType::f16) {
        std::memmove(target + 2 * to.index, source + 2 * from.index, 2);
      } else if (type == KVType::int8) {
        target[to.index] = source[from.index];
      } else {
        const int level = source[from.index % line] >> (from.index / line * 4) & 0x0f, shift = to.index / line * 4;
        target[to.index % line] = (target[to.index % line] & (0xf0 >> shift)) | level << shift;
      }
    }
    std::memmove(to.tiles + tile + to.index * line, from.tiles + tile + from.index * line, line);
    for (size_t end = tile; scales && end <= 2 * tile; end += tile) {
      std::memmove(to.tiles + end - scales + 2 * to.index, from.tiles + end - scales + 2 * from.index, 2);
    }
  }
}

}  // namespace fleetwing
