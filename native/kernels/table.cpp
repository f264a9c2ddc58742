// Compiled once for each instruction set, with FLEETWING_ISA naming it and FLEETWING_SIMD its header.
#include <initializer_list>
#include <utility>

#include "../kernels.h"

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
#include FLEETWING_SIMD
#include "math.h"
#include "tile.h"
#include "low_rank.h"
#include "linear.h"
#include "packing.h"
#include "stored.h"
#include "attention.h"
#include "rowwise.h"
#include "logits.h"
#include "ceilings.h"
// clang-format on

template <class Product, class Packing>
constexpr LinearKernels linear(double (*spin)(int)) {
  return {Product::kTileRows,
          sizeof(typename Product::Input),
          prepare_tile<Product>,
          multiply_panel<Product>,
          Packing::unpack_row,
          Packing::pack,
          spin};
}

template <Format F, class Columns>
constexpr LinearKernels kFloatLinear = linear<FloatProduct<F, Columns>, FloatPacking<F, Columns>>(spin_floats);

template <Format F, int Bits>
constexpr LinearKernels kIntegerLinear = linear<IntegerProduct<F, Bits>, IntegerPacking<F, Bits>>(spin_integers<Bits>);

struct NoPacking {
  static constexpr std::nullptr_t unpack_row = nullptr, pack = nullptr;
};

template <Format F, int Run>
constexpr LinearKernels kTwoDigitLinear = linear<TwoDigitProduct<F, Run>, NoPacking>(spin_two_digits);

template <class Tiles>
constexpr AttentionKernels kAttention = {store_position<Tiles>, prepare_query<Tiles>, attend<Tiles>, merge,
                                         finish<Tiles>};

}  // namespace

extern constexpr Kernels kKernels = {
    .linear = {kFloatLinear<Format::f32, F32Columns>, kFloatLinear<Format::f16, F16Columns>,
               kFloatLinear<Format::bf16, BF16Columns>, kIntegerLinear<Format::int8, 8>,
               kIntegerLinear<Format::int4, 4>, kTwoDigitLinear<Format::uint4, 64>,
               kTwoDigitLinear<Format::uint4_32, 32>, linear<E4M3Product, NoPacking>(spin_floats)},
    .attention = {kAttention<HalfTiles>, kAttention<IntegerTiles<KVType::int8, 8>>,
                  kAttention<IntegerTiles<KVType::int4, 4>>},
    .attention_rows = kFloatTileRows,
    .norm = norm,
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
