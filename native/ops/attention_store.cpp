// The first half of an attention op: its place in the pool, and a step's queries, keys and values on their way there.
#include <cmath>
#include <numbers>
#include <utility>

#include "formats/kv_slots.h"
#include "ops/attention.h"

namespace fleetwing {

// The kernels turn every channel of a head, so the pairs that should stay get a frequency of 0.
static std::vector<Rotary::Channel> rotary_channels(const AttentionOptions& options, int size) {
  require(size > 0 && size <= kMaxHeadSize && size % 2 == 0, "attention: wrong head size");
  require(int(options.rotary.size()) * 2 <= size, "attention: too many frequencies");
  std::vector<Rotary::Channel> channels;
  for (const auto& [frequency, axis] : options.rotary) channels.push_back({frequency, axis});
  channels.resize(size / 2);
  return channels;
}

const Rotary& AttentionWorkspace::rotary_for(std::vector<Rotary::Channel> channels, const KVPool& pool, int max_rows) {
  const int last_in_window = pool.sinks ? pool.window - 1 : 0;
  const auto found =
      std::ranges::find_if(rotaries, [&](const Rotary& r) { return r.matches(channels, last_in_window); });
  return found != rotaries.end() ? *found : rotaries.emplace_back(std::move(channels), max_rows, last_in_window);
}

Attention::Attention(OpContext& context, Buffer output, Buffer input, Heads heads, KVPool& pool,
                     const AttentionOptions& options)
    : cpu_(context.cpu),
      pattern_(context.read_pattern),
      kernels_(cpu_.kernels.attention[int(pool.type)]),
      work_(context.workspace<AttentionWorkspace>()),
      pool_(pool),
      rotary_(work_.rotary_for(rotary_channels(options, heads.size), pool, context.max_rows)),
      output_(output),
      input_(input),
      heads_(heads),
      options_(options),
      head_bytes_(heads.chunks() * 2 * kTileBytes[int(pool.type)]),
      partial_bytes_(offsetof(Partial, values) + heads.chunks() * kTile * sizeof(float)),
      query_chunks_(heads.chunks()) {
  require(heads.kv > 0 && heads.query >= 0 && heads.query % heads.kv == 0, "attention: wrong head counts");
  const int input_heads = heads.query + (!options.stores ? 0 : options.keys_are_values ? 1 : 2) * heads.kv;
  require(input.holds(input_heads * heads.size) && output.holds(heads.query * heads.size), "attention: wrong width");
  require(options.mask == MaskKind::causal || options.mask == MaskKind::cross || !pool.window,
          "attention: an encoder has no window");
  require(!options.radius || (*options.radius >= 0 && options.mask == MaskKind::all), "attention: wrong radius");
  require(!pool.data, "attention: the pool is already laid out");
  require(options.growth_period > 0, "attention: wrong period");
  for (const auto* weights : {&options.query_norm, &options.key_norm, &options.value_norm}) {
    optional_vector(*weights, ceil_div(heads.size, kGroup) * kGroup);
  }
  require(options.sink_logits.empty() || int(options.sink_logits.size()) == heads.query,
          "attention: wrong sink logits");
  for (float logit : options.sink_logits) sink_logits_.push_back({logit * std::numbers::log2e_v<float>, 1, {}, {}});
  claim_slots(pool);
  if (!options.bias.empty()) set_bias(options.bias);
  if (!options.waves.empty()) set_waves(pool);
  const size_t query_rows = size_t(input.capacity) * heads.query;
  work_.queries.reserve((pool.sinks ? 2 : 1) * query_rows * query_chunks_ * kTile * sizeof(float));
  work_.partials.reserve(AttentionWorkspace::kPartialBytes + sizeof(Partial));
  work_.paths.reserve(cpu_.pool.size() * kSpanBlocks * head_bytes_);
}

// An encoder's layers all use the same bytes in turn.
void Attention::claim_slots(KVPool& pool) {
  const size_t bytes = heads_.kv * head_bytes_;
  if (!options_.stores) {
    require(pool.layer_offsets.contains(options_.slots), "attention: no layer stores these slots");
    layer_offset_ = pool.layer_offsets[options_.slots];
    require(layer_offset_ + bytes <= pool.block_bytes, "attention: the slots are too small");
  } else if (options_.mask == MaskKind::causal) {
    layer_offset_ = pool.layer_offsets[options_.slots] = std::exchange(pool.block_bytes, pool.block_bytes + bytes);
  } else {
    pool.block_bytes = std::max(pool.block_bytes, bytes);
  }
}

void Attention::set_bias(std::span<const float> table) {
  require(heads_.query > 0 && table.size() % heads_.query == 0 && table.size() / heads_.query % 2 == 1,
          "attention: wrong bias");
  const int length = int(table.size()) / heads_.query;
  bias_radius_ = length / 2;
  for (int head = 0; head < heads_.query; ++head) {
    for (int at = -kTile; at < length + kTile; ++at) {
      bias_.push_back(table[head * length + std::clamp(at, 0, length - 1)] * std::numbers::log2e_v<float>);
    }
  }
}

void Attention::set_waves(KVPool& pool) {
  const bool is_coarse = pool.type != KVType::f16 && pool.type != KVType::int16;
  require(int(options_.waves.size()) == heads_.kv && is_coarse && options_.mask == MaskKind::causal,
          "attention: waves are for each head of a cache of 8 bits or fewer");
  for (const auto& waves : options_.waves) {
    require(waves.size() <= kMaxHeadSize, "attention: too many waves");
    for (const Wave& wave : waves) {
      require(wave.channel >= 0 && wave.channel < heads_.size && wave.axis >= 0 && wave.axis < kAxes,
              "attention: wrong wave");
    }
    query_chunks_ = std::max(query_chunks_, heads_.chunks() + ceil_div(int(waves.size()), kTile));
  }
  keeps_shifts_ = rotary_.has_axes();
  if (keeps_shifts_ && !pool.shifts_offset) {
    pool.shifts_offset = std::exchange(pool.block_bytes, pool.block_bytes + 2 * kTileBytes[int(pool.type)]);
  }
}

const float* Attention::normed(const float* head, const std::vector<float>& weights, float* room) const {
  if (weights.empty()) return head;
  std::fill(std::copy_n(head, heads_.size, room), room + ceil_div(heads_.size, kGroup) * kGroup, 0.0f);
  cpu_.kernels.norm({weights.data(), nullptr, heads_.size, options_.epsilon, NormKind::rms}, room, nullptr, room);
  return room;
}

// The kernels pair a head's two halves. If only its first channels turn, they are moved to be such pairs. Queries and
// keys move alike, so no score changes.
const float* Attention::paired(const float* head, float gain, float* room) const {
  const int pairs = int(options_.rotary.size()), half = heads_.size / 2;
  if (pairs == 0 || (pairs == half && gain == 1)) return head;
  if (head != room) std::copy_n(head, heads_.size, room);
  for (float& value : std::span(room, 2 * pairs)) value *= gain;
  std::rotate(room + pairs, room + 2 * pairs, room + half + pairs);
  return room;
}

void Attention::write_all(const Step& step) {
  work_.writes.clear();
  for (int sequence = 0; sequence < step.sequences(); ++sequence) {
    const int start = step.first_slot(sequence), tokens = step.context_lengths[sequence] - start;
    for (int head = 0; head < heads_.kv; ++head) {
      for (int token = 0, count; token < tokens; token += count) {
        count = std::min(tokens - token, kTile - (start + token) % kTile);
        work_.writes.push_back({sequence, head, token, count});
      }
    }
  }
  const int writes = int(work_.writes.size());
  cpu_.pool.for_each(writes, [&](int index, int) {
    constexpr int kLead = 3;  // One token's write is over sooner than memory answers.
    if (index + kLead < writes && options_.stores) prefetch_slot(step, work_.writes[index + kLead]);
    write(step, work_.writes[index]);
  });
}

// A key is a column, so storing one touches every row of its tiles. A value is in one row.
void Attention::prefetch_slot(const Step& step, Write write) const {
  const int slot = step.first_slot(write.sequence) + write.first, index = slot % kTile;
  const TileShape tile(pool_.type);
  uint8_t* const tiles = tiles_of(step, write.sequence, write.head, slot / kTile);
  for (uint8_t* keys = tiles; keys < tiles + head_bytes_; keys += 2 * tile.bytes) {
    for (size_t row = 0; row < tile.rows; ++row) prefetch(keys + row * tile.row_bytes + index * tile.row_bytes / kTile);
    for (size_t at = 0; at < tile.row_bytes; at += 64) prefetch(value_row(pool_.type, {keys, index}) + at);
    if (tile.scale_bytes) prefetch(keys + tile.bytes - 1), prefetch(keys + 2 * tile.bytes - 1);
  }
}

void Attention::write(const Step& step, Write write) {
  const int size = heads_.size, per_kv = heads_.per_kv(), first_slot = step.first_slot(write.sequence);
  uint8_t* const tiles = tiles_of(step, write.sequence, write.head, (first_slot + write.first) / kTile);
  const Waves waves = waves_of(write.head);
  alignas(64) float room[kMaxHeadSize], value_room[kMaxHeadSize];
  for (int token = write.first; token < write.first + write.count; ++token) {
    const int row = step.query_offsets[write.sequence] + token;
    float scale = options_.scale;
    if (options_.growth_rate)
      scale *= 1 + options_.growth_rate * std::log1p(step.positions[row] / options_.growth_period);
    for (int member = 0; member < per_kv; ++member) {
      const float* own = normed(input_.row(row) + (write.head * per_kv + member) * size, options_.query_norm, room);
      own = paired(own, options_.rotary_gain, room);
      const auto prepare = [&](const float* cos_sin, bool for_sinks) {
        float* const output = query(step, write.head, row * per_kv + member, for_sinks);
        kernels_.prepare_query(own, cos_sin, size, scale, waves, output);
      };
      prepare(rotary_.cos_sin(row), false);
      if (pool_.sinks) prepare(rotary_.cos_sin_for_sinks(row, step.positions[row]), true);
    }
    if (!options_.stores) continue;
    const float* key = input_.row(row) + (heads_.query + write.head) * size;
    int32_t shifts[kAxes] = {};
    if (keeps_shifts_ && !step.shifts.empty()) std::copy_n(&step.shifts[row * kAxes], kAxes, shifts);
    if (keeps_shifts_ && write.head == 0) {
      std::memcpy(shifts_of(step, write.sequence, first_slot + token), shifts, sizeof shifts);
    }
    const float* value =
        normed(options_.keys_are_values ? key : key + heads_.kv * size, options_.value_norm, value_room);
    kernels_.store(tiles, (first_slot + token) % kTile, paired(normed(key, options_.key_norm, room), 1, room), value,
                   rotary_.cos_sin(row), size, waves, step.positions[row], shifts);
  }
}

}  // namespace fleetwing
