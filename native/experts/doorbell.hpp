// The host's side of the doorbell: answers a CUDA graph's requests, layer by layer, with no GIL and no CUDA call.
// The records and flags are described in mailbox.h. The plain transport uses the same code, a layer at a time.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <span>
#include <vector>

#include "experts/experts.hpp"
#include "mailbox.h"

namespace hotset {

class Doorbell {
 public:
  using Clock = std::chrono::steady_clock;

  // Host memory that the GPU has mapped. The caller owns it.
  struct Mailbox {
    Mail* mail;               // as mailbox.h says
    uint32_t* voided;         // the last step that the GPU gave up on
    const float* inputs;      // [row][hidden]
    float* answer;            // [row][hidden], or [pair][hidden] if pairs are answered apart
    uint8_t* staging_buffer;  // for pulls from memory that is not pinned
  };

  struct Report {
    bool served = true;  // false: the step is void
    Clock::duration waiting{}, computing{}, staging{};
  };

  // Distinct experts and their bytes, each as hits, pulls and the pool's share.
  struct Tally {
    std::array<size_t, 3> experts{}, bytes{};
    size_t guesses = 0, guesses_used = 0;
    size_t wasted_bytes = 0;  // that crossed PCIe besides
  };

  // `strides` has each layer's bytes from one expert to the next, in the staging buffer as in the slots.
  // `layers` has the layer of each mail record.
  Doorbell(Experts& experts, Mailbox mailbox, int top_k, bool apart, std::vector<size_t> strides,
           std::vector<int> layers)
      : experts_(experts),
        box_(mailbox),
        top_k_(top_k),
        mode_(apart ? Experts::Target::kApart : Experts::Target::kOverwrite),
        strides_(std::move(strides)),
        layers_(std::move(layers)) {}

  // Serves mail [first, stop) of a step. It gives up if the GPU has, or is silent for `patience`; then, or if it
  // throws ReadError, it still raises every flag, so the GPU is left with nothing to wait for.
  Report serve(uint32_t step, int rows, int first, int stop, Clock::duration patience);

  // Adds up mail that has been served, and adds `gain` to an expert's score for each row that chose it.
  Tally tally(int rows, int first, int stop, std::span<float> scores, float gain) const;

  // Returns and resets the time that pulls kept the PCIe link busy. The GPU must be idle.
  std::chrono::nanoseconds take_pcie_time(int records);

 private:
  Report answer(uint32_t step, int rows, int first, int stop, Clock::duration patience);
  bool await_request(int layer, Mail& mail, uint32_t step, Clock::duration patience);
  bool warm(int layer, Mail& mail, uint32_t step);
  void stage(int layer, const Mail& mail);

  Experts& experts_;
  const Mailbox box_;
  const int top_k_;
  const Experts::Target mode_;
  const std::vector<size_t> strides_;
  const std::vector<int> layers_;
};

}  // namespace hotset
