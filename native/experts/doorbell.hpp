// The host's side of the doorbell: answers a running graph's requests, layer by layer, with no GIL and no CUDA call.
// The records and flags are described in mailbox.h. The plain transport uses the same code, a layer at a time.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <span>
#include <vector>

#include "experts/experts.hpp"
#include "mailbox.h"
#include "system/pool.hpp"

namespace hotset {

class Doorbell {
 public:
  using Clock = std::chrono::steady_clock;

  // Host memory that the GPU has mapped. The caller owns it.
  struct Mailbox {
    Mail* mail;           // as mailbox.h says
    uint32_t* voided;     // the last step that the GPU gave up on
    const float* inputs;  // [row][hidden]
    float* answer;        // [row][hidden]
    uint8_t* ring;        // for pulls from memory that is not pinned
  };

  struct Report {
    bool served = true;  // false: the step is void
    Clock::duration waiting{}, computing{}, staging{};
  };

  // Of hits, of pulls, and of the pool's share.
  struct Tally {
    std::array<size_t, 3> experts{}, bytes{};
  };

  // `strides` has each layer's bytes from one expert to the next, in the ring as in the slots.
  Doorbell(Pool& pool, Experts& experts, Mailbox mailbox, int top_k, std::vector<size_t> strides)
      : pool_(pool), experts_(experts), box_(mailbox), top_k_(top_k), strides_(std::move(strides)) {}

  // Serves mail [first, stop) of a step. It gives up if the GPU has, or is silent for `patience`; either way the
  // GPU is left with nothing to wait for. So it is if this throws ReadError.
  Report serve(uint32_t round, int rows, int first, int stop, Clock::duration patience);

  // Adds up mail that has been served, and adds `worth` to an expert's score for each row that chose it.
  Tally tally(int rows, int first, int stop, std::span<float> scores, float worth) const;

  // For how long the link was busy with pulls since the last call. The GPU must be idle.
  std::chrono::nanoseconds take_link_time(int records);

 private:
  int layer_of(int record) const { return std::min<int>(record, std::ssize(strides_) - 1); }
  Report answer(uint32_t round, int rows, int first, int stop, Clock::duration patience);
  bool await_request(Mail& mail, uint32_t round, Clock::duration patience) const;
  void stage(int layer, const Mail& mail);

  Pool& pool_;
  Experts& experts_;
  const Mailbox box_;
  const int top_k_;
  const std::vector<size_t> strides_;
};

}  // namespace hotset
