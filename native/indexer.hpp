// Chooses the blocks of positions that sparse attention reads.
#pragma once

#include "matrix.hpp"
#include "ops.hpp"
#include "window.hpp"

namespace hotset {

class Indexer {
 public:
  Indexer(Pool& pool, const Kernels& kernels) : pool_(pool), kernels_(kernels) {}

  void run(const ops::Index& op, const Window& window);

 private:
  void store(const ops::Index& op, const Window& window);
  void choose(const ops::Index& op, const Window& window, int first, int count);

  Pool& pool_;
  const Kernels& kernels_;
  Scratch<float> floats_;
};

}  // namespace hotset
