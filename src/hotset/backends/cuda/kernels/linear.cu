// The Linear op as a GEMV, of up to three matrices that share an input. Grid: (matrix blocks, rows / ROWS).
// Defines: FORMAT0, FORMAT1, FORMAT2, FLOAT_ONLY (a router takes no int8), and those of dense_matvec.cuh and input.cuh.
// With STAGES, quantised matrices are streamed by blocks of WARPS warps, which is MATVEC_WARPS if any is of floats.
#include "dense_matvec.cuh"
#include "input.cuh"
#include "streamed_matvec.cuh"

template <class F, bool kStreamed = STAGES && F::quantised>
struct Part : DenseMatVec<F, FusedInput, !FLOAT_ONLY> {
  static constexpr bool streamed = false;
};

template <class F>
struct Part<F, true> : StreamedMatVec<F, WIDTH, FusedInput, WARPS, STAGES> {
  static constexpr bool streamed = true;
};

// With no count of blocks, the assembler saves registers by moving each load down to its use, where it waits alone.
KERNEL(32 * WARPS, ROWS == 1 ? 2 : 1)
linear(const u8* matrix0, const u8* matrix1, const u8* matrix2, int height0, int height1, int height2, int blocks0,
       int blocks1, float scale0, float scale1, float scale2, const float* bias0, const float* bias1,
       const float* bias2, const float* source, int source_width, float* target, int rows, const float* norm, float eps,
       float scale, int accumulate, const float* row_scales) {
  constexpr int BYTES =
      larger<Part<FORMAT0>::STAGED_BYTES, larger<Part<FORMAT1>::STAGED_BYTES, Part<FORMAT2>::STAGED_BYTES>>;
  __shared__ uint4 shared[BYTES / 16];
  int block = blockIdx.x;
  int part = (block >= blocks0) + (block >= blocks0 + blocks1);
  block -= part == 0 ? 0 : part == 1 ? blocks0 : blocks0 + blocks1;
  target += part == 0 ? 0 : part == 1 ? height0 : height0 + height1;
  const float* bias = part == 0 ? bias0 : part == 1 ? bias1 : bias2;

  int first = blockIdx.y * ROWS;
  int stride = height0 + height1 + height2;
  auto input = [&](int r) { return source + u64(first + r) * source_width; };
  auto output = [&](int r, int column, float value) {
    float& cell = target[u64(first + r) * stride + column];
    float factor = row_scales ? scale * row_scales[first + r] : scale;
    value *= part == 0 ? scale0 : part == 1 ? scale1 : scale2;
    if (bias) value += bias[column];
    if (accumulate) {
      atomicAdd(&cell, value * factor);  // no other thread adds to it, but this does not wait for a load
    } else {
      cell = value * factor;
    }
  };
  auto run = [&](auto product) {
    u8* staged = reinterpret_cast<u8*>(shared);
    const u8* matrix = part == 0 ? matrix0 : part == 1 ? matrix1 : matrix2;
    int height = part == 0 ? height0 : part == 1 ? height1 : height2;
    if constexpr (decltype(product)::streamed) {
      int blocks = part == 0 ? blocks0 : part == 1 ? blocks1 : gridDim.x - blocks0 - blocks1;
      product.run(staged, matrix, height, block, blocks, source, norm, eps, output);
    } else {
      product.run(staged, matrix, height, block, min(ROWS, rows - first), norm, eps, input, output);
    }
  };
  if (!same<FORMAT1, FORMAT0> && part == 1) {
    run(Part<FORMAT1>());
  } else if (!same<FORMAT2, FORMAT0> && part == 2) {
    run(Part<FORMAT2>());
  } else {
    run(Part<FORMAT0>());
  }
}
