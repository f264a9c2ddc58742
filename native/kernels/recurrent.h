// The kernels of recurrent layers. They go a token at a time, and give each the same bits in a run of any length.
#pragma once

void convolve(const ConvolutionArguments& given, int rows, const float* from, float* to) {
  const ConvolutionArguments conv = given;  // A copy stays in registers across stores.
  const int last = conv.taps - 1;
  with_activation(conv.activation, [&](auto activate) {
    for (int row = 0; row < rows; ++row, from = to) {
      const float* const input = conv.input.data + row * conv.input.stride;
      float* const output = conv.output.data + row * conv.output.stride;
      for (int c = 0; c < conv.channels; c += kLanes) {
        __builtin_prefetch(input + 2 * conv.input.stride + c);
        Floats newer = load<Floats>(input + c);
        if (conv.gated) newer *= load<Floats>(input + 2 * conv.width + c);
        Floats sum = newer * load<Floats>(conv.weight + last * conv.width + c);
        for (int tap = last - 1; tap >= 0; --tap) {
          const Floats older = load<Floats>(from + tap * conv.channels + c);
          store(to + tap * conv.channels + c, newer);
          __builtin_prefetch(from + (last + tap) * conv.channels + c, 1, 2);  // the next part's, for a decode
          sum = fma(older, load<Floats>(conv.weight + tap * conv.width + c), sum);
          newer = older;
        }
        if (conv.bias) sum += load<Floats>(conv.bias + c);
        sum = activate(sum);
        store(output + c, conv.gated ? sum * load<Floats>(input + conv.width + c) : sum);
      }
    }
  });
}

// Takes some strips of a head's state through all the rows, while they stay in the first-level cache. Lanes are value
// channels, so nothing ends in a horizontal sum. The delta rule first needs the product of the key and the state. The
// pass of the token before works that out on its way, so only the first token takes two passes.
template <bool Delta, int Strips>
FW_INLINE void scan_strips(const ScanArguments& head, int rows, int column, const float* from, float* to) {
  constexpr int kVectors = Strips * kStrip / kLanes;
  const size_t size = head.key_size;
  const auto at = [=](size_t key, int v) { return (v * kLanes / kStrip * size + key) * kStrip + v * kLanes % kStrip; };
  Floats recalled[kVectors] = {};
  for (size_t key = 0; Delta && key < size; ++key) {
    FW_UNROLL for (int v = 0; v < kVectors; ++v) {
      recalled[v] = fma(load<Floats>(from + at(key, v)), splat(head.keys[key]), recalled[v]);
    }
  }
  const auto take = [&]<bool IsLast>(int row) {
    const float *const query = head.queries + row * head.key_stride, *const keys = head.keys + row * head.key_stride;
    const float* const next_keys = keys + head.key_stride;
    const float* const values = head.values + row * head.stride + column;
    const Floats decay = splat(head.decays[row]);
    Floats change[kVectors], sums[kVectors];
    FW_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats value = load<Floats>(values + v * kLanes);
      __builtin_prefetch(values + v * kLanes + kScanRows * head.stride, 0, 2);
      change[v] = (Delta ? value - recalled[v] * decay : value) * head.strengths[row];
      sums[v] = Delta ? Floats{} : value * head.skip;
      recalled[v] = Floats{};
    }
    for (size_t key = 0; key < size; ++key) {
      Floats state[kVectors];
      FW_UNROLL for (int v = 0; v < kVectors; ++v) {
        state[v] = fma(change[v], splat(keys[key]), load<Floats>(from + at(key, v)) * decay);
      }
      FW_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(to + at(key, v), state[v]);
        sums[v] = fma(state[v], splat(query[key]), sums[v]);
        if constexpr (Delta && !IsLast) recalled[v] = fma(state[v], splat(next_keys[key]), recalled[v]);
        // A decode waits for memory, so the next strips come in meanwhile.
        if (IsLast && v * kLanes % kStrip == 0) __builtin_prefetch(from + at(key, v) + Strips * kStrip * size, 1, 2);
      }
    }
    float* const output = head.output.data + row * head.output.stride + column;
    FW_UNROLL for (int v = 0; v < kVectors; ++v) store(output + v * kLanes, sums[v]);
    from = to;
  };
  for (int row = 0; row < rows - 1; ++row) take.template operator()<false>(row);
  take.template operator()<true>(rows - 1);
}

template <bool Delta>
void scan(const ScanArguments& given, int rows, const float* from, float* to) {
  ScanArguments head = given;
  const int size = head.key_size;
  alignas(64) float normalized[Delta ? 2 * kScanRows * kMaxKeySize : 1];
  if constexpr (Delta) {
    const auto normalize = [&](const float* source, float gain, float* target) {
      Floats squares{};
      for (int c = 0; c < size; c += kLanes) {
        __builtin_prefetch(source + c + kScanRows * head.key_stride, 0, 2);
        squares = fma(load<Floats>(source + c), load<Floats>(source + c), squares);
      }
      const float scale = gain / __builtin_sqrtf(sum_lanes(squares) + 1e-6f);
      for (int c = 0; c < size; c += kLanes) store(target + c, load<Floats>(source + c) * scale);
    };
    for (int row = 0; row < rows; ++row) {
      normalize(head.queries + row * head.key_stride, 1 / __builtin_sqrtf(size), normalized + 2 * row * size);
      normalize(head.keys + row * head.key_stride, 1, normalized + (2 * row + 1) * size);
    }
    head.queries = normalized, head.keys = normalized + size, head.key_stride = 2 * size;
  }
  // Two vectors give the sums enough independent chains, and more than four would not fit the registers.
  constexpr int kStrips = kLanes == kStrip ? 2 : 1;
  int column = 0;
  for (; column + kStrips * kStrip <= head.value_size; column += kStrips * kStrip) {
    scan_strips<Delta, kStrips>(head, rows, column, from + column * size, to + column * size);
  }
  if (kStrips > 1 && column < head.value_size) {
    scan_strips<Delta, 1>(head, rows, column, from + column * size, to + column * size);
  }
}

void gated_norm(const NormWeights& weights, bool gates_first, const float* input, const float* gates, float* output) {
  const auto gated = [&](int c, Floats x) { return x * gate(load<Floats>(gates + c), load<Floats>(gates + c)); };
  Floats squares{};
  for (int c = 0; c < weights.width; c += kLanes) {
    const Floats x = load<Floats>(input + c), product = gated(c, x);
    squares = gates_first ? fma(product, product, squares) : fma(x, x, squares);
    store(output + c, product);
  }
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / weights.width + weights.epsilon);
  for (int c = 0; c < weights.width; c += kLanes) {
    store(output + c, load<Floats>(output + c) * scale * load<Floats>(weights.weight + c));
  }
}
