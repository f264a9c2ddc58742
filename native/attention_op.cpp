#include "attention_op.h"

#include <algorithm>
#include <cmath>

namespace fleetwing {

constexpr int kMostRows = 12;

void KVPool::check(const Step& step) const {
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
    check_positions(0, std::min(sinks, context));
    check_positions(first_recent(step.first_position(sequence)), context);
  }
}

Rotary::Rotary(std::vector<double> frequencies, int max_rows, int last_in_window)
    : frequencies_(std::move(frequencies)),
      max_rows_(max_rows),
      last_in_window_(last_in_window),
      turns_((max_rows + 1) * 2 * frequencies_.size()),
      positions_(max_rows) {
  fill(max_rows, last_in_window);
}

// In double precision, since a chat with a window can run to positions that a float cannot tell apart.
void Rotary::fill(int row, int position) {
  const size_t half = frequencies_.size();
  for (size_t c = 0; c < half; ++c) {
    turns_[row * 2 * half + c] = float(std::cos(position * frequencies_[c]));
    turns_[row * 2 * half + half + c] = float(std::sin(position * frequencies_[c]));
  }
}

void Rotary::update(const Step& step, ThreadPool& pool) {
  for (int sequence = 0, row = 0; sequence < step.sequences(); ++sequence) {
    for (int at = step.first_position(sequence); at < step.context_lengths[sequence]; ++at) positions_[row++] = at;
  }
  pool.for_each(step.tokens(), [&](int row, int) { fill(row, positions_[row]); });
}

Attention::Attention(Machine& machine, AttentionWork& work, KVPool& pool, const Rotary& rotary, Buffer output,
                     Buffer input, Heads heads)
    : machine_(machine),
      kernels_(machine.kernels.attention[int(pool.type)]),
      work_(work),
      pool_(pool),
      rotary_(rotary),
      output_(output),
      input_(input),
      heads_(heads),
      head_bytes_(heads.chunks() * 2 * kTileBytes[int(pool.type)]),
      layer_offset_(pool.block_bytes) {
  require(heads.kv > 0 && heads.query > 0 && heads.query % heads.kv == 0, "attention: wrong head counts");
  require(heads.size > 0 && heads.size <= kMaxHeadSize, "attention: wrong head size");
  require(input.holds((heads.query + 2 * heads.kv) * heads.size) && output.holds(heads.query * heads.size),
          "attention: wrong width");
  require(!pool.data && machine.kernels.attention_rows <= kMostRows, "attention: the pool is already laid out");
  pool.block_bytes += heads.kv * head_bytes_;
  const size_t query_rows = size_t(input.capacity) * heads.query;
  work.queries.reserve((pool.sinks ? 2 : 1) * query_rows * heads.chunks() * kTile * sizeof(float));
  work.partials.reserve(AttentionWork::kSlots * sizeof(Partial));
  work.writes.reserve(query_rows);
  work.tasks.reserve(query_rows + AttentionWork::kSlots);
}

void Attention::run(const Step& step) {
  list_work(step);
  // Every write comes first, so a row may read what another sequence stores in this same step.
  machine_.pool.for_each(int(work_.writes.size()), [&](int index, int) { write(step, work_.writes[index]); });
  const int tasks = int(work_.tasks.size());
  machine_.pool.for_each(tasks, [&](int index, int) {
    attend(step, work_.tasks[index], work_.tasks[std::min(index + 1, tasks - 1)]);
  });
}

