#include "experts/experts.hpp"

#include <utility>

#include "system/trace.hpp"

#include "ops/swiglu.hpp"
#include "ops/tanh.hpp"

namespace hotset {

using Layer = Directory::Layer;
using enum Directory::Part;

void Experts::interleave(int index) {
  Layer& layer = directory_.layers.at(index);
  pool_.end_chore();
  for (const auto part : {kGate, kUp, kDown}) {
    std::vector<const uint8_t*> places;
    for (const uint8_t* blob : layer.blobs) places.push_back(blob + layer.offsets[part]);
    layer.parts[part].interleave(pool_, places);
  }
}

size_t Experts::run(int index, const float* x, const int32_t* ids, const float* weights, int rows, int top_k,
                    float scale, float* target, Target mode) {
  require(index >= 0 && index < std::ssize(directory_.layers), "there is no such layer of experts");
  require(rows >= 0 && top_k > 0, "a row needs at least one expert id");
  const Layer& layer = directory_.layers[index];
  require(std::all_of(ids, ids + size_t(rows) * top_k, [&](int32_t id) { return id < std::ssize(layer.blobs); }),
          "an expert id is out of range");
  if (!disk_) return run_resident(index, x, ids, weights, rows, top_k, scale, target, mode);
  return run_from_disk(index, x, ids, weights, rows, top_k, scale, target, mode);
}

size_t Experts::run_resident(int index, const float* x, const int32_t* ids, const float* weights, int rows, int top_k,
                             float scale, float* target, Target mode) {
  const Layer& layer = directory_.layers[index];
  size_t bytes = 0;
  const int slab = divide_up(kSlabUses, top_k);
  for (int first = 0; first < rows; first += slab) {
    const int count = std::min(slab, rows - first);
    const size_t use = size_t(first) * top_k;
    const size_t value = size_t(first) * layer.hidden();
    float* out = target + (mode == Target::kApart ? value * top_k : value);
    bytes += sort_uses(layer, ids + use, count * top_k) * layer.expert_bytes();
    // Homes pay only where threads wait for a GPU, which cannot read an interleaved layer.
    const bool few = !groups_.empty() && std::ssize(uses_) <= kFewUses && !layer.parts[kGate].interleaved;
    if (mode == Target::kOverwrite && !few) std::fill_n(out, size_t(count) * layer.hidden(), 0.0f);
    if (groups_.empty()) continue;
    if (few) start_fetching(layer);
    take_inputs(layer, x + value, count, top_k);
    if (few) {
      run_at_homes(layer, weights + use, top_k, scale, out, mode);
      continue;
    }
    gate_up(layer);
    down_project(layer);
    if (mode == Target::kApart) {
      copy_apart(layer.hidden(), out);
    } else {
      sum(layer.hidden(), weights + use, count, top_k, scale, out);
    }
  }
  return bytes;
}

// Sorts the uses by expert, with a counting sort, and cuts them into groups. Returns the number of experts in use.
int Experts::sort_uses(const Layer& layer, const int32_t* ids, int uses) {
  starts_.assign(layer.blobs.size(), 0);
  for (int use = 0; use < uses; ++use) {
    if (ids[use] >= 0) ++starts_[ids[use]];
  }
  groups_.clear();
  int sorted = 0;
  int experts = 0;
  for (int expert = 0; expert < std::ssize(starts_); ++expert) {
    int left = std::exchange(starts_[expert], sorted);
    experts += left > 0;
    while (left > 0) {
      const int count = std::min(left, kBatchRows);
      groups_.push_back({expert, sorted, count});
      sorted += count;
      left -= count;
    }
  }
  ranks_.resize(uses);
  uses_.resize(sorted);
  for (int use = 0; use < uses; ++use) {
    ranks_[use] = ids[use] < 0 ? -1 : starts_[ids[use]]++;
    if (ids[use] >= 0) uses_[ranks_[use]] = use;
  }
  return experts;
}

// Converts the rows of x to the forms that gate and up take.
void Experts::take_inputs(const Layer& layer, const float* x, int rows, int top_k) {
  const int hidden = layer.hidden(), uses = std::ssize(uses_);
  inputs_.reset(rows, std::span(layer.parts).first(2));
  for_rows(pool_, rows, hidden, [&](int row, int) { inputs_.set(row, x + size_t(row) * hidden); });
  gate_inputs_.resize(uses);
  up_inputs_.resize(uses);
  for (int rank = 0; rank < uses; ++rank) {
    gate_inputs_[rank] = inputs_.row(uses_[rank] / top_k, layer.parts[kGate]);
    up_inputs_[rank] = inputs_.row(uses_[rank] / top_k, layer.parts[kUp]);
  }
}

// Adds an expert's bias, if it has one, to a tile of a group's products.
void Experts::add_bias(const Layer& layer, Directory::Part part, Group group, int tile, float* out,
                       size_t stride) const {
  if (layer.biases[part].empty()) return;
  const int rows = layer.parts[part].rows, first = tile * kTileRows;
  const float* bias = &layer.biases[part][size_t(group.expert) * rows + first];
  for (int i = 0; i < group.count; ++i)
    kernels_.add_scaled(bias, 1, std::min(kTileRows, rows - first), out + i * stride);
}

// floats_ = activation(gates, ups), for a tile of a group's products, which are [count][kTileRows].
void Experts::activate(const Layer& layer, Group group, int tile, float* gates, float* ups) const {
  add_bias(layer, kGate, group, tile, gates, kTileRows);
  add_bias(layer, kUp, group, tile, ups, kTileRows);
  const int column = tile * kTileRows, size = std::min(kTileRows, layer.width() - column);
  for (int i = 0; i < group.count; ++i, gates += kTileRows, ups += kTileRows) {
    float* out = floats_.data() + (group.first + i) * padded(layer.width()) + column;
    if (layer.activation == Activation::CLAMPED_SWIGLU) {
      kernels_.clamped_swiglu(gates, ups, layer.limit, layer.slope, size, out);
    } else if (layer.activation == Activation::SITU) {
      kernels_.situ(gates, ups, layer.limit, layer.slope, size, out);
    } else if (layer.activation == Activation::GEGLU) {
      geglu(kernels_, gates, ups, size, out);
    } else {
      swiglu(kernels_, gates, ups, layer.limit, size, out);
    }
  }
}

// inner_ = activation(gate x, up x)
void Experts::gate_up(const Layer& layer) {
  const trace::Span span("gate/up");
  const int hidden = layer.hidden(), width = layer.width(), uses = std::ssize(uses_);
  const int tiles = layer.parts[kGate].tiles();
  const size_t stride = padded(width);
  float* inner = floats_.reserve(uses * padded(std::max(width, hidden)));
  const auto tile_of = [&](int unit) {
    return layer.matrix(groups_[unit / tiles].expert, kGate).row(unit % tiles * kTileRows);
  };
  const auto gate_and_up = [&](int unit, const uint8_t* next) {
    const auto [expert, first, count] = groups_[unit / tiles];
    const int tile = unit % tiles, column = tile * kTileRows;
    const Matrix gate = layer.matrix(expert, kGate), up = layer.matrix(expert, kUp);
    alignas(64) float gates[kBatchRows][kTileRows], ups[kBatchRows][kTileRows];
    gate.multiply_tile(tile, {up.row(column), &gate_inputs_[first], count, gates[0], kTileRows});
    up.multiply_tile(tile, {next, &up_inputs_[first], count, ups[0], kTileRows});
    activate(layer, groups_[unit / tiles], tile, gates[0], ups[0]);
  };
  for_tiles(pool_, std::ssize(groups_) * tiles, tile_of, gate_and_up,
            {.units = 1, .bytes = kTileRows * layer.parts[kGate].row_bytes},
            [&](int thread) { return first_down(layer, thread); });
  inner_.reset(uses, std::span(layer.parts).last(1));
  for_rows(pool_, uses, width, [&](int rank, int) { inner_.set(rank, inner + rank * stride); });
}

// The weights with which a thread's share of down_project() starts, so that memory is busy between the two jobs.
std::span<const uint8_t> Experts::first_down(const Layer& layer, int thread) const {
  const int tiles = layer.parts[kDown].tiles(), units = std::ssize(groups_) * tiles;
  const int start = share_start(units, thread, pool_.threads()), stop = share_start(units, thread + 1, pool_.threads());
  if (start == stop) return {};
  const Matrix down = layer.matrix(groups_[start / tiles].expert, kDown);
  const int row = start % tiles * kTileRows;
  return {down.row(row), std::min(down.rows - row, (stop - start) * kTileRows) * down.row_bytes};
}

// floats_ = down inner_
void Experts::down_project(const Layer& layer) {
  const trace::Span span("down");
  down_inputs_.resize(uses_.size());
  for (int rank = 0; rank < std::ssize(uses_); ++rank) down_inputs_[rank] = inner_.row(rank, layer.parts[kDown]);

  const int tiles = layer.parts[kDown].tiles();
  const size_t stride = padded(layer.hidden());
  const auto tile_of = [&](int unit) {
    return layer.matrix(groups_[unit / tiles].expert, kDown).row(unit % tiles * kTileRows);
  };
  const auto down = [&](int unit, const uint8_t* next) {
    const auto [expert, first, count] = groups_[unit / tiles];
    float* out = floats_.data() + first * stride + unit % tiles * kTileRows;
    layer.matrix(expert, kDown).multiply_tile(unit % tiles, {next, &down_inputs_[first], count, out, stride});
    add_bias(layer, kDown, groups_[unit / tiles], unit % tiles, out, stride);
  };
  // These tiles are short, and one is used up sooner than memory can bring the next.
  const size_t bytes = kTileRows * layer.parts[kDown].row_bytes;
  for_tiles(pool_, std::ssize(groups_) * tiles, tile_of, down,
            {.units = std::min(divide_up(12 << 10, bytes), 4), .bytes = bytes});
}

void Experts::copy_apart(int hidden, float* target) {
  for_rows(pool_, std::ssize(uses_), hidden, [&](int rank, int) {
    std::copy_n(floats_.data() + rank * padded(hidden), hidden, target + size_t(uses_[rank]) * hidden);
  });
}

void Experts::sum(int hidden, const float* weights, int rows, int top_k, float scale, float* target) {
  for_rows(pool_, rows, hidden * top_k, [&](int row, int) {
    for (int use = row * top_k; use < (row + 1) * top_k; ++use) {
      if (ranks_[use] < 0) continue;
      const float* result = floats_.data() + ranks_[use] * padded(hidden);
      kernels_.add_scaled(result, scale * weights[use], hidden, target + size_t(row) * hidden);
    }
  });
}

}  // namespace hotset
