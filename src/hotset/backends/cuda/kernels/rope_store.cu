// The RopeStore op. A warp takes one head of [q | k | v]. Grid: (heads / 4, rows). Defines: those of kv.cuh.
#include "kv.cuh"
#include "rope.cuh"

KERNEL(128)
rope_store(float* qkv, int n_heads, int query_stride, int n_kv_heads, const int* positions, const int* first_page,
           const int* pages, u8* cache, u64 page_bytes, const float* frequencies, int pairs, int adjacent,
           float magnitude, const float* query_norm, float query_eps, const float* key_norm, float key_eps,
           const int* rope_offsets, int row_pairs, int column_pairs) {
  __shared__ float keys[4][HEAD_DIM];
  int head = blockIdx.x * 4 + warp_id();
  int row = blockIdx.y;
  int position = peek(positions + row);
  int page = pages[peek(first_page + row) + position / PAGE_TOKENS];
  Rope rope{frequencies, pairs, adjacent, magnitude, RopeOffsets::at(rope_offsets, 6 * row, row_pairs, column_pairs)};
  if (row == 0) {
    prefetch_floats(frequencies, pairs);
    prefetch_floats(query_norm, HEAD_DIM);
    prefetch_floats(key_norm, HEAD_DIM);
  }
  await_turn();
  float* x = qkv + u64(row) * (n_heads * query_stride + 2 * n_kv_heads * HEAD_DIM);
  if (head < n_heads) {
    x += head * query_stride;
    return norm_and_rotate<HEAD_DIM>(x, x, position, rope, query_norm, query_eps);
  }
  head -= n_heads;
  if (head >= 2 * n_kv_heads) return;
  x += n_heads * query_stride + head * HEAD_DIM;
  bool is_key = head < n_kv_heads;
  if (is_key) norm_and_rotate<HEAD_DIM>(x, keys[warp_id()], position, rope, key_norm, key_eps);
  u8* slabs = kv_head_of(cache, page_bytes, page, head % n_kv_heads) + (is_key ? 0 : SLABS * SLAB_BYTES);
  float mine[HEAD_DIM / 32];
#pragma unroll
  for (int n = 0; n < HEAD_DIM / 32; ++n)
    mine[n] = is_key ? keys[warp_id()][32 * n + lane_id()] : x[32 * n + lane_id()];
#pragma unroll
  for (int n = 0; n < HEAD_DIM / 32; ++n) store_token(slabs + n * SLAB_BYTES, is_key, position % PAGE_TOKENS, mine[n]);
}
