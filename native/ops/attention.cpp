#include "ops/attention.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "formats/kv_slots.h"

namespace fleetwing {

// The part that lies in a span.
static Range within(Range whole, int span) {
  const int begin = std::max(span * kSpan, whole.begin);
  return {begin, std::max(begin, std::min((span + 1) * kSpan, whole.end))};
}

void Attention::run(const Step& step) {
  // Every write comes first, so a row may read what another sequence stores in this same step.
  write_all(step);
  list_pieces(step);
  work_.tasks.clear();
  list_whole_tasks();
  for (std::span<Piece> waiting = work_.split; !waiting.empty();)
    waiting = waiting.subspan(attend_split(step, waiting));
  run_tasks(step);
}

// Takes as many of the pieces as have room for a few partials each, and returns their number. Their spans go in
// rounds of as many as the room allows, so that a prefix of any length is shared by all.
size_t Attention::attend_split(const Step& step, std::span<Piece> pieces) {
  size_t count = 0, rows = 0;
  int begin = INT_MAX, end = 0;
  for (; count < pieces.size() && spans_with_room(rows + pieces[count].count) >= kLeastRoundSpans; ++count) {
    Piece& piece = pieces[count];
    piece.slot = int(std::exchange(rows, rows + piece.count));
    begin = std::min(begin, piece.first_span()), end = std::max(end, piece.end_span());
  }
  pieces = pieces.first(count);
  round_spans_ = std::min(spans_with_room(rows), end - begin);
  for (int first = begin; first < end; first += round_spans_) {
    const Range round{first, first + round_spans_};
    list_span_tasks(step, pieces, round);
    run_tasks(step);
    cpu_.pool.for_each(int(count) * heads_.kv, [&](int index, int thread) {
      merge_parts(step, pieces[index / heads_.kv], index % heads_.kv, round, thread);
    });
  }
  return count;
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

void Attention::run_tasks(const Step& step) {
  const int run = heads_in_run();
  cpu_.pool.for_each(int(work_.tasks.size()), [&](int index, int thread) {
    const Task& task = work_.tasks[index];
    const SpanBlocks after = blocks_ahead(step, index, run);
    if (task.pieces->slot < 0) attend_whole(step, *task.pieces, task.head, after, thread);
    else attend_part(step, task, after, thread);
  });
  work_.tasks.clear();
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

void Attention::attend_whole(const Step& step, const Piece& piece, int head, const SpanBlocks& after, int thread) {
  alignas(64) Partial totals[kMostRows];
  QueryRow rows[kMostRows];
  describe_rows(step, piece, head, false, totals, rows);
  for (int span = piece.first_span(), end = piece.end_span(); span < end; ++span) {
    const SpanBlocks next =
        span + 1 < end ? blocks_of(step, piece.sequence, head, within(piece.recent, span + 1)) : after;
    attend_span(step, piece, head, within(piece.recent, span), {rows, size_t(piece.count)}, next, thread);
  }
  finish(step, piece, head, totals, thread);
}

void Attention::attend_part(const Step& step, const Task& task, const SpanBlocks& after, int thread) {
  QueryRow rows[kMostRows];
  size_t count = 0;
  for (const Piece& piece : std::span(task.pieces, task.count)) {
    describe_rows(step, piece, task.head, false, parts_of(piece, task.head, 1 + task.span % round_spans_),
                  rows + count);
    count += piece.count;
  }
  // Sequences that part ways within a span still have its first blocks in common, which need no prefetching.
  const Range seen = within(task.pieces->recent, task.span);
  const SpanBlocks own = blocks_of(step, task.pieces->sequence, task.head, seen);
  SpanBlocks fresh{};
  for (int i = 0; i < after.count; ++i) {
    if (after.tiles[i] != own.tiles[i]) fresh.tiles[fresh.count++] = after.tiles[i];
  }
  attend_span(step, *task.pieces, task.head, seen, {rows, count}, fresh, thread);
}

void Attention::merge_parts(const Step& step, const Piece& piece, int head, Range spans, int thread) {
  Partial* const totals = parts_of(piece, head, 0);
  for (int span = std::max(spans.begin, piece.first_span()); span < std::min(spans.end, piece.end_span()); ++span) {
    Partial* const parts = parts_of(piece, head, 1 + span % round_spans_);
    for (int row = 0; row < piece.count; ++row) {
      if (span == piece.first_span()) partial(totals, row)->weight = 0;
      kernels_.merge(*partial(totals, row), *partial(parts, row), heads_.chunks());
    }
    if (span + 1 == piece.end_span()) finish(step, piece, head, totals, thread);
  }
}

// The sinks come after the recent spans, however those were shared out.
void Attention::finish(const Step& step, const Piece& piece, int head, Partial* totals, int thread) {
  if (pool_.sinks) {
    QueryRow rows[kMostRows];
    describe_rows(step, piece, head, true, totals, rows);
    for (int span = piece.sinks.begin / kSpan; span * kSpan < piece.sinks.end; ++span) {
      attend_span(step, piece, head, within(piece.sinks, span), {rows, size_t(piece.count)}, {}, thread);
    }
  }
  for (int row = 0, per_kv = heads_.per_kv(); row < piece.count; ++row) {
    const int token = step.query_offsets[piece.sequence] + (piece.first + row) / per_kv;
    const int query_head = head * per_kv + (piece.first + row) % per_kv;
    if (!sink_logits_.empty()) kernels_.merge(*partial(totals, row), sink_logits_[query_head], heads_.chunks());
    kernels_.finish(*partial(totals, row), heads_.size, output_.row(token) + query_head * heads_.size);
  }
}

// Rows share a pass over the span, but for a tree's nodes off its first branch, which each see a path of their own.
void Attention::attend_span(const Step& step, const Piece& piece, int head, Range seen, std::span<const QueryRow> rows,
                            const SpanBlocks& next, int thread) {
  const int sequence = piece.sequence, per_kv = heads_.per_kv(), first_slot = step.first_slot(sequence);
  const int32_t* const positions = &step.positions[step.query_offsets[sequence]];
  const auto is_in_line = [&](int token) { return positions[token] == first_slot + token; };
  for (int row = 0, end; row < int(rows.size()); row = end) {
    const int token = (piece.first + row) / per_kv;
    SpanBlocks blocks = blocks_of(step, sequence, head, seen);
    end = int(rows.size());
    if (seen.end > step.tree_start(sequence)) {
      int last = token + 1;
      while (is_in_line(token) && last * per_kv < piece.first + end && is_in_line(last)) ++last;
      end = std::min(end, last * per_kv - piece.first);
      gather_path(step, sequence, token, head, seen, blocks, thread);
    }
    int32_t shifts[kAxes][kSpan];
    if (keeps_shifts_) gather_shifts(step, sequence, token, seen, shifts);
    kernels_.attend({&blocks, &next, heads_.chunks(), &rows[row], end - row, waves_of(head),
                     keeps_shifts_ ? shifts : nullptr, pattern_.non_temporal});
  }
}

// Calls body(position, slot) for the token and each ancestor in `seen` that lies in another slot than its position.
template <class Body>
static void for_each_displaced(const Step& step, int sequence, int token, Range seen, const Body& body) {
  int slot = step.first_slot(sequence) + token;
  for (int at = step.positions[step.query_offsets[sequence] + token]; at < slot; --at) {
    if (at >= seen.begin && at < seen.end) body(at, slot);
    slot = step.parent_slot(sequence, slot);
  }
}

// Swaps blocks for copies in which a node and its ancestors lie where plain decoding would have put
// them. The kernel then adds the same terms in the same order.
void Attention::gather_path(const Step& step, int sequence, int token, int head, Range seen, SpanBlocks& blocks,
                            int thread) const {
  uint8_t* const copies = work_.paths.as<uint8_t>() + thread * kSpanBlocks * head_bytes_;
  for_each_displaced(step, sequence, token, seen, [&](int at, int slot) {
    const int index = at / kTile - blocks.first;
    uint8_t* const copy = copies + index * head_bytes_;
    if (blocks.tiles[index] != copy) std::memcpy(copy, std::exchange(blocks.tiles[index], copy), head_bytes_);
    const KVSlot from{tiles_of(step, sequence, head, slot / kTile), slot % kTile};
    copy_slot(pool_.type, heads_.chunks(), from, {copy, at % kTile});
  });
}

// The shifts of the blocks that hold `seen`. A tree's node finds those of its path.
void Attention::gather_shifts(const Step& step, int sequence, int token, Range seen, int32_t (*shifts)[kSpan]) const {
  if (seen.begin == seen.end) return;
  const int start = seen.begin / kTile * kTile;
  const auto take = [&](int at, int slot) {
    const uint8_t* const kept = shifts_of(step, sequence, slot);
    for (int axis = 0; axis < kAxes; ++axis) std::memcpy(&shifts[axis][at - start], kept + 4 * axis, 4);
  };
  for (int at = start; at < ceil_div(seen.end, kTile) * kTile; ++at) take(at, at);
  for_each_displaced(step, sequence, token, seen, take);
}

// The recent positions come first, so for those it also empties the totals.
void Attention::describe_rows(const Step& step, const Piece& piece, int head, bool for_sinks, Partial* totals,
                              QueryRow* rows) const {
  const int per_kv = heads_.per_kv(), first_token = step.query_offsets[piece.sequence];
  for (int row = 0; row < piece.count; ++row) {
    const int own = piece.first + row, at = step.positions[first_token + own / per_kv];
    const Range seen = visible(step, piece.sequence, at, for_sinks);
    rows[row] = {
        query(step, head, first_token * per_kv + own, for_sinks), partial(totals, row), seen.begin, seen.end, {}};
    if (!for_sinks) rows[row].total->weight = 0;
    if (bias_.empty()) continue;
    const size_t length = bias_.size() / heads_.query;
    // Sinks are scored as if the window had never moved.
    const int from = for_sinks ? std::min(at, step.source_length(piece.sequence) + pool_.window - 1) : at;
    rows[row].bias = {&bias_[(head * per_kv + own % per_kv) * length + length / 2], bias_radius_, from};
  }
}

Attention::Piece Attention::piece_of(const Step& step, int sequence, int first, int count) const {
  const int32_t* const positions = &step.positions[step.query_offsets[sequence]];
  const int per_kv = heads_.per_kv();
  const auto [low, high] = std::minmax_element(positions + first / per_kv, positions + ceil_div(first + count, per_kv));
  const Range recent{visible(step, sequence, *low, false).begin, visible(step, sequence, *high, false).end};
  return {sequence, first, count, recent, visible(step, sequence, *high, true)};
}

// The sinks that the token at a position sees, or else the other positions. Neither end falls as the position rises.
Range Attention::visible(const Step& step, int sequence, int position, bool for_sinks) const {
  const int source = step.source_length(sequence);
  if (options_.mask == MaskKind::causal) {
    int end = position + 1;
    if (options_.looks_ahead && !step.lookahead.empty() && position < step.tree_start(sequence)) {
      end += step.lookahead[step.query_offsets[sequence] + position - step.first_slot(sequence)];
    }
    if (for_sinks) return {source, std::min(source + pool_.sinks, end)};
    return {std::max(source + pool_.sinks, pool_.first_recent(position)), end};
  }
  if (for_sinks) return {};
  if (options_.mask == MaskKind::cross) return {0, source};
  if (options_.mask == MaskKind::all || step.segments.empty()) {
    const int length = step.context_lengths[sequence], radius = std::min(options_.radius.value_or(length), length);
    return {std::max(position - radius, 0), position + 1 + std::min(radius, length - 1 - position)};
  }
  const auto end = std::ranges::upper_bound(step.segments, position);
  return {end[-1], *end};
}

SpanBlocks Attention::blocks_of(const Step& step, int sequence, int head, Range seen) const {
  SpanBlocks blocks{{}, seen.begin / kTile, 0};
  for (int block = blocks.first; seen.begin < seen.end && block * kTile < seen.end; ++block) {
    blocks.tiles[blocks.count++] = tiles_of(step, sequence, head, block);
  }
  return blocks;
}

uint8_t* Attention::tiles_of(const Step& step, int sequence, int head, int block) const {
  const size_t id = step.block_tables[pool_.index][sequence][block];
  return pool_.data + id * pool_.stride + layer_offset_ + head * head_bytes_;
}

uint8_t* Attention::shifts_of(const Step& step, int sequence, int slot) const {
  const size_t id = step.block_tables[pool_.index][sequence][slot / kTile];
  return value_row(pool_.type, {pool_.data + id * pool_.stride + *pool_.shifts_offset, slot % kTile});
}

Waves Attention::waves_of(int head) const {
  if (options_.waves.empty()) return {};
  return {options_.waves[head].data(), int(options_.waves[head].size())};
}

// Queries are [KV head][token and query head][channel]; those for sinks follow the others.
float* Attention::query(const Step& step, int head, int row, bool for_sinks) const {
  const size_t first = size_t(head + (for_sinks ? heads_.kv : 0)) * step.tokens() * heads_.per_kv();
  return work_.queries.as<float>() + (first + row) * query_chunks_ * kTile;
}

// Partials lie as close together as the head's size allows.
Partial* Attention::partial(Partial* first, size_t index) const {
  return reinterpret_cast<Partial*>(reinterpret_cast<uint8_t*>(first) + index * partial_bytes_);
}

// A split piece's partials are [head][part][row]. Part 0 is the total, and the others are the spans of a round.
Partial* Attention::parts_of(const Piece& piece, int head, int part) const {
  const size_t parts = 1 + round_spans_, first = piece.slot * heads_.kv * parts;
  return partial(work_.partials.as<Partial>(), first + (head * parts + part) * piece.count);
}

}  // namespace fleetwing
