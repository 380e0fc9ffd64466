// Scores each finished block for a row that has more than it may choose. Grid: (any number of blocks, rows).
// Defines: those of index.cuh, and N_HEADS. `weights` points at the first row's first, or is null if all are 1.
//
// A score is left as bits that order as it does, for index_choose.
#include "index.cuh"

// The heads that share one read of a key. Unrolling many more takes the compiler tens of seconds.
constexpr int TOGETHER = N_HEADS % 8 == 0 ? 8 : N_HEADS < 16 ? N_HEADS : 1;
// Warps that share out the heads of the same 32 keys.
constexpr int SHARES = N_HEADS % (4 * TOGETHER) == 0 ? 4 : 1, KEYS = 128 / SHARES;

KERNEL(128, 4)
index_score(const float* source, int source_width, const float* weights, int weights_width, const int* positions,
            const int* first_page, const int* pages, u8* cache, u64 page_bytes, int budget, u32* scores,
            int most_blocks) {
  __shared__ float4 queries[N_HEADS][INDEX_DIM / 4];
  __shared__ float head_weights[N_HEADS], shares[SHARES][KEYS];
  await_turn();
  int row = blockIdx.y, own = threadIdx.x % KEYS, share = threadIdx.x / KEYS;
  int count = (positions[row] + 1) / BLOCK;
  if (count <= budget || int(blockIdx.x) * KEYS >= count) return;
  auto key_of = [&](int block) {
    return reinterpret_cast<const uint4*>(block_key(cache, page_bytes, pages + first_page[row], min(block, count - 1)));
  };
  for (int i = 4 * share; i < INDEX_DIM / 8; i += 4 * SHARES) prefetch(key_of(blockIdx.x * KEYS + own) + i);
#pragma unroll 8
  for (int i = threadIdx.x; i < N_HEADS * INDEX_DIM / 4; i += 128)
    queries[i / (INDEX_DIM / 4)][i % (INDEX_DIM / 4)] = load4(source + u64(row) * source_width + 4 * i);
  for (int h = threadIdx.x; h < N_HEADS; h += 128)
    head_weights[h] = weights ? weights[u64(row) * weights_width + h] : 1.0f;
  __syncthreads();
  for (int start = blockIdx.x * KEYS; start < count; start += gridDim.x * KEYS) {
    const uint4* key = key_of(start + own);
    float score = 0.0f;
#pragma unroll 1
    for (int first = share * TOGETHER; first < N_HEADS; first += SHARES * TOGETHER) {
      float dots[TOGETHER] = {};
#pragma unroll(32 / TOGETHER < 8 ? 32 / TOGETHER : 8)
      for (int i = 0; i < INDEX_DIM / 8; ++i) {
        uint4 k = key[i];
        float4 low = floats_of({k.x, k.y}), high = floats_of({k.z, k.w});
#pragma unroll
        for (int h = 0; h < TOGETHER; ++h)
          dots[h] = add_dot(add_dot(dots[h], queries[first + h][2 * i], low), queries[first + h][2 * i + 1], high);
      }
#pragma unroll
      for (int h = 0; h < TOGETHER; ++h) score = fmaf(fmaxf(dots[h], 0.0f), head_weights[first + h], score);
    }
    if constexpr (SHARES > 1) {
      __syncthreads();  // the last keys' readers are done
      shares[share][own] = score;
      __syncthreads();
      score = shares[0][own] + shares[1][own] + shares[2][own] + shares[3][own];
    }
    u32 bits = __float_as_uint(score);
    if (share == 0 && start + own < count)
      scores[u64(row) * most_blocks + start + own] = score < 0.0f ? ~bits : bits | 1u << 31;
  }
}
