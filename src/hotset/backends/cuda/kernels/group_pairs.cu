// Groups a prefill batch's pairs by expert, into tiles for matmul. One block.
// The order within an expert varies from run to run, which changes no result.
#include "experts.cuh"

KERNEL(MAX_EXPERTS)
group_pairs(const int* ids, int pairs, int experts, int* order, Tile* tiles, int tile_count, int recent_pairs,
            int2* uses) {
  __shared__ int counts[MAX_EXPERTS], recent[MAX_EXPERTS], next[MAX_EXPERTS];
  int e = threadIdx.x;
  counts[e] = recent[e] = 0;
  for (int t = e; t < tile_count; t += MAX_EXPERTS) tiles[t].count = 0;
  __syncthreads();
  for (int p = e; p < pairs; p += MAX_EXPERTS) {
    if (ids[p] < 0) continue;
    atomicAdd(&counts[ids[p]], 1);
    if (p >= pairs - recent_pairs) atomicAdd(&recent[ids[p]], 1);
  }
  __syncthreads();
  if (e < experts) {
    int first = 0, tile = 0;
    for (int other = 0; other < e; ++other) {
      first += counts[other];
      tile += (counts[other] + TILE_ROWS - 1) / TILE_ROWS;
    }
    next[e] = first;
    for (int done = 0; done < counts[e]; done += TILE_ROWS)
      tiles[tile++] = {e, first + done, min(TILE_ROWS, counts[e] - done)};
    if (uses) uses[e] = {counts[e], recent[e]};  // in host memory, for the cache policy
  }
  __syncthreads();
  for (int p = e; p < pairs; p += MAX_EXPERTS)
    if (ids[p] >= 0) order[atomicAdd(&next[ids[p]], 1)] = p;
}
