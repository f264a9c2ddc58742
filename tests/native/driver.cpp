// Runs an op list without Python, and writes down every value. script.py describes the files.
//
//   driver                            lists the instruction sets that this CPU can run
//   driver FOLDER INSTRUCTION_SET N   runs FOLDER/script on N threads
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>

#include "ops/copies.h"
#include "ops/embed.h"
#include "ops/experts.h"
#include "ops/norm.h"
#include "plan.h"

namespace {

using namespace fleetwing;
using Floats = std::vector<float>;
using Bytes = std::vector<uint8_t>;

constexpr int kMaxRows = 32;

template <class T>
std::vector<T> read_file(const std::string& name) {
  std::vector<T> values(std::filesystem::file_size(name) / sizeof(T));
  std::ifstream(name, std::ios::binary).read(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
  return values;
}

template <class T>
void append(const std::string& name, const T* data, size_t count) {
  std::ofstream(name, std::ios::binary | std::ios::app).write(reinterpret_cast<const char*>(data), count * sizeof(T));
}

// The script's interpreter. Each tensor has an allocation of its exact size, so that a sanitizer sees any overrun.
class Interpreter {
 public:
  Interpreter(const std::string& instruction_set, int threads) : cpu_(instruction_set, threads) {}

  void run() {
    const std::map<std::string, void (Interpreter::*)()> commands = {
        {"buffer", &Interpreter::add_buffer},
        {"matrix", &Interpreter::add_matrix},
        {"pool", &Interpreter::add_pool},
        {"embed", &Interpreter::add_embed},
        {"norm", &Interpreter::add_norm},
        {"linear", &Interpreter::add_linear},
        {"select", &Interpreter::add_select},
        {"attention", &Interpreter::add_attention},
        {"head", &Interpreter::set_head},
        {"allocate", &Interpreter::allocate},
        {"step", &Interpreter::step},
        {"experts", &Interpreter::add_experts},
        {"conv", &Interpreter::add_conv},
        {"recurrence", &Interpreter::add_recurrence},
        {"gated_norm", &Interpreter::add_gated_norm},
        {"states", &Interpreter::allocate_states},
        {"tree", &Interpreter::set_tree},
        {"replay", &Interpreter::replay},
        {"add_embedding", &Interpreter::add_add_embedding},
        {"encoder_attention", &Interpreter::add_encoder_attention},
        {"text", &Interpreter::encode_text},
    };
    for (std::string command; script_ >> command;) (this->*commands.at(command))();
    for (size_t pool = 0; pool < pools_.size(); ++pool) {
      append("out/pool" + std::to_string(pool), pools_[pool].data(), pools_[pool].size());
    }
  }

 private:
  template <class T = int>
  T next() {
    T value;
    require(bool(script_ >> value), "the script is malformed");
    return value;
  }

  template <class T>
  std::vector<T> next_list() {
    std::vector<T> values(next());
    for (T& value : values) value = next<T>();
    return values;
  }

  Buffer next_buffer() { return buffers_.at(next<std::string>()); }
  Matrix next_matrix() { return matrices_.at(next<std::string>()); }

  std::span<const float> next_vector() {
    const auto name = next<std::string>();
    return name == "-" ? std::span<const float>() : floats_.emplace_back(read_file<float>(name));
  }

  const WeightFormat& next_format() {
    const auto name = next<std::string>();
    for (const WeightFormat& format : weight_formats(cpu_.kernels)) {
      if (name == format.name) return format;
    }
    throw std::invalid_argument("there is no format " + name);
  }

  std::optional<Buffer> next_residual() {
    const auto name = next<std::string>();
    return name == "-" ? std::nullopt : std::optional(buffers_.at(name));
  }

  void add_buffer() {
    Buffer& buffer = buffers_[next<std::string>()];
    buffer.stride = next();
    buffer.selected = next();
    buffer.capacity = kMaxRows;
    buffer.data = floats_.emplace_back(kMaxRows * buffer.stride).data();
  }

  // The rows are packed in reverse and copied into place, so that both of a format's ways to fill a panel are audited.
  void add_matrix() {
    const auto name = next<std::string>();
    const WeightFormat& format = next_format();
    const int panels = next(), groups = next();
    const float* scales = next_vector().data();
    const auto* order = reinterpret_cast<const int32_t*>(next_vector().data());
    const size_t bytes = format.panel_bytes(groups);
    Bytes reversed(panels * bytes);
    cpu_.pack(format, read_file<uint8_t>(name).data(), panels, groups, scales, reversed.data());
    Bytes& packed = packed_.emplace_back(reversed.size());
    for (int to = 0, from = panels * kPanel - 1; from >= 0; ++to, --from) {
      format.copy_row(&reversed[from / kPanel * bytes], from % kPanel, &packed[to / kPanel * bytes], to % kPanel,
                      groups);
    }
    append("out/" + name, packed.data(), packed.size());
    matrices_[name] = {packed.data(), &format, panels, groups, scales, order};
  }

  void add_pool() {
    const int type = next(), window = next(), sinks = next();
    plan_.add_pool(KVType(type), window, sinks);
    pools_.emplace_back();
  }

  void add_embed() {
    const Buffer output = next_buffer();
    const Matrix table = next_matrix();
    const int width = next();
    plan_.add<Embed>(output, table, width, next<float>());
  }

  void add_add_embedding() {
    const Buffer output = next_buffer(), input = next_buffer();
    const auto table = next_vector();
    const int rows = next(), width = next();
    plan_.add<AddEmbedding>(output, input, table, rows, width, bool(next()));
  }

  void add_norm() {
    const Buffer output = next_buffer(), input = next_buffer();
    const auto weight = next_vector(), bias = next_vector();
    const auto residual = next_residual();
    const int width = next();
    const float epsilon = next<float>();
    plan_.add<Norm>(output, input, weight, bias, residual, width, epsilon, NormKind(next()));
  }

  void add_linear() {
    const Buffer output = next_buffer(), input = next_buffer();
    const Matrix matrix = next_matrix();
    const auto bias = next_vector();
    const auto residual = next_residual();
    const bool gated = next();
    plan_.add<Linear>(output, input, std::vector{matrix}, bias, residual, gated, Activation(next()));
  }

  void add_experts() {
    const Buffer output = next_buffer(), input = next_buffer(), scores = next_buffer();
    const Matrix up = next_matrix(), down = next_matrix();
    const int count = next(), chosen = next();
    const std::span<const float> none;
    plan_.add<Experts>(output, input, scores, input, up, none, down, none, count, chosen, true, none, Activation::silu,
                       0.0f);
  }

  void add_conv() {
    const Buffer output = next_buffer(), input = next_buffer();
    const int start = next(), width = next(), taps = next();
    const auto weight = next_vector(), bias = next_vector();
    plan_.add<ShortConv>(output, input, start, width, weight, bias, taps, Activation::silu, bool(next()));
  }

  void add_recurrence() {
    const Buffer output = next_buffer(), input = next_buffer(), gates = next_buffer();
    const int start = next(), values = next(), keys = next(), key_size = next(), value_size = next();
    const auto rates = next_vector(), step_bias = next_vector(), skip = next_vector();
    plan_.add<Recurrence>(output, input, gates, start, values, keys, key_size, value_size, false, rates, step_bias,
                          skip, 0.0f, 1e30f);
  }

  void add_gated_norm() {
    const Buffer output = next_buffer(), input = next_buffer(), gates = next_buffer();
    const auto weight = next_vector();
    const int width = next(), group = next();
    plan_.add<GatedNorm>(output, input, gates, 0, weight, width, group, 1e-5f, true);
  }

  // One block for the sequence, and one for the snapshot that each step takes.
  void allocate_states() {
    states_.resize(2 * plan_.block_bytes(pools_.size()));
    plan_.bind_pool(pools_.size(), states_.data(), 2, states_.size() / 2);
  }

  void set_tree() { tree_ = next_list<int32_t>(); }

  void replay() {
    const auto path = next_list<int32_t>();
    plan_.replay(1, path);
    context_ += path.size() - std::exchange(tree_, {}).size();
  }

  void add_select() {
    const Buffer output = next_buffer(), input = next_buffer();
    plan_.add<SelectRows>(output, input);
  }

  void add_attention() {
    const Buffer output = next_buffer(), input = next_buffer();
    const Heads heads{next(), next(), next()};
    AttentionOptions options;
    for (double frequency : next_list<double>()) options.rotary.emplace_back(frequency, 0);
    const int pool = next();
    options.scale = next<float>();
    options.query_norm = next_list<float>();
    options.key_norm = next_list<float>();
    options.epsilon = next<float>();
    options.bias = next_list<float>();
    options.waves.resize(next());
    for (auto& waves : options.waves) {
      waves.resize(next());
      for (Wave& wave : waves) wave = {next(), next(), next<float>(), next<uint32_t>(), next<uint64_t>()};
    }
    plan_.add<Attention>(output, input, heads, plan_.pool(pool), options);
  }

  void add_encoder_attention() {
    const Buffer output = next_buffer(), input = next_buffer();
    const Heads heads{next(), next(), next()};
    AttentionOptions options;
    options.mask = MaskKind::all;
    options.radius = next();
    plan_.add<Attention>(output, input, heads, plan_.pool(0), options);
  }

  void set_head() {
    const Buffer logits = next_buffer(), input = next_buffer();
    const Matrix matrix = next_matrix();
    plan_.set_head(logits, input, matrix, next());
  }

  void allocate() {
    table_ = next_list<int32_t>();
    for (size_t pool = 0; pool < pools_.size(); ++pool) {
      pools_[pool].resize(table_.size() * plan_.pool(pool).block_bytes);
      plan_.bind_pool(pool, pools_[pool].data(), table_.size(), plan_.pool(pool).block_bytes);
    }
  }

  Step next_step() {
    Step step;
    step.token_ids = next_list<int32_t>();
    step.query_offsets = {0, step.tokens()};
    step.context_lengths = {context_ += step.tokens()};
    step.block_tables.assign(pools_.size(), {table_});
    return step;
  }

  void encode_text() {
    context_ = 0;
    Step step = next_step();
    step.token_types = next_list<int32_t>();
    run_step(step);
  }

  void step() {
    Step step = next_step();
    if (!states_.empty()) {
      step.block_tables.push_back({{1}});
      step.trees = {tree_};
      step.snapshots = {{{step.tree_start(0), 0}}};
    }
    // Every way of sampling is taken, for the sanitizers' sake.
    for (int row = 0; row < step.tokens(); ++row) {
      step.samples.push_back({.row = row,
                              .temperature = row % 5 / 2.0,
                              .top_k = row % 3 * 7,
                              .top_p = row % 2 ? 1 : 0.8,
                              .uniform = 0.6,
                              .logprobs = 1});
    }
    run_step(step);
  }

  void run_step(const Step& step) {
    for (const SampleResult& result : plan_.run(step)) append("out/best_logprobs", &result.top.at(0).second, 1);
    for (const auto& [name, buffer] : buffers_) append("out/" + name, buffer.data, step.tokens() * buffer.stride);
  }

  std::ifstream script_{"script"};
  CPUContext cpu_;
  Plan plan_{cpu_, kMaxRows};
  std::map<std::string, Buffer> buffers_;
  std::map<std::string, Matrix> matrices_;
  std::deque<Floats> floats_;
  std::deque<Bytes> packed_, pools_;
  Bytes states_;
  std::vector<int32_t> table_, tree_;
  int context_ = 0;
};

}  // namespace

int main(int count, char** arguments) {
  if (count == 4) {
    std::filesystem::current_path(arguments[1]);
    std::filesystem::create_directory("out");
    Interpreter(arguments[2], std::stoi(arguments[3])).run();
  } else {
    for (const std::string& name : instruction_sets()) std::cout << name << '\n';
  }
}
