// Binds the ops. Each is a method of `Plan` that appends the op to it.
#include "bindings/bindings.h"
#include "ops/copies.h"
#include "ops/elementwise.h"
#include "ops/embed.h"
#include "ops/experts.h"
#include "ops/norm.h"

namespace fleetwing::bindings {
namespace {

// Binds `plan.name(...)`, which adds an op. `Arguments` stand for those of its constructor, after the context.
template <class Op, class... Arguments>
void def_op(nb::class_<OwningPlan>& plan, const char* name, const auto&... names) {
  plan.def(name, [](OwningPlan& self, Arguments... arguments) { self.add<Op>(self.keep(arguments)...); }, names...);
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

}  // namespace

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

}  // namespace fleetwing::bindings
