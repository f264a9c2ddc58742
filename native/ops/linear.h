// A matrix product, with each row's adapter: how its work is split into tasks.
#pragma once

#include "ops/op.h"

namespace fleetwing {

class Linear;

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

// A matrix product in any weight format, then bias, adapter, activation and residual.
class Linear final : public Op {
 public:
  Linear(OpContext& context, Buffer output, Buffer input, Matrix matrix, std::span<const float> bias,
         std::optional<Buffer> residual, bool gated, Activation activation);

  const Matrix& matrix() const { return matrix_; }
  void set_adapter(int slot, std::optional<LowRank> adapter);
  void run(const Step& step) override { run_rows(step, 0, input_.rows_in(step)); }
  // Input rows from `first` on give output rows from 0 on.
  void run_rows(const Step& step, int first, int rows);

 private:
  void list_reductions(const RowAdapters& adapters, int first, int rows);
  void reduce(const RowAdapters& adapters, LinearWorkspace::Reduction task, int first, Rows reduced) const;
  void multiply_few(int rows, const Epilogue& epilogue);
  void multiply_many(int rows, const Epilogue& epilogue);
  void prefetch_adapters(int panel) const;

  CPUContext& cpu_;
  const ReadPattern& pattern_;
  const ProductKernels& kernels_;
  LinearWorkspace& work_;
  Buffer input_;
  Matrix matrix_;
  Epilogue epilogue_;
  int capacity_;
  size_t row_bytes_;
  std::vector<std::optional<LowRank>> adapters_;  // by slot
  int most_ranks_ = 0;
};

}  // namespace fleetwing
