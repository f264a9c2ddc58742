// Loops that do nothing but multiply, or nothing but read, to find what the machine can do at best.
#pragma once

// Enough independent sums to cover the latency of every unit.
constexpr int kChains = 10;

// Makes the compiler keep a vector, and forget what it holds.
template <class Vector>
FW_INLINE void launder(Vector& value) {
#if defined(FLEETWING_EMULATED) || !(defined(__x86_64__) || defined(__aarch64__))
  asm volatile("" : "+m"(value));
#elif defined(__x86_64__)
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+w"(value));
#endif
}

double spin_floats(int rounds) {
  Floats sums[kChains] = {}, factor{};
  launder(factor);
  for (int round = 0; round < rounds; ++round) {
    FW_UNROLL for (Floats& sum : sums) sum = fma(factor, factor, sum), launder(sum);
  }
  return double(rounds) * kChains * kLanes;
}

template <int Bits>
double spin_integers(int rounds) {
  using Product = Dot<Bits>;
  typename Product::Sum sums[kChains];
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = Product::start(chain);
  Ints operand{};
  launder(operand);
  const auto weights = Product::prepare(operand);
  for (int round = 0; round < rounds; ++round) {
    FW_UNROLL for (auto& sum : sums) launder(operand), Product::add(sum, weights, operand);
  }
  for (auto& sum : sums) Product::settle(sum), operand += Product::total(sum);
  launder(operand);
  return double(rounds) * kChains * kLanes * 4;
}

void stream(const uint8_t* data, size_t bytes) {
  Prefetcher prefetcher{reinterpret_cast<uintptr_t>(data) + kPrefetchDistance, 64};
  for (size_t at = 0; at + 64 <= bytes; at += 64) {
    prefetcher.advance<1>();
    Words line = load<Words>(data + at);
    launder(line);
  }
}
