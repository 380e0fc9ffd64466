// One KV head's part of a page of the KV cache. Defines: HEAD_DIM, QUANTISED.
//
// Keys are [token][HEAD_DIM], and values follow as [HEAD_DIM][token]. Both are thus laid out as tensor cores take them,
// and attention reads them straight into registers. They are f16; or if QUANTISED int8, followed by f16 scales: the
// keys' as [token][HEAD_DIM / 32], and the values' as [HEAD_DIM / 32][token].
#pragma once
#include "common.cuh"

static_assert(PAGE_TOKENS == 32, "the layout of the scales, and attend's tiles, are written for 32 tokens");

constexpr int KV_VALUE_BYTES = QUANTISED ? 1 : 2;
constexpr int KV_CELLS = PAGE_TOKENS * HEAD_DIM;
constexpr int KV_HEAD_BYTES = 2 * KV_CELLS * KV_VALUE_BYTES + (QUANTISED ? 4 * HEAD_DIM : 0);

DEVICE uint2 dequantise_four(u32 codes, float4 scales) {
  auto one = [codes](int i, float scale) { return clamp_to_half(static_cast<signed char>(codes >> 8 * i) * scale); };
  return {pack_halves(one(0, scales.x), one(1, scales.y)), pack_halves(one(2, scales.z), one(3, scales.w))};
}

struct KvHead {
  u8* bytes;

  DEVICE explicit KvHead(u8* bytes) : bytes(bytes) {}
  DEVICE KvHead(u8* cache, u64 page_bytes, int page, int kv_head)
      : bytes(cache + page * page_bytes + kv_head * KV_HEAD_BYTES) {}

  template <class T>
  DEVICE T& cell(int index) const {
    return *reinterpret_cast<T*>(bytes + index * KV_VALUE_BYTES);
  }
  DEVICE u16* scales() const { return reinterpret_cast<u16*>(bytes + 2 * KV_CELLS); }

  // A warp stores a token's values `first` to `first` + 31, one a lane.
  DEVICE void store(bool is_key, int token, int first, float x) const {
    int i = first + lane_id();
    int index = is_key ? token * HEAD_DIM + i : KV_CELLS + i * PAGE_TOKENS + token;
    x = clamp_to_half(x);
    if constexpr (QUANTISED) {
      float scale = across_lanes(fabsf(x), Max()) / 127;
      cell<u8>(index) = scale > 0 ? __float2int_rn(x / scale) : 0;
      int place = is_key ? token * (HEAD_DIM / 32) + first / 32 : HEAD_DIM + first + token;
      if (lane_id() == 0) scales()[place] = pack_halves(scale, 0);
    } else {
      cell<u16>(index) = pack_halves(x, 0);
    }
  }

  // As f16: values i to i + 7 of a token's key.
  DEVICE uint4 eight_of_key(int token, int i) const {
    if constexpr (!QUANTISED) return cell<uint4>(token * HEAD_DIM + i);
    uint2 codes = cell<uint2>(token * HEAD_DIM + i);
    float s = half_to_float(scales()[token * (HEAD_DIM / 32) + i / 32]);
    uint2 low = dequantise_four(codes.x, {s, s, s, s}), high = dequantise_four(codes.y, {s, s, s, s});
    return {low.x, low.y, high.x, high.y};
  }

  // As f16: value i of four tokens.
  DEVICE uint2 four_of_value(int token, int i) const {
    if constexpr (!QUANTISED) return cell<uint2>(KV_CELLS + i * PAGE_TOKENS + token);
    uint2 s = *reinterpret_cast<const uint2*>(scales() + HEAD_DIM + i / 32 * PAGE_TOKENS + token);
    return dequantise_four(cell<u32>(KV_CELLS + i * PAGE_TOKENS + token), floats_of(s));
  }

  DEVICE void prefetch_all() const {
    for (int i = 64 * lane_id(); i < KV_HEAD_BYTES; i += 64 * 32) prefetch(bytes + i);
  }
};
