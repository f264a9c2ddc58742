// The matrix product of integer weights that have a scale for every run of 16 to 64 channels, as GGUF's do.
//
// Activations are rounded to 8 bits, with a scale for each stretch. That is one run or, where a superblock has several,
// two. A run's products are summed exactly, and then scaled and added in fp32, in order. As in integer_linear.h there
// are two loops with the same results. A few rows decode the weights in registers. More rows share a chunk that was
// decoded once, so their loop is the same for every type with the same `RunShape`.
//
// The fine product gives each activation a second 8-bit digit, which goes through the loops as a row of its own.
#pragma once

// The code of the level 0 where codes fill a byte. Without a dot product they stay signed; see `add_both_signed`.
constexpr int kWideMiddle = Dot<8>::kNarrow ? 0 : Dot<8>::kOffset;

// A run's scale and shift, for a vector of outputs.
struct Scaling {
  Floats scale, shift = Floats{};
};

// One row's activations for one stretch.
template <int Run, int Runs>
struct StretchInput {
  int8_t levels[Runs][Run];
  int32_t corrections[Runs];  // where each run's sums start, to make up for the offset of the codes
  float totals[Runs];         // of each run's levels
  float step;
};

// Rounds a stretch, and leaves in `channels` what that lost.
template <int Run, int Runs, int Middle>
FW_INLINE void round_stretch(Channels<Run * Runs>& channels, StretchInput<Run, Runs>& input) {
  constexpr int kRunVectors = Run / kLanes;
  const float largest = max(1e-30f, channels.largest_magnitude()), inverse = 127 / largest;
  float step = largest * (1.0f / 127);
  FW_UNROLL for (int run = 0; run < Runs; ++run) {
    Floats totals{};
    FW_UNROLL for (int i = 0; i < kRunVectors; ++i) {
      Floats& part = channels.parts[run * kRunVectors + i];
      const Floats levels = round(part * inverse);
      store_bytes(input.levels[run] + i * kLanes, round_to_ints(levels));
      totals += levels;
      part -= levels * step;
    }
    const float total = input.totals[run] = sum_lanes(totals);
    input.corrections[run] = correction_for<Middle>(totals);
    step += total - total;  // A NaN reaches the output this way.
  }
  input.step = step;
}

// `ProductKernels::prepare`. A tile is [stretch][row][digit].
template <int Run, int Runs, int Middle, int Digits>
void prepare_stretches(const Matrix& matrix, Rows source, int first_row, int rows, float*, uint8_t* tile) {
  constexpr int kWidth = Run * Runs;
  for (int row = 0; row < rows; ++row) {
    const float* values = source.data + (first_row + row) * source.stride;
    for (int stretch = 0; stretch < matrix.groups * kGroup / kWidth; ++stretch, values += kWidth) {
      auto* const inputs = reinterpret_cast<StretchInput<Run, Runs>*>(tile) + (stretch * rows + row) * Digits;
      Channels<kWidth> channels;
      FW_UNROLL for (int i = 0; i < channels.kVectors; ++i) channels.parts[i] = load<Floats>(values + i * kLanes);
      if (matrix.input_scales) channels.scale(matrix.input_scales + stretch * kWidth);
      FW_UNROLL for (int digit = 0; digit < Digits; ++digit) round_stretch<Run, Runs, Middle>(channels, inputs[digit]);
    }
  }
}

// `write_outputs`, for rows that may be pairs of digits.
FW_INLINE void write_digits(PanelSums<float>* sums, const Matrix& matrix, const Epilogue& epilogue, int first_row,
                            int rows, int panel) {
  if (matrix.is_fine) {
    first_row /= 2, rows /= 2;
    for_each_vector<kPanel>(rows, [&](int row, int at) {
      store(sums[row].at + at, load<Floats>(sums[2 * row].at + at) + load<Floats>(sums[2 * row + 1].at + at));
    });
  }
  write_outputs(sums, epilogue, first_row, rows, panel);
}

// All that the arithmetic depends on. With `NarrowSums`, half a run's products of codes that are not `Wide` fit 16
// bits: 16 * 16 * 127 and 8 * 32 * 127 are both below 2^15.
template <int Run, int Runs, bool Shifts, bool Wide>
struct RunShape {
  using Input = StretchInput<Run, Runs>;
  static constexpr int kSteps = Run / 4;
  static constexpr bool kIsSigned = Wide && Dot<8>::kNarrow;

  // One run of a panel, decoded.
  struct alignas(64) Staged {
    uint32_t codes[kSteps][kPanel];
    float scaling[1 + Shifts][kPanel];
  };

