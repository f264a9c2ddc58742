// The embedding lookups.
#pragma once

#include <functional>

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

// Adds to each row the row of an fp32 table that its position or its token's type selects.
class AddEmbedding final : public Op {
 public:
  AddEmbedding(OpContext& context, Buffer output, Buffer input, std::span<const float> table, int rows, int width,
               bool by_position)
      : cpu_(context.cpu),
        output_(output),
        input_(input),
        table_(table.data()),
        rows_(rows),
        width_(width),
        by_position_(by_position) {
    require(rows > 0 && width > 0 && output.holds(width) && input.holds(width) && table.size() >= size_t(rows) * width,
            "add embedding: wrong size");
  }

  void run(const Step& step) override {
    const std::vector<int32_t>& indices = by_position_ ? step.positions : step.token_types;
    for (int index : indices) require(index >= 0 && index < rows_, "a position or a token type is out of range");
    for_each_row(cpu_, step.tokens(), [&](int row) {
      const float* const added = table_ + size_t(indices.empty() ? 0 : indices[row]) * width_;
      float* const end = std::transform(added, added + width_, input_.row(row), output_.row(row), std::plus());
      std::fill_n(end, -width_ & (kGroup - 1), 0.0f);
    });
  }

 private:
  CPUContext& cpu_;
  Buffer output_, input_;
  const float* table_;
  int rows_, width_;
  bool by_position_;
};

}  // namespace fleetwing
