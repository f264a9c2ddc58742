// The Python face of the native code. Sizes are checked here, where arrays turn into pointers.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "plan.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace fleetwing;

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Vector = Array<const float, 1>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;
using DrawFields = std::tuple<int, double, int, double, double, int, int>;
using DrawnFields = std::tuple<int, float, std::vector<std::pair<int, float>>>;

// Each of these keeps the arrays that its pointers lead into.
struct OwnedBuffer : Buffer {
  Array<float, 2> array;
};

struct OwnedMatrix : Matrix {
  Array<const uint8_t, 3> array;
  std::optional<Vector> scales;
};

struct OwningPlan : Plan {
  using Plan::Plan;
  std::vector<nb::ndarray<nb::ro>> arrays;

  template <class Owner>
  const Owner& keep(const Owner& owner) {
    arrays.emplace_back(owner.array);
    if constexpr (requires { owner.scales; }) {
      if (owner.scales) arrays.emplace_back(*owner.scales);
    }
    return owner;
  }

  const float* keep_vector(const Vector& vector, size_t size) {
    require(vector.size() >= size, "a vector is too short");
    arrays.emplace_back(vector);
    return vector.data();
  }
};

const float* input_scales(Format format, const std::optional<Vector>& scales, size_t groups) {
  const bool integer = format == Format::int8 || format == Format::int4;
  require(integer ? scales && scales->size() == groups * kGroup : !scales, "wrong input scales for this format");
  return scales ? scales->data() : nullptr;
}

Draw to_draw(const DrawFields& fields) {
  return std::apply([](auto... field) { return Draw{field...}; }, fields);
}

DrawnFields to_fields(Drawn&& drawn) { return {drawn.token, drawn.logprob, std::move(drawn.top)}; }

void bind_data(nb::module_& m) {
  m.attr("BUILD") = FLEETWING_BUILD;
  m.attr("PANEL") = kPanel;
  m.attr("GROUP") = kGroup;
  m.attr("TILE") = kTile;
  m.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  nb::enum_<Format>(m, "Format")
      .value("f32", Format::f32)
      .value("f16", Format::f16)
      .value("bf16", Format::bf16)
      .value("int8", Format::int8)
      .value("int4", Format::int4);
  nb::enum_<KVType>(m, "KVType").value("fp16", KVType::f16).value("int8", KVType::int8).value("int4", KVType::int4);
  m.def("group_bytes", [](Format format) { return kGroupBytes[int(format)]; });
  m.def("tile_bytes", [](KVType type) { return kTileBytes[int(type)]; });

  nb::class_<OwnedBuffer>(m, "Buffer").def(
      "__init__",
      [](OwnedBuffer* self, Array<float, 2> rows, bool selected) {
        new (self) OwnedBuffer{{{rows.data(), rows.shape(1)}, int(rows.shape(0)), selected}, rows};
      },
      "rows"_a.noconvert(), "selected"_a);

  nb::class_<OwnedMatrix>(m, "Matrix").def(
      "__init__",
      [](OwnedMatrix* self, Array<const uint8_t, 3> data, Format format, std::optional<Vector> scales) {
        require(data.size() > 0 && data.shape(2) == kGroupBytes[int(format)], "wrong shape for this format");
        const float* factors = input_scales(format, scales, data.shape(1));
        new (self) OwnedMatrix{{data.data(), format, int(data.shape(0)), int(data.shape(1)), factors}, data, scales};
      },
      "panels"_a, "format"_a, "input_scales"_a.none());
}

void bind_machine(nb::module_& m) {
  m.def("instruction_sets", instruction_sets);
  nb::class_<Machine>(m, "Machine")
      .def(nb::init<const std::string&, int>(), "instruction_set"_a, "threads"_a)
      .def("spin", &Machine::spin, Unlocked())
      .def("stream", [](Machine& self, Array<const uint8_t, 1> data) { self.stream(data.data(), data.size()); }, Unlocked())
      .def(
          "pack",
          [](Machine& self, Format format, Array<const float, 2> weights, std::optional<Vector> scales,
             Array<uint8_t, 3> panels) {
            require(weights.shape(0) == panels.shape(0) * kPanel && weights.shape(1) == panels.shape(1) * kGroup &&
                        panels.shape(2) == kGroupBytes[int(format)],
                    "the weights do not fit the panels");
            const float* factors = input_scales(format, scales, panels.shape(1));
            nb::gil_scoped_release unlocked;
            self.pack(format, weights.data(), int(panels.shape(0)), int(panels.shape(1)), factors, panels.data());
          },
          "format"_a, "weights"_a, "input_scales"_a.none(), "panels"_a.noconvert())
      .def("draw", [](Machine& self, Vector logits, const DrawFields& fields) {
        const Draw draw = to_draw(fields);
        require(logits.size() > 0 && draw.token < int(logits.size()), "a draw's token is out of range");
        std::vector<float> padded(logits.data(), logits.data() + logits.size());
        padded.resize(padded.size() + kGroup);
        return to_fields(Sampler(self.kernels, int(logits.size())).draw(padded.data(), draw));
      });
}

