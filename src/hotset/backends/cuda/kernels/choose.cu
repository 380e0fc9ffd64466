// The rest of the Route op, once `project` has given the logits. Grid: rows.
#include "experts.cuh"
#include "streams.cuh"

enum Gating { SOFTMAX, SIGMOID, SIGMOID_BY_LOGIT };

KERNEL(256)
choose(const float* source, const float* norm, float eps, int width, float* normed, const float* logits, int experts,
       int top_k, int renormalise, int gating, const float* bias, int* ids, float* weights, const float* shared_gate,
       float* shared_weight) {
  __shared__ float4 fours[MAX_EXPERTS / 4];
  __shared__ float chosen[MAX_CHOICES];
  float* scores = reinterpret_cast<float*>(fours);
  u64 row = blockIdx.x;
  await_turn();
  logits += row * experts;
  // A NaN would tie with nothing, and leave a rank without an expert.
  for (int e = threadIdx.x; e < (experts + 3) / 4 * 4; e += 256)
    scores[e] = e >= experts
                    ? minus_infinity()
                    : fmaxf((gating == SIGMOID ? sigmoid(logits[e]) : logits[e]) + (bias ? bias[e] : 0.0f), -3e38f);

  Normed x(source + row * width, width, norm, eps);
  float shared = 0.0f;
  each_four(width, [&](int k) {
    store4(normed + row * width + k, x[k]);
    if (shared_gate) shared = add_dot(shared, x[k], load4(shared_gate + k));
  });
  if (shared_gate) {
    shared = across_block<256>(shared, Sum());
    if (threadIdx.x == 0) shared_weight[row] = sigmoid(shared);
  }
  __syncthreads();

  for (int e = threadIdx.x; e < experts; e += 256) {
    int rank = 0;
    float mine = scores[e];
    auto beats = [&](float score, int other) { return score > mine || (score == mine && other < e); };
    for (int i = 0; i < experts && rank < top_k; i += 32)
#pragma unroll
      for (int j = i; j < i + 32; j += 4)
        if (j < experts) {
          float4 v = fours[j / 4];
          rank += beats(v.x, j) + beats(v.y, j + 1) + beats(v.z, j + 2) + beats(v.w, j + 3);
        }
    if (rank < top_k) ids[row * top_k + rank] = e, chosen[rank] = gating == SOFTMAX ? mine : logits[e];
  }
  __syncthreads();
  if (warp_id() > 0) return;
  float mine = 0.0f, total = 0.0f;
  if (lane_id() < top_k) mine = gating == SOFTMAX ? expf(chosen[lane_id()] - chosen[0]) : sigmoid(chosen[lane_id()]);
  if (renormalise) {
    total = across_lanes(mine, Sum()) + 1e-20f;
  } else if (gating == SOFTMAX) {
    for (int i = lane_id(); i < experts; i += 32) total += expf(scores[i] - chosen[0]);
    total = across_lanes(total, Sum());
  } else {
    total = 1.0f;
  }
  if (lane_id() < top_k) weights[row * top_k + lane_id()] = mine / total;
}
