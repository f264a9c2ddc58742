// The cheap ops, in which each row stands alone.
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

class Join final : public Op {
 public:
  Join(Buffer output, Buffer left, int left_width, Buffer right, int right_width)
      : output_(output), left_(left), right_(right), left_width_(left_width), right_width_(right_width) {
    require(left_width > 0 && right_width > 0 && left.holds(left_width) && right.holds(right_width) &&
                output.holds(left_width + right_width),
            "join: wrong width");
  }

  void run(const Step& step) override {
    for (int row = 0; row < output_.rows_in(step); ++row) {
      std::copy_n(right_.row(row), right_width_, std::copy_n(left_.row(row), left_width_, output_.row(row)));
    }
  }

 private:
  Buffer output_, left_, right_;
  int left_width_, right_width_;
};

class SelectRows final : public Op {
 public:
  SelectRows(Buffer output, Buffer input) : output_(output), input_(input) {
    require(output.stride == input.stride, "select: wrong width");
  }

  void run(const Step& step) override {
    size_t row = 0;
    for (int from : step.selected_rows) std::copy_n(input_.row(from), input_.stride, output_.row(row++));
  }

 private:
  Buffer output_, input_;
};

}  // namespace fleetwing
