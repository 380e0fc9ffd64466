// What one forward pass works on. plan/batch.py describes each field.
#pragma once

#include <cstdint>
#include <span>

#include "plan.h"

namespace hotset {

// It owns nothing: the arrays are Python's, for the length of one call.
struct Batch {
  std::span<const int32_t> tokens, positions;  // [rows]
  std::span<const int32_t> first_page;         // [rows]: where the row's page table starts in `pages`
  std::span<const int32_t> pages;              // the sequences' page tables, end to end
  std::span<const int32_t> outputs;            // the rows that need logits
  std::span<const SamplingParams> params;      // [outputs]
  std::span<const LogitAdjustment> adjustments;
  std::span<const uint32_t> masks;         // [masks, ceil(vocabulary / 32)]
  std::span<const int32_t> sliding_pages;  // as `pages`, for sliding layers
  std::span<const Run> runs;
  std::span<const float> ngrams;     // [rows, width]
  std::span<const int32_t> sources;  // [rows], in a draft: rows of the batch before

  int rows() const { return static_cast<int>(tokens.size()); }
};

}  // namespace hotset
