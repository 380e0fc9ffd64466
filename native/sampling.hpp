// The Sample op, as backends/reference_sampling.py defines it.
#pragma once

#include <vector>

#include "kernels/kernels.hpp"
#include "window.hpp"

namespace hotset {

// One thread's means to draw tokens.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocabulary) : kernels_(kernels), size_(vocabulary) {}

  // Throws std::invalid_argument if `draw` points outside the window or the vocabulary.
  void check(const Draw& draw, const Window& window) const;

  int draw(const float* logits, const Draw& draw, const Window& window);

 private:
  const float* edit(const float* logits, const Draw& draw, const Window& window);
  float kth_largest(const float* logits, int k);
  int noisy_best(const float* logits, const Draw& draw, float floor, int best) const;

  const Kernels& kernels_;
  int size_;
  std::vector<float> edited_, heap_;
};

}  // namespace hotset
