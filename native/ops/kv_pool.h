// The memory of the paged KV cache, as attention ops see it.
#pragma once

#include <map>

#include "ops/op.h"

namespace fleetwing {

// The KV blocks of one cache group: the layers that share a window. A window of 0 is none.
struct KVPool {
  int index;
  KVType type;
  int window, sinks;
  size_t block_bytes = 0;                    // grows as layers are added
  std::optional<size_t> shifts_offset = {};  // of the tiles that keep each position's shifts
  std::map<int, size_t> layer_offsets = {};  // by the number of a layer's slots
  uint8_t* data = nullptr;
  size_t stride = 0;
  int blocks = 0;

  // The first position after the sinks that the token at `position` sees.
  int first_recent(int position) const { return window ? std::max(sinks, position + 1 - (window - sinks)) : 0; }
  void check(const Step& step) const;
  // Each move is from one slot of a sequence to another, and they happen in order.
  void move_slots(std::span<const int32_t> table, std::span<const std::pair<int, int>> moves, ThreadPool& threads);
};

}  // namespace fleetwing
