// Adds up a row's experts in routing order, then the pool's answer if it was asked for one. A prefill batch has no
// `mail`: an `answer` is already on the GPU, and `on_gpu` is -1 for the experts that it covers.
// Grid: (width / 512, rows).
// Defines: APART, if the pool answers for each pair by itself. Its answers then take their turns among the GPU's.
#include "experts.cuh"

DEVICE float4 load_answer(const float* address) {
  uint4 v = load_fresh(reinterpret_cast<const uint4*>(address));
  return {__uint_as_float(v.x), __uint_as_float(v.y), __uint_as_float(v.z), __uint_as_float(v.w)};
}

KERNEL(128)
experts_sum(const float* results, const int* ids, const float* weights, int top_k, int width, float scale,
            float* target, const int* on_gpu, Jobs* jobs, const u32* step_number, const Mail* mail, const float* answer,
            u32* voided, u64 patience_ns) {
  await_turn();
  u64 row = blockIdx.y;
  int column = 4 * (blockIdx.x * 128 + threadIdx.x), k = min(column, width - 4);
  bool pooled = mail ? jobs->pooled != 0 : answer != nullptr;
  float4 sum = {}, old = column < width ? load4(target + row * width + k) : float4{};
  if constexpr (APART) {
    // All else is loaded before the wait, and the answers then cross PCIe together.
    int id[MAX_CHOICES];
    float weight[MAX_CHOICES];
    float4 result[MAX_CHOICES];
#pragma unroll
    for (int j = 0; j < MAX_CHOICES; ++j) {
      u64 pair = row * top_k + min(j, top_k - 1);
      id[j] = j < top_k ? ids[pair] : -1;
      weight[j] = weights[pair];
      result[j] = load4(results + pair * width + k);
    }
    if (pooled) await_host(&mail->answered, *step_number, jobs, voided, patience_ns);
#pragma unroll
    for (int j = 0; j < MAX_CHOICES; ++j)
      if (id[j] == POOLED) result[j] = load_answer(answer + (row * top_k + j) * width + k);
#pragma unroll
    for (int j = 0; j < MAX_CHOICES; ++j)
      if (id[j] != -1) sum = add_scaled(sum, result[j], weight[j]);
  } else {
#pragma unroll 8
    for (u64 pair = row * top_k; pair < (row + 1) * top_k; ++pair) {
      // Loaded whether or not it counts, so that no load waits for another.
      float4 with = add_scaled(sum, load4(results + pair * width + k), weights[pair]);
      if (ids[pair] >= 0 && (!on_gpu || on_gpu[ids[pair]] >= 0)) sum = with;
    }
    if (pooled && mail) await_host(&mail->answered, *step_number, jobs, voided, patience_ns);
    if (pooled) sum = add_scaled(sum, load_answer(answer + row * width + k), 1.0f);
  }
  if (column < width) store4(target + row * width + k, add_scaled(old, sum, scale));
}
