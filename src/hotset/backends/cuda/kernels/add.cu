// The Add op: adds a branch's result to each residual copy. Grid: (rows, copies).
// `gates` points at the first row's first gate, or is null. So may `scale` be.
#include "rows.cuh"

KERNEL(256)
add(const float* source, float* target, int width, const float* norm, float eps, const float* gates, int gates_width,
    int accumulate, const float* scale) {
  prefetch_floats(norm, width);
  float factor = scale ? *scale : 1.0f;
  await_turn();
  float gate = gates ? gates[u64(blockIdx.x) * gates_width + blockIdx.y] : 0.0f;
  Normed x(source + u64(blockIdx.x) * width, width, norm, eps);
  target += copy_index() * width;
  auto load = [&](int k) { return Float4Pair{accumulate ? load4(target + k) : float4{}, x[k]}; };
  for_each_float4(width, load, [&](int k, Float4Pair loaded) {
    float share = gates ? 2 * sigmoid(gate) : 1.0f;
    store4(target + k, scaled(add_scaled(loaded.first, loaded.second, share), factor));
  });
}
