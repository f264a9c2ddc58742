#include "ops/attention.h"

#include <algorithm>
#include <numbers>
#include <utility>

#include "formats/kv_slots.h"

namespace fleetwing {

constexpr int kMostRows = 12;
constexpr int kSpanBlocks = kSpan / kTile;

static int source_length(const Step& step, int sequence) {
  return step.source_lengths.empty() ? 0 : step.source_lengths[sequence];
}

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
    check_positions(0, std::min(source_length(step, sequence) + sinks, context));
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

const Rotary& AttentionWorkspace::rotary_for(std::vector<Rotary::Channel> channels, const KVPool& pool, int max_rows) {
  const int last_in_window = pool.sinks ? pool.window - 1 : 0;
  const auto found =
      std::ranges::find_if(rotaries, [&](const Rotary& r) { return r.matches(channels, last_in_window); });
  return found != rotaries.end() ? *found : rotaries.emplace_back(std::move(channels), max_rows, last_in_window);
}

Attention::Attention(OpContext& context, Buffer output, Buffer input, Heads heads,
                     const std::vector<Rotary::Channel>& channels, KVPool& pool, const AttentionOptions& options)
    : cpu_(context.cpu),
      kernels_(cpu_.kernels.attention[int(pool.type)]),
      work_(context.workspace<AttentionWorkspace>()),
      pool_(pool),
      rotary_(work_.rotary_for(channels, pool, context.max_rows)),
      output_(output),
      input_(input),
      heads_(heads),
      options_(options),
      head_bytes_(heads.chunks() * 2 * kTileBytes[int(pool.type)]),
      query_chunks_(heads.chunks()) {
  require(int(channels.size()) * 2 == heads.size, "attention: wrong number of frequencies");
  require(heads.kv > 0 && heads.query >= 0 && heads.query % heads.kv == 0, "attention: wrong head counts");
  require(heads.size > 0 && heads.size <= kMaxHeadSize, "attention: wrong head size");
  const int input_heads = heads.query + (options.mask == MaskKind::cross ? 0 : 2 * heads.kv);
  require(input.holds(input_heads * heads.size) && output.holds(heads.query * heads.size), "attention: wrong width");
  require(options.mask == MaskKind::causal || options.mask == MaskKind::cross || !pool.window,
          "attention: an encoder has no window");
  require(!pool.data && cpu_.kernels.attention_rows <= kMostRows, "attention: the pool is already laid out");
  claim_slots(pool);
  if (!options.bias.empty()) set_bias(options.bias);
  if (!options.waves.empty()) set_waves(pool);
  const size_t query_rows = size_t(input.capacity) * heads.query;
  work_.queries.reserve((pool.sinks ? 2 : 1) * query_rows * query_chunks_ * kTile * sizeof(float));
  work_.partials.reserve(AttentionWorkspace::kSlots * sizeof(Partial));
  work_.paths.reserve(cpu_.pool.size() * kSpanBlocks * head_bytes_);
  work_.writes.reserve(query_rows);
  work_.tasks.reserve(query_rows + AttentionWorkspace::kSlots);
}

// An encoder's layers all use the same bytes in turn, and a source lies in those of the layer before.
void Attention::claim_slots(KVPool& pool) {
  const size_t bytes = heads_.kv * head_bytes_;
  if (options_.mask == MaskKind::causal) {
    layer_offset_ = std::exchange(pool.block_bytes, pool.block_bytes + bytes);
  } else if (options_.mask == MaskKind::cross) {
    require(pool.block_bytes >= bytes, "attention: no layer holds the source");
    layer_offset_ = pool.block_bytes - bytes;
  } else {
    pool.block_bytes = std::max(pool.block_bytes, bytes);
  }
}

void Attention::set_bias(std::span<const float> table) {
  require(heads_.query > 0 && table.size() % heads_.query == 0 && table.size() / heads_.query % 2 == 1,
          "attention: wrong bias");
  const int length = int(table.size()) / heads_.query;
  bias_radius_ = length / 2;
  for (int head = 0; head < heads_.query; ++head) {
    for (int at = -kTile; at < length + kTile; ++at) {
      bias_.push_back(table[head * length + std::clamp(at, 0, length - 1)] * std::numbers::log2e_v<float>);
    }
  }
}

void Attention::set_waves(KVPool& pool) {
  require(int(options_.waves.size()) == heads_.kv && pool.type != KVType::f16 && options_.mask == MaskKind::causal,
          "attention: waves are for each head of an integer cache");
  for (const auto& waves : options_.waves) {
    for (const Wave& wave : waves) {
      require(wave.channel >= 0 && wave.channel < heads_.size && wave.axis >= 0 && wave.axis < kAxes,
              "attention: wrong wave");
    }
    query_chunks_ = std::max(query_chunks_, heads_.chunks() + ceil_div(int(waves.size()), kTile));
  }
  keeps_shifts_ = rotary_.has_axes();
  if (keeps_shifts_ && !pool.shifts_offset) {
    pool.shifts_offset = std::exchange(pool.block_bytes, pool.block_bytes + 2 * kTileBytes[int(pool.type)]);
  }
}

const float* Attention::normed(const float* head, const std::optional<NormWeights>& weights, float* room) const {
  if (!weights) return head;
  std::fill(std::copy_n(head, heads_.size, room), room + ceil_div(heads_.size, kGroup) * kGroup, 0.0f);
  cpu_.kernels.norm(*weights, room, nullptr, room);
  return room;
}

void Attention::run(const Step& step) {
  list_work(step);
  // Every write comes first, so a row may read what another sequence stores in this same step.
  const int writes = int(work_.writes.size()), tasks = int(work_.tasks.size());
  cpu_.pool.for_each(writes, [&](int index, int) {
    if (index + 1 < writes && options_.mask != MaskKind::cross) prefetch_slot(step, work_.writes[index + 1]);
    write(step, work_.writes[index]);
  });
  cpu_.pool.for_each(tasks, [&](int index, int thread) {
    attend(step, work_.tasks[index], work_.tasks[std::min(index + 1, tasks - 1)], thread);
  });
}

void Attention::list_work(const Step& step) {
  work_.writes.clear();
  work_.tasks.clear();
  const int tile = cpu_.kernels.attention_rows;
  int slots = 0;
  for (int sequence = 0; sequence < step.sequences(); ++sequence) {
    const int start = step.first_slot(sequence), tokens = step.context_lengths[sequence] - start;
    const int rows = tokens * heads_.per_kv();
    for (int head = 0; head < heads_.kv; ++head) {
      for (int token = 0, count; token < tokens; token += count) {
        count = std::min(tokens - token, kTile - (start + token) % kTile);
        work_.writes.push_back({sequence, head, token, count});
      }
      for (int row = 0; row < rows; row += tile) {
        const Piece piece{sequence, head, row, std::min(tile, rows - row)};
        const Range range = visible(step, piece).recent;
        const int last = (range.end - 1) / kSpan, first = std::min(last, range.begin / kSpan);
        const int spans = last - first + 1;
        // A few rows with a long context are too little to share out, so each span becomes a task.
        if (rows <= 2 * tile && spans > 1 && slots + (spans + 1) * piece.count <= AttentionWorkspace::kSlots) {
          work_.parts_done[slots].store(0, std::memory_order_relaxed);
          for (int part = 0; part < spans; ++part) work_.tasks.push_back({piece, first + part, 1, slots, part, spans});
          slots += spans * piece.count;
        } else {
          work_.tasks.push_back({piece, first, spans, -1, 0, 1});
        }
      }
    }
  }
}

// A key is a column, so storing one touches every line of its tiles. A value is one row.
void Attention::prefetch_slot(const Step& step, Piece piece) const {
  const int slot = step.first_slot(piece.sequence) + piece.first;
  const size_t tile = kTileBytes[int(pool_.type)];
  uint8_t* const tiles = tiles_of(step, piece, slot / kTile);
  for (uint8_t* keys = tiles; keys < tiles + head_bytes_; keys += 2 * tile) {
    for (size_t at = 0; at < tile; at += 64) prefetch(keys + at);
    prefetch(value_row(pool_.type, {keys, slot % kTile}));
  }
}

void Attention::write(const Step& step, Piece piece) {
  const int size = heads_.size, per_kv = heads_.per_kv(), first_slot = step.first_slot(piece.sequence);
  uint8_t* const tiles = tiles_of(step, piece, (first_slot + piece.first) / kTile);
  const bool stores = options_.mask != MaskKind::cross;
  const Waves waves = waves_of(piece.head);
  alignas(64) float room[kMaxHeadSize];
  for (int token = piece.first; token < piece.first + piece.count; ++token) {
    const int row = step.query_offsets[piece.sequence] + token;
    for (int member = 0; member < per_kv; ++member) {
      const float* query = normed(input_.row(row) + (piece.head * per_kv + member) * size, options_.query_norm, room);
      const auto prepare = [&](const float* cos_sin, bool for_sinks) {
        kernels_.prepare_query(query, cos_sin, size, options_.scale, waves,
                               queries(step, piece, token * per_kv + member, for_sinks), chunk_stride(step));
      };
      prepare(rotary_.cos_sin(row), false);
      if (pool_.sinks) prepare(rotary_.cos_sin_for_sinks(row, step.positions[row]), true);
    }
    if (!stores) continue;
    const float* key = input_.row(row) + (heads_.query + piece.head) * size;
    int32_t shifts[kAxes] = {};
    if (keeps_shifts_ && !step.shifts.empty()) std::copy_n(&step.shifts[row * kAxes], kAxes, shifts);
    if (keeps_shifts_ && piece.head == 0) {
      std::memcpy(shifts_of(step, piece.sequence, first_slot + token), shifts, sizeof shifts);
    }
    kernels_.store(tiles, (first_slot + token) % kTile, normed(key, options_.key_norm, room), key + heads_.kv * size,
                   rotary_.cos_sin(row), size, waves, step.positions[row], shifts);
  }
}

// However the spans are shared out, they are merged in one order: the recent ones, then the sinks.
void Attention::attend(const Step& step, const Task& task, const Task& next, int thread) {
  const Piece piece = task.piece;
  alignas(64) Partial totals[kMostRows], latest[kMostRows];
  const SpanBlocks after = blocks_of(step, next.piece, next.first_span);
  const auto merge = [&](const Partial* partials) {
    for (int row = 0; row < piece.count; ++row) kernels_.merge(totals[row], partials[row], heads_.chunks());
  };
  for (int row = 0; row < piece.count; ++row) totals[row].weight = 0;

  if (task.slot >= 0) {
    Partial* const parts = work_.partials.as<Partial>() + task.slot;
    attend_span(step, piece, task.first_span, after, parts + task.part * piece.count, thread);
    if (work_.parts_done[task.slot].fetch_add(1, std::memory_order_acq_rel) + 1 < task.parts) return;
    for (int part = 0; part < task.parts; ++part) merge(parts + part * piece.count);
  } else {
    for (int span = task.first_span, end = span + task.spans; span < end; ++span) {
      attend_span(step, piece, span, span + 1 < end ? blocks_of(step, piece, span + 1) : after, latest, thread);
      merge(latest);
    }
  }
  const Range sinks = visible(step, piece).sinks;
  for (int span = sinks.begin / kSpan; span * kSpan < sinks.end; ++span) {
    attend_span(step, piece, kSinkSpan - span, after, latest, thread);
    merge(latest);
  }
  for (int row = 0; row < piece.count; ++row) kernels_.finish(totals[row], heads_.size, output(step, piece, row));
}

// Rows share a pass over the span, unless it reaches into a tree, where each node sees a path of its own.
void Attention::attend_span(const Step& step, Piece piece, int span, const SpanBlocks& next, Partial* partials,
                            int thread) {
  // A tree's first branch comes first, so the last row tells whether any is off it.
  const int per_kv = heads_.per_kv(), last = piece.count - 1;
  const bool in_line = position(step, piece, last) == step.first_slot(piece.sequence) + (piece.first + last) / per_kv;
  if (in_line || within(visible(step, piece), span).end <= step.tree_start(piece.sequence)) {
    return attend_blocks(step, piece, span, blocks_of(step, piece, span), next, partials);
  }
  for (int row = 0, count; row < piece.count; row += count) {
    count = std::min(piece.count - row, per_kv - (piece.first + row) % per_kv);
    const Piece node{piece.sequence, piece.head, piece.first + row, count};
    SpanBlocks blocks = blocks_of(step, node, span);
    gather_path(step, node, within(visible(step, node), span), blocks, thread);
    attend_blocks(step, node, span, blocks, next, partials + row);
  }
}

void Attention::attend_blocks(const Step& step, Piece piece, int span, const SpanBlocks& blocks, const SpanBlocks& next,
                              Partial* partials) {
  int begins[kMostRows], ends[kMostRows];
  ScoreBias biases[kMostRows];
  for (int row = 0; row < piece.count; ++row) {
    const int at = position(step, piece, row);
    const Range seen = within(visible(step, piece.sequence, at, at), span);
    begins[row] = seen.begin, ends[row] = seen.end;
    if (bias_.empty()) continue;
    const size_t length = bias_.size() / heads_.query;
    const int head = piece.head * heads_.per_kv() + (piece.first + row) % heads_.per_kv();
    // Sinks are scored as if the window had never moved.
    const int from = span <= kSinkSpan ? std::min(at, source_length(step, piece.sequence) + pool_.window - 1) : at;
    biases[row] = {&bias_[head * length + length / 2], bias_radius_, from};
  }
  int32_t shifts[kAxes][kSpan];
  if (keeps_shifts_) gather_shifts(step, piece, within(visible(step, piece), span), shifts);
  const float* first_query = queries(step, piece, piece.first, span <= kSinkSpan);
  kernels_.attend({&blocks, heads_.chunks(), first_query, chunk_stride(step), piece.count, begins, ends, &next,
                   bias_.empty() ? nullptr : biases, waves_of(piece.head), keeps_shifts_ ? shifts : nullptr},
                  partials);
}

// Swaps blocks for copies in which the node and its ancestors lie where plain decoding would have put
// them. The kernel then adds the same terms in the same order.
void Attention::gather_path(const Step& step, Piece node, Range seen, SpanBlocks& blocks, int thread) const {
  uint8_t* const copies = work_.paths.as<uint8_t>() + thread * kSpanBlocks * head_bytes_;
  int slot = step.first_slot(node.sequence) + node.first / heads_.per_kv();
  for (int at = position(step, node, 0); at < slot; --at, slot = step.parent_slot(node.sequence, slot)) {
    if (at < seen.begin || at >= seen.end) continue;
    const int index = at / kTile - blocks.first;
    uint8_t* const copy = copies + index * head_bytes_;
    if (blocks.tiles[index] != copy) std::memcpy(copy, std::exchange(blocks.tiles[index], copy), head_bytes_);
    copy_slot(pool_.type, heads_.chunks(), {tiles_of(step, node, slot / kTile), slot % kTile}, {copy, at % kTile});
  }
}

// The shifts of the blocks that hold `seen`. A tree's node finds those of its path, as in gather_path.
void Attention::gather_shifts(const Step& step, Piece piece, Range seen, int32_t (*shifts)[kSpan]) const {
  if (seen.begin == seen.end) return;
  const int start = seen.begin / kTile * kTile;
  const auto take = [&](int at, int slot) {
    const uint8_t* const kept = shifts_of(step, piece.sequence, slot);
    for (int axis = 0; axis < kAxes; ++axis) std::memcpy(&shifts[axis][at - start], kept + 4 * axis, 4);
  };
  for (int at = start; at < ceil_div(seen.end, kTile) * kTile; ++at) take(at, at);
  int slot = step.first_slot(piece.sequence) + piece.first / heads_.per_kv();
  for (int at = position(step, piece, 0); at < slot; --at, slot = step.parent_slot(piece.sequence, slot)) {
    if (at >= seen.begin && at < seen.end) take(at, slot);
  }
}

uint8_t* Attention::shifts_of(const Step& step, int sequence, int slot) const {
  const size_t id = step.block_tables[pool_.index][sequence][slot / kTile];
  return value_row(pool_.type, {pool_.data + id * pool_.stride + *pool_.shifts_offset, slot % kTile});
}

Waves Attention::waves_of(int head) const {
  if (options_.waves.empty()) return {};
  return {options_.waves[head].data(), int(options_.waves[head].size())};
}

int Attention::position(const Step& step, Piece piece, int row) const {
  return step.positions[step.query_offsets[piece.sequence] + (piece.first + row) / heads_.per_kv()];
}

Attention::Visible Attention::visible(const Step& step, Piece piece) const {
  const int32_t* const first = &step.positions[step.query_offsets[piece.sequence]];
  const int per_kv = heads_.per_kv();
  const auto [low, high] =
      std::minmax_element(first + piece.first / per_kv, first + ceil_div(piece.first + piece.count, per_kv));
  return visible(step, piece.sequence, *low, *high);
}

// What the tokens at positions `low` to `high` see between them.
Attention::Visible Attention::visible(const Step& step, int sequence, int low, int high) const {
  const int source = source_length(step, sequence);
  if (options_.mask == MaskKind::causal) {
    const Range sinks = pool_.sinks ? Range{source, std::min(source + pool_.sinks, high + 1)} : Range{};
    return {{std::max(source + pool_.sinks, pool_.first_recent(low)), high + 1}, sinks};
  }
  if (options_.mask == MaskKind::cross) return {{0, source}, {}};
  if (options_.mask == MaskKind::all || step.segments.empty()) return {{0, step.context_lengths[sequence]}, {}};
  return {{std::ranges::upper_bound(step.segments, low)[-1], *std::ranges::upper_bound(step.segments, high)}, {}};
}

// The part that lies in a span. Spans of sinks are numbered down from kSinkSpan.
Attention::Range Attention::within(Visible visible, int span) const {
  const bool sinks = span <= kSinkSpan;
  const int start = (sinks ? kSinkSpan - span : span) * kSpan;
  const Range whole = sinks ? visible.sinks : visible.recent;
  const int begin = std::max(start, whole.begin);
  return {begin, std::max(begin, std::min(start + kSpan, whole.end))};
}

SpanBlocks Attention::blocks_of(const Step& step, Piece piece, int span) const {
  const Range seen = within(visible(step, piece), span);
  SpanBlocks blocks{{}, seen.begin / kTile, 0};
  for (int block = blocks.first; seen.begin < seen.end && block * kTile < seen.end; ++block) {
    blocks.tiles[blocks.count++] = tiles_of(step, piece, block);
  }
  return blocks;
}

uint8_t* Attention::tiles_of(const Step& step, Piece piece, int block) const {
  const size_t id = step.block_tables[pool_.index][piece.sequence][block];
  return pool_.data + id * pool_.stride + layer_offset_ + piece.head * head_bytes_;
}

float* Attention::output(const Step& step, Piece piece, int row) const {
  const int token = (piece.first + row) / heads_.per_kv(), member = (piece.first + row) % heads_.per_kv();
  return output_.row(step.query_offsets[piece.sequence] + token) +
         (piece.head * heads_.per_kv() + member) * heads_.size;
}

// Queries are [KV head][chunk][token and query head][channel]; those for sinks follow the others.
float* Attention::queries(const Step& step, Piece piece, int row, bool for_sinks) const {
  const size_t head = piece.head + (for_sinks ? heads_.kv : 0);
  const size_t first_row = step.query_offsets[piece.sequence] * heads_.per_kv();
  return work_.queries.as<float>() + head * query_chunks_ * chunk_stride(step) + (first_row + row) * kTile;
}

}  // namespace fleetwing
