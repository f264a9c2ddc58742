// The parts from which formats build their layouts.
//
// A panel is a run of groups, and a group is some sections. A section is a run of steps, and a step has a cell for each
// output. "Low" outputs are 0-15, and "high" ones 16-31.
#pragma once

// The size of whatever takes `Bytes` in each group.
template <size_t Bytes>
size_t per_group(int groups) {
  return groups * Bytes;
}

constexpr size_t kFloatRowBytes = kGroup * sizeof(float);  // of one group of a source row

// An output's cell in a step where each low output lies just under the high one.
constexpr int interleaved(int output) { return output % kHalf * 2 + output / kHalf; }

// Copies one cell of each step of a section.
template <class Cell>
void copy_cells(const uint8_t* source, int from, uint8_t* target, int to, int steps) {
  for (int step = 0; step < steps * kPanel; step += kPanel) {
    store(target + (step + to) * sizeof(Cell), load<Cell>(source + (step + from) * sizeof(Cell)));
  }
}

// A section of 4-bit levels: [4 channels][16][channel], with a low output's nibble under the high one's.
struct NibbleSection {
  static constexpr int kSteps = kGroup / 4;
  static constexpr size_t kBytes = kGroup * kPanel / 2;

  // One output's levels of four channels, a byte each.
  static uint32_t get(const uint8_t* section, int step, int output) {
    return load<uint32_t>(section + offset(step, output)) >> shift(output) & 0x0f0f0f0f;
  }
  static void put(uint8_t* section, int step, int output, uint32_t levels) {
    uint8_t* const word = section + offset(step, output);
    store(word, (load<uint32_t>(word) & 0xf0f0f0f0 >> shift(output)) | levels << shift(output));
  }
  static void copy(const uint8_t* source, int from, uint8_t* target, int to) {
    for (int step = 0; step < kSteps; ++step) put(target, step, to, get(source, step, from));
  }

 private:
  static int offset(int step, int output) { return (step * kHalf + output % kHalf) * 4; }
  static int shift(int output) { return output / kHalf * 4; }
};

// `WeightFormat::copy_row`, from a function that copies an output within one group.
template <size_t GroupBytes, auto CopyInGroup>
void copy_each_group(const uint8_t* source, int from, uint8_t* target, int to, int groups) {
  for (int group = 0; group < groups; ++group) {
    CopyInGroup(source + group * GroupBytes, from, target + group * GroupBytes, to);
  }
}

// One group of a panel as fp32 [channel][output], on its way to being packed.
struct GroupOfWeights {
  float at[kGroup][kPanel];

  FW_INLINE Floats lanes(int channel, int output) const { return load<Floats>(&at[channel][output]); }

  FW_INLINE void set_output(int output, Channels<kGroup> channels) {
    for (int c = 0; c < kGroup; ++c) at[c][output] = channels.parts[c / kLanes][c % kLanes];
  }
};
