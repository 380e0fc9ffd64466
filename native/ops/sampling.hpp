// The Sample op, as backends/reference/sampling.py defines it.
#pragma once

#include <vector>

#include "kernels/kernels.hpp"
#include "runner/batch.hpp"

namespace hotset {

// Draws tokens by the Gumbel-max trick. It holds scratch, so each thread has its own.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocabulary) : kernels_(kernels), vocabulary_(vocabulary) {}

  // Throws std::invalid_argument if `params` points outside the batch or the vocabulary.
  void check(const SamplingParams& params, const Batch& batch) const;

  int draw(const float* logits, const SamplingParams& params, const Batch& batch);

 private:
  const float* adjust(const float* logits, const SamplingParams& params, const Batch& batch);
  float kth_largest(const float* logits, int k);
  int noisy_best(const float* logits, const SamplingParams& params, float floor, int best) const;

  const Kernels& kernels_;
  int vocabulary_;
  std::vector<float> adjusted_, heap_;
};

}  // namespace hotset
