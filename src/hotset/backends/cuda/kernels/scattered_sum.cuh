// Several sums over a warp's lanes at once.
#pragma once
#include "common.cuh"

// Sums each of the values over the lanes that lie kApart apart, in the order of `across_lanes` but in far fewer
// shuffles. A lane gets the sum of `values[lane_id() * kCount / 32]`. The whole warp calls it, and loses the values.
template <int kApart = 1, int kCount>
DEVICE float scattered_sum(float (&values)[kCount]) {
#pragma unroll
  for (int step = 16; step >= kApart; step /= 2) {
    int half = kCount * step / 32;  // how many of its values a lane keeps
    bool upper = lane_id() & step;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      if (i >= half) continue;
      float mine = upper ? values[half + i] : values[i], theirs = upper ? values[i] : values[half + i];
      values[i] = mine + __shfl_xor_sync(~0u, theirs, step);
    }
    if (half == 0) values[0] += __shfl_xor_sync(~0u, values[0], step);
  }
  return values[0];
}
