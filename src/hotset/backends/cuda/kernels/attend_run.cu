// The Attend op for a run of a prefill batch, which is adjacent rows of one sequence: FlashAttention-style, with an
// online softmax. It is bound by the tensor cores. Grid: (items / BLOCK_ITEMS, KV heads, splits).
// Defines: those of kv.cuh and attention_span.cuh, TILES, HELD and SHARED_BYTES.
//
// The run's (row, query head) items that share a KV head (GQA) are cut into tiles of 16, and a warp takes TILES of
// them. It holds the first HELD slabs of their queries in registers, and the rest in shared memory. Tokens are cut into
// steps of a page, which are dealt out to the splits. A block's warps take each step together, through shared memory,
// while the next is copied. With one split the result goes to `target`, and otherwise to `partials`.
#include "attention_span.cuh"
#include "kv.cuh"
#include "softmax.cuh"

constexpr int THREADS = 128;
constexpr int BLOCK_ITEMS = 16 * TILES * THREADS / 32;
constexpr int PAGE_WORDS = KV_HEAD_BYTES / 16;
static_assert(SHARED_BYTES == 16 * (2 * PAGE_WORDS + (SLABS - HELD) * 2 * TILES * THREADS));

// An item's row of the run, and its weights in a RelativeBias.
struct BiasedItem {
  int row;
  const float* weights;
};

// Adds `factor` times the RelativeBias to a step's scores of a tile, whose items are of rows `first_row` to `last_row`.
// The step's first token lies `distance` behind row 0. Each row meets other profiles, so each has a product of its own,
// in which the other rows' weights are 0.
DEVICE void add_biases(float (&scores)[4][4], BiasedItem upper, BiasedItem lower, int first_row, int last_row,
                       int distance, const float* profiles, int extent, float factor) {
  auto halves_of = [](float4 v) { return uint2{pack_halves(v.x, v.y), pack_halves(v.z, v.w)}; };
  int g = lane_id() / 4;
  distance -= g / 2 * 8 + g % 2;  // column g of `scores[n]` is that token, plus 2n
#pragma unroll
  for (int stretch = 0; stretch < RELATIVE; stretch += 16) {
    int k = stretch + lane_id() % 4 * 4;
    auto weights_of = [&](BiasedItem item) {
      float4 v = k < RELATIVE ? scaled(load4(item.weights + k), factor) : float4{};
      return halves_of({clamp_to_half(v.x), clamp_to_half(v.y), clamp_to_half(v.z), clamp_to_half(v.w)});
    };
    uint2 upper_weights = weights_of(upper), lower_weights = weights_of(lower);
#pragma unroll 2
    for (int row = first_row; row <= last_row; ++row) {
      uint2 a = upper.row == row ? upper_weights : uint2{}, b = lower.row == row ? lower_weights : uint2{};
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        u32 back = distance + row - 2 * n;  // a token that lies ahead wraps round
        uint2 profile = halves_of(back < extent && k < RELATIVE ? load4(profiles + back * RELATIVE + k) : float4{});
        mma(scores[n], a.x, b.x, a.y, b.y, profile.x, profile.y);
      }
    }
  }
}

