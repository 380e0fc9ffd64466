// An expert's GEMV and activation with the very bits that the CPU's kernels give (native/kernels), for --deterministic.
//
// Activations are int8 in blocks of 256 for weights with such blocks, and otherwise of 32. A block's products add up to
// one exact integer, in any order. Only the blocks' terms are floats, and one lane adds those in turn.
#pragma once
#include "formats.cuh"

constexpr float ROUNDER = 0x1.8p23f;  // added to a small float, it leaves the nearest integer in the low bits

// exp(-|x|)
DEVICE float exp_of_negative(float x) {
  x = -fabsf(x);
  float shifted = fmaf(x, 1.44269504f, ROUNDER);
  float twos = shifted - ROUNDER;
  float rest = fmaf(twos, 2.12194440e-4f, fmaf(twos, -0.693359375f, x));
  constexpr float TAYLOR[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  float series = 1 / 5040.f;
#pragma unroll
  for (int i = 0; i < 7; ++i) series = fmaf(series, rest, TAYLOR[i]);
  return x < -60.0f ? 0.0f : series * __uint_as_float((__float_as_uint(shifted) + 127) << 23);
}

DEVICE float pool_swiglu(float gate, float up) {
  float small = exp_of_negative(gate);
  return (gate < 0.0f ? gate * small : gate) / (1.0f + small) * up;
}

DEVICE float pool_clamped_swiglu(float gate, float up, float limit, float slope) {
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  float small = exp_of_negative(gate * slope);
  return (up + 1.0f) * gate * ((gate * slope < 0.0f ? small : 1.0f) / (1.0f + small));
}

DEVICE float pool_tanh(float x) {
  float small = exp_of_negative(x + x), size = (1.0f - small) / (1.0f + small);
  return x < 0.0f ? -size : size;
}

DEVICE float pool_situ(float gate, float up, float limit, float slope) {
  float small = exp_of_negative(gate);
  float opened = pool_tanh(gate * slope) * ((gate < 0.0f ? small : 1.0f) / (1.0f + small));
  return opened * pool_tanh(up * (1 / limit)) * (limit / slope);
}

// Like MatVec, but for quantised weights alone and with no norm.
template <class F, int kWidth, int kRows, int kSpan, class In>
struct PoolMatVec {
  static constexpr int GROUPS = kWidth / 32;
  static constexpr int BLOCK_ROWS = MATVEC_WARPS * kSpan;
  static constexpr int BLOCK_GROUPS = F::block == 256 ? 8 : 1;       // groups in a block of activations
  static constexpr int WIDEST = BLOCK_GROUPS;                        // of the steps by which a group's codes count
  static constexpr int TERMS = 32 / BLOCK_GROUPS;                    // of a warp's 32 groups
  static constexpr int TILE = kRows == 1 && GROUPS > 64 ? 128 : 64;  // groups staged at a time

  struct alignas(16) Staged {
    float scale;  // of the block
    int step;
    int sums[2];  // of each half's step * codes
  };
  struct Row {
    uint4 codes[2][TILE];  // a group's halves lie apart, so that lanes read neighbouring words
    Staged groups[TILE];
  };
  struct Shared {
    Row rows[kRows];
    float4 terms[MATVEC_WARPS][kSpan]
                [TERMS / 2 + 1];  // two factors each; the last keeps matrix rows on different banks
  };
  static constexpr int STAGED_BYTES = sizeof(Shared);

  // Four neighbouring lanes hold one group, eight values each.
  static DEVICE void stage(Row& row, int g, float4 a, float4 b) {
    const float values[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    u32 top = 0;  // as integers a NaN is the largest, and so reaches the scale
#pragma unroll
    for (int i = 0; i < 8; ++i) top = Max()(top, __float_as_uint(values[i]) & 0x7fffffff);
    top = across_lanes<4>(top, Max());
    float largest = __uint_as_float(BLOCK_GROUPS > 1 ? across_lanes(top, Max()) : top);
    float inverse = largest > 1e-30f ? 127 / largest : 0.0f;
    float needed = __uint_as_float(top) * inverse * (WIDEST / 127.0f);
    int step = needed < WIDEST - 1 ? int(needed) + 1 : WIDEST;
    inverse *= float(WIDEST) / step;
    u32 codes[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) codes[i / 4] |= (__float_as_uint(fmaf(values[i], inverse, ROUNDER)) & 255) << i % 4 * 8;

    int part = threadIdx.x % 4;
    reinterpret_cast<uint2*>(&row.codes[part / 2][g])[part % 2] = {codes[0], codes[1]};
    if constexpr (F::has_offset) {
      int sum = across_lanes<2>(dot4(codes[0], 0x01010101u, dot4(codes[1], 0x01010101u, 0)), Sum());
      if (part % 2 == 0) row.groups[g].sums[part / 2] = step * sum;
    }
    if (part == 0) {
      row.groups[g].scale = largest / (127 * WIDEST);
      row.groups[g].step = step;
    }
  }

  // The two factors of what the block around group g adds to a product. The whole warp calls it.
  static DEVICE float2 term(const Group& w, const Row& row, int g) {
    uint4 a = row.codes[0][g], b = row.codes[1][g];
    Staged x = row.groups[g];
    int low = dot4(w.codes[0], a.x, dot4(w.codes[1], a.y, dot4(w.codes[2], a.z, dot4(w.codes[3], a.w, 0))));
    int high = dot4(w.codes[4], b.x, dot4(w.codes[5], b.y, dot4(w.codes[6], b.z, dot4(w.codes[7], b.w, 0))));
    int total = x.step * (w.multipliers[0] * low + w.multipliers[F::two_scales] * high);
    total = across_lanes<BLOCK_GROUPS>(total, Sum());
    if constexpr (F::has_offset) {
      int offset = w.minimums[0] * x.sums[0] + w.minimums[F::two_scales] * x.sums[1];
      offset = across_lanes<BLOCK_GROUPS>(offset, Sum());
      return {fmaf(float(total), w.unit, -(float(offset) * w.offset_unit)), x.scale};
    } else {
      return {float(total), w.unit * x.scale};
    }
  }

  template <class Input, class Output>
  static DEVICE void run(u8* memory, const u8* matrix, int height, int block, int count, const float*, float,
                         Input input, Output output) {
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    int first = block * BLOCK_ROWS + warp_id() * kSpan;
    // Start the weights on their way from memory while the inputs are staged.
    const u8* end = row_of<F>(matrix, min(first + kSpan, height), kWidth);
    for (const u8* line = row_of<F>(matrix, first, kWidth) + 64 * lane_id(); line < end; line += 64 * 32)
      prefetch(line);

    float sums[kRows] = {};  // lane l has those of matrix row `first` + l % kSpan
    auto& terms = shared.terms[warp_id()];
    for (int base = 0; base < GROUPS; base += TILE) {
      if (base) __syncthreads();
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r > 0 && r >= count) continue;
#pragma unroll
        for (int g = threadIdx.x / 4; g < TILE; g += MATVEC_THREADS / 4) {
          if (base + g / 8 * 8 >= GROUPS) break;  // the whole warp does
          int k = min(32 * (base + g) + 8 * int(threadIdx.x % 4), kWidth - 8);
          float unused = 0.0f;
          stage(shared.rows[r], g, In::load(input(r), k, kWidth, nullptr, unused),
                In::load(input(r), k + 4, kWidth, nullptr, unused));
        }
      }
      __syncthreads();
#pragma unroll(kRows == 1 ? 4 / kSpan : 1)
      for (int step = 0; step < TILE; step += 32) {
        int left = GROUPS - base - step;
        if (left <= 0) break;
        int g = step + min(lane_id(), left - 1);  // the terms of lanes past the end are not added
        Group w[kSpan];
#pragma unroll
        for (int s = 0; s < kSpan; ++s)
          F::unpack(row_of<F>(matrix, min(first + s, height - 1), kWidth), base + g, w[s]);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          if (r > 0 && r >= count) continue;
#pragma unroll
          for (int s = 0; s < kSpan; ++s) {
            float2 mine = term(w[s], shared.rows[r], g);
            if (lane_id() % BLOCK_GROUPS == 0) reinterpret_cast<float2*>(terms[s])[lane_id() / BLOCK_GROUPS] = mine;
          }
          __syncwarp();
#pragma unroll
          for (int t = 0; t < TERMS; t += 2) {
            float4 two = terms[lane_id() % kSpan][t / 2];
            if (t * BLOCK_GROUPS < left) sums[r] = fmaf(two.x, two.y, sums[r]);
            if ((t + 1) * BLOCK_GROUPS < left) sums[r] = fmaf(two.z, two.w, sums[r]);
          }
          __syncwarp();
        }
      }
    }

#pragma unroll
    for (int r = 0; r < kRows; ++r)
      if ((r == 0 || r < count) && lane_id() < kSpan && first + lane_id() < height)
        output(r, first + lane_id(), sums[r]);
  }
};
