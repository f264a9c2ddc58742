// The Python face of the native code. Sizes are checked here, where arrays turn into pointers.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "plan.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace fleetwing;

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Vector = Array<const float, 1>;
using Ids = Array<const int32_t, 1>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;
using Keepsakes = std::vector<nb::ndarray<nb::ro>>;

// A view, with the arrays that its pointers lead into.
template <class View>
struct Owned {
  View view;
  Keepsakes arrays;
};

struct OwningPlan : Plan {
  using Plan::Plan;
  Keepsakes arrays;
  std::map<int, Keepsakes> adapter_arrays;

  template <class View>
  View keep(const Owned<View>& owned) {
    arrays.insert(arrays.end(), owned.arrays.begin(), owned.arrays.end());
    return owned.view;
  }

  template <class T>
  T* keep(const Array<T, 1>& vector, size_t size) {
    require(vector.size() >= size, "a vector is too short");
    arrays.emplace_back(vector);
    return vector.data();
  }

  std::optional<Buffer> keep(const Owned<Buffer>* buffer) {
    return buffer ? std::optional(keep(*buffer)) : std::nullopt;
  }

  NormWeights keep(const Vector& weight, const std::optional<Vector>& bias, int width, float epsilon, NormKind kind) {
    const size_t padded = ceil_div(width, kGroup) * kGroup;
    return {keep(weight, padded), bias ? keep(*bias, padded) : nullptr, width, epsilon, kind};
  }
};

const float* input_scales(Format format, const std::optional<Vector>& scales, size_t groups) {
  const bool integer = format == Format::int8 || format == Format::int4;
  require(integer ? scales && scales->size() == groups * kGroup : !scales, "wrong input scales for this format");
  return scales ? scales->data() : nullptr;
}

using EditFields = std::tuple<std::optional<Ids>, float, std::optional<Ids>, std::optional<Vector>, std::optional<Ids>>;
using DrawFields = std::tuple<int, double, int, double, double, int, int, double, int, bool, std::optional<EditFields>>;
using DrawnFields = std::tuple<int, float, decltype(Drawn::top), decltype(Drawn::candidates)>;

template <class T>
std::span<T> span_of(const std::optional<Array<T, 1>>& array) {
  return array ? std::span(array->data(), array->size()) : std::span<T>();
}

Edits to_edits(const EditFields& fields) {
  const auto& [repeated, penalty, offset_ids, offsets, allowed] = fields;
  require(span_of(offset_ids).size() == span_of(offsets).size(), "each offset needs an id");
  return {span_of(repeated), penalty, span_of(offset_ids), span_of(offsets),
          allowed ? std::optional(span_of(allowed)) : std::nullopt};
}

Draw to_draw(const DrawFields& fields) {
  const auto& [row, temperature, top_k, top_p, uniform, token, logprobs, min_p, candidates, in_prompt, edits] = fields;
  Draw draw{row, temperature, top_k, top_p, uniform, token, logprobs, min_p, candidates, in_prompt};
  if (edits) draw.edits = to_edits(*edits);
  return draw;
}

DrawnFields to_fields(Drawn&& drawn) {
  return {drawn.token, drawn.logprob, std::move(drawn.top), std::move(drawn.candidates)};
}

void make_buffer(Owned<Buffer>* self, Array<float, 2> rows, bool selected, int fold) {
  new (self) Owned<Buffer>{{{rows.data(), rows.shape(1)}, int(rows.shape(0)), selected, fold}, {}};
  self->arrays.emplace_back(rows);
}

void make_matrix(Owned<Matrix>* self, Array<const uint8_t, 3> data, Format format, std::optional<Vector> scales,
                 std::optional<Ids> order) {
  require(data.size() > 0 && data.shape(2) == kGroupBytes[int(format)], "wrong shape for this format");
  const float* factors = input_scales(format, scales, data.shape(1));
  new (self) Owned<Matrix>{{data.data(), format, int(data.shape(0)), int(data.shape(1)), factors}, {}};
  self->arrays.emplace_back(data);
  if (scales) self->arrays.emplace_back(*scales);
  if (!order) return;
  const size_t columns = data.shape(1) * kGroup;
  require((format == Format::uint4 || format == Format::uint4_32) && order->size() == columns,
          "wrong input order for this format");
  for (size_t channel : span_of(order)) require(channel < columns, "an input channel is out of range");
  self->view.input_order = order->data();
  self->arrays.emplace_back(*order);
}

