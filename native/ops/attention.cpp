#include "ops/attention.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "formats/kv_slots.h"

namespace fleetwing {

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
