// The PleGate op: adds an n-gram's value to each residual copy, as far as it matches its key. Grid: (rows, copies).
#include "rows.cuh"

KERNEL(256)
ple_gate(const float* memory, float* residual, float* normed, int width, const float* key_norm, float key_eps,
         const float* query_norm, float query_eps, const float* out_norm, float out_eps) {
  await_turn();
  int own = blockIdx.y * width;
  memory += u64(blockIdx.x) * (gridDim.y + 1) * width;
  residual += copy_index() * width;
  normed += copy_index() * width;
  const float* value = memory + gridDim.y * width;
  Normed key(memory + own, width, key_norm + own, key_eps), query(residual, width, query_norm + own, query_eps);
  float match = 0.0f;
  for_each_float4(width, [&](int k) { match = add_dot(match, key[k], query[k]); });
  match = across_block<256>(match, Sum()) / sqrtf(width);
  float share = sigmoid(((match > 0) - (match < 0)) * sqrtf(fmaxf(fabsf(match), 1e-6f)));
  for_each_float4(width, [&](int k) {
    store4(normed + k, scaled(load4(value + k), share));
    store4(residual + k, add_scaled(load4(residual + k), load4(value + k), share));
  });
  Normed added(normed, width, out_norm + own, out_eps);
  for_each_float4(width, [&](int k) { store4(normed + k, added[k]); });
}
