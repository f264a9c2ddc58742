// Converts Python's named tuples, whose fields are read by position, to and from native structs.
#pragma once

#include "bindings/bindings.h"

namespace fleetwing::bindings {

using EditFields = std::tuple<std::optional<Ids>, float, std::optional<Ids>, std::optional<Vector>, std::optional<Ids>>;
using RequestFields =
    std::tuple<int, double, int, double, double, int, int, double, int, bool, std::optional<EditFields>>;
using PatternFields = std::tuple<int, int, bool>;
using ResultFields = std::tuple<int, float, decltype(SampleResult::top), decltype(SampleResult::candidates)>;

inline LogitEdits to_edits(const EditFields& fields) {
  const auto& [repeated, penalty, offset_ids, offsets, allowed] = fields;
  require(span_of(offset_ids).size() == span_of(offsets).size(), "each offset needs an id");
  return {span_of(repeated), penalty, span_of(offset_ids), span_of(offsets),
          allowed ? std::optional(span_of(allowed)) : std::nullopt};
}

inline SampleRequest to_request(const RequestFields& fields) {
  const auto& [row, temperature, top_k, top_p, uniform, token, logprobs, min_p, candidates, in_prompt, edits] = fields;
  SampleRequest request{row, temperature, top_k, top_p, uniform, token, logprobs, min_p, candidates, in_prompt};
  if (edits) request.edits = to_edits(*edits);
  return request;
}

inline ReadPattern to_pattern(PatternFields fields) {
  const auto [places, lead, non_temporal] = fields;
  require(places > 0 && lead >= 0, "a read pattern is out of range");
  return {places, lead, non_temporal};
}

inline ResultFields to_fields(SampleResult&& result) {
  return {result.token, result.logprob, std::move(result.top), std::move(result.candidates)};
}

}  // namespace fleetwing::bindings
