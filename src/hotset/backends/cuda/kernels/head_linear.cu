// The HeadLinear op as a GEMV. Grid: (a head's matrix blocks, heads, rows / ROWS).
// Defines: FORMAT, and those of dense_matvec.cuh.
#include "dense_matvec.cuh"

KERNEL(MATVEC_THREADS, ROWS == 1 ? 3 : 1)
head_linear(const u8* matrices, int height, const float* source, int source_stride, float* target, int target_stride,
            int rows) {
  using Product = DenseMatVec<FORMAT, PlainInput, true>;
  __shared__ uint4 shared[Product::STAGED_BYTES / 16];
  int first = blockIdx.z * ROWS;
  auto part = [&](int r) { return u64(first + r) * gridDim.y + blockIdx.y; };
  auto input = [&](int r) { return source + part(r) * source_stride; };
  auto output = [&](int r, int column, float value) { target[part(r) * target_stride + column] = value; };
  Product::run(reinterpret_cast<u8*>(shared), row_of<FORMAT>(matrices, blockIdx.y * height, WIDTH), height, blockIdx.x,
               min(ROWS, rows - first), nullptr, 0.0f, input, output);
}
