// The ops in which each row stands alone: how their work is split into tasks.
#pragma once

#include <algorithm>
#include <cstring>

#include "op.h"

namespace fleetwing {

// A few rows cost less than handing them to another thread.
template <class Body>
void for_each_row(Machine& machine, int rows, const Body& body) {
  constexpr int kRowsPerTask = 8;
  machine.pool.for_each(ceil_div(rows, kRowsPerTask), [&](int task, int) {
    for (int row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) body(row);
  });
}

class Embed final : public Op {
 public:
  Embed(Machine& machine, Buffer output, Matrix table, int width)
      : machine_(machine), output_(output), table_(table), width_(width) {
    require(output.holds(table.groups * kGroup) && width <= table.groups * kGroup, "embed: wrong width");
  }

  void run(const Step& step) override {
    for (int token : step.token_ids) require(token >= 0 && token < table_.panels * kPanel, "token id out of range");
    for_each_row(machine_, step.tokens(), [&](int row) {
      machine_.linear(table_.format).unpack_row(table_, step.token_ids[row], output_.row(row));
      std::fill(output_.row(row) + width_, output_.row(row) + table_.groups * kGroup, 0.0f);
    });
  }

 private:
  Machine& machine_;
  Buffer output_;
  Matrix table_;
  int width_;
};

class Norm final : public Op {
 public:
  Norm(Machine& machine, Buffer output, Buffer input, const float* weight, int width, float epsilon)
      : machine_(machine), output_(output), input_(input), weight_(weight), width_(width), epsilon_(epsilon) {
    require(output.holds(width) && input.holds(width), "norm: wrong width");
  }

  void run(const Step& step) override {
    for_each_row(machine_, output_.rows_in(step),
                 [&](int row) { machine_.kernels.norm(input_.row(row), weight_, width_, epsilon_, output_.row(row)); });
  }

 private:
  Machine& machine_;
  Buffer output_, input_;
  const float* weight_;
  int width_;
  float epsilon_;
};

class SelectRows final : public Op {
 public:
  SelectRows(Buffer output, Buffer input) : output_(output), input_(input) {
    require(output.stride == input.stride, "select: wrong width");
  }

  void run(const Step& step) override {
    size_t row = 0;
    for (const Draw& draw : step.draws) std::copy_n(input_.row(draw.row), input_.stride, output_.row(row++));
  }

 private:
  Buffer output_, input_;
};

class Linear final : public Op {
 public:
  Linear(Machine& machine, Scratch& scratch, Buffer output, Buffer input, Matrix matrix, Epilogue epilogue)
      : machine_(machine),
        kernels_(machine.linear(matrix.format)),
        scratch_(scratch),
        input_(input),
        matrix_(matrix),
        epilogue_(epilogue),
        row_bytes_(matrix.groups * kernels_.prepared_group_bytes) {
    const int width = matrix.panels * (epilogue.gated ? kPanel / 2 : kPanel);
    require(input.holds(matrix.groups * kGroup) && output.holds(width), "linear: wrong width");
    require(!epilogue.residual.data || (!epilogue.gated && epilogue.residual.stride >= size_t(width)),
            "linear: wrong residual");
    scratch.reserve(output.capacity * row_bytes_);
  }

  void run(const Step& step) override { run_rows(0, input_.rows_in(step)); }

  // Input rows from `first` on give output rows from 0 on.
  void run_rows(int first, int rows) {
    if (rows == 0) return;
    uint8_t* const prepared = scratch_.as<uint8_t>();
    const int tile = kernels_.tile_rows, tiles = ceil_div(rows, tile);
    machine_.pool.for_each(tiles, [&](int index, int) {
      const int row = index * tile;
      kernels_.prepare(matrix_, input_, first + row, std::min(tile, rows - row), prepared + row * row_bytes_);
    });
    // A band of inputs stays in a core's own cache while the panels stream past it.
    const int most_tiles = std::max(kLeastBandRows / tile, int(kBandBytes / (tile * row_bytes_)));
    const int band = ceil_div(tiles, ceil_div(tiles, most_tiles)) * tile;
    machine_.pool.for_each(ceil_div(rows, band) * matrix_.panels, [&](int task, int) {
      const int row = task / matrix_.panels * band;
      kernels_.multiply(matrix_, task % matrix_.panels, prepared + row * row_bytes_, row, std::min(band, rows - row),
                        epilogue_);
    });
  }

 private:
  static constexpr size_t kBandBytes = 300 << 10;
  // With fewer rows than this, reading the weights again would cost more than the cache saves.
  static constexpr int kLeastBandRows = 48;

  Machine& machine_;
  const LinearKernels& kernels_;
  Scratch& scratch_;
  Buffer input_;
  Matrix matrix_;
  Epilogue epilogue_;
  size_t row_bytes_;
};

}  // namespace fleetwing
