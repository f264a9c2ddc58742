// The table of kernels that each instruction set provides, and the types of their arguments.
//
// Kernels are compiled once for each instruction set. Keep functions out of this header and those that it
// includes: the linker would keep one copy of each, perhaps one with instructions that the CPU lacks.
#pragma once

#include "formats/kv_tiles.h"
#include "formats/weight_format.h"

namespace fleetwing {

constexpr int kMaxHeadSize = 512;
constexpr int kAxes = 3;  // of a position

// One channel of a rotated key bias, which integer tiles leave out; see backends/key_bias.py.
struct Wave {
  int channel, axis;
  float amplitude;
  uint32_t phase;
  uint64_t rate;
};

// The waves of one KV head.
struct Waves {
  const Wave* data;
  int count;
};

// Attention is reduced over spans that start at multiples of this, whoever computes them.
constexpr int kSpan = 256, kSpanBlocks = kSpan / kTile;

// Rows of activations. The stride is a multiple of kGroup, and columns past the width stay zero.
struct Rows {
  float* data;
  size_t stride;
};

// One adapter's change to one matrix, in fp16. The ranks of stacked layers are stacked too.
constexpr int kRankStep = 4;
struct LowRank {
  // One panel's part. It adds `depth` ranks, from `low` on to its low half and from `high` on to its high half.
  struct Panel {
    int32_t low, high, depth, first_step;
  };