void pack(Machine& machine, Format format, Array<const float, 2> weights, std::optional<Vector> scales,
          Array<uint8_t, 3> panels) {
  require(machine.linear(format).pack, "this format is not made from floats");
  require(weights.shape(0) == panels.shape(0) * kPanel && weights.shape(1) == panels.shape(1) * kGroup &&
              panels.shape(2) == kGroupBytes[int(format)],
          "the weights do not fit the panels");
  const float* factors = input_scales(format, scales, panels.shape(1));
  nb::gil_scoped_release unlocked;
  machine.pack(format, weights.data(), int(panels.shape(0)), int(panels.shape(1)), factors, panels.data());
}

DrawnFields draw_one(Machine& machine, Vector logits, const DrawFields& fields) {
  const Draw draw = to_draw(fields);
  require(logits.size() > 0 && draw.token < int(logits.size()), "a draw's token is out of range");
  std::vector<float> padded(logits.data(), logits.data() + logits.size());
  padded.resize(padded.size() + kGroup);
  return to_fields(Sampler(machine.kernels, {int(logits.size())}).draw(padded.data(), draw));
}

void add_low_rank(OwningPlan& plan, int slot, int index, Array<const uint16_t, 2> down, Vector scales,
                  Array<const uint16_t, 2> up, Array<const int32_t, 2> panels) {
  Linear& linear = plan.linear(index);
  const LowRank adapter{int(down.shape(0)), down.data(), scales.data(), up.data(),
                        reinterpret_cast<const LowRank::Panel*>(panels.data())};
  require(adapter.ranks % kRankStep == 0 && int(down.shape(1)) == linear.matrix().groups * kGroup &&
              scales.size() == down.shape(0) && up.shape(1) == kPanel &&
              int(panels.shape(0)) == linear.matrix().panels && panels.shape(1) == 4,
          "the adapter does not fit the matrix");
  for (const LowRank::Panel& panel : std::span(adapter.panels, panels.shape(0))) {
    const auto fits = [&](int start, size_t size) { return start >= 0 && size_t(start) + panel.depth <= size; };
    require(panel.depth >= 0 && panel.depth % 2 == 0 && fits(panel.low, adapter.ranks) &&
                fits(panel.high, adapter.ranks) && fits(panel.first_step, up.shape(0)),
            "an adapter's panel is out of range");
  }
  linear.set_adapter(slot, adapter);
  [&](const auto&... array) { (plan.adapter_arrays[slot].emplace_back(array), ...); }(down, scales, up, panels);
}

void add_attention(OwningPlan& plan, const Owned<Buffer>& output, const Owned<Buffer>& input,
                   std::tuple<int, int, int> heads, const std::vector<std::pair<double, int>>& turns, int pool,
                   float scale, Reach reach, const std::optional<std::tuple<Vector, Vector, float>>& norms,
                   const std::optional<Vector>& bias,
                   const std::vector<std::vector<std::tuple<int, int, float, uint32_t, uint64_t>>>& waves) {
  const auto [query, kv, size] = heads;
  AttentionOptions options{.scale = scale, .reach = reach, .bias = span_of(bias)};
  if (norms) {
    const auto& [query_weight, key_weight, epsilon] = *norms;
    options.query_norm = plan.keep(query_weight, {}, size, epsilon, NormKind::rms);
    options.key_norm = plan.keep(key_weight, {}, size, epsilon, NormKind::rms);
  }
  for (const auto& of_head : waves) {
    auto& own = options.waves.emplace_back();
    for (const auto& [channel, axis, amplitude, phase, rate] : of_head) {
      own.push_back({channel, axis, amplitude, phase, rate});
    }
  }
  std::vector<Rotary::Channel> channels;
  for (const auto& [frequency, axis] : turns) channels.push_back({frequency, axis});
  plan.add_attention(plan.keep(output), plan.keep(input), {query, kv, size}, std::move(channels), pool, options);
}

