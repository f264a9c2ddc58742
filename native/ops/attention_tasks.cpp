// How a step's attention is cut into tasks, and what each task prefetches. None of it changes a result.
#include <algorithm>

#include "ops/attention.h"

namespace fleetwing {

Attention::Piece Attention::piece_of(const Step& step, int sequence, int first, int count) const {
  const int32_t* const positions = &step.positions[step.query_offsets[sequence]];
  const int per_kv = heads_.per_kv();
  const auto [low, high] = std::minmax_element(positions + first / per_kv, positions + ceil_div(first + count, per_kv));
  const Range recent{visible(step, sequence, *low, false).begin, visible(step, sequence, *high, false).end};
  return {sequence, first, count, recent, visible(step, sequence, *high, true)};
}

// For how many spans so many rows of every head can keep partials, beside their totals.
int Attention::spans_with_room(size_t rows) const {
  return int(AttentionWorkspace::kPartialBytes / (rows * heads_.kv * partial_bytes_)) - 1;
}

// A few rows with a long context are too little to share out, so they are split by span. Many rows are cut into the
// largest pieces that leave each thread several: a piece reads a span from memory once, for all its rows.
void Attention::list_pieces(const Step& step) {
  constexpr int kPiecesPerThread = 8;
  work_.whole.clear();
  work_.split.clear();
  const int tile = cpu_.kernels.attention_rows;
  const int64_t tiles = int64_t(step.tokens()) * heads_.query / tile;
  const int most = tile * int(std::clamp<int64_t>(tiles / (kPiecesPerThread * cpu_.pool.size()), 1, kMostRows / tile));
  for (int sequence = 0; sequence < step.sequences(); ++sequence) {
    const int rows = (step.context_lengths[sequence] - step.first_slot(sequence)) * heads_.per_kv();
    if (rows > 0 && rows <= kMostRows) {
      const Piece piece = piece_of(step, sequence, 0, rows);
      if (piece.end_span() - piece.first_span() > 1 && spans_with_room(rows) >= kLeastRoundSpans) {
        work_.split.push_back(piece);
        continue;
      }
    }
    for (int row = 0; row < rows; row += most) {
      work_.whole.push_back(piece_of(step, sequence, row, std::min(most, rows - row)));
    }
  }
  // Sequences that share a prefix become neighbours.
  const auto& tables = step.block_tables[pool_.index];
  std::ranges::sort(work_.split,
                    [&](const Piece& a, const Piece& b) { return tables[a.sequence] < tables[b.sequence]; });
}

// A sequence's pieces follow each other within a head, and so find its blocks in the cache.
void Attention::list_whole_tasks() {
  const std::vector<Piece>& pieces = work_.whole;
  for (size_t first = 0, end = 0; first < pieces.size(); first = end) {
    while (end < pieces.size() && pieces[end].sequence == pieces[first].sequence) ++end;
    for (int head = 0; head < heads_.kv; ++head) {
      for (size_t i = first; i < end; ++i) work_.tasks.push_back({&pieces[i], 1, head, pieces[i].first_span()});
    }
  }
}

void Attention::list_span_tasks(const Step& step, std::span<const Piece> pieces, Range spans) {
  std::vector<Task>& passes = work_.passes;
  passes.clear();
  for (int span = spans.begin; span < spans.end; ++span) {
    for (size_t first = 0, last; first < pieces.size(); first = last) {
      const Piece& leader = pieces[first];
      last = first + 1;
      if (span < leader.first_span() || span >= leader.end_span()) continue;
      for (int rows = leader.count; last < pieces.size(); ++last) {
        if ((rows += pieces[last].count) > kMostRows || !share_span(step, leader, pieces[last], span)) break;
      }
      passes.push_back({&leader, int(last - first), 0, span});
    }
  }
  // A block has its heads side by side, so they follow each other. But shared passes take far longer than the others,
  // and then only whole heads give each thread an equal share.
  const auto add = [&](Task task, int head) { task.head = head, work_.tasks.push_back(task); };
  if (std::ranges::any_of(passes, [](const Task& task) { return task.count > 1; })) {
    for (int head = 0; head < heads_.kv; ++head) {
      for (const Task& task : passes) add(task, head);
    }
  } else {
    for (const Task& task : passes) {
      for (int head = 0; head < heads_.kv; ++head) add(task, head);
    }
  }
}

// Whether two pieces read the same blocks of a span, with no tree in them.
bool Attention::share_span(const Step& step, const Piece& first, const Piece& other, int span) const {
  const Range seen = within(first.recent, span), also = within(other.recent, span);
  const int begin = seen.begin / kTile, end = ceil_div(seen.end, kTile);
  if (seen.begin == seen.end || also.begin == also.end) return false;
  if (also.begin / kTile != begin || ceil_div(also.end, kTile) != end) return false;
  if (seen.end > step.tree_start(first.sequence) || also.end > step.tree_start(other.sequence)) return false;
  const auto& tables = step.block_tables[pool_.index];
  return std::equal(tables[first.sequence].begin() + begin, tables[first.sequence].begin() + end,
                    tables[other.sequence].begin() + begin);
}

// How many heads are prefetched together, as one run of memory in each block. Long runs come faster, but must fit the
// cache, and each thread waits for its first.
int Attention::heads_in_run() const {
  constexpr size_t kLeastRunsPerThread = 16;
  const auto keeps_head = [](const Task& task, const Task& next) { return task.head == next.head; };
  if (std::ranges::adjacent_find(work_.tasks, keeps_head) != work_.tasks.end()) return 1;
  const size_t fitting = cpu_.cache_bytes / 3 / (kSpanBlocks * head_bytes_);
  const size_t plenty = work_.tasks.size() / (kLeastRunsPerThread * cpu_.pool.size());
  int run = std::max(1, int(std::min(fitting, plenty)));
  while (heads_.kv % run) --run;
  return run;
}

// What a task prefetches. Each `run` of tasks shares out the next run's first span, in order of address.
SpanBlocks Attention::blocks_ahead(const Step& step, size_t index, int run) const {
  if (index + run >= work_.tasks.size()) return {};
  const Task& later = work_.tasks[index + run];
  const int share = later.head % run;
  const SpanBlocks starts =
      blocks_of(step, later.pieces->sequence, later.head - share, within(later.pieces->recent, later.span));
  SpanBlocks blocks = starts;
  for (int i = 0, at = share * starts.count; i < starts.count; ++i, ++at) {
    blocks.tiles[i] = starts.tiles[at / run] + at % run * head_bytes_;
  }
  return blocks;
}

}  // namespace fleetwing
