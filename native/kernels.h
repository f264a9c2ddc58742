// The data layouts, and the table of kernels that each instruction set provides.
//
// Kernels are compiled once for each instruction set. Keep functions out of this header: the linker
// would keep one copy of each, perhaps one with instructions that the CPU lacks.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fleetwing {

// A matrix is a run of panels of 32 output rows. A panel is a run of groups of 64 input channels.
// Lanes are always outputs, so no product ends in a horizontal sum.
constexpr int kPanel = 32;
constexpr int kGroup = 64;

// Within a group, where "low" is outputs 0-15 and "high" is 16-31:
//   f32, f16  [channel][output]
//   bf16      [channel][16] words, each a low output under the high one
//   int8      [4 channels][output][channel], offset by 128, then 32 fp16 scales
//   int4      [4 channels][16][channel], a low output's nibble under the high one's, offset by 8; scales
// int8 and int4 hold the weights in a rotated basis; see docs/architecture.md.
//
// The rest hold a quantized checkpoint's own levels:
//   uint4     nibbles as in int4, then 32 words, each an fp32 scale with a zero point in its last 4 bits
//   uint4_32  the same, with 32 words for the first 32 channels and 32 for the others
//   e4m3      [channel][16] byte pairs, a low output under the high one, then 32 fp32 scales times 256
enum class Format { f32, f16, bf16, int8, int4, uint4, uint4_32, e4m3 };
constexpr int kFormats = 8;
constexpr size_t kGroupBytes[kFormats] = {8192, 4096, 4096, 2048 + 64, 1024 + 64, 1024 + 128, 1024 + 256, 2048 + 128};

struct Matrix {
  const uint8_t* data;
  Format format;
  int panels;
  int groups;
  const float* input_scales;             // int8 and int4: applied to each input channel before the rotation
  const int32_t* input_order = nullptr;  // uint4 and uint4_32: the input channel for each column; may be null
};

// KV is stored in tiles of 32 positions by 32 channels: keys as [channel][position], so that lanes
// are positions, and values as [position][channel]. Integer tiles are rotated, pack column c + 16
// over column c at 4 bits, and end with an fp16 scale for each position. A head is a run of
// (key tile, value tile) pairs, and a block is the heads of its layers. Where waves follow three axes,
// one more pair comes after the first such layer: a position's row of values starts with its shifts.
constexpr int kTile = 32;
enum class KVType { f16, int8, int4 };
constexpr int kKVTypes = 3;
constexpr size_t kTileBytes[kKVTypes] = {2048, 1024 + 64, 512 + 64};
constexpr int kMaxHeadSize = 256;
constexpr int kAxes = 3;  // of a position

// One channel of a rotated key bias, which integer tiles leave out; see backends/key_bias.py.
struct Wave {
  int channel, axis;
  float amplitude;
  uint32_t phase;
  uint64_t rate;
};

// Those of one KV head.
struct Waves {
  const Wave* data;
  int count;
};

// Attention is reduced over spans that start at multiples of this, whoever computes them.
constexpr int kSpan = 256;

// Rows of activations. The stride is a multiple of kGroup, and columns past the width stay zero.
struct Rows {
  float* data;
  size_t stride;
};

// One adapter's change to one matrix, in fp16. The ranks of stacked layers are stacked too.
constexpr int kRankStep = 4;
struct LowRank {
  // A panel adds `depth` ranks, from `low` on to its low half and from `high` on to its high half.
  struct Panel {
    int32_t low, high, depth, first_step;
  };

  int ranks;             // a multiple of kRankStep
  const uint16_t* down;  // [rank][input channel], padded to whole groups
  const float* scales;   // for each rank; they keep both factors in fp16's best range
  const uint16_t* up;    // [step][kPanel]
  const Panel* panels;
};

enum class Activation { none, silu, gelu, gelu_tanh, quick_gelu, relu };

// What a linear kernel does with each finished sum.
struct Epilogue {
  Rows output;
  Rows residual;                             // data may be null
  const float* bias;                         // in panel order; may be null
  bool gated;                                // a panel is 16 gates then 16 ups, and gives 16 outputs
  Activation activation = Activation::none;  // of the gates, if there are any
  const LowRank* const* adapters = nullptr;  // for each row, perhaps null
  Rows reduced = {};                         // each adapted row's input, reduced to the ranks
};

struct LinearKernels {
  int tile_rows;
  size_t prepared_group_bytes;  // of one row
  // Lays out up to `tile_rows` rows of input as one tile, quantized if the format is.
  void (*prepare)(const Matrix&, Rows input, int first_row, int rows, uint8_t* tile);
  // One panel times the consecutive tiles that hold `rows` rows.
  void (*multiply)(const Matrix&, int panel, const uint8_t* tiles, int first_row, int rows, const Epilogue&);
  // This and `pack` are null in the formats that hold a checkpoint's own levels.
  void (*unpack_row)(const Matrix&, int row, float* output);
  // Packs kPanel rows of `groups * kGroup` weights, which are divided by the input scales.
  void (*pack)(const float* weights, int groups, const float* input_scales, uint8_t* panel);
  // Runs the inner instructions on registers alone, and returns how many multiply-adds that was.
  double (*spin)(int rounds);
};

// One KV head in some consecutive blocks of one span.
struct SpanBlocks {
  const uint8_t* tiles[kSpan / kTile];
  int first, count;  // `first` counts blocks from the start of the sequence
};

// What one query's scores gain: `middle[key's position - position]`, as powers of two. The table runs on
// past the radius for a whole tile each way.
struct ScoreBias {
  const float* middle;
  int radius, position;
};

// Up to `attention_rows` queries of one KV head, against positions that lie within one span.
struct SpanJob {
  const SpanBlocks* blocks;  // those that any row sees
  int chunks;                // tiles across a head
  const float* queries;      // [chunk][row][kTile]; further chunks hold a weight for each wave
  size_t chunk_stride;
  int rows;
  const int* begins;  // row r sees begins[r] <= position < ends[r], perhaps nothing
  const int* ends;
  const SpanBlocks* next;   // likely to be read after these
  const ScoreBias* biases;  // for each row; may be null
  Waves waves;
  const int32_t (*shifts)[kSpan];  // [axis][position from the start of the first block]; may be null
};

// One row's softmax so far: the top score, then sums of weights and weighted values relative to it.
struct Partial {
  float values[kMaxHeadSize];
  float top;
  float weight;
  float padding[14];
};

struct AttentionKernels {
  // `turn` holds the cosines, then the sines, of the position.
  void (*store)(uint8_t* tiles, int slot, const float* key, const float* value, const float* turn, int size,
                Waves waves, int position, const int32_t* shifts);
  void (*prepare_query)(const float* query, const float* turn, int size, float scale, Waves waves, float* output,
                        size_t chunk_stride);
  void (*attend)(const SpanJob&, Partial* partials);
  void (*merge)(Partial& total, const Partial& next, int chunks);
  void (*finish)(const Partial& total, int size, float* output);
};

enum class NormKind { rms, layer, scale };
struct NormWeights {
  const float* weight;  // both are padded with zeros to whole groups
  const float* bias;    // may be null
  int width;
  float epsilon;
  NormKind kind;
};

constexpr int kLimits = 8;  // that one pass over the logits tries for the edge of top-p

struct Kernels {
  LinearKernels linear[kFormats];
  AttentionKernels attention[kKVTypes];
  int attention_rows;
  void (*norm)(const NormWeights&, const float* input, const float* residual, float* output);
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
  // Reads memory as fast as one thread can.
  void (*stream)(const uint8_t* data, size_t bytes);
};

}  // namespace fleetwing
