// Binds the CPU's context: its instruction sets, and the work that it does outside a plan.
#include "bindings/bindings.h"
#include "bindings/tuples.h"

namespace fleetwing::bindings {
namespace {

ResultFields sample_row(CPUContext& cpu, Vector logits, const RequestFields& fields) {
  const SampleRequest request = to_request(fields);
  require(logits.size() > 0 && request.token < int(logits.size()), "a sample's token is out of range");
  std::vector<float> padded(logits.data(), logits.data() + logits.size());
  padded.resize(padded.size() + kGroup);
  return to_fields(Sampler(cpu.kernels, {int(logits.size())}).sample(padded.data(), request));
}

}  // namespace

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

}  // namespace fleetwing::bindings
