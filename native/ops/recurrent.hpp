// The ops that keep a state page for each sequence.
#pragma once

#include "ops/matrix.hpp"
#include "runner/batch.hpp"
#include "runner/ops.hpp"

namespace hotset {

// A task takes some columns or one head through all the runs in order, so a run may read what an earlier one wrote.
class Recurrent {
 public:
  Recurrent(Pool& pool, const Kernels& kernels) : pool_(pool), kernels_(kernels) {}

  void convolve(const ops::Convolve& op, const Batch& batch);
  void delta_rule(const ops::DeltaRule& op, const Batch& batch);

 private:
  void advance_head(const ops::DeltaRule& op, const Batch& batch, int head, float* scratch) const;

  Pool& pool_;
  const Kernels& kernels_;
  Scratch<float> floats_;
};

}  // namespace hotset
