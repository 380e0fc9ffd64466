// For kernels of 256 threads in which a block takes one residual copy of one row. Grid: (rows, copies).
#pragma once
#include "common.cuh"

DEVICE u64 copy_index() { return u64(blockIdx.x) * gridDim.y + blockIdx.y; }

// Calls `visit` with the start of each of this thread's float4s. It gets the same ones every time.
template <class Visit>
DEVICE void for_each_float4(int width, Visit visit) {
#pragma unroll 4
  for (int k = 4 * threadIdx.x; k < width; k += 4 * 256) visit(k);
}

// A row after RMSNorm, or as it is if `weight` is null. The whole block makes one.
struct Normed {
  const float *row, *weight;
  float factor = 1.0f;

  DEVICE Normed(const float* row, int width, const float* weight, float eps) : row(row), weight(weight) {
    if (!weight) return;
    float squares = 0.0f;
    for_each_float4(width, [&](int k) { squares = add_dot(squares, load4(row + k), load4(row + k)); });
    factor = inverse_rms(across_block<256>(squares, Sum()), width, eps);
  }

  DEVICE float4 operator[](int k) const {
    return weight ? scaled(times(load4(row + k), load4(weight + k)), factor) : load4(row + k);
  }
};
