// The gated RMSNorm that ends the DeltaRule op. A warp takes one head. Grid: (rows, heads / 4). Defines: HEAD_DIM.
#include "common.cuh"

KERNEL(128)
delta_gate(float* target, const float* gates, int gates_width, int n_v_heads, const float* norm, float eps,
           int by_sigmoid) {
  float weights[HEAD_DIM / 32];
#pragma unroll
  for (int i = 0; i < HEAD_DIM / 32; ++i) weights[i] = norm[32 * i + lane_id()];
  await_turn();
  int head = blockIdx.y * 4 + warp_id();
  if (head >= n_v_heads) return;
  target += (u64(blockIdx.x) * n_v_heads + head) * HEAD_DIM + lane_id();
  gates += u64(blockIdx.x) * gates_width + head * HEAD_DIM + lane_id();
  float x[HEAD_DIM / 32], z[HEAD_DIM / 32], squares = 0.0f;
#pragma unroll
  for (int i = 0; i < HEAD_DIM / 32; ++i)
    x[i] = target[32 * i], z[i] = gates[32 * i], squares = fmaf(x[i], x[i], squares);
  float factor = inverse_rms(across_lanes(squares, Sum()), HEAD_DIM, eps);
#pragma unroll
  for (int i = 0; i < HEAD_DIM / 32; ++i)
    target[32 * i] = x[i] * factor * weights[i] * (by_sigmoid ? sigmoid(z[i]) : silu(z[i]));
}
