// What an op sees of a step, and what it must provide.
//
// An op is a class in this folder, made once from an `OpContext` and its buffers, weights and settings. Its constructor
// checks every size, so that `run` need not. `run` shares the step's rows among the threads, and calls a kernel where
// speed matters. To add one, write that class and bind it with `def_op` in bindings/ops.cpp. The plan knows no op by
// name but the head's `Linear`.
#pragma once

#include <algorithm>
#include <memory>
#include <new>
#include <optional>
#include <span>
#include <vector>

#include "cpu_context.h"
#include "sampler.h"

namespace fleetwing {

// The LoRA adapter of each row of a step.
struct RowAdapters {
  std::vector<int32_t> slots;    // for each row; negative for none
  std::vector<int32_t> adapted;  // the rows that have one, grouped by slot
};

// One forward pass. It mirrors Python's `Step`, which says what the fields mean.
struct Step {
  std::vector<int32_t> token_ids;
  std::vector<int32_t> query_offsets;
  std::vector<int32_t> context_lengths;
  std::vector<std::vector<std::vector<int32_t>>> block_tables;
  std::vector<SampleRequest> samples;
  std::vector<int32_t> adapters;
  std::vector<std::vector<int32_t>> trees;
  std::span<const int32_t> overlay_rows;
  const float* overlay = nullptr;
  size_t overlay_width = 0;
  std::span<const int32_t> shifts;  // kAxes for each token, or empty
  std::vector<int32_t> source_lengths;
  std::vector<int32_t> segments;  // an encoder's
  std::vector<int32_t> lookahead;
  std::vector<int32_t> token_types;
  std::vector<std::vector<std::pair<int, int>>> snapshots;  // each a length and a block

  // The plan works these out from the rest.
  std::vector<int32_t> positions;      // of each row; below its slot for a tree's node off the first branch
  std::vector<int32_t> selected_rows;  // the rows that sample requests name, once for each head that they need
  RowAdapters token_adapters, selected_adapters;

  int tokens() const { return int(token_ids.size()); }
  int sequences() const { return int(context_lengths.size()); }
  int first_slot(int sequence) const {
    return context_lengths[sequence] - (query_offsets[sequence + 1] - query_offsets[sequence]);
  }
  int source_length(int sequence) const { return source_lengths.empty() ? 0 : source_lengths[sequence]; }
  int tree_start(int sequence) const {
    return context_lengths[sequence] - (trees.empty() ? 0 : int(trees[sequence].size()));
  }
  std::span<const std::pair<int, int>> snapshots_of(int sequence) const {
    return snapshots.empty() ? std::span<const std::pair<int, int>>() : snapshots[sequence];
  }
  int parent_slot(int sequence, int slot) const {
    const int start = tree_start(sequence);
    return slot < start ? slot - 1 : start + trees[sequence][slot - start];
  }
};

// A view of activations that Python owns, with a row for each `fold` tokens or, if `selected`, for each selected row.
struct Buffer : Rows {
  int capacity;
  bool selected;
  int fold = 1;

  int rows_in(const Step& step) const { return selected ? int(step.selected_rows.size()) : step.tokens() / fold; }
  const RowAdapters& adapters_in(const Step& step) const {
    return selected ? step.selected_adapters : step.token_adapters;
  }
  float* row(size_t index) const { return data + index * stride; }
  bool holds(int width) const { return stride % kGroup == 0 && stride >= size_t(width); }
};

// Working memory that ops use in turn. It grows when ops or adapters are added, never during a step.
class Scratch {
 public:
  void reserve(size_t bytes) {
    if (bytes <= bytes_) return;
    data_.reset(static_cast<uint8_t*>(::operator new(bytes, kAlignment)));
    bytes_ = bytes;
  }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data_.get());
  }
  size_t bytes() const { return bytes_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(uint8_t* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<uint8_t, Free> data_;
  size_t bytes_ = 0;
};

// Asks for a line to be brought into the second-level cache.
inline void prefetch(const void* line) {
  __builtin_prefetch(line, 0, 2);
  asm volatile("");  // GCC drops the calls to a function that only prefetches, as having no effect.
}

// State that all of a plan's ops of one kind share, such as scratch memory.
class Workspace {
 public:
  virtual ~Workspace() = default;
  virtual size_t scratch_bytes() const = 0;
  // Runs once a step, before any op.
  virtual void begin_step(const Step&, ThreadPool&) {}
};

// What a plan gives each of its ops.
struct OpContext {
  CPUContext& cpu;
  const int max_rows;
  ReadPattern read_pattern = {};
  std::vector<std::unique_ptr<Workspace>> workspaces = {};

  // The plan's one workspace of this type, which is made on first use.
  template <class T>
  T& workspace() {
    for (const auto& each : workspaces) {
      if (T* found = dynamic_cast<T*>(each.get())) return *found;
    }
    return static_cast<T&>(*workspaces.emplace_back(std::make_unique<T>()));
  }
};

// One op of a Program, bound to its memory.
class Op {
 public:
  virtual ~Op() = default;
  virtual void run(const Step& step) = 0;
};

// Calls body(row) for each row, a few to a task, since one row costs less than handing it to another thread.
template <class Body>
void for_each_row(CPUContext& cpu, int rows, const Body& body) {
  constexpr int kRowsPerTask = 8;
  cpu.pool.for_each(ceil_div(rows, kRowsPerTask), [&](int task, int) {
    for (int row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) body(row);
  });
}

// The data of a vector of weights, which must have at least `size`. An empty one stands for none, and gives null.
inline const float* optional_vector(std::span<const float> vector, size_t size) {
  require(vector.empty() || vector.size() >= size, "a vector is too short");
  return vector.empty() ? nullptr : vector.data();
}

}  // namespace fleetwing
