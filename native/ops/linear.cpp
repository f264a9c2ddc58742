#include "ops/linear.h"

#include <algorithm>

namespace fleetwing {
namespace {

constexpr int kRowsPerReduction = 16;

}  // namespace

int band_rows(const CPUContext& cpu, int tile_rows, size_t row_bytes, int rows) {
  constexpr double kShare = 0.6;  // of a core's own cache
  constexpr int kLeast = 48;      // With fewer rows, reading the weights again would cost more than the cache saves.
  const int most = std::clamp(int(kShare * cpu.cache_bytes / row_bytes), kLeast, kMostBandRows);
  const int tiles = ceil_div(rows, tile_rows);
  return ceil_div(tiles, ceil_div(tiles, most / tile_rows)) * tile_rows;
}

Linear::Linear(OpContext& context, Buffer output, Buffer input, const std::vector<Matrix>& parts,
               std::span<const float> bias, std::optional<Buffer> residual, bool gated, Activation activation,
               float soft_cap)
    : cpu_(context.cpu),
      pattern_(context.read_pattern),
      work_(context.workspace<LinearWorkspace>()),
      input_(input),
      capacity_(output.capacity) {
  require(!parts.empty(), "linear: it needs a matrix");
  size_t prepared_bytes = 0;
  for (const Matrix& matrix : parts) {
    cpu_.check(*matrix.format);
    require(matrix.groups == parts[0].groups, "linear: its parts differ in width");
    const ProductKernels& kernels = matrix.is_fine ? matrix.format->fine_product : matrix.format->product;
    const Part& part =
        parts_.emplace_back(Part{matrix, kernels, kernels.prepared_row_bytes(matrix.groups), prepared_bytes});
    prepared_bytes += (ceil_div(capacity_, kernels.tile_rows) * kernels.tile_rows * part.row_bytes + 63) / 64 * 64;
    panels_ += matrix.panels;
  }
  work_.prepared.reserve(prepared_bytes);
  epilogue_ = {output, residual ? Rows(*residual) : Rows{}, optional_vector(bias, panels_ * kPanel), gated, activation};
  epilogue_.soft_cap = soft_cap;
  const int width = panels_ * (gated ? kPanel / 2 : kPanel);
  require(input.holds(groups() * kGroup) && output.holds(width), "linear: wrong width");
  require(!residual || (!gated && residual->stride >= size_t(width)), "linear: wrong residual");
  work_.rows.reserve(size_t(cpu_.pool.size()) * groups() * kGroup * sizeof(float));
  work_.ops.push_back(this);
}

void Linear::set_adapter(int slot, std::optional<LowRank> adapter) {
  require(slot >= 0, "an adapter's slot cannot be negative");
  if (adapter) {
    most_ranks_ = std::max(most_ranks_, adapter->ranks);
    work_.reduced.reserve(size_t(capacity_) * most_ranks_ * sizeof(float));
  }
  adapters_.resize(std::max(adapters_.size(), size_t(slot) + 1));
  adapters_[slot] = adapter;
}

void Linear::run_rows(const Step& step, int first, int rows) {
  if (rows == 0) return;
  const RowAdapters& adapters = input_.adapters_in(step);
  list_reductions(adapters, first, rows);
  Epilogue epilogue = epilogue_;
  if (!work_.in_use.empty()) {
    epilogue.adapters = work_.row_adapters.data();
    epilogue.reduced = {work_.reduced.as<float>(), size_t(most_ranks_)};
  }

  // The output may be the input, so all parts are prepared before any is multiplied.
  const auto tiles_of = [&](const Part& part) { return ceil_div(rows, part.kernels.tile_rows); };
  int tasks = int(work_.reductions.size());
  for (const Part& part : parts_) tasks += tiles_of(part);
  cpu_.pool.for_each(tasks, [&](int task, size_t thread) {
    for (const Part& part : parts_) {
      if (task < tiles_of(part)) {
        const int tile = part.kernels.tile_rows, row = task * tile;
        float* const scratch = work_.rows.as<float>() + thread * groups() * kGroup;
        return part.kernels.prepare(part.matrix, input_, first + row, std::min(tile, rows - row), scratch,
                                    prepared(part, row));
      }
      task -= tiles_of(part);
    }
    reduce(adapters, work_.reductions[task], first, epilogue.reduced);
  });
  for (const Part& part : parts_) {
    if (rows <= part.kernels.few_rows) multiply_few(part, rows, epilogue);
    else multiply_many(part, rows, epilogue);
    epilogue.first_panel += part.matrix.panels;
  }
}

// Each thread's share of the panels is cut into runs, and a task takes the next panel of every run.
void Linear::multiply_few(const Part& part, int rows, const Epilogue& epilogue) {
  const Matrix& matrix = part.matrix;
  const int threads = cpu_.pool.size();
  const int tasks = ceil_div(ceil_div(matrix.panels, threads), std::min(pattern_.places, kMostPanels));
  cpu_.pool.for_each(threads * tasks, [&](int task, int) {
    const auto boundary = [&](int64_t share) { return int(matrix.panels * share / threads); };
    const int first = boundary(task / tasks) + task % tasks, end = boundary(task / tasks + 1);
    if (first >= end) return;
    for (int panel = first; panel < end; panel += tasks) prefetch_adapters(epilogue.first_panel + panel);
    part.kernels.multiply(matrix, {first, ceil_div(end - first, tasks), tasks, pattern_}, prepared(part, 0), 0, rows,
                          epilogue);
  });
}

void Linear::multiply_many(const Part& part, int rows, const Epilogue& epilogue) {
  const Matrix& matrix = part.matrix;
  const int band = band_rows(cpu_, part.kernels.tile_rows, part.row_bytes, rows);
  cpu_.pool.for_each(ceil_div(rows, band) * matrix.panels, [&](int task, int) {
    const int row = task / matrix.panels * band, panel = task % matrix.panels;
    prefetch_adapters(epilogue.first_panel + panel);
    part.kernels.multiply(matrix, {panel, 1, 1, pattern_}, prepared(part, row), row, std::min(band, rows - row),
                          epilogue);
  });
}

void Linear::list_reductions(const RowAdapters& adapters, int first, int rows) {
  work_.reductions.clear();
  work_.in_use.clear();
  if (adapters.adapted.empty()) return;
  work_.row_adapters.assign(rows, nullptr);
  const auto adapter_at = [&](int index) -> const LowRank* {
    const int row = adapters.adapted[index];
    const size_t slot = adapters.slots[row];
    return row >= first && row < first + rows && slot < adapters_.size() && adapters_[slot] ? &*adapters_[slot]
                                                                                            : nullptr;
  };
  for (int index = 0, count = int(adapters.adapted.size()); index < count;) {
    const int start = index;
    const LowRank* adapter = adapter_at(index++);
    if (!adapter) continue;
    while (index < count && index - start < kRowsPerReduction && adapter_at(index) == adapter) ++index;
    for (int i = start; i < index; ++i) work_.row_adapters[adapters.adapted[i] - first] = adapter;
    for (int rank = 0; rank < adapter->ranks; rank += kRankStep) {
      work_.reductions.push_back({adapter, start, index - start, rank});
    }
    if (work_.in_use.empty() || work_.in_use.back() != adapter) work_.in_use.push_back(adapter);
  }
}

void Linear::reduce(const RowAdapters& adapters, LinearWorkspace::Reduction task, int first, Rows reduced) const {
  const float* inputs[kRowsPerReduction];
  float* outputs[kRowsPerReduction];
  for (int i = 0; i < task.count; ++i) {
    const int row = adapters.adapted[task.first + i];
    inputs[i] = input_.row(row);
    outputs[i] = reduced.data + (row - first) * reduced.stride;
  }
  const Kernels& kernels = cpu_.kernels;
  for (int i = 0; i < task.count; i += kernels.reduce_rows) {
    kernels.reduce(*task.adapter, task.first_rank, groups() * kGroup, inputs + i, outputs + i,
                   std::min(kernels.reduce_rows, task.count - i));
  }
}

// They are needed only at the panel's end, by when they have arrived.
void Linear::prefetch_adapters(int panel) const {
  for (const LowRank* adapter : work_.in_use) {
    const LowRank::Panel part = adapter->panels[panel];
    for (int d = 0; d < part.depth; ++d) prefetch(adapter->up + size_t(part.first_step + d) * kPanel);
  }
}

}  // namespace fleetwing
