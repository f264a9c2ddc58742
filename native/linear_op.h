// A matrix product, with each row's adapter: how its work is split into tasks.
#pragma once

#include <optional>

#include "op.h"

namespace fleetwing {

// What all the linear ops use in turn.
struct LinearWork {
  // Some ranks of one adapter, for the rows at `RowAdapters::adapted[first...]`.
  struct Reduction {
    const LowRank* adapter;
    int first, count, first_rank;
  };

  Scratch prepared, reduced;
  std::vector<Reduction> reductions;
  std::vector<const LowRank*> row_adapters, in_use;
};

class Linear final : public Op {
 public:
  Linear(Machine& machine, LinearWork& work, Buffer output, Buffer input, Matrix matrix, Epilogue epilogue);

  const Matrix& matrix() const { return matrix_; }
  void set_adapter(int slot, std::optional<LowRank> adapter);
  void run(const Step& step) override { run_rows(step, 0, input_.rows_in(step)); }
  // Input rows from `first` on give output rows from 0 on.
  void run_rows(const Step& step, int first, int rows);

 private:
  void list_reductions(const RowAdapters& adapters, int first, int rows);
  void reduce(const RowAdapters& adapters, LinearWork::Reduction task, int first, Rows reduced) const;
  void prefetch_adapters(int panel) const;

  Machine& machine_;
  const LinearKernels& kernels_;
  LinearWork& work_;
  Buffer input_;
  Matrix matrix_;
  Epilogue epilogue_;
  int capacity_;
  size_t row_bytes_;
  std::vector<std::optional<LowRank>> adapters_;  // by slot
  int most_ranks_ = 0;
};

}  // namespace fleetwing
