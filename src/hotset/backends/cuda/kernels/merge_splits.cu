// Joins what attend left for each split, of which there are at most 64. Grid: (query heads, rows).
// Defines: those of attention_span.cuh.
#include "attention_span.cuh"

KERNEL(256)
merge_splits(const float* partials, float* target, const int* positions, int splits, int reach, const float* sinks,
             const float* qkv, int qkv_width, int query_stride) {
  constexpr int STRIDE = HEAD + 4, COLUMNS = HEAD / 4, PARTS = 256 / COLUMNS;
  __shared__ float shares[64];
  __shared__ float4 sums[PARTS][COLUMNS];
  u64 index = u64(blockIdx.y) * gridDim.x + blockIdx.x;
  AttentionSpan span(peek(positions + blockIdx.y), reach);
  int earliest = span.first / PAGE % splits, used = min(splits, span.last / PAGE - span.first / PAGE + 1);
  auto partial = [&](int i) {
    return partials + (index * splits + earliest + i - (earliest + i < splits ? 0 : splits)) * STRIDE;
  };
  await_turn();

  constexpr int EACH = (64 + PARTS - 1) / PARTS;
  int column = threadIdx.x % COLUMNS, part = threadIdx.x / COLUMNS;
  float4 loaded[EACH], sum = {};
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    loaded[i] = part + i * PARTS < used ? load4(partial(part + i * PARTS) + 4 * column) : float4{};

  if (warp_id() == 0) {
    float2 mine[2];  // largest score and weight
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int split = 32 * i + lane_id();
      mine[i] = split < used ? *reinterpret_cast<const float2*>(partial(split) + HEAD) : float2{minus_infinity(), 0};
    }
    float best = across_lanes(fmaxf(mine[0].x, mine[1].x), Max());
    float fade[2] = {exp2f(mine[0].x - best), exp2f(mine[1].x - best)};
    float total =
        with_sink(across_lanes(fmaf(fade[0], mine[0].y, fade[1] * mine[1].y), Sum()), best, sinks, blockIdx.x);
    shares[lane_id()] = fade[0] / total, shares[32 + lane_id()] = fade[1] / total;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < EACH; ++i) sum = add_scaled(sum, loaded[i], shares[(part + i * PARTS) % 64]);
  if (part < PARTS) sums[part][column] = sum;
  __syncthreads();
  if (part > 0) return;
#pragma unroll
  for (int i = 1; i < PARTS; ++i) sum = add_scaled(sum, sums[i][column], 1.0f);
  const float* query = qkv + u64(blockIdx.y) * qkv_width + blockIdx.x * query_stride;
  auto gate = [&](float value, int i) { return gated(value, query, query_stride, 4 * column + i); };
  store4(target + index * HEAD + 4 * column, {gate(sum.x, 0), gate(sum.y, 1), gate(sum.z, 2), gate(sum.w, 3)});
}
