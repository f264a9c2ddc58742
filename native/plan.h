// The replay loop.
//
// Python lowers a Program once, by adding its ops to a Plan, each with its buffers and packed weights. From then on a
// step is one call of `run`, without the GIL: check the step, run every op in order, compute logits for the rows that
// sample requests name, and sample. Logits never cross into Python.
#pragma once

#include <deque>
#include <utility>

#include "ops/attention.h"
#include "ops/linear.h"
#include "ops/recurrent.h"

namespace fleetwing {

// A Program bound to memory. It owns none of the weights, buffers or KV blocks.
class Plan {
 public:
  Plan(CPUContext& cpu, int max_rows);
  Plan(const Plan&) = delete;  // Its ops point into it.

  // Appends an op, which is made from the plan's context and these arguments.
  template <class T, class... Arguments>
  void add(Arguments&&... arguments) {
    (check_operand(arguments), ...);
    ops_.push_back(std::make_unique<T>(context_, std::forward<Arguments>(arguments)...));
  }
  // The head runs over as many rows at a time as `logits` holds.
  void set_head(Buffer logits, Buffer input, Matrix matrix, int vocab_size, float soft_cap = 0);
  // Takes over every request that is not in a prompt and does not score a token outside it.
  void set_reduced_head(Buffer logits, Buffer input, Matrix matrix, Vocabulary vocabulary, float soft_cap);

  // Linear ops are numbered in the order they were added, heads included.
  Linear& linear(int index) { return *context_.workspace<LinearWorkspace>().ops.at(index); }
  void set_read_pattern(ReadPattern pattern) { context_.read_pattern = pattern; }
  void remove_adapter(int slot);

  // Pools of keys and values are numbered as they are added. That of the recurrent ops, if any, comes after them.
  int add_pool(KVType type, int window, int sinks);
  KVPool& pool(int index) { return pools_.at(index); }
  size_t block_bytes(int pool) const { return is_recurrent(pool) ? states_.block_bytes : pools_.at(pool).block_bytes; }
  void bind_pool(int pool, uint8_t* data, int blocks, size_t stride);
  void move_slots(int pool, const std::vector<int32_t>& table, const std::vector<std::pair<int, int>>& moves);
  void replay(int block, const std::vector<int32_t>& path);

  size_t scratch_bytes() const;

  // Runs the ops, and answers the step's sample requests.
  std::vector<SampleResult> run(Step step);
  // How long the last step waited for other plans to finish with the threads.
  double waited_seconds() const { return waited_seconds_; }

  // While timing is on, these add up the seconds of each op, then of the head, then of sampling.
  void start_timing() { seconds_.assign(ops_.size() + 2, 0); }
  std::vector<double> stop_timing() { return std::exchange(seconds_, {}); }

 private:
  // A language-model head, and what samples from its logits.
  struct Head {
    std::unique_ptr<Linear> linear;
    Buffer logits;
    Vocabulary vocabulary;
    std::vector<Sampler> samplers;  // one for each thread
  };

  // A row that needs logits, and the run of sample requests that read them.
  struct Selection {
    Head* head;
    int first_request, end_request;
  };

  bool is_recurrent(int pool) const { return pool == int(pools_.size()) && !states_.ops.empty(); }
  void add_head(Buffer logits, Buffer input, Matrix matrix, Vocabulary vocabulary, float soft_cap);
  std::vector<Selection> select_rows(Step& step);
  std::vector<SampleResult> sample(const Step& step, const std::vector<Selection>& selections);
  void check(const Step& step) const;
  void check_operand(const Buffer& buffer) const;
  void check_operand(const std::optional<Buffer>& buffer) const;
  void check_operand(const Matrix& matrix) const { context_.cpu.check(*matrix.format); }
  void check_operand(const auto&) const {}
  template <class Body>
  void timed(size_t index, const Body& body);

  OpContext context_;
  StatePool& states_ = context_.workspace<StatePool>();
  std::deque<KVPool> pools_;
  std::vector<std::unique_ptr<Op>> ops_;
  std::deque<Head> heads_;  // the full one, then perhaps a reduced one
  std::vector<double> seconds_;
  double waited_seconds_ = 0;
};

}  // namespace fleetwing
