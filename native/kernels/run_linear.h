// The matrix product of integer weights that have a scale for every run of 16 or 32 channels, as GGUF's do.
//
// Activations are rounded to 8 bits with a scale for each of the same runs. A run's products are summed exactly, and
// then scaled and added in fp32, in the order of the runs. As in integer_linear.h there are two loops with the same
// results. A few rows decode the weights in registers. More rows share a chunk that was decoded once, so their loop
// is the same for every type with the same `RunShape`.
#pragma once

// The code of the level 0 where codes fill a byte. Without a dot product they stay signed; see `add_signed`.
constexpr int kWideMiddle = Dot<8>::kNarrow ? 0 : Dot<8>::kOffset;

// A run's scale and shift, for a vector of outputs.
struct Scaling {
  Floats scale, shift = Floats{};
};

// One row's activations for one run.
template <int Run>
struct RunInput {
  int8_t levels[Run];
  int32_t correction;  // where its sums start, to make up for the offset of the codes
  float step, sum;     // a level's worth, and that of them all
};

// `ProductKernels::prepare`. A tile is [run][row].
template <int Run, int Middle>
void prepare_runs(const Matrix& matrix, Rows source, int first_row, int rows, float*, uint8_t* tile) {
  for (int row = 0; row < rows; ++row) {
    const float* values = source.data + (first_row + row) * source.stride;
    for (int run = 0; run < matrix.groups * kGroup / Run; ++run, values += Run) {
      RunInput<Run>& input = reinterpret_cast<RunInput<Run>*>(tile)[run * rows + row];
      Channels<Run> channels;
      FW_UNROLL for (int i = 0; i < channels.kVectors; ++i) channels.parts[i] = load<Floats>(values + i * kLanes);
      const float largest = max(1e-30f, channels.largest_magnitude()), inverse = 127 / largest;
      Floats totals{};
      FW_UNROLL for (int i = 0; i < channels.kVectors; ++i) {
        const Floats levels = round(channels.parts[i] * inverse);
        store_bytes(input.levels + i * kLanes, round_to_ints(levels));
        totals += levels;
      }
      const float total = sum_lanes(totals);
      input.correction = correction_for<Middle>(totals);
      input.step = largest * (1.0f / 127) + (total - total);  // A NaN reaches the output this way.
      input.sum = input.step * total;
    }
  }
}

// All that the arithmetic depends on. With `NarrowSums`, half a run's products of codes that are not `Wide` fit 16
// bits: 16 * 16 * 127 and 8 * 32 * 127 are both below 2^15.
template <int Run, bool Shifts, bool Wide>
struct RunShape {
  using Input = RunInput<Run>;
  static constexpr int kSteps = Run / 4;
  static constexpr bool kIsSigned = Wide && Dot<8>::kNarrow;

  // One run of a panel, decoded.
  struct alignas(64) Staged {
    uint32_t codes[kSteps][kPanel];
    float scaling[1 + Shifts][kPanel];
  };

  // Adds one slice of a run to the sums. `codes` takes a step and the first of a vector's outputs, `scaling` the
  // latter.
  template <int Rows>
  static FW_INLINE void add(PanelSums<float>* sums, const Input* inputs, int lane, const auto& codes,
                            const auto& scaling) {
    Ints tile[Rows][2];
    FW_UNROLL for (int row = 0; row < Rows; ++row) tile[row][0] = tile[row][1] = splat(inputs[row].correction);
    FW_UNROLL for (int step = 0; step < kSteps; ++step) {
      const Ints both[] = {(Ints)codes(step, lane), (Ints)codes(step, kHalf + lane)};
      FW_UNROLL for (int row = 0; row < Rows; ++row) {
        const Ints four = splat(load<int32_t>(inputs[row].levels + 4 * step));
        FW_UNROLL for (int half = 0; half < 2; ++half) add_products<Dot<4>>(tile[row][half], both[half], four);
      }
    }
    const Scaling both[] = {scaling(lane), scaling(kHalf + lane)};
    FW_UNROLL for (int row = 0; row < Rows; ++row) {
      const Floats step = splat(inputs[row].step), total = splat(inputs[row].sum);
      FW_UNROLL for (int half = 0; half < 2; ++half) {
        float* const kept = sums[row].at + half * kHalf + lane;
        const Ints exact = kIsSigned ? tile[row][half] : Dot<4>::total(tile[row][half]);
        const Floats sum = fma(to_floats(exact) * step, both[half].scale, load<Floats>(kept));
        store(kept, Shifts ? fma(total, both[half].shift, sum) : sum);
      }
    }
  }

