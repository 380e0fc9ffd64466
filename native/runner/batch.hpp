// What one forward pass works on. plan/batch.py describes each field, and a test compares the records' layouts.
#pragma once

#include <cstdint>
#include <span>

#include "mailbox.h"

namespace hotset {

constexpr int kMaxDrafts = MAX_DECODE_ROWS - 1;  // so also the most tentative rows of a run

// How one output is sampled.
struct SamplingParams {
  uint64_t seed;
  float temperature, top_p, min_p;
  int32_t top_k, first_adjustment, adjustments, mask, position;
};

// logit = (logit > 0 ? logit / penalty : logit * penalty) + bias
struct LogitAdjustment {
  int32_t token;
  float penalty, bias;
};

// Adjacent rows of one sequence, as recurrent layers see them.
struct Run {
  int32_t rows;
  int32_t source;     // the state page that it reads, or -1 at the start of a sequence
  int32_t replay;     // how many of that page's tentative rows stand
  int32_t target;     // the state page that it writes
  int32_t tentative;  // how many of its last rows can be taken back
};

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