KERNEL(THREADS, 1)
attend_run(const float* qkv, int qkv_width, int query_stride, int gated, float* target, float* partials, int n_heads,
           const int* positions, const int* first_page, const int* pages, u8* cache, u64 page_bytes, float scale,
           int rows, int reach, const float* sinks, const float* relative, const float* profiles, int extent) {
  DYNAMIC_SHARED(shared);
  int n_kv_heads = gridDim.y;
  int splits = gridDim.z, split = blockIdx.z;
  int group_size = n_heads / n_kv_heads;
  int items = rows * group_size;
  // The last items have the most steps, so they start first.
  int order = blockIdx.y * gridDim.x + blockIdx.x;
  int kv_head = order % n_kv_heads;
  int block_item = (gridDim.x - 1 - order / n_kv_heads) * BLOCK_ITEMS;
  int g = lane_id() / 4;
  int t = lane_id() % 4;
  await_turn();

  int start = positions[0];
  auto item_of = [&](int r) { return block_item + 16 * TILES * warp_id() + 8 * r + g; };  // r < 2 * TILES
  auto span_of = [&](int item) { return AttentionSpan(start + min(item, items - 1) / group_size, reach); };
  AttentionSpan earliest = span_of(block_item), latest = span_of(block_item + BLOCK_ITEMS - 1);
  int last_step = latest.last / PAGE_TOKENS;
  int step = first_step(earliest.first / PAGE_TOKENS, split, splits);
  if (step > last_step) return;
  pages += first_page[0];

  auto copy = [&](int stage, int page) {
    const uint4* from = reinterpret_cast<uint4*>(kv_head_of(cache, page_bytes, page, kv_head)) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < PAGE_WORDS; i += THREADS)
      if (i + THREADS <= PAGE_WORDS || i + threadIdx.x < PAGE_WORDS)
        start_copy(shared + stage * PAGE_WORDS + i + threadIdx.x, from + i);
  };
  copy(0, pages[step]);
  int next_page = pages[min(step + splits, last_step)];  // read a step ahead of its copy

  auto head_of = [&](int item) { return kv_head * group_size + item % group_size; };
  auto query_of = [&](int item) { return qkv + u64(item / group_size) * qkv_width + head_of(item) * query_stride; };
  uint4 held[HELD][TILES][2];
  auto query = [&](int s, int m, int half) -> uint4& {
    if (s < HELD) return held[s][m][half];
    return shared[2 * PAGE_WORDS + (((s - HELD) * TILES + m) * 2 + half) * THREADS + threadIdx.x];
  };
#pragma unroll
  for (int m = 0; m < TILES; ++m) {
    const float* upper = query_of(min(item_of(2 * m), items - 1));
    const float* lower = query_of(min(item_of(2 * m + 1), items - 1));
#pragma unroll
    for (int s = 0; s < SLABS; ++s) {
      uint4 a = query_halves(upper + 32 * s + 8 * t), b = query_halves(lower + 32 * s + 8 * t);
      query(s, m, 0) = {a.x, b.x, a.y, b.y};
      query(s, m, 1) = {a.z, b.z, a.w, b.w};
    }
  }

  scale *= LOG2_E;
  float sums[TILES][HEAD_DIM / 8][4] = {};
  float row_max[2 * TILES], row_sum[2 * TILES] = {};  // the former before scaling