  template <int Rows>
  static __attribute__((noinline)) void add_staged(PanelSums<float>* sums, const Input* inputs, const Staged* staged,
                                                   int runs, ChunkPrefetcher& shared) {
    ChunkPrefetcher prefetcher = shared;
    FW_ROLLED for (; runs > 0; --runs, ++staged, inputs += Rows) {
      prefetcher.advance(Rows);
      FW_ROLLED for (int lane = 0; lane < kHalf; lane += kLanes) {
        const auto codes = [&](int step, int output) { return load<Words>(&staged->codes[step][output]); };
        add<Rows>(sums, inputs, lane, codes, [&](int output) {
          return Scaling{load<Floats>(&staged->scaling[0][output]), load<Floats>(&staged->scaling[Shifts][output])};
        });
        asm volatile("" ::: "memory");  // or the compiler keeps the sums in registers that it does not have
      }
    }
    shared = prefetcher;
  }

 private:
  template <class Product>
  static FW_INLINE void add_products(Ints& sum, Ints codes, Ints four) {
    if constexpr (kIsSigned) Product::add_signed(sum, codes, four);
    else Product::add(sum, codes, four);
  }
};

// The two loops, for one type. A `View` of a superblock and an output is what the type decodes.
template <class Type, class View>
struct RunProduct {
  using Shape = RunShape<Type::kRun, Type::kShifts, Type::kWide>;
  using Input = typename Shape::Input;
  static constexpr int kTileRows = kRegisters == 32 ? 6 : 4;
  static constexpr int kRuns = Type::kWeights / Type::kRun, kBytes = Type::kBytes * kPanel;  // of a superblock
  static constexpr int kChunkRuns = 512 / Type::kRun;

  static size_t input_bytes(int groups) { return runs_in(groups) * sizeof(Input); }

  static void multiply(const Matrix& matrix, Panels panels, const uint8_t* tiles, int first_row, int rows,
                       const Epilogue& epilogue) {
    const auto* const inputs = reinterpret_cast<const Input*>(tiles);
    if (rows > kTileRows) return multiply_many(matrix, panels.first, inputs, first_row, rows, epilogue);
    with_constant<kTileRows>(rows,
                             [&]<int Rows>() { multiply_few<Rows>(matrix, panels, inputs, first_row, epilogue); });
  }

 private:
  static int runs_in(int groups) { return groups * (kGroup / Type::kRun); }
  static size_t panel_bytes(const Matrix& matrix) { return size_t(runs_in(matrix.groups) / kRuns) * kBytes; }

