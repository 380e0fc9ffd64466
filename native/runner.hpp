// Runs a plan on the pool, one window a call.
#pragma once

#include <vector>

#include "attention.hpp"
#include "ops.hpp"
#include "sampling.hpp"
#include "window.hpp"

namespace hotset {

class Runner {
 public:
  struct Capacity {
    int rows, outputs, pages;
  };

  struct Cost {
    double experts = 0, dense = 0, sampling = 0;  // seconds
    size_t expert_bytes = 0;
  };

  Runner(Pool& pool, const Kernels& kernels, Capacity capacity)
      : pool_(pool), kernels_(kernels), capacity_(capacity), activations_(kernels), attention_(pool, kernels) {}

  const Kernels& kernels() const { return kernels_; }

  // Appends to the plan. Throws std::invalid_argument if the op's shapes do not fit together.
  void add(ops::Op op);

  // Throws std::invalid_argument, before it changes anything, if the window is out of range. Needs no GIL.
  Cost run(const Window& window);

 private:
  void check(const Window& window) const;
  int rows(const ops::Buffer& buffer) const {
    return buffer.outputs_only ? std::ssize(window_.outputs) : window_.rows();
  }
  void multiply(std::span<const Matrix> weights, int rows, const ops::Buffer& target, float scale, bool accumulate);

  void apply(const ops::Embed& op);
  void apply(const ops::Project& op);
  void apply(const ops::Angles& op);
  void apply(const ops::RopeStore& op) { attention_.store(op, window_); }
  void apply(const ops::Attend& op) { attention_.attend(op, window_); }
  void apply(const ops::Route& op);
  void apply(const ops::RunExperts& op);
  void apply(const ops::Select& op);
  void apply(const ops::Sample& op);

  Pool& pool_;
  const Kernels& kernels_;
  const Capacity capacity_;
  std::vector<ops::Op> ops_;
  int vocabulary_ = INT32_MAX;
  bool paged_ = false;

  Window window_;
  Cost cost_;
  Activations activations_;
  std::vector<const void*> inputs_;  // [matrix][row]
  Scratch<float> floats_;
  Attention attention_;
  std::vector<Sampler> samplers_;  // by thread
};

}  // namespace hotset
