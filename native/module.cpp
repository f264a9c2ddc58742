// The Python face of the native code, from which `make lint` generates the type stub.
//
// Arrays turn into pointers here, so this is where their shapes are checked and their owners kept alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "formats/kv_slots.h"
#include "ops/copies.h"
#include "ops/elementwise.h"
#include "ops/embed.h"
#include "ops/experts.h"
#include "ops/norm.h"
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
using Arrays = std::vector<nb::ndarray<nb::ro>>;

// A view, with the arrays that its pointers lead into.
template <class View>
struct Owned {
  View view;
  Arrays arrays;
};

using RowsArg = const Owned<Buffer>&;
using OptionalRowsArg = const Owned<Buffer>*;
using MatrixArg = const Owned<Matrix>&;
using StackArg = const std::vector<Owned<Matrix>>&;
using OptionalVector = std::optional<Vector>;

// A plan that keeps alive the arrays it reads. `keep` turns an argument from Python into the form that an op takes.
struct OwningPlan : Plan {
  using Plan::Plan;
  Arrays arrays;
  std::map<int, Arrays> adapter_arrays;

  template <class View>
  View keep(const Owned<View>& owned) {
    arrays.insert(arrays.end(), owned.arrays.begin(), owned.arrays.end());
    return owned.view;
  }

  std::vector<Matrix> keep(StackArg stack) {
    std::vector<Matrix> parts;
    for (MatrixArg part : stack) parts.push_back(keep(part));
    return parts;
  }

  std::optional<Buffer> keep(OptionalRowsArg buffer) { return buffer ? std::optional(keep(*buffer)) : std::nullopt; }

  template <class T>
  std::span<T> keep(const Array<T, 1>& vector) {
    arrays.emplace_back(vector);
    return {vector.data(), vector.size()};
  }

  std::span<const float> keep(const OptionalVector& vector) {
    return vector ? keep(*vector) : std::span<const float>();
  }

  template <class T>
    requires std::is_arithmetic_v<T> || std::is_enum_v<T>
  T keep(T setting) {
    return setting;
  }
};

// Binds `plan.name(...)`, which adds an op. `Arguments` stand for those of its constructor, after the context.
template <class Op, class... Arguments>
void def_op(nb::class_<OwningPlan>& plan, const char* name, const auto&... names) {
  plan.def(name, [](OwningPlan& self, Arguments... arguments) { self.add<Op>(self.keep(arguments)...); }, names...);
}

int groups_in(const WeightFormat& format, int columns) {
  require(columns > 0 && columns % format.column_multiple == 0, "columns must be whole groups");
  return columns / kGroup;
}

const float* input_scales(const WeightFormat& format, const OptionalVector& scales, size_t columns) {
  require(scales ? scales->size() == columns && (format.quantizer || format.stored_run) : !format.quantizer,
          "wrong input scales for this format");
  return scales ? scales->data() : nullptr;
}

// Python's named tuples, by position.
using EditFields = std::tuple<std::optional<Ids>, float, std::optional<Ids>, std::optional<Vector>, std::optional<Ids>>;
using RequestFields =
    std::tuple<int, double, int, double, double, int, int, double, int, bool, std::optional<EditFields>>;
using PatternFields = std::tuple<int, int, bool>;
using ResultFields = std::tuple<int, float, decltype(SampleResult::top), decltype(SampleResult::candidates)>;

template <class T>
std::span<T> span_of(const std::optional<Array<T, 1>>& array) {
  return array ? std::span(array->data(), array->size()) : std::span<T>();
}

LogitEdits to_edits(const EditFields& fields) {
  const auto& [repeated, penalty, offset_ids, offsets, allowed] = fields;
  require(span_of(offset_ids).size() == span_of(offsets).size(), "each offset needs an id");
  return {span_of(repeated), penalty, span_of(offset_ids), span_of(offsets),
          allowed ? std::optional(span_of(allowed)) : std::nullopt};
}

SampleRequest to_request(const RequestFields& fields) {
  const auto& [row, temperature, top_k, top_p, uniform, token, logprobs, min_p, candidates, in_prompt, edits] = fields;
  SampleRequest request{row, temperature, top_k, top_p, uniform, token, logprobs, min_p, candidates, in_prompt};
  if (edits) request.edits = to_edits(*edits);
  return request;
}

