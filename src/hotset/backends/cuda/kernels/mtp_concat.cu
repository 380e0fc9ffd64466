// The MtpConcat op: the MTP layer's input, a normed embedding beside a normed hidden state. Grid: (rows, copies).
#include "rows.cuh"

KERNEL(256)
mtp_concat(const float* embedded, const float* hidden, const int* sources, float* target, int width,
           const float* token_norm, float token_eps, const float* hidden_norm, float hidden_eps) {
  await_turn();
  hidden += (u64(sources[blockIdx.x]) * gridDim.y + blockIdx.y) * width;
  target += copy_index() * 2 * width;
  Normed token(embedded + u64(blockIdx.x) * width, width, token_norm, token_eps);
  Normed state(hidden, width, hidden_norm + blockIdx.y * width, hidden_eps);
  for_each_float4(width, [&](int k) { store4(target + k, token[k]), store4(target + width + k, state[k]); });
}
