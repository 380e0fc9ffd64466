// The Sample op, as backends/reference/sampling.py defines it.
#pragma once

#include <vector>

#include "kernels/kernels.hpp"
#include "runner/batch.hpp"

namespace hotset {

// One thread's means to draw tokens.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocabulary) : kernels_(kernels), size_(vocabulary) {}

  // Throws std::invalid_argument if `draw` points outside the batch or the vocabulary.
  void check(const SamplingParams& draw, const Batch& batch) const;

  int draw(const float* logits, const SamplingParams& draw, const Batch& batch);

 private:
  const float* edit(const float* logits, const SamplingParams& draw, const Batch& batch);
  float kth_largest(const float* logits, int k);
  int noisy_best(const float* logits, const SamplingParams& draw, float floor, int best) const;

  const Kernels& kernels_;
  int size_;
  std::vector<float> edited_, heap_;
};

}  // namespace hotset