ReadPattern to_pattern(PatternFields fields) {
  const auto [places, lead, non_temporal] = fields;
  require(places > 0 && lead >= 0, "a read pattern is out of range");
  return {places, lead, non_temporal};
}

ResultFields to_fields(SampleResult&& result) {
  return {result.token, result.logprob, std::move(result.top), std::move(result.candidates)};
}

void make_buffer(Owned<Buffer>* self, Array<float, 2> rows, bool selected, int fold) {
  new (self) Owned<Buffer>{{{rows.data(), rows.shape(1)}, int(rows.shape(0)), selected, fold}, {}};
  self->arrays.emplace_back(rows);
}

void make_matrix(Owned<Matrix>* self, const WeightFormat& format, int columns, Array<const uint8_t, 2> panels,
                 OptionalVector scales, std::optional<Ids> order) {
  const int groups = groups_in(format, columns);
  require(panels.size() > 0 && panels.shape(1) == format.panel_bytes(groups), "wrong shape for this format");
  require(!order || (format.takes_input_order && int(order->size()) == columns), "wrong input order for this format");
  for (int channel : span_of(order)) require(channel >= 0 && channel < columns, "an input channel is out of range");
  const Matrix matrix{
      panels.data(),        &format, int(panels.shape(0)), groups, input_scales(format, scales, columns),
      span_of(order).data()};
  new (self) Owned<Matrix>{matrix, {}};
  self->arrays.emplace_back(panels);
  if (scales) self->arrays.emplace_back(*scales);
  if (order) self->arrays.emplace_back(*order);
}

void copy_rows(MatrixArg owned, Ids rows, Array<uint8_t, 2> target) {
  const Matrix& matrix = owned.view;
  const size_t bytes = matrix.format->panel_bytes(matrix.groups);
  require(rows.size() == target.shape(0) * kPanel && target.shape(1) == bytes, "the rows do not fit the panels");
  for (size_t index = 0; index < rows.size(); ++index) {
    const int row = rows(index);
    require(row >= 0 && row < matrix.panels * kPanel, "a row is out of range");
    matrix.format->copy_row(matrix.data + row / kPanel * bytes, row % kPanel, target.data() + index / kPanel * bytes,
                            index % kPanel, matrix.groups);
  }
}

const Quantizer& quantizer_of(const WeightFormat& format) {
  require(format.quantizer, "the format is not rotated");
  return *format.quantizer;
}

std::vector<int> levels_of(const WeightFormat& format) {
  const Quantizer& quantizer = quantizer_of(format);
  std::vector<int> levels;
  for (int code = 0; code < quantizer.code_count; ++code) levels.push_back(quantizer.level_of(code));
  return levels;
}

void rotate(const WeightFormat& format, Array<float, 2> rows) {
  const int groups = groups_in(format, int(rows.shape(1)));
  for (size_t row = 0; row < rows.shape(0); ++row) quantizer_of(format).rotate(&rows(row, 0), groups);
}

void read_codes(const WeightFormat& format, Array<const uint8_t, 2> panels, Array<uint8_t, 2> codes,
                Array<float, 1> scales) {
  const int groups = groups_in(format, int(codes.shape(1)));
  require(panels.shape(1) == format.panel_bytes(groups) && codes.shape(0) == panels.shape(0) * kPanel &&
              scales.size() == codes.shape(0),
          "the codes do not fit the panels");
  for (size_t row = 0; row < scales.size(); ++row) {
    scales(row) = quantizer_of(format).read_codes(&panels(row / kPanel, 0), groups, row % kPanel, &codes(row, 0));
  }
}

bool pack(CPUContext& cpu, const WeightFormat& format, int columns, Array<const uint8_t, 2> rows, OptionalVector scales,
          Array<uint8_t, 2> panels) {
  const int groups = groups_in(format, columns);
  require(rows.shape(0) == panels.shape(0) * kPanel && rows.shape(1) == format.source_row_bytes(groups) &&
              panels.shape(1) == format.panel_bytes(groups),
          "the weights do not fit the panels");
  const float* factors = input_scales(format, scales, columns);
  nb::gil_scoped_release unlocked;
  return cpu.pack(format, rows.data(), int(panels.shape(0)), groups, factors, panels.data());
}