std::vector<DrawnFields> run(OwningPlan& plan, std::vector<int32_t> token_ids, std::vector<int32_t> query_offsets,
                             std::vector<int32_t> context_lengths, decltype(Step::block_tables) block_tables,
                             const std::vector<DrawFields>& draws) {
  Step step{std::move(token_ids), std::move(query_offsets), std::move(context_lengths), std::move(block_tables), {}};
  for (const DrawFields& fields : draws) step.draws.push_back(to_draw(fields));
  std::vector<DrawnFields> results;
  for (Drawn& drawn : plan.run(step)) results.push_back(to_fields(std::move(drawn)));
  return results;
}

void bind_plan(nb::module_& m) {
  using Out = const OwnedBuffer&;
  using In = const OwnedBuffer&;
  nb::class_<OwningPlan>(m, "Plan")
      .def(nb::init<Machine&, int>(), "machine"_a, "max_rows"_a, nb::keep_alive<1, 2>())
      .def("add_pool", &Plan::add_pool)
      .def("add_embed", [](OwningPlan& p, Out output, const OwnedMatrix& table,
                           int width) { p.add_embed(p.keep(output), p.keep(table), width); })
      .def("add_norm",
           [](OwningPlan& p, Out output, In input, Vector weight, int width, float epsilon) {
             const float* factors = p.keep_vector(weight, ceil_div(width, kGroup) * kGroup);
             p.add_norm(p.keep(output), p.keep(input), factors, width, epsilon);
           })
      .def(
          "add_linear",
          [](OwningPlan& p, Out output, In input, const OwnedMatrix& matrix, std::optional<Vector> bias,
             const OwnedBuffer* residual, bool gated) {
            p.add_linear(p.keep(output), p.keep(input), p.keep(matrix),
                         bias ? p.keep_vector(*bias, matrix.panels * kPanel) : nullptr,
                         residual ? std::optional<Buffer>(p.keep(*residual)) : std::nullopt, gated);
          },
          "output"_a, "input"_a, "matrix"_a, "bias"_a.none(), "residual"_a.none(), "gated"_a)
      .def("add_attention",
           [](OwningPlan& p, Out output, In input, std::tuple<int, int, int> heads, std::vector<double> frequencies,
              int pool) {
             const auto [query, kv, size] = heads;
             p.add_attention(p.keep(output), p.keep(input), {query, kv, size}, std::move(frequencies), pool);
           })
      .def("add_select", [](OwningPlan& p, Out output, In input) { p.add_select(p.keep(output), p.keep(input)); })
      .def("set_head", [](OwningPlan& p, Out logits, In input, const OwnedMatrix& matrix,
                          int vocab_size) { p.set_head(p.keep(logits), p.keep(input), p.keep(matrix), vocab_size); })
      .def("block_bytes", &Plan::block_bytes)
      .def("scratch_bytes", &Plan::scratch_bytes)
      .def(
          "bind_pool",
          [](OwningPlan& p, int pool, Array<uint8_t, 2> blocks) {
            p.arrays.emplace_back(blocks);
            p.bind_pool(pool, blocks.data(), int(blocks.shape(0)), blocks.shape(1));
          },
          "pool"_a, "blocks"_a.noconvert())
      .def("run", run, Unlocked())
      .def("start_timing", &Plan::start_timing)
      .def("stop_timing", &Plan::stop_timing);
}

}  // namespace

NB_MODULE(_native, m) {
  // An engine that is still open at exit holds these objects on purpose.
  nb::set_leak_warnings(false);
  bind_data(m);
  bind_machine(m);
  bind_plan(m);
}