std::vector<DrawnFields> run(OwningPlan& plan, std::vector<int32_t> token_ids, std::vector<int32_t> query_offsets,
                             std::vector<int32_t> context_lengths, decltype(Step::block_tables) block_tables,
                             const std::vector<DrawFields>& draws, std::vector<int32_t> adapters,
                             decltype(Step::trees) trees,
                             const std::optional<std::tuple<Ids, Array<const float, 2>>>& overlay,
                             const std::optional<Array<const int32_t, 2>>& shifts, std::vector<int32_t> source_lengths,
                             std::vector<int32_t> segments) {
  nb::gil_scoped_release unlocked;
  Step step;
  step.token_ids = std::move(token_ids);
  step.query_offsets = std::move(query_offsets);
  step.context_lengths = std::move(context_lengths);
  step.block_tables = std::move(block_tables);
  step.adapters = std::move(adapters);
  step.trees = std::move(trees);
  step.source_lengths = std::move(source_lengths);
  step.segments = std::move(segments);
  if (shifts) step.shifts = {shifts->data(), shifts->size()};
  if (overlay) {
    const auto& [rows, values] = *overlay;
    require(rows.size() == values.shape(0), "each row of an overlay needs values");
    step.overlay_rows = {rows.data(), rows.size()};
    step.overlay = values.data();
    step.overlay_width = values.shape(1);
  }
  for (const DrawFields& fields : draws) step.draws.push_back(to_draw(fields));
  std::vector<DrawnFields> results;
  for (Drawn& drawn : plan.run(std::move(step))) results.push_back(to_fields(std::move(drawn)));
  return results;
}

void bind_layouts(nb::module_& m) {
  m.attr("BUILD") = FLEETWING_BUILD;
  m.attr("PANEL") = kPanel;
  m.attr("GROUP") = kGroup;
  m.attr("TILE") = kTile;
  m.attr("RANK_STEP") = kRankStep;
  m.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  nb::enum_<Format>(m, "Format")
      .value("f32", Format::f32)
      .value("f16", Format::f16)
      .value("bf16", Format::bf16)
      .value("int8", Format::int8)
      .value("int4", Format::int4)
      .value("uint4", Format::uint4)
      .value("uint4_32", Format::uint4_32)
      .value("e4m3", Format::e4m3);
  nb::enum_<KVType>(m, "KVType").value("fp16", KVType::f16).value("int8", KVType::int8).value("int4", KVType::int4);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("quick_gelu", Activation::quick_gelu)
      .value("relu", Activation::relu);
  nb::enum_<NormKind>(m, "NormKind")
      .value("rms", NormKind::rms)
      .value("layer", NormKind::layer)
      .value("scale", NormKind::scale);
  nb::enum_<Reach>(m, "Reach")
      .value("causal", Reach::causal)
      .value("source", Reach::source)
      .value("all", Reach::all)
      .value("segment", Reach::segment);
  m.def("group_bytes", [](Format format) { return kGroupBytes[int(format)]; });
  m.def("tile_bytes", [](KVType type) { return kTileBytes[int(type)]; });
  nb::class_<Owned<Buffer>>(m, "Buffer").def("__init__", make_buffer, "rows"_a.noconvert(), "selected"_a, "fold"_a);
  nb::class_<Owned<Matrix>>(m, "Matrix")
      .def("__init__", make_matrix, "panels"_a, "format"_a, "input_scales"_a.none(), "input_order"_a = nb::none());
}

void bind_machine(nb::module_& m) {
  m.def("instruction_sets", instruction_sets);
  nb::class_<Machine>(m, "Machine")
      .def(nb::init<const std::string&, int>(), "instruction_set"_a, "threads"_a)
      .def("spin", &Machine::spin, Unlocked())
      .def(
          "stream", [](Machine& self, const Array<const uint8_t, 1>& data) { self.stream(data.data(), data.size()); },
          Unlocked())
      .def("pack", pack, "format"_a, "weights"_a, "input_scales"_a.none(), "panels"_a.noconvert())
      .def("draw", draw_one);
}

