// The Normalise op: RMSNorm of each residual copy. Grid: (rows, copies).
#include "rows.cuh"

KERNEL(256) normalise(const float* source, float* target, int width, const float* norm, float eps) {
  await_turn();
  Normed x(source + copy_index() * width, width, norm + blockIdx.y * width, eps);
  for_each_float4(width, [&](int k) { store4(target + copy_index() * width + k, x[k]); });
}
