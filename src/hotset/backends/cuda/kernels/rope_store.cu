// The RopeStore op. A warp takes one head of [q | k | v]. Grid: (heads / 4, rows). Defines: those of kv.cuh.
#include "kv.cuh"
#include "rope.cuh"

KERNEL(128)
rope_store(float* qkv, int queries, int query_stride, int kv_heads, const int* positions, const int* first_page,
           const int* pages, u8* store, u64 page_bytes, const float* frequencies, int pairs, int adjacent,
           float magnitude, const float* query_norm, float query_eps, const float* key_norm, float key_eps) {
  __shared__ float keys[4][HEAD];
  int head = blockIdx.x * 4 + warp_id(), row = blockIdx.y, position = peek(positions + row);
  int page = pages[peek(first_page + row) + position / PAGE];
  await_turn();
  Rope rope{frequencies, pairs, adjacent, magnitude};
  float* x = qkv + u64(row) * (queries * query_stride + 2 * kv_heads * HEAD);
  if (head < queries) {
    x += head * query_stride;
    return norm_and_rotate<HEAD>(x, x, position, rope, query_norm, query_eps);
  }
  head -= queries;
  if (head >= 2 * kv_heads) return;
  x += queries * query_stride + head * HEAD;
  bool is_key = head < kv_heads;
  if (is_key) norm_and_rotate<HEAD>(x, keys[warp_id()], position, rope, key_norm, key_eps);
  KvHead kv(store, page_bytes, page, head % kv_heads);
  float mine[HEAD / 32];
#pragma unroll
  for (int n = 0; n < HEAD / 32; ++n) mine[n] = is_key ? keys[warp_id()][32 * n + lane_id()] : x[32 * n + lane_id()];
#pragma unroll
  for (int n = 0; n < HEAD / 32; ++n) kv.store(is_key, position % PAGE, 32 * n, mine[n]);
}
