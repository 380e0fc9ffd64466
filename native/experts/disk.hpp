// The disk tier: fixed slots in RAM over the model's own files. Only the pool's host thread uses it.
//
// A slot is empty, being read, or has an owner. An expert becomes the owner, and gets its address in the directory,
// only once all of it has landed and its file is seen to be unchanged. So no failure can leave a false hit.
// An expert's key is its layer * experts a layer + its id.
#pragma once

#include <array>
#include <chrono>
#include <deque>
#include <functional>
#include <span>
#include <stdexcept>
#include <vector>

#include "experts/directory.hpp"
#include "system/os_reads.hpp"

namespace hotset {

// A failed read, in a whole sentence for the user. The tier can be used again afterwards.
struct ReadError : std::runtime_error {
  using runtime_error::runtime_error;
};

class Disk {
 public:
  using Clock = std::chrono::steady_clock;
  using Use = std::function<void(std::span<const int> experts)>;

  static constexpr int kEmpty = -1;
  static constexpr int kMostReading = 16;  // experts; as many make a wave, so the disk is busy while one is computed
  static constexpr std::chrono::seconds kPatience{30};

  // Shared with the policy, which changes `probs` between batches.
  struct Tables {
    std::span<const float> probs;  // by key: the probability that a token uses it; never 0
    std::span<int32_t> owner;      // by slot: a key, or kEmpty
    std::span<int32_t> uses;       // by key: how often the last rows of batches chose it, until the policy clears it
    float gain;                    // what each of those uses adds to a probability meanwhile
    int recent_rows;               // how many of a batch's last rows count
  };

  struct Extent {
    int64_t file, offset;
  };

  struct Counters {
    uint64_t uses = 0, misses = 0, bytes = 0;
    uint64_t awaited = 0;       // the bytes of the reads that ended during `waiting`
    Clock::duration reading{};  // a read was under way, as far as the host saw
    Clock::duration waiting{};  // the host could do nothing else
    Clock::duration copying{};  // the part of `waiting` that was for a copy to a GPU
  };

  Disk(Directory& directory, const std::vector<std::string>& paths, bool direct, Tables tables);

  // Gives the directory's next layer `count` slots from `first` on, which lie end to end at `memory`. Layers may share
  // slots. `extents` has three for each expert.
  void add_layer(int first, int count, uint8_t* memory, size_t slot_bytes, std::span<const Extent> extents);

  // The bytes of a slot that a matrix takes. Whole sectors are read, wherever it starts in one.
  static size_t padded_bytes(size_t bytes);

  // Calls `use` with each of these distinct experts once, a wave at a time: those in RAM while the others are read,
  // and those as they land. None loses its slot before its wave has been used. Throws ReadError.
  void visit(int layer, std::span<const int> experts, const Use& use);

  bool holds(int layer, int expert) const { return directory_.layers[layer].blobs[expert] != nullptr; }
  void count_use(int layer, int expert) { ++tables_.uses[layers_[layer].first_key + expert]; }
  int recent_rows() const { return tables_.recent_rows; }
  bool direct() const;

  Counters counters;

 private:
  struct Layer {
    int first_key, first_slot, slots;
    uint8_t* memory;
    size_t slot_bytes;
    std::vector<Extent> extents;
  };

  struct Slot {
    int layer = 0, expert = 0;
    int parts_due = 0;   // reads under way, which may outlive the visit that began them
    bool held = false;   // by the visit in hand
    bool sound = false;  // none of its reads has failed or been abandoned
  };

  void run_waves(int layer, std::span<const int> experts, const Use& use);
  int choose_victim(int layer) const;
  void start(int layer, int expert, int slot);
  void collect(Clock::duration patience);
  void land(int slot);
  void await_any();
  void abandon_visit();
  void fail(const os::File& file, const std::string& cause);
  os::Reads::Read read_of(int slot, int part) const;
  uint8_t* address(int slot) const;
  int key(const Slot& slot) const { return layers_[slot.layer].first_key + slot.expert; }

  Directory& directory_;
  const Tables tables_;
  std::deque<os::File> files_;
  os::Reads reads_;
  std::vector<Layer> layers_;
  std::vector<Slot> slots_;
  std::vector<int> slot_of_;  // by key
  std::vector<int> ready_;    // experts of the visit in hand that are in RAM and not yet used
  int reading_ = 0;           // slots
  Clock::time_point reading_since_;
  std::string failure_;
};

}  // namespace hotset
