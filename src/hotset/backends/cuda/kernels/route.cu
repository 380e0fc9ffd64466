// The Route op's top-k and RMSNorm, once `linear` has given the logits. Grid: (rows, 2), so that one block chooses a
// row's experts while another norms it.
#include "experts.cuh"
#include "rows.cuh"

struct alignas(8) Candidate {
  float score;
  int expert;
};

// A score that at least `top_k` experts reach, and seldom many more: the top_k-th of the lanes' best. For one warp.
DEVICE float lowest_bar(const float* scores, int experts, int top_k) {
  __shared__ float bests[32];
  float best = minus_infinity();
  for (int e = lane_id(); e < experts; e += 32) best = fmaxf(best, scores[e]);
  bests[lane_id()] = best;
  __syncwarp();
  int above = 0;
#pragma unroll
  for (int lane = 0; lane < 32; ++lane) above += bests[lane] > best;
  return -across_lanes(above < top_k ? -best : minus_infinity(), Max());
}

// Leaves a score only to the experts of the best `used` groups. A group scores its two best. For one warp.
DEVICE void keep_best_groups(float* scores, int experts, int groups, int used) {
  int size = experts / groups;
  float* own = scores + lane_id() * size;
  float best = minus_infinity(), second = minus_infinity();
  for (int i = 0; i < size && lane_id() < groups; ++i) {
    second = fmaxf(second, fminf(best, own[i]));
    best = fmaxf(best, own[i]);
  }
  int rank = 0;
  for (int group = 0; group < groups; ++group) {
    float other = __shfl_sync(~0u, best + second, group);
    rank += other > best + second || (other == best + second && group < lane_id());
  }
  for (int i = 0; i < size && lane_id() < groups && rank >= used; ++i) own[i] = minus_infinity();
  __syncwarp();
}

// What a logit weighs, under any gating but the softmax.
DEVICE float gated(int gating, float logit) {
  return gating == SQRT_SOFTPLUS ? sqrtf(softplus(logit)) : sigmoid(logit);
}

// Writes the experts that a token's entry in the table names, and their weights. For one warp.
DEVICE void look_experts_up(const float* entry, const float* logits, int top_k, int gating, int renormalise, int* ids,
                            float* weights) {
  int rank = min(lane_id(), top_k - 1), expert = int(entry[rank]);
  float mine = lane_id() < top_k ? entry[top_k + rank] * gated(gating, logits[expert]) : 0.0f;
  float total = across_lanes(mine, Sum()) + 1e-20f;
  if (lane_id() >= top_k) return;
  ids[rank] = expert;
  weights[rank] = renormalise ? mine / total : mine;
}

KERNEL(256)
route(const float* source, const float* norm, float eps, int width, float* normed, const float* logits, int experts,
      int top_k, int groups, int groups_used, int renormalise, int gating, const float* bias, const float* table,
      const int* tokens, int* ids, float* weights, const float* shared_gate, float* shared_weight) {
  __shared__ float scores[MAX_EXPERTS], chosen[MAX_CHOICES];
  __shared__ Candidate candidates[MAX_EXPERTS];
  __shared__ int count;
  u64 row = blockIdx.x;
  if (row == 0) {
    prefetch_floats(blockIdx.y ? norm : bias, blockIdx.y ? width : experts);
    if (blockIdx.y) prefetch_floats(shared_gate, width);
  }
  await_turn();

  if (blockIdx.y == 1) {
    Normed x(source + row * width, width, norm, eps);
    float shared = 0.0f;
    auto load = [&](int k) { return Float4Pair{x[k], shared_gate ? load4(shared_gate + k) : float4{}}; };
    for_each_float4(width, load, [&](int k, Float4Pair loaded) {
      store4(normed + row * width + k, loaded.first);
      shared = add_dot(shared, loaded.first, loaded.second);
    });
    if (!shared_gate) return;
    shared = across_block<256>(shared, Sum());
    if (threadIdx.x == 0) shared_weight[row] = sigmoid(shared);
    return;
  }

  logits += row * experts;
  if (table) {
    const float* entry = table + u64(tokens[row]) * 2 * top_k;
    if (warp_id() == 0)
      look_experts_up(entry, logits, top_k, gating, renormalise, ids + row * top_k, weights + row * top_k);
    return;
  }
  bool by_weight = gating == SIGMOID || gating == SQRT_SOFTPLUS;
  // A NaN would tie with nothing, and leave a rank without an expert.
  for (int e = threadIdx.x; e < experts; e += 256)
    scores[e] = fmaxf((by_weight ? gated(gating, logits[e]) : logits[e]) + (bias ? bias[e] : 0.0f), -3e38f);
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  if (warp_id() > 0) return;

  if (groups_used < groups) keep_best_groups(scores, experts, groups, groups_used);
  float bar = lowest_bar(scores, experts, top_k);
  for (int e = lane_id(); e < experts; e += 32)
    if (scores[e] >= bar) candidates[atomicAdd(&count, 1)] = {scores[e], e};
  __syncwarp();
  for (int i = lane_id(); i < count; i += 32) {
    auto [score, e] = candidates[i];
    int rank = 0;
    for (int j = 0; j < count; ++j)
      rank += candidates[j].score > score || (candidates[j].score == score && candidates[j].expert < e);
    if (rank < top_k) {
      ids[row * top_k + rank] = e;
      chosen[rank] = gating == SOFTMAX ? score : logits[e];
    }
  }
  __syncwarp();

  float mine = 0.0f, total = 0.0f;
  if (lane_id() < top_k)
    mine = gating == SOFTMAX ? expf(chosen[lane_id()] - chosen[0]) : gated(gating, chosen[lane_id()]);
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
