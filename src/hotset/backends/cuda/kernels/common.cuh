// Small pieces that several kernels share. Compiled without contraction: every fused multiply-add is written out.
#pragma once
#include <intrinsics.cuh>

constexpr int PAGE = 32;  // tokens in a KV page
constexpr float HALF_MAX = 65504.0f;

// What is done to a matrix's input on its way in.
enum Before { AS_IS, NORM, SWIGLU, SILU };

DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }
// For a read before `await_turn`, when the L1 cache may still hold what an earlier kernel has replaced.
DEVICE int peek(const int* address) { return *static_cast<const volatile int*>(address); }
DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }
DEVICE float clamp_to_half(float x) { return fminf(fmaxf(x, -HALF_MAX), HALF_MAX); }  // and no NaN
DEVICE float4 load4(const float* address) { return *reinterpret_cast<const float4*>(address); }
DEVICE void store4(float* address, float4 v) { *reinterpret_cast<float4*>(address) = v; }
DEVICE float4 scaled(float4 v, float by) { return {v.x * by, v.y * by, v.z * by, v.w * by}; }
DEVICE float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float largest(float4 v) { return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))); }

DEVICE float4 floats_of(uint2 halves) {
  return {half_to_float(halves.x), half_to_float(halves.x >> 16), half_to_float(halves.y),
          half_to_float(halves.y >> 16)};
}

DEVICE float4 add_scaled(float4 sum, float4 v, float by) {
  return {fmaf(v.x, by, sum.x), fmaf(v.y, by, sum.y), fmaf(v.z, by, sum.z), fmaf(v.w, by, sum.w)};
}

DEVICE float add_dot(float sum, float4 a, float4 b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

struct Sum {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// Over each run of LANES neighbouring lanes. The whole warp calls it, and every lane gets its run's result.
template <int LANES = 32, class T, class Op>
DEVICE T across_lanes(T value, Op op) {
#pragma unroll
  for (int step = LANES / 2; step > 0; step /= 2) value = op(value, __shfl_xor_sync(~0u, value, step));
  return value;
}

// Over the block, in a fixed order. Every thread calls it and gets the result.
template <int THREADS, class T, class Op>
DEVICE T across_block(T value, Op op) {
  __shared__ T partial[THREADS / 32];
  value = across_lanes(value, op);
  __syncthreads();  // the last call's readers are done
  if (lane_id() == 0) partial[warp_id()] = value;
  __syncthreads();
  return across_lanes<THREADS / 32>(partial[lane_id() % (THREADS / 32)], op);
}

// The sum over the block's earlier threads. Every thread calls it.
template <int THREADS>
DEVICE int sum_before(int value) {
  __shared__ int totals[THREADS / 32];
  int before = 0;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    int other = __shfl_xor_sync(~0u, value, step);
    before += lane_id() & step ? other : 0, value += other;
  }
  __syncthreads();  // the last call's readers are done
  if (lane_id() == 0) totals[warp_id()] = value;
  __syncthreads();
  for (int warp = 0; warp < warp_id(); ++warp) before += totals[warp];
  return before;
}

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
DEVICE float silu(float x) { return x / (1.0f + expf(-x)); }

// The kernels of experts that clamp are compiled with GLU_LIMIT and GLU_SLOPE.
DEVICE float swiglu(float gate, float up) {
#ifdef GLU_LIMIT
  gate = fminf(gate, GLU_LIMIT);
  return (fminf(fmaxf(up, -GLU_LIMIT), GLU_LIMIT) + 1.0f) * gate * sigmoid(GLU_SLOPE * gate);
#else
  return silu(gate) * up;
#endif
}

// Values k to k + 3 of a matrix's input of `width`. Under NORM they still lack the division by the root mean square,
// for which their squares are added to `squares`: the matrix is linear, so that can wait until after it.
template <Before kBefore>
DEVICE float4 load_input(const float* row, int k, int width, const float* norm, float& squares) {
  float4 v = load4(row + k);
  if constexpr (kBefore == NORM) {
    squares = add_dot(squares, v, v);
    v = times(v, load4(norm + k));
  } else if constexpr (kBefore == SILU) {
    v = {silu(v.x), silu(v.y), silu(v.z), silu(v.w)};
  } else if constexpr (kBefore == SWIGLU) {
    float4 up = load4(row + width + k);
    v = {swiglu(v.x, up.x), swiglu(v.y, up.y), swiglu(v.z, up.z), swiglu(v.w, up.w)};
  }
  return v;
}

DEVICE float inverse_rms(float squares, int width, float eps) { return 1.0f / sqrtf(squares / width + eps); }
