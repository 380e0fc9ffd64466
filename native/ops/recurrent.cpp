#include "ops/recurrent.hpp"

#include <cmath>

namespace hotset {
namespace {

constexpr int kColumns = 512;  // of a convolution, in one task
constexpr float kZeros[kColumns] = {};

float softplus(float x) { return std::max(x, 0.f) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

void Recurrent::convolve(const ops::Convolve& op, const Batch& batch) {
  const int width = op.source.width, taps = std::ssize(op.weights) / width, reach = (taps - 1) * op.dilation;
  for_rows(pool_, divide_up(width, kColumns), std::max(batch.rows(), 1) * kColumns * taps, [&](int task, int) {
    const int column = task * kColumns, size = std::min(kColumns, width - column);
    int first = 0;
    for (const Run& run : batch.runs) {
      // Rows are counted from the run's first, so those of the past are negative.
      const auto input = [&](int row) -> const float* {
        if (row >= 0) return op.source.floats(first + row) + column;
        return run.source < 0 ? kZeros : op.slots[run.source] + size_t(run.replay + reach + row) * width + column;
      };
      for (int row = 0; row < run.rows; ++row) {
        const float* rows[ops::kMostTaps];
        for (int tap = 0; tap < taps; ++tap) rows[tap] = input(row - reach + tap * op.dilation);
        float* out = op.target.floats(first + row) + column;
        kernels_.convolve({rows, op.weights.data() + column, size_t(width), taps}, size, op.accumulate, out);
      }
      const int kept = reach + run.tentative;
      for (int i = 0; i < kept; ++i) {
        std::copy_n(input(run.rows - kept + i), size, op.slots[run.target] + size_t(i) * width + column);
      }
      first += run.rows;
    }
  });
}

void Recurrent::delta_rule(const ops::DeltaRule& op, const Batch& batch) {
  int end = 0;
  for (const Run& run : batch.runs) {
    end += run.rows;
    for (int i = 0; i < run.tentative; ++i) {
      const int row = end - run.tentative + i;
      float* rest = std::copy_n(op.qkv.floats(row), op.qkv.width, op.logged(run.target, i));
      std::copy_n(op.gates.floats(row) + op.target.width, 2 * op.values, rest);
    }
  }
  const size_t stride = size_t(op.width + 3) * op.width;
  floats_.reserve(pool_.threads() * stride);
  pool_.run(op.values, [&](int head, int thread) { advance_head(op, batch, head, floats_.data() + thread * stride); });
}

void Recurrent::advance_head(const ops::DeltaRule& op, const Batch& batch, int head, float* scratch) const {
  const int width = op.width, size = width * width;
  float *query = scratch, *key = query + width, *result = key + width, *spare = result + width;
  const float* state;

  // Moves `state` on by a row, to `to`, and leaves `result`.
  const auto step = [&](const float* qkv, const float* b_and_a, float* to) {
    const auto unit = [&](int index, float scale, float* out) {
      const float* x = qkv + index * width;
      scale /= std::sqrt(kernels_.dot(x, x, width) + 1e-6f);
      for (int i = 0; i < width; ++i) out[i] = x[i] * scale;
    };
    unit(head % op.keys, 1 / std::sqrt(float(width)), query);
    unit(op.keys + head % op.keys, 1, key);
    const float fading = op.rates[head] * softplus(b_and_a[op.values + head] + op.shifts[head]);
    const float decay = fading < -60 ? 0 : std::exp(fading);  // subnormals are slow
    const float* value = qkv + (2 * op.keys + head) * width;
    kernels_.delta_step({state, to, width, query, key, value, decay, ops::sigmoid(b_and_a[head]), result});
    state = to;
  };
  const auto emit = [&](int row, float* to) {
    const float* z = op.gates.floats(row) + head * width;
    float* out = op.target.floats(row) + head * width;
    step(op.qkv.floats(row), op.gates.floats(row) + op.target.width, to);
    kernels_.norm(result, op.norm.weight.data(), op.norm.eps, width, result);
    op.sigmoid ? kernels_.gate(z, result, width, out) : kernels_.swiglu(z, result, width, out);
  };

  int row = 0;
  for (const Run& run : batch.runs) {
    float* target = op.slots[run.target] + head * size;
    if (run.source < 0) std::fill_n(target, size, 0.f);
    state = run.source < 0 ? target : op.slots[run.source] + head * size;
    for (int i = 0; i < run.replay; ++i)
      step(op.logged(run.source, i), op.logged(run.source, i) + op.qkv.width, target);
    for (int i = run.tentative; i < run.rows; ++i) emit(row++, target);
    if (state != target) std::copy_n(state, size, target);
    for (int i = 0; i < run.tentative; ++i) emit(row++, spare);
  }
}

}  // namespace hotset
