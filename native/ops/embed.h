// The embedding lookup.
#pragma once

#include "ops/op.h"

namespace fleetwing {

// Gives each token its row of a packed table, times a scale.
class Embed final : public Op {
 public:
  Embed(OpContext& context, Buffer output, Matrix table, int width, float scale)
      : cpu_(context.cpu), output_(output), table_(table), width_(width), scale_(scale) {
    require(output.holds(table.groups * kGroup) && width <= table.groups * kGroup, "embed: wrong width");
    require(table.format->unpack_row, "embed: this format cannot be a table");
  }

  void run(const Step& step) override {
    for (int token : step.token_ids) require(token >= 0 && token < table_.panels * kPanel, "token id out of range");
    for_each_row(cpu_, step.tokens(), [&](int row) {
      table_.format->unpack_row(table_, step.token_ids[row], output_.row(row));
      std::fill(output_.row(row) + width_, output_.row(row) + table_.groups * kGroup, 0.0f);
      for (float& value : std::span(output_.row(row), width_)) value *= scale_;
    });
  }

 private:
  CPUContext& cpu_;
  Buffer output_;
  Matrix table_;
  int width_;
  float scale_;
};

}  // namespace fleetwing
