#include "experts/doorbell.hpp"

#include <algorithm>
#include <atomic>
#include <utility>

#include "system/trace.hpp"

namespace hotset {
namespace {

uint32_t read_flag(uint32_t& flag) { return std::atomic_ref(flag).load(std::memory_order_acquire); }

// Publishes what was written before. The store is sequentially consistent, which also drains any non-temporal stores
// that a large memcpy made on this thread.
void raise_flag(uint32_t& flag, uint32_t step) { std::atomic_ref(flag).store(step); }

}  // namespace

Doorbell::Report Doorbell::serve(uint32_t step, int rows, int first, int stop, Clock::duration patience) {
  try {
    return answer(step, rows, first, stop, patience);
  } catch (...) {
    answer(step, rows, first, stop, {});  // with no patience, it only raises the flags
    throw;
  }
}

Doorbell::Report Doorbell::answer(uint32_t step, int rows, int first, int stop, Clock::duration patience) {
  Report report;
  auto since = Clock::now();
  auto lap = [&since](Clock::duration& term) {
    auto now = Clock::now();
    term += now - since;
    since = now;
  };
  for (int record = first; record < stop; ++record) {
    Mail& mail = box_.mail[record];
    const int layer = layers_[record];
    report.served = report.served && await_request(layer, mail, step, patience);
    lap(report.waiting);
    if (!report.served) {
      raise_flag(mail.staged, step);
      raise_flag(mail.answered, step);
      continue;
    }
    uint32_t wants = read_flag(mail.asked);
    if (wants & WANTS_STAGING) {
      stage(layer, mail);
      raise_flag(mail.staged, step);
      lap(report.staging);
    }
    if (wants & WANTS_POOL) {
      experts_.run(layer, box_.inputs, mail.pool_ids, mail.weights, rows, top_k_, 1.0f, box_.answer, mode_);
      raise_flag(mail.answered, step);
      lap(report.computing);
    }
  }
  return report;
}

Doorbell::Tally Doorbell::tally(int rows, int first, int stop, std::span<float> scores, float gain) const {
  const size_t experts = scores.size() / strides_.size();
  Tally tally;
  for (int record = first; record < stop; ++record) {
    const Mail& mail = box_.mail[record];
    const int layer = layers_[record];
    const int counts[] = {mail.hits, mail.pulls, mail.pooled};
    for (int i = 0; i < 3; ++i) {
      tally.experts[i] += counts[i];
      tally.bytes[i] += counts[i] * strides_[layer];
    }
    tally.guesses += mail.guesses;
    tally.guesses_used += mail.guesses_used;
    tally.wasted_bytes += size_t(double(mail.wasted) * strides_[layer]);
    for (const size_t expert : std::span(mail.routed, rows * top_k_)) {
      if (expert < experts) scores[layer * experts + expert] += gain;  // -1 is no choice
    }
  }
  return tally;
}

std::chrono::nanoseconds Doorbell::take_pcie_time(int records) {
  int64_t total = 0;
  for (Mail& mail : std::span(box_.mail, records)) {
    for (unsigned& time : mail.pcie_ns) total += std::exchange(time, 0);
  }
  return std::chrono::nanoseconds(total);
}

bool Doorbell::await_request(int layer, Mail& mail, uint32_t step, Clock::duration patience) {
  const trace::Span span("wait for the GPU");
  // Time passes in small ticks only, so that being stopped or suspended does not count against the GPU.
  constexpr Clock::duration kLongestTick = std::chrono::milliseconds(10);
  bool warming = false;
  for (auto before = Clock::now(); patience.count() > 0 && read_flag(*box_.voided) != step;) {
    for (int spin = 0; spin < 256; ++spin) {
      if (read_flag(mail.asked) >> WANT_BITS == step) return true;
      warming = warming || warm(layer, mail, step);
      experts_.idle();
    }
    auto now = Clock::now();
    patience -= std::min(now - before, kLongestTick);
    before = now;
  }
  return false;
}

// Has the pool warm the guesses that are left to it. False if they have not all come yet.
bool Doorbell::warm(int layer, Mail& mail, uint32_t step) {
  int32_t guesses[MAX_WARMED];
  for (int i = 0; i < MAX_WARMED; ++i) {
    const uint32_t word = read_flag(mail.warm[i]);
    if (uint16_t(word >> 16) != uint16_t(step)) return false;
    guesses[i] = int16_t(word);
  }
  if (guesses[0] >= 0) experts_.warm(layer, guesses);
  return true;
}

void Doorbell::stage(int layer, const Mail& mail) {
  const trace::Span span("staging", layer);
  experts_.copy(layer, {mail.pulled, size_t(mail.pulls)}, box_.staging_buffer, strides_[layer]);
}

}  // namespace hotset
