// The first part of the SparseIndexer op. A warp takes one head of [q | k]. Grid: (heads, rows).
// Launched twice: once to rotate the queries and store the keys, and then with `pooling`, for the blocks that end here.
// Defines: those of index.cuh.
#include "index.cuh"
#include "rope.cuh"

KERNEL(32)
index_store(float* source, int n_heads, int pooling, const int* positions, const int* first_page, const int* pages,
            u8* cache, u64 page_bytes, const float* frequencies, int pairs, int adjacent, float magnitude,
            const float* norm, float eps, const int* rope_offsets, int row_pairs, int column_pairs) {
  __shared__ float mean[INDEX_DIM];
  if (blockIdx.y == 0) prefetch_floats(norm, INDEX_DIM);
  await_turn();
  int head = blockIdx.x;
  int row = blockIdx.y;
  int position = positions[row];
  pages += first_page[row];
  Rope rope{frequencies, pairs, adjacent, magnitude};
  rope.offsets = RopeOffsets::at(rope_offsets, 6 * row + 3 * pooling, row_pairs, column_pairs);
  auto keep = [](u16* key, const float* values) {
    for (int i = lane_id(); i < INDEX_DIM; i += 32) key[i] = pack_halves(clamp_to_half(values[i]), 0);
  };
  if (!pooling) {
    float* x = source + (u64(row) * (n_heads + 1) + head) * INDEX_DIM;
    if (head < n_heads) return norm_and_rotate<INDEX_DIM>(x, x, position, rope, norm, eps);
    return keep(token_key(cache, page_bytes, pages, position), x);
  }
  if ((position + 1) % BLOCK) return;
  const u16* keys = token_key(cache, page_bytes, pages, position + 1 - BLOCK);
  for (int i = lane_id(); i < INDEX_DIM; i += 32) {
    float sum = 0.0f;
    for (int token = 0; token < BLOCK; ++token) sum += half_to_float(keys[token * INDEX_DIM + i]);
    mean[i] = sum / BLOCK;
  }
  __syncwarp();
  norm_and_rotate<INDEX_DIM>(mean, mean, position + 1 - BLOCK, rope, norm, eps);
  keep(block_key(cache, page_bytes, pages, position / BLOCK), mean);
}
