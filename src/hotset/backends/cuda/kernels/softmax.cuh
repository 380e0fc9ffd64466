// The running softmax of attention on tensor cores, over tiles of 16 rows that lie as `mma` leaves them.
#pragma once
#include "common.cuh"

// Raises each of the lane's rows' largest score to that of 32 more, and scales down what the row has summed so far.
// `row_max` is before `scale`. The whole warp calls it.
//
// Far into a sequence few steps raise any row's largest score. For a row whose is not raised, the factor is 1.
template <int kTiles, int kOctets>
DEVICE void raise_row_max(const float (&scores)[kTiles][4][4], float scale, float (&row_max)[2 * kTiles],
                          float (&row_sum)[2 * kTiles], float (&sums)[kTiles][kOctets][4]) {
  float new_max[2 * kTiles];
  bool raised = false;
#pragma unroll
  for (int r = 0; r < 2 * kTiles; ++r) {
    new_max[r] = row_max[r];
#pragma unroll
    for (int i = 0; i < 8; ++i) new_max[r] = fmaxf(new_max[r], scores[r / 2][i / 2][r % 2 * 2 + i % 2]);
    raised |= new_max[r] > row_max[r];
  }
  if (__any_sync(~0u, raised)) {
#pragma unroll
    for (int r = 0; r < 2 * kTiles; ++r) {
      new_max[r] = across_lanes<4>(new_max[r], Max());
      float factor = quick_exp2((row_max[r] - new_max[r]) * scale);
      row_max[r] = new_max[r];
      row_sum[r] *= factor;
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) sums[r / 2][i / 2][r % 2 * 2 + i % 2] *= factor;
    }
  }
}
