#include "plan.h"

#include <chrono>

namespace fleetwing {
namespace {

void group_by_slot(RowAdapters& rows) {
  for (int row = 0; row < int(rows.slots.size()); ++row) {
    if (rows.slots[row] >= 0) rows.adapted.push_back(row);
  }
  std::ranges::stable_sort(rows.adapted, {}, [&](int row) { return rows.slots[row]; });
}

void assign_adapters(Step& step) {
  if (step.adapters.empty()) return;
  std::vector<int32_t>& slots = step.token_adapters.slots;
  for (int s = 0; s < step.sequences(); ++s) slots.resize(step.query_offsets[s + 1], step.adapters[s]);
  for (int row : step.selected_rows) step.selected_adapters.slots.push_back(slots[row]);
  group_by_slot(step.token_adapters);
  group_by_slot(step.selected_adapters);
}

void check_encoded_parts(const Step& step) {
  for (int row : step.overlay_rows) require(row >= 0 && row < step.tokens(), "an overlay's row is out of range");
  require(step.shifts.empty() || int(step.shifts.size()) == step.tokens() * kAxes, "each token needs its shifts");
  const auto& segments = step.segments;
  require(segments.empty() || (step.sequences() == 1 && segments.front() == 0 &&
                               segments.back() == step.context_lengths[0] && std::ranges::is_sorted(segments)),
          "segments must cover one sequence");
}

void check_lookahead(const Step& step) {
  if (step.lookahead.empty()) return;
  require(int(step.lookahead.size()) == step.tokens(), "each token needs its lookahead");
  for (int s = 0; s < step.sequences(); ++s) {
    for (int row = step.query_offsets[s], slot = step.first_slot(s), before = 0; row < step.query_offsets[s + 1];
         ++row, ++slot) {
      const int ahead = step.lookahead[row];
      require(ahead >= std::max(before - 1, 0) && (ahead == 0 || ahead < step.tree_start(s) - slot),
              "a lookahead is out of range");
      before = ahead;
    }
  }
}

void assign_positions(Step& step) {
  std::vector<int32_t> in_tree;
  for (int s = 0; s < step.sequences(); ++s) {
    const int start = step.tree_start(s), context = step.context_lengths[s];
    in_tree.clear();
    const auto position = [&](int slot) { return slot < start ? slot : in_tree[slot - start]; };
    for (int slot = start; slot < context; ++slot) in_tree.push_back(position(step.parent_slot(s, slot)) + 1);
    for (int slot = step.first_slot(s); slot < context; ++slot) step.positions.push_back(position(slot));
  }
}

}  // namespace

Plan::Plan(CPUContext& cpu, int max_rows) : context_{cpu, max_rows} {
  require(max_rows > 0, "a plan needs at least one row");
}

void Plan::check_operand(const Buffer& buffer) const {
  require(buffer.fold > 0 && buffer.capacity >= context_.max_rows / buffer.fold, "a buffer has too few rows");
}

void Plan::check_operand(const std::optional<Buffer>& buffer) const {
  if (buffer) check_operand(*buffer);
}

int Plan::add_pool(KVType type, int window, int sinks) {
  require(sinks >= 0 && (window > sinks || (window == 0 && sinks == 0)), "a window must be larger than its sinks");
  return pools_.emplace_back(KVPool{int(pools_.size()), type, window, sinks}).index;
}

void Plan::set_head(Buffer logits, Buffer input, Matrix matrix, int vocab_size, float soft_cap) {
  require(heads_.empty(), "the head is already set");
  add_head(logits, input, matrix, {vocab_size}, soft_cap);
}

void Plan::set_reduced_head(Buffer logits, Buffer input, Matrix matrix, Vocabulary vocabulary, float soft_cap) {
  require(heads_.size() == 1, "a reduced head follows the full one");
  add_head(logits, input, matrix, vocabulary, soft_cap);
}

void Plan::add_head(Buffer logits, Buffer input, Matrix matrix, Vocabulary vocabulary, float soft_cap) {
  require(logits.capacity > 0 && vocabulary.size > 0 && vocabulary.size <= matrix.panels * kPanel, "head: wrong size");
  check_operand(input);
  check_operand(matrix);
  // An error in its input goes straight into the logits. Each of two digits takes a row of a band.
  matrix.is_fine = matrix.format->fine_product.multiply && 2 * logits.capacity <= kMostBandRows;
  auto linear = std::make_unique<Linear>(context_, logits, input, std::vector{matrix}, std::span<const float>(),
                                         std::nullopt, false, Activation::none, soft_cap);
  Head& head = heads_.emplace_back(Head{std::move(linear), logits, vocabulary, {}});
  for (int thread = 0; thread < context_.cpu.pool.size(); ++thread) {
    head.samplers.emplace_back(context_.cpu.kernels, vocabulary);
  }
}

void Plan::remove_adapter(int slot) {
  for (Linear* linear : context_.workspace<LinearWorkspace>().ops) linear->set_adapter(slot, std::nullopt);
}

size_t Plan::scratch_bytes() const {
  size_t bytes = 0;
  for (const auto& workspace : context_.workspaces) bytes += workspace->scratch_bytes();
  return bytes;
}

void Plan::bind_pool(int index, uint8_t* data, int blocks, size_t stride) {
  require(stride >= block_bytes(index), "the pool's blocks are too small");
  const auto bind = [&](auto& pool) { pool.data = data, pool.blocks = blocks, pool.stride = stride; };
  is_recurrent(index) ? bind(states_) : bind(pools_[index]);
  states_.trees.clear();
}

void Plan::move_slots(int pool, const std::vector<int32_t>& table, const std::vector<std::pair<int, int>>& moves) {
  std::lock_guard turn(context_.cpu.turns);
  pools_.at(pool).move_slots(table, moves, context_.cpu.pool);
}

void Plan::replay(int block, const std::vector<int32_t>& path) {
  std::lock_guard turn(context_.cpu.turns);
  states_.replay(block, path, context_.cpu.pool);
}

void Plan::check(const Step& step) const {
  constexpr int kLongestContext = 1 << 30;
  require(step.tokens() > 0 && step.tokens() <= context_.max_rows, "a step has no tokens, or too many");
  require(int(step.query_offsets.size()) == step.sequences() + 1 && step.query_offsets.front() == 0 &&
              step.query_offsets.back() == step.tokens(),
          "query offsets do not cover the tokens");
  for (int s = 0; s < step.sequences(); ++s) {
    require(step.query_offsets[s] < step.query_offsets[s + 1], "query offsets must rise");
    const int context = step.context_lengths[s];
    require(context > 0 && context <= kLongestContext && step.first_slot(s) >= 0, "a context length is wrong");
  }
  require(step.trees.empty() || int(step.trees.size()) == step.sequences(), "each sequence needs a tree");
  for (int s = 0; s < int(step.trees.size()); ++s) {
    require(step.tree_start(s) >= 0, "a tree is longer than its context");
    for (int node = 0; int parent : step.trees[s]) require(parent >= -1 && parent < node++, "a parent must come first");
  }
  check_encoded_parts(step);
  check_lookahead(step);
  require(step.token_types.empty() || int(step.token_types.size()) == step.tokens(), "each token needs its type");
  require(step.block_tables.size() == pools_.size() + !states_.ops.empty(), "each group needs its block tables");
  for (const KVPool& pool : pools_) pool.check(step);
  if (!states_.ops.empty()) states_.check(step);
  require(step.adapters.empty() || int(step.adapters.size()) == step.sequences(),
          "each sequence needs an adapter slot");
  for (const SampleRequest& request : step.samples) {
    require(request.row >= 0 && request.row < step.tokens(), "a sample's row is out of range");
    require(!heads_.empty() && request.token < heads_.front().vocabulary.size, "a sample's token is out of range");
  }
}

template <class Body>
void Plan::timed(size_t index, const Body& body) {
  if (index >= seconds_.size()) return body();
  const auto start = std::chrono::steady_clock::now();
  body();
  seconds_[index] += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

std::vector<Plan::Selection> Plan::select_rows(Step& step) {
  std::vector<Selection> selections;
  for (int index = 0; index < int(step.samples.size()); ++index) {
    const SampleRequest& request = step.samples[index];
    const bool reduced =
        !request.in_prompt && (request.token < 0 || heads_.back().vocabulary.index_of(request.token) >= 0);
    Head* head = reduced ? &heads_.back() : &heads_.front();
    if (selections.empty() || selections.back().head != head || step.selected_rows.back() != request.row) {
      selections.push_back({head, index, index});
      step.selected_rows.push_back(request.row);
    }
    ++selections.back().end_request;
  }
  require(int(selections.size()) <= context_.max_rows, "a step has too many samples");
  return selections;
}

std::vector<SampleResult> Plan::sample(const Step& step, const std::vector<Selection>& selections) {
  std::vector<SampleResult> results(step.samples.size());
  for (int first = 0, end = 0; first < int(selections.size()); first = end) {
    Head& head = *selections[first].head;
    while (end < int(selections.size()) && end - first < head.logits.capacity && selections[end].head == &head) ++end;
    timed(ops_.size(), [&] { head.linear->run_rows(step, first, end - first); });
    timed(ops_.size() + 1, [&] {
      context_.cpu.pool.for_each(end - first, [&](int row, int thread) {
        for (int index = selections[first + row].first_request; index < selections[first + row].end_request; ++index) {
          results[index] = head.samplers[thread].sample(head.logits.row(row), step.samples[index]);
        }
      });
    });
  }
  return results;
}

std::vector<SampleResult> Plan::run(Step step) {
  check(step);
  const std::vector<Selection> selections = select_rows(step);
  assign_adapters(step);
  assign_positions(step);
  const auto asked = std::chrono::steady_clock::now();
  std::lock_guard turn(context_.cpu.turns);
  waited_seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now() - asked).count();
  for (const auto& workspace : context_.workspaces) workspace->begin_step(step, context_.cpu.pool);
  for (size_t index = 0; index < ops_.size(); ++index) timed(index, [&] { ops_[index]->run(step); });
  return sample(step, selections);
}

}  // namespace fleetwing
