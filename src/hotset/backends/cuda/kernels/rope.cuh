// RMSNorm and RoPE of one head, on one warp.
#pragma once
#include "common.cuh"

struct Rope {
  const float* frequencies;
  int pairs, adjacent;
  float magnitude;
};

// `out` may be `x`, and the whole warp may read it afterwards. `norm` may be null.
template <int kWidth>
DEVICE void norm_and_rotate(const float* x, float* out, int position, const Rope& rope, const float* norm, float eps) {
  constexpr int PER_THREAD = (kWidth / 2 + 31) / 32;
  float first[PER_THREAD] = {};
  float second[PER_THREAD] = {};
  float squares = 0.0f;
  auto places = [&rope](int pair) {
    return pair < rope.pairs && !rope.adjacent ? int2{pair, pair + rope.pairs} : int2{2 * pair, 2 * pair + 1};
  };
#pragma unroll
  for (int n = 0; n < PER_THREAD; ++n) {
    if (int pair = 32 * n + lane_id(); pair < kWidth / 2) {
      first[n] = x[places(pair).x];
      second[n] = x[places(pair).y];
    }
    squares = fmaf(first[n], first[n], fmaf(second[n], second[n], squares));
  }
  float factor = inverse_rms(across_lanes(squares, Sum()), kWidth, eps);
#pragma unroll
  for (int n = 0; n < PER_THREAD; ++n) {
    int pair = 32 * n + lane_id();
    if (pair >= kWidth / 2) break;
    int2 place = places(pair);
    float a = first[n], b = second[n];
    if (norm) {
      a *= factor * norm[place.x];
      b *= factor * norm[place.y];
    }
    if (pair < rope.pairs) {
      float sine, cosine;
      sincosf(position * rope.frequencies[pair], &sine, &cosine);
      float turned = fmaf(a, cosine, -b * sine) * rope.magnitude;
      b = fmaf(a, sine, b * cosine) * rope.magnitude;
      a = turned;
    }
    out[place.x] = a;
    out[place.y] = b;
  }
  __syncwarp();
}
