// The runner's ops that work on each row, or each stream of one, by itself.
#include <cmath>

#include "runner/runner.hpp"

namespace hotset {

void Runner::normalise(const float* x, const ops::RmsNorm& norm, int stream, int width, float* out) const {
  kernels_.norm(x, norm.weight.data() + stream * width, norm.eps, width, out);
}

void Runner::apply(const ops::Normalise& op) {
  const int width = op.source.width / op.streams;
  for_rows(pool_, rows(op.source), op.source.width, [&](int row, int) {
    for (int s = 0; s < op.streams; ++s) {
      normalise(op.source.floats(row) + s * width, op.norm, s, width, op.target.floats(row) + s * width);
    }
  });
}

void Runner::apply(const ops::Add& op) {
  const int width = op.source.width, streams = op.target.width / width;
  reserve_for_threads(width);
  for_rows(pool_, rows(op.source), op.target.width, [&](int row, int thread) {
    float *x = op.source.floats(row), *out = op.target.floats(row);
    if (op.norm) {
      normalise(x, *op.norm, 0, width, own_floats(thread));
      x = own_floats(thread);
    }
    if (!op.accumulate) std::fill_n(out, op.target.width, 0.f);
    for (int s = 0; s < streams; ++s) {
      const float share = op.gates ? 2 * ops::sigmoid(op.gates->floats(row)[op.gates->width - streams + s]) : 1;
      kernels_.add_scaled(x, share, width, out + s * width);
    }
  });
}

void Runner::apply(const ops::HyperMix& op) {
  const int width = op.target.width, streams = op.source.width / width;
  reserve_for_threads(width);
  for_rows(pool_, rows(op.source), op.source.width, [&](int row, int thread) {
    std::fill_n(op.target.floats(row), width, 0.f);
    for (int s = 0; s < streams; ++s) {
      kernels_.gate(op.gates.floats(row) + s * width, op.source.floats(row) + s * width, width, own_floats(thread));
      kernels_.add_scaled(own_floats(thread), 1.f / streams, width, op.target.floats(row));
    }
  });
}

void Runner::apply(const ops::NgramEmbed& op) { std::ranges::copy(batch_.ngrams, op.target.floats(0)); }

void Runner::apply(const ops::PleGate& op) {
  const int width = op.memory.width - op.streams.width;
  reserve_for_threads(2 * width);
  for_rows(pool_, batch_.rows(), 4 * op.streams.width, [&](int row, int thread) {
    float *key = own_floats(thread), *query = key + width, *added = key;
    const float* value = op.memory.floats(row) + op.streams.width;
    for (int s = 0; s < op.streams.width / width; ++s) {
      float* stream = op.streams.floats(row) + s * width;
      normalise(op.memory.floats(row) + s * width, op.key_norm, s, width, key);
      normalise(stream, op.query_norm, s, width, query);
      const float match = kernels_.dot(key, query, width) / std::sqrt(float(width));
      const float share = ops::sigmoid(((match > 0) - (match < 0)) * std::sqrt(std::max(std::abs(match), 1e-6f)));
      for (int i = 0; i < width; ++i) added[i] = share * value[i];
      kernels_.add_scaled(added, 1, width, stream);
      normalise(added, op.out_norm, s, width, op.normed.floats(row) + s * width);
    }
  });
}

void Runner::apply(const ops::MtpConcat& op) {
  const int width = op.embedded.width;
  for_rows(pool_, batch_.rows(), op.target.width, [&](int row, int) {
    for (int s = 0; s < op.hidden.width / width; ++s) {
      float* out = op.target.floats(row) + 2 * s * width;
      normalise(op.embedded.floats(row), op.token_norm, 0, width, out);
      normalise(op.hidden.floats(batch_.sources[row]) + s * width, op.hidden_norm, s, width, out + width);
    }
  });
}

}  // namespace hotset