  // Adds one slice of a stretch to the sums. `codes` and `scaling` take a run of it, and the first of some outputs.
  template <int Rows>
  static FW_INLINE void add(PanelSums<float>* sums, const Input* inputs, int lane, const auto& codes,
                            const auto& scaling) {
    Floats scaled[Rows][2];
    FW_UNROLL for (int run = 0; run < Runs; ++run) {
      Ints tile[Rows][2];
      FW_UNROLL for (int row = 0; row < Rows; ++row) tile[row][0] = tile[row][1] = splat(inputs[row].corrections[run]);
      FW_UNROLL for (int step = 0; step < kSteps; ++step) {
        const Ints low = (Ints)codes(run, lane, step), high = (Ints)codes(run, kHalf + lane, step);
        FW_UNROLL for (int row = 0; row < Rows; ++row) {
          const Ints four = splat(load<int32_t>(inputs[row].levels[run] + 4 * step));
          add_products<Dot<4>>(tile[row], low, high, four);
        }
      }
      FW_UNROLL for (int half = 0; half < 2; ++half) {
        const Scaling own = scaling(run, half * kHalf + lane);
        FW_UNROLL for (int row = 0; row < Rows; ++row) {
          const Floats exact = to_floats(kIsSigned ? tile[row][half] : Dot<4>::total(tile[row][half]));
          Floats& sum = scaled[row][half];
          sum = run == 0 ? exact * own.scale : fma(exact, own.scale, sum);
          if constexpr (Shifts) sum = fma(splat(inputs[row].totals[run]), own.shift, sum);
          if (run + 1 < Runs) sum = launder(sum);  // or the compiler holds it back, and runs out of registers
        }
      }
    }
    FW_UNROLL for (int row = 0; row < Rows; ++row) {
      FW_UNROLL for (int half = 0; half < 2; ++half) {
        float* const kept = sums[row].at + half * kHalf + lane;
        store(kept, fma(scaled[row][half], splat(inputs[row].step), load<Floats>(kept)));
      }
    }
  }

  template <int Rows>
  static __attribute__((noinline)) void add_staged(PanelSums<float>* sums, const Input* inputs, const Staged* staged,
                                                   int runs, ChunkPrefetcher& shared) {
    ChunkPrefetcher prefetcher = shared;
    FW_ROLLED for (; runs > 0; runs -= Runs, staged += Runs, inputs += Rows) {
      prefetcher.advance(Runs * Rows);
      const auto codes = [&](int run, int output, int step) { return load<Words>(&staged[run].codes[step][output]); };
      const auto scaling = [&](int run, int output) {
        const auto& both = staged[run].scaling;
        return Scaling{load<Floats>(&both[0][output]), load<Floats>(&both[Shifts][output])};
      };
      FW_ROLLED for (int lane = 0; lane < kHalf; lane += kLanes) {
        add<Rows>(sums, inputs, lane, codes, scaling);
        asm volatile("" ::: "memory");  // or the compiler keeps the sums in registers that it does not have
      }
    }
    shared = prefetcher;
  }

 private:
  template <class Product>
  static FW_INLINE void add_products(Ints (&sums)[2], Ints low, Ints high, Ints four) {
    if constexpr (kIsSigned) Product::add_both_signed(sums[0], sums[1], low, high, four);
    else add_both<Product>(sums[0], sums[1], low, high, four);
  }
};

// The two loops, for one type. A `View` of a superblock and an output is what the type decodes.
template <class Type, class View>
struct RunProduct {
  static constexpr int kRuns = Type::kWeights / Type::kRun, kBytes = Type::kBytes * kPanel;  // of a superblock
  static constexpr int kStretchRuns = kRuns > 1 ? 2 : 1, kChunkRuns = 512 / Type::kRun;
  // With more rows, scaling them takes too long to overlap with the next run's products.
  static constexpr int kTileRows = kRegisters == 32 ? 6 : 4;
  using Shape = RunShape<Type::kRun, kStretchRuns, Type::kShifts, Type::kWide>;
  using Input = typename Shape::Input;
  static constexpr bool kHasRowScales = Type::kRowGain != 0;

  static size_t panel_bytes(int groups) {
    return size_t(runs_in(groups) / kRuns) * kBytes + kHasRowScales * kPanel * sizeof(float);
  }

  template <int Digits>
  static size_t input_bytes(int groups) {
    return runs_in(groups) / kStretchRuns * sizeof(Input) * Digits;
  }

