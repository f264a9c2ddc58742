// The last stage of every matrix product: bias, adapter, activation and residual.
#pragma once

// One row's sums for the outputs of a panel.
template <class T>
struct alignas(64) PanelSums {
  T at[kPanel];
};

// Calls body(row, column) for each vector of the first `Columns` of some rows.
template <int Columns, class Body>
FW_INLINE void for_each_vector(int rows, const Body& body) {
  for (int row = 0; row < rows; ++row) {
    FW_UNROLL for (int column = 0; column < Columns; column += kLanes) body(row, column);
  }
}

// Each part is a loop of its own over the rows, so that no loop has a branch in it. It overwrites `sums`.
__attribute__((noinline)) void write_outputs(PanelSums<float>* sums, const Epilogue& epilogue, int first_row, int rows,
                                             int panel) {
  const Epilogue to = epilogue;  // A copy stays in registers across stores.
  panel += to.first_panel;
  const auto sum = [&](int row, int column) { return load<Floats>(sums[row].at + column); };
  const auto place = [&](Rows in, int row, int width) {
    return in.data + (first_row + row) * in.stride + panel * width;
  };
  if (to.bias) {
    for_each_vector<kPanel>(rows, [&](int row, int column) {
      store(sums[row].at + column, sum(row, column) + load<Floats>(to.bias + panel * kPanel + column));
    });
  }
  for (int row = 0; to.adapters && row < rows; ++row) {
    const LowRank* const adapter = to.adapters[first_row + row];
    uint8_t* const own = reinterpret_cast<uint8_t*>(sums + row);
    for (int lane = 0; adapter && lane < kHalf; lane += kLanes) {
      const Pair before = F32Columns{own}.at(0, lane);
      F32Columns::put(own, lane, add_low_rank(before, *adapter, place(to.reduced, row, 0), panel, lane));
    }
  }
  if (to.limit) {
    const Floats high = splat(to.limit);  // In this order, `min` and `max` keep a NaN.
    for_each_vector<kHalf>(rows, [&](int row, int column) {
      store(sums[row].at + column, min(high, sum(row, column)));
      store(sums[row].at + kHalf + column, max(-high, min(high, sum(row, kHalf + column))) + 1.0f);
    });
  }
  if (to.soft_cap) {  // tanh(u) is twice the sigmoid of 2u, less 1.
    for_each_vector<kPanel>(rows, [&](int row, int column) {
      store(sums[row].at + column, gate(splat(2 * to.soft_cap), sum(row, column) * (2 / to.soft_cap)) - to.soft_cap);
    });
  }
  with_activation(to.activation, [&](auto activate) {
    if (to.gated) {
      for_each_vector<kHalf>(rows, [&](int row, int column) {
        store(place(to.output, row, kHalf) + column, activate(sum(row, column)) * sum(row, kHalf + column));
      });
    } else if (to.residual.data) {
      for_each_vector<kPanel>(rows, [&](int row, int column) {
        const Floats residual = load<Floats>(place(to.residual, row, kPanel) + column);
        store(place(to.output, row, kPanel) + column, activate(sum(row, column)) + residual);
      });
    } else {
      for_each_vector<kPanel>(rows, [&](int row, int column) {
        store(place(to.output, row, kPanel) + column, activate(sum(row, column)));
      });
    }
  });
}

// Another core may hold these lines. They arrive while the sums are worked out.
FW_INLINE void prefetch_outputs(const Epilogue& to, int first_row, int rows, int panel) {
  for (int row = first_row; row < first_row + rows; ++row) {
    const float* output =
        to.output.data + row * to.output.stride + (to.first_panel + panel) * (to.gated ? kHalf : kPanel);
    __builtin_prefetch(output, 1);
    if (!to.gated) __builtin_prefetch(output + kHalf, 1);
  }
}
