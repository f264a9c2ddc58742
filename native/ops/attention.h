// The KV write and attention over the paged cache: how their work is split into tasks.
//
// A step first stores every new key and value, and then attends, always reading from the cache. Positions are
// reduced in fixed spans, whose partial softmaxes are merged in one order. So a row gets the same bits whether one
// thread walks its whole context, each span is a task of its own, or other sequences with the same blocks join that
// task. The mask, the window and the sinks only decide which positions a row sees, in `visible`.
#pragma once

#include <algorithm>
#include <deque>

#include "ops/kv_pool.h"
#include "ops/rotary.h"

namespace fleetwing {

// The numbers of query and KV heads, and their size.
struct Heads {
  int query, kv, size;

  int chunks() const { return ceil_div(size, kTile); }
  int per_kv() const { return query / kv; }
};

// Which positions a token sees; ir/ops.py says what each means.
enum class MaskKind { causal, cross, all, segment };

// The settings of one attention op, which ir/ops.py explains. An empty vector stands for none.
struct AttentionOptions {
  float scale = 1;
  MaskKind mask = MaskKind::causal;
  bool looks_ahead = false;
  std::optional<int> radius;
  int slots = 0;  // Ops with the same number use the same bytes of the pool.
  bool stores = true, keys_are_values = false;
  std::vector<std::pair<double, int>> rotary;  // the frequency and the axis of each pair of channels that turns
  float rotary_gain = 1, growth_rate = 0;
  int growth_period = 1;
  std::vector<float> query_norm, key_norm, value_norm;  // padded to whole groups
  float epsilon = 0;
  std::vector<float> bias;               // [query head][2 * radius + 1]
  std::vector<float> sink_logits;        // for each query head
  std::vector<std::vector<Wave>> waves;  // for each KV head
};

// A run of positions, or of spans.
struct Range {
  int begin, end;
};

// The part of some positions that lies in a span.
inline Range within(Range whole, int span) {
  const int begin = std::max(span * kSpan, whole.begin);
  return {begin, std::max(begin, std::min((span + 1) * kSpan, whole.end))};
}

// The rotary tables, task lists and scratch memory that all of a plan's attention ops share.
struct AttentionWorkspace final : Workspace {
  // Some tokens of one sequence that go into one block, for one KV head.
  struct Write {
    int sequence, head, first, count;
  };

  // Consecutive rows of one sequence. Each KV head has a row for every token and query head.
  struct Piece {
    int sequence, first, count;
    Range recent, sinks;  // what they see between them
    int slot = -1;        // If each span is a task: how many rows keep partials before these.

    int first_span() const { return std::min(recent.begin, recent.end - 1) / kSpan; }
    int end_span() const { return ceil_div(recent.end, kSpan); }
  };

  // For one KV head: a whole piece from `span` on, or that span alone of some pieces that have the same blocks there.
  struct Task {
    const Piece* pieces;
    int count, head, span;
  };

  static constexpr size_t kPartialBytes = 4 << 20;

  size_t scratch_bytes() const override { return queries.bytes() + partials.bytes() + paths.bytes(); }
  void begin_step(const Step& step, ThreadPool& threads) override {
    for (Rotary& rotary : rotaries) rotary.update(step, threads);
  }
  // The table for these channels in this pool, which is made if no other layer has.
  const Rotary& rotary_for(std::vector<Rotary::Channel> channels, const KVPool& pool, int max_rows);

  std::deque<Rotary> rotaries;
  std::vector<Write> writes;
  std::vector<Piece> whole, split;
  std::vector<Task> tasks, passes;  // `passes` are one head's tasks, while they are listed
  Scratch partials, queries;
  Scratch paths;  // for each thread, a span of one head in which a tree's node has its ancestors in line
};

// One attention layer: head norms, rotary positions, the KV write and the scores.
class Attention final : public Op {
 public:
  Attention(OpContext& context, Buffer output, Buffer input, Heads heads, KVPool& pool,
            const AttentionOptions& options);
  void run(const Step& step) override;

 private:
  using Write = AttentionWorkspace::Write;
  using Piece = AttentionWorkspace::Piece;
  using Task = AttentionWorkspace::Task;
  static constexpr int kMostRows = 48;  // in a task
  static constexpr int kLeastRoundSpans = 3;

  // In attention_store.cpp.
  void claim_slots(KVPool& pool);
  void set_bias(std::span<const float> table);
  void set_waves(KVPool& pool);
  void write_all(const Step& step);
  void prefetch_slot(const Step& step, Write write) const;
  void write(const Step& step, Write write);
  const float* normed(const float* head, const std::vector<float>& weights, float* room) const;
  const float* paired(const float* head, float gain, float* room) const;

  // In attention_tasks.cpp.
  Piece piece_of(const Step& step, int sequence, int first, int count) const;
  void list_pieces(const Step& step);
  void list_whole_tasks();
  void list_span_tasks(const Step& step, std::span<const Piece> pieces, Range spans);
  int spans_with_room(size_t rows) const;
  bool share_span(const Step& step, const Piece& first, const Piece& other, int span) const;
  int heads_in_run() const;
  SpanBlocks blocks_ahead(const Step& step, size_t index, int run) const;

  size_t attend_split(const Step& step, std::span<Piece> pieces);
  void run_tasks(const Step& step);
  void attend_whole(const Step& step, const Piece& piece, int head, const SpanBlocks& after, int thread);
  void attend_part(const Step& step, const Task& task, const SpanBlocks& after, int thread);
  void merge_parts(const Step& step, const Piece& piece, int head, Range spans, int thread);
  void finish(const Step& step, const Piece& piece, int head, Partial* totals, int thread);
  void attend_span(const Step& step, const Piece& piece, int head, Range seen, std::span<const QueryRow> rows,
                   const SpanBlocks& next, int thread);
  void gather_path(const Step& step, int sequence, int token, int head, Range seen, SpanBlocks& blocks,
                   int thread) const;
  void gather_shifts(const Step& step, int sequence, int token, Range seen, int32_t (*shifts)[kSpan]) const;
  void describe_rows(const Step& step, const Piece& piece, int head, bool for_sinks, Partial* totals,
                     QueryRow* rows) const;

  Range visible(const Step& step, int sequence, int position, bool for_sinks) const;
  SpanBlocks blocks_of(const Step& step, int sequence, int head, Range seen) const;
  uint8_t* tiles_of(const Step& step, int sequence, int head, int block) const;
  uint8_t* shifts_of(const Step& step, int sequence, int slot) const;
  Waves waves_of(int head) const;
  float* query(const Step& step, int head, int row, bool for_sinks) const;
  Partial* partial(Partial* first, size_t index) const;
  Partial* parts_of(const Piece& piece, int head, int part) const;

  CPUContext& cpu_;
  const ReadPattern& pattern_;
  const AttentionKernels& kernels_;
  AttentionWorkspace& work_;
  const KVPool& pool_;
  const Rotary& rotary_;
  Buffer output_, input_;
  Heads heads_;
  AttentionOptions options_;
  size_t head_bytes_, partial_bytes_, layer_offset_ = 0;
  std::vector<float> bias_;  // as ScoreBias wants it
  int bias_radius_ = 0;
  std::vector<Partial> sink_logits_;  // as spans with no values
  int query_chunks_;                  // a head's, and then those for its waves
  int round_spans_ = 0;               // of the split pieces that are being run
  bool keeps_shifts_ = false;
};

}  // namespace fleetwing
