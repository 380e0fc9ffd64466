// What one pass of a plan works on, as in plan/batch.py.
#pragma once

#include <cstdint>
#include <span>

namespace hotset {

struct SamplingParams {
  uint64_t seed;
  float temperature, top_p, min_p;
  int32_t top_k, first_adjustment, adjustments, mask, position;
};

struct LogitAdjustment {
  int32_t token;
  float penalty, bias;
};

constexpr int kMostTentative = 7;  // as MAX_TENTATIVE in plan/ops.py

struct Run {
  int32_t rows, source, replay, target, tentative;
};

struct Batch {
  std::span<const int32_t> tokens, positions, first_page, pages, outputs;
  std::span<const SamplingParams> params;
  std::span<const LogitAdjustment> adjustments;
  std::span<const uint32_t> masks;  // [masks, ceil(vocabulary / 32)]
  std::span<const int32_t> sliding_pages;
  std::span<const Run> runs;
  std::span<const float> ngrams;
  std::span<const int32_t> sources;

  int rows() const { return static_cast<int>(tokens.size()); }
};

}  // namespace hotset
