#include "sampler.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <functional>

#include "cpu_context.h"

namespace fleetwing {
namespace {

// Edited logits stay finite, so that the same kernels read them.
constexpr float kForbidden = -FLT_MAX, kLargestEdited = 1e37f;
// The kernels give a weight of exactly 0 to a scaled logit this far below the top.
constexpr float kDeepest = 70;
// The search for top-p's edge stops when the scaled logits that are left span this much, or floats run out.
constexpr float kNarrow = 0.01f;
constexpr int kMostPasses = 5;

float above(float value) { return std::nextafter(value, INFINITY); }

}  // namespace

int Vocabulary::index_of(int id) const {
  if (!ids) return id >= 0 && id < size ? id : -1;
  const int32_t* found = std::lower_bound(ids, ids + size, id);
  return found != ids + size && *found == id ? int(found - ids) : -1;
}

Sampler::Sampler(const Kernels& kernels, Vocabulary vocabulary)
    : kernels_(kernels),
      vocabulary_(vocabulary),
      maxima_(ceil_div(vocabulary.size, kGroup)),
      sums_(maxima_.size()),
      weights_(maxima_.size() * kGroup),
      edited_(weights_.size()) {
  ranked_.reserve(vocabulary.size);
}

SampleResult Sampler::sample(const float* logits, const SampleRequest& request) {
  if (!set_logits(logits)) return {kNotFinite, NAN};
  SampleResult result{request.token, NAN};
  double log_total = NAN;
  if (request.logprobs >= 0 || request.candidates > 0) {
    kernels_.exp_sums(logits, vocabulary_.size, top_, 1, nullptr, sums_.data());
    log_total = top_ + std::log(total());
  }
  rank_best(request.logprobs);
  for (Rank rank : ranked_) result.top.emplace_back(vocabulary_.id_at(rank.index), float(rank.logit - log_total));

  if (request.token < 0) {
    if (request.edits) edit(*request.edits);
    if (top_ == kForbidden) return {kNothingAllowed, NAN};
    rank_best(request.candidates);
    for (Rank rank : ranked_) {
      result.candidates.emplace_back(vocabulary_.id_at(rank.index), float(logits[rank.index] - log_total),
                                     float(rank.logit - log_total));
    }
    result.token = vocabulary_.id_at(request.temperature > 0 ? sample_all(request) : best());
  }
  if (request.logprobs >= 0) result.logprob = float(logits[vocabulary_.index_of(result.token)] - log_total);
  return result;
}

bool Sampler::set_logits(const float* logits) {
  logits_ = logits;
  const bool finite = kernels_.group_maxima(logits, vocabulary_.size, maxima_.data());
  top_ = *std::ranges::max_element(maxima_);
  return finite;
}

void Sampler::edit(const LogitEdits& edits) {
  std::copy_n(logits_, vocabulary_.size, edited_.begin());
  const auto change = [&](int id, const auto& changed) {
    const int index = vocabulary_.index_of(id);
    if (index >= 0 && edited_[index] != kForbidden) edited_[index] = changed(edited_[index]);
  };
  const auto bounded = [](float logit) {
    return logit > -kLargestEdited ? std::min(logit, kLargestEdited) : -kLargestEdited;
  };
  for (int id : edits.repeated) {
    change(id, [&](float logit) {
      return logit == 0 ? 0 : bounded(logit > 0 ? logit / edits.penalty : logit * edits.penalty);
    });
  }
  for (size_t i = 0; i < edits.offsets.size(); ++i) {
    const float offset = edits.offsets[i];
    change(edits.offset_ids[i],
           [&](float logit) { return offset == -INFINITY ? kForbidden : bounded(logit + offset); });
  }
  if (edits.allowed) keep_only(*edits.allowed);
  set_logits(edited_.data());
}

void Sampler::keep_only(std::span<const int32_t> words) {
  int index = 0;
  if (!vocabulary_.ids) {
    const int count = std::min(int(words.size()), vocabulary_.size / 32);
    kernels_.mask(words.data(), count, kForbidden, edited_.data());
    index = count * 32;
  }
  for (; index < vocabulary_.size; ++index) {
    const size_t id = vocabulary_.id_at(index);
    const bool allowed = id / 32 < words.size() && (words[id / 32] >> id % 32 & 1);
    edited_[index] = allowed ? edited_[index] : kForbidden;
  }
}

void Sampler::collect(float lowest, float beyond) {
  ranked_.clear();
  for (int start = 0; start < vocabulary_.size; start += kGroup) {
    if (maxima_[start / kGroup] < lowest) continue;
    for (uint64_t bits = kernels_.within(logits_ + start, lowest, beyond); bits; bits &= bits - 1) {
      const int index = start + std::countr_zero(bits);
      if (index < vocabulary_.size) ranked_.push_back({logits_[index], index});
    }
  }
}

void Sampler::rank_best(int count) {
  ranked_.clear();
  if (count <= 0) return;
  float lowest = above(kForbidden);
  if (count <= int(maxima_.size())) {
    // At least `count` logits reach the count-th largest maximum.
    sums_ = maxima_;
    std::ranges::nth_element(sums_, sums_.begin() + count - 1, std::greater());
    lowest = std::max(lowest, sums_[count - 1]);
  }
  collect(lowest, INFINITY);
  count = std::min(count, int(ranked_.size()));
  std::partial_sort(ranked_.begin(), ranked_.begin() + count, ranked_.end());
  ranked_.resize(count);
}

int Sampler::best() const {
  const auto group = std::ranges::find(maxima_, top_) - maxima_.begin();
  return int(std::find(logits_ + group * kGroup, logits_ + vocabulary_.size, top_) - logits_);
}

double Sampler::total() const {
  double parts[4] = {};  // four chains, since one would take longer than the kernel did
  for (size_t group = 0; group < sums_.size(); ++group) parts[group % 4] += sums_[group];
  return parts[0] + parts[1] + parts[2] + parts[3];
}

// The last of the fewest best tokens that reach `mass`. Each pass narrows it down, until only a few are left to sort.
Sampler::Rank Sampler::nucleus_end(double mass, float scale) {
  // Were every token this light, they would still weigh only half of what the nucleus leaves out.
  const float depth = std::min(kDeepest, float(-std::log(std::max(total() - mass, 1e-30) / (2.0 * vocabulary_.size))));
  float lowest = std::max(top_ - depth / scale, above(kForbidden)), beyond = above(top_);
  double mass_beyond = 0;
  for (int pass = 0; pass < kMostPasses && (beyond - lowest) * scale > kNarrow; ++pass) {
    float limits[kLimits];
    double totals[kLimits];
    for (int i = 0; i < kLimits; ++i) limits[i] = float(std::lerp(lowest, beyond, (i + 1.0) / (kLimits + 1)));
    kernels_.totals_from(logits_, weights_.data(), maxima_.data(), int(maxima_.size()), limits, totals);
    int reached = 0;
    while (reached < kLimits && totals[reached] >= mass) lowest = limits[reached++];
    if (reached < kLimits) beyond = limits[reached], mass_beyond = totals[reached];
  }
  collect(lowest, beyond);
  std::sort(ranked_.begin(), ranked_.end());
  for (Rank rank : ranked_) {
    if ((mass_beyond += weights_[rank.index]) >= mass) return rank;
  }
  return {std::min(lowest, top_), vocabulary_.size};
}

// Both ways of sampling walk the kept tokens in order of id. If rounding leaves mass over, the best gets it.
int Sampler::sample_all(const SampleRequest& request) {
  const float scale = float(std::clamp(1 / request.temperature, 1e-30, 1e30));
  const float lowest = std::max(above(kForbidden), top_ + float(std::log(std::clamp(request.min_p, 0.0, 1.0))) / scale);
  if (request.top_k > 0 && request.top_k < vocabulary_.size) return sample_top_k(request, scale, lowest);

  kernels_.exp_sums(logits_, vocabulary_.size, top_, scale, weights_.data(), sums_.data());
  Rank last{lowest, vocabulary_.size};
  if (request.top_p < 1) last = std::min(last, nucleus_end(request.top_p * total(), scale));
  if (last.logit > above(kForbidden)) {
    kernels_.sums_from(logits_, weights_.data(), maxima_.data(), int(maxima_.size()), last.logit, sums_.data());
  }
  if (last.index < vocabulary_.size) {
    for (Rank rank : ranked_) {
      if (rank.logit == last.logit && last < rank) sums_[rank.index / kGroup] -= weights_[rank.index];
    }
  }
  double mass = request.uniform * total();
  int group = 0;
  while (group + 1 < int(sums_.size()) && mass >= sums_[group]) mass -= sums_[group++];
  for (int index = group * kGroup; index < vocabulary_.size; ++index) {
    if (!(last < Rank{logits_[index], index}) && (mass -= weights_[index]) < 0) return index;
  }
  return best();
}

int Sampler::sample_top_k(const SampleRequest& request, float scale, float lowest) {
  rank_best(request.top_k);
  double mass = 0, kept_mass = 0;
  for (Rank rank : ranked_) mass += weights_[rank.index] = std::exp((rank.logit - top_) * scale);
  size_t kept = 0;
  while (kept < ranked_.size() && kept_mass < request.top_p * mass && ranked_[kept].logit >= lowest) {
    kept_mass += weights_[ranked_[kept++].index];
  }
  ranked_.resize(kept);
  std::ranges::sort(ranked_, {}, &Rank::index);
  mass = request.uniform * kept_mass;
  for (Rank rank : ranked_) {
    if ((mass -= weights_[rank.index]) < 0) return rank.index;
  }
  return best();
}

}  // namespace fleetwing
