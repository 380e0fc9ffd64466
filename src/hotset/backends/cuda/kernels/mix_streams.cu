// The Mix op. Grid: (rows, width / 256).
#include "common.cuh"

KERNEL(256) mix_streams(const float* source, const float* gates, float* target, int width, int streams) {
  await_turn();
  int k = blockIdx.y * 256 + threadIdx.x;
  if (k >= width) return;
  float sum = 0.0f;
#pragma unroll 4
  for (int s = 0; s < streams; ++s) {
    u64 at = (u64(blockIdx.x) * streams + s) * width + k;
    sum = fmaf(sigmoid(gates[at]), source[at], sum);
  }
  target[u64(blockIdx.x) * width + k] = sum / streams;
}