void bind_plan(nb::module_& m) {
  using Rows = const Owned<Buffer>&;
  using Weights = const Owned<Matrix>&;
  nb::class_<OwningPlan>(m, "Plan")
      .def(nb::init<Machine&, int>(), "machine"_a, "max_rows"_a, nb::keep_alive<1, 2>())
      .def("add_pool", &Plan::add_pool)
      .def("add_embed", [](OwningPlan& p, Rows output, Weights table, int width,
                           float scale) { p.add_embed(p.keep(output), p.keep(table), width, scale); })
      .def("add_overlay", [](OwningPlan& p, Rows output, Rows input, int start, int width,
                             bool adds) { p.add_overlay(p.keep(output), p.keep(input), start, width, adds); })
      .def(
          "add_norm",
          [](OwningPlan& p, Rows output, Rows input, Vector weight, std::optional<Vector> bias,
             const Owned<Buffer>* residual, int width, float epsilon, NormKind kind) {
            p.add_norm(p.keep(output), p.keep(input), p.keep(weight, bias, width, epsilon, kind), p.keep(residual));
          },
          "output"_a, "input"_a, "weight"_a, "bias"_a.none(), "residual"_a.none(), "width"_a, "epsilon"_a, "kind"_a)
      .def(
          "add_linear",
          [](OwningPlan& p, Rows output, Rows input, Weights matrix, std::optional<Vector> bias,
             const Owned<Buffer>* residual, bool gated, Activation activation) {
            p.add_linear(p.keep(output), p.keep(input), p.keep(matrix),
                         bias ? p.keep(*bias, matrix.view.panels * kPanel) : nullptr, p.keep(residual), gated,
                         activation);
          },
          "output"_a, "input"_a, "matrix"_a, "bias"_a.none(), "residual"_a.none(), "gated"_a, "activation"_a)
      .def("add_attention", add_attention, "output"_a, "input"_a, "heads"_a, "turns"_a, "pool"_a, "scale"_a, "reach"_a,
           "norms"_a.none(), "bias"_a.none(), "waves"_a = nb::tuple())
      .def("add_fold",
           [](OwningPlan& p, Rows output, Rows input, int width) { p.add_fold(p.keep(output), p.keep(input), width); })
      .def("add_join",
           [](OwningPlan& p, Rows output, Rows left, int left_width, Rows right, int right_width) {
             p.add_join(p.keep(output), p.keep(left), left_width, p.keep(right), right_width);
           })
      .def("add_select", [](OwningPlan& p, Rows output, Rows input) { p.add_select(p.keep(output), p.keep(input)); })
      .def("set_head", [](OwningPlan& p, Rows logits, Rows input, Weights matrix,
                          int vocab_size) { p.set_head(p.keep(logits), p.keep(input), p.keep(matrix), vocab_size); })
      .def("set_reduced_head",
           [](OwningPlan& p, Rows logits, Rows input, Weights matrix, Ids ids) {
             p.set_reduced_head(p.keep(logits), p.keep(input), p.keep(matrix), {int(ids.size()), p.keep(ids, 1)});
           })
      .def("add_low_rank", add_low_rank)
      .def("remove_adapter",
           [](OwningPlan& p, int slot) {
             p.remove_adapter(slot);
             p.adapter_arrays.erase(slot);
           })
      .def("block_bytes", &Plan::block_bytes)
      .def("scratch_bytes", &Plan::scratch_bytes)
      .def(
          "bind_pool",
          [](OwningPlan& p, int pool, Array<uint8_t, 2> blocks) {
            p.arrays.emplace_back(blocks);
            p.bind_pool(pool, blocks.data(), int(blocks.shape(0)), blocks.shape(1));
          },
          "pool"_a, "blocks"_a.noconvert())
      .def("move_slots", &Plan::move_slots, Unlocked())
      .def("run", run, "token_ids"_a, "query_offsets"_a, "context_lengths"_a, "block_tables"_a, "draws"_a, "adapters"_a,
           "trees"_a, "overlay"_a.none(), "shifts"_a.none(), "source_lengths"_a, "segments"_a)
      .def("start_timing", &Plan::start_timing)
      .def("stop_timing", &Plan::stop_timing);
}

}  // namespace

NB_MODULE(_native, m) {
  // An engine that is still open at exit holds these objects on purpose.
  nb::set_leak_warnings(false);
  bind_layouts(m);
  bind_machine(m);
  bind_plan(m);
}
