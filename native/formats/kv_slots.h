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

// Copies the first `count` positions of a run of tile pairs, and leaves the target's others as they are.
inline void copy_first_slots(KVType type, size_t pairs, const uint8_t* from, uint8_t* to, int count) {
  const size_t tile = kTileBytes[int(type)], scales = type == KVType::f16 ? 0 : 2 * kTile;
  const size_t line = (tile - scales) / kTile;
  uint8_t mask[2 * kTile] = {};  // those positions' bits in one channel of keys
  for (int slot = 0; slot < count; ++slot) {
    if (type == KVType::int4) mask[slot % line] |= 0x0f << slot / line * 4;
    else std::memset(mask + slot * line / kTile, 0xff, line / kTile);
  }
  const auto word = [](const uint8_t* bytes) __attribute__((always_inline)) {
    uint64_t value;
    std::memcpy(&value, bytes, 8);
    return value;
  };
  for (size_t pair = 0; pair < pairs; ++pair, from += 2 * tile, to += 2 * tile) {
    for (size_t at = 0; at < kTile * line; at += line) {
      for (size_t i = 0; i < line; i += 8) {
        const uint64_t kept = word(to + at + i), merged = kept ^ ((kept ^ word(from + at + i)) & word(mask + i));
        std::memcpy(to + at + i, &merged, 8);
      }
    }
    std::memmove(to + tile, from + tile, count * line);
    for (size_t end = tile; scales && end <= 2 * tile; end += tile) {
      std::memmove(to + end - scales, from + end - scales, 2 * count);
    }
  }
}

}  // namespace fleetwing
