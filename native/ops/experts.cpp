#include "ops/experts.h"

#include <cmath>
#include <utility>

#include "ops/linear.h"

namespace fleetwing {
namespace {

// Rows that are a power of two apart would fall into the same few sets of a cache.
constexpr int kRowGap = 16;

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

}  // namespace

Experts::Projection::Projection(const Matrix& all, std::span<const float> bias, int count)
    : matrix(all), kernels(all.format->product), row_bytes(kernels.prepared_row_bytes(all.groups)) {
  require(count > 0 && all.panels % count == 0, "experts: each needs as many panels");
  matrix.panels /= count;
  expert_bytes = matrix.panels * all.format->panel_bytes(all.groups);
  epilogue.bias = optional_vector(bias, size_t(all.panels) * kPanel);
}

TileRow Experts::Projection::find(uint8_t* tiles, int rows, int row) const {
  const int first = row / kernels.tile_rows * kernels.tile_rows;
  return {tiles + first * row_bytes, std::min(kernels.tile_rows, rows - first), row - first};
}

Experts::Experts(OpContext& context, Buffer output, Buffer input, Buffer scores, std::optional<Buffer> residual,
                 Matrix up, std::span<const float> up_bias, Matrix down, std::span<const float> down_bias, int count,
                 int chosen, bool renormalizes, std::span<const float> gains, Activation activation, float limit,
                 bool gated, bool sigmoid, std::span<const float> choice_bias)
    : cpu_(context.cpu),
      pattern_(context.read_pattern),
      work_(context.workspace<ExpertsWorkspace>()),
      output_(output),
      input_(input),
      scores_(scores),
      residual_(residual),
      up_(up, up_bias, count),
      down_(down, down_bias, count),
      count_(count),
      chosen_(chosen),
      scratch_width_(std::max(up.groups, down.groups) * kGroup),
      renormalizes_(renormalizes),
      sigmoid_(sigmoid),
      gains_(optional_vector(gains, count)),
      choice_bias_(optional_vector(choice_bias, count)) {
  const int inner = down.groups * kGroup, width = down_.matrix.panels * kPanel;
  require(chosen > 0 && chosen <= count && scores.holds(count), "experts: wrong counts");
  require((sigmoid || !choice_bias_) && (gated || !limit), "experts: wrong options");
  require(input.holds(up.groups * kGroup) && up_.matrix.panels * kPanel == (1 + gated) * inner && width % kGroup == 0 &&
              output.holds(width) && (!residual || residual->holds(width)),
          "experts: wrong width");
  up_.epilogue.gated = gated;
  up_.epilogue.activation = activation;
  up_.epilogue.limit = limit;
  up_.epilogue.output.stride = inner + kRowGap;
  down_.epilogue.output.stride = width + kRowGap;

  const size_t visits = size_t(input.capacity) * chosen;
  work_.prepared.reserve(up_.tiles(input.capacity) * up_.tile_bytes());
  // Each band may end in a partly filled tile.
  const size_t most_bands = count + visits / band_rows(cpu_, up_.kernels.tile_rows, up_.row_bytes, kMostBandRows);
  for (const Projection* each : {&up_, &down_}) {
    work_.sorted.reserve((each->tiles(int(visits)) + most_bands) * each->tile_bytes());
  }
  work_.inner.reserve(visits * up_.epilogue.output.stride * sizeof(float));
  work_.terms.reserve(visits * down_.epilogue.output.stride * sizeof(float));
  work_.rows.reserve(size_t(cpu_.pool.size()) * scratch_width_ * sizeof(float));
}

void Experts::run(const Step& step) {
  const int rows = input_.rows_in(step);
  if (rows == 0) return;
  const size_t visits = size_t(rows) * chosen_;
  work_.experts.resize(visits), work_.weights.resize(visits), work_.outputs.resize(visits);
  work_.visitors.resize(visits);
  up_.epilogue.output.data = work_.inner.as<float>();
  down_.epilogue.output.data = work_.terms.as<float>();

  cpu_.pool.for_each(up_.tiles(rows), [&](int tile, int thread) {
    const int first = tile * up_.kernels.tile_rows;
    const TileRow own = up_.find(work_.prepared.as<uint8_t>(), rows, first);
    up_.kernels.prepare(up_.matrix, input_, first, own.rows, scratch_row(thread), own.tile);
    for (int row = first; row < first + own.rows; ++row) route(row);
  });
  sort(rows);
  gather(rows);
  multiply(up_);
  prepare_inner();
  multiply(down_);
  for_each_row(cpu_, rows, [&](int row) {
    cpu_.kernels.mix(&work_.outputs[row * chosen_], &work_.weights[row * chosen_], chosen_,
                     residual_ ? residual_->row(row) : nullptr, down_.matrix.panels * kPanel, output_.row(row));
  });
}

// An insertion sort, which keeps the first of equal scores, and finds distinct experts even among NaNs.
void Experts::route(int row) {
  const float* const scores = scores_.row(row);
  int32_t* const experts = &work_.experts[row * chosen_];
  float* const weights = &work_.weights[row * chosen_];
  for (int expert = 0; expert < count_; ++expert) {
    const float score = choice_bias_ ? sigmoid(scores[expert]) + choice_bias_[expert] : scores[expert];
    if (expert >= chosen_ && !(score > weights[chosen_ - 1])) continue;
    int rank = std::min(expert, chosen_ - 1);
    for (; rank > 0 && score > weights[rank - 1]; --rank) {
      weights[rank] = weights[rank - 1], experts[rank] = experts[rank - 1];
    }
    weights[rank] = score, experts[rank] = expert;
  }
  const float top = weights[0];
  float total = 0;
  for (int rank = 0; rank < chosen_; ++rank) {
    total += weights[rank] = sigmoid_ ? sigmoid(scores[experts[rank]]) : std::exp(weights[rank] - top);
  }
  if (!renormalizes_) {
    total = sigmoid_ ? 1 : 0;
    for (int expert = 0; !sigmoid_ && expert < count_; ++expert) total += std::exp(scores[expert] - top);
  }
  // Every sigmoid may be 0.
  for (int rank = 0; rank < chosen_; ++rank) weights[rank] *= (gains_ ? gains_[experts[rank]] : 1) / (total + 1e-20f);
}

// Numbers the visits by expert, and within one by row, and cuts them into bands.
void Experts::sort(int rows) {
  std::vector<int32_t>& next = work_.counts;
  next.assign(count_, 0);
  for (int expert : work_.experts) ++next[expert];
  work_.bands.clear();
  for (int expert = 0, first = 0; expert < count_; ++expert) {
    const int count = std::exchange(next[expert], first);
    if (count == 0) continue;
    const int most = band_rows(cpu_, up_.kernels.tile_rows, up_.row_bytes, count);
    for (int done = 0; done < count; done += most) {
      work_.bands.push_back({expert, first + done, std::min(most, count - done)});
    }
    first += count;
  }
  const Rows terms = down_.epilogue.output;
  for (int row = 0, index = 0; row < rows; ++row) {
    for (int rank = 0; rank < chosen_; ++rank, ++index) {
      const int visit = next[work_.experts[index]]++;
      work_.visitors[visit] = row;
      work_.outputs[index] = terms.data + visit * terms.stride;
    }
  }
}

// Runs one job: body(band, task, thread) for each of the `count(band)` tasks of each band.
template <class Count, class Body>
void Experts::for_each_task(const Count& count, const Body& body) {
  int tasks = 0;
  for (Band& band : work_.bands) band.first_task = std::exchange(tasks, tasks + count(band));
  cpu_.pool.for_each(tasks, [&](int task, int thread) {
    const Band& band = std::ranges::upper_bound(work_.bands, task, {}, &Band::first_task)[-1];
    body(band, task - band.first_task, thread);
  });
}

void Experts::place_tiles(const Projection& projection) {
  uint8_t* next = work_.sorted.as<uint8_t>();
  for (Band& band : work_.bands) {
    band.tiles = std::exchange(next, next + projection.tiles(band.rows) * projection.tile_bytes());
  }
}

// An expert that all the rows visit, as in a step of one row, reads them where they are.
void Experts::gather(int rows) {
  uint8_t* const prepared = work_.prepared.as<uint8_t>();
  place_tiles(up_);
  for (Band& band : work_.bands) band.tiles = band.rows == rows ? prepared : band.tiles;
  for_each_task([&](const Band& band) { return band.rows == rows ? 0 : up_.tiles(band.rows); },
                [&](const Band& band, int tile, int) {
                  const int first = tile * up_.kernels.tile_rows;
                  for (TileRow to = up_.find(band.tiles, band.rows, first); to.row < to.rows; ++to.row) {
                    const int row = work_.visitors[band.first + first + to.row];
                    up_.kernels.copy_input(up_.matrix.groups, up_.find(prepared, rows, row), to);
                  }
                });
}

void Experts::prepare_inner() {
  place_tiles(down_);
  for_each_task([&](const Band& band) { return down_.tiles(band.rows); },
                [&](const Band& band, int tile, int thread) {
                  const int first = tile * down_.kernels.tile_rows;
                  const TileRow own = down_.find(band.tiles, band.rows, first);
                  down_.kernels.prepare(down_.matrix, up_.epilogue.output, band.first + first, own.rows,
                                        scratch_row(thread), own.tile);
                });
}

// For a few rows an expert's panels are cut into runs, and a task takes the next panel of every run.
void Experts::multiply(const Projection& projection) {
  const int panels = projection.matrix.panels, places = std::min(pattern_.places, kMostPanels);
  const auto tasks_of = [&](const Band& band) {
    return band.rows <= projection.kernels.few_rows ? ceil_div(panels, places) : panels;
  };
  for_each_task(tasks_of, [&](const Band& band, int task, int) {
    Matrix matrix = projection.matrix;
    matrix.data += band.expert * projection.expert_bytes;
    Epilogue epilogue = projection.epilogue;
    if (epilogue.bias) epilogue.bias += size_t(band.expert) * panels * kPanel;
    const int tasks = tasks_of(band);
    projection.kernels.multiply(matrix, {task, ceil_div(panels - task, tasks), tasks, pattern_}, band.tiles, band.first,
                                band.rows, epilogue);
  });
}

}  // namespace fleetwing
