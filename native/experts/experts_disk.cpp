// The experts op over the disk tier, and copying experts out of either tier.
#include <cstring>

#include "experts/experts.hpp"

namespace hotset {

// Runs the experts a wave at a time. Waves come in no fixed order, so each use's result is kept, and they are summed
// at the end as run_resident sums them.
size_t Experts::run_from_disk(int index, const float* x, const int32_t* ids, const float* weights, int rows, int top_k,
                              float scale, float* target, Target mode) {
  const Directory::Layer& layer = directory_.layers[index];
  const size_t hidden = layer.hidden();
  const int uses = rows * top_k;
  std::vector<std::vector<int>> uses_of(layer.blobs.size());
  std::vector<int> experts;
  bool all_held = true;
  for (int use = 0; use < uses; ++use) {
    if (ids[use] < 0) continue;
    if (uses_of[ids[use]].empty()) experts.push_back(ids[use]);
    uses_of[ids[use]].push_back(use);
    all_held = all_held && disk_->holds(index, ids[use]);
    if (use >= uses - disk_->recent_rows() * top_k) disk_->count_use(index, ids[use]);
  }
  if (all_held) {
    disk_->counters.uses += experts.size();
    return run_resident(index, x, ids, weights, rows, top_k, scale, target, mode);
  }

  // In a wave every use is a row of its own, with one expert and a weight of 1.
  float* results = wave_results_.reserve(uses * hidden);
  const std::vector<float> ones(uses, 1.0f);
  std::vector<int> places(uses);  // by use: its row of `results`
  std::vector<int> wave_uses;
  std::vector<int32_t> wave_ids;
  int placed = 0;
  disk_->visit(index, experts, [&](std::span<const int> wave) {
    wave_uses.clear();
    wave_ids.clear();
    for (const int expert : wave) {
      wave_uses.insert(wave_uses.end(), uses_of[expert].begin(), uses_of[expert].end());
      wave_ids.resize(wave_uses.size(), expert);
    }
    const int count = std::ssize(wave_uses);
    float* inputs = wave_inputs_.reserve(count * hidden);
    float* outputs = results + placed * hidden;
    for_rows(pool_, count, hidden, [&](int row, int) {
      std::copy_n(x + wave_uses[row] / top_k * hidden, hidden, inputs + row * hidden);
      std::fill_n(outputs + row * hidden, hidden, -0.0f);  // the one float that adds nothing, not even a sign
    });
    run_resident(index, inputs, wave_ids.data(), ones.data(), count, /*top_k=*/1, /*scale=*/1.0f, outputs,
                 Target::kAdd);
    for (const int use : wave_uses) places[use] = placed++;
  });
  for_rows(pool_, rows, hidden * top_k, [&](int row, int) {
    if (mode == Target::kOverwrite) std::fill_n(target + row * hidden, hidden, 0.0f);
    for (int use = row * top_k; use < (row + 1) * top_k; ++use) {
      if (ids[use] < 0) continue;
      const float* result = results + places[use] * hidden;
      if (mode == Target::kApart) {
        std::copy_n(result, hidden, target + use * hidden);
      } else {
        kernels_.add_scaled(result, scale * weights[use], hidden, target + row * hidden);
      }
    }
  });
  return experts.size() * layer.expert_bytes();
}

void Experts::copy(int index, std::span<const int> experts, uint8_t* target, size_t stride) {
  constexpr size_t kPiece = 128 << 10;
  const Directory::Layer& layer = directory_.layers[index];
  const int pieces = (std::max({layer.part_bytes(0), layer.part_bytes(1), layer.part_bytes(2)}) + kPiece - 1) / kPiece;
  const auto copy_wave = [&](std::span<const int> wave) {
    pool_.run(std::ssize(wave) * 3 * pieces, [&](int task, int) {
      const int expert = wave[task / pieces / 3], part = task / pieces % 3;
      const size_t start = task % pieces * kPiece;
      const size_t size = layer.part_bytes(part);
      uint8_t* blob = target + (std::ranges::find(experts, expert) - experts.begin()) * stride;
      const uint8_t* source = layer.matrix(expert, Directory::Part(part)).data;
      if (start < size) std::memcpy(blob + layer.offsets[part] + start, source + start, std::min(kPiece, size - start));
    });
  };
  if (!disk_) return copy_wave(experts);
  const auto before = disk_->counters.waiting;
  disk_->visit(index, experts, copy_wave);
  disk_->counters.copying += disk_->counters.waiting - before;
}

}  // namespace hotset
