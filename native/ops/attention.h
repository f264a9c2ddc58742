// The KV write and attention over the paged cache: how their work is split into tasks.
//
// A step first stores every new key and value, and then attends, always reading from the cache. Positions are
// reduced in fixed spans, whose partial softmaxes are merged in one order. So a row gets the same bits whether one
// thread walks its whole context or each span is a task of its own. The mask, the window and the sinks only decide
// which positions a row sees, in `visible`.
#pragma once

#include <atomic>
#include <deque>

#include "ops/rotary.h"

namespace fleetwing {

// The numbers of query and KV heads, and their size.
struct Heads {
  int query, kv, size;

  int chunks() const { return ceil_div(size, kTile); }
  int per_kv() const { return query / kv; }
};

// The KV blocks of one cache group: the layers that share a window. A window of 0 is none.
struct KVPool {
  int index;
  KVType type;
  int window, sinks;
  size_t block_bytes = 0;                    // grows as layers are added
  std::optional<size_t> shifts_offset = {};  // of the tiles that keep each position's shifts
  uint8_t* data = nullptr;
  size_t stride = 0;
  int blocks = 0;

  // The first position after the sinks that the token at `position` sees.
  int first_recent(int position) const { return window ? std::max(sinks, position + 1 - (window - sinks)) : 0; }
  void check(const Step& step) const;
  // Each move is from one slot of a sequence to another, and they happen in order.
  void move_slots(std::span<const int32_t> table, std::span<const std::pair<int, int>> moves, ThreadPool& threads);
};

// Which positions a token sees; ir/ops.py says what each means.
enum class MaskKind { causal, cross, all, segment };

// The settings of one attention op.
struct AttentionOptions {
  float scale;
  MaskKind mask = MaskKind::causal;
  std::optional<NormWeights> query_norm = {}, key_norm = {};
  std::span<const float> bias = {};           // [query head][2 * radius + 1]
  std::vector<std::vector<Wave>> waves = {};  // for each KV head, or empty
};

// The rotary tables, task lists and scratch memory that all of a plan's attention ops share.
struct AttentionWorkspace final : Workspace {
  // Consecutive rows of one sequence and one KV head. To write, they are tokens in one block; to attend,
  // they are (token, query head) pairs, as many as the kernel holds in registers.
  struct Piece {
    int sequence, head, first, count;
  };

  // Some spans of a piece. A piece that is split keeps its partials from `slot` on; else `slot` is -1.
  struct Task {
    Piece piece;
    int first_span, spans;
    int slot, part, parts;
  };

  static constexpr int kSlots = 4096;

  size_t scratch_bytes() const override { return queries.bytes() + partials.bytes() + paths.bytes(); }
  void begin_step(const Step& step, ThreadPool& threads) override {
    for (Rotary& rotary : rotaries) rotary.update(step, threads);
  }
  // The table for these channels in this pool, which is made if no other layer has.
  const Rotary& rotary_for(std::vector<Rotary::Channel> channels, const KVPool& pool, int max_rows);

  std::deque<Rotary> rotaries;
  std::vector<Piece> writes;
  std::vector<Task> tasks;
  std::atomic<int> parts_done[kSlots] = {};
  Scratch partials, queries;
  Scratch paths;  // for each thread, a span of one head in which a tree's node has its ancestors in line
};

// One attention layer: head norms, rotary positions, the KV write and the scores.
class Attention final : public Op {
 public:
  Attention(OpContext& context, Buffer output, Buffer input, Heads heads, const std::vector<Rotary::Channel>& channels,
            KVPool& pool, const AttentionOptions& options);
  void run(const Step& step) override;

 private:
  using Piece = AttentionWorkspace::Piece;
  using Task = AttentionWorkspace::Task;
  static constexpr int kSinkSpan = -1;

  // A run of positions.
  struct Range {
    int begin, end;
  };

  // The positions that some rows see.
  struct Visible {
    Range recent, sinks;
  };

  void claim_slots(KVPool& pool);
  void set_bias(std::span<const float> table);
  void set_waves(KVPool& pool);
  const float* normed(const float* head, const std::optional<NormWeights>& weights, float* room) const;
  void list_work(const Step& step);
  void prefetch_slot(const Step& step, Piece piece) const;
  void write(const Step& step, Piece piece);
  void attend(const Step& step, const Task& task, const Task& next, int thread);
  void attend_span(const Step& step, Piece piece, int span, const SpanBlocks& next, Partial* partials, int thread);
  void attend_blocks(const Step& step, Piece piece, int span, const SpanBlocks& blocks, const SpanBlocks& next,
                     Partial* partials);
  void gather_path(const Step& step, Piece node, Range seen, SpanBlocks& blocks, int thread) const;
  void gather_shifts(const Step& step, Piece piece, Range seen, int32_t (*shifts)[kSpan]) const;
  uint8_t* shifts_of(const Step& step, int sequence, int slot) const;
  Waves waves_of(int head) const;
  int position(const Step& step, Piece piece, int row) const;
  Visible visible(const Step& step, Piece piece) const;
  Visible visible(const Step& step, int sequence, int low, int high) const;
  Range within(Visible visible, int span) const;
  SpanBlocks blocks_of(const Step& step, Piece piece, int span) const;
  uint8_t* tiles_of(const Step& step, Piece piece, int block) const;
  float* output(const Step& step, Piece piece, int row) const;
  float* queries(const Step& step, Piece piece, int row, bool for_sinks) const;
  size_t chunk_stride(const Step& step) const { return size_t(step.tokens()) * heads_.per_kv() * kTile; }

  CPUContext& cpu_;
  const AttentionKernels& kernels_;
  AttentionWorkspace& work_;
  const KVPool& pool_;
  const Rotary& rotary_;
  Buffer output_, input_;
  Heads heads_;
  AttentionOptions options_;
  size_t head_bytes_, layer_offset_ = 0;
  std::vector<float> bias_;  // as ScoreBias wants it
  int bias_radius_ = 0;
  int query_chunks_;  // a head's, and then those for its waves
  bool keeps_shifts_ = false;
};

}  // namespace fleetwing
