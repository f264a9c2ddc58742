#include "ops/kv_pool.h"

#include "formats/kv_slots.h"

namespace fleetwing {

static void check_sources(const Step& step) {
  const auto& sources = step.source_lengths;
  require(sources.empty() || int(sources.size()) == step.sequences(), "each sequence needs a source length");
  for (int s = 0; s < int(sources.size()); ++s) {
    require(sources[s] > 0 && sources[s] <= std::min(step.first_slot(s), step.tree_start(s)),
            "a source must come before the rows");
  }
}

void KVPool::check(const Step& step) const {
  check_sources(step);
  const auto& tables = step.block_tables[index];
  require(int(tables.size()) == step.sequences(), "each sequence needs a block table in each group");
  for (int sequence = 0; sequence < step.sequences(); ++sequence) {
    const auto& table = tables[sequence];
    const int context = step.context_lengths[sequence];
    require(int(table.size()) >= ceil_div(context, kTile), "a block table is shorter than its context");
    const auto check_positions = [&](int begin, int end) {
      for (int i = begin / kTile; begin < end && i < ceil_div(end, kTile); ++i) {
        require(table[i] >= 0 && table[i] < blocks, "a block id is out of range");
      }
    };
    check_positions(0, std::min(step.source_length(sequence) + sinks, context));
    const int tree_start = step.tree_start(sequence);
    check_positions(std::min(tree_start, first_recent(std::min(tree_start, step.first_slot(sequence)))), context);
  }
}

void KVPool::move_slots(std::span<const int32_t> table, std::span<const std::pair<int, int>> moves,
                        ThreadPool& threads) {
  const auto has = [&](int slot) {
    return slot >= 0 && size_t(slot / kTile) < table.size() && table[slot / kTile] >= 0 && table[slot / kTile] < blocks;
  };
  for (const auto& [from, to] : moves) require(has(from) && has(to), "a moved slot is out of range");
  const size_t pair_bytes = 2 * kTileBytes[int(type)], pairs = block_bytes / pair_bytes;
  threads.for_each(threads.size(), [&](int part, int) {
    const size_t first = pairs * part / threads.size(), end = pairs * (part + 1) / threads.size();
    const auto at = [&](int slot) {
      return KVSlot{data + table[slot / kTile] * stride + first * pair_bytes, slot % kTile};
    };
    for (const auto& [from, to] : moves) copy_slot(type, end - first, at(from), at(to));
  });
}

}  // namespace fleetwing
