// The product of the SinkhornMix op, whose few outputs could not occupy a GPU unless their columns were cut into
// chunks. Grid: (chunks, rows / BLOCK_ROWS). Defines: OUTPUTS (at most 24), CHUNK, BLOCK_ROWS.
//
// A warp keeps its outputs' weights in registers. `partials` is [row][chunk][32]: the outputs, and then the squares.
#include "scattered_sum.cuh"

constexpr int OWN = (OUTPUTS + 7) / 8;  // outputs of a warp
constexpr int FOURS = CHUNK / 128;
constexpr int STEP = 4;  // rows that are taken together

KERNEL(256, 2)
sinkhorn_project(const float* source, int width, int rows, const float* weight, float* partials) {
  int first_column = blockIdx.x * CHUNK + 4 * lane_id();
  auto load = [&](const float* row, int i) {
    int column = first_column + 128 * i;
    return column < width ? load4(row + column) : float4{};
  };
  float4 weights[OWN][FOURS];
#pragma unroll
  for (int n = 0; n < OWN; ++n)
#pragma unroll
    for (int i = 0; i < FOURS; ++i) weights[n][i] = load(weight + u64(min(warp_id() + 8 * n, OUTPUTS - 1)) * width, i);
  await_turn();

  int stop = min(rows, int(blockIdx.y + 1) * BLOCK_ROWS);
  for (int row = blockIdx.y * BLOCK_ROWS + warp_id(); row < stop; row += 8)
    prefetch(source + u64(row) * width + min(int(blockIdx.x) * CHUNK + CHUNK / 32 * lane_id(), width - 1));
  for (int first = blockIdx.y * BLOCK_ROWS; first < stop; first += STEP) {
    float sums[4 * STEP] = {};  // for each row: the warp's outputs, and last the squares
#pragma unroll
    for (int r = 0; r < STEP; ++r)
#pragma unroll
      for (int i = 0; i < FOURS; ++i) {
        float4 x = load(source + u64(min(first + r, stop - 1)) * width, i);
        sums[4 * r + 3] = add_dot(sums[4 * r + 3], x, x);
#pragma unroll
        for (int n = 0; n < OWN; ++n) sums[4 * r + n] = add_dot(sums[4 * r + n], x, weights[n][i]);
      }
    float sum = scattered_sum(sums);
    int index = lane_id() * STEP / 8, row = first + index / 4, output = warp_id() + index % 4 * 8;
    bool is_squares = index % 4 == 3;
    if (row < stop && lane_id() % (8 / STEP) == 0 && (is_squares ? warp_id() == 0 : output < OUTPUTS))
      partials[(u64(row) * gridDim.x + blockIdx.x) * 32 + (is_squares ? OUTPUTS : output)] = sum;
  }
}