  static void multiply(const Matrix& matrix, Panels panels, const uint8_t* tiles, int first_row, int rows,
                       const Epilogue& epilogue) {
    const auto* const inputs = reinterpret_cast<const Input*>(tiles);
    first_row <<= matrix.is_fine, rows <<= matrix.is_fine;
    if (rows > kTileRows) return multiply_many(matrix, panels.first, inputs, first_row, rows, epilogue);
    with_constant<kTileRows>(rows,
                             [&]<int Rows>() { multiply_few<Rows>(matrix, panels, inputs, first_row, epilogue); });
  }

 private:
  static int runs_in(int groups) { return groups * (kGroup / Type::kRun); }

  static FW_INLINE void finish(PanelSums<float>* sums, const Matrix& matrix, const Epilogue& epilogue, int first_row,
                               int rows, int panel) {
    if constexpr (kHasRowScales) {
      const uint8_t* const scales = matrix.data + (panel + 1) * panel_bytes(matrix.groups) - kPanel * sizeof(float);
      for_each_vector<kPanel>(rows, [&](int row, int at) {
        store(sums[row].at + at, load<Floats>(sums[row].at + at) * load<Floats>(scales + at * sizeof(float)));
      });
    }
    write_digits(sums, matrix, epilogue, first_row, rows, panel);
  }

  template <int Rows>
  static __attribute__((noinline)) void multiply_few(const Matrix& matrix, Panels panels, const Input* inputs,
                                                     int first_row, const Epilogue& epilogue) {
    constexpr int kRunLines = (kBytes / kRuns + 63) / 64;
    const size_t stride = panels.stride * panel_bytes(matrix.groups);
    const uint8_t* superblock = matrix.data + panels.first * panel_bytes(matrix.groups);
    ReadPattern pattern = panels.pattern;
    pattern.lead += kBytes * 3 / 4;  // The first run reads from all over a superblock.
    PanelSums<float> sums[kMostPanels][Rows] = {};
    for (int i = 0; i < panels.count; ++i)
      prefetch_outputs(epilogue, first_row >> matrix.is_fine, Rows >> matrix.is_fine, panels.first + i * panels.stride);
    for (int count = runs_in(matrix.groups) / kRuns; count > 0; --count, superblock += kBytes) {
      FW_ROLLED for (unsigned stretch = 0; stretch < kRuns / kStretchRuns; ++stretch, inputs += Rows) {
        const unsigned first = stretch * kStretchRuns;
        FW_ROLLED for (int i = 0; i < panels.count; ++i) {
          asm volatile("" : "+r"(inputs));  // or the compiler broadcasts them all beforehand, and spills them
          const uint8_t* const own = superblock + i * stride;
          Prefetcher prefetcher{reinterpret_cast<uintptr_t>(own) + first * (kBytes / kRuns) + pattern.lead, 64};
          const auto codes = [&](int run, int output, int step) {
            if (output == 0) prefetcher.advance_share<kRunLines, Shape::kSteps>(step, pattern.non_temporal);
            return launder(Type::codes(View{own, output}, first + run, step));
          };
          const auto scaling = [&](int run, int output) { return Type::scaling(View{own, output}, first + run); };
          FW_ROLLED for (int lane = 0; lane < kHalf; lane += kLanes) {
            Shape::template add<Rows>(sums[i], inputs, lane, codes, scaling);
          }
        }
      }
    }
    for (int i = 0; i < panels.count; ++i) {
      finish(sums[i], matrix, epilogue, first_row, Rows, panels.first + i * panels.stride);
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
    const uint8_t* weights = matrix.data + panel * panel_bytes(matrix.groups);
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
        if (is_last) prefetch_outputs(epilogue, (first_row + row) >> matrix.is_fine, height >> matrix.is_fine, panel);
        with_constant<kTileRows>(height, [&]<int Rows>() {
          Shape::template add_staged<Rows>(sums, tiles + (size_t(row) * runs + first * Rows) / kStretchRuns, staged,
                                           count, prefetcher);
        });
        if (is_last) finish(sums, matrix, epilogue, first_row + row, height, panel);
      }
    }
  }
};

template <class Type, class View, int Digits>
constexpr ProductKernels run_product() {
  using Product = RunProduct<Type, View>;
  using Row = typename Product::Input[Digits];
  return {.tile_rows = Product::kTileRows / Digits,
          .few_rows = Product::kTileRows / Digits,
          .cheap_rows = (DotUnit::kCheapRows * 3 * Type::kBytes / Type::kWeights + 2) / 4,  // 3/4 of int8's speed
          .prepared_row_bytes = Product::template input_bytes<Digits>,
          .prepare = prepare_stretches<Type::kRun, Product::kStretchRuns, Type::kMiddle, Digits>,
          .copy_input = copy_parts<Row, kGroup / Type::kRun / Product::kStretchRuns>,
          .multiply = Product::multiply,
          .spin = spin_integers<8>};
}
