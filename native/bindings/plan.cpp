// Binds `Plan`: its buffers, adapters and pools, and the call that runs a step.
#include "bindings/bindings.h"
#include "bindings/tuples.h"

namespace fleetwing::bindings {
namespace {

void make_buffer(Owned<Buffer>* self, Array<float, 2> rows, bool selected, int fold) {
  new (self) Owned<Buffer>{{{rows.data(), rows.shape(1)}, int(rows.shape(0)), selected, fold}, {}};
  self->arrays.emplace_back(rows);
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

}  // namespace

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

}  // namespace fleetwing::bindings
