// The input of a matrix product, with the RMSNorm or activation that is fused into loading it.
// Defines: NORMED, ACTIVATION, GLU_LIMIT and GLU_SLOPE (as plan/ops/operands.py uses the last two).
#pragma once
#include "common.cuh"

// The inputs of SWIGLU, within its limit if it has one.
DEVICE float limited_gate(float gate) { return GLU_LIMIT > 0 && gate > GLU_LIMIT ? GLU_LIMIT : gate; }
DEVICE float limited_up(float up) { return GLU_LIMIT > 0 && up < -GLU_LIMIT ? -GLU_LIMIT : limited_gate(up); }

DEVICE float situ(float gate, float up, float limit, float slope) {
  return tanhf(gate * slope) * sigmoid(gate) * tanhf(up * (1 / limit)) * (limit / slope);
}

DEVICE float glu(float gate, float up) {
  if constexpr (ACTIVATION == CLAMPED_SWIGLU) {
    gate = fminf(gate, GLU_LIMIT);
    return (fminf(fmaxf(up, -GLU_LIMIT), GLU_LIMIT) + 1.0f) * gate * sigmoid(GLU_SLOPE * gate);
  } else if constexpr (ACTIVATION == SITU) {
    return situ(gate, up, GLU_LIMIT, GLU_SLOPE);
  } else if constexpr (ACTIVATION == GEGLU) {
    return gate * up * sigmoid(1.5957691f * gate * (1.0f + 0.044715f * gate * gate));  // 2 sqrt(2 / pi)
  } else {
    return silu(limited_gate(gate)) * limited_up(up);
  }
}

struct FusedInput {
  static constexpr bool normed = NORMED;
  static constexpr bool gated =
      ACTIVATION == SWIGLU || ACTIVATION == CLAMPED_SWIGLU || ACTIVATION == GEGLU || ACTIVATION == SITU;
  static_assert(gated || ACTIVATION == NONE || ACTIVATION == SILU, "an activation with no code here");

  struct Loaded {
    float4 own, other;  // the latter of the norm's weights, or of the up projection
  };

  // What values k to k + 3 of an input of `width` are made from.
  static DEVICE Loaded load(const float* row, int k, int width, const float* norm) {
    return {load4(row + k), normed ? load4(norm + k) : gated ? load4(row + width + k) : float4{}};
  }

  // If normed, they still lack the division by the root mean square, for which their squares are added to `squares`:
  // the matrix is linear, so that can wait until after it.
  static DEVICE float4 values(Loaded loaded, float& squares) {
    auto [v, other] = loaded;
    if constexpr (normed) {
      squares = add_dot(squares, v, v);
      v = times(v, other);
    } else if constexpr (ACTIVATION == SILU) {
      v = {silu(v.x), silu(v.y), silu(v.z), silu(v.w)};
    } else if constexpr (gated) {
      v = {glu(v.x, other.x), glu(v.y, other.y), glu(v.z, other.z), glu(v.w, other.w)};
    }
    return v;
  }

  static DEVICE float4 load(const float* row, int k, int width, const float* norm, float& squares) {
    return values(load(row, k, width, norm), squares);
  }
};
