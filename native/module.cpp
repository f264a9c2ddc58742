// The Python module and its constants. The rest is in bindings/. `make lint` generates the type stub from it.
#include "bindings/bindings.h"
#include "ops/norm.h"

using namespace fleetwing;
using namespace fleetwing::bindings;

namespace {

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
