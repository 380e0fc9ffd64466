// Joins what attend left for each split, of which there are at most 64. Grid: (query heads, rows). Defines: HEAD.
#include "common.cuh"

KERNEL(256) merge_splits(const float* partials, float* target, const int* positions, int splits) {
  constexpr int STRIDE = HEAD + 4, COLUMNS = HEAD / 4, PARTS = 256 / COLUMNS;
  __shared__ float shares[64];
  __shared__ float4 sums[PARTS][COLUMNS];
  await_turn();
  u64 index = u64(blockIdx.y) * gridDim.x + blockIdx.x;
  partials += index * splits * STRIDE;
  int used = min(splits, positions[blockIdx.y] / PAGE + 1);

  if (warp_id() == 0) {
    float2 mine[2];  // largest score and weight
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int split = 32 * i + lane_id();
      mine[i] = split < used ? *reinterpret_cast<const float2*>(partials + split * STRIDE + HEAD)
                             : float2{minus_infinity(), 0};
    }
    float best = across_lanes(fmaxf(mine[0].x, mine[1].x), Max());
    float fade[2] = {exp2f(mine[0].x - best), exp2f(mine[1].x - best)};
    float total = across_lanes(fmaf(fade[0], mine[0].y, fade[1] * mine[1].y), Sum());
    shares[lane_id()] = fade[0] / total, shares[32 + lane_id()] = fade[1] / total;
  }

  constexpr int EACH = (64 + PARTS - 1) / PARTS;
  int column = threadIdx.x % COLUMNS, part = threadIdx.x / COLUMNS;
  float4 loaded[EACH], sum = {};
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    loaded[i] = part + i * PARTS < used ? load4(partials + (part + i * PARTS) * STRIDE + 4 * column) : float4{};
  __syncthreads();
#pragma unroll
  for (int i = 0; i < EACH; ++i) sum = add_scaled(sum, loaded[i], shares[(part + i * PARTS) % 64]);
  if (part < PARTS) sums[part][column] = sum;
  __syncthreads();
  if (part > 0) return;
#pragma unroll
  for (int i = 1; i < PARTS; ++i) sum = add_scaled(sum, sums[i][column], 1.0f);
  store4(target + index * HEAD + 4 * column, sum);
}
