// The Attend op, on tensor cores and with no shared memory. Defines: HEAD.
//
// A run is `run_rows` adjacent rows of one sequence. Its (row, query head) items that share a KV head are cut into
// tiles of 16, and a warp takes one tile over pages split, split + splits, ... So the order of sums depends on
// positions alone. Grid: (tiles / warps a block, splits * KV heads, runs). With one split the result goes to `target`;
// otherwise each split leaves HEAD sums, its largest score and its weight in `partials`, for merge_splits.
#include "kv.cuh"

KERNEL(128)
attend(const float* qkv, float* target, float* partials, int queries, int kv_heads, const int* positions,
       const int* first_page, const int* pages, u8* store, u64 page_bytes, float scale, int run_rows, int splits) {
  await_turn();
  constexpr int STEPS = HEAD / 32;
  constexpr float NOTHING = -3e38f;
  int share = queries / kv_heads, items = run_rows * share, kv_head = blockIdx.y % kv_heads,
      split = blockIdx.y / kv_heads;
  // The last tiles have the most pages, so they start first.
  int tile = (gridDim.x - 1 - blockIdx.x) * (blockDim.x / 32) + warp_id(), first_row = blockIdx.z * run_rows;
  if (16 * tile >= items) return;
  int g = lane_id() / 4, t = lane_id() % 4;
  int start = positions[first_row], last_page = (start + min(16 * tile + 15, items - 1) / share) / PAGE;
  if (split > last_page) return;
  pages += first_page[first_row];

  int row[2], head[2];  // of items g and g + 8
  uint4 q[2][STEPS];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    int item = min(16 * tile + 8 * h + g, items - 1);
    row[h] = first_row + item / share, head[h] = kv_head * share + item % share;
    const float* x = qkv + (u64(row[h]) * (queries + 2 * kv_heads) + head[h]) * HEAD + 8 * t;
    auto pack = [](float low, float high) { return pack_halves(clamp_to_half(low), clamp_to_half(high)); };
#pragma unroll
    for (int s = 0; s < STEPS; ++s) {
      float4 a = load4(x + 32 * s), b = load4(x + 32 * s + 4);
      q[h][s] = {pack(a.x, a.y), pack(a.z, a.w), pack(b.x, b.y), pack(b.z, b.w)};
    }
  }

  scale *= 1.44269504f;  // scores are in powers of two
  float sums[HEAD / 8][4] = {}, top[2] = {NOTHING, NOTHING}, weight[2] = {};
  for (int page = split; page <= last_page; page += splits) {
    const u16* keys = page_keys(store, page_bytes, pages[page], kv_head);
    const u16* values = keys + PAGE * HEAD;
    if (splits > 1)
      for (int i = 32 * lane_id(); i < PAGE * HEAD; i += 32 * 32) prefetch(values + i);
    // Keys are dealt out so that lane t ends up with the scores of tokens 8t to 8t + 7, which are one word of values.
    float scores[4][4] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j)
#pragma unroll
      for (int s = 0; s < STEPS; ++s) {
        uint4 k = *reinterpret_cast<const uint4*>(keys + (g / 2 * 8 + 2 * j + g % 2) * HEAD + 32 * s + 8 * t);
        mma(scores[j], q[0][s].x, q[1][s].x, q[0][s].y, q[1][s].y, k.x, k.y);
        mma(scores[j], q[0][s].z, q[1][s].z, q[0][s].w, q[1][s].w, k.z, k.w);
      }

    u32 p[2][4];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      int visible = start + row[h] - first_row + 1 - page * PAGE - 8 * t;
      float best = top[h], score[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        score[i] = i < visible ? scores[i / 2][2 * h + i % 2] * scale : minus_infinity();
        best = fmaxf(best, score[i]);
      }
      best = across_lanes<4>(best, Max());
      float fade = exp2f(top[h] - best);
      top[h] = best;
      weight[h] *= fade;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float low = exp2f(score[2 * j] - best), high = exp2f(score[2 * j + 1] - best);
        p[h][j] = pack_halves(low, high);
        weight[h] += low + high;
      }
#pragma unroll
      for (int n = 0; n < HEAD / 8; ++n) sums[n][2 * h] *= fade, sums[n][2 * h + 1] *= fade;
    }

    // Tokens past the end weigh 0, and what is stored there is always finite.
#pragma unroll
    for (int n = 0; n < HEAD / 8; ++n) {
      uint4 v = *reinterpret_cast<const uint4*>(values + (8 * n + g) * PAGE + 8 * t);
      mma(sums[n], p[0][0], p[1][0], p[0][1], p[1][1], v.x, v.y);
      mma(sums[n], p[0][2], p[1][2], p[0][3], p[1][3], v.z, v.w);
    }
  }

#pragma unroll
  for (int h = 0; h < 2; ++h) {
    float total = across_lanes<4>(weight[h], Sum());
    if (16 * tile + 8 * h + g >= items) continue;
    u64 index = u64(row[h]) * queries + head[h];
    float* out = splits == 1 ? target + index * HEAD : partials + (index * splits + split) * (HEAD + 4);
    float factor = splits == 1 ? 1.0f / total : 1.0f;
#pragma unroll
    for (int n = 0; n < HEAD / 8; ++n)
      *reinterpret_cast<float2*>(out + 8 * n + 2 * t) = {sums[n][2 * h] * factor, sums[n][2 * h + 1] * factor};
    if (splits > 1 && t == 0) out[HEAD] = top[h], out[HEAD + 1] = total;
  }
}
