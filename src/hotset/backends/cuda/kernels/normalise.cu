// The Normalise op.
#include "streams.cuh"

KERNEL(256) normalise(const float* source, float* target, int width, const float* norm, float eps) {
  await_turn();
  Normed x(source + stream_index() * width, width, norm + blockIdx.y * width, eps);
  each_four(width, [&](int k) { store4(target + stream_index() * width + k, x[k]); });
}
