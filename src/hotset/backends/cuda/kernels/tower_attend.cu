// The TowerAttend op, once tower_store.cu has run: FlashAttention-style, and bound by the tensor cores.
// Grid: (rows / 128, heads). Defines: those of tower_keys.cuh.
//
// A warp takes two tiles of 16 rows, and keeps their queries in registers. A block's warps take each step of keys
// together, through shared memory, while the next is copied.
#include "softmax.cuh"
#include "tower_keys.cuh"

constexpr int THREADS = 128;
constexpr int TILES = 2;
constexpr int STEP_WORDS = STEP_GROUPS * GROUP_WORDS;

// `groups` counts a head's, with the padding. `scale` includes log2(e).
KERNEL(THREADS, 2)
tower_attend(const float* qkv, const float* angles, int rows, const uint4* stored, int groups, float scale,
             float* target) {
  __shared__ uint4 steps[2][STEP_WORDS];
  int g = lane_id() / 4;
  int t = lane_id() % 4;
  int width = gridDim.y * HEAD_DIM;
  auto row_of = [&](int r) { return int(blockIdx.x) * THREADS + 32 * warp_id() + 8 * r + g; };  // r < 2 * TILES

  stored += u64(blockIdx.y) * groups * GROUP_WORDS;
  auto copy = [&](int step) {
#pragma unroll
    for (int i = 0; i < STEP_WORDS; i += THREADS)
      if (i + THREADS <= STEP_WORDS || i + threadIdx.x < STEP_WORDS)
        start_copy(steps[step % 2] + i + threadIdx.x, stored + u64(step) * STEP_WORDS + i + threadIdx.x);
  };
  copy(0);

  uint2 queries[2 * TILES][STRETCHES];
  float row_max[2 * TILES], row_sum[2 * TILES] = {};  // the former before scaling
#pragma unroll
  for (int r = 0; r < 2 * TILES; ++r) {
    u64 row = min(row_of(r), rows - 1);
    const float* head = qkv + row * 3 * width + blockIdx.y * HEAD_DIM;
#pragma unroll
    for (int s = 0; s < STRETCHES; ++s)
      queries[r][s] = rotated_halves(head, angles ? angles + row * HEAD_DIM : nullptr, 16 * s + 4 * t);
    row_max[r] = minus_infinity();
  }

  float sums[TILES][OCTETS][4] = {};
  for (int group = 0; 32 * group < rows; ++group) {  // so every group has a key in sight
    int step = group / STEP_GROUPS;
    if (group % STEP_GROUPS == 0) {
      await_copies();
      __syncthreads();  // this step has landed, and every warp is done with the last
      if (group + STEP_GROUPS < groups) copy(step + 1);
    }
    const uint4* fragments = steps[step % 2] + group % STEP_GROUPS * GROUP_WORDS + lane_id();

    float scores[TILES][4][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * STRETCHES; ++i) {
      int s = i / 2, half = i % 2;
      uint4 k = fragments[32 * (half * STRETCHES + s)];
#pragma unroll
      for (int m = 0; m < TILES; ++m) {
        uint2 upper = queries[2 * m][s], lower = queries[2 * m + 1][s];
        mma(scores[m][2 * half], upper.x, lower.x, upper.y, lower.y, k.x, k.y);
        mma(scores[m][2 * half + 1], upper.x, lower.x, upper.y, lower.y, k.z, k.w);
      }
    }
    // Of the lane's row r, and the group's key i / 2 * 8 + 2t + i % 2.
    auto score = [&](int r, int i) -> float& { return scores[r / 2][i / 2][r % 2 * 2 + i % 2]; };
    if (32 * group + 32 > rows) {
#pragma unroll
      for (int i = 0; i < 16 * TILES; ++i)
        if (32 * group + i % 8 / 2 * 8 + 2 * t + i % 2 >= rows) score(i / 8, i % 8) = minus_infinity();
    }

    raise_row_max(scores, scale, row_max, row_sum, sums);

    u32 weights[2 * TILES][4];  // by octet of keys
#pragma unroll
    for (int i = 0; i < 8 * TILES; ++i) {
      int r = i / 4, octet = i % 4;
      float low = quick_exp2((score(r, 2 * octet) - row_max[r]) * scale);
      float high = quick_exp2((score(r, 2 * octet + 1) - row_max[r]) * scale);
      weights[r][octet] = pack_halves(low, high);
      row_sum[r] += low + high;
    }
#pragma unroll
    for (int n = 0; n < OCTETS; ++n) {
      uint4 v = fragments[32 * (2 * STRETCHES + n)];
#pragma unroll
      for (int i = 0; i < 2 * TILES; ++i) {
        int m = i % TILES, half = i / TILES;
        const u32 *upper = weights[2 * m] + 2 * half, *lower = weights[2 * m + 1] + 2 * half;
        mma(sums[m][n], upper[0], lower[0], upper[1], lower[1], half ? v.z : v.x, half ? v.w : v.y);
      }
    }
  }

#pragma unroll
  for (int r = 0; r < 2 * TILES; ++r) {
    float factor = 1.0f / across_lanes<4>(row_sum[r], Sum());
    float* out = target + u64(row_of(r)) * width + blockIdx.y * HEAD_DIM + 2 * t;
#pragma unroll
    for (int n = 0; n < OCTETS; ++n) {
      const float* pair = sums[r / 2][n] + r % 2 * 2;
      if (row_of(r) < rows && 8 * n + 2 * t < HEAD_DIM)
        *reinterpret_cast<float2*>(out + 8 * n) = {pair[0] * factor, pair[1] * factor};
    }
  }
}
