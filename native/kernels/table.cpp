// Builds the kernels of one instruction set. FLEETWING_ISA names the set, and FLEETWING_ISA_HEADER its header.
//
// The kernels are written once, over the compiler's vector types. This file is compiled once for each set, with that
// set's flags, and includes them all in the set's own namespace. isa/dispatch.cpp picks one table at run time.
#include <array>
#include <initializer_list>
#include <type_traits>
#include <utility>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(FLEETWING_EMULATED)
#include "emulated_intrinsics.h"
#elif defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace fleetwing::FLEETWING_ISA {
namespace {  // nothing built with this set's flags may be shared with the rest of the program

// clang-format off
#include FLEETWING_ISA_HEADER
#include "math.h"
#include "tile.h"
#include "low_rank.h"
#include "epilogue.h"
#include "linear.h"
#include "ceilings.h"
#include "attention.h"
#include "float_attention.h"
#include "integer_attention.h"
#include "rowwise.h"
#include "recurrent.h"
#include "logits.h"
#include "formats/table.h"
// clang-format on

}  // namespace

extern constexpr Kernels kKernels = {
    .weight_formats = kWeightFormats.data(),
    .weight_format_count = kWeightFormats.size(),
    .attention = {kAttention<FloatTiles<HalfStorage>>, kAttention<Int16Tiles>,
                  kAttention<std::conditional_t<kPairsBeatFloats, Int8Tiles, FloatTiles<Int8Storage>>>,
                  kAttention<FloatTiles<RotatedStorage<KVType::int4, IntegerCodes<4>>>>,
                  kAttention<FloatTiles<RotatedStorage<KVType::fp8, E4M3Codes>>>},
    .attention_rows = kFloatTileRows,
    .fastest_kv_type = kPairsBeatFloats ? KVType::int16 : KVType::f16,
    .norm = norm,
    .gated_norm = gated_norm,
    .convolve = convolve,
    .scan_delta_net = scan<true>,
    .scan_mamba2 = scan<false>,
    .gate = gate_row,
    .mix = mix_rows,
    .reduce = reduce,
    .reduce_rows = kReduceRows,
    .group_maxima = group_maxima,
    .exp_sums = exp_sums,
    .sums_from = sums_from,
    .totals_from = totals_from,
    .within = within,
    .mask = mask,
    .stream = stream,
};

}  // namespace fleetwing::FLEETWING_ISA