void copy_slots(KVType type, Array<const uint8_t, 1> source, Array<uint8_t, 1> target, int count) {
  const size_t pair_bytes = 2 * kTileBytes[int(type)];
  require(source.size() == target.size() && source.size() % pair_bytes == 0, "the blocks do not match");
  require(count >= 0 && count <= kTile, "a block does not have so many slots");
  copy_first_slots(type, source.size() / pair_bytes, source.data(), target.data(), count);
}

ResultFields sample_row(CPUContext& cpu, Vector logits, const RequestFields& fields) {
  const SampleRequest request = to_request(fields);
  require(logits.size() > 0 && request.token < int(logits.size()), "a sample's token is out of range");
  std::vector<float> padded(logits.data(), logits.data() + logits.size());
  padded.resize(padded.size() + kGroup);
  return to_fields(Sampler(cpu.kernels, {int(logits.size())}).sample(padded.data(), request));
}

void add_low_rank(OwningPlan& plan, int slot, int index, Array<const uint16_t, 2> down, Vector scales,
                  Array<const uint16_t, 2> up, Array<const int32_t, 2> panels) {
  Linear& linear = plan.linear(index);
  const LowRank adapter{int(down.shape(0)), down.data(), scales.data(), up.data(),
                        reinterpret_cast<const LowRank::Panel*>(panels.data())};
  require(adapter.ranks % kRankStep == 0 && int(down.shape(1)) == linear.groups() * kGroup &&
              scales.size() == down.shape(0) && up.shape(1) == kPanel && int(panels.shape(0)) == linear.panels() &&
              panels.shape(1) == 4,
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

void add_attention(OwningPlan& plan, RowsArg output, RowsArg input, std::tuple<int, int, int> heads, int pool,
                   AttentionOptions options,
                   const std::vector<std::vector<std::tuple<int, int, float, uint32_t, uint64_t>>>& waves) {
  const auto [query, kv, size] = heads;
  for (const auto& of_head : waves) {
    auto& own = options.waves.emplace_back();
    for (const auto& [channel, axis, amplitude, phase, rate] : of_head) {
      own.push_back({channel, axis, amplitude, phase, rate});
    }
  }
  plan.add<Attention>(plan.keep(output), plan.keep(input), Heads{query, kv, size}, plan.pool(pool), options);
}

template <class T>
void read_field(nb::handle step, const char* name, T& value) {
  if (!nb::try_cast(step.attr(name), value))
    throw nb::type_error(("a step has the wrong type of " + std::string(name)).c_str());
}

// Reads Python's `Step` by the names of its fields, and runs it without the GIL.
std::vector<ResultFields> run(OwningPlan& plan, nb::handle given) {
  Step step;
  read_field(given, "token_ids", step.token_ids);
  read_field(given, "query_offsets", step.query_offsets);
  read_field(given, "context_lengths", step.context_lengths);
  read_field(given, "block_tables", step.block_tables);
  read_field(given, "adapters", step.adapters);
  read_field(given, "trees", step.trees);
  read_field(given, "source_lengths", step.source_lengths);
  read_field(given, "segments", step.segments);
  read_field(given, "lookahead", step.lookahead);
  read_field(given, "token_types", step.token_types);
  read_field(given, "snapshots", step.snapshots);
  // These own the arrays that the step points into.
  std::vector<RequestFields> samples;
  std::optional<std::tuple<Ids, Array<const float, 2>>> overlay;
  std::optional<Array<const int32_t, 2>> shifts;
  read_field(given, "samples", samples);
  read_field(given, "overlay", overlay);
  read_field(given, "shifts", shifts);

  nb::gil_scoped_release unlocked;
  if (shifts) step.shifts = {shifts->data(), shifts->size()};
  if (overlay) {
    const auto& [rows, values] = *overlay;
    require(rows.size() == values.shape(0), "each row of an overlay needs values");
    step.overlay_rows = {rows.data(), rows.size()};
    step.overlay = values.data();
    step.overlay_width = values.shape(1);
  }
  for (const RequestFields& fields : samples) step.samples.push_back(to_request(fields));
  std::vector<ResultFields> results;
  for (SampleResult& result : plan.run(std::move(step))) results.push_back(to_fields(std::move(result)));
  return results;
}

void bind_constants(nb::module_& m) {
  m.attr("BUILD") = FLEETWING_BUILD;
  m.attr("PANEL") = kPanel;
  m.attr("GROUP") = kGroup;
  m.attr("TILE") = kTile;
  m.attr("RANK_STEP") = kRankStep;
  m.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  nb::enum_<KVType>(m, "KVType")
      .value("fp16", KVType::f16)
      .value("int16", KVType::int16)
      .value("int8", KVType::int8)
      .value("int4", KVType::int4)
      .value("fp8", KVType::fp8);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("quick_gelu", Activation::quick_gelu)
      .value("relu", Activation::relu)
      .value("relu2", Activation::relu2)
      .value("sigmoid", Activation::sigmoid);
  nb::enum_<NormKind>(m, "NormKind")
      .value("rms", NormKind::rms)
      .value("layer", NormKind::layer)
      .value("scale", NormKind::scale);
  nb::enum_<MaskKind>(m, "MaskKind")
      .value("causal", MaskKind::causal)
      .value("cross", MaskKind::cross)
      .value("all", MaskKind::all)
      .value("segment", MaskKind::segment);
}

void bind_formats(nb::module_& m) {
  nb::class_<WeightFormat>(m, "WeightFormat",
                           "An entry of the table of weight formats; see native/formats/weight_format.h.")
      .def_ro("name", &WeightFormat::name)
      .def_ro("holds", &WeightFormat::holds)
      .def_ro("stored_run", &WeightFormat::stored_run)
      .def_ro("column_multiple", &WeightFormat::column_multiple)
      .def_prop_ro("is_rotated", [](const WeightFormat& self) { return self.quantizer != nullptr; })
      .def_prop_ro("levels", levels_of, "The level that each code of a rotated format stands for.")
      .def("rotate", rotate, "rows"_a.noconvert())
      .def("read_codes", read_codes, "panels"_a, "codes"_a.noconvert(), "scales"_a.noconvert(), Unlocked())
      .def_ro("takes_input_order", &WeightFormat::takes_input_order)
      .def_prop_ro("cheap_rows", [](const WeightFormat& self) { return self.product.cheap_rows; })
      .def_prop_ro("can_be_table", [](const WeightFormat& self) { return self.unpack_row != nullptr; })
      .def(
          "panel_bytes",
          [](const WeightFormat& self, int columns) { return self.panel_bytes(groups_in(self, columns)); }, "columns"_a)
      .def("__repr__", [](const WeightFormat& self) { return std::string("<WeightFormat ") + self.name + ">"; });
  m.def(
      "weight_formats",
      [](const std::string& instruction_set) {
        std::map<std::string, const WeightFormat*> table;
        for (const WeightFormat& format : weight_formats(kernels_for(instruction_set))) table[format.name] = &format;
        return table;
      },
      "instruction_set"_a, nb::rv_policy::reference);
  nb::class_<Owned<Matrix>>(m, "Matrix", "A view of packed weights.")
      .def("__init__", make_matrix, "format"_a, "columns"_a, "panels"_a, "input_scales"_a.none(),
           "input_order"_a = nb::none())
      .def("copy_rows", copy_rows, "rows"_a, "panels"_a.noconvert());
  m.def("tile_bytes", [](KVType type) { return kTileBytes[int(type)]; });
  m.def("copy_slots", copy_slots, "type"_a, "source"_a, "target"_a.noconvert(), "count"_a);
}

void bind_context(nb::module_& m) {
  m.def("instruction_sets", instruction_sets);
  m.def(
      "fastest_kv_type", [](const std::string& name) { return kernels_for(name).fastest_kv_type; },
      "instruction_set"_a);
  nb::class_<CPUContext>(m, "CPUContext", "The kernels of one instruction set, and the threads that run them.",
                         nb::is_weak_referenceable())
      .def(nb::init<const std::string&, int>(), "instruction_set"_a, "threads"_a)
      .def(
          "spin_product",
          [](CPUContext& self, const WeightFormat& format, int rounds) {
            self.check(format);
            return self.spin(format.product.spin, rounds);
          },
          Unlocked())
      .def(
          "spin_attention",
          [](CPUContext& self, KVType type, int rounds) {
            return self.spin(self.kernels.attention[int(type)].spin, rounds);
          },
          Unlocked())
      .def(
          "stream",
          [](CPUContext& self, const Array<const uint8_t, 1>& data, PatternFields pattern) {
            self.stream(data.data(), data.size(), to_pattern(pattern));
          },
          "data"_a, "pattern"_a, Unlocked())
      .def("pack", pack, "format"_a, "columns"_a, "rows"_a, "input_scales"_a.none(), "panels"_a.noconvert())
      .def("sample", sample_row);
}

void bind_ops(nb::class_<OwningPlan>& plan) {
  def_op<Embed, RowsArg, MatrixArg, int, float>(plan, "add_embed", "output"_a, "table"_a, "width"_a, "scale"_a);
  def_op<AddEmbedding, RowsArg, RowsArg, Vector, int, int, bool>(plan, "add_add_embedding", "output"_a, "input"_a,
                                                                 "table"_a, "rows"_a, "width"_a, "by_position"_a);
  def_op<Overlay, RowsArg, RowsArg, int, int, bool>(plan, "add_overlay", "output"_a, "input"_a, "start"_a, "width"_a,
                                                    "adds"_a);
  def_op<Norm, RowsArg, RowsArg, Vector, OptionalVector, OptionalRowsArg, int, float, NormKind>(
      plan, "add_norm", "output"_a, "input"_a, "weight"_a, "bias"_a.none(), "residual"_a.none(), "width"_a, "epsilon"_a,
      "kind"_a);
  def_op<Linear, RowsArg, RowsArg, StackArg, OptionalVector, OptionalRowsArg, bool, Activation>(
      plan, "add_linear", "output"_a, "input"_a, "parts"_a, "bias"_a.none(), "residual"_a.none(), "gated"_a,
      "activation"_a);
  def_op<Fold, RowsArg, RowsArg, int>(plan, "add_fold", "output"_a, "input"_a, "width"_a);
  def_op<Join, RowsArg, RowsArg, int, RowsArg, int>(plan, "add_join", "output"_a, "left"_a, "left_width"_a, "right"_a,
                                                    "right_width"_a);
  def_op<SelectRows, RowsArg, RowsArg>(plan, "add_select_rows", "output"_a, "input"_a);
  def_op<Slice, RowsArg, RowsArg, int, int>(plan, "add_slice", "output"_a, "input"_a, "start"_a, "width"_a);
  def_op<Gate, RowsArg, RowsArg, RowsArg, int, bool, Activation>(plan, "add_gate", "output"_a, "input"_a, "gates"_a,
                                                                 "width"_a, "one_gate"_a, "activation"_a);
  def_op<GatedNorm, RowsArg, RowsArg, RowsArg, int, Vector, int, int, float, bool>(
      plan, "add_gated_norm", "output"_a, "input"_a, "gates"_a, "start"_a, "weight"_a, "width"_a, "group"_a,
      "epsilon"_a, "gates_first"_a);
  def_op<ShortConv, RowsArg, RowsArg, int, int, Vector, OptionalVector, int, Activation, bool>(
      plan, "add_short_conv", "output"_a, "input"_a, "start"_a, "width"_a, "weight"_a, "bias"_a.none(), "taps"_a,
      "activation"_a, "gated"_a);
  def_op<Recurrence, RowsArg, RowsArg, RowsArg, int, int, int, int, int, bool, Vector, Vector, OptionalVector, float,
         float>(plan, "add_recurrence", "output"_a, "input"_a, "gates"_a, "start"_a, "value_heads"_a, "key_heads"_a,
                "key_size"_a, "value_size"_a, "tiled"_a, "rates"_a, "step_bias"_a, "skip"_a.none(), "least_step"_a,
                "most_step"_a);
  def_op<Clamp, RowsArg, RowsArg, int, float, float>(plan, "add_clamp", "output"_a, "input"_a, "width"_a, "low"_a,
                                                     "high"_a);
  def_op<Experts, RowsArg, RowsArg, RowsArg, OptionalRowsArg, MatrixArg, OptionalVector, MatrixArg, OptionalVector, int,
         int, bool, OptionalVector, Activation, float, bool, bool, OptionalVector>(
      plan, "add_experts", "output"_a, "input"_a, "scores"_a, "residual"_a.none(), "up"_a, "up_bias"_a.none(), "down"_a,
      "down_bias"_a.none(), "count"_a, "chosen"_a, "renormalizes"_a, "gains"_a.none(), "activation"_a, "limit"_a,
      "gated"_a, "sigmoid"_a, "choice_bias"_a.none());
  plan.def("add_attention", add_attention, "output"_a, "input"_a, "heads"_a, "pool"_a, "options"_a,
           "waves"_a = nb::tuple());
}

void bind_attention_options(nb::module_& m) {
  nb::class_<AttentionOptions>(m, "AttentionOptions", "The settings of one attention op.")
      .def(nb::init())
      .def_rw("scale", &AttentionOptions::scale)
      .def_rw("mask", &AttentionOptions::mask)
      .def_rw("looks_ahead", &AttentionOptions::looks_ahead)
      .def_rw("radius", &AttentionOptions::radius)
      .def_rw("slots", &AttentionOptions::slots)
      .def_rw("stores", &AttentionOptions::stores)
      .def_rw("keys_are_values", &AttentionOptions::keys_are_values)
      .def_rw("rotary", &AttentionOptions::rotary)
      .def_rw("rotary_gain", &AttentionOptions::rotary_gain)
      .def_rw("growth_rate", &AttentionOptions::growth_rate)
      .def_rw("growth_period", &AttentionOptions::growth_period)
      .def_rw("query_norm", &AttentionOptions::query_norm)
      .def_rw("key_norm", &AttentionOptions::key_norm)
      .def_rw("value_norm", &AttentionOptions::value_norm)
      .def_rw("epsilon", &AttentionOptions::epsilon)
      .def_rw("bias", &AttentionOptions::bias)
      .def_rw("sink_logits", &AttentionOptions::sink_logits);
}

void bind_plan(nb::module_& m) {
  nb::class_<Owned<Buffer>>(m, "Buffer", "A view of activations.")
      .def("__init__", make_buffer, "rows"_a.noconvert(), "selected"_a, "fold"_a);
  nb::class_<OwningPlan> plan(m, "Plan", "A Program bound to memory, which is replayed for each step.");
  bind_ops(plan);
  plan.def(nb::init<CPUContext&, int>(), "context"_a, "max_rows"_a, nb::keep_alive<1, 2>())
      .def("add_pool", &Plan::add_pool)
      .def("set_head",
           [](OwningPlan& p, RowsArg logits, RowsArg input, MatrixArg matrix, int vocab_size, float soft_cap) {
             p.set_head(p.keep(logits), p.keep(input), p.keep(matrix), vocab_size, soft_cap);
           })
      .def("set_reduced_head",
           [](OwningPlan& p, RowsArg logits, RowsArg input, MatrixArg matrix, Ids ids, float soft_cap) {
             p.set_reduced_head(p.keep(logits), p.keep(input), p.keep(matrix), {int(ids.size()), p.keep(ids).data()},
                                soft_cap);
           })
      .def("set_read_pattern", [](OwningPlan& p, PatternFields fields) { p.set_read_pattern(to_pattern(fields)); })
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
      .def("replay", &Plan::replay, "block"_a, "path"_a, Unlocked())
      .def("run", run, "step"_a)
      .def_prop_ro("waited_seconds", &Plan::waited_seconds)
      .def("start_timing", &Plan::start_timing)
      .def("stop_timing", &Plan::stop_timing);
}

}  // namespace

NB_MODULE(_native, m) {
  // An engine that is still open at exit holds these objects on purpose.
  nb::set_leak_warnings(false);
  bind_constants(m);
  bind_formats(m);
  bind_context(m);
  bind_attention_options(m);
  bind_plan(m);
}