  int ranks;             // a multiple of kRankStep
  const uint16_t* down;  // [rank][input channel], padded to whole groups
  const float* scales;   // for each rank; they keep both factors in fp16's best range
  const uint16_t* up;    // [step][kPanel]
  const Panel* panels;
};

enum class Activation { none, silu, gelu, gelu_tanh, quick_gelu, relu, relu2, sigmoid };

// The last stage of a matrix product: what is done with each finished sum.
struct Epilogue {
  Rows output;
  Rows residual;                             // data may be null
  const float* bias;                         // in panel order; may be null
  bool gated;                                // a panel is 16 gates then 16 ups, and gives 16 outputs
  Activation activation = Activation::none;  // of the gates, if there are any
  const LowRank* const* adapters = nullptr;  // for each row, perhaps null
  Rows reduced = {};                         // each adapted row's input, reduced to the ranks
  int first_panel = 0;                       // of the outputs, where the matrix is a later part of a stack
  float limit = 0;                           // of gates and ups, as `Experts` in ir/ops.py says; 0 is none
  float soft_cap = 0;                        // of logits; 0 is none
};

// One KV head in some consecutive blocks of one span.
struct SpanBlocks {
  const uint8_t* tiles[kSpanBlocks];
  int first, count;  // `first` counts blocks from the start of the sequence
};

// The relative position bias of one query: `middle[key's position - position]`, as powers of two. The table runs on
// past the radius for a whole tile each way.
struct ScoreBias {
  const float* middle;  // null if there is none
  int radius, position;
};

// One row's softmax so far: the top score, then sums of weights and weighted values relative to it.
// A weight of 0 marks one that has seen nothing. Only as many values as the head has need exist.
struct Partial {
  float top;
  float weight;
  float padding[14];
  float values[kMaxHeadSize];
};

// One query head of one token.
struct QueryRow {
  const float* query;  // as `prepare_query` left it
  Partial* total;      // into which the span is merged
  int begin, end;      // It sees begin <= position < end, perhaps nothing of this span.
  ScoreBias bias;
};

// The arguments of attention for some queries of one KV head, against positions within one span.
struct SpanArguments {
  const SpanBlocks* blocks;  // those that any row sees
  const SpanBlocks* next;    // likely to be read after these
  int chunks;                // tiles across a head
  const QueryRow* rows;
  int row_count;
  Waves waves;
  const int32_t (*shifts)[kSpan];  // [axis][position from the start of the first block]; may be null
  bool non_temporal;               // as in `ReadPattern`
};

// The attention kernels for one KV type.
struct AttentionKernels {
  // `cos_sin` holds the cosines, then the sines, of the position.
  void (*store)(uint8_t* tiles, int slot, const float* key, const float* value, const float* cos_sin, int size,
                Waves waves, int position, const int32_t* shifts);
  // The output has kTile floats for each chunk of the head, and for every kTile waves.
  void (*prepare_query)(const float* query, const float* cos_sin, int size, float scale, Waves waves, float* output);
  void (*attend)(const SpanArguments&);
  void (*merge)(Partial& total, const Partial& next, int chunks);
  void (*finish)(const Partial& total, int size, float* output);
  Spin spin;
};

enum class NormKind { rms, layer, scale };

// A norm's parameters.
struct NormWeights {
  const float* weight;  // both are padded with zeros to whole groups
  const float* bias;    // may be null
  int width;
  float epsilon;
  NormKind kind;
};

// The arguments of a short convolution over some of its channels. Its state is [taps - 1][channels].
struct ConvolutionArguments {
  Rows input, output;
  const float* weight;  // [taps][width]
  const float* bias;    // may be null
  int width, channels, taps;
  Activation activation;
  bool gated;
};

constexpr int kStrip = 16;  // value channels. A head's state is [strip][key channel][kStrip].
constexpr int kMaxKeySize = 256;
constexpr int kScanRows = 16;  // the most in one call

// The arguments of one head's recurrence over some rows.
struct ScanArguments {
  const float *queries, *keys, *values;
  size_t key_stride, stride;  // of the first two, and of the values
  Rows output;
  int key_size, value_size;
  float decays[kScanRows], strengths[kScanRows];  // the factors on the state, and on what is added to it
  float skip;
};

constexpr int kLimits = 8;  // that one pass over the logits tries for the edge of top-p

// Every kernel of one instruction set.
struct Kernels {
  const WeightFormat* weight_formats;
  int weight_format_count;
  AttentionKernels attention[kKVTypes];
  int attention_rows;      // that go over a span together
  KVType fastest_kv_type;  // of those with 16 bits
  void (*norm)(const NormWeights&, const float* input, const float* residual, float* output);
  // These four take whole strips. A state is read at `from`, and written at `to`.
  void (*gated_norm)(const NormWeights&, bool gates_first, const float* input, const float* gates, float* output);
  void (*convolve)(const ConvolutionArguments&, int rows, const float* from, float* to);
  void (*scan_delta_net)(const ScanArguments&, int rows, const float* from, float* to);
  void (*scan_mamba2)(const ScanArguments&, int rows, const float* from, float* to);
  // These two take whole groups. With `one_gate`, the first serves every column.
  void (*gate)(Activation, const float* gates, bool one_gate, const float* input, int width, float* output);
  // The weighted sum of some rows, in their order, plus a residual that may be null.
  void (*mix)(const float* const* rows, const float* weights, int count, const float* residual, int width,
              float* output);
  // kRankStep ranks, from `first_rank` on, of up to `reduce_rows` rows.
  void (*reduce)(const LowRank&, int first_rank, int channels, const float* const* inputs, float* const* outputs,
                 int rows);
  int reduce_rows;
  // The largest of each kGroup logits. False if any is NaN or infinite.
  bool (*group_maxima)(const float* logits, int count, float* maxima);
  // The sum over each kGroup logits of exp((logit - top) * scale); `weights`, if given, gets the terms.
  void (*exp_sums)(const float* logits, int count, float top, float scale, float* weights, float* sums);
  // The sum over each kGroup of the weights whose logits reach `lowest`.
  void (*sums_from)(const float* logits, const float* weights, const float* maxima, int groups, float lowest,
                    float* sums);
  // For each of kLimits rising limits, the total of the weights whose logits reach it.
  void (*totals_from)(const float* logits, const float* weights, const float* maxima, int groups, const float* limits,
                      double* totals);
  // A bit for each logit of one group that reaches `lowest` but not `beyond`.
  uint64_t (*within)(const float* group, float lowest, float beyond);
  // Each word has a bit for each of 32 logits. Those whose bit is clear become `forbidden`.
  void (*mask)(const int32_t* words, int count, float forbidden, float* logits);
  // Only reads memory, and may leave out the last few KiB.
  void (*stream)(const uint8_t* data, size_t bytes, ReadPattern);
};

}  // namespace fleetwing
