// A matrix product, with each row's adapter: how its work is split into tasks.
#pragma once

#include "ops/op.h"

namespace fleetwing {

class Linear;

// How many of so many rows of input to take at a time: a band, which stays in the cache while the panels stream past
// it.
int band_rows(const CPUContext& cpu, int tile_rows, size_t row_bytes, int rows);

// The scratch memory and task lists that all of a plan's linear ops use in turn.
struct LinearWorkspace final : Workspace {
  // A task: some ranks of one adapter, for the rows at `RowAdapters::adapted[first...]`.
  struct Reduction {
    const LowRank* adapter;
    int first, count, first_rank;
  };

  size_t scratch_bytes() const override { return prepared.bytes(); }

  std::vector<Linear*> ops;  // in the order they were made, which is how adapters name them
  Scratch prepared, reduced;
  Scratch rows;  // one for each thread
  std::vector<Reduction> reductions;
  std::vector<const LowRank*> row_adapters, in_use;
};

// A matrix product in any weight format, then bias, adapter, activation and residual. The matrix is a stack of
// parts, one above the other, which may differ in format.
class Linear final : public Op {
 public:
  Linear(OpContext& context, Buffer output, Buffer input, const std::vector<Matrix>& parts, std::span<const float> bias,
         std::optional<Buffer> residual, bool gated, Activation activation, float soft_cap = 0);

  int groups() const { return parts_[0].matrix.groups; }
  int panels() const { return panels_; }
  void set_adapter(int slot, std::optional<LowRank> adapter);
  void run(const Step& step) override { run_rows(step, 0, input_.rows_in(step)); }
  // Input rows from `first` on give output rows from 0 on.
  void run_rows(const Step& step, int first, int rows);

 private:
  struct Part {
    Matrix matrix;
    const ProductKernels& kernels;
    size_t row_bytes, prepared_at;  // of its input, once that is laid out for its kernels
  };

  uint8_t* prepared(const Part& part, int row) const {
    return work_.prepared.as<uint8_t>() + part.prepared_at + row * part.row_bytes;
  }
  void list_reductions(const RowAdapters& adapters, int first, int rows);
  void reduce(const RowAdapters& adapters, LinearWorkspace::Reduction task, int first, Rows reduced) const;
  void multiply_few(const Part& part, int rows, const Epilogue& epilogue);
  void multiply_many(const Part& part, int rows, const Epilogue& epilogue);
  void prefetch_adapters(int panel) const;

  CPUContext& cpu_;
  const ReadPattern& pattern_;
  LinearWorkspace& work_;
  Buffer input_;
  std::vector<Part> parts_;
  int panels_ = 0;
  Epilogue epilogue_;
  int capacity_;
  std::vector<std::optional<LowRank>> adapters_;  // by slot
  int most_ranks_ = 0;
};

}  // namespace fleetwing