#pragma unroll
  for (int r = 0; r < 2 * TILES; ++r) row_max[r] = NO_SCORE;
  for (int stage = 0; step <= last_step; step += splits, stage ^= 1) {
    await_copies();
    __syncthreads();  // this page has landed, and every warp is done with the last
    if (step + splits <= last_step) copy(stage ^ 1, next_page);
    next_page = pages[min(step + 2 * splits, last_step)];
    auto part_of = [&](bool is_key, int quad, int s) {
      QuadPart part;
      const u8* slabs = reinterpret_cast<const u8*>(shared + stage * PAGE_WORDS);
      part.load<true>({slabs, first_quad(is_key) + quad}, is_key, is_key ? s : SLABS + s);
      return part;
    };
    float scores[TILES][4][4] = {};
#pragma unroll
    for (int s = 0; s < SLABS; ++s) {
      uint4 q[TILES][2];
#pragma unroll
      for (int i = 0; i < 2 * TILES; ++i) q[i / 2][i % 2] = query(s, i / 2, i % 2);
#pragma unroll
      for (int quad = 0; quad < 2; ++quad) {
        QuadPart part = part_of(true, quad, s);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          int pair = i % 2, half = i / 2;
          uint2 k = part.key(pair, half);
#pragma unroll
          for (int m = 0; m < TILES; ++m)
            mma(scores[m][2 * quad + pair], q[m][half].x, q[m][half].y, q[m][half].z, q[m][half].w, k.x, k.y);
        }
      }
    }
    // Of the lane's item r and token 8t + i.
    auto score = [&](int r, int i) -> float& { return scores[r / 2][i / 2][r % 2 * 2 + i % 2]; };

    if (RELATIVE && earliest.last - (step + 1) * PAGE_TOKENS + 1 < extent) {
#pragma unroll
      for (int m = 0; m < TILES; ++m) {
        int tile_item = block_item + 16 * (TILES * warp_id() + m);
        auto row_of = [&](int item) { return min(item, items - 1) / group_size; };
        auto biased = [&](int item) {
          item = min(item, items - 1);
          return BiasedItem{row_of(item), relative + (u64(row_of(item)) * n_heads + head_of(item)) * RELATIVE};
        };
        add_biases(scores[m], biased(tile_item + g), biased(tile_item + 8 + g), row_of(tile_item),
                   row_of(tile_item + 15), start - step * PAGE_TOKENS, profiles, extent, LOG2_E / scale);
      }
    }

    if (step * PAGE_TOKENS < latest.first || (step + 1) * PAGE_TOKENS - 1 > earliest.last) {
#pragma unroll
      for (int r = 0; r < 2 * TILES; ++r) {
        AttentionSpan own = span_of(item_of(r));
        int from = own.first - step * PAGE_TOKENS - 8 * t, to = own.last - step * PAGE_TOKENS - 8 * t;
#pragma unroll
        for (int i = 0; i < 8; ++i)
          if (i < from || i > to) score(r, i) = minus_infinity();
      }
    }

    raise_row_max(scores, scale, row_max, row_sum, sums);

    // Tokens out of sight weigh 0, and what is stored there is always finite.
#pragma unroll
    for (int quad = 0; quad < 2; ++quad) {
      u32 weights[2 * TILES][2];
#pragma unroll
      for (int i = 0; i < 4 * TILES; ++i) {
        int r = i / 2, pair = i % 2;
        float low = quick_exp2((score(r, 4 * quad + 2 * pair) - row_max[r]) * scale);
        float high = quick_exp2((score(r, 4 * quad + 2 * pair + 1) - row_max[r]) * scale);
        weights[r][pair] = pack_halves(low, high);
        row_sum[r] += low + high;
      }
#pragma unroll
      for (int s = 0; s < SLABS; ++s) {
        QuadPart part = part_of(false, quad, s);
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          uint2 v = part.value(n);
#pragma unroll
          for (int m = 0; m < TILES; ++m)
            mma(sums[m][4 * s + n], weights[2 * m][0], weights[2 * m + 1][0], weights[2 * m][1], weights[2 * m + 1][1],
                v.x, v.y);
        }
      }
    }
  }

#pragma unroll
  for (int r = 0; r < 2 * TILES; ++r) {
    float total = across_lanes<4>(row_sum[r], Sum()), best = row_max[r] * scale;
    int item = item_of(r);
    if (item >= items) continue;
    u64 index = u64(item / group_size) * n_heads + head_of(item);
    float* out = splits == 1 ? target + index * HEAD_DIM : partials + (index * splits + split) * PARTIAL_FLOATS;
    float factor = splits == 1 ? 1.0f / with_sink(total, best, sinks, sink_index(head_of(item), index)) : 1.0f;
    auto sum = [&](int i) -> float& {
      return sums[r / 2][i / 2][r % 2 * 2 + i % 2];
    };  // of dimension i / 2 * 8 + 2t + i % 2
    if (gated && splits == 1) {
      const float* gates = query_of(item) + HEAD_DIM + 2 * t;
#pragma unroll
      for (int i = 0; i < HEAD_DIM / 4; ++i) sum(i) *= quick_sigmoid(gates[i / 2 * 8 + i % 2]);
    }
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 4; i += 2)
      *reinterpret_cast<float2*>(out + 4 * i + 2 * t) = {sum(i) * factor, sum(i + 1) * factor};
    if (splits > 1 && t == 0) *reinterpret_cast<float2*>(out + HEAD_DIM) = {best, total};
  }
}
