// The ClipHeads op. A warp takes one head of q, with its gate and its r, or one of k or v. Grid: (heads / 4, rows).
// Defines: HEAD_DIM, RELATIVE (the width of a head of r).
#include "common.cuh"

// Writes x * weight, times `factor` of the sum of its squares. `weight` may be null. The whole warp calls it.
template <int kWidth, class Factor>
DEVICE void scale_head(const float* x, const float* weight, float* out, Factor factor) {
  float values[(kWidth + 31) / 32], squares = 0.0f;
#pragma unroll
  for (int n = 0; 32 * n < kWidth; ++n) {
    int k = 32 * n + lane_id();
    values[n] = k < kWidth ? x[k] * (weight ? weight[k] : 1.0f) : 0.0f;
    squares = fmaf(values[n], values[n], squares);
  }
  float by = factor(across_lanes(squares, Sum()));
#pragma unroll
  for (int n = 0; 32 * n < kWidth; ++n)
    if (32 * n + lane_id() < kWidth) out[32 * n + lane_id()] = values[n] * by;
}

DEVICE float clipping(float squares, float limit) { return fminf(1.0f, limit / (sqrtf(squares) + 1e-6f)); }

KERNEL(128)
clip_heads(const float* queries, const float* keys, const float* values, float* qkv, float* relative, int n_heads,
           int n_kv_heads, const int* positions, const float* query_weight, const float* relative_weight, float limit,
           float relative_limit, float eps, float growth, int grows_from) {
  if (blockIdx.x == 0 && blockIdx.y == 0) {
    prefetch_floats(query_weight, n_heads * HEAD_DIM);
    prefetch_floats(relative_weight, n_heads * RELATIVE);
  }
  await_turn();
  int head = blockIdx.x * 4 + warp_id();
  u64 row = blockIdx.y;
  qkv += row * 2 * (n_heads + n_kv_heads) * HEAD_DIM;
  if (head < n_heads) {
    float grown = 1.0f + growth * logf(fmaxf(1.0f, float(positions[row] + 1) / grows_from));
    queries += row * n_heads * (2 * HEAD_DIM + RELATIVE);
    qkv += head * 2 * HEAD_DIM;
    scale_head<HEAD_DIM>(queries + head * HEAD_DIM, query_weight + head * HEAD_DIM, qkv,
                         [&](float squares) { return clipping(squares, limit) * grown; });
    scale_head<RELATIVE>(queries + 2 * n_heads * HEAD_DIM + head * RELATIVE, relative_weight + head * RELATIVE,
                         relative + (row * n_heads + head) * RELATIVE,
                         [&](float squares) { return clipping(squares, relative_limit) * grown; });
#pragma unroll
    for (int k = 0; k < HEAD_DIM; k += 32)
      qkv[HEAD_DIM + k + lane_id()] = queries[(n_heads + head) * HEAD_DIM + k + lane_id()];
    return;
  }
  head -= n_heads;
  if (head >= 2 * n_kv_heads) return;
  bool is_key = head < n_kv_heads;
  const float* x = (is_key ? keys : values) + (row * n_kv_heads + head % n_kv_heads) * HEAD_DIM;
  scale_head<HEAD_DIM>(x, nullptr, qkv + (2 * n_heads + head) * HEAD_DIM, [&](float squares) {
    return is_key ? clipping(squares, limit) : inverse_rms(squares, HEAD_DIM, eps);
  });
}
