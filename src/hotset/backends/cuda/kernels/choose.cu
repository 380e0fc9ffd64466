// The rest of the Route op, once `project` has scored the experts. Grid: rows.
#include "experts.cuh"

KERNEL(256)
choose(const float* source, const float* norm, float eps, int width, float* normed, const float* all_scores,
       int experts, int top_k, int renormalise, int* ids, float* weights) {
  __shared__ float scores[MAX_EXPERTS], chosen[MAX_CHOICES];
  await_turn();
  u64 row = blockIdx.x;
  // A NaN would tie with nothing, and leave a rank without an expert.
  for (int e = threadIdx.x; e < experts; e += 256) scores[e] = fmaxf(all_scores[row * experts + e], -3e38f);

  float squares = 0.0f, unused = 0.0f;
  for (int k = 4 * threadIdx.x; k < width; k += 4 * 256)
    load_input<NORM>(source + row * width, k, width, norm, squares);
  float factor = inverse_rms(across_block<256>(squares, Sum()), width, eps);
  for (int k = 4 * threadIdx.x; k < width; k += 4 * 256)
    store4(normed + row * width + k, scaled(load_input<NORM>(source + row * width, k, width, norm, unused), factor));

  for (int e = threadIdx.x; e < experts; e += 256) {
    int rank = 0;
    float mine = scores[e];
#pragma unroll 8
    for (int other = 0; other < experts; ++other) rank += scores[other] > mine || (scores[other] == mine && other < e);
    if (rank < top_k) ids[row * top_k + rank] = e, chosen[rank] = mine;
  }
  __syncthreads();
  if (warp_id() > 0) return;
  float total = 0.0f;
  for (int i = lane_id(); i < (renormalise ? top_k : experts); i += 32)
    total += expf((renormalise ? chosen[i] : scores[i]) - chosen[0]);
  total = across_lanes(total, Sum());
  if (lane_id() < top_k) weights[row * top_k + lane_id()] = expf(chosen[lane_id()] - chosen[0]) / total;
}
