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

double spin_pairs(int rounds) {
  Ints sums[kChains] = {}, operand = launder(Ints{});
  for (int round = 0; round < rounds; ++round) {
    FW_UNROLL for (Ints& sum : sums) {
      operand = launder(operand);
      sum = launder(add_pairs(sum, operand, operand));
    }
  }
  return double(rounds) * kChains * kLanes * 2;
}

void stream(const uint8_t* data, size_t bytes, ReadPattern pattern) {
  constexpr int kTurn = 512;
  const size_t length = bytes / pattern.places / kTurn * kTurn;
  for (const uint8_t* first = data; first < data + length; first += kTurn) {
    for (int place = 0; place < pattern.places; ++place) {
      const uint8_t* const lines = first + place * length;
      prefetch_ahead<kTurn>(lines, pattern);
      FW_UNROLL for (int at = 0; at < kTurn; at += 64) launder(load<Words>(lines + at));
    }
  }
}
