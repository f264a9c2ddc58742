// An adapter's two thin products. They read the fp32 input, so they suit every weight format.
#pragma once

constexpr int kReduceRows = kRegisters == 32 ? 4 : 2;

// There are too few ranks to fill a panel, so here lanes are input channels.
void reduce(const LowRank& adapter, int first_rank, int channels, const float* const* inputs, float* const* outputs,
            int rows) {
  const uint16_t* down = adapter.down + size_t(first_rank) * channels;
  with_constant<kReduceRows>(rows, [&]<int Rows>() {
    Floats sums[Rows][kRankStep] = {};
    for (int c = 0; c < channels; c += kLanes) {
      FW_UNROLL for (int rank = 0; rank < kRankStep; ++rank) {
        const uint16_t* from = down + rank * channels + c;
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + 2 * kRankStep * channels),
                           0, 2);
        const Floats weights = load_halves(from);
        FW_UNROLL for (int row = 0; row < Rows; ++row) {
          sums[row][rank] = fma(weights, load<Floats>(inputs[row] + c), sums[row][rank]);
        }
      }
    }
    FW_UNROLL for (int row = 0; row < Rows; ++row) {
      FW_UNROLL for (int rank = 0; rank < kRankStep; ++rank) {
        outputs[row][first_rank + rank] = sum_lanes(sums[row][rank]) * adapter.scales[first_rank + rank];
      }
    }
  });
}

FW_INLINE Pair add_low_rank(Pair sum, const LowRank& adapter, const float* reduced, int panel, int lane) {
  const LowRank::Panel part = adapter.panels[panel];
  const F16Columns up{reinterpret_cast<const uint8_t*>(adapter.up + size_t(part.first_step) * kPanel)};
  Pair changes[2] = {};  // even and odd ranks, to halve the chain of dependent sums
  for (int d = 0; d < part.depth; d += 2) {
    FW_UNROLL for (int i = 0; i < 2; ++i) {
      const Pair column = up.at(d + i, lane);
      changes[i].low = fma(splat(reduced[part.low + d + i]), column.low, changes[i].low);
      changes[i].high = fma(splat(reduced[part.high + d + i]), column.high, changes[i].high);
    }
  }
  return {sum.low + (changes[0].low + changes[1].low), sum.high + (changes[0].high + changes[1].high)};
}
