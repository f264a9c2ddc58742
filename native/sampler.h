// From one row of logits to a token. The random number comes from the caller.
#pragma once

#include <utility>
#include <vector>

#include "kernels.h"

namespace fleetwing {

// These two mirror the classes of the same names in backends/base.py.
struct Draw {
  int row;
  double temperature;
  int top_k;
  double top_p;
  double uniform;
  int token;
  int logprobs;
};

struct Drawn {
  int token;
  float logprob;
  std::vector<std::pair<int, float>> top;
};

// Never sorts the vocabulary: the maximum of each group of logits shows which groups can be skipped.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocab_size);

  // `logits` is readable up to a whole number of groups.
  Drawn draw(const float* logits, const Draw& draw);

 private:
  struct Candidate {
    int id;
    float logit, weight;
  };

  static bool ranks_before(const Candidate& a, const Candidate& b);
  double weigh_all(float scale, float* weights);
  void collect(float lowest_logit);
  void collect_best(int count);
  void keep_through(Candidate last);
  void keep_nucleus(double mass);
  double candidate_mass() const;
  int sample(const Draw& draw);
  int sample_from_all(double mass) const;

  const Kernels& kernels_;
  const int vocab_size_;
  const float* logits_ = nullptr;
  float top_ = 0;
  std::vector<float> maxima_, sums_, weights_, ranked_maxima_;
  std::vector<Candidate> candidates_;  // in order of id
  std::vector<Candidate> ranked_;
};

}  // namespace fleetwing
