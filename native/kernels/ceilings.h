// Loops that do nothing but multiply, or nothing but read, to find what the machine can do at best.
#pragma once

// Enough independent sums to cover the latency of every unit.
constexpr int kChains = 10;

double spin_floats(int rounds) {
  Floats sums[kChains] = {}, factor = launder(Floats{});
  for (int round = 0; round < rounds; ++round) {
    FW_UNROLL for (Floats& sum : sums) sum = launder(fma(factor, factor, sum));
  }
  return double(rounds) * kChains * kLanes;
}

template <int Bits>
double spin_integers(int rounds) {
  using Product = Dot<Bits>;
  Ints sums[kChains];
  FW_UNROLL for (int chain = 0; chain < kChains; ++chain) sums[chain] = splat(chain);
  Ints operand = launder(Ints{});
  const auto weights = Product::prepare(operand);
  for (int round = 0; round < rounds; ++round) {
    FW_UNROLL for (Ints& sum : sums) Product::add(sum, weights, operand = launder(operand));
  }
  FW_UNROLL for (Ints sum : sums) operand += Product::total(sum);
  launder(operand);
  return double(rounds) * kChains * kLanes * 4;
}

void stream(const uint8_t* data, size_t bytes) {
  Prefetcher prefetcher{reinterpret_cast<uintptr_t>(data) + kShortLead, 64};
  for (size_t at = 0; at + 64 <= bytes; at += 64) {
    prefetcher.advance<1>();
    launder(load<Words>(data + at));
  }
}
