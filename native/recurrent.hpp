// The ops that keep a state slot for each sequence.
#pragma once

#include "matrix.hpp"
#include "ops.hpp"
#include "window.hpp"

namespace hotset {

// A task takes some columns or one head through all the runs in order, so a run may read what an earlier one wrote.
class Recurrent {
 public:
  Recurrent(Pool& pool, const Kernels& kernels) : pool_(pool), kernels_(kernels) {}

  void convolve(const ops::Convolve& op, const Window& window);
  void delta_rule(const ops::DeltaRule& op, const Window& window);

 private:
  void advance_head(const ops::DeltaRule& op, const Window& window, int head, float* scratch) const;

  Pool& pool_;
  const Kernels& kernels_;
  Scratch<float> floats_;
};

}  // namespace hotset
