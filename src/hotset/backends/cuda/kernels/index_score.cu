// Scores each finished block for a row that has more than it may choose. Grid: (any number of blocks, rows).
// Defines: those of index.cuh, and N_HEADS.
#include "index.cuh"

KERNEL(128)
index_score(const float* source, const int* positions, const int* first_page, const int* pages, u8* cache,
            u64 page_bytes, int budget, float* scores, int most_blocks) {
  __shared__ float4 queries[N_HEADS][INDEX_DIM / 4];
  await_turn();
  int row = blockIdx.y;
  int count = (positions[row] + 1) / BLOCK;
  if (count <= budget || int(blockIdx.x) * 128 >= count) return;
  for (int i = threadIdx.x; i < N_HEADS * INDEX_DIM / 4; i += 128)
    queries[i / (INDEX_DIM / 4)][i % (INDEX_DIM / 4)] = load4(source + u64(row) * (N_HEADS + 1) * INDEX_DIM + 4 * i);
  __syncthreads();
  for (int block = blockIdx.x * 128 + threadIdx.x; block < count; block += gridDim.x * 128) {
    const uint4* key = reinterpret_cast<const uint4*>(block_key(cache, page_bytes, pages + first_page[row], block));
    float dots[N_HEADS] = {}, score = 0.0f;
#pragma unroll 8
    for (int i = 0; i < INDEX_DIM / 8; ++i) {
      uint4 k = key[i];
      float4 low = floats_of({k.x, k.y}), high = floats_of({k.z, k.w});
#pragma unroll
      for (int h = 0; h < N_HEADS; ++h)
        dots[h] = add_dot(add_dot(dots[h], queries[h][2 * i], low), queries[h][2 * i + 1], high);
    }
#pragma unroll
    for (int h = 0; h < N_HEADS; ++h) score += fmaxf(dots[h], 0.0f);
    scores[u64(row) * most_blocks + block] = score;
  }
}
