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

// The same, as `visit(k, load(k))`. Several loads start before any is waited for, which a store in `visit` would
// prevent.
template <int BATCH = 4, class Load, class Visit>
DEVICE void for_each_float4(int width, Load load, Visit visit) {
  constexpr int STEP = 4 * 256;
  for (int k = 4 * threadIdx.x; k < width; k += BATCH * STEP) {
    decltype(load(k)) loaded[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) loaded[i] = load(min(k + i * STEP, width - 4));
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (k + i * STEP < width) visit(k + i * STEP, loaded[i]);
  }
}

struct Float4Pair {
  float4 first, second;
};

// A row after RMSNorm, or as it is if `weight` is null. The whole block makes one.
struct Normed {
  const float *row, *weight;
  float factor = 1.0f;

  DEVICE Normed(const float* row, int width, const float* weight, float eps) : row(row), weight(weight) {
    if (!weight) return;
    float squares = 0.0f;
    for_each_float4(
        width, [&](int k) { return load4(row + k); }, [&](int, float4 v) { squares = add_dot(squares, v, v); });
    factor = inverse_rms(across_block<256>(squares, Sum()), width, eps);
  }

  DEVICE float4 operator[](int k) const {
    return scaled(times(load4(row + k), weight ? load4(weight + k) : float4{1, 1, 1, 1}), factor);
  }

  // `target` may be the row itself.
  DEVICE void store(float* target, int width) const {
    for_each_float4(width, [&](int k) { return (*this)[k]; }, [&](int k, float4 v) { store4(target + k, v); });
  }
};
