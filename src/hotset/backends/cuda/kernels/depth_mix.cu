// The DepthMix op. A block makes one part of one row. Grid: (rows, parts).
// The op's sources come first, and then its messages. `normed` may be null. Defines: SOURCES, at least as many as there
// are of both.
#include "rows.cuh"

constexpr int MOST = SOURCES;
constexpr int BATCH = 3;

KERNEL(256)
depth_mix(const float* source0, const float* source1, const float* source2, const float* source3, const float* source4,
          const float* source5, const float* source6, const float* source7, const float* source8, const float* source9,
          int n_sources, int n_messages, int width, const float* queries, float* target, float* normed, float eps) {
  __shared__ float2 partials[MOST][8];  // by warp: a source's squares, and its product with the query
  const float* sources[] = {source0, source1, source2, source3, source4, source5, source6, source7, source8, source9};
  bool of_messages = n_messages && blockIdx.y % 2;
  int first = of_messages ? n_sources : 0, stop = of_messages ? n_sources + n_messages : n_sources;
  auto mixed = [&](int i) { return i >= first && i < stop; };  // the same for the whole block
  u64 row = u64(blockIdx.x) * width;
  queries += blockIdx.y * width;
  if (blockIdx.x == 0) prefetch_floats(queries, width);
  await_turn();

  struct Loaded {
    float4 query, x[MOST];
  };
  auto load = [&](int k) {
    Loaded loaded = {load4(queries + k)};
#pragma unroll
    for (int i = 0; i < MOST; ++i) loaded.x[i] = mixed(i) ? load4(sources[i] + row + k) : float4{};
    return loaded;
  };
  float2 sums[MOST] = {};
  for_each_float4<BATCH>(width, load, [&](int, const Loaded& loaded) {
#pragma unroll
    for (int i = 0; i < MOST; ++i)
      sums[i] = {add_dot(sums[i].x, loaded.x[i], loaded.x[i]), add_dot(sums[i].y, loaded.x[i], loaded.query)};
  });
#pragma unroll
  for (int i = 0; i < MOST; ++i) {
    if (!mixed(i)) continue;
    float2 total = {across_lanes(sums[i].x, Sum()), across_lanes(sums[i].y, Sum())};
    if (lane_id() == 0) partials[i][warp_id()] = total;
  }
  __syncthreads();

  // Every warp takes the softmax, with a lane for each source.
  float2 own = {};
  for (int warp = 0; warp < 8 && mixed(lane_id()); ++warp)
    own = {own.x + partials[lane_id()][warp].x, own.y + partials[lane_id()][warp].y};
  float factor = inverse_rms(own.x, width, 1e-6f);
  float score = mixed(lane_id()) ? own.y * factor / sqrtf(width) : minus_infinity();
  float share = expf(score - across_lanes(score, Max()));
  share = share / across_lanes(share, Sum()) * factor;
  float shares[MOST];
#pragma unroll
  for (int i = 0; i < MOST; ++i) shares[i] = __shfl_sync(~0u, share, i);

  target += copy_index() * width;
  float squares = 0.0f;
  for_each_float4<BATCH>(width, load, [&](int k, const Loaded& loaded) {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < MOST; ++i) sum = add_scaled(sum, loaded.x[i], shares[i]);
    store4(target + k, sum);
    squares = add_dot(squares, sum, sum);
  });
  if (!normed) return;
  factor = inverse_rms(across_block<256>(squares, Sum()), width, eps);
  normed += copy_index() * width;
  auto own_store = [&](int k) { return load4(target + k); };
  for_each_float4(width, own_store, [&](int k, float4 v) { store4(normed + k, scaled(v, factor)); });
}
