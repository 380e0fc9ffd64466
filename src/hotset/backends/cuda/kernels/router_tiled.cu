// The logits of the Route op for a prefill batch: a GEMM in float32, since f16 would change which experts are chosen.
// Grid: (experts / TILE, rows / TILE). Defines: TILE (16 or 32). `norm` may be null.
//
// Both operands pass through shared memory, STEP columns at a time, while the next wait in registers. Each warp makes
// the whole tile from its eighth of those columns, so the order of the sums does not depend on TILE.
#include "common.cuh"

constexpr int WARPS = 8;
constexpr int STEP = 128;
constexpr int OWN = TILE / WARPS;  // the rows of each operand that a warp loads, and the rows of logits that it ends

KERNEL(32 * WARPS, 2)
router_tiled(const float* source, int width, int rows, const float* router, int experts, float scale, const float* norm,
             float eps, float* logits) {
  __shared__ float4 staged[2][TILE][STEP / 4 + 1];  // input and router; the extra one keeps rows on different banks
  int first_row = blockIdx.y * TILE, first_expert = blockIdx.x * TILE;
  int last_row = rows - 1 - first_row, last_expert = experts - 1 - first_expert;  // counted from the tile's first
  auto own_row = [](int i) { return warp_id() + WARPS * i; };
  source += u64(first_row) * width;
  router += u64(first_expert) * width;
  await_turn();

  float4 next[2][OWN], factors = {1.0f, 1.0f, 1.0f, 1.0f};
  auto load = [&](int k) {
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      next[0][i] = k < width ? load4(source + (min(own_row(i), last_row) * width + k)) : float4{};
      next[1][i] = k < width ? load4(router + (min(own_row(i), last_expert) * width + k)) : float4{};
    }
    if (norm && k < width) factors = load4(norm + k);
  };

  // Shared memory is faster if each lane reads the same words as the next, or as the next but one.
  int lane_row = lane_id() % 2 + lane_id() / 16 * 2, lane_expert = lane_id() / 2 % 8;
  float sums[TILE / 4][TILE / 8] = {}, squares[OWN] = {};
  load(4 * lane_id());
  for (int start = 0; start < width; start += STEP) {
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      squares[i] = add_dot(squares[i], next[0][i], next[0][i]);
      staged[0][own_row(i)][lane_id()] = times(next[0][i], factors);
      staged[1][own_row(i)][lane_id()] = next[1][i];
    }
    __syncthreads();
    load(start + STEP + 4 * lane_id());
#pragma unroll
    for (int four = 0; four < STEP / 4 / WARPS; ++four) {
      int k = STEP / 4 / WARPS * warp_id() + four;
      float4 weights[TILE / 8];
#pragma unroll
      for (int e = 0; e < TILE / 8; ++e) weights[e] = staged[1][lane_expert + 8 * e][k];
#pragma unroll
      for (int r = 0; r < TILE / 4; ++r) {
        float4 x = staged[0][lane_row + 4 * r][k];
#pragma unroll
        for (int e = 0; e < TILE / 8; ++e) sums[r][e] = add_dot(sums[r][e], x, weights[e]);
      }
    }
    __syncthreads();
  }

  auto& partials = reinterpret_cast<float (&)[WARPS][TILE][TILE + 1]>(staged);
  static_assert(sizeof partials <= sizeof staged);
#pragma unroll
  for (int r = 0; r < TILE / 4; ++r)
#pragma unroll
    for (int e = 0; e < TILE / 8; ++e) partials[warp_id()][lane_row + 4 * r][lane_expert + 8 * e] = sums[r][e];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    float product = 0.0f;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) product += partials[warp][own_row(i)][lane_id() % TILE];
    float factor = norm ? inverse_rms(across_lanes(squares[i], Sum()), width, eps) : 1.0f;
    int row = first_row + own_row(i), expert = first_expert + lane_id();
    if (row < rows && lane_id() < TILE && expert < experts)
      logits[u64(row) * experts + expert] = product * factor * scale;
  }
}
