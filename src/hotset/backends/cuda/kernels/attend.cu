// The Attend op: FlashAttention-style attention with an online softmax, over a paged KV cache, on tensor cores.
// Defines: those of kv.cuh and attention_span.cuh, and STAGED.
//
// A run is `run_rows` adjacent rows of one sequence, and just one in a sparse layer. Its (row, query head) items that
// share a KV head (GQA) are cut into tiles of 16. A warp takes one tile, over every splits-th stretch of PAGE_TOKENS
// tokens (split-KV), so the order of sums depends on positions alone.
// Grid: (tiles / warps a block, splits * KV heads, runs).
//
// With one split the result goes to `target`. Otherwise each leaves, for merge_splits, HEAD_DIM sums, its largest score
// and its softmax's denominator.
// If STAGED, a block's warps walk the same pages together, and each page goes through shared memory once for all.
#include "attention_span.cuh"
#include "kv.cuh"

// Four neighbouring tokens, which always share a page.
struct Quad {
  KvHead kv;
  int token;
};

constexpr int KV_WORDS = KV_HEAD_BYTES / 16;

// In shared memory, an odd token's f16 key has each 64 bytes swapped with the next, so that loads meet no bank twice.
DEVICE int skew(int token) { return STAGED && !QUANTISED && HEAD_DIM % 64 == 0 ? token % 2 * 32 : 0; }

DEVICE void stage(uint4* shared, KvHead kv) {
  for (int i = threadIdx.x; i < KV_WORDS; i += blockDim.x)
    start_copy(shared + (i ^ (i < KV_CELLS / 8 ? skew(i / (HEAD_DIM / 8)) / 8 : 0)),
               reinterpret_cast<uint4*>(kv.bytes) + i);
}

KERNEL(128)
attend(const float* qkv, float* target, float* partials, int n_heads, int query_stride, int n_kv_heads,
       const int* positions, const int* first_page, const int* pages, u8* cache, u64 page_bytes, float scale,
       int run_rows, int splits, int reach, const int* blocks, const float* sinks) {
  constexpr int STEPS = HEAD_DIM / 32;
  constexpr float NOTHING = -3e38f;
  int group_size = n_heads / n_kv_heads;
  int items = run_rows * group_size;
  int kv_head = blockIdx.y % n_kv_heads;
  int split = blockIdx.y / n_kv_heads;
  // The last tiles have the most pages, so they start first.
  int tile = (gridDim.x - 1 - blockIdx.x) * (blockDim.x / 32) + warp_id();
  int first_row = blockIdx.z * run_rows;
  int g = lane_id() / 4;
  int t = lane_id() % 4;
  int start = peek(positions + first_row);
  int first_tile = STAGED ? tile - warp_id() : tile;
  int last_tile = STAGED ? first_tile + blockDim.x / 32 - 1 : tile;
  AttentionSpan span(start + min(16 * last_tile + 15, items - 1) / group_size, reach);
  int earliest = AttentionSpan(start + 16 * first_tile / group_size, reach).first / PAGE_TOKENS,
      last_stretch = span.last / PAGE_TOKENS;
  int stretch = earliest + (split + splits - earliest % splits) % splits;
  bool idle = 16 * first_tile >= items || stretch > last_stretch;
  pages += peek(first_page + first_row);
  blocks += u64(first_row) * reach;
  auto page = [&](int which) { return KvHead(cache, page_bytes, pages[which], kv_head); };
  if (!STAGED && BLOCK == 0 && !idle) page(stretch).prefetch_all();
  await_turn();
  if (idle) return;
  __shared__ uint4 staged[2][STAGED ? KV_WORDS : 1];
  if (STAGED) stage(staged[0], page(stretch));

  int row[2], head[2];  // of items g and g + 8
  auto query = [&](int h) {
    return qkv + u64(row[h]) * (n_heads * query_stride + 2 * n_kv_heads * HEAD_DIM) + head[h] * query_stride;
  };
  uint4 q[2][STEPS];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    int item = min(16 * tile + 8 * h + g, items - 1);
    row[h] = first_row + item / group_size;
    head[h] = kv_head * group_size + item % group_size;
    auto pack = [](float low, float high) { return pack_halves(clamp_to_half(low), clamp_to_half(high)); };
#pragma unroll
    for (int s = 0; s < STEPS; ++s) {
      float4 a = load4(query(h) + 32 * s + 8 * t), b = load4(query(h) + 32 * s + 8 * t + 4);
      q[h][s] = {pack(a.x, a.y), pack(a.z, a.w), pack(b.x, b.y), pack(b.z, b.w)};
    }
  }

  scale *= LOG2_E;
  float sums[HEAD_DIM / 8][4] = {};
  float row_max[2] = {NOTHING, NOTHING};
  float row_sum[2] = {};
  for (int turn = 0; stretch <= last_stretch; stretch += splits, turn ^= 1) {
    bool more = stretch + splits <= last_stretch;
    if constexpr (STAGED) {
      await_copies();
      __syncthreads();  // this page has landed, and every warp is done with the last
      if (more) stage(staged[turn ^ 1], page(stretch + splits));
    } else if (BLOCK == 0 && splits > 1 && more) {
      page(stretch + splits).prefetch_all();
    }
    auto quad = [&](int index) {
      if constexpr (STAGED) return Quad{KvHead(reinterpret_cast<u8*>(staged[turn])), 4 * index};
      if constexpr (BLOCK == 0) return Quad{page(stretch), 4 * index};
      int position = span.position_of(min(stretch * PAGE_TOKENS + 4 * index, span.last & ~3), blocks);
      return Quad{page(position / PAGE_TOKENS), position % PAGE_TOKENS};
    };
    // Keys are dealt out so that lane t ends up with the scores of tokens 8t to 8t + 7, which are one word of values.
    const Quad keys[2] = {quad(g / 2 * 2), quad(g / 2 * 2 + 1)}, values[2] = {quad(2 * t), quad(2 * t + 1)};
    float scores[4][4] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j)
