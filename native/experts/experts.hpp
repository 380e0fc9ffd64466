// The experts op on the pool, for the CPU backend and for a GPU's misses alike.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

#include "experts/directory.hpp"
#include "experts/disk.hpp"
#include "experts/prepared_rows.hpp"
#include "ops/matrix.hpp"
#include "system/pool.hpp"
#include "system/trace.hpp"

namespace hotset {

class Experts final : Chore {
 public:
  // Longer batches are taken this many uses (a row and one of its ids) at a time, which bounds the scratch.
  static constexpr int kSlabUses = 4096;

  // Up to this many uses, each thread keeps to its own rows of every expert (see experts_homes.cpp).
  static constexpr int kFewUses = 32;
  static constexpr int kMostWarmed = Pool::kMostRegions / 3;
  static constexpr int kMostPrepared = 3;  // of those; more would not stay in the second-level caches

  enum class Target { kAdd, kOverwrite, kApart };

  Experts(Pool& pool, const Kernels& kernels)
      : pool_(pool), kernels_(kernels), inputs_(kernels), inner_(kernels), desks_(pool.threads()) {}

  ~Experts() { pool_.end_chore(); }

  // No layer may be added once warm() has been called.
  Directory& directory() { return directory_; }
  const Kernels& kernels() const { return kernels_; }

  // Rewrites a layer's experts in place (see Matrix::interleave), so no GPU may read them afterwards.
  void interleave(int layer);

  // target[row] += scale * the sum over j, in order, of weights[row][j] * expert[ids[row][j]](x[row]).
  // x and target are [rows, hidden]; ids and weights are [rows, top_k]. A negative id adds nothing.
  // With kOverwrite, the target counts as zeros whatever it holds.
  // With kApart it is [rows * top_k, hidden], and each use with an id overwrites its own row, with no weight or scale.
  // Returns the bytes of the distinct experts that it read. For the pool's host thread; it needs no GIL.
  // Throws std::invalid_argument, with `target` untouched, if the layer or an id is out of range; or ReadError.
  size_t run(int layer, const float* x, const int32_t* ids, const float* weights, int rows, int top_k, float scale,
             float* target, Target mode = Target::kAdd);

  // Has waiting threads fetch their own rows of these experts into their caches, in this order, until the next job.
  // They prepare them too. Passes over ids that name no expert in RAM, and any after the first kMostWarmed.
  // For the host thread; returns at once.
  void warm(int layer, std::span<const int32_t> experts);

  // One turn of a wait of the host thread's, in which it warms a little of its own rows.
  void idle() { pool_.idle(); }

  // Writes these distinct experts' blobs, `stride` bytes apart. Throws ReadError.
  void copy(int layer, std::span<const int> experts, uint8_t* target, size_t stride);

  // Has `disk`, which the caller owns, read the experts that are not in RAM.
  void read_through(Disk* disk) { disk_ = disk; }

 private:
  // Uses of one expert, which are adjacent once sorted.
  struct Group {
    int expert, first, count;
  };

  // What a thread keeps for itself during run_at_homes.
  struct alignas(128) Desk {
    Fetcher spare;                        // for tasks of other threads' shares, and while the pool's is replaced
    uint64_t planned = 0, converted = 0;  // the last runs for which it has queued its weights, and converted `inner`
    std::array<PreparedRows, kMostPrepared> prepared;  // of each guess
    std::optional<trace::Span> span;                   // the phase that the host is in
  };
  class HomeRun;

  // The stride of rows of floats, such that threads write whole cache lines and successive rows fall in different sets.
  static size_t padded(int floats) { return size_t(divide_up(floats, kTileRows) | 1) * kTileRows; }

  size_t run_resident(int layer, const float* x, const int32_t* ids, const float* weights, int rows, int top_k,
                      float scale, float* target, Target mode);
  size_t run_from_disk(int layer, const float* x, const int32_t* ids, const float* weights, int rows, int top_k,
                       float scale, float* target, Target mode);
  bool step(int thread) noexcept override;
  void fetch(const Directory::Layer& layer, std::span<const int32_t> experts, Chore* chore);
  void start_fetching(const Directory::Layer& layer);
  void run_at_homes(const Directory::Layer& layer, const float* weights, int top_k, float scale, float* target,
                    Target mode);
  int sort_uses(const Directory::Layer& layer, const int32_t* ids, int uses);
  void take_inputs(const Directory::Layer& layer, const float* x, int rows, int top_k);
  void activate(const Directory::Layer& layer, Group group, int tile, float* gates, float* ups) const;
  void add_bias(const Directory::Layer& layer, Directory::Part part, Group group, int tile, float* out,
                size_t stride) const;
  void gate_up(const Directory::Layer& layer);
  std::span<const uint8_t> first_down(const Directory::Layer& layer, int thread) const;
  void down_project(const Directory::Layer& layer);
  void copy_apart(int hidden, float* target);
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

  std::vector<Desk> desks_;      // by thread
  Scratch<uint8_t> own_inner_;   // [thread][rank]: the activation's result, as down takes it
  Scratch<float> results_;       // by rank: what down makes of that
  std::vector<int32_t> warmed_;  // the experts of the last warm(), until the next run
  uint64_t home_runs_ = 0;

  struct alignas(8) Guess {
    int layer = 0, expert = -1;
  };
  alignas(128) std::array<std::atomic<Guess>, kMostPrepared> to_prepare_;  // a worker may see some of the last call's
};

}  // namespace hotset
