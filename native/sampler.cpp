#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "machine.h"

namespace fleetwing {

Sampler::Sampler(const Kernels& kernels, int vocab_size)
    : kernels_(kernels),
      vocab_size_(vocab_size),
      maxima_(ceil_div(vocab_size, kGroup)),
      sums_(maxima_.size()),
      weights_(maxima_.size() * kGroup) {
  ranked_maxima_.reserve(maxima_.size());
  candidates_.reserve(vocab_size);
  ranked_.reserve(vocab_size);
}

Drawn Sampler::draw(const float* logits, const Draw& draw) {
  logits_ = logits;
  if (!kernels_.group_maxima(logits, vocab_size_, maxima_.data())) return {-1, NAN, {}};
  const auto best_group = std::ranges::max_element(maxima_);
  top_ = *best_group;

  Drawn drawn{draw.token, NAN, {}};
  if (drawn.token < 0 && draw.temperature > 0) drawn.token = sample(draw);
  if (drawn.token < 0) {
    drawn.token = int(std::find(logits + (best_group - maxima_.begin()) * kGroup, logits + vocab_size_, top_) - logits);
  }
  if (draw.logprobs < 0) return drawn;

  const double log_total = top_ + std::log(weigh_all(1, nullptr));
  drawn.logprob = float(logits[drawn.token] - log_total);
  if (draw.logprobs > 0) {
    collect_best(std::min(draw.logprobs, vocab_size_));
    std::ranges::sort(candidates_, ranks_before);
    for (const Candidate& c : candidates_) drawn.top.emplace_back(c.id, float(c.logit - log_total));
  }
  return drawn;
}

bool Sampler::ranks_before(const Candidate& a, const Candidate& b) {
  return a.logit != b.logit ? a.logit > b.logit : a.id < b.id;
}

double Sampler::weigh_all(float scale, float* weights) {
  kernels_.exp_sums(logits_, vocab_size_, top_, scale, weights, sums_.data());
  double total = 0;
  for (float sum : sums_) total += sum;
  return total;
}

void Sampler::collect(float lowest_logit) {
  candidates_.clear();
  for (int group = 0; group < int(maxima_.size()); ++group) {
    if (maxima_[group] < lowest_logit) continue;
    for (int id = group * kGroup; id < std::min(vocab_size_, (group + 1) * kGroup); ++id) {
      if (logits_[id] >= lowest_logit) candidates_.push_back({id, logits_[id], weights_[id]});
    }
  }
}

// At least `count` logits reach the count-th largest maximum.
void Sampler::collect_best(int count) {
  float lowest = -INFINITY;
  if (count <= int(maxima_.size())) {
    ranked_maxima_ = maxima_;
    std::ranges::nth_element(ranked_maxima_, ranked_maxima_.begin() + count - 1, std::greater());
    lowest = ranked_maxima_[count - 1];
  }
  collect(lowest);
  ranked_ = candidates_;
  std::ranges::nth_element(ranked_, ranked_.begin() + count - 1, ranks_before);
  keep_through(ranked_[count - 1]);
}

void Sampler::keep_through(Candidate last) {
  std::erase_if(candidates_, [&](const Candidate& c) { return ranks_before(last, c); });
}

// Keeps the fewest best candidates that reach `mass`, found by halving rather than sorting.
void Sampler::keep_nucleus(double mass) {
  ranked_ = candidates_;
  auto begin = ranked_.begin(), end = ranked_.end();
  while (end - begin > 1) {
    const auto middle = begin + (end - begin) / 2;
    std::nth_element(begin, middle, end, ranks_before);
    double better = 0;
    for (auto c = begin; c != middle; ++c) better += c->weight;
    if (better >= mass) end = middle;
    else mass -= better, begin = middle;
  }
  keep_through(*begin);
}

double Sampler::candidate_mass() const {
  double mass = 0;
  for (const Candidate& c : candidates_) mass += c.weight;
  return mass;
}

int Sampler::sample(const Draw& draw) {
  const float scale = float(std::clamp(1 / draw.temperature, 1e-30, 1e30));
  if (draw.top_k > 0 && draw.top_k < vocab_size_) {
    collect_best(draw.top_k);
    for (Candidate& c : candidates_) c.weight = std::exp((c.logit - top_) * scale);
    if (draw.top_p < 1) keep_nucleus(draw.top_p * candidate_mass());
  } else {
    const double total = weigh_all(scale, weights_.data());
    if (!(draw.top_p < 1)) return sample_from_all(draw.uniform * total);
    // Reach down from the top until the candidates hold the nucleus. Past 70, weights are 0.
    for (float depth = 4; depth < 140; depth *= 1.5f) {
      collect(top_ - depth / scale);
      if (candidate_mass() >= draw.top_p * total) break;
    }
    keep_nucleus(draw.top_p * total);
  }
  double mass = draw.uniform * candidate_mass();
  for (const Candidate& c : candidates_) {
    if ((mass -= c.weight) < 0) return c.id;
  }
  return -1;  // rounding left some mass over, and the caller takes the best token
}

int Sampler::sample_from_all(double mass) const {
  int group = 0;
  while (group + 1 < int(sums_.size()) && mass >= sums_[group]) mass -= sums_[group++];
  for (int id = group * kGroup; id < vocab_size_; ++id) {
    if ((mass -= weights_[id]) < 0) return id;
  }
  return -1;
}

}  // namespace fleetwing
