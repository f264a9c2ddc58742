// The ops that carry a state from each token to the next, and the pool of those states.
//
// An op's state falls into parts that do not depend on each other, such as heads. A task takes one part of one
// sequence through all of its rows in order, so a result depends neither on the threads nor on the steps' sizes.
#pragma once

#include <array>

#include "ops/op.h"

namespace fleetwing {

constexpr int kMostRecurrentNodes = 64;  // in all the trees of a step

class RecurrentOp;

// The blocks of the recurrent cache group, each with the states of all of a plan's recurrent ops.
struct StatePool final : Workspace {
  // Where the ops have kept the inputs of one sequence's tree.
  struct KeptTree {
    int block, first, nodes;
  };

  size_t scratch_bytes() const override;
  void check(const Step& step) const;
  void begin_step(const Step& step, ThreadPool&) override;
  // Advances a block's states by some nodes of its tree, which was in the last step that had any.
  void replay(int block, std::span<const int32_t> path, ThreadPool& threads);
  float* state(int block) const { return reinterpret_cast<float*>(data + block * stride); }

  std::vector<RecurrentOp*> ops;
  size_t block_bytes = 0;  // grows as ops are added
  uint8_t* data = nullptr;
  size_t stride = 0;
  int blocks = 0;
  std::vector<KeptTree> trees;  // for each sequence of that step
  Scratch branches;             // for each thread, one part's state after each node that still has children to come
  Scratch unread;               // for each thread, a row for what a replay outputs
};

// The base of those ops. It walks the sequences, snapshots and trees, and a subclass advances one part.
class RecurrentOp : public Op {
 public:
  void run(const Step& step) final;

 protected:
  // Some columns of a buffer.
  struct Columns {
    Rows rows;
    int start = 0, width = 0;
  };
  using Inputs = std::array<Rows, 2>;  // each starts at the first column and row that are to be read

  RecurrentOp(OpContext& context, Buffer output, std::array<Columns, 2> inputs, int parts, size_t part_size);
  // Ends a subclass's constructor, so that the pool never points to an op that was refused.
  void join_pool();
  // Reads the part's state at `from` and writes it at `to`, which may be the same.
  virtual void advance(int part, Inputs inputs, int rows, const float* from, float* to, Rows output) const = 0;

  CPUContext& cpu_;

 private:
  friend StatePool;

  void run_part(const Step& step, int sequence, int part, int thread) const;
  void run_tree(std::span<const int32_t> parents, int first_row, int part, const float* root, int thread) const;
  float* state(int block, int part) const { return pool_.state(block) + offset_ + part * part_size_; }
  Inputs inputs_at(int row) const;
  Inputs kept_at(int node) const;
  Rows output_at(int row) const { return {output_.row(row), output_.stride}; }

  StatePool& pool_;
  Buffer output_;
  std::array<Columns, 2> inputs_;
  int parts_;
  size_t part_size_, offset_;  // in floats
  Scratch kept_;               // the inputs of the trees' nodes
};

// A causal convolution of each channel. A part is a run of channels.
class ShortConv final : public RecurrentOp {
 public:
  ShortConv(OpContext& context, Buffer output, Buffer input, int start, int width, std::span<const float> weight,
            std::span<const float> bias, int taps, Activation activation, bool gated);

 private:
  void advance(int part, Inputs inputs, int rows, const float* from, float* to, Rows output) const override;

  ConvolutionArguments whole_;
};

// Mamba-2 if it has `skip`, and otherwise the gated delta rule. A part is a value head.
class Recurrence final : public RecurrentOp {
 public:
  Recurrence(OpContext& context, Buffer output, Buffer input, Buffer gates, int start, int value_heads, int key_heads,
             int key_size, int value_size, bool tiled, std::span<const float> rates, std::span<const float> step_bias,
             std::span<const float> skip, float least_step, float most_step);

 private:
  void advance(int part, Inputs inputs, int rows, const float* from, float* to, Rows output) const override;

  int value_heads_, key_heads_, key_size_, value_size_;
  bool tiled_;
  const float *rates_, *step_bias_, *skip_;
  float least_step_, most_step_;
};

}  // namespace fleetwing
