// Norms and gates what delta_rule left. A warp takes one head. Grid: (rows, heads / 4). Defines: WIDTH.
#include "common.cuh"

KERNEL(128) delta_gate(float* target, const float* gates, int heads, const float* norm, float eps, int by_sigmoid) {
  await_turn();
  int head = blockIdx.y * 4 + warp_id();
  if (head >= heads) return;
  target += (u64(blockIdx.x) * heads + head) * WIDTH + lane_id();
  gates += u64(blockIdx.x) * heads * (WIDTH + 2) + head * WIDTH + lane_id();
  float x[WIDTH / 32], z[WIDTH / 32], squares = 0.0f;
#pragma unroll
  for (int i = 0; i < WIDTH / 32; ++i) x[i] = target[32 * i], z[i] = gates[32 * i], squares = fmaf(x[i], x[i], squares);
  float factor = inverse_rms(across_lanes(squares, Sum()), WIDTH, eps);
#pragma unroll
  for (int i = 0; i < WIDTH / 32; ++i)
    target[32 * i] = x[i] * factor * norm[32 * i + lane_id()] * (by_sigmoid ? sigmoid(z[i]) : silu(z[i]));
}