#pragma unroll
      for (int s = 0; s < STEPS; ++s) {
        uint4 k = keys[j / 2].kv.eight_of_key(keys[j / 2].token + j % 2 * 2 + g % 2, (32 * s + 8 * t) ^ skew(g));
        mma(scores[j], q[0][s].x, q[1][s].x, q[0][s].y, q[1][s].y, k.x, k.y);
        mma(scores[j], q[0][s].z, q[1][s].z, q[0][s].w, q[1][s].w, k.z, k.w);
      }

    u32 p[2][4];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      AttentionSpan own(start + row[h] - first_row, reach);
      int from = own.first - stretch * PAGE_TOKENS - 8 * t;
      int to = own.last - stretch * PAGE_TOKENS - 8 * t;
      float new_max = row_max[h], score[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        score[i] = i >= from && i <= to ? scores[i / 2][2 * h + i % 2] * scale : minus_infinity();
        new_max = fmaxf(new_max, score[i]);
      }
      new_max = across_lanes<4>(new_max, Max());
      float rescale = exp2f(row_max[h] - new_max);
      row_max[h] = new_max;
      row_sum[h] *= rescale;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float low = exp2f(score[2 * j] - new_max);
        float high = exp2f(score[2 * j + 1] - new_max);
        p[h][j] = pack_halves(low, high);
        row_sum[h] += low + high;
      }
      if (rescale == 1.0f) continue;  // as it mostly is, far into a sequence
#pragma unroll
      for (int n = 0; n < HEAD_DIM / 8; ++n) {
        sums[n][2 * h] *= rescale;
        sums[n][2 * h + 1] *= rescale;
      }
    }

    // Tokens out of sight weigh 0, and what is stored there is always finite.
#pragma unroll
    for (int n = 0; n < HEAD_DIM / 8; ++n) {
      uint4 v;
      if constexpr (BLOCK == 0 && !QUANTISED) {
        v = values[0].kv.cell<uint4>(KV_CELLS + (8 * n + g) * PAGE_TOKENS + 8 * t);
      } else {
        uint2 low = values[0].kv.four_of_value(values[0].token, 8 * n + g);
        uint2 high = values[1].kv.four_of_value(values[1].token, 8 * n + g);
        v = {low.x, low.y, high.x, high.y};
      }
      mma(sums[n], p[0][0], p[1][0], p[0][1], p[1][1], v.x, v.y);
      mma(sums[n], p[0][2], p[1][2], p[0][3], p[1][3], v.z, v.w);
    }
  }

#pragma unroll
  for (int h = 0; h < 2; ++h) {
    float total = across_lanes<4>(row_sum[h], Sum());
    if (16 * tile + 8 * h + g >= items) continue;
    u64 index = u64(row[h]) * n_heads + head[h];
    float* out = splits == 1 ? target + index * HEAD_DIM : partials + (index * splits + split) * (HEAD_DIM + 4);
    float factor = splits == 1 ? 1.0f / with_sink(total, row_max[h], sinks, head[h]) : 1.0f;
#pragma unroll
    for (int n = 0; n < HEAD_DIM / 8; ++n) {
      int i = 8 * n + 2 * t;
      float2 v = {sums[n][2 * h] * factor, sums[n][2 * h + 1] * factor};
      if (splits == 1) v = {gated(v.x, query(h), query_stride, i), gated(v.y, query(h), query_stride, i + 1)};
      *reinterpret_cast<float2*>(out + i) = v;
    }
    if (splits > 1 && t == 0) {
      out[HEAD_DIM] = row_max[h];
      out[HEAD_DIM + 1] = total;
    }
  }
}
