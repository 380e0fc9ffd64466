// A matrix times a wide window's rows, on tensor cores. Grid: (128 matrix rows, TILE_ROWS inputs). Defines: FORMAT.
//
// Dense: `tiles` is null and the inputs are rows 0 to rows - 1. Experts: each tile names an expert and a range of
// `order`, whose entries are (row, choice) pairs; pair p reads input p / share and writes target row p.
#include "experts.cuh"
#include "formats.cuh"

// A group's four 16-byte parts are shuffled so that neither writing nor reading them meets a bank twice.
DEVICE int swizzle(int row, int group, int part) { return part ^ ((row >> 1 & 1) | group << 1); }

KERNEL(256)
matmul(const u8* matrix, int height, int width, const uint4* halves, const float* factors, int rows, float* target,
       int stride, float scale, int accumulate, const float* bias, const float* row_scales, const Tile* tiles,
       const int* order, int share, const int* slot_of, u64 slot_bytes) {
  __shared__ uint4 weights[2][128][4], inputs[2][TILE_ROWS][4];  // [group][row][part]
  __shared__ int pairs[TILE_ROWS];

  int first = blockIdx.y * TILE_ROWS, count = min(TILE_ROWS, rows - first);
  if (tiles) {
    Tile tile = tiles[blockIdx.y];
    if (tile.count == 0 || slot_of[tile.expert] < 0) return;
    matrix += slot_of[tile.expert] * slot_bytes;
    if (bias) bias += tile.expert * height;
    first = tile.first, count = tile.count;
  }
  if (threadIdx.x < TILE_ROWS) {
    int index = first + min(int(threadIdx.x), count - 1);
    pairs[threadIdx.x] = tiles ? order[index] : index;
  }
  __syncthreads();

  // Each step, a thread unpacks one group of weights and copies one part of two groups of inputs.
  int weight_row = threadIdx.x / 2, weight_group = threadIdx.x % 2, input_row = threadIdx.x / 4, t = threadIdx.x % 4;
  const u8* row = row_of<FORMAT>(matrix, min(int(blockIdx.x) * 128 + weight_row, height - 1), width);
  const uint4* input = halves + u64(pairs[input_row] / share) * (width / 8) + t;
  // A warp owns 32 inputs by 32 matrix rows.
  int g = lane_id() / 4, top = warp_id() / 4 * 32, left = warp_id() % 4 * 32, groups = width / 32;
  float sums[2][4][4] = {};

  for (int base = 0; base < groups; base += 2) {
    uint4 x[2] = {input[4 * base], input[4 * min(base + 1, groups - 1)]};
    float w[32];
    unpack_floats<FORMAT>(row, min(base + weight_group, groups - 1), w);
    __syncthreads();
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const float* v = w + 8 * part;
      weights[weight_group][weight_row][swizzle(weight_row, weight_group, part)] = {
          pack_halves(v[0], v[1]), pack_halves(v[2], v[3]), pack_halves(v[4], v[5]), pack_halves(v[6], v[7])};
    }
#pragma unroll
    for (int group = 0; group < 2; ++group) inputs[group][input_row][swizzle(input_row, group, t)] = x[group];
    __syncthreads();
    if (top >= count) continue;

#pragma unroll
    for (int group = 0; group < 2; ++group) {
      if (base + group >= groups) break;
      int part = swizzle(g, group, t);
      uint4 a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = inputs[group][top + 8 * i + g][part];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        uint4 b = weights[group][left + 8 * n + g][part];
#pragma unroll
        for (int m = 0; m < 2; ++m) {
          mma(sums[m][n], a[2 * m].x, a[2 * m + 1].x, a[2 * m].y, a[2 * m + 1].y, b.x, b.y);
          mma(sums[m][n], a[2 * m].z, a[2 * m + 1].z, a[2 * m].w, a[2 * m + 1].w, b.z, b.w);
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (top + 8 * i + g >= count) continue;
    int pair = pairs[top + 8 * i + g];
    float factor = factors[pair / share], row_scale = row_scales ? scale * row_scales[pair] : scale;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      int column = blockIdx.x * 128 + left + j / 2 * 8 + 2 * t + j % 2;
      if (column >= height) continue;
      float& cell = target[u64(pair) * stride + column];
      float sum = fmaf(sums[i / 2][j / 2][i % 2 * 2 + j % 2], factor, bias ? bias[column] : 0.0f);
      cell = accumulate ? fmaf(sum, row_scale, cell) : sum * row_scale;
    }
  }
}
