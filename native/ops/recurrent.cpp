#include "ops/recurrent.h"

#include <cmath>
#include <utility>

namespace fleetwing {
namespace {

constexpr int kPartChannels = 512;  // A convolution's weights and window for so many fit the first-level cache.
// A smaller factor becomes 0. It would leave subnormal numbers, which are slow.
constexpr float kLeastDecay = 1e-20f;

int nodes_of(const Step& step, int sequence) { return step.context_lengths[sequence] - step.tree_start(sequence); }

float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

size_t StatePool::scratch_bytes() const {
  size_t bytes = branches.bytes() + unread.bytes();
  for (const RecurrentOp* op : ops) bytes += op->kept_.bytes();
  return bytes;
}

void StatePool::check(const Step& step) const {
  const auto& tables = step.block_tables.back();
  require(int(tables.size()) == step.sequences(), "each sequence needs a block table in each group");
  require(step.snapshots.empty() || step.snapshots.size() == tables.size(), "each sequence needs a list of snapshots");
  std::vector<int> written;
  int nodes = 0;
  for (int s = 0; s < step.sequences(); ++s) {
    require(!tables[s].empty(), "a sequence needs a block for its state");
    require(step.tree_start(s) >= step.first_slot(s), "with recurrent layers, a tree must lie within one step");
    written.push_back(tables[s].front());
    nodes += nodes_of(step, s);
    for (int before = step.first_slot(s); const auto& [length, block] : step.snapshots_of(s)) {
      require(length > before && length <= step.tree_start(s), "a snapshot's length is out of range");
      written.push_back(block);
      before = length;
    }
  }
  require(nodes <= kMostRecurrentNodes, "the trees have too many nodes for recurrent layers");
  std::ranges::sort(written);
  require(written.front() >= 0 && written.back() < blocks, "a block id is out of range");
  require(std::ranges::adjacent_find(written) == written.end(), "two states would be written to one block");
}

void StatePool::begin_step(const Step& step, ThreadPool&) {
  if (ops.empty() || std::ranges::all_of(step.trees, &std::vector<int32_t>::empty)) return;
  trees.clear();
  for (int s = 0, first = 0; s < step.sequences(); first += nodes_of(step, s++)) {
    trees.push_back({step.block_tables.back()[s].front(), first, nodes_of(step, s)});
  }
}

void StatePool::replay(int block, std::span<const int32_t> path, ThreadPool& threads) {
  const auto tree = std::ranges::find(trees, block, &KeptTree::block);
  require(tree != trees.end(), "the block's state has no tree to replay");
  for (int node : path) require(node >= 0 && node < tree->nodes, "a replayed node is out of range");
  const int parts = std::ranges::max(ops, {}, &RecurrentOp::parts_)->parts_;
  threads.for_each(int(ops.size()) * parts, [&](int task, int thread) {
    const RecurrentOp& op = *ops[task / parts];
    const int part = task % parts;
    if (part >= op.parts_) return;
    const Rows output{unread.as<float>() + unread.bytes() / sizeof(float) / threads.size() * thread, 0};
    float* const own = op.state(block, part);
    for (int node : path) op.advance(part, op.kept_at(tree->first + node), 1, own, own, output);
  });
}

RecurrentOp::RecurrentOp(OpContext& context, Buffer output, std::array<Columns, 2> inputs, int parts, size_t part_size)
    : cpu_(context.cpu),
      pool_(context.workspace<StatePool>()),
      output_(output),
      inputs_(inputs),
      parts_(parts),
      part_size_(part_size),
      offset_(pool_.block_bytes / sizeof(float)) {
  for (const Columns& input : inputs) {
    require(input.start >= 0 && size_t(input.start) + input.width <= input.rows.stride, "a recurrent op: wrong width");
  }
  const size_t threads = cpu_.pool.size(), nodes = std::min(kMostRecurrentNodes, context.max_rows);
  kept_.reserve(nodes * (inputs[0].width + inputs[1].width) * sizeof(float));
  // Each state that waits has a child yet to come, so at most half of the nodes have one.
  pool_.branches.reserve(threads * (nodes / 2 + 1) * part_size * sizeof(float));
  pool_.unread.reserve(threads * output.stride * sizeof(float));
}

void RecurrentOp::join_pool() {
  pool_.ops.push_back(this);
  pool_.block_bytes += parts_ * part_size_ * sizeof(float);
}

RecurrentOp::Inputs RecurrentOp::inputs_at(int row) const {
  const auto at = [&](const Columns& of) {
    return Rows{of.rows.data + row * of.rows.stride + of.start, of.rows.stride};
  };
  return {at(inputs_[0]), at(inputs_[1])};
}

RecurrentOp::Inputs RecurrentOp::kept_at(int node) const {
  const size_t stride = inputs_[0].width + inputs_[1].width;
  float* const row = kept_.as<float>() + node * stride;
  return {Rows{row, stride}, Rows{row + inputs_[0].width, stride}};
}

void RecurrentOp::run(const Step& step) {
  for (int s = 0, kept = 0; s < int(step.trees.size()); ++s) {
    for (int row = step.query_offsets[s + 1] - nodes_of(step, s); row < step.query_offsets[s + 1]; ++row, ++kept) {
      for (int i : {0, 1}) std::copy_n(inputs_at(row)[i].data, inputs_[i].width, kept_at(kept)[i].data);
    }
  }
  cpu_.pool.for_each(step.sequences() * parts_,
                     [&](int task, int thread) { run_part(step, task / parts_, task % parts_, thread); });
}

void RecurrentOp::run_part(const Step& step, int sequence, int part, int thread) const {
  float* const own = state(step.block_tables.back()[sequence].front(), part);
  int length = step.first_slot(sequence), row = step.query_offsets[sequence];
  if (length == 0) std::fill_n(own, part_size_, 0.0f);
  const auto advance_to = [&](int end) {
    if (end > length) advance(part, inputs_at(row), end - length, own, own, output_at(row));
    row += end - length;
    length = end;
  };
  for (const auto& [end, block] : step.snapshots_of(sequence)) {
    advance_to(end);
    std::copy_n(own, part_size_, state(block, part));
  }
  advance_to(step.tree_start(sequence));
  if (nodes_of(step, sequence)) run_tree(step.trees[sequence], row, part, own, thread);
}

// A node's state takes the place of its parent's if it is the last child, and a leaf's is given up at once.
void RecurrentOp::run_tree(std::span<const int32_t> parents, int first_row, int part, const float* root,
                           int thread) const {
  const int nodes = int(parents.size());
  int last_child[kMostRecurrentNodes] = {};
  for (int node = 0; node < nodes; ++node) {
    if (parents[node] >= 0) last_child[parents[node]] = node;
  }
  float* unused = pool_.branches.as<float>() + pool_.branches.bytes() / sizeof(float) / cpu_.pool.size() * thread;
  float *states[kMostRecurrentNodes], *spare[kMostRecurrentNodes];
  for (int node = 0, spares = 0; node < nodes; ++node) {
    const int parent = parents[node];
    if (parent >= 0 && last_child[parent] == node) states[node] = states[parent];
    else states[node] = spares ? spare[--spares] : std::exchange(unused, unused + part_size_);
    const int row = first_row + node;
    advance(part, inputs_at(row), 1, parent < 0 ? root : states[parent], states[node], output_at(row));
    if (!last_child[node]) spare[spares++] = states[node];
  }
}

ShortConv::ShortConv(OpContext& context, Buffer output, Buffer input, int start, int width,
                     std::span<const float> weight, std::span<const float> bias, int taps, Activation activation,
                     bool gated)
    : RecurrentOp(context, output, {Columns{input, start, gated ? 3 * width : width}, Columns{input}},
                  ceil_div(width, kPartChannels), size_t(std::max(taps, 2) - 1) * std::min(width, kPartChannels)),
      whole_{{}, {}, weight.data(), optional_vector(bias, width), width, width, taps, activation, gated} {
  require(width > 0 && width % kStrip == 0 && output.holds(width), "conv: wrong width");
  require(taps > 1 && weight.size() >= size_t(taps) * width, "conv: wrong taps");
  join_pool();
}

void ShortConv::advance(int part, Inputs inputs, int rows, const float* from, float* to, Rows output) const {
  const int first = part * kPartChannels;
  ConvolutionArguments own = whole_;
  own.input = {inputs[0].data + first, inputs[0].stride};
  own.output = {output.data + first, output.stride};
  own.weight += first;
  if (own.bias) own.bias += first;
  own.channels = std::min(kPartChannels, own.width - first);
  cpu_.kernels.convolve(own, rows, from, to);
}

Recurrence::Recurrence(OpContext& context, Buffer output, Buffer input, Buffer gates, int start, int value_heads,
                       int key_heads, int key_size, int value_size, bool tiled, std::span<const float> rates,
                       std::span<const float> step_bias, std::span<const float> skip, float least_step, float most_step)
    : RecurrentOp(context, output,
                  {Columns{input, 0, 2 * key_heads * key_size + value_heads * value_size},
                   Columns{gates, start, skip.empty() ? 2 * value_heads : value_heads}},
                  value_heads, size_t(key_size) * value_size),
      value_heads_(value_heads),
      key_heads_(key_heads),
      key_size_(key_size),
      value_size_(value_size),
      tiled_(tiled),
      rates_(optional_vector(rates, value_heads)),
      step_bias_(optional_vector(step_bias, value_heads)),
      skip_(optional_vector(skip, value_heads)),
      least_step_(least_step),
      most_step_(most_step) {
  require(key_heads > 0 && value_heads > 0 && value_heads % key_heads == 0 && rates_ && step_bias_,
          "recurrence: wrong heads");
  require(key_size > 0 && key_size <= kMaxKeySize && value_size > 0 && (key_size | value_size) % kStrip == 0,
          "recurrence: wrong sizes");
  require(output.holds(value_heads * value_size) && output.data != input.data && output.data != gates.data,
          "recurrence: wrong output");
  join_pool();
}

void Recurrence::advance(int part, Inputs inputs, int rows, const float* from, float* to, Rows output) const {
  const auto& [input, gates] = inputs;
  const int key = (tiled_ ? part % key_heads_ : part / (value_heads_ / key_heads_)) * key_size_;
  const int keys = key_heads_ * key_size_, values = value_heads_ * value_size_;
  ScanArguments head;
  head.key_stride = head.stride = input.stride, head.key_size = key_size_, head.value_size = value_size_;
  head.skip = skip_ ? skip_[part] : 0;
  for (int first = 0; first < rows; first += kScanRows, from = to) {
    const float* const row = input.data + first * input.stride;
    head.queries = row + key + (skip_ ? values + keys : 0);
    head.keys = row + key + (skip_ ? values : keys);
    head.values = row + part * value_size_ + (skip_ ? 0 : 2 * keys);
    head.output = {output.data + first * output.stride + part * value_size_, output.stride};
    const int count = std::min(kScanRows, rows - first);
    for (int index = 0; index < count; ++index) {
      const float* const own = gates.data + (first + index) * gates.stride + part;
      const float step = std::clamp(softplus(*own + step_bias_[part]), least_step_, most_step_);
      const float decay = std::exp(-step * rates_[part]);
      head.decays[index] = decay < kLeastDecay ? 0 : decay;
      head.strengths[index] = skip_ ? step : 1 / (1 + std::exp(-own[value_heads_]));
    }
    (skip_ ? cpu_.kernels.scan_mamba2 : cpu_.kernels.scan_delta_net)(head, count, from, to);
  }
}

}  // namespace fleetwing
