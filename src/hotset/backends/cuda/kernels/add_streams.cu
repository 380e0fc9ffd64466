// The Add op. `gates` points at the first row's first gate, or is null.
#include "streams.cuh"

KERNEL(256)
add_streams(const float* source, float* target, int width, const float* norm, float eps, const float* gates,
            int gates_width, int accumulate) {
  await_turn();
  float share = gates ? 2 * sigmoid(gates[u64(blockIdx.x) * gates_width + blockIdx.y]) : 1.0f;
  Normed x(source + u64(blockIdx.x) * width, width, norm, eps);
  target += stream_index() * width;
  each_four(width,
            [&](int k) { store4(target + k, add_scaled(accumulate ? load4(target + k) : float4{}, x[k], share)); });
}
