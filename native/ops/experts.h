// A mixture of experts: how its work is split into tasks.
//
// A step's rows are sorted by expert, and each projection of all the experts is then one job, through the kernels that
// a plain matrix uses. A row is quantized once, and copied to each of its experts. No result depends on its neighbours:
// a product gives a row the same bits in any tile, and a row's experts are added in the order of their scores.
#pragma once

#include "ops/op.h"

namespace fleetwing {

// The lists and scratch memory that all of a plan's expert ops use in turn. A visit is one row at one of its experts.
struct ExpertsWorkspace final : Workspace {
  // Consecutive visits to one expert.
  struct Band {
    int expert, first, rows;
    uint8_t* tiles = nullptr;  // its input, prepared for the projection that is being run
    int first_task = 0;        // in the job that is being run
  };

  size_t scratch_bytes() const override { return prepared.bytes() + sorted.bytes() + inner.bytes() + terms.bytes(); }

  // These three are [row][rank].
  std::vector<int32_t> experts;
  std::vector<float> weights;
  std::vector<const float*> outputs;
  std::vector<int32_t> visitors;  // the row of each visit
  std::vector<int32_t> counts;    // for each expert
  std::vector<Band> bands;
  Scratch prepared;      // the step's rows
  Scratch sorted;        // the bands' tiles
  Scratch inner, terms;  // what the two projections give for each visit
  Scratch rows;          // one for each thread
};

// Routes each row to some MLPs, and adds up their outputs. A matrix has an equal run of panels for each expert.
class Experts final : public Op {
 public:
  Experts(OpContext& context, Buffer output, Buffer input, Buffer scores, std::optional<Buffer> residual, Matrix up,
          std::span<const float> up_bias, Matrix down, std::span<const float> down_bias, int count, int chosen,
          bool renormalizes, std::span<const float> gains, Activation activation, float limit, bool gated = true,
          bool sigmoid = false, std::span<const float> choice_bias = {});
  void run(const Step& step) override;

 private:
  using Band = ExpertsWorkspace::Band;

  // One matrix of every expert.
  struct Projection {
    Projection(const Matrix& all, std::span<const float> bias, int count);

    Matrix matrix;  // the first expert's
    const ProductKernels& kernels;
    size_t row_bytes, expert_bytes;
    Epilogue epilogue = {};

    int tiles(int rows) const { return ceil_div(rows, kernels.tile_rows); }
    size_t tile_bytes() const { return kernels.tile_rows * row_bytes; }
    TileRow find(uint8_t* tiles, int rows, int row) const;
  };

  void route(int row);
  void sort(int rows);
  void gather(int rows);
  void prepare_inner();
  void multiply(const Projection& projection);
  void place_tiles(const Projection& projection);
  template <class Count, class Body>
  void for_each_task(const Count& count, const Body& body);
  float* scratch_row(int thread) const { return work_.rows.as<float>() + size_t(thread) * scratch_width_; }

  CPUContext& cpu_;
  const ReadPattern& pattern_;
  ExpertsWorkspace& work_;
  Buffer output_, input_, scores_;
  std::optional<Buffer> residual_;
  Projection up_, down_;
  int count_, chosen_, scratch_width_;
  bool renormalizes_, sigmoid_;
  const float *gains_, *choice_bias_;
};

}  // namespace fleetwing