  template <int Rows>
  static __attribute__((noinline)) void multiply_few(const Matrix& matrix, Panels panels, const Input* inputs,
                                                     int first_row, const Epilogue& epilogue) {
    constexpr int kRunLines = (kBytes / kRuns + 63) / 64;
    const size_t stride = panels.stride * panel_bytes(matrix);
    const uint8_t* superblock = matrix.data + panels.first * panel_bytes(matrix);
    ReadPattern pattern = panels.pattern;
    pattern.lead += kBytes * 3 / 4;  // The first run reads from all over a superblock.
    PanelSums<float> sums[kMostPanels][Rows] = {};
    for (int i = 0; i < panels.count; ++i)
      prefetch_outputs(epilogue, first_row, Rows, panels.first + i * panels.stride);
    for (int count = runs_in(matrix.groups) / kRuns; count > 0; --count, superblock += kBytes) {
      FW_ROLLED for (unsigned run = 0; run < kRuns; ++run, inputs += Rows) {
        FW_ROLLED for (int i = 0; i < panels.count; ++i) {
          asm volatile("" : "+r"(inputs));  // or the compiler broadcasts them all beforehand, and spills them
          const uint8_t* const own = superblock + i * stride;
          Prefetcher prefetcher{reinterpret_cast<uintptr_t>(own) + run * (kBytes / kRuns) + pattern.lead, 64};
          const auto codes = [&](int step, int output) {
            if (output == 0) prefetcher.advance_share<kRunLines, Shape::kSteps>(step, pattern.non_temporal);
            return launder(Type::codes(View{own, output}, run, step));
          };
          const auto scaling = [&](int output) { return Type::scaling(View{own, output}, run); };
          FW_ROLLED for (int lane = 0; lane < kHalf; lane += kLanes) {
            Shape::template add<Rows>(sums[i], inputs, lane, codes, scaling);
          }
        }
      }
    }
    for (int i = 0; i < panels.count; ++i) {
      write_outputs(sums[i], epilogue, first_row, Rows, panels.first + i * panels.stride);
    }
  }

  static __attribute__((noinline)) void stage(const uint8_t* superblock, int runs, typename Shape::Staged* staged) {
    for (; runs > 0; runs -= kRuns, superblock += kBytes) {
      FW_ROLLED for (unsigned run = 0; run < kRuns; ++run, ++staged) {
        FW_ROLLED for (int output = 0; output < kPanel; output += kLanes) {
          const View from{superblock, output};
          Words codes[Shape::kSteps];
          FW_UNROLL for (int step = 0; step < Shape::kSteps; ++step) codes[step] = Type::codes(from, run, step);
          const Scaling scaling = Type::scaling(from, run);
          FW_UNROLL for (int step = 0; step < Shape::kSteps; ++step) store(&staged->codes[step][output], codes[step]);
          store(&staged->scaling[0][output], scaling.scale);
          if constexpr (Type::kShifts) store(&staged->scaling[1][output], scaling.shift);
        }
      }
    }
  }

  static void multiply_many(const Matrix& matrix, int panel, const Input* tiles, int first_row, int rows,
                            const Epilogue& epilogue) {
    typename Shape::Staged staged[kChunkRuns];
    PanelSums<float> all_sums[kMostBandRows];
    const int runs = runs_in(matrix.groups);
    const uint8_t* weights = matrix.data + panel * panel_bytes(matrix);
    for (int first = 0; first < runs; first += kChunkRuns) {
      const int count = min(kChunkRuns, runs - first);
      const bool is_last = first + count == runs;
      stage(weights, count, staged);
      weights += count / kRuns * kBytes;
      const int next = min(kChunkRuns, is_last ? runs : runs - first - count);  // perhaps of the next panel
      ChunkPrefetcher prefetcher(weights, next / kRuns * kBytes, count * rows);
      for (int row = 0; row < rows; row += kTileRows) {
        const int height = min(kTileRows, rows - row);
        PanelSums<float>* const sums = all_sums + row;
        if (first == 0) for_each_vector<kPanel>(height, [&](int i, int at) { store(sums[i].at + at, Floats{}); });
        if (is_last) prefetch_outputs(epilogue, first_row + row, height, panel);
        with_constant<kTileRows>(height, [&]<int Rows>() {
          Shape::template add_staged<Rows>(sums, tiles + size_t(row) * runs + first * Rows, staged, count, prefetcher);
        });
        if (is_last) write_outputs(sums, epilogue, first_row + row, height, panel);
      }
    }
  }
};

template <class Type, class View>
constexpr ProductKernels run_product() {
  using Product = RunProduct<Type, View>;
  return {.tile_rows = Product::kTileRows,
          .few_rows = Product::kTileRows,
          .cheap_rows = (DotUnit::kCheapRows * 3 * Type::kBytes / Type::kWeights + 2) / 4,  // 3/4 of int8's speed
          .prepared_row_bytes = Product::input_bytes,
          .prepare = prepare_runs<Type::kRun, Type::kMiddle>,
          .multiply = Product::multiply,
          .spin = spin_integers<8>};
}
