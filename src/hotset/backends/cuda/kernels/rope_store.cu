// The RopeStore op. A warp takes one head of [q | k | v]. Grid: (heads / 4, rows). Defines: HEAD.
#include "kv.cuh"

KERNEL(128)
rope_store(float* qkv, int queries, int kv_heads, const int* positions, const int* first_page, const int* pages,
           u8* store, u64 page_bytes, const float* frequencies, int rotated, int adjacent, float magnitude,
           const float* query_norm, float query_eps, const float* key_norm, float key_eps) {
  await_turn();
  int head = blockIdx.x * 4 + warp_id(), heads = queries + 2 * kv_heads, row = blockIdx.y;
  if (head >= heads) return;
  float* x = qkv + (u64(row) * heads + head) * HEAD;
  int position = positions[row], token = position % PAGE;
  bool is_query = head < queries;
  u16* keys = nullptr;
  if (!is_query)
    keys = page_keys(store, page_bytes, pages[first_page[row] + position / PAGE], (head - queries) % kv_heads);
  if (head >= queries + kv_heads) {
    for (int i = lane_id(); i < HEAD; i += 32)
      keys[PAGE * HEAD + i * PAGE + token] = pack_halves(clamp_to_half(x[i]), 0);
    return;
  }

  const float* norm = is_query ? query_norm : key_norm;
  float factor = 1.0f;
  if (norm) {
    float squares = 0.0f;
    for (int i = lane_id(); i < HEAD; i += 32) squares = fmaf(x[i], x[i], squares);
    factor = inverse_rms(across_lanes(squares, Sum()), HEAD, is_query ? query_eps : key_eps);
    __syncwarp();  // every lane has read x before any rewrites it
  }
#pragma unroll
  for (int base = 0; base < HEAD / 2; base += 32) {
    int pair = base + lane_id();
    if (pair >= HEAD / 2) break;
    bool apart = pair < rotated && !adjacent;
    int i = apart ? pair : 2 * pair, j = apart ? pair + rotated : i + 1;
    float a = x[i], b = x[j];
    if (norm) a *= factor * norm[i], b *= factor * norm[j];
    if (pair < rotated) {
      float sine, cosine;
      sincosf(position * frequencies[pair], &sine, &cosine);
      float turned = fmaf(a, cosine, -b * sine) * magnitude;
      b = fmaf(a, sine, b * cosine) * magnitude;
      a = turned;
    }
    if (is_query) {
      x[i] = a, x[j] = b;
    } else {
      u32 both = pack_halves(clamp_to_half(a), clamp_to_half(b));
      keys[token * HEAD + i] = both, keys[token * HEAD + j] = both >> 16;
    }
  }
}
