// The rest of the SinkhornMix op. Every warp adds up what sinkhorn_project left, an output a lane.
// Grid: (rows, width / 512, and one more if there are `shares`). Defines: COPIES (2 or 4), OUTPUTS.
#include "common.cuh"

// Lane l of each COPIES * COPIES holds the matrix's row l / COPIES and column l % COPIES.
DEVICE float sinkhorn(float logit, int iterations, float eps) {
  auto row_sum = [](float x) { return across_lanes<COPIES>(x, Sum()); };
  auto column_sum = [](float x) {
#pragma unroll
    for (int step = COPIES; step < COPIES * COPIES; step *= 2) x += __shfl_xor_sync(~0u, x, step);
    return x;
  };
  float x = expf(logit - across_lanes<COPIES>(logit, Max()));
  x = x / row_sum(x) + eps;
  x /= column_sum(x) + eps;
  for (int done = 1; done < iterations; ++done) {
    x *= quick_inverse(row_sum(x) + eps);
    x *= quick_inverse(column_sum(x) + eps);
  }
  return x;
}

KERNEL(128)
sinkhorn_mix(const float* source, float* target, int width, const float* partials, int chunks, const float* base,
             const float* scale, float norm_eps, float eps, float* shares, int iterations) {
  int output = min(lane_id(), OUTPUTS - 1);
  float factor = scale[min(output / COPIES, 2)], shift = base[output];
  await_turn();
  u64 row = blockIdx.x;
  int k = blockIdx.y * 512 + 4 * threadIdx.x;
  float4 copies[COPIES];
#pragma unroll
  for (int i = 0; i < COPIES; ++i) copies[i] = load4(source + (row * COPIES + i) * width + min(k, width - 4));
  float m = 0.0f;
#pragma unroll 32
  for (int chunk = 0; chunk < chunks; ++chunk) m += partials[(row * chunks + chunk) * 32 + min(lane_id(), OUTPUTS)];
  m = fmaf(m * inverse_rms(__shfl_sync(~0u, m, OUTPUTS), COPIES * width, norm_eps), factor, shift);

  if (shares && blockIdx.y == gridDim.y - 1) {
    if (warp_id() > 0) return;
    shares += row * (COPIES + COPIES * COPIES);
    float carried = sinkhorn(__shfl_sync(~0u, m, 2 * COPIES + lane_id() % (COPIES * COPIES)), iterations, eps);
    if (lane_id() / COPIES == 1) shares[lane_id() - COPIES] = 2 * sigmoid(m);
    if (lane_id() < COPIES * COPIES) shares[COPIES + lane_id()] = carried;
    return;
  }
  float pre = sigmoid(m) + eps;
  float4 sum = {};
#pragma unroll
  for (int i = 0; i < COPIES; ++i) sum = add_scaled(sum, copies[i], __shfl_sync(~0u, pre, i));
  if (k < width) store4(target + row * width + k, sum);
}
