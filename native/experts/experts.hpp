// The experts op on the pool, for the CPU backend and for a GPU's misses alike.
#pragma once

#include <cstdint>
#include <vector>

#include "experts/directory.hpp"
#include "experts/disk.hpp"
#include "ops/matrix.hpp"
#include "system/pool.hpp"

namespace hotset {

class Experts {
 public:
  // Longer batches are taken this many uses (a row and one of its ids) at a time, which bounds the scratch.
  static constexpr int kSlabUses = 4096;

  Experts(Pool& pool, const Kernels& kernels) : pool_(pool), kernels_(kernels), inputs_(kernels), inner_(kernels) {}

  Directory& directory() { return directory_; }
  const Kernels& kernels() const { return kernels_; }

  // Rewrites a layer's experts in place (see Matrix::interleave), so no GPU may read them afterwards.
  void interleave(int layer);

  // target[row] += scale * the sum over j, in order, of weights[row][j] * expert[ids[row][j]](x[row]).
  // x and target are [rows, hidden]; ids and weights are [rows, top_k]. A negative id adds nothing.
  // Returns the bytes of the distinct experts that it read. For the pool's host thread; it needs no GIL.
  // Throws std::invalid_argument, with `target` untouched, if the layer or an id is out of range; or ReadError.
  size_t run(int layer, const float* x, const int32_t* ids, const float* weights, int rows, int top_k, float scale,
             float* target);

  // Writes these distinct experts' blobs, `stride` bytes apart. Throws ReadError.
  void copy(int layer, std::span<const int> experts, uint8_t* target, size_t stride);

  // Has `disk`, which the caller owns, read the experts that are not in RAM.
  void read_through(Disk* disk) { disk_ = disk; }

 private:
  // Uses of one expert, which are adjacent once sorted.
  struct Group {
    int expert, first, count;
  };

  size_t run_resident(int layer, const float* x, const int32_t* ids, const float* weights, int rows, int top_k,
                      float scale, float* target);
  size_t run_from_disk(int layer, const float* x, const int32_t* ids, const float* weights, int rows, int top_k,
                       float scale, float* target);
  int sort_uses(const Directory::Layer& layer, const int32_t* ids, int uses);
  void gate_up(const Directory::Layer& layer, const float* x, int rows, int top_k);
  std::span<const uint8_t> first_down(const Directory::Layer& layer, int thread) const;
  void down_project(const Directory::Layer& layer);
  void sum(int hidden, const float* weights, int rows, int top_k, float scale, float* target);

  Pool& pool_;
  const Kernels& kernels_;
  Directory directory_;
  Disk* disk_ = nullptr;
  Scratch<float> wave_inputs_, wave_results_;  // by use, in the order in which the experts came

  // A use's rank is its position once the uses are sorted by expert.
  std::vector<int> starts_;  // by expert: its first rank
  std::vector<int> ranks_;   // by use: its rank, or -1
  std::vector<int> uses_;    // by rank
  std::vector<Group> groups_;
  std::vector<const void*> gate_inputs_, up_inputs_, down_inputs_;  // by rank
  Activations inputs_, inner_;                                      // by row, and by rank
  Scratch<float> floats_;  // by rank: the activation's result, and then what down makes of it
};

}  // namespace hotset
