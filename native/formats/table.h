// The table of weight formats. It is built once for each instruction set, inside that set's namespace.
//
// To add a format, write its layout, packing and product in a header here, and give it an entry. A format that holds
// a checkpoint's type is then used wherever it is the smallest that fits. One that rounds the weights also needs a
// recipe in quantization.py.
//
// An instruction set may replace any entry, layout and all, since each set packs weights of its own. It lists the
// replacements as `kOverrides`, in the header that its FLEETWING_OVERRIDES names.
#pragma once

// clang-format off
#include "layout.h"
#include "floats.h"
#include "levels.h"
#include "kernels/integer_linear.h"
#include "rotated.h"
#include "stored.h"
#include "kernels/run_linear.h"
#include "gguf_types.h"
#include "gguf.h"
#include "stored_runs.h"
// clang-format on

#ifdef FLEETWING_OVERRIDES
#include FLEETWING_OVERRIDES
#endif

constexpr auto kWeightFormats = [] {
  constexpr auto kRotated = rotated_formats<DotUnit>();
  std::array table{
      float_format<F32Columns>("f32", "F32"),
      float_format<F16Columns>("f16", "F16"),
      float_format<BF16Columns>("bf16", "BF16"),
      kRotated[0],
      kRotated[1],
      kRotated[2],
      uint4_format<64>("uint4"),
      uint4_format<32>("uint4_32"),
      e4m3_format<64>("e4m3"),
      e4m3_format<32>("e4m3_32"),
      stored_run_format<Sint8>("sint8"),
      stored_run_format<NVFP4>("nvfp4"),
      gguf_format<Q8_0>("Q8_0"),
      gguf_format<PlainType<4, false>>("Q4_0"),
      gguf_format<PlainType<4, true>>("Q4_1"),
      gguf_format<PlainType<5, false>>("Q5_0"),
      gguf_format<PlainType<5, true>>("Q5_1"),
      gguf_format<Q2_K>("Q2_K"),
      gguf_format<Q3_K>("Q3_K"),
      gguf_format<KType<4>>("Q4_K"),
      gguf_format<KType<5>>("Q5_K"),
      gguf_format<Q6_K>("Q6_K"),
      gguf_format<IQ4_NL>("IQ4_NL"),
      gguf_format<IQ4_XS>("IQ4_XS"),
      gguf_format<MXFP4>("MXFP4"),
  };
#ifdef FLEETWING_OVERRIDES
  for (const WeightFormat& own : kOverrides) {
    size_t index = 0;
    while (__builtin_strcmp(table.at(index).name, own.name)) ++index;
    table[index] = own;
  }
#endif
  return table;
}();