void Attention::list_work(const Step& step) {
  work_.writes.clear();
  work_.tasks.clear();
  const int tile = machine_.kernels.attention_rows;
  int slots = 0;
  for (int sequence = 0; sequence < step.sequences(); ++sequence) {
    const int start = step.first_position(sequence), tokens = step.context_lengths[sequence] - start;
    const int rows = tokens * heads_.per_kv();
    for (int head = 0; head < heads_.kv; ++head) {
      for (int token = 0, count; token < tokens; token += count) {
        count = std::min(tokens - token, kTile - (start + token) % kTile);
        work_.writes.push_back({sequence, head, token, count});
      }
      for (int row = 0; row < rows; row += tile) {
        const Piece piece{sequence, head, row, std::min(tile, rows - row)};
        const int last = position(step, piece, piece.count - 1) / kSpan;
        const int first = std::min(last, pool_.first_recent(position(step, piece, 0)) / kSpan);
        const int spans = last - first + 1;
        // A few rows with a long context are too little to share out, so each span becomes a task.
        if (rows <= 2 * tile && spans > 1 && slots + (spans + 1) * piece.count <= AttentionWork::kSlots) {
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

void Attention::write(const Step& step, Piece piece) {
  const HeadCache head_cache = cache(step, piece);
  const int size = heads_.size, per_kv = heads_.per_kv();
  for (int token = piece.first; token < piece.first + piece.count; ++token) {
    const int row = step.query_offsets[piece.sequence] + token, at = step.first_position(piece.sequence) + token;
    const float* key = input_.row(row) + (heads_.query + piece.head) * size;
    for (int member = 0; member < per_kv; ++member) {
      const float* query = input_.row(row) + (piece.head * per_kv + member) * size;
      const auto prepare = [&](const float* turn, bool for_sinks) {
        kernels_.prepare_query(query, turn, size, queries(step, piece, token * per_kv + member, for_sinks),
                               chunk_stride(step));
      };
      prepare(rotary_.turn(row), false);
      if (pool_.sinks) prepare(rotary_.turn_for_sinks(row, at), true);
    }
    kernels_.store(head_cache, at, key, key + heads_.kv * size, rotary_.turn(row), size);
  }
}

// However the spans are shared out, they are merged in one order: the recent ones, then the sinks.
void Attention::attend(const Step& step, const Task& task, const Task& next) {
  const Piece piece = task.piece;
  alignas(64) Partial totals[kMostRows], latest[kMostRows];
  const uint8_t* const after = first_tile(step, next.piece, next.first_span);
  const auto merge = [&](const Partial* partials) {
    for (int row = 0; row < piece.count; ++row) kernels_.merge(totals[row], partials[row], heads_.chunks());
  };
  for (int row = 0; row < piece.count; ++row) totals[row].weight = 0;

  if (task.slot >= 0) {
    Partial* const parts = work_.partials.as<Partial>() + task.slot;
    attend_span(step, piece, task.first_span, after, parts + task.part * piece.count);
    if (work_.parts_done[task.slot].fetch_add(1, std::memory_order_acq_rel) + 1 < task.parts) return;
    for (int part = 0; part < task.parts; ++part) merge(parts + part * piece.count);
  } else {
    for (int span = task.first_span, end = span + task.spans; span < end; ++span) {
      attend_span(step, piece, span, span + 1 < end ? first_tile(step, piece, span + 1) : after, latest);
      merge(latest);
    }
  }
  for (int span = 0; span * kSpan < pool_.sinks; ++span) {
    attend_span(step, piece, kSinkSpan - span, after, latest);
    merge(latest);
  }
  for (int row = 0; row < piece.count; ++row) {
    const int token = (piece.first + row) / heads_.per_kv(), member = (piece.first + row) % heads_.per_kv();
    float* output = output_.row(step.query_offsets[piece.sequence] + token);
    kernels_.finish(totals[row], heads_.size, output + (piece.head * heads_.per_kv() + member) * heads_.size);
  }
}

// Spans of sinks are numbered down from kSinkSpan.
void Attention::attend_span(const Step& step, Piece piece, int span, const uint8_t* next, Partial* partials) {
  const bool sinks = span <= kSinkSpan;
  const int start = (sinks ? kSinkSpan - span : span) * kSpan;
  int begins[kMostRows], ends[kMostRows];
  for (int row = 0; row < piece.count; ++row) {
    const int at = position(step, piece, row);
    begins[row] = sinks ? start : std::max(start, pool_.first_recent(at));
    ends[row] = std::max(begins[row], std::min({start + kSpan, at + 1, sinks ? pool_.sinks : INT32_MAX}));
  }
  const float* first_query = queries(step, piece, piece.first, sinks);
  kernels_.attend({cache(step, piece), first_query, chunk_stride(step), piece.count, begins, ends, next}, partials);
}

int Attention::position(const Step& step, Piece piece, int row) const {
  return step.first_position(piece.sequence) + (piece.first + row) / heads_.per_kv();
}

HeadCache Attention::cache(const Step& step, Piece piece) const {
  return {pool_.data + layer_offset_ + piece.head * head_bytes_, pool_.stride,
          step.block_tables[pool_.index][piece.sequence].data(), heads_.chunks()};
}

const uint8_t* Attention::first_tile(const Step& step, Piece piece, int span) const {
  const int at = position(step, piece, 0);
  const HeadCache head = cache(step, piece);
  return head.base + head.table[std::max(span * kSpan, std::min(at, pool_.first_recent(at))) / kTile] * head.block_stride;
}

// Queries are [KV head][chunk][token and query head][channel]; those for sinks follow the others.
float* Attention::queries(const Step& step, Piece piece, int row, bool for_sinks) const {
  const size_t head = piece.head + (for_sinks ? heads_.kv : 0);
  const size_t first_row = step.query_offsets[piece.sequence] * heads_.per_kv();
  return work_.queries.as<float>() + head * heads_.chunks() * chunk_stride(step) + (first_row + row) * kTile;
}

}  // namespace fleetwing
