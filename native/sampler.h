// From one row of logits to a token. The random number comes from the caller.
#pragma once

#include <optional>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "kernels/kernels.h"

namespace fleetwing {

// These mirror the Python names, whose classes say what the fields mean.
constexpr int kNotFinite = -1, kNothingAllowed = -2;

// Changes to a row's logits before a token is chosen.
struct LogitEdits {
  std::span<const int32_t> repeated;
  float penalty = 1;
  std::span<const int32_t> offset_ids;
  std::span<const float> offsets;
  std::optional<std::span<const int32_t>> allowed;
};

// What to do with the logits of one row.
struct SampleRequest {
  int row = 0;
  double temperature = 0;
  int top_k = 0;
  double top_p = 1;
  double uniform = 0;
  int token = -1;
  int logprobs = -1;
  double min_p = 0;
  int candidates = 0;
  bool in_prompt = false;
  std::optional<LogitEdits> edits = {};
};

// The token and log-probabilities that answer a request.
struct SampleResult {
  int token;
  float logprob;
  std::vector<std::pair<int, float>> top = {};
  std::vector<std::tuple<int, float, float>> candidates = {};
};

// The tokens that a head's logits stand for: those in `ids`, ascending, or with none the first `size`.
struct Vocabulary {
  int size;
  const int32_t* ids = nullptr;

  int id_at(int index) const { return ids ? ids[index] : index; }
  int index_of(int id) const;  // -1 if absent
};

// One thread's sampler. It never sorts the vocabulary: each group's largest logit shows which groups can be skipped.
class Sampler {
 public:
  Sampler(const Kernels& kernels, Vocabulary vocabulary);

  // `logits` is readable up to a whole number of groups. A token to score must be in the vocabulary.
  SampleResult sample(const float* logits, const SampleRequest& request);

 private:
  // A place in the ranking, where ties go to the lower index.
  struct Rank {
    float logit;
    int index;

    bool operator<(const Rank& other) const { return logit != other.logit ? logit > other.logit : index < other.index; }
  };

  bool set_logits(const float* logits);
  void edit(const LogitEdits& edits);
  void keep_only(std::span<const int32_t> words);
  void collect(float lowest, float beyond);
  void rank_best(int count);
  int best() const;
  int sample_all(const SampleRequest& request);
  int sample_top_k(const SampleRequest& request, float scale, float lowest);
  Rank nucleus_end(double mass, float scale);
  double total() const;

  const Kernels& kernels_;
  const Vocabulary vocabulary_;
  const float* logits_ = nullptr;
  float top_ = 0;
  std::vector<float> maxima_, sums_, weights_, edited_;
  std::vector<Rank> ranked_;
};

}  // namespace fleetwing
