#include "plan.h"

#include <chrono>

namespace fleetwing {

Plan::Plan(Machine& machine, int max_rows) : machine_(machine), max_rows_(max_rows) {
  require(max_rows > 0, "a plan needs at least one row");
}

Buffer Plan::checked(Buffer buffer) const {
  require(buffer.capacity >= max_rows_, "a buffer has too few rows");
  return buffer;
}

int Plan::add_pool(KVType type, int window, int sinks) {
  require(sinks >= 0 && (window > sinks || (window == 0 && sinks == 0)), "a window must be larger than its sinks");
  return pools_.emplace_back(KVPool{int(pools_.size()), type, window, sinks}).index;
}

void Plan::add_embed(Buffer output, Matrix table, int width) {
  ops_.push_back(std::make_unique<Embed>(machine_, checked(output), table, width));
}

void Plan::add_norm(Buffer output, Buffer input, const float* weight, int width, float epsilon) {
  ops_.push_back(std::make_unique<Norm>(machine_, checked(output), checked(input), weight, width, epsilon));
}

void Plan::add_linear(Buffer output, Buffer input, Matrix matrix, const float* bias, std::optional<Buffer> residual,
                      bool gated) {
  const Epilogue epilogue{output, residual ? checked(*residual) : Rows{}, bias, gated};
  ops_.push_back(std::make_unique<Linear>(machine_, scratch_, checked(output), checked(input), matrix, epilogue));
}

void Plan::add_attention(Buffer output, Buffer input, Heads heads, std::vector<double> frequencies, int pool_index) {
  require(int(frequencies.size()) * 2 == heads.size, "attention: wrong number of frequencies");
  KVPool& pool = pools_.at(pool_index);
  const int last_in_window = pool.sinks ? pool.window - 1 : 0;
  const auto shared = std::ranges::find_if(rotaries_, [&](const Rotary& r) { return r.matches(frequencies, last_in_window); });
  const Rotary& rotary =
      shared != rotaries_.end() ? *shared : rotaries_.emplace_back(std::move(frequencies), max_rows_, last_in_window);
  ops_.push_back(
      std::make_unique<Attention>(machine_, attention_work_, pool, rotary, checked(output), checked(input), heads));
}

void Plan::add_select(Buffer output, Buffer input) {
  ops_.push_back(std::make_unique<SelectRows>(checked(output), checked(input)));
}

void Plan::set_head(Buffer logits, Buffer input, Matrix matrix, int vocab_size) {
  require(!head_ && logits.capacity > 0 && vocab_size > 0 && vocab_size <= matrix.panels * kPanel, "head: wrong size");
  head_.emplace(machine_, scratch_, logits, checked(input), matrix, Epilogue{logits, {}, nullptr, false});
  logits_ = logits;
  vocab_size_ = vocab_size;
  for (int thread = 0; thread < machine_.pool.size(); ++thread) samplers_.emplace_back(machine_.kernels, vocab_size);
}

size_t Plan::scratch_bytes() const {
  return scratch_.bytes() + attention_work_.queries.bytes() + attention_work_.partials.bytes();
}

void Plan::bind_pool(int index, uint8_t* data, int blocks, size_t stride) {
  KVPool& pool = pools_.at(index);
  require(stride >= pool.block_bytes, "the pool's blocks are too small");
  pool.data = data;
  pool.blocks = blocks;
  pool.stride = stride;
}

void Plan::check(const Step& step) const {
  constexpr int kLongestContext = 1 << 30;
  require(step.tokens() > 0 && step.tokens() <= max_rows_, "a step has no tokens, or too many");
  require(int(step.query_offsets.size()) == step.sequences() + 1 && step.query_offsets.front() == 0 &&
              step.query_offsets.back() == step.tokens(),
          "query offsets do not cover the tokens");
  for (int s = 0; s < step.sequences(); ++s) {
    require(step.query_offsets[s] < step.query_offsets[s + 1], "query offsets must rise");
    const int context = step.context_lengths[s];
    require(context > 0 && context <= kLongestContext && step.first_position(s) >= 0, "a context length is wrong");
  }
  require(step.block_tables.size() == pools_.size(), "each group needs its block tables");
  for (const KVPool& pool : pools_) pool.check(step);
  require(int(step.draws.size()) <= max_rows_, "a step has too many draws");
  for (const Draw& draw : step.draws) {
    require(draw.row >= 0 && draw.row < step.tokens(), "a draw's row is out of range");
    require(!head_ || draw.token < vocab_size_, "a draw's token is out of range");
  }
}

template <class Body>
void Plan::timed(size_t index, const Body& body) {
  if (index >= seconds_.size()) return body();
  const auto start = std::chrono::steady_clock::now();
  body();
  seconds_[index] += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

std::vector<Drawn> Plan::run(const Step& step) {
  check(step);
  for (Rotary& rotary : rotaries_) rotary.update(step, machine_.pool);
  for (size_t index = 0; index < ops_.size(); ++index) timed(index, [&] { ops_[index]->run(step); });

  std::vector<Drawn> drawn(head_ ? step.draws.size() : 0);
  for (int first = 0; first < int(drawn.size()); first += logits_.capacity) {
    const int rows = std::min(logits_.capacity, int(drawn.size()) - first);
    timed(ops_.size(), [&] { head_->run_rows(first, rows); });
    timed(ops_.size() + 1, [&] {
      machine_.pool.for_each(rows, [&](int row, int thread) {
        drawn[first + row] = samplers_[thread].draw(logits_.row(row), step.draws[first + row]);
      });
    });
  }
  return drawn;
}

}  // namespace fleetwing
