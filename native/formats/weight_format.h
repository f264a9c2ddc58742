// What the rest of the program knows of a weight format: one entry of the table in formats/table.h.
//
// A matrix is a run of panels of 32 outputs. Its input channels are padded to whole groups of 64. Lanes are
// always outputs, so no product ends in a horizontal sum. That much is common to all formats. The bytes within a
// panel, and the form in which a product wants its activations, are known to the format's own file alone.
// Everything else, Python included, asks the entry for sizes and calls its functions.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fleetwing {

constexpr int kPanel = 32;
constexpr int kGroup = 64;

struct Rows;
struct Epilogue;
struct WeightFormat;

// A view of a packed matrix.
struct Matrix {
  const uint8_t* data;
  const WeightFormat* format;
  int panels;
  int groups;
  const float* input_scales = nullptr;   // a factor for each column's input, by which its weights were divided
  const int32_t* input_order = nullptr;  // the input channel for each column, if they were moved
  bool is_fine = false;                  // It is multiplied by its format's `fine_product`.
};

// Runs a kernel's inner instructions on registers alone, and returns how many multiply-adds that was.
using Spin = double (*)(int rounds);

// How a thread reads what it needs only once. It changes speed alone, and CPUs differ by half in which is fastest.
struct ReadPattern {
  int places = 1;             // that it reads by turns
  int lead = 6144;            // how many bytes ahead it prefetches in each
  bool non_temporal = false;  // The prefetches ask caches not to keep the data.
};

// Some panels of a matrix, evenly spaced.
struct Panels {
  int first, count, stride;
  ReadPattern pattern;
};

constexpr int kMostPanels = 4;
constexpr int kMostBandRows = 528;  // that one call multiplies

// One row of a tile of prepared input that has so many `rows`.
struct TileRow {
  uint8_t* tile;
  int rows, row;
};

// The kernels of a format's matrix product. `scratch` is a row of fp32 that the calling thread has to itself.
struct ProductKernels {
  int tile_rows;
  int few_rows = 0;    // Up to so many rows, it takes a panel for each of the pattern's places. Otherwise it takes one.
  int cheap_rows = 6;  // about as many as take no longer to multiply than their weights take to read
  size_t (*prepared_row_bytes)(int groups);
  // Lays out up to `tile_rows` rows of input as one tile, quantized if the format is. It may fill a whole tile's bytes.
  void (*prepare)(const Matrix&, Rows input, int first_row, int rows, float* scratch, uint8_t* tile);
  // Copies a prepared row, which is quicker than preparing it again.
  void (*copy_input)(int groups, TileRow from, TileRow to) = nullptr;
  // Panels times the consecutive tiles that hold `rows` rows.
  void (*multiply)(const Matrix&, Panels, const uint8_t* tiles, int first_row, int rows, const Epilogue&);
  Spin spin;
};

// What a GPU needs of a rotated format, to hold the same weights in a layout of its own.
struct Quantizer {
  void (*rotate)(float* row, int groups);
  // Writes one output's codes, a byte each, and returns its scale.
  float (*read_codes)(const uint8_t* panel, int groups, int output, uint8_t* codes);
  int code_count;
  int (*level_of)(int code);
};

// The traits and kernels of one weight format on one instruction set. Sizes are functions of a row's length, so a
// scale may cover part of a group, several groups or the whole row.
struct WeightFormat {
  const char* name;
  // The checkpoint's type that it holds exactly, such as "BF16", "uint4" or "Q4_K". Empty if it rounds weights itself.
  const char* holds = "";
  // If it is packed from a quantized checkpoint's codes, how many columns must share a scale. Such a format allows
  // `Matrix::input_scales`. It is 0 if it is packed from fp32 values, or from a GGUF file's rows.
  int stored_run = 0;
  int column_multiple = kGroup;    // of which a row must have a whole number
  bool takes_input_order = false;  // It allows `Matrix::input_order`.
  // Set if it rounds weights itself, and then it needs `Matrix::input_scales`.
  const Quantizer* quantizer = nullptr;

  size_t (*source_row_bytes)(int groups);
  size_t (*panel_bytes)(int groups);
  // Packs kPanel consecutive source rows into a panel.
  void (*pack)(const uint8_t* rows, int groups, const float* input_scales, float* scratch, uint8_t* panel);
  // Whether a panel holds neither NaN nor infinity. Null if its source rows have been checked already.
  bool (*is_finite)(const uint8_t* panel, int groups) = nullptr;
  // Copies one output from a panel to another, bit for bit.
  void (*copy_row)(const uint8_t* source, int from, uint8_t* target, int to, int groups);
  // One row as fp32, which lets a tied embedding be stored once. Null if the format cannot be a lookup table.
  void (*unpack_row)(const Matrix&, int row, float* output) = nullptr;
  ProductKernels product;
  // A slower one with less error in the activations, for a head. Its functions are null if there is none.
  ProductKernels fine_product = {};
};

}  // namespace fleetwing
