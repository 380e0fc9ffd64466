// The Normalise op: RMSNorm of each residual copy. Grid: (rows, copies).
// `source` and `target` point at the first column that is normed, and may be the same.
#include "rows.cuh"

KERNEL(256) normalise(const float* source, float* target, int row_width, int width, const float* norm, float eps) {
  prefetch_floats(norm + blockIdx.y * width, width);
  await_turn();
  u64 start = u64(blockIdx.x) * row_width + blockIdx.y * width;
  Normed(source + start, width, norm + blockIdx.y * width, eps).store(target + start, width);
}
